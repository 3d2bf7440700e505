"""Checking the check: plainly wrong answers that a tolerance must refuse."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tunefarm.checking.check import Array
from tunefarm.checking.precision import is_float, roundoff, widened

_PLAIN_DIFFERENCE = 2.0**-12  # Anything closer to the answer than this may be the answer, rounded.


def blindness(expected: Array, inputs: Sequence[Array]) -> str:
    """Why no tolerance could tell right from wrong on these inputs, if that is so."""
    numbers = widened(expected)
    if expected.size and not np.isfinite(numbers).any():
        return "the reference gives no finite number for these inputs"
    if expected.size > 1 and inputs and not numbers.any():
        return "the reference gives nothing but zeros for these inputs"
    return ""


def passing_decoy(expected: Array, inputs: Sequence[Array], passes: Callable[[Array], bool]) -> str:
    """The name of a wrong answer that `passes`, if there is one."""
    for name, decoy in _decoys(expected, inputs):
        if passes(decoy) and _is_plainly_wrong(decoy, expected):
            return name
    return ""


def _decoys(expected: Array, inputs: Sequence[Array]) -> Iterator[tuple[str, Array]]:
    yield "all zeros", np.zeros_like(expected)
    for each in inputs:
        if each.size == expected.size and each.dtype.kind == expected.dtype.kind:
            yield "a copy of the input", each.reshape(expected.shape).astype(expected.dtype)
    yield "the answer shifted by one element", np.roll(expected, 1)


def _is_plainly_wrong(decoy: Array, expected: Array) -> bool:
    if not is_float(expected):
        return bool((np.abs(widened(decoy) - widened(expected)) > 1).any())
    share = max(4 * roundoff(expected.dtype), _PLAIN_DIFFERENCE)
    return bool((np.abs(widened(decoy) - widened(expected)) > share * np.abs(widened(expected))).any())
