"""The matrix product: one operand is packed into panels of vectors, and the other is read as scalars.

The scalars of a row may lie anywhere, as long as every row takes the same steps along the reduction. So
a convolution needs no copy of its windows.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tunefarm.codegen.contractions.axes import (
    Point,
    at,
    block_start,
    ceiling,
    chunks,
    even_chunks,
    flat_index,
    unflatten,
    volume,
)
from tunefarm.codegen.contractions.fetching import next_rows, next_source
from tunefarm.codegen.contractions.filling import padded_lanes
from tunefarm.codegen.contractions.methods import Method, Settings
from tunefarm.codegen.contractions.packed_plan import Blocks, Plan, choose_blocks, estimate, plan_product
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.staging import (
    padded_layout,
    stage,
)
from tunefarm.codegen.contractions.tiles import (
    Lookahead,
    Reduction,
    multiply,
    write_block,
    write_sums,
)
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.indices import simplify, stride
from tunefarm.codegen.vector_math import fold_lanes
from tunefarm.ir.expressions import (
    Buffer,
    Const,
    Expr,
    Read,
    Var,
    substitute,
    variables,
)
from tunefarm.ir.statements import Body

# With more tiles to a block, the wait for memory is too small a share of the time to be worth an instruction.
MOST_TILES_TO_FETCH_CONSTANTS = 200
MOST_TILES_TO_FETCH_SOURCE = 24


def packed_methods(problem: Contraction, cpu: Cpu, constants: Collection[Buffer]) -> Iterator[Method]:
    for name, (a, b) in (("packed", problem.operands), ("packed_swapped", problem.operands[::-1])):
        if plan := plan_product(problem, cpu, a, b, constants):
            yield Method(name, estimate(plan), partial(_emit, plan))


def _emit(plan: Plan, body: Body, settings: Settings) -> None:
    cpu, blocks = plan.cpu, choose_blocks(plan, settings)
    panels = blocks.panels
    scalars = plan.scalars
    if scalars is None:
        scalars = stage(body, cpu, plan.product.operands[0], parallel=blocks.is_parallel)
    scalars = Read(scalars.buffer, at(scalars.args[0], plan.rows))
    row_sums = _row_sums(body, plan, scalars) if plan.product.offsets[1] is not None else None
    constant = None
    if plan.constant is not None:
        constant = Buffer(plan.constant.name, panels.dtype, panels.packed_shape(plan.batch))
        body.take_packed(plan.constant, constant, partial(panels.pack_constant, plan.batch))

    extents = [*(axis.extent for axis in plan.batch), blocks.shares, panels.column_blocks]
    with body.loops(extents, parallel=blocks.is_parallel) as (*indices, share, block):
        point: Point = dict(zip(plan.batch, indices, strict=True))
        packed = constant or body.scratch(panels.dtype, panels.block_size, name="panels")
        number = at(flat_index(plan.batch), point) * panels.column_blocks + block
        start = number * (panels.depth_blocks * panels.block_size) if constant else Const(0)
        task = _Task(body, plan, blocks, scalars, packed, start, point, block, settings.prefetch)
        task.run(share, row_sums)


def _row_sums(body: Body, plan: Plan, scalars: Read) -> Read:
    """For each row, the sum of its scalars."""
    axes = [axis for axis in (*plan.batch, *plan.repeats, plan.row) if axis in variables(scalars)]
    sums = body.scratch(plan.problem.dtype, volume(axes), name="row_sums")
    *outer, last = plan.reduced
    lanes, group = plan.cpu.lanes(sums.dtype), plan.product.group
    with body.loops([axis.extent for axis in axes]) as indices:
        point: Point = dict(zip(axes, indices, strict=True))
        total = body.register(Const(0, sums.dtype, lanes))
        with body.loops([axis.extent for axis in outer]) as steps:
            for start, count in chunks(body, last.extent, lanes * group):
                offset = at(scalars.args[0], {**point, **dict(zip(outer, steps, strict=True)), last: start})
                values = padded_lanes(Read(scalars.buffer, offset, count), lanes * group)
                body.assign(total, plan.product.step(total, values, plan.product.ones(1, lanes)))
        body.store(sums, at(flat_index(axes), point), fold_lanes(body, total, Expr.__add__))
    return Read(sums, flat_index(axes))


@dataclass
class _Task:
    """The work on one block of columns, whose panels start at `packed[start]`."""

    body: Body
    plan: Plan
    blocks: Blocks
    scalars: Read
    packed: Buffer
    start: Expr
    point: Point
    block: Expr
    prefetch: int

    def run(self, share: Expr, row_sums: Read | None) -> None:
        body, plan, panels, height = self.body, self.plan, self.blocks.panels, self.blocks.height
        if plan.constant is None and panels.depth_blocks == 1:
            panels.pack(body, plan.cpu, self.packed, self.point, self.block, Const(0))
        problem = self.with_offsets(row_sums)
        local = [Var("row", height), Var("column", panels.count * panels.width)]
        place, size = padded_layout(local, problem.dtype)
        sums = (
            Read(body.scratch(problem.dtype, size, name="sums"), place) if self.blocks.is_buffered else None
        )

        outer = [*plan.repeats, Var("rows", ceiling(plan.row.extent, height))]
        turns = ceiling(volume(outer), self.blocks.shares)
        tiles = ceiling(height, self.blocks.tile.rows)
        with body.loop(turns) as turn:
            point = {**self.point, **unflatten(block_start(share, turns, volume(outer)) + turn, outer)}
            point = {axis: simplify(index) for axis, index in point.items()}
            first_row = block_start(point[outer[-1]], height, plan.row.extent)
            with body.loop(panels.depth_blocks) as depth_block:
                if plan.constant is None and panels.depth_blocks > 1:
                    panels.pack(body, plan.cpu, self.packed, self.point, self.block, depth_block)
                for number, top, count in even_chunks(body, height, self.blocks.tile.rows):
                    points = [{**point, plan.row: first_row + top + n} for n in range(count)]
                    for panel, columns in panels.walk(body, self.block):
                        ahead = self.lookaheads(
                            turn * tiles + number, turns * tiles, points[0], panel, depth_block
                        )
                        totals = self.multiply(points, panel, columns, depth_block, ahead)
                        if sums is None:
                            self.write(problem, points, panel, columns, totals)
                        else:
                            self.keep(sums, local, top, panel, totals, depth_block)
            if sums is not None:
                for panel, columns in panels.walk(body, self.block):
                    column = Var("column", columns)
                    moved = {**point, plan.row: first_row + local[0], plan.column: self.left(panel) + column}
                    source = Read(sums.buffer, at(place, {local[1]: panel * panels.width + column}))
                    write_block(body, plan.cpu, problem, [local[0], column], moved, source, turn=plan.turn)

    @property
    def lanes(self) -> int:
        return self.plan.cpu.lanes(self.plan.problem.dtype)

    def left(self, panel: Expr) -> Expr:
        return (self.block * self.blocks.panels.count + panel) * self.blocks.panels.width

    def with_offsets(self, row_sums: Read | None) -> Contraction:
        """The sum of (a + x)(b + y) is that of ab, plus x times that of b, y times that of a, and all xy."""
        plan, panels = self.plan, self.blocks.panels
        problem, (x, y) = plan.problem, plan.product.offsets
        total: Expr = problem.total
        if x is not None:
            sums = self.body.scratch(problem.dtype, panels.count * panels.width, name="column_sums")
            for panel, columns in panels.walk(self.body, self.block):
                (totals,) = self.multiply([None], panel, columns, Const(0))
                for n, each in enumerate(totals):
                    self.body.store(sums, panel * panels.width + n * self.lanes, each)
            total += at(x, plan.rows) * Read(sums, plan.column - self.left(Const(0)))
        if y is not None and row_sums is not None:
            total += y * (row_sums if x is None else row_sums + at(x, plan.rows) * volume(plan.reduced))
        return replace(problem, result=substitute(problem.result, {problem.total: total}))

    def lookaheads(
        self, tile: Expr, tiles: int, row: Point, panel: Expr, depth_block: Expr
    ) -> list[Lookahead]:
        """Large operands come from far away, so the tiles of one block share the fetching of the next."""
        plan, panels, found = self.plan, self.blocks.panels, []
        if panels.depth_blocks > 1:
            tiles = ceiling(self.blocks.height, self.blocks.tile.rows)
            tile = simplify(tile % tiles)
        share, is_eager = (tile * panels.count + panel, tiles * panels.count), self.prefetch > 1
        if not self.prefetch:
            return []
        if plan.constant is not None:
            if self.packed.size > panels.block_size and tiles <= MOST_TILES_TO_FETCH_CONSTANTS:
                start = self.start + (depth_block + 1) * panels.block_size
                found.append(Lookahead.share(self.packed, start, panels.steps, panels.block_size, *share))
        elif is_eager or tiles <= MOST_TILES_TO_FETCH_SOURCE:
            found += next_source(plan.cpu, panels, self.point, self.block, depth_block, *share)
        if is_eager or panels.column_blocks == 1:
            found += next_rows(plan, self.blocks, self.scalars, row, panel)
        return found

    def multiply(
        self,
        points: Sequence[Point | None],
        panel: Expr,
        columns: int,
        depth_block: Expr,
        ahead: Sequence[Lookahead] = (),
    ) -> list[list[Read]]:
        plan, panels, offset = self.plan, self.blocks.panels, self.scalars.args[0]
        extents = panels.extents
        steps = [stride(offset, axis) or 0 for axis in plan.reduced]
        steps[-1] *= plan.product.group
        # The last block of the reduction is packed from further back, and skips what it repeats.
        skipped = simplify(depth_block * panels.depth - panels.depth_start(depth_block))
        loops: list[Reduction] = []
        size = panels.width
        for n in reversed(range(len(extents))):
            count = extents[n] - (skipped if n == 0 else Const(0))
            if (
                loops
                and isinstance(inner := loops[0].count, Const)
                and inner.value * loops[0].scalar_step == steps[n]
            ):
                loops[0] = replace(loops[0], count=count * inner)
            else:
                loops.insert(0, Reduction(count, steps[n], size))
            size *= extents[n]
        origin: Point = {**dict.fromkeys(plan.reduced, Const(0)), plan.reduced[0]: depth_block * panels.depth}
        scalars = [
            None if p is None else Read(self.scalars.buffer, at(offset, {**p, **origin})) for p in points
        ]
        start = self.start + panel * panels.panel_size + skipped * (size // extents[0])
        if plan.constant is not None:
            start += depth_block * panels.block_size
        start = self.body.let(start)
        vectors = [Read(self.packed, start + n, self.lanes) for n in range(0, columns, self.lanes)]
        if (
            plan.cpu.vector_bytes == 64
            and plan.product.group == 1
            and 0 < columns % self.lanes <= self.lanes // 2
        ):
            # Some CPUs take two cycles for 64 bytes.
            vectors[-1] = Read(self.packed, vectors[-1].args[0], self.lanes // 2)
        return multiply(self.body, plan.product, plan.problem.dtype, scalars, vectors, loops, ahead)

    def write(
        self,
        problem: Contraction,
        points: Sequence[Point],
        panel: Expr,
        columns: int,
        totals: list[list[Read]],
    ) -> None:
        column, whole = self.plan.column, columns // self.lanes
        for count, picked in ((self.lanes, range(whole)), (columns % self.lanes, [whole])):
            if count and picked:
                sums = [
                    ({**point, column: self.left(panel) + n * self.lanes}, row[n])
                    for point, row in zip(points, totals, strict=True)
                    for n in picked
                ]
                write_sums(self.body, self.plan.cpu, problem, column, sums, count)

    def keep(
        self,
        sums: Read,
        local: list[Var],
        top: Expr,
        panel: Expr,
        totals: list[list[Read]],
        depth_block: Expr,
    ) -> None:
        body, panels = self.body, self.blocks.panels
        corner = body.let(at(sums.args[0], {local[0]: top, local[1]: panel * panels.width}))
        pitch = stride(sums.args[0], local[0]) or 0
        places = {
            total: corner + (r * pitch + n * self.lanes)
            for r, row in enumerate(totals)
            for n, total in enumerate(row)
        }
        if panels.depth_blocks > 1:
            with body.when(depth_block > 0):
                for total, place in places.items():
                    body.assign(total, total + Read(sums.buffer, place, total.lanes))
        for total, place in places.items():
            body.store(sums.buffer, place, total)
