"""What each way of computing a contraction offers, and the knobs that they share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from tunefarm.ir.statements import Body

Choice = TypeVar("Choice")

# About the work of waking the threads, in products.
SMALLEST_PARALLEL_WORK = 200_000


@dataclass(frozen=True)
class Settings:
    """Each is relative to the analytic choice, so it means much the same for every method."""

    tile: int = 0  # The rank of the register tile.
    depth: int = 100  # The percentage of the reduction that a block holds.
    width: int = 100  # The same for its columns.
    height: int = 100  # The same for its rows.
    prefetch: int = 1  # Never, where memory is expected to be the limit, or wherever it is possible.

    def ranked(self, choices: list[Choice]) -> Choice:
        return choices[min(self.tile, len(choices) - 1)]


@dataclass(frozen=True)
class Method:
    """`cost` estimates the time on one thread, in vector multiply-adds."""

    name: str
    cost: float
    emit: Callable[[Body, Settings], None]
