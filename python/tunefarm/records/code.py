"""A candidate that brings its own code, and how a trial holds that code.

Its configuration has one more entry than its knobs: the code's hash, under "@source" or "@module". So a
trial's id covers the code, and no knob can collide with it. The recipe has the code itself, under "code".
"""

from typing import Any

import msgspec

from tunefarm.records.results import Config

SOURCE, MODULE = "@source", "@module"


class Code(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Stands in for the workload's own kernel."""

    text: str  # A source; or for a module TVM's JSON, as xz in base64.
    is_module: bool = False
    is_cxx: bool = False
    headers: dict[str, str] = {}  # By their paths from the source's folder.


def has_code(config: Config) -> bool:
    return SOURCE in config or MODULE in config


def is_only_knobs(config: Config) -> bool:
    """Whether a search can learn from it."""
    return not any(name.startswith("@") for name in config)


def knobs_of(config: Config) -> Config:
    return {name: value for name, value in config.items() if name not in (SOURCE, MODULE)}


def code_in(recipe: dict[str, Any]) -> Code | None:
    try:
        return msgspec.convert(recipe.get("code"), Code)
    except msgspec.ValidationError:
        return None
