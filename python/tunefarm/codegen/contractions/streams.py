"""A few rows of integers times a matrix that is contiguous along its columns, and is read once, in order.

The dot-product instructions want neighbours along the reduction in one lane. Packing those to memory costs
more than a few rows repay, so they are interleaved in registers.

for each block of columns, and each few rows:
    for each few rows of the matrix, and each vector of its columns:
        sums[row, columns] += a[row] . interleave(matrix rows)
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from tunefarm.codegen import costs
from tunefarm.codegen.contractions.blocks import blocks
from tunefarm.codegen.contractions.filling import source_step
from tunefarm.codegen.contractions.methods import Method, Settings
from tunefarm.codegen.contractions.products import Product, choose_product
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.tiles import write_block
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.loops import chunks, even_size, planned, row_tiles, volume, work
from tunefarm.codegen.vectorize import vectorize
from tunefarm.codegen.vectors import padded_lanes, zips
from tunefarm.ir.expressions import Const, Expr, Point, Read, Var, broadcast, reinterpret, shuffle, size_of
from tunefarm.ir.ranges import at
from tunefarm.ir.sizes import Extent, ceiling, fixed, most, symbols
from tunefarm.ir.statements import Body

_MOST_ROWS = 4


def stream_methods(problem: Contraction, cpu: Cpu) -> Iterator[Method]:
    small, large = sorted(problem.operands, key=lambda operand: work(operand.axes))
    product = choose_product(cpu, small, large, problem.reduced, shift=False)
    columns = [a for a in problem.axes if a not in small.axes and source_step(large.inlined, a) == 1]
    if (
        product.group == 1
        or len(problem.reduced) > 1
        or not columns
        or symbols(volume([*problem.reduced, columns[-1]]))
    ):
        return
    rows = [axis for axis in problem.axes if axis not in large.axes]
    row, column = max(rows, key=lambda axis: planned(axis.extent), default=Var("row", 1)), columns[-1]
    height, width = planned(row.extent), fixed(column.extent)
    vectors = ceiling(width, cpu.lanes(problem.dtype) * product.group) * product.group
    each = costs.STREAMED_LOAD * ceiling(height, _MOST_ROWS) + costs.STREAMED_ROW * height
    cost = problem.products / width / height / product.group * (vectors * each + 2 * height)
    yield Method(
        "stream", cost, partial(_emit, replace(problem, operands=product.operands), cpu, product, row, column)
    )


def _emit(
    problem: Contraction, cpu: Cpu, product: Product, row: Var, column: Var, body: Body, settings: Settings
) -> None:
    lanes = cpu.lanes(problem.dtype)
    width = lanes * product.group
    widest = cpu.l1_bytes * settings.width / 200 / size_of(problem.dtype) / min(most(row.extent), _MOST_ROWS)
    limits = {column: even_size(fixed(column.extent), widest, width)}
    for block in blocks(
        body, cpu, problem, [False, False], {column: width, row: _MOST_ROWS}, settings, limits
    ):
        inner = dict(zip(problem.axes, block.axes, strict=True))
        down, across = inner.get(row, row), inner[column]
        pitch = ceiling(across.extent, width) * width
        with body.over([axis for axis in block.axes if axis not in (down, across)]) as point:
            for top, count in row_tiles(body, down.extent, _MOST_ROWS):
                sums = body.scratch(block.dtype, count, pitch, name="sums")
                with body.loop(sums.size // lanes) as n:
                    body.store(sums, n * lanes, Const(0, sums.dtype, lanes))
                rows = {Read(sums, r * pitch, lanes): {**point, down: top + r} for r in range(count)}
                for start, depth in chunks(body, block.reduced[0].extent, costs.STREAMS):
                    _accumulate(body, cpu, block, product, rows, across, start, fixed(depth))
                with body.loop(sums.size // width) as n:
                    body.store(sums, n * width, _in_order(body.let(Read(sums, n * width, width)), lanes))
                local = Var("row", count)
                moved, source = {**point, down: top + local}, Read(sums, local * pitch + across)
                write_block(body, cpu, block, [local, across], moved, source, transposed=False)


def _accumulate(
    body: Body,
    cpu: Cpu,
    block: Contraction,
    product: Product,
    rows: dict[Read, Point],
    column: Var,
    start: Expr,
    depth: int,
) -> None:
    """Adds `depth` rows of the matrix to the sums, which start at the keys of `rows`."""
    (a, b), (k,), group, lanes = block.operands, block.reduced, product.group, cpu.lanes(block.dtype)
    groups = [range(first, min(first + group, depth)) for first in range(0, depth, group)]

    def vector(value: Expr, point: Point, axis: Var, first: Expr, count: Extent, padded: int) -> Expr:
        lane = Var("lane", count)
        return body.let(
            padded_lanes(vectorize(body, at(value, {**point, axis: first + lane}), lane, cpu), padded)
        )

    words = [
        [reinterpret(vector(a.value, point, k, start + g.start, len(g), group), block.dtype) for g in groups]
        for point in rows.values()
    ]
    point = next(iter(rows.values()))
    for left, count in chunks(body, column.extent, lanes * group):
        parts = []
        for steps in groups:
            lines = [
                vector(b.value, {**point, k: start + n}, column, left, count, lanes * group) for n in steps
            ]
            parts.append(
                _interleaved(body, lines + [Const(0, b.value.dtype, lanes * group)] * (group - len(steps)))
            )
        for n in range(group):
            for sums, row in zip(rows, words, strict=True):
                total: Expr = Read(sums.buffer, place := sums.offset + left + n * lanes, lanes)
                for word, part in zip(row, parts, strict=True):
                    total = body.let(product.step(total, broadcast(word, lanes), part[n]))
                body.store(sums.buffer, place, total)


def _interleaved(body: Body, lines: Sequence[Expr]) -> list[Expr]:
    """Shuffles stay within 16 bytes, so vector n gets the n-th four columns from each such part."""
    if len(lines) == 2:
        return [
            body.let(shuffle(lines, each)) for each in zips(lines[0].lanes, 16 // size_of(lines[0].dtype))
        ]
    pairs = [[reinterpret(each, "uint16") for each in _interleaved(body, lines[n : n + 2])] for n in (0, 2)]
    return [each for two in zip(*pairs, strict=True) for each in _interleaved(body, two)]


def _in_order(sums: Expr, lanes: int) -> Expr:
    """Undoes the order in which `_interleaved` leaves the columns."""
    group = sums.lanes // lanes
    return shuffle([sums], [n // 4 % group * lanes + n // (4 * group) * 4 + n % 4 for n in range(sums.lanes)])
