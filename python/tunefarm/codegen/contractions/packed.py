"""GEMM: one operand is packed into panels of vectors, and the other is read as scalars.

The scalars of a row may lie anywhere, as long as every row takes the same steps along the reduction. So
a convolution needs no copy of its windows.

for each batch, and each NC columns:             # threads share these, and if need be the rows
    pack B into panels of NR columns             # once beforehand if it is constant
    for each MC rows:
        for each KC steps of the reduction:
            for each MR rows, and each panel:
                micro-kernel: MR x NR sums in registers
        store the block, if its sums went through memory

With run-time rows there is a micro-kernel for each height up to MR, so one row is a GEMV on the same panels.
"""

import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tunefarm.codegen import loops
from tunefarm.codegen.contractions.fetching import fetch_results, next_rows, next_source
from tunefarm.codegen.contractions.methods import Method, Settings
from tunefarm.codegen.contractions.packed_plan import Gemm, GemmBlocks, as_gemm, choose_blocks, estimate
from tunefarm.codegen.contractions.panels import Panels
from tunefarm.codegen.contractions.products import saturating_product
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.saturation import SplitWeights
from tunefarm.codegen.contractions.staging import padded_layout, stage
from tunefarm.codegen.contractions.tiles import Lookahead, Reduction, multiply, write_block, write_sums
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.vectors import fold_lanes, lane_mask, lanes_of, padded_lanes
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Buffer, Const, Expr, Point, Read, Var
from tunefarm.ir.ranges import at, linear, simplify
from tunefarm.ir.sizes import Extent, ceiling, most, typical
from tunefarm.ir.statements import Body, Packing

# With more tiles to a block, the wait for memory is too small a share of the time to be worth an instruction.
MOST_TILES_TO_FETCH_CONSTANTS = 200
MOST_TILES_TO_FETCH_SOURCE = 24
MOST_BLOCKS_TO_FETCH_ROWS = 4  # Only the first block of columns has to wait for them.
LEAST_NARROW_WEIGHTS = 1 << 20  # Fewer stay in the cache, where widening them would only cost time.


def packed_methods(problem: Contraction, cpu: Cpu, constants: Collection[Buffer]) -> Iterator[Method]:
    for name, (a, b) in (("packed", problem.operands), ("packed_swapped", problem.operands[::-1])):
        if gemm := as_gemm(problem, cpu, a, b, constants):
            yield Method(name, estimate(gemm), partial(_emit, gemm), gemm.constant is not None)
        product = saturating_product(cpu, a, b, problem.reduced)
        if product and (gemm := as_gemm(problem, cpu, a, b, constants, product)) and gemm.constant:
            yield Method(f"{name}_bytes", estimate(gemm), partial(_emit, gemm), packs=True, is_usual=False)


def _emit(gemm: Gemm, body: Body, settings: Settings) -> None:
    cpu, blocks = gemm.cpu, choose_blocks(gemm, settings)
    panels = blocks.panels
    scalars = gemm.scalars
    if scalars is None:
        scalars = stage(body, cpu, gemm.product.operands[0], parallel=blocks.is_parallel)
    scalars = Read(scalars.buffer, at(scalars.offset, gemm.rows))
    row_sums = _row_sums(body, gemm, scalars) if gemm.product.offsets[1] is not None else None
    constant = split = None
    if gemm.constant is not None:
        panels = _as_stored(panels, gemm.constant, cpu)
        constant = Buffer(gemm.constant.name, panels.dtype, panels.packed_shape(gemm.batch))
        if gemm.product.saturates:
            split = SplitWeights.around(constant, panels, cpu.lanes(panels.dtype))
            constant = split.buffer
        emit = partial(panels.pack_all, cpu, gemm.batch, constant)
        whole = Packing(constant, emit, partial(panels.pack_constant, gemm.batch))
        body.take_packed(gemm.constant, Packing(constant, partial(split.pack, emit)) if split else whole)

    extents = [*(axis.extent for axis in gemm.batch), blocks.row_tasks, panels.column_blocks]
    with body.loops(extents, parallel=blocks.is_parallel) as (*indices, row_task, block):
        point: Point = dict(zip(gemm.batch, indices, strict=True))
        packed = constant or body.scratch(panels.dtype, panels.block_size, name="panels")
        number = at(loops.flat_index(gemm.batch), point) * panels.column_blocks + block
        start = number * (panels.depth_blocks * panels.block_size) if constant else Const(0)
        task = _Task(body, gemm, blocks, scalars, packed, start, point, block, settings.prefetch, split)
        task.run(row_task, row_sums)


