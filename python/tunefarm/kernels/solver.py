"""Solving constraints. Knobs that they tie together get a table of their valid combinations.

A table grows by one knob at a time, like a join in a database. After each knob it drops the rows that break a
constraint, and those that can no longer come to meet one.
"""

import ast
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefarm.kernels.expressions import Column, Expression, as_number, conjuncts, names_in
from tunefarm.kernels.valid_set import MAX_TABLE_CELLS, Knobs, Rows, Table

MAX_VALUES = 2_000_000  # Of a knob in a table.
MAX_COMBINATIONS_TRIED = 400_000_000  # For one more knob. That takes some seconds.
_CHUNK = 1 << 16  # Rows at a time: few enough to stay in the cache.
_SAMPLED_ROWS, _SAMPLED_VALUES = 32, 1024

Positions = dict[str, NDArray[Any]]  # For each knob, a column of positions among its values.


class _TooLarge(Exception):
    pass


def solve(
    knobs: Knobs, constraints: Iterable[Expression], sizes: Mapping[str, Any]
) -> tuple[list[Table], bool]:
    """The tables, and whether they are exact. One that would be too large loses its widest constraint."""
    parts = [Expression(part) for each in constraints for part in conjuncts(each.tree)]
    tables, is_exact = [], True
    groups = _groups(knobs, parts)
    while groups:
        group = groups.pop()
        try:
            tables.append(_Join(knobs, group, sizes).table())
        except _TooLarge:
            group.remove(max(group, key=lambda each: math.prod(map(len, _own(knobs, [each]).values()))))
            groups += _groups(knobs, group)
            is_exact = False
    return tables, is_exact


def _own(knobs: Knobs, constraints: Sequence[Expression]) -> Knobs:
    return {name: values for name, values in knobs.items() if any(name in each.names for each in constraints)}


def _groups(knobs: Knobs, constraints: Sequence[Expression]) -> list[list[Expression]]:
    """No two groups share a knob."""
    groups: list[list[Expression]] = []
    for constraint in constraints:
        tied = [group for group in groups if constraint.names & _own(knobs, group).keys()]
        groups = [group for group in groups if group not in tied]
        groups.append([*(each for group in tied for each in group), constraint])
    return groups


