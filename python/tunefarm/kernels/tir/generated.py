"""Candidates from our own generators, and how a log keeps them. TVM loads only when one is built.

A later release may generate another program from the same knobs. So every record holds its program's hash,
and those that may win hold the program too.
"""

import base64
import lzma
from typing import TYPE_CHECKING, Any

import msgspec

from tunefarm.kernels.spec import COMPILER_PRELOAD
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import Plan
from tunefarm.records.lines import WorkloadInfo
from tunefarm.records.results import Config
from tunefarm.support.errors import InvalidConfig

if TYPE_CHECKING:
    from tunefarm.schedules.spaces import Match

GENERATOR = "generator"  # The knob that marks such a configuration.
# Raise this in a release that changes the programs, so that a resumed run tries them afresh.
GENERATOR_VERSION = 1
_MAX_STORED_BYTES = 256 << 20


def is_generated(config: Config) -> bool:
    return GENERATOR in config


def generate(space: "Match | None", config: Config) -> Any:
    """The module for a configuration. Knobs that it leaves out take their analytic values."""
    from tunefarm.tvm_api import compiler

    if space is None:
        raise InvalidConfig("No generator handles this function on this target.")
    chosen = {name: value for name, value in config.items() if name != GENERATOR}
    for name, value in chosen.items():
        if value not in space.knobs.get(name, ()):
            raise InvalidConfig(f"The generator does not take {name}={value!r}. Its knobs are {space.knobs}.")
    return compiler.as_module(space.build(space.first | chosen))


def recipe_of(module: Any) -> dict[str, Any]:
    from tunefarm.tvm_api import compiler

    packed = lzma.compress(compiler.to_json(module).encode(), preset=1)
    return {"generated": str(compiler.program_hash(module)), "function": base64.b64encode(packed).decode()}


class GeneratedOrder(msgspec.Struct, frozen=True):
    """Builds the very program of a logged trial, or refuses."""

    info: WorkloadInfo
    config: Config
    recipe: dict[str, Any]

    @property
    def preload(self) -> tuple[str, ...]:
        return COMPILER_PRELOAD

    def plan(self, toolchain: Toolchain) -> Plan:
        from tunefarm.kernels.tir import building, standalone
        from tunefarm.tvm_api import scheduling

        original, target = scheduling.stored_module(self.info), self.info.target
        module = self._stored() if "function" in self.recipe else self._generated_again(original)
        interface = msgspec.structs.replace(standalone.interface_of(original, target), layouts=())
        steps = [f"{name} = {value}" for name, value in self.config.items()]
        return building.plan(module, target, toolchain, {"interface": interface, "schedule": steps})

    def _stored(self) -> Any:
        from tunefarm.tvm_api import compiler

        try:
            packed = base64.b64decode(self.recipe["function"])
            return compiler.from_json(lzma.LZMADecompressor().decompress(packed, _MAX_STORED_BYTES).decode())
        except Exception as error:
            message = f"The program in the log cannot be loaded ({str(error).strip()[:200]}). Tune it again."
            raise InvalidConfig(message) from None

    def _generated_again(self, original: Any) -> Any:
        from tunefarm.schedules.spaces import match
        from tunefarm.tvm_api import compiler, scheduling

        function = scheduling.Scheduler(original, self.info.target, None).module["main"]
        module = generate(match(function, self.info.target), self.config)
        if self.recipe.get("generated") not in (None, str(compiler.program_hash(module))):
            raise InvalidConfig(
                "These knobs now give another program than the one that was timed, which the log does not "
                "hold. Use the release of tunefarm that wrote the log, or tune again."
            )
        return module
