"""The register tile: its shape, its inner loop, and the way from its sums to the output."""

from collections.abc import Sequence
from dataclasses import dataclass

from tunefarm.codegen.contractions.axes import Point, at, ceiling
from tunefarm.codegen.contractions.filling import fill, leading_lanes, store_lanes
from tunefarm.codegen.contractions.products import Product
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.staging import LINE_BYTES, padded_layout
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.vectorize import vectorize_all
from tunefarm.ir.expressions import (
    INDEX,
    Buffer,
    Const,
    Expr,
    Op,
    Read,
    Var,
    broadcast,
    nodes,
    reinterpret,
    size_of,
    substitute,
)
from tunefarm.ir.statements import Body

SUMS_TO_HIDE_LATENCY = 8
MOST_ROWS = 12
MOST_VECTORS = 8
LONGEST_UNROLLED_EPILOGUE = 8


@dataclass(frozen=True)
class Tile:
    """`cost` is the time for one step of the reduction over the whole matrix, in multiply-adds."""

    rows: int
    vectors: int
    cost: float


def tile_shapes(cpu: Cpu, rows: int, vectors: int, spare: int = 0, most_rows: int = MOST_ROWS) -> list[Tile]:
    """The tiles for a matrix of so many rows and vectors, the best first."""
    free = cpu.registers - 1 - spare - (cpu.family != "x86" or not cpu.fma)
    found = []
    for width in range(1, min(vectors, MOST_VECTORS) + 1):
        if (most := min((free - width) // width, most_rows)) < 1:
            break
        count = ceiling(rows, most)
        height = rows / count
        whole, rest = divmod(vectors, width)
        cost = count * (whole * _step_cost(height, width) + (_step_cost(height, rest) if rest else 0))
        found.append(Tile(ceiling(rows, count), width, cost))
    return sorted(found, key=lambda tile: tile.cost)


def _step_cost(rows: float, vectors: int) -> float:
    # Vectors stream from the second cache, and the scalars are in the first.
    loads = rows + 2.5 * vectors
    return max(rows * vectors, SUMS_TO_HIDE_LATENCY, loads) + 0.1 * loads + 0.5


@dataclass(frozen=True)
class Reduction:
    """One loop of the reduction, with the distances that it moves in the scalars and in the panel."""

    count: Expr
    scalar_step: int
    panel_step: int


@dataclass(frozen=True)
class Lookahead:
    """At step n of its reduction, a tile asks for `count` elements from `start + n * step`."""

    buffer: Buffer
    start: Expr
    step: int
    count: int

    @classmethod
    def share(cls, buffer: Buffer, start: Expr, steps: int, size: int, tile: Expr, tiles: int) -> "Lookahead":
        """One tile's part of `size` consecutive elements."""
        each = ceiling(size, steps * tiles)
        return cls(buffer, start + tile * (steps * each), each, each)


def multiply(
    body: Body,
    product: Product,
    dtype: str,
    scalars: Sequence[Read | None],
    panel: Sequence[Read],
    loops: Sequence[Reduction],
    lookaheads: Sequence[Lookahead] = (),
) -> list[list[Read]]:
    """The sums for each row and vector, from the reads at the first step. A row of None is all ones."""
    lanes, group = panel[0].lanes, product.group
    totals = [[body.register(Const(0, dtype, each.lanes)) for each in panel] for _ in scalars]
    starts = [None if each is None else body.let(each.args[0]) for each in scalars]

    wanted = [(each, body.let(each.start)) for each in lookaheads]

    def steps(loops: Sequence[Reduction], scalar: Expr, vector: Expr, done: Expr) -> None:
        if loops:
            first = loops[0]
            with body.loop(first.count, "k") as k:
                moved = scalar + k * first.scalar_step, vector + k * first.panel_step
                steps(loops[1:], *moved, done * first.count + k)
            return
        for ahead, origin in wanted:
            for line in range(0, ahead.count, LINE_BYTES // size_of(ahead.buffer.dtype)):
                body.prefetch(ahead.buffer, origin + done * ahead.step + line, 2)
        vectors = [body.let(Read(each.buffer, each.args[0] + vector, each.lanes)) for each in panel]
        for row, start, sums in zip(scalars, starts, totals, strict=True):
            if row is None or start is None:
                value = product.ones(0, lanes)
            else:
                element = reinterpret(Read(row.buffer, start + scalar, group), dtype)
                value = body.let(broadcast(element, lanes))
            for total, each in zip(sums, vectors, strict=True):
                spread = value if each.lanes == lanes else leading_lanes(value, each.lanes)
                body.assign(total, product.step(total, spread, each))

    steps(loops, Const(0), Const(0), Const(0))
    return totals


def is_short(result: Expr) -> bool:
    """Whether the epilogue is short enough to repeat for every register of a tile."""
    work = [node for node in nodes(result) if isinstance(node, Op) and node.dtype != INDEX]
    return len(work) <= LONGEST_UNROLLED_EPILOGUE and all(node.name not in ("math", "if") for node in work)


def write_sums(
    body: Body, cpu: Cpu, problem: Contraction, axis: Var, sums: Sequence[tuple[Point, Expr]], count: int
) -> None:
    """Stores the results for vectors of sums, each with `count` lanes along `axis` from its point."""
    lane = Var("lane", count)
    known: dict[Expr, Expr] = {}
    values, places = [], []
    for point, vector in sums:
        total = Var("total", dtype=problem.dtype)
        known[total] = leading_lanes(vector, count)
        moved = {**point, axis: point[axis] + lane}
        values.append(substitute(problem.result, {**moved, problem.total: total}))
        places.append(substitute(problem.place, moved))
    for value, place in zip(vectorize_all(body, values, lane, cpu, known), places, strict=True):
        store_lanes(body, problem.output, place, lane, value)


def write_block(
    body: Body, cpu: Cpu, problem: Contraction, axes: Sequence[Var], point: Point, sums: Read, *, turn: bool
) -> None:
    """Stores the results for a block of sums in memory, which is contiguous along the last of `axes`.

    `point` and `sums` are in terms of `axes`. With `turn`, the output is contiguous along the others.
    """
    if turn:
        axes = [axes[-1], *axes[:-1]]
        place, size = padded_layout(axes, problem.dtype)
        turned = body.scratch(problem.dtype, size)
        fill(body, cpu, axes, sums, turned, place)
        sums = Read(turned, place)
    value = substitute(problem.result, {**point, problem.total: sums})
    fill(body, cpu, axes, value, problem.output, at(problem.place, point))