def _as_stored(panels: Panels, constant: Buffer, cpu: Cpu) -> Panels:
    """Large 16-bit weights stay so, and the micro-kernel widens them. That halves their memory."""
    narrow = panels.value.args[0] if panels.value.op is ir.Op.CAST else panels.value
    converts = narrow.dtype == "bfloat16" or (narrow.dtype == "float16" and cpu.converts_float16)
    is_large = most(constant.size) >= LEAST_NARROW_WEIGHTS
    return replace(panels, value=narrow, dtype=narrow.dtype) if converts and is_large else panels


def _row_sums(body: Body, gemm: Gemm, scalars: Read) -> Read:
    """For each row, the sum of its scalars."""
    axes = [axis for axis in (*gemm.batch, *gemm.repeats, gemm.row) if axis in ir.variables(scalars)]
    sums = body.scratch(gemm.problem.dtype, loops.volume(axes), name="row_sums")
    *outer, last = gemm.reduced
    lanes, group = gemm.cpu.lanes(sums.dtype), gemm.product.group
    with body.over(axes) as point:
        total = body.register(Const(0, sums.dtype, lanes))
        with body.over(outer) as step:
            for start, count in loops.chunks(body, last.extent, lanes * group):
                offset = at(scalars.offset, {**point, **step, last: start})
                values = padded_lanes(
                    Read(scalars.buffer, offset, lanes_of(count), lane_mask(count)), lanes * group
                )
                body.assign(total, gemm.product.step(total, values, gemm.product.ones(1, lanes)))
        body.store(sums, at(loops.flat_index(axes), point), fold_lanes(body, total, operator.add))
    return Read(sums, loops.flat_index(axes))


Vectors = list[tuple[int, Extent]]  # The start and size of each vector of a panel's row.


