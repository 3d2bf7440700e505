"""The micro-kernel: its MR x NR register tile, its inner loop, and the way from its sums to the output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tunefarm.codegen import costs
from tunefarm.codegen.contractions.filling import fill
from tunefarm.codegen.contractions.products import Product
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.staging import padded_layout
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.loops import even_size, first_step
from tunefarm.codegen.vectorize import vectorize_all
from tunefarm.codegen.vectors import leading_lanes, store_lanes
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Buffer, Const, Expr, Op, Point, Read, Var
from tunefarm.ir.ranges import at
from tunefarm.ir.sizes import Extent, ceiling, most, round_up, smaller, typical
from tunefarm.ir.statements import Body

MOST_ROWS = 12
MOST_RUN_TIME_ROWS = 8  # Run-time rows need a micro-kernel for each height.
MOST_VECTORS = 8
LONGEST_UNROLLED_EPILOGUE = 8


@dataclass(frozen=True)
class Tile:
    """NR is `vectors` vectors. `cost` is the time for one step of the reduction over the whole matrix."""

    mr: int
    vectors: int
    cost: float


def tile_shapes(
    cpu: Cpu, rows: Extent, vectors: int, spare: int = 0, most_rows: int = MOST_ROWS
) -> list[Tile]:
    """The tiles for a matrix of so many rows and vectors, the best first."""
    free = cpu.registers - 1 - spare - (cpu.family != "x86" or not cpu.fma)
    found, usual = [], max(typical(rows), 1)
    for width in range(1, min(vectors, MOST_VECTORS) + 1):
        if (mr := min((free - width) // width, most_rows)) < 1:
            break
        mr = even_size(rows, mr) if isinstance(rows, int) else min(mr, MOST_RUN_TIME_ROWS, most(rows))
        count, (whole, rest) = ceiling(usual, mr), divmod(vectors, width)
        cost = count * (
            whole * _step_cost(usual / count, width) + (_step_cost(usual / count, rest) if rest else 0)
        )
        found.append(Tile(mr, width, cost))
    return sorted(found, key=lambda tile: tile.cost)


def store_cost(problem: Contraction, column: Var, lanes: int) -> int:
    return costs.STORE if first_step(problem.place, column) == 1 else costs.LANE_MOVE * lanes


def _step_cost(rows: float, vectors: int) -> float:
    # Vectors stream from the second cache, and the scalars are in the first.
    loads = rows + costs.L2_LOAD * vectors
    return max(rows * vectors, costs.FMA_CHAINS, loads) + costs.LOAD_ISSUE * loads + costs.LOOP_STEP


@dataclass(frozen=True)
class Reduction:
    """One loop of the reduction, with the distances that it moves in the scalars and in the panel."""

    count: Expr
    scalar_step: Extent
    panel_step: Extent


@dataclass(frozen=True)
class Lookahead:
    """At step n of its reduction, a tile asks for `count` elements from `start + n * step`."""

    buffer: Buffer
    start: Expr
    step: Extent
    count: Extent

    @property
    def lines(self) -> range:
        """Where each cache line starts. A run-time count gets the lines that a typical one needs."""
        return range(0, max(typical(self.count), 1), costs.LINE_BYTES // ir.size_of(self.buffer.dtype))

    @classmethod
    def share(
        cls, buffer: Buffer, start: Expr, steps: Extent, size: Extent, tile: Expr, tiles: Extent
    ) -> "Lookahead":
        """One tile's part of `size` consecutive elements."""
        each = ceiling(size, steps * tiles)
        # With fewer tiles than is typical, the rest is left to the CPU. Gaps would mislead its prefetcher.
        each = smaller(each, round_up(max(typical(each), 1), costs.LINE_BYTES // ir.size_of(buffer.dtype)))
        return cls(buffer, start + tile * (steps * each), each, each)


def multiply(
    body: Body,
    product: Product,
    dtype: str,
    scalars: Sequence[Read | None],
    panel: Sequence[Read],
    loops: Sequence[Reduction],
    lookaheads: Sequence[Lookahead] = (),
    step: Callable[[Body, Sequence[Read], Sequence[Read], list[list[Read]]], None] | None = None,
) -> list[list[Read]]:
    """The sums for each row and vector, from the reads at the first step. A row of None is all ones.

    `step` takes the place of the products: it gets one step's scalars and vectors, and the sums.
    """
    lanes, group = panel[0].lanes, product.group
    totals = [[body.register(Const(0, dtype, each.lanes)) for each in panel] for _ in scalars]
    starts = [None if each is None else body.let(each.offset) for each in scalars]

    wanted = [(each, body.let(each.start), body.let(ir.as_index(each.step))) for each in lookaheads]

    def steps(loops: Sequence[Reduction], scalar: Expr, vector: Expr, done: Expr) -> None:
        if loops:
            first = loops[0]
            with body.loop(first.count, "k") as k:
                moved = scalar + k * first.scalar_step, vector + k * first.panel_step
                steps(loops[1:], *moved, done * first.count + k)
            return
        for ahead, origin, pace in wanted:
            for line in ahead.lines:
                body.prefetch(ahead.buffer, origin + done * pace + line, 2)
        reads = [Read(each.buffer, each.offset + vector, each.lanes) for each in panel]
        if step:
            rows = zip(scalars, starts, strict=True)
            step(
                body,
                [Read(r.buffer, n + scalar) for r, n in rows if r is not None and n is not None],
                reads,
                totals,
            )
            return
        vectors = [body.let(ir.cast(each, dtype)) for each in reads]
        for row, start, sums in zip(scalars, starts, totals, strict=True):
            if row is None or start is None:
                value = product.ones(0, lanes)
            else:
                element = ir.reinterpret(Read(row.buffer, start + scalar, group), dtype)
                value = body.let(ir.broadcast(element, lanes))
            for total, each in zip(sums, vectors, strict=True):
                spread = value if each.lanes == lanes else leading_lanes(value, each.lanes)
                body.assign(total, product.step(total, spread, each))

    steps(loops, Const(0), Const(0), Const(0))
    return totals


def is_short(result: Expr) -> bool:
    """Whether the epilogue is short enough to repeat for every register of a tile."""
    steps = [node for node in ir.nodes(result) if node.op not in ir.LEAVES and node.dtype != ir.INDEX]
    return len(steps) <= LONGEST_UNROLLED_EPILOGUE and all(node.op not in (Op.MATH, Op.IF) for node in steps)


def write_sums(
    body: Body, cpu: Cpu, problem: Contraction, axis: Var, sums: Sequence[tuple[Point, Expr]], count: Extent
) -> None:
    """Stores the results for vectors of sums, each with `count` lanes along `axis` from its point."""
    lane = Var("lane", count)
    known: dict[Expr, Expr] = {}
    values, places = [], []
    for point, vector in sums:
        total = Var("total", dtype=problem.dtype)
        known[total] = leading_lanes(vector, count)
        moved = {**point, axis: point[axis] + lane}
        values.append(ir.substitute(problem.result, {**moved, problem.total: total}))
        places.append(ir.substitute(problem.place, moved))
    for value, place in zip(vectorize_all(body, values, lane, cpu, known), places, strict=True):
        store_lanes(body, problem.output, place, lane, value)


def write_block(
    body: Body,
    cpu: Cpu,
    problem: Contraction,
    axes: Sequence[Var],
    point: Point,
    sums: Read,
    *,
    transposed: bool,
) -> None:
    """Stores the results for a block of sums in memory, which is contiguous along the last of `axes`.

    `point` and `sums` are in terms of `axes`. If `transposed`, the output is contiguous along the others.
    """
    if transposed:
        axes = [axes[-1], *axes[:-1]]
        place, size = padded_layout(axes, problem.dtype)
        copy = body.scratch(problem.dtype, size)
        fill(body, cpu, axes, sums, copy, place)
        sums = Read(copy, place)
    value = ir.substitute(problem.result, {**point, problem.total: sums})
    fill(body, cpu, axes, value, problem.output, at(problem.place, point))
