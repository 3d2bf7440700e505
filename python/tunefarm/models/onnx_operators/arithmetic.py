"""Element-wise operators and reductions."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from tunefarm.ir.graph import Node, Unsupported, arange, cast, constant, elementwise, made, reshape, where
from tunefarm.ir.operators import arithmetic as a
from tunefarm.ir.operators.faults import Faults
from tunefarm.ir.operators.layers import log_softmax, softmax
from tunefarm.ir.operators.moving import along, axis_of, flattened, flipped, padded, replaced, squeeze
from tunefarm.models.onnx_operators.table import (
    MICROSOFT,
    converts,
    extents,
    integer,
    integers,
    known,
    moves,
    type_name,
)

_SELU = {"alpha": 1.67326319217681884765625, "gamma": 1.05070102214813232421875}
_AS_NAMED = "Abs Sqrt Exp Log Log1p Erf Sigmoid Tanh Sin Cos Tan Sinh Cosh Floor Ceil Round"
_AS_NAMED += " Asin Acos Atan Asinh Acosh Atanh"
UNARY: dict[str, Callable[..., Node]] = {
    **{name: partial(elementwise, name.lower()) for name in _AS_NAMED.split()},
    **dict.fromkeys(("Not", "BitwiseNot"), operator.invert),
    "Neg": operator.neg,
    "IsNaN": a.isnan,
    "Sign": a.sign,
    "Relu": a.relu,
    "Expm1": a.expm1,
    "Softplus": a.softplus,
    "Reciprocal": lambda x: 1 / x,
    "Softsign": lambda x: x / (a.absolute(x) + 1),
    "Mish": lambda x: x * a.tanh(a.softplus(x)),
    "HardSwish": lambda x: x * a.hard_sigmoid(x),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: a.hard_sigmoid(x, alpha, beta),
    "LeakyRelu": lambda x, *, alpha=0.01: a.leaky_relu(x, alpha),
    "ThresholdedRelu": lambda x, *, alpha=1.0: where(x > alpha, x, 0),
    "Elu": lambda x, *, alpha=1.0: a.elu(x, alpha),
    "Celu": lambda x, *, alpha=1.0: a.elu(x, alpha, inner=1 / alpha),
    "Selu": lambda x, *, alpha=_SELU["alpha"], gamma=_SELU["gamma"]: a.elu(x, alpha, gamma),
    "Gelu": lambda x, *, approximate="none": a.gelu(x, approximate),
    f"{MICROSOFT}Gelu": lambda x: a.gelu(x),
    f"{MICROSOFT}QuickGelu": lambda x, *, alpha=1.702: x * a.sigmoid(x * alpha),
    "ai.onnx.ml.Binarizer": lambda x, *, threshold=0.0: cast(x > threshold, x.dtype),
}
_BINARY: dict[str, Callable[[Node, Node], Node]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Pow": a.power,
    "Equal": a.equal,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    **dict.fromkeys(("And", "BitwiseAnd"), operator.and_),
    **dict.fromkeys(("Or", "BitwiseOr"), operator.or_),
    **dict.fromkeys(("Xor", "BitwiseXor"), partial(elementwise, "bitwise_xor")),
}
_REDUCTIONS: dict[str, Callable[[Node, list[int] | None, bool], Node]] = {
    **{name: partial(a.reduced, name.lower()) for name in ("Sum", "Mean", "Max", "Min", "Prod")},
    "L1": lambda x, *over: a.reduced("sum", a.absolute(x), *over),
    "L2": lambda x, *over: _in_floats(a.sqrt, a.reduced("sum", x * x, *over)),
    "SumSquare": lambda x, *over: a.reduced("sum", x * x, *over),
    "LogSum": lambda x, *over: _in_floats(a.log, a.reduced("sum", x, *over)),
    "LogSumExp": lambda x, *over: _in_floats(lambda y: a.log_sum_exp(y, *over), x),
}


def _in_floats(function: Callable[[Node], Node], x: Node) -> Node:
    return function(x) if x.is_float else cast(function(cast(x, "float64")), x.dtype)


def _aligned(x: Node, y: Node, axis: int | None) -> Node:
    """Before opset 7, `axis` says where the second operand's axes begin."""
    return y if axis is None else reshape(y, y.shape + (1,) * (x.rank - axis_of(axis, x.rank) - y.rank))


def _binary(
    function: Callable[[Node, Node], Node], x: Node, y: Node, *, broadcast: int = 0, axis: Any = None
) -> Node:
    return function(x, _aligned(x, y, axis if broadcast else None))


