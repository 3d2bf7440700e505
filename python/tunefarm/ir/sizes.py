"""Extents that are known only at run time, such as `batch * (past + seq)`, each with a known range.

A `Size` has no order and no truth value. A decision must say whether it rests on the `least`, the `most` or
the `typical` value, and only the first two may decide what is correct.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import Any, overload


@dataclass(frozen=True)
class Symbol:
    """A named size from `least` to `most`, both included. Analytic choices are made for `typical`."""

    name: str
    least: int
    most: int
    typical: int

    def __str__(self) -> str:
        return self.name

    @property
    def extent(self) -> Extent:
        return self.least if self.least == self.most else _single(self)


@dataclass(frozen=True)
class _Derived:
    """`operation` is "//", "%", "min" or "max". A divisor is taken to be at least 1."""

    operation: str
    left: Extent
    right: Extent

    def __str__(self) -> str:
        if self.operation.isalpha():
            return f"{self.operation}({self.left}, {self.right})"
        a, b = (f"({each})" if " " in str(each) else str(each) for each in (self.left, self.right))
        return f"({a} {self.operation} {b})"


_Monomial = tuple[Symbol | _Derived, ...]


@dataclass(frozen=True, repr=False)
class Size:
    """A polynomial in a canonical form, so that `==` compares values. One that is constant is an int."""

    terms: tuple[tuple[_Monomial, int], ...]

    def __add__(self, other: Extent) -> Extent:
        return _sum([*self.terms, *_terms(other)]) if isinstance(other, int | Size) else NotImplemented

    def __mul__(self, other: Extent) -> Extent:
        if not isinstance(other, int | Size):
            return NotImplemented
        return _sum((a + b, x * y) for a, x in self.terms for b, y in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + -other if isinstance(other, int | Size) else NotImplemented

    def __rsub__(self, other: int) -> Extent:
        return -self + other

    def __floordiv__(self, other: Extent) -> Extent:
        return _divmod(self, other)[0] if isinstance(other, int | Size) else NotImplemented

    def __rfloordiv__(self, other: int) -> Extent:
        return _divmod(other, self)[0]

    def __mod__(self, other: Extent) -> Extent:
        return _divmod(self, other)[1] if isinstance(other, int | Size) else NotImplemented

    def __rmod__(self, other: int) -> Extent:
        return _divmod(other, self)[1]

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no truth value until it runs. Ask for its least, most or typical value.")

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        products = [[*map(str, factors), *[str(n)] * (n != 1 or not factors)] for factors, n in self.terms]
        return " + ".join(map(" * ".join, products)).replace("+ -", "- ")


Extent = int | Size


def symbol(name: str, least: int, most: int, typical: int | None = None) -> Extent:
    """Without `typical`, that is a little above the range's geometric middle."""
    if typical is None:
        typical = max(round(max(least, 1) ** 0.25 * max(most, 0) ** 0.75), least)
    if not 0 <= least <= typical <= most:
        raise ValueError(f"Size {name!r} needs 0 <= least <= typical <= most, not {least, typical, most}.")
    return Symbol(name, least, most, typical).extent


def least(extent: Extent) -> int:
    """No value in the range is smaller, though none may be this small."""
    return extent if isinstance(extent, int) else _bounds(extent)[0]


def most(extent: Extent) -> int:
    return extent if isinstance(extent, int) else _bounds(extent)[1]


def typical(extent: Extent) -> int:
    """Nothing is planned for an empty size, so one that is typically 0 counts as 1."""
    return (
        extent
        if isinstance(extent, int)
        else int(fold(extent, lambda each: max(each.typical, 1), _ON_VALUES))
    )


def fixed(extent: Extent) -> int:
    """For an extent that code is unrolled over."""
    if isinstance(extent, Size):
        raise TypeError(f"{extent} must be known when compiling.")
    return extent


def value_at(extent: Extent, values: Mapping[str, Extent]) -> Extent:
    """With the named sizes replaced. It is an int if all of them are."""
    found: Extent = fold(extent, lambda each: values.get(each.name, each.extent), _ON_VALUES)
    return found


def symbols(*extents: Extent) -> list[Symbol]:
    found: set[Symbol] = set()
    for each in extents:
        fold(each, found.add, dict.fromkeys(ARITHMETIC, lambda *_: None))
    return sorted(found, key=str)


def fold(extent: Extent, leaf: Callable[[Symbol], Any], operations: Mapping[str, Callable[..., Any]]) -> Any:
    """Rebuilds it from ints and leaves, with a function for each of "+", "*", "//", "%", "min" and "max"."""

    def factor(each: Symbol | _Derived) -> Any:
        if isinstance(each, Symbol):
            return leaf(each)
        return operations[each.operation](*(fold(side, leaf, operations) for side in (each.left, each.right)))

    if isinstance(extent, int):
        return extent
    products = [[*map(factor, factors), *[n] * (n != 1 or not factors)] for factors, n in extent.terms]
    return reduce(operations["+"], (reduce(operations["*"], each) for each in products))


def smaller(a: Extent, b: Extent) -> Extent:
    return a if most(a - b) <= 0 else b if least(a - b) >= 0 else _extreme("min", a, b)


def larger(a: Extent, b: Extent) -> Extent:
    return a if least(a - b) >= 0 else b if most(a - b) <= 0 else _extreme("max", a, b)


