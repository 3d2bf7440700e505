"""The C library's float32 functions as branch-free arithmetic on vectors of any width.

Each is within a few units in the last place, and right for NaN, infinities and denormals. The
coefficients, lowest power first, come from tools/fit_vector_math.py.
"""

import math
from collections.abc import Callable, Sequence

from tunefarm.codegen.polynomials import at_least, at_most, polynomial
from tunefarm.codegen.vectors import fold_lanes
from tunefarm.codegen.wide_math import FLOAT64
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Const, Expr, Op, Read
from tunefarm.ir.statements import Body

_EXP = (1.0, 0.9999997, 0.4999915, 0.16667636, 0.04189793, 0.008290315)
_EXP2 = (1.0, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727)
_LOG = (1.0, -0.4999999, 0.3333395, -0.25001755, 0.19962072, -0.16570508, 0.14917974, -0.14307521, 0.08734841)
_ERF = (
    (1.1283792, 0.18915936, 0.052601684, 0.0037165352, 0.00028456378, 2.0704238e-06),
    (1.0, 0.5009711, 0.113609694, 0.014870965, 0.0011520514, 3.828454e-05),
)
_TANH = (
    (1.0, 0.13383982, 0.003498997, 2.0661279e-05, 1.3419841e-08),
    (1.0, 0.46717304, 0.02589021, 0.00032910402, 7.804738e-07),
)
_SIN = (1.0, -0.16666658, 0.008333035, -0.00019807159, 2.6001708e-06)
_ATAN = (
    1.0,
    -0.33333153,
    0.19993773,
    -0.14211056,
    0.106660046,
    -0.07552214,
    0.04321185,
    -0.016367923,
    0.002920691,
)

# Adding this rounds a small number to a whole one, and leaves that in the low bits.
_ROUNDER = 1.5 * 2**23
# The first part is so short that its product with any exponent is exact.
_LN2 = (45426 / 2**16, math.log(2) - 45426 / 2**16)
_SIGN = -(2**31)
_LARGEST_QUICK_ANGLE = 2.0**16
_LARGEST_MULTIPLIED_POWER = 4


def _bits(x: Expr) -> Expr:
    return ir.reinterpret(x, "int32")


def _float(bits: Expr) -> Expr:
    return ir.reinterpret(bits, "float32")


def _split_exponent(body: Body, x: Expr, bias: int) -> tuple[Expr, Expr]:
    """(n + bias in the low bits, r), where x = n ln 2 + r."""
    rounded = body.let(ir.fma(x, 1 / math.log(2), _ROUNDER + bias))
    n = body.let(rounded - (_ROUNDER + bias))
    return _bits(rounded), body.let(ir.fma(n, -_LN2[1], ir.fma(n, -_LN2[0], x)))


def _scaled(body: Body, value: Expr, exponent: Expr) -> Expr:
    """value * 2 ** (exponent - 254). Two steps reach the denormals and infinity."""
    half = body.let(exponent >> 1)
    return value * _float(half << 23) * _float((exponent - half) << 23)


def _exp(body: Body, x: Expr) -> Expr:
    exponent, rest = _split_exponent(body, at_most(body, at_least(body, x, -110), 89), 254)
    return _scaled(body, polynomial(rest, _EXP), exponent)


def _exp_nonpositive(body: Body, x: Expr) -> Expr:
    """One step of scaling is enough here, with 2 ** -32 moved into the polynomial. At -110 the scale is 0."""
    exponent, rest = _split_exponent(body, at_least(body, x, -110), 127 + 32)
    return polynomial(rest, [each * 2.0**-32 for each in _EXP]) * _float(exponent << 23)


def _exp2(body: Body, x: Expr) -> Expr:
    x = at_most(body, at_least(body, x, -160), 129)
    rounded = body.let(x + (_ROUNDER + 254))
    rest = body.let(x - (rounded - (_ROUNDER + 254)))
    return _scaled(body, polynomial(rest, _EXP2), _bits(rounded))


def _split_power(body: Body, x: Expr) -> tuple[Expr, Expr]:
    """(n, f), where x = 2 ** n * (1 + f), with 1 + f between the square roots of 1/2 and 2."""
    is_denormal = body.let(x < 2.0**-126)
    bits = body.let(_bits(ir.select(is_denormal, x * 2.0**23, x)))
    power = body.let((bits - 0x3F3504F3) >> 23)
    whole = ir.cast(power, "float32") - ir.select(is_denormal, Const(23, "float32"), 0)
    return whole, body.let(_float(bits - (power << 23)) - 1)