def _reduction(
    function: Callable[..., Node],
    x: Node,
    axes: Any = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Node:
    named = [] if axes is None else integers(axes, "axes")
    return function(x, named if named or noop_with_empty_axes else None, bool(keepdims))


def _along_rows(function: Callable[[Node, int], Node], x: Node, *, opset: int, axis: Any = None) -> Node:
    """Before opset 13, a row is all the axes from `axis` on."""
    if opset >= 13:
        return function(x, -1 if axis is None else axis)
    axis = axis_of(1 if axis is None else axis, x.rank)
    return function(x, axis) if axis == x.rank - 1 else reshape(function(flattened(x, axis), 1), x.shape)


def _hardmax(x: Node, axis: int) -> Node:
    places = along(arange(x.shape[axis]), axis, x.rank)
    return cast(a.equal(places, a.arg_extreme(x, axis, largest=True)), x.dtype)


def _arg(largest: bool, x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Node:
    places = a.arg_extreme(x, axis, largest=largest, last=bool(select_last_index))
    return places if keepdims else squeeze(places, axis)


def _scan(op: str, x: Node, axis: Node, *, exclusive: int = 0, reverse: int = 0) -> Node:
    along_axis = axis_of(integer(axis, "axis"), x.rank)
    x = flipped(x, along_axis) if reverse else x
    if exclusive:
        x = padded(x, replaced([(0, 0)] * x.rank, along_axis, (1, -1)), value=int(op == "cumprod"))
    x = a.scanned(op, x, along_axis)
    return flipped(x, along_axis) if reverse else x


def _variadic(function: Callable[[Node, Node], Node], *operands: Node) -> Node:
    return reduce(function, operands)


_OTHERS: dict[str, Callable[..., Node]] = {
    **UNARY,
    **{name: partial(_binary, each) for name, each in _BINARY.items()},
    **{f"Reduce{name}": partial(_reduction, each) for name, each in _REDUCTIONS.items()},
    "Softmax": partial(_along_rows, softmax),
    "LogSoftmax": partial(_along_rows, log_softmax),
    "Hardmax": partial(_along_rows, _hardmax),
    "ArgMax": partial(_arg, True),
    "ArgMin": partial(_arg, False),
    "CumSum": partial(_scan, "cumsum"),
    "CumProd": partial(_scan, "cumprod"),
    "Sum": partial(_variadic, operator.add),
    "Max": partial(_variadic, a.maximum),
    "Min": partial(_variadic, a.minimum),
    "Mean": lambda *operands: _variadic(operator.add, *operands) / len(operands),
}
for name, function in _OTHERS.items():
    converts(name)(function)


@converts("Div")
def _divide(x: Node, y: Node, *, faults: Faults, broadcast: int = 0, axis: Any = None) -> Node:
    return _binary(partial(faults.divided, "divide"), x, y, broadcast=broadcast, axis=axis)


@converts("Mod")
def _mod(x: Node, y: Node, *, faults: Faults, fmod: int = 0) -> Node:
    remainder = faults.divided("fmod", x, y)
    return remainder if fmod else a.with_sign_of_divisor(remainder, y)


@converts("BitShift")
def _shift(x: Node, count: Node, *, direction: str) -> Node:
    return elementwise(f"{direction.lower()}_shift", x, count)


@converts("PRelu")
def _prelu(x: Node, slope: Node, *, opset: int) -> Node:
    return a.leaky_relu(x, along(slope, 1, x.rank) if opset < 7 else slope)


@converts("Clip")
def _clip(x: Node, min: Any = None, max: Any = None) -> Node:
    """A bound that is NaN is no bound."""
    low, high = (
        where(a.isnan(each), missing, each) if isinstance(each, Node) and x.is_float else each
        for each, missing in ((min, -math.inf), (max, math.inf))
    )
    return a.clip(x, low, high)


@converts("IsInf")
def _isinf(x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    return a.isinf(x) & where(x > 0, constant(bool(detect_positive)), bool(detect_negative))


@converts("TopK")
def _top(x: Node, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Node, Node]:
    return a.top(x, axis, extents(k, "k")[0], largest=bool(largest))


@moves("Where")
def _where(condition: Node, x: Node, y: Node) -> Node:
    return where(condition, x, y)


@moves("Cast")
def _cast(x: Node, *, to: Any, saturate: int = 1, round_mode: str = "") -> Node:
    return cast(x, type_name(to))


@moves("CastLike")
def _cast_like(x: Node, like: Node, *, saturate: int = 1, round_mode: str = "") -> Node:
    if "source_type" in like.attrs:
        raise Unsupported(f"it has the type {like.attrs['source_type']}")
    return cast(x, like.dtype)


@moves("BitCast")
def _bit_cast(x: Node, *, to: int) -> Node:
    dtype = type_name(to)
    if "bool" in (x.dtype, dtype) or x.dtype == dtype:
        return cast(x, dtype)
    return made("reinterpret", (x,), x.shape, dtype, dtype=dtype)


@moves("Dropout")
def _dropout(
    x: Node,
    ratio: Any = 0.5,
    training: Node | None = None,
    *,
    faults: Faults,
    seed: int = 0,
    is_test: int = 1,
) -> tuple[Node, Node]:
    if training is not None:
        share = (
            ratio if isinstance(ratio, Node) else constant(known(0.5 if ratio is None else ratio, "ratio"))
        )
        faults.forbid(training & (share > 0), "training mode, in which its results are random")
    return x, made("broadcast_to", (constant(True),), x.shape)
