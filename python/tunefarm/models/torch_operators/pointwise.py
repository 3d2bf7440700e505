"""Element-wise operators. Their operands arrive in the type that PyTorch computes in."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from tunefarm.ir.graph import (
    Node,
    cast,
    constant,
    elementwise,
    number,
    where,
)
from tunefarm.ir.operators import arithmetic as a
from tunefarm.ir.operators.faults import Faults

Table = dict[str, Callable[..., Any]]


def _quotient(x: Node, y: Node, *, faults: Faults, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor" and x.is_float:  # As Python has it, so that x = y * quotient + remainder.
        exact = elementwise("round", (x - a.with_sign_of_divisor(elementwise("fmod", x, y), y)) / y)
        return where(a.equal(y, 0), x / y, exact)
    quotient = faults.divided("floor_divide" if rounding_mode == "floor" else "divide", x, y)
    return elementwise("trunc", quotient) if rounding_mode == "trunc" else quotient


def _power(x: Node, y: Node) -> Node:
    if number(y) not in (0.5, -0.5):
        return a.power(x, y)
    return a.sqrt(x) if number(y) == 0.5 else 1 / a.sqrt(x)


def _atan2(y: Node, x: Node) -> Node:
    ratio = where(
        a.equal(y, 0) & ~a.isnan(x), y, where(a.isinf(x) & a.isinf(y), a.sign(y) * a.sign(x), y / x)
    )
    turn = where((y < 0) | (1 / y < 0), constant(-math.pi, x.dtype), math.pi)
    return elementwise("atan", ratio) + where((x < 0) | (1 / x < 0), turn, 0)


def _round(x: Node, *, decimals: int = 0) -> Node:
    scale = math.pow(10, decimals)
    return elementwise("round", x * scale) / scale


def _softplus(x: Node, beta: Any = 1, threshold: Any = 20) -> Node:
    return where(x * beta > threshold, x, a.softplus(x * beta) / beta)


_AS_NAMED = (
    "abs sqrt exp log log1p erf sigmoid tanh sin cos tan sinh cosh asin acos atan asinh acosh atanh floor"
)
_AS_NAMED += " ceil trunc maximum minimum bitwise_and bitwise_or bitwise_xor bitwise_not"
COMPARISONS: Table = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": a.equal,
    "ne": lambda x, y: ~a.equal(x, y),
}
POINTWISE: Table = {
    **COMPARISONS,
    **{name: partial(elementwise, name) for name in _AS_NAMED.split()},
    **{f"logical_{name}": partial(elementwise, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), partial(elementwise, "left_shift")),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), partial(elementwise, "right_shift")),
    "clamp": lambda x, low=None, high=None: a.clip(x, low, high),
    "hardtanh": lambda x, low=-1, high=1: a.clip(x, low, high),
    "add": lambda x, y, *, alpha=1: x + y * alpha,
    "sub": lambda x, y, *, alpha=1: x - y * alpha,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _quotient,
    "fmod": lambda x, y, *, faults: faults.divided("fmod", x, y),
    "remainder": lambda x, y, *, faults: a.with_sign_of_divisor(faults.divided("fmod", x, y), y),
    "pow": _power,
    "atan2": _atan2,
    "round": _round,
    "where": where,
    "sign": lambda x: cast(x > 0, x.dtype) - cast(x < 0, x.dtype),
    "rsqrt": lambda x: 1 / a.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "expm1": a.expm1,
    "exp2": lambda x: a.power(constant(2, x.dtype), x),
    "log2": lambda x: a.log(x) / math.log(2),
    "log10": lambda x: a.log(x) / math.log(10),
    "erfc": lambda x: 1 - a.erf(x),
    "relu": a.relu,
    "leaky_relu": lambda x, slope=0.01: a.leaky_relu(x, slope),
    "elu": a.elu,
    "gelu": a.gelu,
    "silu": lambda x: x * a.sigmoid(x),
    "softplus": _softplus,
}