@dataclass
class _Task:
    """The work on one block of columns, whose panels start at `packed[start]`."""

    body: Body
    gemm: Gemm
    blocks: GemmBlocks
    scalars: Read
    packed: Buffer
    start: Expr
    point: Point
    block: Expr
    prefetch: int
    split: SplitWeights | None

    def run(self, row_task: Expr, row_sums: Read | None) -> None:
        body, gemm, panels, mc = self.body, self.gemm, self.blocks.panels, self.blocks.mc
        if gemm.constant is None and panels.depth_blocks == 1:
            panels.pack(body, gemm.cpu, self.packed, self.point, self.block, Const(0))
        problem = self.with_offsets(row_sums)
        local = [Var("row", mc.limit), Var("column", panels.nc)]
        place, size = padded_layout(local, problem.dtype)
        sums = (
            Read(body.scratch(problem.dtype, size, name="sums"), place) if self.blocks.is_buffered else None
        )

        outer = [*gemm.repeats, Var("rows", mc.count)]
        iterations = ceiling(loops.volume(outer), self.blocks.row_tasks)
        with body.loop(iterations) as iteration:
            point = {
                **self.point,
                **loops.unflatten(
                    loops.block_start(row_task, iterations, loops.volume(outer)) + iteration, outer
                ),
            }
            point = {axis: simplify(index) for axis, index in point.items()}
            first_row, height = mc.block(body, point[outer[-1]])
            tiles = ceiling(height, self.blocks.tile.mr)
            with body.loop(panels.depth_blocks) as depth_block:
                if gemm.constant is None and panels.depth_blocks != 1:
                    panels.pack(body, gemm.cpu, self.packed, self.point, self.block, depth_block)
                # Tiles share the fetching of the next block of B, which changes with each KC.
                before, sharing = (
                    (iteration * tiles, iterations * tiles) if panels.depth_blocks == 1 else (0, tiles)
                )
                for number, top, count in loops.even_chunks(body, height, self.blocks.tile.mr):
                    points = [{**point, gemm.row: first_row + top + n} for n in range(count)]
                    for panel, vectors in self.panels():
                        tile = before + number if panels.depth_blocks == 1 else simplify(number)
                        ahead = self.lookaheads(tile, sharing, points[0], panel, depth_block)
                        if self.prefetch and panels.depth_blocks == 1:
                            corners = [{**each, gemm.column: self.left(panel)} for each in points]
                            fetch_results(body, gemm, corners, len(vectors) * self.lanes)
                        totals = self.multiply(points, panel, vectors, depth_block, ahead)
                        if sums is None:
                            self.write(problem, points, panel, vectors, totals)
                        else:
                            self.keep(sums, local, top, panel, totals, depth_block)
            if sums is not None:
                for panel, columns in panels.walk(body, self.block):
                    row, column = Var("row", height), Var("column", columns)
                    moved = {**point, gemm.row: first_row + row, gemm.column: self.left(panel) + column}
                    source = Read(
                        sums.buffer, at(place, {local[0]: row, local[1]: panel * panels.nr + column})
                    )
                    write_block(
                        body, gemm.cpu, problem, [row, column], moved, source, transposed=gemm.is_transposed
                    )

    def panels(self) -> Iterator[tuple[Expr, Vectors]]:
        for panel, columns in self.blocks.panels.walk(self.body, self.block):
            yield from ((panel, vectors) for vectors in loops.vector_cases(self.body, columns, self.lanes))

    @property
    def lanes(self) -> int:
        return self.gemm.cpu.lanes(self.gemm.problem.dtype)

    def left(self, panel: Expr) -> Expr:
        return (self.block * self.blocks.panels.count + panel) * self.blocks.panels.nr

    def with_offsets(self, row_sums: Read | None) -> Contraction:
        """The sum of (a + x)(b + y) is that of ab, plus x times that of b, y times that of a, and all xy."""
        gemm, panels = self.gemm, self.blocks.panels
        problem, (x, y) = gemm.problem, gemm.product.offsets
        total: Expr = problem.total
        if x is not None:
            sums = self.body.scratch(problem.dtype, panels.nc, name="column_sums")
            for panel, vectors in self.panels():
                (totals,) = self.multiply([None], panel, vectors, Const(0))
                for n, each in enumerate(totals):
                    self.body.store(sums, panel * panels.nr + n * self.lanes, each)
            total += at(x, gemm.rows) * Read(sums, gemm.column - self.left(Const(0)))
        if y is not None and row_sums is not None:
            total += y * (row_sums if x is None else row_sums + at(x, gemm.rows) * loops.volume(gemm.reduced))
        return replace(problem, result=ir.substitute(problem.result, {problem.total: total}))

    def lookaheads(
        self, tile: Expr, tiles: Extent, row: Point, panel: Expr, depth_block: Expr
    ) -> list[Lookahead]:
        """Large operands come from far away, so the tiles of one block share the fetching of the next."""
        gemm, panels, found = self.gemm, self.blocks.panels, []
        share, is_eager = (tile * panels.count + panel, tiles * panels.count), self.prefetch > 1
        if not self.prefetch:
            return []
        if gemm.constant is not None:
            if self.packed.size != panels.block_size and typical(tiles) <= MOST_TILES_TO_FETCH_CONSTANTS:
                start = self.start + (depth_block + 1) * panels.block_size
                found.append(Lookahead.share(self.packed, start, panels.steps, panels.block_size, *share))
        elif is_eager or typical(tiles) <= MOST_TILES_TO_FETCH_SOURCE:
            found += next_source(gemm.cpu, panels, self.point, self.block, depth_block, *share)
        if is_eager or most(panels.column_blocks) <= MOST_BLOCKS_TO_FETCH_ROWS:
            found += next_rows(gemm, self.blocks, self.scalars, row, panel)
        return found

    def multiply(
        self,
        points: Sequence[Point | None],
        panel: Expr,
        parts: Vectors,
        depth_block: Expr,
        ahead: Sequence[Lookahead] = (),
    ) -> list[list[Read]]:
        gemm, panels, offset = self.gemm, self.blocks.panels, self.scalars.offset
        extents = panels.extents
        steps = [linear(offset).terms.get(axis, 0) for axis in gemm.reduced]
        steps[-1] *= gemm.product.group
        # The last block of the reduction is packed from further back, and skips what it repeats.
        skipped = simplify(depth_block * panels.kc - panels.depth_start(depth_block))
        reductions: list[Reduction] = []
        panel_steps = ir.row_major(extents, panels.nr)
        for n in reversed(range(len(extents))):
            count = extents[n] - (skipped if n == 0 else Const(0))
            if (
                reductions
                and (inner := ir.as_extent(reductions[0].count)) is not None
                and inner * reductions[0].scalar_step == steps[n]
            ):
                reductions[0] = replace(reductions[0], count=count * inner)
            else:
                reductions.insert(0, Reduction(count, steps[n], panel_steps[n]))
        origin: Point = {**dict.fromkeys(gemm.reduced, Const(0)), gemm.reduced[0]: depth_block * panels.kc}
        scalars = [
            None if p is None else Read(self.scalars.buffer, at(offset, {**p, **origin})) for p in points
        ]
        start = self.start + panel * panels.panel_size + skipped * panel_steps[0]
        if gemm.constant is not None:
            start += depth_block * panels.block_size
        start = self.body.let(start)
        vectors = [Read(self.packed, start + n, self.lanes) for n, _ in parts]
        if gemm.cpu.vector_bytes == 64 and gemm.product.group == 1 and most(parts[-1][1]) <= self.lanes // 2:
            # Some CPUs take two cycles for 64 bytes.
            vectors[-1] = Read(self.packed, vectors[-1].offset, self.lanes // 2)
        totals = multiply(self.body, gemm.product, gemm.problem.dtype, scalars, vectors, reductions, ahead)
        if self.split:
            places = [Var("step", each) for each in extents]

            def offset_at(step: Expr) -> Expr:
                return ir.substitute(ir.dot(places, steps), loops.unflatten(step, places))

            self.split.add_further_steps(self.body, gemm.product, scalars, offset_at, vectors, totals)
        return totals

    def write(
        self,
        problem: Contraction,
        points: Sequence[Point],
        panel: Expr,
        vectors: Vectors,
        totals: list[list[Read]],
    ) -> None:
        column = self.gemm.column
        for count in dict.fromkeys(count for _, count in vectors):
            sums = [
                ({**point, column: self.left(panel) + start}, total)
                for point, row in zip(points, totals, strict=True)
                for (start, n), total in zip(vectors, row, strict=True)
                if n == count
            ]
            write_sums(self.body, self.gemm.cpu, problem, column, sums, count)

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
        corner = body.let(at(sums.offset, {local[0]: top, local[1]: panel * panels.nr}))
        pitch = linear(sums.offset).terms.get(local[0], 0)
        places = {
            total: corner + (r * pitch + n * self.lanes)
            for r, row in enumerate(totals)
            for n, total in enumerate(row)
        }
        if panels.depth_blocks != 1:
            with body.when(depth_block > 0):
                for total, place in places.items():
                    body.assign(total, total + Read(sums.buffer, place, total.lanes))
        for total, place in places.items():
            body.store(sums.buffer, place, total)
