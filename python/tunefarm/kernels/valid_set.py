"""A space's valid configurations, numbered in the knobs' order. Listing and sampling pick numbers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefarm.records.results import Config

MAX_TABLE_CELLS = 50_000_000
_ROWS_COMPARED = 8192  # In a search for the nearest.

Knobs = Mapping[str, Sequence[Any]]
Rows = NDArray[np.integer[Any]]  # Each cell is a position among a knob's values.


class Table:
    """The valid combinations of some knobs, in those knobs' order."""

    def __init__(self, names: list[str], rows: Rows) -> None:
        self.names = names
        self.rows = np.asfortranarray(rows[np.lexsort(rows.T[::-1])] if names else rows)

    @cached_property
    def branches(self) -> dict[str, NDArray[np.intp]]:
        """For each knob, the rows at which it or an earlier one changes, and the end."""
        changed, branches = np.zeros(len(self.rows) + 1, bool), {}
        changed[[0, -1]] = True
        for name, column in zip(self.names, self.rows.T, strict=True):
            changed[1:-1] |= column[1:] != column[:-1]
            branches[name] = np.flatnonzero(changed)
        return branches

    @cached_property
    def used(self) -> dict[str, list[int]]:
        """For each knob, the positions that some row has."""
        return {
            name: np.unique(column).tolist() for name, column in zip(self.names, self.rows.T, strict=True)
        }

    def nearest(self, wanted: Mapping[str, int], kept: str | None = None) -> dict[str, int]:
        """The row that differs in the fewest knobs, and by the least. It agrees on the knob `kept`."""
        target, rows = np.array([wanted[name] for name in self.names]), self.rows
        if kept is not None:
            rows = rows[rows[:, self.names.index(kept)] == wanted[kept]]
        # Of a large table, only those that agree on the first knobs are compared.
        for level, position in enumerate(target):
            if len(rows) > _ROWS_COMPARED and (agrees := rows[:, level] == position).any():
                rows = rows[agrees]
        gaps = np.abs(np.log((rows + 1.0) / (target + 1)))
        return dict(zip(self.names, rows[(gaps + (gaps > 0)).sum(axis=1).argmin()].tolist(), strict=True))


class ValidSet:
    """Every combination of a row of each table, and a value of each knob that is in none.

    Unless it `is_exact`, it also holds configurations that are not valid.
    """

    def __init__(self, knobs: Knobs, tables: Sequence[Table] = (), is_exact: bool = True) -> None:
        self._knobs, self.tables, self.is_exact = knobs, tables, is_exact
        self.table_of = {name: table for table in tables for name in table.names}
        free = (len(values) for name, values in knobs.items() if name not in self.table_of)
        self.size = math.prod(free) * math.prod(len(table.rows) for table in tables)

    def positions(self, numbers: Sequence[int]) -> list[NDArray[np.intp]]:
        """Of the configurations with these numbers: a column for each knob."""
        kind: type = np.int64 if self.size < 1 << 63 else object
        rank: Any = np.array(numbers, kind)  # Among the configurations that agree on the knobs so far.
        agreeing: Any = np.full(len(rank), self.size, kind)
        spans: dict[Table, tuple[Any, Any]] = {table: (0, len(table.rows)) for table in self.tables}
        columns = []
        for name, values in self._knobs.items():
            if table := self.table_of.get(name):
                start, stop = spans[table]
                per_row = agreeing // (stop - start)
                row = (start + rank // per_row).astype(np.intp)
                branch = np.searchsorted(table.branches[name], row, "right")
                first, last = spans[table] = table.branches[name][branch - 1], table.branches[name][branch]
                rank, agreeing = rank - per_row * (first - start), per_row * (last - first)
                columns.append(table.rows[row, table.names.index(name)].astype(np.intp))
            else:
                agreeing = agreeing // len(values)
                columns.append((rank // agreeing).astype(np.intp))
                rank = rank % agreeing
        return columns

    def configs(self, numbers: Sequence[int]) -> Iterator[Config]:
        """The numbers must differ."""
        if not self._knobs:
            yield from ({} for _ in numbers)
            return
        # Copying a dict is much quicker than making one, and in a listing few knobs change from row to row.
        positions, knobs = np.column_stack(self.positions(numbers)), list(self._knobs.items())
        rows, columns = np.nonzero(np.diff(positions, axis=0, prepend=-1))
        ends, config = np.diff(rows, append=-1) != 0, {}
        for column, at, is_end in zip(
            columns.tolist(), positions[rows, columns].tolist(), ends.tolist(), strict=True
        ):
            name, values = knobs[column]
            config[name] = values[at]
            if is_end:
                yield config.copy()
