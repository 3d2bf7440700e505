"""Packs an operand into panels, each as wide as a register tile and contiguous along the reduction."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunefarm.codegen.contractions.axes import Point, block_start, ceiling, flat_index, volume
from tunefarm.codegen.contractions.constants import evaluate
from tunefarm.codegen.contractions.filling import fill
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.indices import bounds
from tunefarm.ir.expressions import Buffer, Const, Expr, Var, equal, maximum, minimum, select, substitute
from tunefarm.ir.statements import Body


@dataclass(frozen=True)
class Panels:
    """A block is [panel][reduced...][column], with `depth` of the first reduced axis and `count` panels.

    An element of type `dtype` holds `group` neighbours along the last reduced axis, padded with zeros.
    A block has the whole reduction where `group` is not 1.
    """

    value: Expr
    column: Var
    reduced: Sequence[Var]
    dtype: str
    group: int
    width: int
    count: int
    depth: int

    @property
    def extents(self) -> list[int]:
        extents = [self.depth, *(axis.extent for axis in self.reduced[1:])]
        return [*extents[:-1], ceiling(extents[-1], self.group)]

    @property
    def steps(self) -> int:
        return math.prod(self.extents)

    @property
    def panel_size(self) -> int:
        return self.steps * self.width

    @property
    def block_size(self) -> int:
        return self.count * self.panel_size

    @property
    def column_blocks(self) -> int:
        return ceiling(self.column.extent, self.count * self.width)

    @property
    def depth_blocks(self) -> int:
        return ceiling(self.reduced[0].extent, self.depth)

    def depth_start(self, block: Expr) -> Expr:
        return block_start(block, self.depth, self.reduced[0].extent)

    def walk(self, body: Body, block: Expr) -> Iterator[tuple[Expr, int]]:
        """The number in its block and the columns of a whole panel, inside a loop, then of a partial one."""
        whole, rest = divmod(self.column.extent, self.width)
        if whole:
            with body.loop(self.whole_in(block), "panel") as panel:
                yield panel, self.width
        if rest:
            with body.when(equal(block, self.column_blocks - 1)):
                yield Const(whole % self.count), rest

    def whole_in(self, block: Expr) -> Expr:
        whole = self.column.extent // self.width
        left = whole - block * self.count
        return Const(self.count) if bounds(left)[0] >= self.count else maximum(minimum(left, self.count), 0)

    def pack(
        self, body: Body, cpu: Cpu, target: Buffer, point: Point, block: Expr, depth_block: Expr
    ) -> None:
        steps = [Var(axis.name, n) for axis, n in zip(self.reduced, self.extents, strict=True)]
        point = {**point, **dict(zip(self.reduced, steps, strict=True))}
        point[self.reduced[0]] += self.depth_start(depth_block)
        within, last = Var("within", self.group), self.reduced[-1]
        groups, ragged = divmod(last.extent, self.group)

        def copy(outer: list[Var], panel: Expr, columns: int, counts: dict[Var, Expr]) -> None:
            column = Var("column", columns)
            place = panel * self.panel_size + flat_index(steps) * self.width + column
            moved = {**point, self.column: (block * self.count + panel) * self.width + column}
            options: dict[str, Any] = {"counts": counts, "pad": columns < self.width}
            if self.group == 1:
                fill(
                    body,
                    cpu,
                    [*outer, *steps, column],
                    substitute(self.value, moved),
                    target,
                    place,
                    **options,
                )
                return
            if groups:
                whole = Var(last.name, groups)
                value = substitute(self.value, {**moved, last: whole * self.group + within})
                axes = [*outer, *steps[:-1], whole, column]
                fill(
                    body,
                    cpu,
                    axes,
                    value,
                    target,
                    substitute(place, {steps[-1]: whole}),
                    within=within,
                    **options,
                )
            if ragged:
                value = substitute(self.value, {**moved, last: groups * self.group + within})
                value = select(within < ragged, value, 0, lazy=True)
                axes = [*outer, *steps[:-1], column]
                fill(
                    body,
                    cpu,
                    axes,
                    value,
                    target,
                    substitute(place, {steps[-1]: groups}),
                    within=within,
                    **options,
                )

        whole, rest = divmod(self.column.extent, self.width)
        count = self.whole_in(block)
        if whole and isinstance(count, Const):
            panel = Var("panel", count.value)
            copy([panel], panel, self.width, {})
        elif whole:
            panel = Var("panel", self.count)
            copy([panel], panel, self.width, {panel: count})
        if rest:
            with body.when(equal(block, self.column_blocks - 1)):
                copy([], Const(whole % self.count), rest, {})

    def packed_shape(self, batch: Sequence[Var]) -> tuple[int, ...]:
        return volume(batch), self.column_blocks, self.depth_blocks, self.block_size

    def pack_constant(self, batch: Sequence[Var], array: Any) -> Any:
        """Every block, as `pack` would write them."""
        shape = [self.column_blocks, self.depth_blocks, self.count, *self.extents, self.width, self.group]
        grid = np.indices([*(axis.extent for axis in batch), *shape], sparse=True)
        block, depth_block, panel, *steps, column, within = grid[len(batch) :]
        steps[0] = steps[0] + np.minimum(depth_block * self.depth, self.reduced[0].extent - self.depth)
        steps[-1] = steps[-1] * self.group + within
        column = (block * self.count + panel) * self.width + column
        indices = dict(
            zip([*batch, *self.reduced, self.column], [*grid[: len(batch)], *steps, column], strict=True)
        )
        packed = np.zeros([*(axis.extent for axis in batch), *shape], self.value.dtype)
        is_inside = (column < self.column.extent) & (steps[-1] < self.reduced[-1].extent)
        np.copyto(packed, evaluate(self.value, array, dict(indices.items())), where=is_inside)
        return packed.view(self.dtype).reshape(self.packed_shape(batch))
