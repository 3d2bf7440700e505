"""What each element type can hold, and which of an array's values are marks and not measurements."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from tunefarm.checking.check import Array, is_inexact

SINGLE_ROUNDOFF = 2.0**-24
_SMALLEST_MASK = 1e4
_BLOCK = 1 << 13  # Elements. The temporary arrays of one block stay in the cache.


def roundoff(dtype: np.dtype[Any]) -> float:
    """The largest relative error of one rounding to a floating-point type."""
    return float(ml_dtypes.finfo(dtype).eps) / 2


def underflow(dtype: np.dtype[Any]) -> float:
    """What a result near zero may lose. Vector code flushes subnormal numbers, except float16's."""
    limits = ml_dtypes.finfo(dtype)
    return float(limits.smallest_subnormal if limits.minexp > -100 else 4 * limits.smallest_normal)


def is_float(value: Any) -> bool:
    return is_inexact(value.dtype.name)


def widened(value: Any) -> Any:
    """A copy in double precision."""
    return value.astype(np.complex128 if value.dtype.kind == "c" else np.float64)


def masks(values: Array) -> Array:
    """Where `values` holds an infinity, a NaN or one huge repeated number, such as -1e9 for "left out"."""
    sizes = np.abs(values)
    found = np.asarray(~np.isfinite(sizes))
    largest = np.max(sizes, where=~found, initial=0)
    if largest >= _SMALLEST_MASK * 0.99:  # bfloat16 rounds 1e4 down.
        peaks = sizes == largest
        if np.count_nonzero(peaks) > 1 and np.max(sizes, where=~(found | peaks), initial=0) < largest / 64:
            found |= peaks
    return found


def in_blocks(function: Callable[..., Array], *arrays: Array) -> Array:
    """An element-wise `function` of arrays of one shape, with no temporary array of their size."""
    flat = [np.reshape(each, -1) for each in arrays]
    result = np.empty(flat[0].size, function(*(each[:1] for each in flat)).dtype)
    for start in range(0, result.size, _BLOCK):
        result[start : start + _BLOCK] = function(*(each[start : start + _BLOCK] for each in flat))
    return result.reshape(np.shape(arrays[0]))


def sample(values: Array, most: int = 1 << 13) -> Array:
    """Enough of the elements for a median. The step is odd, so that it does not follow one column."""
    return values.reshape(-1)[:: values.size // most | 1]


def root_mean_square(values: Array) -> float:
    """Of the finite elements, with no overflow."""
    sizes = np.abs(widened(values[np.isfinite(values)]))
    largest = float(sizes.max(initial=0))
    return largest and largest * float(np.sqrt(np.mean((sizes / largest) ** 2)))
