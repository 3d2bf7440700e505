"""Vectors along the reduction, with nothing packed: for a matrix times a vector or a few of them.

for each block, each few columns, and each MR rows:
    for each vector along the reduction:
        sums[row, column] += a[row] * b[column]
    store the sum of each vector's lanes
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tunefarm.codegen import costs, loops
from tunefarm.codegen.contractions.blocks import blocks, is_worth_staging
from tunefarm.codegen.contractions.filling import source_step
from tunefarm.codegen.contractions.methods import Method, Settings
from tunefarm.codegen.contractions.products import Product, choose_product
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.tiles import write_sums
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.vectorize import vectorize
from tunefarm.codegen.vectors import padded_lanes
from tunefarm.ir.expressions import Const, Expr, Point, Read, Var, shuffle, size_of, variables
from tunefarm.ir.ranges import at
from tunefarm.ir.sizes import ceiling, most, smaller
from tunefarm.ir.statements import Body


@dataclass(frozen=True)
class _Gemv:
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
        return (
            lanes if self.product.group > 1 else min(lanes, loops.power_of_two_above(most(self.depth.extent)))
        )


@dataclass(frozen=True)
class _Tile:
    mr: int
    columns: int
    unroll: int
    cost: float


def dot_methods(problem: Contraction, cpu: Cpu) -> Iterator[Method]:
    small, large = sorted(problem.operands, key=lambda operand: loops.work(operand.axes))
    depths = [
        axis for axis in problem.reduced if axis in large.axes and source_step(large.inlined, axis) == 1
    ]
    columns = [axis for axis in problem.axes if axis in large.axes]
    if not depths or not columns:
        return
    depth = max(depths, key=lambda axis: loops.planned(axis.extent))
    column = max(
        columns, key=lambda axis: (axis not in small.axes, min(most(axis.extent), 4), columns.index(axis))
    )
    rows = [axis for axis in problem.axes if axis not in large.axes]
    order = sorted(small.coordinates, key=lambda each: depth in variables(small.index(each)))
    product = choose_product(
        cpu, replace(small, coordinates=tuple(order)), large, problem.reduced, shift=False
    )
    problem = replace(problem, operands=product.operands)
    staged = [is_worth_staging(problem, operand) for operand in product.operands]
    staged[0] |= source_step(small.inlined, depth) not in (0, 1)
    staged[1] &= bool(large.windows)
    gemv = _Gemv(
        problem,
        product,
        staged,
        depth,
        column,
        max(rows, key=lambda axis: loops.planned(axis.extent), default=None),
    )
    tiles = sorted(_tiles(gemv, cpu), key=lambda tile: tile.cost)
    yield Method("dots", tiles[0].cost, partial(_emit, gemv, cpu, tiles))


def _tiles(gemv: _Gemv, cpu: Cpu) -> Iterator[_Tile]:
    problem, (small, large) = gemv.problem, gemv.problem.operands
    width = gemv.lanes(cpu) * gemv.product.group
    extent = 1 if gemv.row is None else loops.planned(gemv.row.extent)
    depth, across = loops.planned(gemv.depth.extent), loops.planned(gemv.column.extent)
    has_tail = gemv.depth.extent % width != 0
    steps = loops.work(problem.reduced) / depth * (depth // width + 3 * has_tail)
    small_bytes = extent * loops.work(problem.reduced) * size_of(small.value.dtype)
    small_load = costs.SCALARS_FROM[
        "L1" if small_bytes <= cpu.l1_bytes else "L2" if small_bytes <= cpu.l2_bytes // 2 else "L3"
    ]
    narrowing = max(gemv.lanes(cpu) / cpu.lanes(problem.dtype), 0.5)
    large_load = costs.SHUFFLED_LOAD * narrowing + (
        source_step(large.inlined, gemv.depth) == 1 and large.value.dtype == "int16"
    )
    for columns in sorted({min(n, across) for n in (1, 2, 3, 4, 8)}):
        if (mr := min((cpu.registers - 1 - gemv.product.spare_registers) // columns - 1, 6)) < 1:
            continue
        rows = extent / ceiling(extent, mr)
        sums = rows * columns
        unroll = max(min(int(costs.FMA_CHAINS // sums), depth // width // 2), 1)
        loads = large_load * columns + small_load * rows * (columns if gemv.column in small.axes else 1)
        each = max(sums, costs.FMA_CHAINS / 2 / unroll, loads) + costs.LOAD_ISSUE * loads + costs.LOOP_STEP
        count = loops.work(problem.axes) / across / rows * ceiling(across, columns)
        cost = count * (
            steps * each + narrowing * (costs.FOLD / 2 * sums + costs.FOLDED_ROW * rows + costs.FOLDED_TILE)
        )
        yield _Tile(loops.even_size(extent, mr), columns, unroll, cost)


def _emit(gemv: _Gemv, cpu: Cpu, tiles: list[_Tile], body: Body, settings: Settings) -> None:
    tile, problem = settings.ranked(tiles), gemv.problem
    sizes = {gemv.column: tile.columns} | ({} if gemv.row is None else {gemv.row: tile.mr})
    for block in blocks(body, cpu, problem, gemv.staged, sizes, settings):
        inner = dict(zip(problem.axes, block.axes, strict=True))
        row, column = Var("row", 1) if gemv.row is None else inner[gemv.row], inner[gemv.column]
        with body.over([axis for axis in block.axes if axis not in (row, column)]) as point:
            for left, columns in loops.unrolled_chunks(body, column.extent, tile.columns):
                for top, rows in loops.row_tiles(body, row.extent, tile.mr):
                    starts = [{**point, row: top + r, column: left} for r in range(rows)]
                    cells = [{**start, column: left + n} for start in starts for n in range(columns)]
                    totals = _accumulate(body, cpu, gemv, block, cells, tile.unroll)
                    folded = [_fold(body, totals[n : n + columns]) for n in range(0, len(totals), columns)]
                    write_sums(body, cpu, block, column, list(zip(starts, folded, strict=True)), columns)


def _accumulate(
    body: Body, cpu: Cpu, gemv: _Gemv, block: Contraction, cells: list[Point], unroll: int
) -> list[Expr]:
    lanes, depth = gemv.lanes(cpu), gemv.depth
    width = lanes * gemv.product.group
    totals: list[list[Read]] = [
        [body.register(Const(0, block.dtype, lanes)) for _ in cells] for _ in range(unroll)
    ]
    with body.over([axis for axis in block.reduced if axis is not depth]) as step:
        for start, count in loops.chunks(body, depth.extent, unroll * width):
            for sums, shift in zip(totals, range(0, most(count), width), strict=False):
                for size in loops.if_any(body, smaller(width, count - shift)):
                    lane, loaded = Var("lane", size), dict[Expr, Expr]()
                    for cell, total in zip(cells, sums, strict=True):
                        a, b = (
                            at(o.value, {**cell, **step, depth: start + shift + lane}) for o in block.operands
                        )
                        for value in (each for each in (a, b) if each not in loaded):
                            loaded[value] = body.let(
                                padded_lanes(vectorize(body, value, lane, cpu), width, size)
                            )
                        body.assign(total, gemv.product.step(total, loaded[a], loaded[b]))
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