def _logarithm(body: Body, x: Expr, base: float) -> Expr:
    whole, f = _split_power(body, x)
    fraction = ir.fma(f * f, polynomial(f, _LOG[1:]), f)
    scaled = fraction if base == math.e else fraction * (1 / math.log(base))
    finite = ir.select(x < math.inf, ir.fma(whole, math.log(2, base), scaled), x)
    return ir.select(x > 0, finite, ir.select(ir.equal(x, 0), -math.inf, _not_a_number(x.lanes)))


def _not_a_number(lanes: int) -> Expr:
    return _float(Const(0x7FC00000, "int32", lanes))


def _log1p(body: Body, x: Expr) -> Expr:
    rounded = body.let(x + 1)
    logarithm = body.let(_logarithm(body, rounded, math.e))
    lost = ir.select((rounded > 0) & (rounded < 2.0**24), (x - (rounded - 1)) / rounded, 0)
    return ir.select(ir.equal(rounded, 1), x, logarithm + lost)


def _saturating(body: Body, x: Expr, reach: float, ratio: tuple[Sequence[float], Sequence[float]]) -> Expr:
    """An odd function that is 1 beyond `reach`. There the ratio is constant, so the product passes 1."""
    square = at_most(body, x * x, reach**2)
    value = x * polynomial(square, ratio[0]) / polynomial(square, ratio[1])
    return at_most(body, at_least(body, value, -1), 1)


def _pi_in_parts() -> list[float]:
    """Pi to 72 bits, in parts that each fit a float32."""
    whole = 0xC90FDAA22168C234C4
    return [(whole >> shift & 0xFFFFFF) * 2.0 ** (shift - 70) for shift in (48, 24, 0)]


def _sine(body: Body, x: Expr, name: str) -> Expr:
    """Needs a fused multiply-add. A vector with a large angle in it goes to the C library."""
    size = body.let(_float(_bits(x) & ~_SIGN))
    shift = 0.5 if name == "cos" else 0.0
    rounded = body.let(ir.fma(size, 1 / math.pi, shift) + _ROUNDER)
    half_turns = body.let(rounded - _ROUNDER - shift)
    rest = size
    for part in _pi_in_parts():
        rest = body.let(ir.fma(half_turns, -part, rest))
    square = body.let(rest * rest)
    sine = rest * polynomial(square, _SIN)
    sign = _bits(rounded) << 31 if name == "cos" else (_bits(rounded) << 31) ^ (_bits(x) & _SIGN)
    result = body.register(_float(_bits(sine) ^ sign))
    is_large = ir.cast(size > _LARGEST_QUICK_ANGLE, "int32")
    with body.when(fold_lanes(body, is_large, lambda a, b: a | b) > 0):
        body.assign(result, per_lane(body, name, [x], "float32"))
    return result


def _power(body: Body, x: Expr, exponent: float) -> Expr | None:
    if exponent == 0.5:  # Unlike a square root, it is positive for -0 and -infinity.
        return ir.select(ir.equal(x, -math.inf), math.inf, _magnitude(_square_root(x)))
    if exponent == -1:
        return 1 / x
    if exponent in range(1, _LARGEST_MULTIPLIED_POWER + 1):
        return math.prod([x] * (int(exponent) - 1), start=x)
    return None


def _any_power(body: Body, x: Expr, y: Expr) -> Expr:
    """The logarithm is in float64, since the exponential magnifies its error."""
    size = body.let(_magnitude(x))
    whole, f = (body.let(ir.cast(each, "float64")) for each in _split_power(body, size))
    ratio = body.let(f / (f + 2))
    series = polynomial(body.let(ratio * ratio), [2 / math.log(2) / n for n in range(1, 13, 2)])
    wide = body.let(ir.cast(size, "float64"))
    logarithm = ir.select(wide < math.inf, ir.select(wide > 0, ir.fma(ratio, series, whole), -math.inf), wide)
    exponent = at_most(body, at_least(body, logarithm * ir.cast(y, "float64"), -160), 129)
    rounded = body.let(ir.cast(exponent, "float32") + (_ROUNDER + 254))
    rest = body.let(ir.cast(exponent - ir.cast(body.let(rounded - (_ROUNDER + 254)), "float64"), "float32"))
    power = ir.select(ir.equal(size, 1), 1, _scaled(body, polynomial(rest, _EXP2), _bits(rounded)))

    def is_whole(value: Expr) -> Expr:
        return ir.equal(ir.call_math("trunc", value), value)

    sign = ir.select(is_whole(y) & ~is_whole(body.let(y * 0.5)), _bits(x) & _SIGN, 0)
    is_undefined = (x < 0) & (x > -math.inf) & (~is_whole(y) | ir.call_math("isnan", y))
    return ir.select(
        ir.equal(y, 0), 1, ir.select(is_undefined, _not_a_number(x.lanes), _float(_bits(power) | sign))
    )