@overload
def ceiling(count: int, step: int) -> int: ...
@overload
def ceiling(count: Extent, step: Extent) -> Extent: ...
def ceiling(count: Extent, step: Extent) -> Extent:
    """The quotient, rounded up."""
    return (count + (step - 1)) // step


@overload
def round_up(count: int, step: int) -> int: ...
@overload
def round_up(count: Extent, step: Extent) -> Extent: ...
def round_up(count: Extent, step: Extent) -> Extent:
    return ceiling(count, step) * step


def product(extents: Iterable[Extent]) -> Extent:
    return reduce(operator.mul, extents, 1)


def common_factor(a: Extent, b: Extent) -> Extent:
    """One that divides both at every size. For ints it is the greatest."""
    if isinstance(a, Size) and least(a) >= 0 and split(b, a)[1] == 0:
        return a
    return math.gcd(*(n for _, n in (*_terms(a), *_terms(b))))


def split(extent: Extent, divisor: Extent) -> tuple[Extent, Extent]:
    """(whole, rest), where extent = whole * divisor + rest, by long division."""
    if isinstance(extent, int) and isinstance(divisor, int):
        return divmod(extent, divisor)
    if extent == 0:
        return 0, 0
    leading, scale = _terms(divisor)[0]
    for factors, n in _terms(extent):
        if Counter(leading) <= Counter(factors) and n // scale and (n % scale == 0 or not factors):
            part = _sum([(tuple((Counter(factors) - Counter(leading)).elements()), n // scale)])
            whole, rest = split(extent - part * divisor, divisor)
            return whole + part, rest
    return 0, extent


ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": smaller,
    "max": larger,
}
_ON_VALUES = ARITHMETIC | {
    "//": lambda a, b: a // (b if b != 0 else 1),
    "%": lambda a, b: a % (b if b != 0 else 1),
}


def _terms(extent: Extent) -> tuple[tuple[_Monomial, int], ...]:
    return extent.terms if isinstance(extent, Size) else (((), extent),)


def _single(factor: Symbol | _Derived) -> Size:
    return Size((((factor,), 1),))


def _extreme(operation: str, a: Extent, b: Extent) -> Size:
    return _single(_Derived(operation, *sorted((a, b), key=str)))


def _sum(terms: Iterable[tuple[_Monomial, int]]) -> Extent:
    """The terms of highest degree come first, as long division needs."""
    total: Counter[_Monomial] = Counter()
    for factors, n in terms:
        total[tuple(sorted(factors, key=str))] += n
    kept = sorted((each for each in total.items() if each[1]), key=lambda t: (-len(t[0]), *map(str, t[0])))
    return Size(tuple(kept)) if kept and kept[0][0] else total[()]


@lru_cache(maxsize=4096)
def _divmod(extent: Extent, divisor: Extent) -> tuple[Extent, Extent]:
    if most(divisor) <= 0:
        raise ZeroDivisionError(f"{extent} is divided by {divisor}, which is not positive.")
    whole, rest = split(extent, divisor)
    if rest == 0:
        return whole, 0
    # A rest that stays between two multiples of the divisor needs no division.
    carry = least(rest) // max(most(divisor), 1)
    if least(left := rest - carry * divisor) >= 0 and most(left - divisor) < 0:
        return whole + carry, left
    remainder, terms = _single(_Derived("%", rest, divisor)), _terms(rest)
    if terms[0][1] < 0 and terms[0][0]:  # -x // c is -((x + c - 1) // c).
        return whole - ceiling(-rest, divisor), remainder
    if (common := math.gcd(*(n for factors, n in terms if factors), *(n for _, n in _terms(divisor)))) > 1:
        return whole + split(rest, common)[0] // (divisor // common), remainder  # (2x + 1) // 4 is x // 2.
    for factors, n in terms if isinstance(divisor, int) else ():
        if n == len(factors) == 1 and isinstance(inner := factors[0], _Derived) and inner.operation == "//":
            others = rest - _single(inner)  # (x // a + y) // b is (x + y * a) // (a * b).
            if isinstance(others, int) and isinstance(inner.right, int):
                return whole + (inner.left + others * inner.right) // (inner.right * divisor), remainder
    return whole + _single(_Derived("//", rest, divisor)), remainder


def _factor_bounds(factor: Symbol | _Derived) -> tuple[int, int]:
    if isinstance(factor, Symbol):
        return factor.least, factor.most
    left, right = ((least(each), most(each)) for each in (factor.left, factor.right))
    if factor.operation == "%":
        return 0, min(right[1] - 1, left[1]) if left[0] >= 0 else right[1] - 1
    operation = ARITHMETIC[factor.operation]
    ends = [operation(a, max(b, 1) if factor.operation == "//" else b) for a in left for b in right]
    return min(ends), max(ends)


@lru_cache(maxsize=16384)
def _bounds(size: Size) -> tuple[int, int]:
    """Each factor is taken as its least value plus an excess, so that `n * m - n` is never negative."""
    ends = {factor: _factor_bounds(factor) for factors, _ in size.terms for factor in factors}
    shifted = {factor: _single(factor) + low for factor, (low, _) in ends.items()}
    low = high = 0
    for factors, n in _terms(sum(product(shifted[f] for f in each) * n for each, n in size.terms)):
        reach = n * math.prod(ends[each][1] - ends[each][0] for each in factors)
        low, high = (low + min(reach, 0), high + max(reach, 0)) if factors else (low + n, high + n)
    return low, high
