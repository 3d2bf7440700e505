"""Element-wise functions and reductions. Each passes NaN on, and overflows only where its value does."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tunefarm.ir.graph import (
    Node,
    Operand,
    Unsupported,
    arange,
    broadcast,
    cast,
    common_shape,
    constant,
    elementwise,
    made,
    number,
    reshape,
    where,
)
from tunefarm.ir.operators.moving import (
    axis_of,
    flattened,
    full,
    gather,
    move_axis,
    places_along,
    replaced,
    squeeze,
)
from tunefarm.ir.sizes import Extent


def _primitive(op: str) -> Callable[..., Node]:
    return partial(elementwise, op)


exp, log, log1p, sqrt, tanh, erf = map(_primitive, ("exp", "log", "log1p", "sqrt", "tanh", "erf"))
sigmoid, absolute, floor, isnan = map(_primitive, ("sigmoid", "abs", "floor", "isnan"))
equal, maximum, minimum = map(_primitive, ("equal", "maximum", "minimum"))


def clip(x: Node, low: Operand | None, high: Operand | None) -> Node:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def relu(x: Node) -> Node:
    return maximum(x, 0)


def leaky_relu(x: Node, slope: Operand) -> Node:
    return where(x < 0, x * slope, x)


def expm1(x: Node) -> Node:
    """Near 0, where exp(x) - 1 would cancel, it is 2 t / (1 - t) with t = tanh(x / 2)."""
    half = tanh(x * 0.5)
    return where(absolute(x) < 1, 2 * half / (1 - half), exp(x) - 1)


def elu(x: Node, alpha: float = 1.0, scale: float = 1.0, inner: float = 1.0) -> Node:
    return where(x > 0, x, expm1(x * inner) * alpha) * scale


def softplus(x: Node) -> Node:
    return relu(x) + log1p(exp(-absolute(x)))


def hard_sigmoid(x: Node, alpha: float = 1 / 6, beta: float = 0.5) -> Node:
    return clip(x * alpha + beta, 0, 1)


def gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return x * 0.5 * (tanh(x * (x * x * 0.044715 + 1) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)


def sign(x: Node) -> Node:
    return where(x > 0, 1, where(x < 0, constant(-1, x.dtype), x))


def isinf(x: Node) -> Node:
    return equal(absolute(x), math.inf) if x.is_float else full(x.shape, False, "bool")


def power(x: Node, exponent: Node) -> Node:
    """The result has the type of `x`."""
    known, shape = number(exponent), common_shape(x.shape, exponent.shape)
    if known in (1, 2, 3) or (x.is_float and known in (0.5, 0.75, -0.5, -1)):
        return broadcast(_small_power(x, known), shape)
    if x.is_float or exponent.is_float:
        kind = x.dtype if x.is_float else "float64"
        return cast(elementwise("power", cast(x, kind), cast(exponent, kind)), x.dtype)
    return elementwise("power", x, cast(exponent, x.dtype))


def _small_power(x: Node, exponent: float | None) -> Node:
    if exponent in (1, 2, 3):
        return x if exponent == 1 else x * x if exponent == 2 else x * x * x
    if exponent == -1:
        return 1 / x
    root = where(equal(x, -math.inf), math.inf, absolute(sqrt(x)))  # As pow() has it for -inf and -0.
    return root if exponent == 0.5 else 1 / root if exponent == -0.5 else root * sqrt(root)


def with_sign_of_divisor(remainder: Node, divisor: Node) -> Node:
    """From C's remainder to Python's."""
    is_opposed = ((remainder < 0) & (divisor > 0)) | ((remainder > 0) & (divisor < 0))
    return where(is_opposed, remainder + divisor, remainder)


def order_key(x: Node) -> Node:
    """Integers in the order of `x`, with NaN greatest."""
    if not x.is_float:
        return cast(x, "int32") if x.dtype == "bool" else x
    wide = x if x.dtype == "float64" else cast(x, "float32")
    return made("order_key", (wide,), x.shape, wide.dtype.replace("float", "int"))


def through_keys(x: Node, greatest: Callable[[Node], Node]) -> Node:
    """A maximum that passes NaN on, from one of integers, whose terms may be taken in any order."""
    keys = greatest(order_key(x))
    if x.is_float:
        keys = made("from_order_key", (keys,), keys.shape, keys.dtype.replace("int", "float"))
    return cast(keys, x.dtype)


def reduced(op: str, x: Node, axes: Sequence[int] | None = None, keepdims: bool = True) -> Node:
    """One of `REDUCTIONS`, by default over all axes."""
    named = sorted({axis_of(each, x.rank) for each in (range(x.rank) if axes is None else axes)})
    long = tuple(axis for axis in named if x.rank and x.shape[axis] != 1)
    shape = [1 if axis in long else extent for axis, extent in enumerate(x.shape)]

    def plain(op: str, x: Node) -> Node:
        return made(op, (x,), shape, axes=long)

    if not long:
        result = x
    elif any(x.shape[axis] == 0 for axis in long):
        result = full(shape, _of_nothing(op, x.dtype), x.dtype)
    elif op == "max":
        result = through_keys(x, partial(plain, op))
    elif op == "min" and (x.is_float or x.dtype == "bool"):
        result = -reduced("max", -x, long) if x.is_float else ~reduced("max", ~x, long)
    elif op == "mean" and not x.is_float:
        result = cast(plain("sum", cast(x, "int64")) / math.prod(x.shape[axis] for axis in long), x.dtype)
    else:
        result = plain(op, x)
    return result if keepdims else squeeze(result, *named)


def _of_nothing(op: str, dtype: str) -> float:
    if op not in ("max", "min"):
        return {"sum": 0, "prod": 1, "mean": math.nan}[op]
    if "int" in dtype:
        return int(np.iinfo(dtype).min if op == "max" else np.iinfo(dtype).max)
    return op == "min" if dtype == "bool" else math.inf if op == "min" else -math.inf


def log_sum_exp(x: Node, axes: Sequence[int] | None, keepdims: bool) -> Node:
    top = reduced("max", x, axes)
    shift = where(isinf(top), 0, top)
    total = log(reduced("sum", exp(x - shift), axes, keepdims))
    return total + reshape(shift, total.shape)


def arg_extreme(x: Node, axis: int, *, largest: bool, last: bool = False) -> Node:
    """The place of the first, or `last`, greatest or least element. The axis stays. NaN beats any number."""
    if not x.rank:
        return constant(0, "int64")
    axis = axis_of(axis, x.rank)
    keys = order_key(x) if largest else order_key(-x) if x.is_float else ~order_key(x)
    is_best, places = equal(keys, reduced("max", keys, [axis])), arange(x.shape[axis], x.rank - 1 - axis)
    if last:
        return reduced("max", where(is_best, places, 0), [axis])
    return reduced("min", where(is_best, places, x.shape[axis] - 1), [axis])


def top(x: Node, axis: int, count: Extent, *, largest: bool) -> tuple[Node, Node]:
    """The first values of a stable sort, and their places."""
    axis = axis_of(axis, x.rank)
    if isinstance(excess := count - x.shape[axis], int) and excess > 0:
        raise Unsupported(f"it asks for {count} of {x.shape[axis]} elements")
    keys = move_axis(order_key(x) if largest else ~order_key(x), axis, -1)
    rows = flattened(keys, -1)
    found = made("sort", (rows,), (rows.shape[0], count), "int64", count=count)
    places = move_axis(reshape(found, replaced(keys.shape, x.rank - 1, count)), -1, axis)
    return gather(x, *places_along(places, axis)), places


def scanned(op: str, x: Node, axis: int) -> Node:
    """A cumsum or a cumprod."""
    axis = axis_of(axis, x.rank)
    return x if not x.rank or x.shape[axis] == 1 else made(op, (x,), x.shape, axis=axis)
