"""The range analysis, and the linear forms of indices that it rests on and simplifies."""

import itertools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Const, Expr, Op, Operand, Read, Rules, Var
from tunefarm.ir.sizes import Extent, common_factor, larger, least, most, smaller, split, typical

Range = tuple[Any, Any]  # The least and the greatest value. Each is an `Extent`, or infinite if unknown.


@dataclass(frozen=True)
class Linear:
    """constant + the sum of coefficient * term. A term is a variable, or something that is not linear."""

    terms: dict[Expr, Extent]
    constant: Extent = 0

    def plus(self, other: "Linear", scale: Extent = 1) -> "Linear":
        terms = dict(self.terms)
        for term, coefficient in other.terms.items():
            terms[term] = terms.get(term, 0) + coefficient * scale
        kept = {term: n for term, n in terms.items() if n != 0}
        return Linear(kept, self.constant + other.constant * scale)

    def expression(self) -> Expr:
        ordered = sorted(self.terms, key=lambda term: -abs(typical(self.terms[term])))
        return ir.dot(ordered, map(self.terms.__getitem__, ordered)) + self.constant

    def span(self) -> Range:
        """In terms of the sizes, so that it can be compared with an extent."""
        lows, highs = [self.constant], [self.constant]
        for term, n in self.terms.items():
            if least(n) < 0 < most(n):
                return -math.inf, math.inf
            sign = 1 if least(n) >= 0 else -1
            low, high = (end * sign if _is_unknown(end) else end * n for end in _term_span(term)[::sign])
            lows.append(low)
            highs.append(high)
        low, high = (next(filter(_is_unknown, ends), None) or sum(ends) for ends in (lows, highs))
        return low, high

    def bounds(self) -> tuple[float, float]:
        """Over every size."""
        low, high = self.span()
        return low if _is_unknown(low) else least(low), high if _is_unknown(high) else most(high)

    def is_within(self, extent: Extent) -> bool:
        """Whether it always lies in range(extent)."""
        return self.bounds()[0] >= 0 and Linear(self.terms, self.constant - extent).bounds()[1] < 0

    @property
    def is_affine(self) -> bool:
        return all(isinstance(term, Var) for term in self.terms)


_ZERO = Linear({})


def _is_unknown(end: object) -> bool:
    return isinstance(end, float)


def _is_divisor(extent: Extent) -> bool:
    """A size may be 0, but not where a program divides by it."""
    return extent != 0 and least(extent) >= 0


@lru_cache(maxsize=16384)
def linear(index: Expr) -> Linear:
    """Divisions and remainders by extents are resolved where the variables' extents allow it."""
    if (known := ir.as_extent(index)) is not None:
        return Linear({}, known)
    if index.op not in ir.INDEX_ARITHMETIC or index.dtype != ir.INDEX or index.lanes != 1:
        return Linear({index: 1})
    a, b = map(linear, index.args)
    if index.op in (Op.ADD, Op.SUB):
        return _recombined(a.plus(b, 1 if index.op is Op.ADD else -1))
    if index.op is Op.MUL and not (a.terms and b.terms):
        return _ZERO.plus(b, a.constant) if b.terms else _ZERO.plus(a, b.constant)
    if index.op in (Op.MIN, Op.MAX):
        low, high = a.plus(b, -1).bounds()
        if high <= 0 or low >= 0:
            return a if (high <= 0) == (index.op is Op.MIN) else b
    elif not b.terms and _is_divisor(b.constant) and (index.op in ir.FLOORED or a.bounds()[0] >= 0):
        return _divided(a, b.constant)[index.op in (Op.MOD, Op.FLOORMOD)]
    term = ir.binary(index.op, a.expression(), b.expression())
    return Linear({term: 1}) if term.args else linear(term)


