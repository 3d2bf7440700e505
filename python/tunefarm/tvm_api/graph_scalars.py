"""The graph's element-wise operators as TIR expressions.

TVM's own max, min and != take no care of NaN, and its simplifier turns `not a < b` into `b <= a`.
"""

import operator
from collections.abc import Callable
from typing import Any

from tunefarm.ir.graph import HALF_FLOATS, Node
from tunefarm.tvm_api.modules import tvm

tirx = tvm.tirx


def _dtype(value: Any) -> str:
    return str(value.ty.dtype)


def _like(number: float, value: Any) -> Any:
    return tirx.const(number, _dtype(value))


def _is_number(value: Any) -> bool:
    return isinstance(value, tirx.FloatImm) and value.value == value.value


def extreme(op: str, a: Any, b: Any) -> Any:
    """The "maximum" or the "minimum". It is NaN if either is, which against a number costs nothing."""
    if _dtype(a) == "bool":
        return tirx.Or(a, b) if op == "maximum" else tirx.And(a, b)
    if "float" not in _dtype(a):
        return tirx.max(a, b) if op == "maximum" else tirx.min(a, b)
    a, b = (b, a) if _is_number(a) else (a, b)
    loses = a < b if op == "maximum" else b < a
    return tirx.Select(loses if _is_number(b) else tirx.Or(loses, tirx.isnan(b)), b, a)


def _not(x: Any) -> Any:
    if _dtype(x) != "bool":
        return tirx.bitwise_not(x)
    return tirx.NE(tirx.bitwise_xor(x.astype("int32"), 1), tirx.const(0, "int32"))


def _cast(x: Any, dtype: str) -> Any:
    if dtype == "bool" and "float" in _dtype(x):
        return _not(tirx.EQ(x, _like(0, x)))
    if "float" in _dtype(x) and dtype in ("int8", "uint8", "int16", "uint16"):
        x = x.astype("int32")  # So that it wraps as in C on x86, and is not undefined.
    return (x.astype("float32") if _dtype(x) in HALF_FLOATS or dtype in HALF_FLOATS else x).astype(dtype)


def _order_key(x: Any, dtype: str) -> Any:
    magnitude = tirx.bitwise_and(tirx.reinterpret(dtype, x), tirx.max_value(dtype))
    return tirx.Select(x < _like(0, x), -magnitude, magnitude)


def _from_order_key(key: Any, dtype: str) -> Any:
    magnitude = tirx.reinterpret(dtype, tirx.max(key, -key))
    return tirx.Select(key < _like(0, key), magnitude * _like(-1, magnitude), magnitude)


def _quantize(x: Any, scale: Any, zero: Any, limits: tuple[int, int]) -> Any:
    """Max gives its second operand for a NaN."""
    steps = tirx.nearbyint(x / scale) + zero
    return tirx.Min(tirx.Max(steps, _like(limits[0], x)), _like(limits[1], x)).astype("int32")


def _shift(op: Callable[[Any, Any], Any], x: Any, count: Any) -> Any:
    """A count beyond the width shifts every bit out."""
    last = _like(tvm.DataType(_dtype(x)).bits - 1, x)
    is_beyond = tirx.Or(count < _like(0, x), count > last)
    safe = op(x, tirx.Select(is_beyond, last, count))
    return tirx.Select(is_beyond, op(safe, _like(1, x)), safe)


def _power(x: Any, y: Any) -> Any:
    """Integers are exact while a double holds them. TVM's own function warns of large exponents."""
    if "float" in _dtype(x):
        return tvm.ir.Call(tvm.ir.Op.get("tirx.pow"), [x, y], ret_ty=x.ty)
    return _power(x.astype("float64"), y.astype("float64")).astype(_dtype(x))


def _fmod(x: Any, y: Any) -> Any:
    """TVM's own has no code for a CPU."""
    return tirx.call_pure_extern(_dtype(x), "fmod" if _dtype(x) == "float64" else "fmodf", x, y)


def _by_kind(on_floats: Callable[..., Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: (on_floats if "float" in _dtype(values[0]) else otherwise)(*values)


def _logical(on_truths: Callable[..., Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: (on_truths if _dtype(a) == "bool" else otherwise)(a, b)


def _unchanged(x: Any) -> Any:
    return x


_FUNCTIONS = "sqrt exp log log1p erf sigmoid tanh sin cos tan sinh cosh asin acos atan asinh acosh atanh"
_SCALARS: dict[str, Callable[..., Any]] = {
    **{name: getattr(tirx, name) for name in _FUNCTIONS.split()},
    **{name: _by_kind(getattr(tirx, name), _unchanged) for name in ("floor", "ceil", "trunc")},
    "round": _by_kind(tirx.nearbyint, _unchanged),
    "broadcast_to": _unchanged,
    "add": _logical(tirx.Or, operator.add),
    "subtract": operator.sub,
    "multiply": _logical(tirx.And, operator.mul),
    "divide": _by_kind(operator.truediv, tirx.truncdiv),
    "floor_divide": _by_kind(lambda a, b: tirx.floor(a / b), tirx.floordiv),
    "fmod": _by_kind(_fmod, tirx.truncmod),
    "power": _power,
    "maximum": lambda a, b: extreme("maximum", a, b),
    "minimum": lambda a, b: extreme("minimum", a, b),
    "abs": tirx.abs,
    "negative": _by_kind(lambda x: x * _like(-1, x), lambda x: _like(0, x) - x),
    "isnan": tirx.isnan,
    "equal": tirx.EQ,
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "where": tirx.Select,
    "bitwise_and": _logical(tirx.And, tirx.bitwise_and),
    "bitwise_or": _logical(tirx.Or, tirx.bitwise_or),
    "bitwise_xor": _logical(lambda a, b: tirx.NE(a.astype("int32"), b.astype("int32")), tirx.bitwise_xor),
    "bitwise_not": _not,
    "left_shift": lambda x, count: _shift(operator.lshift, x, count),
    "right_shift": lambda x, count: _shift(operator.rshift, x, count),
    "dequantize": lambda x, scale, zero: (x.astype("int32") - zero).astype("float32") * scale,
}
_CONVERSIONS: dict[str, Callable[[Any, str], Any]] = {
    "astype": _cast,
    "widen": lambda x, dtype: x.astype(dtype),
    "reinterpret": lambda x, dtype: tirx.reinterpret(dtype, x),
    "order_key": _order_key,
    "from_order_key": _from_order_key,
}


def scalar(node: Node, *operands: Any) -> Any:
    if node.op in _CONVERSIONS:
        return _CONVERSIONS[node.op](operands[0], node.dtype)
    if node.op == "quantize":
        return _quantize(*operands, **node.attrs).astype(node.dtype)
    return _SCALARS[node.op](*operands)
