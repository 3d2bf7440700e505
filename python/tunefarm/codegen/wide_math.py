"""The commonest float64 functions as branch-free arithmetic on vectors, from their series.

Each is within a few units in the last place, and right for NaN, infinities and denormals.
"""

import math
from collections.abc import Callable

from tunefarm.codegen.polynomials import at_least, at_most, polynomial
from tunefarm.ir.expressions import Const, Expr, call_llvm, equal, fma, reinterpret, select
from tunefarm.ir.statements import Body

# Adding this rounds a small number to a whole one, and leaves that in the low bits.
_ROUNDER = 1.5 * 2**52
# The first part is so short that its product with any exponent is exact.
_LN2 = (2977044471 / 2**32, 1.9082149292705877e-10)
_BITS_OF_ROOT_HALF = 0x3FE6A09E667F3BCD


def _bits(x: Expr) -> Expr:
    return reinterpret(x, "uint64")  # TVM would take an int64 for an index, and might narrow it.


def _float(bits: Expr) -> Expr:
    return reinterpret(bits, "float64")


def _split_exponent(body: Body, x: Expr, bias: int) -> tuple[Expr, Expr]:
    """(n + bias in the low bits, exp(r) - 1), where x = n ln 2 + r."""
    rounded = body.let(fma(x, 1 / math.log(2), _ROUNDER + bias))
    n = body.let(rounded - (_ROUNDER + bias))
    rest = body.let(fma(n, -_LN2[1], fma(n, -_LN2[0], x)))
    series = polynomial(rest, [1 / math.factorial(power) for power in range(2, 14)])
    return _bits(rounded), body.let(fma(rest * rest, series, rest))


def _exp(body: Body, x: Expr) -> Expr:
    """Two steps of scaling reach the denormals and infinity."""
    exponent, excess = _split_exponent(body, at_most(body, at_least(body, x, -750), 710), 2 * 1023)
    half = body.let(exponent >> 1)
    return (excess + 1) * _float(half << 52) * _float((exponent - half) << 52)


def _tanh(body: Body, x: Expr) -> Expr:
    size = at_most(body, call_llvm("llvm.fabs", x.dtype, x.lanes, x), 20)
    exponent, excess = _split_exponent(body, body.let(size * 2), 1023)
    scale = body.let(_float(exponent << 52))
    less_one = body.let(fma(scale, excess, body.let(scale - 1)))
    return call_llvm("llvm.copysign", x.dtype, x.lanes, less_one / (less_one + 2), x)


def _log(body: Body, x: Expr) -> Expr:
    """x is 2 ** n * (1 + f), and log(1 + f) is twice the inverse tanh of f / (2 + f)."""
    is_denormal = body.let(x < 2.0**-1022)
    bits = body.let(_bits(select(is_denormal, x * 2.0**52, x)))
    biased = body.let((bits + ((1023 << 52) - _BITS_OF_ROOT_HALF)) >> 52)
    f = body.let(_float(bits - (biased << 52) + (1023 << 52)) - 1)
    offset = select(is_denormal, Const(2**52 + 1023 + 52, "float64"), 2**52 + 1023)
    n = body.let(_float(biased | (1023 + 52) << 52) - offset)
    ratio = body.let(f / (f + 2))
    square = body.let(ratio * ratio)
    tail = square * polynomial(square, [2 / power for power in range(3, 23, 2)])
    finite = fma(n, _LN2[0], body.let(fma(n, _LN2[1], fma(ratio, tail - f, f))))
    not_a_number = _float(Const(0x7FF8 << 48, "uint64", x.lanes))
    return select(x > 0, select(x < math.inf, finite, x), select(equal(x, 0), -math.inf, not_a_number))


FLOAT64: dict[str, Callable[[Body, Expr], Expr]] = {
    "exp": _exp,
    "exp_nonpositive": _exp,
    "log": _log,
    "tanh": _tanh,
    "sigmoid": lambda body, x: 1 / (_exp(body, -x) + 1),
}
