"""Medians with distribution-free intervals. Timings have outliers, so nothing here assumes a bell curve."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

CONFIDENCE = 0.99


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    ordered: Sequence[float] = field(default=(), compare=False, repr=False)  # The samples behind a median.

    @property
    def interval(self) -> tuple[float, float]:
        return self.low, self.high

    @property
    def relative_width(self) -> float:
        return (self.high - self.low) / self.value

    def scaled(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, self.low * factor, self.high * factor)


@cache
def _discardable(count: int, confidence: float) -> int:
    """How many samples may go from each end while the rest still brackets the median (the sign test)."""
    allowed = (1 - confidence) / 2
    tail = 0
    for discarded in range(count // 2 + 1):
        tail += math.comb(count, discarded)
        if tail / 2**count > allowed:
            return max(discarded - 1, 0)
    return 0


def median_estimate(samples: Sequence[float], confidence: float = CONFIDENCE) -> Estimate:
    """The median and its interval. With too few samples for `confidence` (8 for 99%), their whole range."""
    ordered = sorted(samples)
    discarded = _discardable(len(ordered), confidence)
    return Estimate(statistics.median(ordered), ordered[discarded], ordered[-1 - discarded], ordered)


@cache
def _discardable_over_looks(first: int, last: int) -> dict[int, int]:
    """Like `_discardable`, for each count from `first` to `last`, with one chance of a miss among them all.

    Each look may spend an equal share of that chance, and what earlier ones left. -1 means no interval.
    """
    chances = [1.0]  # That so many samples lie below the true median, and no look has missed it yet.
    spent, found = 0.0, {}
    for count in range(1, last + 1):
        chances = [(a + b) / 2 for a, b in zip([0.0, *chances], [*chances, 0.0], strict=True)]
        allowed = (1 - CONFIDENCE) * (count - first + 1) / (last - first + 1)
        edge = 0
        while spent + 2 * chances[edge] <= allowed:
            spent += 2 * chances[edge]
            chances[edge] = chances[-1 - edge] = 0.0
            edge += 1
        found[count] = edge - 1
    return found


def over_looks(median: Estimate, first: int, last: int) -> Estimate:
    """`median` with an interval that holds for a caller who looks after each of samples `first` to `last`."""
    if not (ordered := median.ordered):
        return median
    discarded = _discardable_over_looks(first, last)[len(ordered)]
    if discarded < 0:
        return Estimate(median.value, 0.0, math.inf)
    return Estimate(median.value, ordered[discarded], ordered[-1 - discarded])


def paired_ratio(times: Sequence[float], base: Sequence[float], confidence: float = CONFIDENCE) -> Estimate:
    """`times` over `base`, round by round, so that drift common to a round cancels."""
    return median_estimate([time / other for time, other in zip(times, base, strict=True)], confidence)


def relative_spread(samples: Sequence[float]) -> float:
    """The median absolute deviation over the median, scaled to read like a coefficient of variation."""
    middle = statistics.median(samples)
    return 1.4826 * statistics.median(abs(sample - middle) for sample in samples) / middle
