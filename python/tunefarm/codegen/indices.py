"""Arithmetic on indices: linear forms, bounds and simplification."""

import math
from dataclasses import dataclass

from tunefarm.ir.expressions import (
    COMPARISONS,
    INDEX,
    Const,
    Expr,
    Op,
    Var,
    binary,
    is_op,
    rewrite,
    variables,
)


@dataclass(frozen=True)
class Linear:
    """constant + the sum of coefficient * term. A term is a variable, or something that is not linear."""

    terms: dict[Expr, int]
    constant: int = 0

    def plus(self, other: "Linear", scale: int = 1) -> "Linear":
        terms = dict(self.terms)
        for term, coefficient in other.terms.items():
            terms[term] = terms.get(term, 0) + coefficient * scale
        return Linear({term: n for term, n in terms.items() if n}, self.constant + other.constant * scale)

    def expression(self) -> Expr:
        ordered = sorted(self.terms.items(), key=lambda pair: -abs(pair[1]))
        return sum((term * coefficient for term, coefficient in ordered), Const(0)) + self.constant

    def bounds(self) -> tuple[float, float]:
        ends = [sorted(end * n for end in _term_bounds(term)) for term, n in self.terms.items()]
        return self.constant + sum(low for low, _ in ends), self.constant + sum(high for _, high in ends)

    @property
    def is_affine(self) -> bool:
        return all(isinstance(term, Var) for term in self.terms)


_ZERO = Linear({})


def linear(index: Expr) -> Linear:
    """Divisions and remainders by constants are resolved where the variables' extents allow it."""
    if isinstance(index, Const):
        return Linear({}, index.value)
    if not isinstance(index, Op) or len(index.args) != 2 or index.dtype != INDEX or index.lanes != 1:
        return Linear({index: 1})
    if index.name not in ("add", "sub", "mul", "div", "mod", "floordiv", "floormod", "min", "max"):
        return Linear({index: 1})
    a, b = map(linear, index.args)
    if index.name in ("add", "sub"):
        return _recombined(a.plus(b, 1 if index.name == "add" else -1))
    if index.name == "mul" and not (a.terms and b.terms):
        return _ZERO.plus(b, a.constant) if b.terms else _ZERO.plus(a, b.constant)
    if index.name in ("min", "max"):
        low, high = a.plus(b, -1).bounds()
        if high <= 0 or low >= 0:
            return a if (high <= 0) == (index.name == "min") else b
    elif not b.terms and b.constant > 0 and (index.name.startswith("floor") or a.bounds()[0] >= 0):
        return _divided(a, b.constant)[index.name.endswith("mod")]
    return Linear({binary(index.name, a.expression(), b.expression()): 1})


def _parts(form: Linear, divisor: int) -> tuple[Linear, Linear]:
    """(whole, rest), such that form = whole * divisor + rest."""
    whole = {term: n // divisor for term, n in form.terms.items() if n % divisor == 0}
    rest = {term: n for term, n in form.terms.items() if n % divisor}
    return Linear(whole, form.constant // divisor), Linear(rest, form.constant % divisor)


def _divided(form: Linear, divisor: int) -> tuple[Linear, Linear]:
    """The quotient and the remainder."""
    whole, rest = _parts(form, divisor)
    low, high = rest.bounds()
    if math.isfinite(low + high) and low // divisor == high // divisor:
        carry = Linear({}, int(low // divisor))
        return whole.plus(carry), rest.plus(carry, -divisor)
    # (4 * i + j) // 8 is i // 2 when j is in range(4).
    for factor in sorted({math.gcd(n, divisor) for n in rest.terms.values()} - {1}, reverse=True):
        upper, lower = _parts(rest, factor)
        low, high = lower.bounds()
        if low >= 0 and high < factor:
            quotient, remainder = _divided(upper, divisor // factor)
            return whole.plus(quotient), lower.plus(remainder, factor)
    inner = rest.expression()
    return whole.plus(Linear({inner // divisor: 1})), Linear({inner % divisor: 1})


def _recombined(form: Linear) -> Linear:
    """x // c * c + x % c is x."""
    for term, coefficient in form.terms.items():
        if is_op(term, "floormod") and isinstance(divisor := term.args[1], Const) and divisor.value > 0:
            quotient = term.args[0] // divisor
            if form.terms.get(quotient) == coefficient * divisor.value:
                rest = {each: n for each, n in form.terms.items() if each not in (term, quotient)}
                return _recombined(Linear(rest, form.constant).plus(linear(term.args[0]), coefficient))
    return form


def _term_bounds(term: Expr) -> tuple[float, float]:
    if isinstance(term, Var) and term.extent:
        return 0, term.extent - 1
    if isinstance(term, Op) and term.name in ("min", "max"):
        pick = min if term.name == "min" else max
        (a, b), (c, d) = map(bounds, term.args)
        return pick(a, c), pick(b, d)
    if is_op(term, "floordiv", "floormod") and isinstance(by := term.args[1], Const) and by.value > 0:
        if is_op(term, "floormod"):
            return 0, by.value - 1
        low, high = (end // by.value if math.isfinite(end) else end for end in bounds(term.args[0]))
        return low, high
    return -math.inf, math.inf


def bounds(index: Expr) -> tuple[float, float]:
    """The least and greatest possible values, which are infinite if unknown."""
    return linear(index).bounds()


def stride(index: Expr, axis: Var) -> int | None:
    """How much the index grows with each step of the axis, or None if that varies."""
    form = linear(index)
    if any(term is not axis and axis in variables(term) for term in form.terms):
        return None
    return form.terms.get(axis, 0)


def simplify(value: Expr) -> Expr:
    """Simplifies every index in the expression, and decides the comparisons that bounds decide."""

    def change(node: Expr) -> Expr | None:
        if not isinstance(node, Op) or node.lanes != 1:
            return None
        if node.name in COMPARISONS and node.args[0].dtype == INDEX:
            low, high = bounds(node.args[0] - node.args[1])
            if max(abs(low), abs(high)) > 2**62:
                return None
            samples = {low, high, 0} if low <= 0 <= high else {low, high}
            answers = {binary(node.name, int(each), 0) for each in samples}
            return answers.pop() if len(answers) == 1 else None
        if node.dtype != INDEX:
            return None
        form = linear(node)
        fits = all(abs(n) < 2**62 for n in (form.constant, *form.terms.values()))
        return form.expression() if fits else None

    return rewrite(value, change)