def _parts(form: Linear, divisor: Extent) -> tuple[Linear, Linear]:
    """(whole, rest), such that form = whole * divisor + rest."""
    whole = {term: n // divisor for term, n in form.terms.items() if split(n, divisor)[1] == 0}
    rest = {term: n for term, n in form.terms.items() if term not in whole}
    quotient, remainder = split(form.constant, divisor)
    return Linear(whole, quotient), Linear(rest, remainder)


def _divided(form: Linear, divisor: Extent) -> tuple[Linear, Linear]:
    """The quotient and the remainder."""
    whole, rest = _parts(form, divisor)
    low, high = rest.span()
    if rest.is_within(divisor):
        return whole, rest
    if not (_is_unknown(low) or _is_unknown(high)) and low // divisor == high // divisor:
        carry = Linear({}, low // divisor)
        return whole.plus(carry), rest.plus(carry, -divisor)
    # (4 * i + j) // 8 is i // 2 when j is in range(4).
    factors = {common_factor(n, divisor) for n in rest.terms.values()} - {1}
    for factor in sorted(
        filter(_is_divisor, factors), key=lambda each: (most(each), str(each)), reverse=True
    ):
        upper, lower = _parts(rest, factor)
        if lower.is_within(factor):
            quotient, remainder = _divided(upper, divisor // factor)
            return whole.plus(quotient), lower.plus(remainder, factor)
    inner = rest.expression()
    return whole.plus(Linear({inner // divisor: 1})), Linear({inner % divisor: 1})


def _recombined(form: Linear) -> Linear:
    """x // c * c + x % c is x."""
    for term, coefficient in form.terms.items():
        if term.op is Op.FLOORMOD and (divisor := _divisor_of(term)) is not None:
            quotient = term.args[0] // divisor
            if form.terms.get(quotient) == coefficient * divisor:
                rest = {each: n for each, n in form.terms.items() if each not in (term, quotient)}
                return _recombined(Linear(rest, form.constant).plus(linear(term.args[0]), coefficient))
    return form


def _divisor_of(division: Expr) -> Extent | None:
    divisor = ir.as_extent(division.args[1])
    return divisor if divisor is not None and _is_divisor(divisor) else None


def _term_span(term: Expr) -> Range:
    """An index that is read from memory is never trusted, whatever its type."""
    if isinstance(term, Var) and term.extent != 0:
        return 0, term.extent - 1
    if term.op in (Op.MIN, Op.MAX):
        pairs = zip(*(linear(each).span() for each in term.args), strict=True)
        low, high = (_extreme(term.op, *pair) for pair in pairs)
        return low, high
    if term.op in ir.FLOORED and (divisor := _divisor_of(term)) is not None:
        if term.op is Op.FLOORMOD:
            return 0, divisor - 1
        low, high = (end if _is_unknown(end) else end // divisor for end in linear(term.args[0]).span())
        return low, high
    return -math.inf, math.inf


def _extreme(op: Op, a: Any, b: Any) -> Any:
    if _is_unknown(a) or _is_unknown(b):
        return (min if op is Op.MIN else max)(a, b, key=lambda end: end if _is_unknown(end) else 0)
    return smaller(a, b) if op is Op.MIN else larger(a, b)


def bounds(index: Expr) -> tuple[float, float]:
    """The least and greatest possible values, which are infinite if unknown."""
    return linear(index).bounds()


def type_range(dtype: str) -> Range:
    bits = 1 if dtype == "bool" else ir.BITS[dtype]
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if dtype.startswith("int") else (0, 2**bits - 1)


# What each opcode makes of the ends of its operands' ranges.
_ENDS: dict[Op, Callable[..., Any]] = {Op.ADD: operator.add, Op.SUB: operator.sub, Op.MUL: operator.mul}
_ENDS |= {Op.MIN: min, Op.MAX: max, Op.CAST: int, **dict.fromkeys(ir.CHOICES, lambda c, a, b: a if c else b)}


def exact_range(value: Expr) -> Range | None:
    """Of integer data, which unlike an index may wrap around. None where it may, or is not understood."""
    if isinstance(value, Const):
        return value.value, value.value
    if value.op not in _ENDS or ir.is_float(value.args[-1].dtype):
        return None
    ranges = (exact_range(each) or type_range(each.dtype) for each in value.args)
    ends = list(itertools.starmap(_ENDS[value.op], itertools.product(*ranges)))
    low, high = type_range(value.dtype)
    return (min(ends), max(ends)) if low <= min(ends) and max(ends) <= high else None


def fits(value: Expr, dtype: str) -> bool:
    (low, high), limits = exact_range(value) or type_range(value.dtype), type_range(dtype)
    return bool(limits[0] <= low and high <= limits[1])


def may_trap(node: Expr) -> bool:
    if node.op not in ir.DIVISIONS or ir.is_float(node.dtype):
        return False
    return (divisor := ir.as_extent(node.args[1])) is None or least(divisor) <= 0


def is_inside(read: Read) -> bool:
    return linear(read.offset).is_within(read.buffer.size)


def may_fault(value: Expr) -> bool:
    """Whether it has a read that may be out of bounds, or a division that may trap."""
    return any(
        not is_inside(each) if isinstance(each, Read) else may_trap(each)
        for each in ir.nodes(ir.flatten(value))
    )


def stride(index: Expr, axis: Var) -> Extent | None:
    """How much the index grows with each step of the axis, or None if that varies."""
    form = linear(index)
    if any(term is not axis and ir.uses(term, axis) for term in form.terms):
        return None
    return form.terms.get(axis, 0)


def _decided(comparison: Expr) -> Expr | None:
    if comparison.lanes != 1 or comparison.args[0].dtype != ir.INDEX:
        return None
    low, high = bounds(comparison.args[0] - comparison.args[1])
    if max(abs(low), abs(high)) > 2**62:
        return None
    samples = {low, high, 0} if low <= 0 <= high else {low, high}
    answers = {ir.binary(comparison.op, int(each), 0) for each in samples}
    return answers.pop() if len(answers) == 1 else None


def _canonical(index: Expr) -> Expr | None:
    if index.lanes != 1 or index.dtype != ir.INDEX:
        return None
    form = linear(index)
    is_small = all(abs(typical(n)) < 2**62 for n in (form.constant, *form.terms.values()))
    return form.expression() if is_small else None


_SIMPLIFICATIONS: Rules = {
    **dict.fromkeys(ir.COMPARISONS, _decided),  # i < 8 -> true, for i in range(8)
    **dict.fromkeys(ir.INDEX_ARITHMETIC, _canonical),  # (4 * i + j) // 4 -> i, for j in range(4)
}


def simplify(value: Expr) -> Expr:
    return ir.rewrite(value, _SIMPLIFICATIONS)


def at(value: Expr, point: Mapping[Any, Operand]) -> Expr:
    return simplify(ir.substitute(value, point))