class _Join:
    def __init__(self, knobs: Knobs, constraints: list[Expression], sizes: Mapping[str, Any]) -> None:
        self._knobs, self._constraints = _own(knobs, constraints), constraints
        if any(len(values) > MAX_VALUES for values in self._knobs.values()):
            raise _TooLarge
        self._sizes = {name: value for name, value in sizes.items() if name not in knobs}
        self._values = {**self._knobs, **{name: [size] for name, size in self._sizes.items()}}
        self._numbers: dict[str, Column] = {
            name: np.fromiter(map(as_number, values), np.float64) for name, values in self._values.items()
        }

    def table(self) -> Table:
        if not self._knobs:
            holds = all(each.holds(self._sizes) for each in self._constraints)
            return Table([], np.zeros((int(holds), 0), np.uint8))
        domains = {}
        for name, values in self._knobs.items():
            every = np.arange(len(values), dtype=np.min_scalar_type(len(values)))
            domains[name] = self._passing({name: every}, self._checks([], name))[name]
        rows: Positions = {}
        while domains:
            checks = {name: self._checks(list(rows), name) for name in domains}
            growths = {name: self._growth(rows, name, domains[name], checks[name]) for name in domains}
            name = min(growths, key=growths.__getitem__)  # The smaller the table stays, the less the work.
            if _length(rows) * len(domains[name]) > MAX_COMBINATIONS_TRIED:
                raise _TooLarge
            rows = self._extended(rows, name, domains.pop(name), checks[name])
        table: Rows = np.column_stack([rows[name] for name in self._knobs])
        return Table(list(self._knobs), table)

    def _growth(self, rows: Positions, name: str, domain: NDArray[Any], checks: list[Expression]) -> float:
        """About how many rows each row becomes if this knob is next."""
        some = {known: column[:: len(column) // _SAMPLED_ROWS + 1] for known, column in rows.items()}
        stride = len(domain) // _SAMPLED_VALUES + 1
        return _length(self._extended(some, name, domain[::stride], checks)) * stride / max(_length(some), 1)

    def _extended(
        self, rows: Positions, name: str, domain: NDArray[Any], checks: list[Expression]
    ) -> Positions:
        step, pieces, cells = _CHUNK // max(len(domain), 1) + 1, [], 0
        for start in range(0, max(_length(rows), 1), step):
            some = {known: column[start : start + step] for known, column in rows.items()}
            tried = {known: np.repeat(column, len(domain)) for known, column in some.items()}
            pieces.append(self._passing(tried | {name: np.tile(domain, _length(some))}, checks))
            cells += _length(pieces[-1]) * len(self._knobs)
            if cells > MAX_TABLE_CELLS:
                raise _TooLarge
        return {known: np.concatenate([piece[known] for piece in pieces]) for known in pieces[0]}

    def _passing(self, rows: Positions, checks: list[Expression]) -> Positions:
        for check in checks:
            used = [name for name in rows if name in check.names]
            columns = self._numbers | {name: self._numbers[name].take(rows[name]) for name in used}
            truth = np.broadcast_to(check.on_columns(columns), _length(rows))
            passes, undecided = truth != 0, np.flatnonzero(np.isnan(truth))
            if len(undecided):  # Python decides these, once for each different combination.
                tried = np.column_stack([0 * undecided, *(rows[name][undecided] for name in used)])
                distinct, inverse = np.unique(tried, axis=0, return_inverse=True)
                configs = (
                    {name: self._knobs[name][position] for name, position in zip(used, each[1:], strict=True)}
                    for each in distinct.tolist()
                )
                passes[undecided] = np.array([check.holds(self._sizes | each) for each in configs])[
                    inverse.ravel()
                ]
            kept = np.flatnonzero(passes)
            rows = {name: column.take(kept) for name, column in rows.items()}
        return rows

    def _checks(self, joined: list[str], name: str) -> list[Expression]:
        """What can be asked of a row once it has this knob as well."""
        known, whole, implied = {*joined, name, *self._sizes}, [], list[Expression]()
        for each in (each for each in self._constraints if name in each.names):
            if each.names <= known:
                whole.append(each)
            else:
                implied += map(Expression, self._implied(each.tree, known))
        return whole + implied

    def _implied(self, node: ast.expr, known: set[str]) -> Iterator[ast.expr]:
        """Conditions on the known names that every solution of `node` meets."""
        match node:
            # N % (A * B) == 0 needs N % A == 0.
            case ast.Compare(ast.BinOp(multiple, ast.Mod(), product), [ast.Eq()], [ast.Constant(0)]):
                yield from self._divides(product, multiple, known)
            # A * B == N needs N % A == 0, A * min(B) <= N and N <= A * max(B).
            case ast.Compare(left, [ast.Eq()], [right]):
                for one, other in ((left, right), (right, left)):
                    yield from self._at_most(one, other, known)
                    yield from self._divides(one, other, known)
            case ast.Compare(small, [ast.Lt() | ast.LtE()], [large]):
                yield from self._at_most(small, large, known)
            case ast.Compare(large, [ast.Gt() | ast.GtE()], [small]):
                yield from self._at_most(small, large, known)

    def _divides(self, product: ast.expr, multiple: ast.expr, known: set[str]) -> Iterator[ast.expr]:
        if names_in(multiple) <= known and self._grows(product, (ast.Mult,), least=1):
            factor = _filled(product, known, lambda name: 1)
            yield ast.Compare(ast.BinOp(multiple, ast.Mod(), factor), [ast.Eq()], [ast.Constant(0)])

    def _at_most(self, small: ast.expr, large: ast.expr, known: set[str]) -> Iterator[ast.expr]:
        if all(
            names_in(side) <= known or self._grows(side, (ast.Add, ast.Mult), 0) for side in (small, large)
        ):
            least = _filled(small, known, lambda name: self._whole_ranges[name][0])
            most = _filled(large, known, lambda name: self._whole_ranges[name][1])
            yield ast.Compare(least, [ast.LtE()], [most])

    def _grows(self, node: ast.expr, operators: tuple[type, ...], least: int) -> bool:
        """Whether it is made by these operators from whole numbers of at least `least`."""
        match node:
            case ast.BinOp(left, op, right):
                return isinstance(op, operators) and all(
                    self._grows(each, operators, least) for each in (left, right)
                )
            case ast.Name(name):
                return name in self._whole_ranges and self._whole_ranges[name][0] >= least
        return isinstance(node, ast.Constant) and isinstance(node.value, int) and node.value >= least

    @cached_property
    def _whole_ranges(self) -> dict[str, tuple[int, int]]:
        return {
            name: (min(values), max(values))
            for name, values in self._values.items()
            if all(isinstance(value, int) for value in values)
        }


def _length(rows: Positions) -> int:
    """With no knob there is one row, which is empty."""
    return len(next(iter(rows.values()), [()]))


def _filled(node: ast.expr, known: set[str], value_of: Callable[[str], int]) -> ast.expr:
    """A sum or product with a constant in place of each name that is not known."""
    if isinstance(node, ast.Name) and node.id not in known:
        return ast.Constant(value_of(node.id))
    if isinstance(node, ast.BinOp):
        return ast.BinOp(_filled(node.left, known, value_of), node.op, _filled(node.right, known, value_of))
    return node
