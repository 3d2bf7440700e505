"""Packs an operand into panels, each as wide as a register tile and contiguous along the reduction."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunefarm.codegen.contractions.filling import fill
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.loops import block_start, flat_index, if_any, volume
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Buffer, Const, Expr, Point, Read, Var
from tunefarm.ir.interpreter import evaluate
from tunefarm.ir.ranges import at, bounds
from tunefarm.ir.sizes import Extent, ceiling, fixed, most, product
from tunefarm.ir.statements import Body


@dataclass(frozen=True)
class Panels:
    """A block is [panel][reduced...][column], with `kc` of the first reduced axis and `count` panels of `nr`.

    An element of type `dtype` holds `group` neighbours along the last reduced axis, padded with zeros.
    A block has the whole reduction where `group` is not 1.
    """

    value: Expr
    column: Var
    reduced: Sequence[Var]
    dtype: str
    group: int
    nr: int
    count: int
    kc: Extent

    @property
    def extents(self) -> list[Extent]:
        extents = [self.kc, *(axis.extent for axis in self.reduced[1:])]
        return [*extents[:-1], ceiling(extents[-1], self.group)]

    @property
    def nc(self) -> int:
        return self.count * self.nr

    @property
    def steps(self) -> Extent:
        return product(self.extents)

    @property
    def panel_size(self) -> Extent:
        return self.steps * self.nr

    @property
    def block_size(self) -> Extent:
        return self.count * self.panel_size

    @property
    def column_blocks(self) -> Extent:
        return ceiling(self.column.extent, self.nc)

    @property
    def depth_blocks(self) -> Extent:
        return 1 if self.kc == self.reduced[0].extent else ceiling(self.reduced[0].extent, self.kc)

    def depth_start(self, block: Expr) -> Expr:
        return block_start(block, self.kc, self.reduced[0].extent)

    def walk(self, body: Body, block: Expr) -> Iterator[tuple[Expr, Extent]]:
        """The number in its block and the columns of a whole panel, inside a loop, then of a partial one."""
        if most(self.column.extent) >= self.nr:
            with body.loop(self.whole_in(block), "panel") as panel:
                yield panel, self.nr
        yield from self._partial(body, block)

    def _partial(self, body: Body, block: Expr) -> Iterator[tuple[Expr, Extent]]:
        for rest in if_any(body, self.column.extent % self.nr):
            with body.when(ir.equal(block, self.column_blocks - 1)):
                yield ir.as_index(self.column.extent // self.nr % self.count), rest

    def whole_in(self, block: Expr) -> Expr:
        whole = self.column.extent // self.nr
        left = whole - block * self.count
        return (
            Const(self.count)
            if bounds(left)[0] >= self.count
            else ir.maximum(ir.minimum(left, self.count), 0)
        )

    def pack(
        self, body: Body, cpu: Cpu, target: Buffer, point: Point, block: Expr, depth_block: Expr
    ) -> None:
        steps = [Var(axis.name, n) for axis, n in zip(self.reduced, self.extents, strict=True)]
        point = {**point, **dict(zip(self.reduced, steps, strict=True))}
        point[self.reduced[0]] += self.depth_start(depth_block)
        within, last = Var("within", self.group), self.reduced[-1]
        groups = last.extent // self.group

        def copy(outer: list[Var], panel: Expr, columns: Extent, counts: dict[Var, Expr]) -> None:
            column = Var("column", columns)
            place = panel * self.panel_size + flat_index(steps) * self.nr + column
            moved = {**point, self.column: (block * self.count + panel) * self.nr + column}

            def copy_steps(axes: list[Var], value: Expr, step: Expr | Extent) -> None:
                options: dict[str, Any] = {"counts": counts, "within": within if self.group > 1 else None}
                where, axes = ir.substitute(place, {steps[-1]: step}), [*outer, *steps[:-1], *axes, column]
                fill(body, cpu, axes, value, target, where, pad=columns != self.nr, **options)

            if self.group == 1:
                copy_steps(steps[-1:], ir.substitute(self.value, moved), steps[-1])
                return
            if groups != 0:
                whole = Var(last.name, groups)
                copy_steps(
                    [whole], ir.substitute(self.value, {**moved, last: whole * self.group + within}), whole
                )
            for ragged in if_any(body, last.extent % self.group):
                value = ir.substitute(self.value, {**moved, last: groups * self.group + within})
                copy_steps([], ir.select(within < ragged, value, 0, lazy=True), groups)

        if most(self.column.extent) >= self.nr:
            count = self.whole_in(block)
            panel = Var("panel", self.count if (known := ir.as_extent(count)) is None else known)
            copy([panel], panel, self.nr, {panel: count} if known is None else {})
        for number, rest in self._partial(body, block):
            copy([], number, rest, {})

    def packed_shape(self, batch: Sequence[Var]) -> tuple[Extent, ...]:
        return volume(batch), self.column_blocks, self.depth_blocks, self.block_size

    def pack_all(self, cpu: Cpu, batch: Sequence[Var], target: Buffer, body: Body) -> None:
        """Every block, with zeros where a panel has no column."""
        with body.over(batch) as point, body.loops([self.column_blocks, self.depth_blocks]) as blocks:
            block, place = (
                body.scratch(self.dtype, self.block_size, name="block"),
                Var("place", self.block_size),
            )
            fill(body, cpu, [place], Const(0, self.dtype), block, place)
            self.pack(body, cpu, block, point, *blocks)
            start = ir.dot(
                [at(flat_index(batch), point), *blocks], ir.row_major(self.packed_shape(batch))[:-1]
            )
            fill(body, cpu, [place], Read(block, place), target, start + place)

    def pack_constant(self, batch: Sequence[Var], array: Any) -> Any:
        """What `pack_all` would write."""
        blocks = [self.column_blocks, self.depth_blocks, self.count, *self.extents, self.nr, self.group]
        shape = [fixed(each) for each in (*(axis.extent for axis in batch), *blocks)]
        grid = np.indices(shape, sparse=True)
        block, depth_block, panel, *steps, column, within = grid[len(batch) :]
        steps[0] = steps[0] + np.minimum(
            depth_block * fixed(self.kc), fixed(self.reduced[0].extent - self.kc)
        )
        steps[-1] = steps[-1] * self.group + within
        column = (block * self.count + panel) * self.nr + column
        names = [*batch, *self.reduced, self.column, ir.reads(self.value)[0].buffer]
        given = dict(zip(names, [*grid[: len(batch)], *steps, column, array], strict=True))
        packed = np.zeros(shape, self.value.dtype)
        is_inside = (column < fixed(self.column.extent)) & (steps[-1] < fixed(self.reduced[-1].extent))
        np.copyto(packed, evaluate(self.value, given), where=is_inside)
        return packed.view(self.dtype).reshape([fixed(each) for each in self.packed_shape(batch)])
