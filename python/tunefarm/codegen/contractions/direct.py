"""Vectors along an axis of the output, with nothing packed: for work with little reuse.

for each block, and each point of its other axes:        # blocks.py stages what needs it
    for each KC steps of the reduction:                  # all of them, unless a large matrix is streamed
        for each MR rows, and each few vectors of columns:
            for each step, and each tap of an unrolled window:
                sums[row, vector] += a * b
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from tunefarm.codegen import costs, loops
from tunefarm.codegen.contractions.blocks import blocks, is_worth_staging
from tunefarm.codegen.contractions.filling import source_step
from tunefarm.codegen.contractions.methods import Method, Settings
from tunefarm.codegen.contractions.operands import Operand
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.staging import padded_layout, staged_offset
from tunefarm.codegen.contractions.tiles import MOST_VECTORS, is_short, store_cost, write_block, write_sums
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.vectorize import vectorize
from tunefarm.codegen.vectors import lanes_of
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Const, Expr, Point, Read, Var
from tunefarm.ir.ranges import at
from tunefarm.ir.sizes import Extent, ceiling, fixed, most, typical
from tunefarm.ir.statements import Body

LONGEST_UNROLLED_WINDOW = 7
_MOST_ROWS = 8


@dataclass(frozen=True)
class _Tile:
    """`unrolled` shares a window with `row`, so that neighbouring rows share their loads."""

    column: Var
    vectors: int
    row: Var | None
    mr: int
    unrolled: Var | None
    cost: float


def direct_methods(problem: Contraction, cpu: Cpu) -> Iterator[Method]:
    staged = [is_worth_staging(problem, operand) for operand in problem.operands]
    by_column = [sorted(_tiles(problem, cpu, staged, axis), key=lambda t: t.cost) for axis in problem.axes]
    tiles = min(by_column, key=lambda tiles: tiles[0].cost)
    yield Method("direct", tiles[0].cost, partial(_emit, problem, cpu, staged, tiles))


def _step(operand: Operand, is_staged: bool, axis: Var) -> int | None:
    return loops.first_step(staged_offset(operand), axis) if is_staged else source_step(operand.inlined, axis)


def _tiles(problem: Contraction, cpu: Cpu, staged: list[bool], column: Var) -> Iterator[_Tile]:
    lanes, steps = cpu.lanes(problem.dtype), loops.work(problem.reduced)
    vector_count = ceiling(loops.planned(column.extent), lanes)
    sides = []
    for operand, is_staged in zip(problem.operands, staged, strict=True):
        step = _step(operand, is_staged, column) if column in operand.axes else 0
        is_near = step is not None and abs(step) <= costs.LARGEST_SHUFFLED_STRIDE
        load = (
            1 if step == 0 else costs.SHUFFLED_LOAD * abs(step or 0) if is_near else costs.LANE_MOVE * lanes
        )
        # Reading a large array again and again in strips is slower than packing it.
        is_far = not is_staged and loops.work(operand.coordinates) * ir.size_of(problem.dtype) > cpu.l1_bytes
        sides.append(
            (operand.axes, load * (costs.L2_LOAD if is_far and step and not operand.windows else 1), operand)
        )
    writing = store_cost(problem, column, lanes)
    staging = sum(
        costs.COPY * loops.work(o.coordinates) / lanes
        for o, s in zip(problem.operands, staged, strict=True)
        if s
    )

    others: list[Var | None] = [axis for axis in problem.axes if axis is not column]
    for row in others or [None]:
        extent = loops.planned(row.extent) if row is not None else 1
        windows = [
            ir.variables(w) for o in problem.operands for w in o.windows.values() if row in ir.variables(w)
        ]
        partners = [axis for window in windows for axis in window if axis in problem.reduced]
        unrolled = next(
            (axis for axis in partners if axis.extent in range(LONGEST_UNROLLED_WINDOW + 1)), None
        )
        taps = fixed(unrolled.extent) if unrolled is not None else 1
        for vectors in (n for n in (1, 2, 3, 4, MOST_VECTORS) if n <= vector_count):
            mr = min((cpu.registers - 2) // vectors - (taps if extent > 1 else 0), _MOST_ROWS)
            if mr < 1:
                continue
            rows = extent / ceiling(extent, mr)
            loads = 0.0
            for axes, load, operand in sides:
                down = taps if row not in axes else rows + taps - 1 if operand.windows else rows * taps
                loads += load * down * (vectors if column in axes else 1)
            each = (
                max(taps * max(rows * vectors, costs.FMA_CHAINS / 2), loads)
                + 2 * costs.LOAD_ISSUE * loads
                + 2 * costs.LOOP_STEP
            )
            count = (
                loops.work(problem.axes)
                / loops.planned(column.extent)
                / rows
                * ceiling(vector_count, vectors)
            )
            cost = staging + count * (each * steps / taps + rows * vectors * writing + costs.TILE_ROW)
            yield _Tile(column, vectors, row, loops.even_size(extent, mr), unrolled, cost)


def _emit(
    problem: Contraction, cpu: Cpu, staged: list[bool], tiles: list[_Tile], body: Body, settings: Settings
) -> None:
    tile, lanes, first = settings.ranked(tiles), cpu.lanes(problem.dtype), problem.reduced[0]
    sizes = {tile.column: tile.vectors * lanes} | ({} if tile.row is None else {tile.row: tile.mr})
    # A large matrix is read a few whole rows at a time, which is the order that memory serves best.
    is_streamed = tile.unrolled is None and any(
        {tile.column, first} <= set(operand.axes)
        and typical(tile.column.extent) > 2 * sizes[tile.column]
        and loops.work([tile.column, *problem.reduced]) * ir.size_of(problem.dtype) > cpu.l2_bytes // 2
        and not operand.windows
        for operand in problem.operands
    )
    kc, limits = first.extent, {}
    if is_streamed:
        wanted = max(costs.STREAMS * ceiling(tile.mr, 2) * settings.depth // 100, 1)
        kc = wanted if wanted < most(kc) else kc
        widest = cpu.l1_bytes * settings.width // 100 // ir.size_of(problem.dtype) // ceiling(tile.mr, 2)
        limits = {tile.column: loops.even_size(most(tile.column.extent), max(widest, lanes))}
    # Staged copies end in spare elements, so that a partial vector can be read whole.
    is_padded = all(s or tile.column not in o.axes for o, s in zip(problem.operands, staged, strict=True))
    is_padded &= all(
        _step(o, s, tile.column) in (0, 1, 2) for o, s in zip(problem.operands, staged, strict=True)
    )

    for block in blocks(body, cpu, problem, staged, sizes, settings, limits):
        inner = dict(zip(problem.axes, block.axes, strict=True))
        row = Var("row", 1) if tile.row is None else inner[tile.row]
        local = replace(tile, column=inner[tile.column], row=row)
        with body.over([axis for axis in block.axes if axis not in (row, local.column)]) as point:
            _emit_plane(body, cpu, block, local, row, point, kc, is_padded)


def _emit_plane(
    body: Body, cpu: Cpu, block: Contraction, tile: _Tile, row: Var, point: Point, kc: Extent, is_padded: bool
) -> None:
    lanes, column, first = cpu.lanes(block.dtype), tile.column, block.reduced[0]
    is_split = kc != first.extent
    sums = None
    if is_split or not is_short(block.result):
        place, size = padded_layout([row, Var("column", column.extent + lanes)], block.dtype)
        place = ir.substitute(place, {each: column for each in ir.variables(place) if each is not row})
        sums = Read(body.scratch(block.dtype, size, name="sums"), place)

    def emit_tile(cells: list[tuple[Point, Extent]], depth_block: Expr) -> None:
        counts = [loops.power_of_two_above(most(count)) if is_padded else count for _, count in cells]
        totals = [body.register(Const(0, block.dtype, lanes_of(count))) for count in counts]
        points = [cell for cell, _ in cells]
        if sums is not None and is_split:
            with body.when(depth_block > 0):
                for cell, total in zip(points, totals, strict=True):
                    body.assign(total, Read(sums.buffer, at(sums.offset, cell), total.lanes))
        _accumulate(body, cpu, block, tile, list(zip(points, totals, counts, strict=True)), kc, depth_block)
        if sums is not None:
            for cell, total in zip(points, totals, strict=True):
                body.store(sums.buffer, at(sums.offset, cell), total)
            return
        for count in sorted(dict.fromkeys(count for _, count in cells), key=most):
            picked = [(cell, total) for (cell, n), total in zip(cells, totals, strict=True) if n == count]
            write_sums(body, cpu, block, column, picked, count)

    with body.loop(ceiling(first.extent, kc) if is_split else 1) as depth_block:
        for top, rows in loops.row_tiles(body, row.extent, tile.mr):
            for left, columns in loops.chunks(body, column.extent, tile.vectors * lanes):
                for vectors in loops.vector_cases(body, columns, lanes):
                    places = itertools.product(range(rows), vectors)
                    emit_tile(
                        [({**point, row: top + r, column: left + x}, n) for r, (x, n) in places], depth_block
                    )
    if sums is not None:
        write_block(body, cpu, block, [row, column], point, sums, transposed=False)


def _accumulate(
    body: Body,
    cpu: Cpu,
    block: Contraction,
    tile: _Tile,
    cells: list[tuple[Point, Read, Extent]],
    kc: Extent,
    index: Expr,
) -> None:
    """Each cell is a point, its sums and how many of them are computed."""
    first, unrolled = block.reduced[0], tile.unrolled
    looped = [axis for axis in block.reduced[1:] if axis is not unrolled]
    steps = kc if first.extent % kc == 0 else ir.minimum(first.extent - index * kc, kc)
    lanes = {count: Var("lane", count) for *_, count in cells}
    taps: list[Point] = (
        [{}] if unrolled is None else [{unrolled: Const(n)} for n in range(fixed(unrolled.extent))]
    )
    with body.loop(1 if first is unrolled else steps, "k", extent=kc) as k, body.over(looped) as step:
        step[first] = index * kc + k
        loaded: dict[tuple[Expr, Extent], Expr] = {}
        for (cell, total, count), tap in itertools.product(cells, taps):
            place = {**cell, **step, **tap, tile.column: cell[tile.column] + lanes[count]}
            a, b = ((at(operand.value, place), count) for operand in block.operands)
            for key in (each for each in (a, b) if each not in loaded):
                loaded[key] = body.let(vectorize(body, key[0], lanes[count], cpu))
            body.assign(total, ir.fma(loaded[a], loaded[b], total))
