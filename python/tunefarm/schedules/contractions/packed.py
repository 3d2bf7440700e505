"""The matrix product: one operand is packed into panels of vectors, and the other is read as scalars.

The scalars of a row may lie anywhere, as long as every row takes the same steps along the reduction. So
a convolution needs no copy of its windows.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tunefarm.schedules.contractions.axes import (
    Point,
    at,
    block_start,
    ceiling,
    chunks,
    even_chunks,
    even_size,
    first_step,
    flat_index,
    merge_axes,
    round_up,
    unflatten,
    volume,
)
from tunefarm.schedules.contractions.constants import sole_constant
from tunefarm.schedules.contractions.filling import padded_lanes, source_step
from tunefarm.schedules.contractions.methods import SMALLEST_PARALLEL_WORK, Method, Settings
from tunefarm.schedules.contractions.operands import Operand
from tunefarm.schedules.contractions.panels import Panels
from tunefarm.schedules.contractions.products import Product, choose_product
from tunefarm.schedules.contractions.recognition import Contraction
from tunefarm.schedules.contractions.staging import (
    padded_layout,
    plain_read,
    stage,
    staged_offset,
)
from tunefarm.schedules.contractions.tiles import (
    MOST_ROWS,
    Lookahead,
    Reduction,
    Tile,
    is_short,
    multiply,
    tile_shapes,
    write_block,
    write_sums,
)
from tunefarm.schedules.cpu import Cpu
from tunefarm.schedules.indices import linear, simplify, stride
from tunefarm.schedules.vector_math import fold_lanes
from tunefarm.schedules.vectorize import reads
from tunefarm.tvm_api.expressions import (
    Buffer,
    Const,
    Expr,
    Read,
    Var,
    size_of,
    substitute,
    variables,
)
from tunefarm.tvm_api.statements import Body

MOST_SCATTERED_ROWS = 9  # Each needs an address register.
MOST_TILES_TO_LOOK_AHEAD = 200


@dataclass(frozen=True)
class _Plan:
    """`row` joins the axes that only the scalars have, as `rows` says, except `repeats`.

    `problem` is in terms of `row`. With `turn`, the output is contiguous along it.
    """

    cpu: Cpu
    problem: Contraction
    product: Product
    batch: list[Var]
    repeats: list[Var]
    row: Var
    rows: Point
    column: Var
    reduced: list[Var]
    turn: bool
    scalars: Read | None
    constant: Buffer | None
    tiles: list[Tile]


def packed_methods(problem: Contraction, cpu: Cpu, constants: Collection[Buffer]) -> Iterator[Method]:
    for name, (a, b) in (("packed", problem.operands), ("packed_swapped", problem.operands[::-1])):
        if plan := _plan(problem, cpu, a, b, constants):
            yield Method(name, _cost(plan), partial(_emit, plan))


def _plan(
    problem: Contraction, cpu: Cpu, a: Operand, b: Operand, constants: Collection[Buffer]
) -> _Plan | None:
    columns = [axis for axis in problem.axes if axis not in a.axes and axis in b.axes]
    if not columns:
        return None
    lanes = cpu.lanes(problem.dtype)
    unit = next((axis for axis in problem.axes if first_step(problem.place, axis) == 1), None)
    column = max(columns, key=lambda axis: (min(axis.extent, lanes), axis is unit, axis.extent))
    batch = [axis for axis in problem.axes if axis in b.axes and axis is not column]
    across = [axis for axis in problem.axes if axis not in b.axes]
    values = [problem.result, problem.place]
    product = choose_product(cpu, a, b, problem.reduced)

    row, repeats = Var("row", volume(across)), []
    rows = unflatten(row, across)
    if turn := unit in across:
        merged, _, rows = merge_axes(across, values)
        (row,) = variables(rows[unit]) if unit is not None else ()
        repeats = [axis for axis in merged if axis is not row]
    problem = replace(problem, result=at(problem.result, rows), place=at(problem.place, rows))

    product, reduced, scalars = _scalar_layout(product, problem.reduced)
    offset = staged_offset(product.operands[0]) if scalars is None else scalars.args[0]
    most_rows = MOST_ROWS if stride(at(offset, rows), row) is not None else MOST_SCATTERED_ROWS
    tiles = tile_shapes(cpu, row.extent, ceiling(column.extent, lanes), product.spare_registers, most_rows)
    others = {
        each.buffer for each in reads(a.value, problem.result, *(o for o in product.offsets if o is not None))
    }
    constant = sole_constant(product.operands[1].value, set(constants) - others)
    return _Plan(
        cpu, problem, product, batch, repeats, row, rows, column, reduced, turn, scalars, constant, tiles
    )


def _scalar_layout(product: Product, axes: Sequence[Var]) -> tuple[Product, list[Var], Read | None]:
    """The order of the reduction, and the scalars if they can be read where they are."""
    a, b = product.operands
    scalars = plain_read(a.inlined, a.value.dtype)
    offset = staged_offset(a) if scalars is None else scalars.args[0]
    reduced = sorted(axes, key=lambda axis: -abs(stride(offset, axis) or 0))
    if product.group == 1:
        return product, reduced, scalars
    # Groups are neighbours in memory, along the axis that wastes least on padding.
    usable = [
        axis for axis in reduced if any(linear(a.index(each)).terms.get(axis) == 1 for each in a.coordinates)
    ]
    last = min(
        usable or reduced,
        key=lambda axis: (round_up(axis.extent, product.group) / axis.extent, stride(offset, axis) != 1),
    )
    if not usable:
        a = Operand(a.inlined, tuple(dict.fromkeys([*a.axes, last])), {})
    if scalars is None or stride(offset, last) != 1 or last.extent % product.group:
        order = sorted(a.coordinates, key=lambda each: last in variables(a.index(each)))
        a, scalars = replace(a, coordinates=tuple(order)), None
    return replace(product, operands=(a, b)), [*(n for n in reduced if n is not last), last], scalars


def _steps(plan: _Plan) -> int:
    return volume(plan.reduced[:-1]) * ceiling(plan.reduced[-1].extent, plan.product.group)


def _cost(plan: _Plan) -> float:
    lanes, group = plan.cpu.lanes(plan.problem.dtype), plan.product.group
    vectors, steps = ceiling(plan.column.extent, lanes), _steps(plan)
    a, b = plan.product.operands
    value = b.inlined
    if plan.constant is not None:
        packing = 0.0
    elif abs(source_step(value, plan.column) or 0) in (1, 2):
        packing = 3.0 + 2 * (group > 1) + 3 * bool(b.windows)
    else:
        is_turned = any(source_step(value, axis) in (1, -1) for axis in plan.reduced)
        packing = 6.0 if is_turned else 2.0 * lanes * group
    writing = 8 if plan.turn else 2 if first_step(plan.problem.place, plan.column) == 1 else 2 * lanes
    each = volume(plan.repeats) * (plan.tiles[0].cost * steps + plan.row.extent * (vectors * writing + 4))
    staging = 0 if plan.scalars is not None else 3 * volume(a.coordinates) / lanes / group
    return volume(plan.batch) * (each + packing * steps * vectors) + staging


@dataclass(frozen=True)
class _Blocks:
    tile: Tile
    panels: Panels
    height: int  # The rows of a block.
    shares: int  # Among how many tasks the blocks of rows are shared.
    is_buffered: bool  # Whether sums go through memory on their way to the output.
    is_parallel: bool


def _blocks(plan: _Plan, settings: Settings) -> _Blocks:
    cpu, problem, tile = plan.cpu, plan.problem, settings.ranked(plan.tiles)
    size, rows, first = size_of(problem.dtype), plan.row.extent, plan.reduced[0].extent
    width = tile.vectors * cpu.lanes(problem.dtype)
    panel_count, steps = ceiling(plan.column.extent, width), _steps(plan)
    all_rows = rows * volume(plan.repeats)
    panel_bytes = steps * width * size

    depth = first
    if plan.product.group == 1 and panel_bytes * 100 > cpu.l2_bytes * settings.depth * 0.3:
        wanted = cpu.l2_bytes / 8 * settings.depth / 100
        depth = min(even_size(first, first * wanted / panel_bytes, 16 if first > 256 else 1), first)
    panel_bytes = panel_bytes * depth // first

    scalar_bytes = (
        volume(plan.product.operands[0].coordinates) // volume(plan.batch) * size // plan.product.group
    )
    is_near = scalar_bytes <= cpu.l2_bytes // 2
    block_bytes = (
        cpu.l1_bytes if is_near and plan.constant else cpu.l2_bytes / (4 if is_near or plan.constant else 2)
    )
    count = even_size(panel_count, block_bytes * settings.width / 100 / panel_bytes)

    threads = cpu.threads if problem.products >= SMALLEST_PARALLEL_WORK else 1
    batch, shares = volume(plan.batch), 1
    if threads > 1 and batch % threads and batch < 4 * threads:
        # Tasks that share rows repeat the packing, and tasks that share columns each read all the scalars.
        def time(option: tuple[int, int]) -> float:
            panels, parts = option
            rounds = ceiling(batch * ceiling(panel_count, panels) * parts, threads)
            return rounds * (
                panels * (all_rows / parts + (2 if plan.constant else 8)) + 0.02 * all_rows / parts
            )

        options = [(n, parts) for n in range(count, 0, -1) for parts in range(1, min(threads, all_rows) + 1)]
        count, shares = min(options, key=time)

    is_buffered = plan.turn or depth < first or not is_short(problem.result)
    height = rows
    if is_buffered:
        budget = cpu.l2_bytes if depth < first else cpu.l2_bytes / 16
        most = max(budget * settings.height / 100 / (count * width * size), 4 * tile.rows)
        height = ceiling(rows, ceiling(rows, int(most)))
        height = next((n for n in range(height, height * 2 // 3, -1) if rows % n == 0), height)
    if shares > 1 and volume(plan.repeats) % shares:
        height = ceiling(rows, round_up(ceiling(rows, height), shares))
    value = plan.product.operands[1].inlined
    panels = Panels(value, plan.column, plan.reduced, problem.dtype, plan.product.group, width, count, depth)
    return _Blocks(tile, panels, height, shares, is_buffered, threads > 1)


def _emit(plan: _Plan, body: Body, settings: Settings) -> None:
    cpu, blocks = plan.cpu, _blocks(plan, settings)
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
        task = _Task(body, plan, blocks, scalars, packed, start, point, block, settings.prefetch > 0)
        task.run(share, row_sums)


def _row_sums(body: Body, plan: _Plan, scalars: Read) -> Read:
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
    plan: _Plan
    blocks: _Blocks
    scalars: Read
    packed: Buffer
    start: Expr
    point: Point
    block: Expr
    prefetches: bool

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
                        ahead = self.lookahead(turn, turns, number, panel, depth_block)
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
                (totals,) = self.multiply([None], panel, columns, Const(0), None)
                for n, each in enumerate(totals):
                    self.body.store(sums, panel * panels.width + n * self.lanes, each)
            total += at(x, plan.rows) * Read(sums, plan.column - self.left(Const(0)))
        if y is not None and row_sums is not None:
            total += y * (row_sums if x is None else row_sums + at(x, plan.rows) * volume(plan.reduced))
        return replace(problem, result=substitute(problem.result, {problem.total: total}))

    def lookahead(
        self, turn: Expr, turns: int, tile: Expr, panel: Expr, depth_block: Expr
    ) -> Lookahead | None:
        """Constants come from far away, so the tiles of one block share the fetching of the next."""
        panels = self.blocks.panels
        tiles = ceiling(self.blocks.height, self.blocks.tile.rows)
        if panels.depth_blocks == 1:
            tile, tiles = turn * tiles + tile, turns * tiles
        is_last = self.packed.size == panels.block_size
        if self.plan.constant is None or not self.prefetches or is_last or tiles > MOST_TILES_TO_LOOK_AHEAD:
            return None
        each = panels.panel_size // panels.width * ceiling(panels.width, tiles)
        start = self.start + (depth_block + 1) * panels.block_size + (tile * panels.count + panel) * each
        return Lookahead(self.packed, start, tiles)

    def multiply(
        self,
        points: Sequence[Point | None],
        panel: Expr,
        columns: int,
        depth_block: Expr,
        ahead: Lookahead | None,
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
                    body.assign(total, total + Read(sums.buffer, place, self.lanes))
        for total, place in places.items():
            body.store(sums.buffer, place, total)
