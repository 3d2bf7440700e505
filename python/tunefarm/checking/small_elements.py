"""Bounds that hold an output's small elements to their own size.

The ordinary bounds let a small element err by a typical one's rounding, because honest formulas such as
1 + tanh(x) do. An exp that gives 0 below some point passes them too, so losing such elements is a caveat.
"""

import numpy as np

from tunefarm.checking.check import Array
from tunefarm.checking.precision import is_float, masks, underflow, widened
from tunefarm.checking.reference import Answers
from tunefarm.checking.sensitivity import Experiments
from tunefarm.checking.tolerance import Bounds

_SMALL, _MANY = 2.0**-14, 0.01  # A share of the largest element, and a share of the elements.
_NUDGE = 2.0**-10
_STEADY, _ALLOWED = 1 / 8, 1 / 2  # Shares of an element's own size.


def has_many_small(answer: Array) -> bool:
    """An output of both signs passes through zero, and its small elements come from cancellation."""
    if not answer.size or not is_float(answer) or answer.dtype.kind == "c":
        return False
    numbers = widened(answer)
    numbers = np.where(masks(numbers), 0, numbers)
    if numbers.min() < 0 < numbers.max():
        return False
    sizes = np.abs(numbers)
    return bool(np.mean((sizes > _least(answer)) & (sizes < _SMALL * sizes.max())) >= _MANY)


def relative_bounds(experiments: Experiments, written: Answers) -> dict[int, Bounds] | None:
    """None if the reference cannot be nudged. Elements that a nudge moves far are left free."""
    nudge = experiments.nudge(_NUDGE, both_ways=True) if experiments.can_nudge else None
    if nudge is None or nudge.back is None:
        return None
    bounds = {}
    for index, answer in written.items():
        allowed = np.full(answer.shape, np.inf)
        if has_many_small(answer):
            exact = widened(experiments.centre[index])
            sizes = np.abs(exact)
            steady = sizes > _least(answer)
            for nudged in (nudge.forth[index], nudge.back[index]):
                steady &= np.abs(widened(nudged) - exact) < _STEADY * sizes
            # If the reference as written loses small elements, a kernel may too.
            if (np.abs(widened(answer) - exact) < _STEADY * sizes)[steady].all():
                allowed = np.where(steady, _ALLOWED * sizes, allowed)
        bounds[index] = Bounds(answer, allowed)
    return bounds


def _least(answer: Array) -> float:
    """Below this, a product of two such numbers underflows, and good code may cut off."""
    return float(underflow(answer.dtype) ** 0.5)
