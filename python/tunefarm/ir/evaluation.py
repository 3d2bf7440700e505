"""The graph's operators in NumPy, for operands that are known when the model is compiled."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tunefarm.checking.check import Array, numpy_dtype
from tunefarm.ir.sizes import Extent, larger, least, most, smaller

Function = Callable[..., Any]
_MOST_SIZES = 256  # A larger tensor is no shape, so its arithmetic is left to run time.


def _divide(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _order_key(x: Array) -> Any:
    magnitude = np.abs(x).view(f"int{8 * x.itemsize}")
    return np.where(x < 0, -magnitude, magnitude)


def _quantize(x: Array, scale: Array, zero: Array, limits: tuple[int, int]) -> Any:
    return np.fmin(np.fmax(np.round(x / scale) + zero, limits[0]), limits[1])


def _slice(x: Array, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> Any:
    return x[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))][
        tuple(map(slice, shape))
    ]


def _gather(x: Array, *indices: Array) -> Any:
    return x[tuple(np.clip(each, 0, extent - 1) for each, extent in zip(indices, x.shape, strict=False))]


def _scatter(x: Array, rows: Array, updates: Array, reduction: str) -> Any:
    result, rows = x.copy(), rows.clip(0, len(x) - 1)
    if reduction:
        getattr(np, reduction).at(result, rows, updates)
    else:
        result[rows] = updates
    return result


def _softmax(x: Array, axis: int) -> Any:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _windows(x: Array, slides: Sequence[Sequence[int]]) -> Any:
    """[*places, *taps], given the taps, the stride and the dilation along each axis."""
    every = sliding_window_view(x, [(taps - 1) * apart + 1 for taps, _, apart in slides])
    return every[tuple(slice(None, None, each[n]) for n in (1, 2) for each in slides)]


def _pool(x: Array, reduction: str, slides: Sequence[Sequence[int]], shape: Sequence[int]) -> Any:
    return getattr(_windows(x, slides)[tuple(map(slice, shape))], reduction)(tuple(range(x.ndim, 2 * x.ndim)))


def _convolution(x: Array, weights: Array, groups: int, channels_last: bool, **window: Any) -> Any:
    if channels_last:
        x, weights = np.moveaxis(x, -1, 1), np.moveaxis(weights, (-1, -2), (0, 1))
    slides = [(1, 1, 1)] * 2 + list(
        zip(weights.shape[2:], window["strides"], window["dilation"], strict=True)
    )
    patches = _windows(np.pad(x, [(0, 0), (0, 0), *window["padding"]]), slides)
    rows = np.moveaxis(patches, 1, x.ndim - 1).reshape(-1, groups, 1, weights[0].size)
    sums = rows @ weights.reshape(groups, -1, weights[0].size).transpose(0, 2, 1)
    result = sums.reshape(len(x), *patches.shape[2 : x.ndim], -1)
    return result if channels_last else np.moveaxis(result, -1, 1)


_AS_NAMED = "add subtract multiply maximum minimum power floor_divide fmod abs negative sqrt exp log log1p"
_AS_NAMED += " tanh sin cos tan sinh cosh floor ceil round trunc isnan equal less where matmul"
_AS_NAMED += " bitwise_and bitwise_or bitwise_xor bitwise_not left_shift right_shift cumsum cumprod"
_ON_NUMBERS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _AS_NAMED.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "less_equal": lambda a, b, table=None: a <= b,  # `Faults.index` notes the extent that it tests.
    "divide": _divide,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "order_key": _order_key,
    "from_order_key": lambda key: np.copysign(np.abs(key).view(f"float{8 * key.itemsize}"), key),
    "reinterpret": lambda x, dtype: x.view(numpy_dtype(dtype)),
    "quantize": _quantize,
    "nn.softmax": _softmax,
    "nn.pad": lambda x, value, widths: np.pad(x, widths, constant_values=value),
    "scatter": _scatter,
    "pool": _pool,
    **{f"nn.conv{n}d": _convolution for n in (1, 2, 3)},
    "sort": lambda keys, count: np.argsort(~keys, -1, kind="stable")[:, :count],
    "extremes": lambda x: np.array([x.min(), x.max()]),
    "mean": lambda x, axes: x.mean(axes, keepdims=True),
    "max": lambda x, axes: x.max(axes, keepdims=True),
    "min": lambda x, axes: x.min(axes, keepdims=True),
}
# These serve tensors of symbolic sizes too.
_ON_ANYTHING: dict[str, Function] = {
    "astype": lambda x: x,
    "broadcast_to": np.broadcast_to,
    "permute_dims": np.transpose,
    "reshape": np.reshape,
    "slice": _slice,
    "concat": lambda *arrays, axis: np.concatenate(arrays, axis),
    "take": lambda x, index, axis: np.take(x, index.astype(np.int64), axis, mode="clip"),
    "gather": lambda x, *indices: _gather(x, *(each.astype(np.int64) for each in indices)),
    "sum": lambda x, axes: x.sum(axes, keepdims=True),
    "prod": lambda x, axes: x.prod(axes, keepdims=True),
}
_TAKES_SHAPE = ("broadcast_to", "slice", "pool")


def evaluated(
    op: str, arrays: Sequence[Array], shape: tuple[int, ...], dtype: str, attrs: Mapping[str, Any]
) -> Array | None:
    """None if it is left to run time. An array of objects holds symbolic sizes."""
    if op == "reshape":
        return arrays[0].reshape(shape)
    keywords = {**attrs, "shape": shape} if op in _TAKES_SHAPE else attrs
    if any(each.dtype == object for each in arrays):
        return _on_sizes(op, arrays, dtype, keywords)
    if (function := _ON_NUMBERS.get(op) or _ON_ANYTHING.get(op)) is None:
        return None
    if op == "power" and arrays[0].dtype.kind == "i":
        arrays = [arrays[0].astype(float), arrays[1]] if arrays[1].min() < 0 else arrays
    with np.errstate(all="ignore"):
        return np.asarray(function(*arrays, **keywords)).astype(numpy_dtype(dtype), copy=False)


class _Undecided(Exception):
    pass


def _is_below(a: Extent, b: Extent) -> bool:
    if least(a - b) < 0 <= most(a - b):
        raise _Undecided
    return most(a - b) < 0


def _is_equal(a: Extent, b: Extent) -> bool:
    if a != b and least(a - b) <= 0 <= most(a - b):
        raise _Undecided
    return a == b


def _quotient(a: Extent, b: Extent) -> Extent:
    if least(a) < 0 or least(b) < 0 or b == 0:
        raise _Undecided
    return a // b


_ON_SIZES: dict[str, Function] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "divide": _quotient,
    "floor_divide": lambda a, b: -_quotient(b - 1 - a, b) if _is_below(a, 0) else _quotient(a, b),
    "fmod": lambda a, b: a - _quotient(a, b) * b,
    "maximum": larger,
    "minimum": smaller,
    "abs": lambda a: larger(a, -a),
    "equal": _is_equal,
    "less": _is_below,
    "less_equal": lambda a, b: _is_below(a, b + 1),
    "where": lambda condition, a, b: a if condition else b,
    **dict.fromkeys(("floor", "ceil", "round", "trunc"), lambda a: a),
}


def _on_sizes(op: str, arrays: Sequence[Array], dtype: str, keywords: Mapping[str, Any]) -> Array | None:
    """Sizes are whole numbers, also where an exporter has cast them to floats."""
    numbers = [each for each in arrays if each.dtype != object]
    if any(each.size > _MOST_SIZES or not np.isfinite(each).all() or (each % 1).any() for each in numbers):
        return None
    if (op == "astype" and dtype == "bool") or (op == "divide" and "float" in dtype):
        return None
    whole = [each if each.dtype == object else np.vectorize(int, otypes=[object])(each) for each in arrays]
    try:
        if op in _ON_SIZES:
            return np.asarray(np.vectorize(_ON_SIZES[op], otypes=[object])(*whole), object)
        return np.asarray(_ON_ANYTHING[op](*whole, **keywords), object) if op in _ON_ANYTHING else None
    except (_Undecided, TypeError):  # The second is from an index that is itself symbolic.
        return None
