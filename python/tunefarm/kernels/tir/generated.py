"""Candidates from our own generators, and how a log keeps them. TVM loads only when one is built.

A later release may generate another program from the same knobs. So every record holds its program's hash,
and those that may win hold the program too.
"""

import base64
import lzma
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import msgspec

from tunefarm.checking.arguments import Argument
from tunefarm.protocol.job import Job
from tunefarm.records.results import Config
from tunefarm.support.errors import InvalidConfig

if TYPE_CHECKING:
    from tunefarm.codegen.spaces import Match

CONSTANTS = "constants"  # In a workload's record: the positions of its constant inputs.
PACKS = "packs"  # In a recipe: those that the program packs, each with the type and shape of that form.
GENERATOR = "generator"  # The knob that marks such a configuration.
# Raise this in a release that changes the programs, so that a resumed run tries them afresh.
GENERATOR_VERSION = 1


def is_generated(config: Config) -> bool:
    return GENERATOR in config


def methods_in(knobs: Mapping[str, Any]) -> dict[str, Any]:
    """The value, or the values, of the method of each contraction."""
    return {name: value for name, value in knobs.items() if name.endswith("method")}


def generate(space: "Match | None", config: Config, *, packs_itself: bool = False) -> Any:
    """The module for a configuration. Knobs that it leaves out take their analytic values."""
    from tunefarm.tvm_api import compiler

    if space is None:
        raise InvalidConfig("No generator handles this function on this target.")
    chosen = {name: value for name, value in config.items() if name != GENERATOR}
    for name, value in chosen.items():
        if value not in space.knobs.get(name, ()):
            raise InvalidConfig(f"The generator does not take {name}={value!r}. Its knobs are {space.knobs}.")
    return compiler.as_module(
        (space.build_with_packing if packs_itself else space.build)(space.first | chosen)
    )


def recipe_of(module: Any) -> dict[str, Any]:
    from tunefarm.tvm_api import compiler

    packed = lzma.compress(compiler.to_json(module).encode(), preset=1)
    return {"generated": str(compiler.program_hash(module)), "function": base64.b64encode(packed).decode()}


def with_packed_forms(job: Job, recipe: dict[str, Any]) -> Job:
    forms = tuple(
        Argument(role="output", dtype=dtype, shape=tuple(shape)) for _, dtype, shape in recipe.get(PACKS, ())
    )
    return replace(job, program=msgspec.structs.replace(job.program, packed=forms)) if forms else job
