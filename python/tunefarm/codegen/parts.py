"""What a generator offers for some stages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tunefarm.ir.statements import Body

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Part:
    """`emit(body, config)` writes the code, which is right for every combination of the knobs' values.

    The program's parameters already exist. The part allocates whichever temporaries it stores.
    """

    knobs: dict[str, list[Any]]
    first: dict[str, Any]
    emit: Callable[[Body, Config], None]
