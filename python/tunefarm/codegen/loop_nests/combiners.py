"""Recognises the reductions whose terms may be combined in any order."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Const, Expr, Op, Var
from tunefarm.ir.interpreter import evaluate

_REPEATABLE = (Op.MIN, Op.MAX, Op.AND, Op.OR)  # A term may be taken twice.
_IDENTITIES = {Op.ADD: 0, Op.XOR: 0, Op.MUL: 1}


@dataclass(frozen=True)
class Combiner:
    """`merged` joins two partial results, `left` and `right`. Each partial result begins at `starts`."""

    terms: tuple[Expr, ...]
    starts: tuple[Expr, ...]
    left: tuple[Var, ...]
    right: tuple[Var, ...]
    merged: tuple[Expr, ...]
    is_repeatable: bool

    def combine(self, left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
        """For scalars or vectors."""
        given = dict(zip((*self.left, *self.right), (*left, *right), strict=True))
        return [ir.substitute(each, given) for each in self.merged]


def term_of(value: Expr, total: Var, totals: Sequence[Var]) -> tuple[Op, Expr] | None:
    """(operation, term), where the value is the total and a term under a commutative operation."""
    if value.op in (*_REPEATABLE, *_IDENTITIES) and total in value.args:
        term = value.args[value.args[0] is total]
        if not ir.uses(term, *totals):
            return value.op, term
    return None


def find_combiner(values: Sequence[Expr], totals: Sequence[Var], initial: Sequence[Expr]) -> Combiner | None:
    others = tuple(Var("other", dtype=total.dtype) for total in totals)
    if ir.variables(*initial):
        return None
    simple = [term_of(value, total, totals) for value, total in zip(values, totals, strict=True)]
    if None in simple:
        return _selection(values, tuple(totals), others, tuple(initial))
    ops, terms = zip(*filter(None, simple), strict=True)
    starts = tuple(
        start if op in _REPEATABLE else Const(_IDENTITIES[op], start.dtype)
        for op, start in zip(ops, initial, strict=True)
    )
    merged = tuple(map(ir.binary, ops, totals, others))
    return Combiner(terms, starts, tuple(totals), others, merged, set(ops) <= set(_REPEATABLE))


def _selection(
    values: Sequence[Expr], totals: tuple[Var, ...], others: tuple[Var, ...], initial: tuple[Expr, ...]
) -> Combiner | None:
    """A reduction such as argmax, in which each total either stays or becomes its term."""
    if len(totals) > 2:
        return None
    terms, merged = [], []
    for value, total in zip(values, totals, strict=True):
        if value.op not in ir.CHOICES or total not in value.args[1:]:
            return None
        terms.append(value.args[2 if value.args[1] is total else 1])
    if set(totals).intersection(ir.variables(*terms)) or len(set(terms)) < len(terms):
        return None
    for value in values:
        merged.append(
            ir.select(*(ir.substitute(arg, dict(zip(terms, others, strict=True))) for arg in value.args))
        )
    pairs = [{total, other} for total, other in zip(totals, others, strict=True)]
    if not all(_only_compares(each.args[0], pairs) for each in merged):
        return None
    combiner = Combiner(tuple(terms), initial, totals, others, tuple(merged), is_repeatable=True)
    return combiner if _ignores_order(combiner) else None


def _only_compares(condition: Expr, pairs: list[set[Var]]) -> bool:
    if condition.op in (Op.AND, Op.OR, Op.NOT):
        return all(_only_compares(each, pairs) for each in condition.args)
    return condition.op in ir.COMPARISONS and set(condition.args) in pairs


def _ignores_order(combiner: Combiner) -> bool:
    """Only comparisons are made, so three different values show every case."""
    states = list(itertools.product(range(3), repeat=len(combiner.left)))
    names = (*combiner.left, *combiner.right)
    joined = {
        (a, b): tuple(int(evaluate(each, dict(zip(names, a + b, strict=True)))) for each in combiner.merged)
        for a, b in itertools.product(states, repeat=2)
    }
    return all(
        joined[a, b] == joined[b, a] and joined[joined[a, b], c] == joined[a, joined[b, c]]
        for a, b, c in itertools.product(states, repeat=3)
    )