def _with_sign_of(x: Expr, size: Expr) -> Expr:
    return _float(_bits(size) | (_bits(x) & _SIGN))


def _hyperbolic(body: Body, x: Expr, name: str) -> Expr:
    """From the root of the exponential, which does not overflow before the result does."""
    size = body.let(_magnitude(x))
    root = body.let(_exp(body, size * 0.5))
    half = body.let(root * 0.5 * root)
    if name == "cosh":
        return half + 0.25 / half
    series = size * polynomial(body.let(x * x), [1 / math.factorial(n) for n in range(1, 11, 2)])
    return _with_sign_of(x, ir.select(size < 1, series, half - 0.25 / half))


def _arctangent(body: Body, x: Expr) -> Expr:
    size = body.let(_magnitude(x))
    small = body.let(ir.select(size > 1, 1 / size, size))
    angle = body.let(small * polynomial(body.let(small * small), _ATAN))
    return _with_sign_of(x, ir.select(size > 1, math.pi / 2 - angle, angle))


def _square_root(x: Expr) -> Expr:
    return ir.call_llvm("llvm.sqrt", x.dtype, x.lanes, x)


def _magnitude(x: Expr) -> Expr:
    return ir.call_llvm("llvm.fabs", x.dtype, x.lanes, x)


_FLOAT32: dict[str, Callable[[Body, Expr], Expr]] = {
    "exp": _exp,
    "exp_nonpositive": _exp_nonpositive,
    "exp2": _exp2,
    "log": lambda body, x: _logarithm(body, x, math.e),
    "log2": lambda body, x: _logarithm(body, x, 2),
    "log10": lambda body, x: _logarithm(body, x, 10),
    "log1p": _log1p,
    "erf": lambda body, x: _saturating(body, x, 3.9, _ERF),
    "tanh": lambda body, x: _saturating(body, x, 9.0, _TANH),
    "sinh": lambda body, x: _hyperbolic(body, x, "sinh"),
    "cosh": lambda body, x: _hyperbolic(body, x, "cosh"),
    "atan": _arctangent,
    "exp10": lambda body, x: _any_power(body, Const(10, "float32", x.lanes), x),
    "sigmoid": lambda body, x: 1 / (_exp(body, -x) + 1),
}
# TVM gives these an instruction or plain arithmetic, at any width.
_NATIVE = ("sqrt", "rsqrt", "fabs", "floor", "ceil", "trunc", "round", "nearbyint", "isnan", "fma")


def expand(body: Body, name: str, args: Sequence[Expr], dtype: str, has_fma: bool) -> Expr:
    """The function `name` of float32, float64 or integer vectors, with a result of type `dtype`."""
    args = [body.let(each) for each in args]
    x = args[0]
    if name in _NATIVE:
        return ir.call_math(name, *args)
    if name == "pow" and isinstance(args[1], Const) and (power := _power(body, x, args[1].value)) is not None:
        return power
    if x.dtype == "float32" and name == "pow":
        return _any_power(body, *args)
    if x.dtype == "float32" and name in _FLOAT32:
        return _FLOAT32[name](body, x)
    if x.dtype == "float64" and name in FLOAT64:
        return FLOAT64[name](body, x)
    if x.dtype == "float32" and name in ("sin", "cos") and has_fma:
        return body.let(_sine(body, x, name))
    if x.dtype == "float32" and name == "tan" and has_fma:
        return body.let(_sine(body, x, "sin")) / _sine(body, x, "cos")
    return per_lane(body, name.removesuffix("_nonpositive"), args, dtype)


def per_lane(body: Body, name: str, args: Sequence[Expr], dtype: str) -> Expr:
    """A loop of calls to the C library."""
    lanes = args[0].lanes
    if lanes == 1:
        return Expr(Op.MATH, args, dtype, 1, name)
    held = [body.scratch(each.dtype, lanes) for each in args]
    results = body.scratch(dtype, lanes)
    for buffer, value in zip(held, args, strict=True):
        body.store(buffer, 0, value)
    with body.loop(lanes) as lane:
        scalars = [
            Const(value.value, value.dtype) if isinstance(value, Const) else Read(buffer, lane)
            for buffer, value in zip(held, args, strict=True)
        ]
        body.store(results, lane, Expr(Op.MATH, scalars, dtype, 1, name))
    return body.let(Read(results, 0, lanes))
