"""What each way of computing a contraction offers, and the knobs that they share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from tunefarm.ir.statements import Body

Choice = TypeVar("Choice")


@dataclass(frozen=True)
class Settings:
    """Each is relative to the analytic choice, so it means much the same for every method."""

    tile: int = 0  # The rank of the register tile.
    depth: int = 100  # KC, in percent.
    width: int = 100  # NC, in percent.
    height: int = 100  # MC, in percent.
    prefetch: int = 1  # Never, where memory is expected to be the limit, or wherever it is possible.

    def ranked(self, choices: list[Choice]) -> Choice:
        return choices[min(self.tile, len(choices) - 1)]


@dataclass(frozen=True)
class Method:
    """`cost` estimates the time on one thread, in vector multiply-adds, at the typical sizes."""

    name: str
    cost: float
    emit: Callable[[Body, Settings], None]
    packs: bool = False  # Whether it takes a constant in another form.
    is_usual: bool = True  # Not if it saves work by what it knows of a constant's values.
    must_win: bool = False  # Whether it is taken only where a race shows it to be faster.
