"""Vectors along the reduction, with nothing packed: for a matrix times a vector or a few of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tunefarm.codegen.contractions.axes import Point, at, ceiling, chunks, even_chunks, volume
from tunefarm.codegen.contractions.blocks import blocks, is_worth_staging, points
from tunefarm.codegen.contractions.filling import padded_lanes, source_step
from tunefarm.codegen.contractions.methods import Method, Settings
from tunefarm.codegen.contractions.products import Product, choose_product
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.tiles import SUMS_TO_HIDE_LATENCY, write_sums
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.vectorize import vectorize
from tunefarm.ir.expressions import Const, Expr, Read, Var, shuffle, size_of, variables
from tunefarm.ir.statements import Body


@dataclass(frozen=True)
class _Plan:
    """The second operand is the larger, and is contiguous along `depth`. It has `column` and not `row`."""

    problem: Contraction
    product: Product
    staged: list[bool]
    depth: Var
    column: Var
    row: Var | None

    def lanes(self, cpu: Cpu) -> int:
        """A short row gets a narrow vector, which takes fewer shuffles to add up."""
        lanes = cpu.lanes(self.problem.dtype)
        return lanes if self.product.group > 1 else min(lanes, 1 << (self.depth.extent - 1).bit_length())


@dataclass(frozen=True)
class _Tile:
    rows: int
    columns: int
    unroll: int
    cost: float


def dot_methods(problem: Contraction, cpu: Cpu) -> Iterator[Method]:
    small, large = sorted(problem.operands, key=lambda operand: volume(operand.axes))
    depths = [
        axis for axis in problem.reduced if axis in large.axes and source_step(large.inlined, axis) == 1
    ]
    columns = [axis for axis in problem.axes if axis in large.axes]
    if not depths or not columns:
        return
    depth = max(depths, key=lambda axis: axis.extent)
    column = max(columns, key=lambda axis: (axis not in small.axes, min(axis.extent, 4), columns.index(axis)))
    rows = [axis for axis in problem.axes if axis not in large.axes]
    order = sorted(small.coordinates, key=lambda each: depth in variables(small.index(each)))
    product = choose_product(
        cpu, replace(small, coordinates=tuple(order)), large, problem.reduced, shift=False
    )
    problem = replace(problem, operands=product.operands)
    staged = [is_worth_staging(problem, operand) for operand in product.operands]
    staged[0] |= source_step(small.inlined, depth) not in (0, 1)
    staged[1] &= bool(large.windows)
    plan = _Plan(
        problem, product, staged, depth, column, max(rows, key=lambda axis: axis.extent, default=None)
    )
    tiles = sorted(_tiles(plan, cpu), key=lambda tile: tile.cost)
    yield Method("dots", tiles[0].cost, partial(_emit, plan, cpu, tiles))


def _tiles(plan: _Plan, cpu: Cpu) -> Iterator[_Tile]:
    problem, (small, large) = plan.problem, plan.problem.operands
    width = plan.lanes(cpu) * plan.product.group
    extent = 1 if plan.row is None else plan.row.extent
    steps = (
        volume(problem.reduced)
        // plan.depth.extent
        * (plan.depth.extent // width + 3 * bool(plan.depth.extent % width))
    )
    small_bytes = extent * volume(problem.reduced) * size_of(small.value.dtype)
    small_load = 1 if small_bytes <= cpu.l1_bytes else 3 if small_bytes <= cpu.l2_bytes // 2 else 6
    narrowing = max(plan.lanes(cpu) / cpu.lanes(problem.dtype), 0.5)
    large_load = 1.5 * narrowing + (
        source_step(large.inlined, plan.depth) == 1 and large.value.dtype == "int16"
    )
    for columns in sorted({min(n, plan.column.extent) for n in (1, 2, 3, 4, 8)}):
        if (most := min((cpu.registers - 1 - plan.product.spare_registers) // columns - 1, 6)) < 1:
            continue
        rows = extent / ceiling(extent, most)
        sums = rows * columns
        unroll = max(min(int(SUMS_TO_HIDE_LATENCY // sums), plan.depth.extent // width // 2), 1)
        loads = large_load * columns + small_load * rows * (columns if plan.column in small.axes else 1)
        each = max(sums, SUMS_TO_HIDE_LATENCY / 2 / unroll, loads) + 0.1 * loads + 0.5
        count = volume(problem.axes) / plan.column.extent / rows * ceiling(plan.column.extent, columns)
        cost = count * (steps * each + narrowing * (4 * sums + 12 * rows + 10))
        yield _Tile(ceiling(extent, ceiling(extent, most)), columns, unroll, cost)


def _emit(plan: _Plan, cpu: Cpu, tiles: list[_Tile], body: Body, settings: Settings) -> None:
    tile, problem = settings.ranked(tiles), plan.problem
    sizes = {plan.column: tile.columns} | ({} if plan.row is None else {plan.row: tile.rows})
    for block in blocks(body, cpu, problem, plan.staged, sizes, settings):
        inner = dict(zip(problem.axes, block.axes, strict=True))
        row, column = Var("row", 1) if plan.row is None else inner[plan.row], inner[plan.column]
        for point in points(body, [axis for axis in block.axes if axis not in (row, column)]):
            for left, columns in chunks(body, column.extent, tile.columns):
                for _, top, rows in even_chunks(body, row.extent, tile.rows):
                    starts = [{**point, row: top + r, column: left} for r in range(rows)]
                    cells = [{**start, column: left + n} for start in starts for n in range(columns)]
                    totals = _accumulate(body, cpu, plan, block, cells, tile.unroll)
                    folded = [_fold(body, totals[n : n + columns]) for n in range(0, len(totals), columns)]
                    write_sums(body, cpu, block, column, list(zip(starts, folded, strict=True)), columns)


def _accumulate(
    body: Body, cpu: Cpu, plan: _Plan, block: Contraction, cells: list[Point], unroll: int
) -> list[Expr]:
    lanes, depth = plan.lanes(cpu), plan.depth
    width = lanes * plan.product.group
    totals: list[list[Read]] = [
        [body.register(Const(0, block.dtype, lanes)) for _ in cells] for _ in range(unroll)
    ]
    for step in points(body, [axis for axis in block.reduced if axis is not depth]):
        for start, count in chunks(body, depth.extent, unroll * width):
            for sums, shift in zip(totals, range(0, count, width), strict=False):
                lane = Var("lane", min(width, count - shift))
                loaded: dict[Expr, Expr] = {}
                for cell, total in zip(cells, sums, strict=True):
                    values = [
                        at(o.value, {**cell, **step, depth: start + shift + lane}) for o in block.operands
                    ]
                    for value in values:
                        if value not in loaded:
                            loaded[value] = body.let(padded_lanes(vectorize(body, value, lane, cpu), width))
                    body.assign(total, plan.product.step(total, loaded[values[0]], loaded[values[1]]))
    return [sum(each[1:], each[0]) for each in zip(*totals, strict=True)]


def _fold(body: Body, vectors: Sequence[Expr]) -> Expr:
    """A vector whose first lanes are the sums of the lanes of each."""
    current = [body.let(each) for each in vectors]
    for _ in range(vectors[0].lanes.bit_length() - 1):
        if len(current) > 1 and len(current) % 2:
            current.append(Const(0, current[0].dtype, current[0].lanes))
        pairs = [current[n : n + 2] for n in range(0, len(current), 2)]
        size = sum(each.lanes for each in pairs[0])
        current = [body.let(shuffle(p, range(0, size, 2)) + shuffle(p, range(1, size, 2))) for p in pairs]
    return shuffle(current, range(len(vectors)))
