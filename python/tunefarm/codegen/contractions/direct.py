"""Vectors along an axis of the output, with nothing packed: for work with little reuse."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from tunefarm.codegen.contractions.axes import (
    Point,
    at,
    ceiling,
    chunks,
    even_chunks,
    first_step,
    volume,
)
from tunefarm.codegen.contractions.blocks import blocks, is_worth_staging, points
from tunefarm.codegen.contractions.filling import source_step
from tunefarm.codegen.contractions.methods import Method, Settings
from tunefarm.codegen.contractions.operands import Operand
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.staging import padded_layout, staged_offset
from tunefarm.codegen.contractions.tiles import (
    MOST_VECTORS,
    SUMS_TO_HIDE_LATENCY,
    is_short,
    write_block,
    write_sums,
)
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.vectorize import LARGEST_SHUFFLED_STRIDE, vectorize
from tunefarm.ir.expressions import Const, Expr, Read, Var, fma, minimum, size_of, substitute, variables
from tunefarm.ir.statements import Body

LONGEST_UNROLLED_WINDOW = 7
MOST_ROWS = 8
ROWS_STREAMED_AT_ONCE = 8


@dataclass(frozen=True)
class _Tile:
    """`unrolled` shares a window with `row`, so that neighbouring rows share their loads."""

    column: Var
    vectors: int
    row: Var | None
    rows: int
    unrolled: Var | None
    cost: float


def direct_methods(problem: Contraction, cpu: Cpu) -> Iterator[Method]:
    staged = [is_worth_staging(problem, operand) for operand in problem.operands]
    by_column = [sorted(_tiles(problem, cpu, staged, axis), key=lambda t: t.cost) for axis in problem.axes]
    tiles = min(by_column, key=lambda tiles: tiles[0].cost)
    yield Method("direct", tiles[0].cost, partial(_emit, problem, cpu, staged, tiles))


def _step(operand: Operand, is_staged: bool, axis: Var) -> int | None:
    return first_step(staged_offset(operand), axis) if is_staged else source_step(operand.inlined, axis)


def _tiles(problem: Contraction, cpu: Cpu, staged: list[bool], column: Var) -> Iterator[_Tile]:
    lanes, steps = cpu.lanes(problem.dtype), volume(problem.reduced)
    vector_count = ceiling(column.extent, lanes)
    sides = []
    for operand, is_staged in zip(problem.operands, staged, strict=True):
        step = _step(operand, is_staged, column) if column in operand.axes else 0
        is_near = step is not None and abs(step) <= LARGEST_SHUFFLED_STRIDE
        load = 1 if step == 0 else 1.5 * abs(step or 0) if is_near else 2 * lanes
        # Reading a large array again and again in strips is slower than packing it.
        is_far = not is_staged and volume(operand.coordinates) * size_of(problem.dtype) > cpu.l1_bytes
        sides.append((operand.axes, load * (2.5 if is_far and step and not operand.windows else 1), operand))
    writing = 2 if first_step(problem.place, column) == 1 else 2 * lanes
    fixed = sum(3 * volume(o.coordinates) / lanes for o, s in zip(problem.operands, staged, strict=True) if s)

    others: list[Var | None] = [axis for axis in problem.axes if axis is not column]
    for row in others or [None]:
        extent = row.extent if row is not None else 1
        windows = [variables(w) for o in problem.operands for w in o.windows.values() if row in variables(w)]
        partners = [axis for window in windows for axis in window if axis in problem.reduced]
        unrolled = next((axis for axis in partners if axis.extent <= LONGEST_UNROLLED_WINDOW), None)
        taps = unrolled.extent if unrolled is not None else 1
        for vectors in (n for n in (1, 2, 3, 4, MOST_VECTORS) if n <= vector_count):
            most = min((cpu.registers - 2) // vectors - (taps if extent > 1 else 0), MOST_ROWS)
            if most < 1:
                continue
            rows = extent / ceiling(extent, most)
            loads = 0.0
            for axes, load, operand in sides:
                down = taps if row not in axes else rows + taps - 1 if operand.windows else rows * taps
                loads += load * down * (vectors if column in axes else 1)
            each = max(taps * max(rows * vectors, SUMS_TO_HIDE_LATENCY / 2), loads) + 0.2 * loads + 1
            count = volume(problem.axes) / column.extent / rows * ceiling(vector_count, vectors)
            cost = fixed + count * (each * steps / taps + rows * vectors * writing + 4)
            yield _Tile(column, vectors, row, ceiling(extent, ceiling(extent, most)), unrolled, cost)


def _emit(
    problem: Contraction, cpu: Cpu, staged: list[bool], tiles: list[_Tile], body: Body, settings: Settings
) -> None:
    tile, lanes, first = settings.ranked(tiles), cpu.lanes(problem.dtype), problem.reduced[0]
    sizes = {tile.column: tile.vectors * lanes} | ({} if tile.row is None else {tile.row: tile.rows})
    # A large matrix is read a few whole rows at a time, which is the order that memory serves best.
    is_streamed = tile.unrolled is None and any(
        {tile.column, first} <= set(operand.axes)
        and tile.column.extent > 2 * sizes[tile.column]
        and volume([tile.column, *problem.reduced]) * size_of(problem.dtype) > cpu.l2_bytes // 2
        and not operand.windows
        for operand in problem.operands
    )
    depth, most = first.extent, {}
    if is_streamed:
        depth = min(max(ROWS_STREAMED_AT_ONCE * ceiling(tile.rows, 2) * settings.depth // 100, 1), depth)
        widest = cpu.l1_bytes * settings.width // 100 // size_of(problem.dtype) // ceiling(tile.rows, 2)
        most = {tile.column: ceiling(tile.column.extent, ceiling(tile.column.extent, max(widest, lanes)))}
    # Staged copies end in spare elements, so that a partial vector can be read whole.
    is_padded = all(s or tile.column not in o.axes for o, s in zip(problem.operands, staged, strict=True))
    is_padded &= all(
        _step(o, s, tile.column) in (0, 1, 2) for o, s in zip(problem.operands, staged, strict=True)
    )

    for block in blocks(body, cpu, problem, staged, sizes, settings, most):
        inner = dict(zip(problem.axes, block.axes, strict=True))
        row = Var("row", 1) if tile.row is None else inner[tile.row]
        local = replace(tile, column=inner[tile.column], row=row)
        for point in points(body, [axis for axis in block.axes if axis not in (row, local.column)]):
            _emit_plane(body, cpu, block, local, row, point, depth, is_padded)


def _emit_plane(
    body: Body, cpu: Cpu, block: Contraction, tile: _Tile, row: Var, point: Point, depth: int, is_padded: bool
) -> None:
    lanes, column, first = cpu.lanes(block.dtype), tile.column, block.reduced[0]
    is_split = depth < first.extent
    sums = None
    if is_split or not is_short(block.result):
        place, size = padded_layout([row, Var("column", column.extent + lanes)], block.dtype)
        place = substitute(place, {each: column for each in variables(place) if each is not row})
        sums = Read(body.scratch(block.dtype, size, name="sums"), place)
    with body.loop(ceiling(first.extent, depth)) as depth_block:
        for _, top, rows in even_chunks(body, row.extent, tile.rows):
            for left, columns in chunks(body, column.extent, tile.vectors * lanes):
                parts = [(left + n, min(lanes, columns - n)) for n in range(0, columns, lanes)]
                cells = [
                    ({**point, row: top + r, column: x}, count) for r in range(rows) for x, count in parts
                ]
                widths = [1 << (count - 1).bit_length() if is_padded else count for _, count in cells]
                totals = [body.register(Const(0, block.dtype, width)) for width in widths]
                if sums is not None and is_split:
                    with body.when(depth_block > 0):
                        for (cell, _), total in zip(cells, totals, strict=True):
                            body.assign(total, Read(sums.buffer, at(sums.args[0], cell), total.lanes))
                _accumulate(body, cpu, block, tile, [cell for cell, _ in cells], totals, depth, depth_block)
                if sums is not None:
                    for (cell, _), total in zip(cells, totals, strict=True):
                        body.store(sums.buffer, at(sums.args[0], cell), total)
                    continue
                for count in sorted({count for _, count in cells}):
                    picked = [(cell, t) for (cell, n), t in zip(cells, totals, strict=True) if n == count]
                    write_sums(body, cpu, block, column, picked, count)
    if sums is not None:
        write_block(body, cpu, block, [row, column], point, sums, turn=False)


def _accumulate(
    body: Body,
    cpu: Cpu,
    block: Contraction,
    tile: _Tile,
    cells: list[Point],
    totals: list[Read],
    depth: int,
    index: Expr,
) -> None:
    first, unrolled = block.reduced[0], tile.unrolled
    looped = [axis for axis in block.reduced[1:] if axis is not unrolled]
    count = Const(depth) if first.extent % depth == 0 else minimum(first.extent - index * depth, depth)
    lanes = {total.lanes: Var("lane", total.lanes) for total in totals}
    with body.loop(1 if first is unrolled else count, "k") as k:
        if isinstance(k, Var):
            k.extent = depth
        for step in points(body, looped):
            step[first] = index * depth + k
            taps: list[Point] = (
                [{}] if unrolled is None else [{unrolled: Const(n)} for n in range(unrolled.extent)]
            )
            loaded: dict[tuple[Expr, int], Expr] = {}
            for (cell, total), tap in itertools.product(zip(cells, totals, strict=True), taps):
                lane, factors = lanes[total.lanes], []
                for operand in block.operands:
                    value = at(operand.value, {**cell, **step, **tap, tile.column: cell[tile.column] + lane})
                    if (value, lane.extent) not in loaded:
                        loaded[value, lane.extent] = body.let(vectorize(body, value, lane, cpu))
                    factors.append(loaded[value, lane.extent])
                body.assign(total, fma(factors[0], factors[1], total))
