"""A fixed cost plus a cost that grows with the size. Numbers in, a curve out."""

import bisect
import math
from collections.abc import Callable, Sequence

import msgspec
import numpy as np
from scipy.optimize import nnls

MIN_POINTS = 4
# From the simplest up. One term each: a sum of several would also fit a sudden jump, and hide it.
GROWTHS: dict[str, Callable[[float], float]] = {
    "n": lambda size: size,
    "n log n": lambda size: size * math.log2(size + 1),
    "n^2": lambda size: size**2,
    "n^3": lambda size: size**3,
}


class Fit(msgspec.Struct, frozen=True, kw_only=True):
    """`constant + slope * growth(size)`. If `withheld` gives a reason, it must not be used to predict."""

    growth: str = "n"
    constant: float = 0.0
    slope: float = 0.0
    worst_error: float = 0.0  # Relative, over the measured sizes.
    worst_size: int | None = None
    withheld: str | None = None

    def at(self, size: float) -> float | None:
        return None if self.withheld else self.constant + self.slope * GROWTHS[self.growth](size)


def fit(sizes: Sequence[int], values: Sequence[float], tolerance: float, floor: float = 0.0) -> Fit:
    """Least relative squares. Errors are relative to at least `floor`, below which a meter cannot see."""
    if len(set(sizes)) < MIN_POINTS:
        return Fit(withheld=f"only {len(set(sizes))} size(s) could be measured, and a fit needs {MIN_POINTS}")
    tried = [_fit_growth(growth, sizes, values, floor) for growth in GROWTHS]
    least = min(each.worst_error for each in tried)
    # A steeper growth is chosen only if it fits better by more than noise could explain.
    allowed = max(least, min(least + tolerance / 2, tolerance))
    best = next(each for each in tried if each.worst_error <= allowed)
    if best.worst_error <= tolerance:
        return best
    reason = f"the best curve misses size {best.worst_size} by {best.worst_error:.0%} (limit {tolerance:.0%})"
    return msgspec.structs.replace(best, withheld=reason)


def _fit_growth(growth: str, sizes: Sequence[int], values: Sequence[float], floor: float) -> Fit:
    grown, measured = np.array([GROWTHS[growth](float(size)) for size in sizes]), np.array(values, float)
    scales = np.maximum(measured, floor or 1e-300)
    terms = np.stack([np.ones_like(grown), grown], axis=1) / scales[:, None]
    norms = np.linalg.norm(terms, axis=0)
    constant, slope = nnls(terms / norms, measured / scales)[0] / norms
    errors = np.abs(constant + slope * grown - measured) / scales
    return Fit(
        growth=growth,
        constant=float(constant),
        slope=float(slope),
        worst_error=float(errors.max()),
        worst_size=sizes[int(errors.argmax())],
    )


def largest_under(curve: Fit, limit: float, highest: int) -> int:
    """The largest size up to `highest` that `curve` keeps within `limit`; 0 if there is none."""
    return bisect.bisect_right(range(1, highest + 1), limit, key=lambda size: curve.at(size) or 0)
