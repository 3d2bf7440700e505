"""Which kernels serve which sizes, or which kinds of device, and how a log holds that choice. No I/O.

A range's choice is the one trial of a workload whose sizes are ranges. Each size at which kernels were
timed is a workload of its own.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from tunefarm.records.lines import Trial, WorkloadInfo
from tunefarm.support.errors import InputError

Point = dict[str, int]
Range = tuple[int, int, int]  # The least, the most and the step.
Box = dict[str, tuple[int, int]]  # The least and the most of each size.
Kernel = TypeVar("Kernel", bound=Hashable)

TYPICAL = "@sizes"  # In a configuration: the sizes that a generated program was planned for.
CLOSE_RATIO = 1.04  # A kernel this near the best at some sizes makes another needless there.


class Kept(msgspec.Struct, frozen=True):
    """A kernel's trial at one of the sizes that it serves."""

    workload: WorkloadInfo
    trial: Trial


class Rule(msgspec.Struct, frozen=True):
    box: Box
    kernel: int

    def holds(self, point: Point) -> bool:
        return all(least <= point[name] <= most for name, (least, most) in self.box.items())

    def __str__(self) -> str:
        return " ".join(f"{name}={least}..{most}" for name, (least, most) in self.box.items())


class SizeTime(msgspec.Struct, frozen=True):
    sizes: Point
    seconds: float  # Of the kernel that serves there.
    kernel: int
    best_seconds: float  # Of any that was timed there.


class Dispatch(msgspec.Struct, frozen=True):
    kernels: list[Kept]
    rules: list[Rule]  # Their boxes cover the ranges once.
    times: list[SizeTime]
    extents: list[list[int | str]]  # Of each argument, its shape or its value, as C in the sizes' names.
    checked_sizes: int
    grounds: str  # Changes with all that it was chosen by.

    def kernel_at(self, point: Point) -> int:
        return next(each.kernel for each in self.rules if each.holds(point))

    def served_by(self, kernel: int) -> str:
        return ", ".join(str(each) for each in self.rules if each.kernel == kernel)


def dispatch_in(recipe: Mapping[str, Any]) -> Dispatch | None:
    try:
        return msgspec.convert(recipe.get("dispatch"), Dispatch | None)
    except msgspec.ValidationError as error:
        raise InputError(f"The log's choice of kernels is damaged ({error}). Tune the range again.") from None


def losses(columns: Sequence[Mapping[Kernel, float]]) -> dict[Kernel, list[float]]:
    """Each kernel's time over the best in each column, which is infinite where it has none."""
    kernels = dict.fromkeys(each for column in columns for each in column)
    return {
        each: [column.get(each, math.inf) / min(column.values(), default=1.0) for column in columns]
        for each in kernels
    }


def least_loss(columns: Sequence[Mapping[Kernel, float]]) -> tuple[Kernel, list[float]] | None:
    """The kernel whose worst loss is smallest, if any has a time in every column."""
    found = min(losses(columns).items(), key=lambda each: (max(each[1]), sum(each[1])), default=None)
    return found if found and math.isfinite(max(found[1])) else None


def fewest_close(columns: Sequence[Mapping[Kernel, float]]) -> list[Kernel]:
    """Few kernels, among which each column has one that is close to its best."""
    table, chosen = losses(columns), list[Kernel]()
    left = {at for at, column in enumerate(columns) if column}
    while left:
        served = {each: {at for at in left if row[at] <= CLOSE_RATIO} for each, row in table.items()}
        chosen.append(
            max(served, key=lambda each: (len(served[each]), -sum(table[each][at] for at in served[each])))
        )
        left -= served[chosen[-1]]
    return chosen


def partition(
    box: Box, groups: Sequence[tuple[Sequence[Point], Kernel]], snap: Callable[[str, float], tuple[int, int]]
) -> list[tuple[Box, Kernel]]:
    """A decision tree's leaves. Each cut lies halfway between two groups, on a logarithmic scale.

    `snap` gives the values of a size on either side of a cut.
    """
    cuts = []
    for name in box if len({kernel for _, kernel in groups}) > 1 else ():
        ordered = sorted(groups, key=lambda group: min(point[name] for point in group[0]))
        for at in range(1, len(ordered)):
            below = max(point[name] for points, _ in ordered[:at] for point in points)
            above = min(point[name] for point in ordered[at][0])
            if below < above:
                mixed = sum(len({kernel for _, kernel in side}) for side in (ordered[:at], ordered[at:]))
                middle = min(max(math.sqrt(below * above), below), above - 1)
                cuts.append((mixed, -above / max(below, 1), name, middle, ordered[:at], ordered[at:]))
    if not cuts:
        return [(box, groups[0][1])]
    *_, name, middle, lower, upper = min(cuts, key=lambda cut: cut[:2])
    last, first = snap(name, middle)
    return [
        *partition(box | {name: (box[name][0], last)}, lower, snap),
        *partition(box | {name: (first, box[name][1])}, upper, snap),
    ]
