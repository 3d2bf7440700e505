"""GEMM with constant weights and fewer multiplications: a level of Strassen, paired products, or both.

for each MC rows:                                # threads share these, or the two loops inside
    for each row: balance it, and store its sums for each term
    for each NC columns:
        for each KC steps, each term, each MR rows and each panel:
            micro-kernel
        combine the terms, and undo the balancing
        plain sums for the rows that could not be balanced
        store the block
"""

import math
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial

from tunefarm.codegen import loops
from tunefarm.codegen.contractions.balancing import FLOAT, row_scale
from tunefarm.codegen.contractions.fast_gemm_plan import FastGemm, fits
from tunefarm.codegen.contractions.fast_gemm_weights import pack_weights
from tunefarm.codegen.contractions.fetching import fetch_results
from tunefarm.codegen.contractions.methods import Method, Settings
from tunefarm.codegen.contractions.packed_plan import as_gemm
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.schemes import STRASSEN, WHOLE, paired_step, signed_sum
from tunefarm.codegen.contractions.tiles import Lookahead, Reduction, multiply, write_block
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.vectorize import vectorize
from tunefarm.codegen.vectors import fold_lanes, padded_lanes
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Buffer, Const, Expr, Read, Var
from tunefarm.ir.ranges import at
from tunefarm.ir.sizes import Extent, ceiling, fixed, typical
from tunefarm.ir.statements import Body, Packing

_PLAIN_ROWS = 8  # In a tile of plain sums.
_PLAIN_SHARE = 4  # If more than one row in so many needs plain sums, all get them.
_LEAST_ROWS_FOR_STRASSEN = 32  # With fewer, reading its larger weights takes longer than the products.


def fast_gemm_methods(problem: Contraction, cpu: Cpu, constants: Collection[Buffer]) -> Iterator[Method]:
    for a, b in (problem.operands, problem.operands[::-1]):
        if not ((gemm := as_gemm(problem, cpu, a, b, constants)) and fits(gemm)):
            continue
        rows = gemm.row.extent
        schemes = {"paired": (WHOLE, True)} if cpu.adds_beside_fma else {}
        if isinstance(rows, int) and rows >= _LEAST_ROWS_FOR_STRASSEN:
            schemes |= {"strassen": (STRASSEN, False)} | {f"strassen_{n}": (STRASSEN, True) for n in schemes}
        for name, (scheme, is_paired) in schemes.items():
            plan = FastGemm(gemm, scheme, is_paired, Settings())
            # Strassen's weights take over twice the room, and only on Zen 4 is the pairs' gain known.
            must_win = scheme is STRASSEN or not cpu.loads_for_every_operation
            yield Method(name, plan.cost, partial(_emit, plan), packs=True, is_usual=False, must_win=must_win)


def _emit(plan: FastGemm, body: Body, settings: Settings) -> None:
    plan = replace(plan, settings=settings)
    assert plan.gemm.constant is not None
    packed = Buffer(plan.gemm.constant.name, FLOAT, (plan.starts["end"],))
    body.take_packed(plan.gemm.constant, Packing(packed, partial(pack_weights, plan, packed)))
    is_shared = plan.is_parallel and not plan.shares_rows
    with body.loop(plan.mc.count, parallel=plan.shares_rows) as index:
        first, height = plan.mc.block(body, index)
        rows = _Rows(body, plan, packed, body.let(first, extent=plan.gemm.row.extent), height)
        with body.loop(rows.part, parallel=is_shared) as row:
            rows.prepare(row)
        rows.list_plain()
        with body.loop(plan.column_blocks, parallel=is_shared) as block:
            _Columns(body, plan, packed, rows, block).run()


class _Rows:
    """A block of rows as the terms' left factors. Row r of a term comes from rows r, r + `part` and so on."""

    def __init__(self, body: Body, plan: FastGemm, packed: Buffer, first: Expr, height: Extent) -> None:
        self.body, self.plan, self.packed, self.first, self.height = body, plan, packed, first, height
        side, terms = plan.scheme.side, plan.scheme.terms
        self.part = ceiling(height, side)
        self.terms = body.scratch(FLOAT, plan.depth_blocks, terms, self.part, plan.pitch, name="terms")
        self.pairs = body.scratch(FLOAT, self.part, terms, name="pairs")
        self.scales = body.scratch(FLOAT, side * self.part, name="scales")
        # Those that get plain sums: how many, which, and their values.
        self.count = body.scratch(ir.INDEX, 1, name="plain_count")
        self.listed = body.scratch(ir.INDEX, height, name="plain_rows")
        self.values = body.scratch(FLOAT, height, plan.depth, name="plain_values")

    def chunks(self, row: Expr) -> Iterator[tuple[Expr, Expr]]:
        """The place in the reduction and the values of each vector of a row."""
        body, gemm = self.body, self.plan.gemm
        *outer, last = gemm.reduced
        value = ir.substitute(at(gemm.product.operands[0].inlined, gemm.rows), {gemm.row: self.first + row})
        with body.over(outer) as point:
            for start, count in loops.chunks(body, last.extent, self.plan.lanes):
                lane = Var("lane", count)
                vector = vectorize(body, ir.substitute(value, point | {last: start + lane}), lane, gemm.cpu)
                yield at(loops.flat_index(gemm.reduced), point | {last: start}), vector

    def prepare(self, row: Expr) -> None:
        body, plan, lanes, side = self.body, self.plan, self.plan.lanes, self.plan.scheme.side
        scaled = [self.scaled(row + n * self.part) for n in range(side)]
        with body.loops([plan.depth_blocks, ceiling(plan.kc, lanes)]) as (block, n):
            places = [(k * plan.depth_blocks + block) * plan.kc + n * lanes for k in range(side)]
            blocks = [
                body.let(ir.select(inverse > 0, Read(values, place, lanes) * inverse, 0))
                for values, inverse in scaled
                for place in places
            ]
            for term, signs in enumerate(plan.scheme.left):
                body.store(self.terms, self.start(block, term, row) + n * lanes, signed_sum(signs, blocks))
        if not plan.is_paired:
            return
        totals = [body.register(Const(0, FLOAT, lanes)) for _ in plan.scheme.left]
        with body.loop(plan.depth_blocks) as block:
            for start, count in loops.chunks(body, third := plan.kc // 3, lanes):
                for term, total in enumerate(totals):
                    place = self.start(block, term, row) + start
                    a0, a1 = (
                        padded_lanes(Read(self.terms, place + n, fixed(count)), lanes) for n in (0, third)
                    )
                    body.assign(total, ir.fma(a0, a1, total))
        for term, total in enumerate(totals):
            body.store(self.pairs, row * len(totals) + term, fold_lanes(body, total, operator.add))

    def start(self, block: Expr, term: Expr | int, row: Expr) -> Expr:
        return ir.dot([block, ir.as_index(term), row], self.terms.strides[:-1])

    def scaled(self, row: Expr) -> tuple[Buffer, Expr]:
        """The row times the steps' scales, and what balances it.

        That is 0 if it takes no part in the terms.
        """
        body, plan, lanes = self.body, self.plan, self.plan.lanes
        values = body.scratch(FLOAT, plan.padded_depth + 2 * lanes, name="row")
        squares = body.register(Const(0, FLOAT, lanes))
        with body.loop(ceiling(plan.padded_depth - plan.depth, lanes) + 1) as n:
            body.store(values, plan.depth + n * lanes, Const(0, FLOAT, lanes))
        for _ in filter(None, loops.cases(body, row < self.height)):
            for place, vector in self.chunks(row):
                value = body.let(vector * plan.read(self.packed, "steps", place, lanes=vector.lanes))
                body.store(values, place, value)
                value = body.let(padded_lanes(value, lanes))
                body.assign(squares, ir.fma(value, value, squares))
        body.store(self.scales, row, scale := row_scale(body, values, plan.depth, squares))
        return values, body.let(ir.select(scale > 0, 1 / scale, 0))

    def list_plain(self) -> None:
        body, depth = self.body, self.plan.depth
        uneven, count = body.register(Const(0, "int32")), body.register(Const(0))
        with body.loop(self.height) as row:
            body.assign(uneven, uneven + ir.cast(ir.equal(Read(self.scales, row), 0), "int32"))
        is_sparse = ir.equal(self.plan.read(self.packed, "is_dense", 0), 0)
        takes_all = body.let(is_sparse | (uneven * _PLAIN_SHARE > self.height))
        with body.loop(self.height) as row, body.when(takes_all | ir.equal(Read(self.scales, row), 0)):
            body.store(self.listed, count, row)
            for place, vector in self.chunks(row):
                body.store(self.values, count * depth + place, vector)
            body.assign(count, count + 1)
        body.store(self.count, 0, count)


@dataclass
class _Columns:
    """The work on one block of rows and one of columns."""

    body: Body
    plan: FastGemm
    packed: Buffer
    rows: _Rows
    block: Expr

    def read(self, name: str, *indices: Expr | int) -> Read:
        return self.plan.read(self.packed, name, self.block, *indices, lanes=self.plan.lanes)

    def run(self) -> None:
        body, plan, rows, gemm = self.body, self.plan, self.rows, self.plan.gemm
        products = body.scratch(FLOAT, plan.scheme.terms, rows.part, plan.part, name="products")
        sums = (
            products
            if plan.scheme is WHOLE
            else body.scratch(FLOAT, plan.scheme.side * rows.part, plan.nc, name="sums")
        )
        plain = body.let(Read(rows.count, 0))
        with body.when(plain < rows.height):
            with body.loops([plan.depth_blocks, plan.scheme.terms]) as (depth_block, term):
                self.multiply(depth_block, term, products)
            self.combine(products, sums)
        with body.when(plain > 0):
            for half in range(plan.scheme.side):
                with body.loop(plan.count) as panel:
                    self.sum_plainly(self.restored(half, panel), plain, sums, half * plan.count + panel)
        for left, width in loops.chunk_at(body, self.block, plan.width, plan.nc):
            row, column = Var("row", rows.height), Var("column", width)
            point: ir.Point = {gemm.row: rows.first + row, gemm.column: left + column}
            source = Read(sums, row * plan.nc + column)
            write_block(
                body, gemm.cpu, gemm.problem, [row, column], point, source, transposed=gemm.is_transposed
            )

    def multiply(self, depth_block: Expr, term: Expr, products: Buffer) -> None:
        body, plan, rows, lanes = self.body, self.plan, self.rows, self.plan.lanes
        span, size, tiles = plan.span, plan.part * plan.kc, ceiling(rows.part, plan.tile.mr)
        steps, start = plan.kc // span, body.let(self.read("terms", depth_block, term, 0, 0, 0).offset)
        step = partial(paired_step, steps) if plan.is_paired else None
        is_far = 4 * typical(rows.terms.size) > plan.gemm.cpu.l2_bytes // 2 or plan.settings.prefetch > 1
        for number, top, count in loops.even_chunks(body, rows.part, plan.tile.mr):
            corner = body.let(rows.start(depth_block, term, top))
            with body.loop(plan.count, "panel") as panel:
                ahead = [
                    Lookahead.share(
                        self.packed,
                        start + size,
                        steps,
                        size,
                        number * plan.count + panel,
                        tiles * plan.count,
                    ),
                    Lookahead.share(
                        rows.terms, corner + count * plan.pitch, steps, count * plan.pitch, panel, plan.count
                    ),
                ][: (1 + is_far) * (plan.settings.prefetch > 0)]
                if plan.settings.prefetch and plan.depth_blocks == 1:
                    self.fetch_results(term, top, count, panel)
                scalars = [Read(rows.terms, corner + r * plan.pitch) for r in range(count)]
                vectors = [
                    Read(self.packed, start + panel * (plan.kc * plan.nr) + n, lanes)
                    for n in range(0, plan.nr, lanes)
                ]
                reduction = [Reduction(Const(steps), 1, span * plan.nr)]
                totals = multiply(body, plan.gemm.product, FLOAT, scalars, vectors, reduction, ahead, step)
                places = [
                    (top + r, panel * plan.nr + n * lanes, each)
                    for r in range(count)
                    for n, each in enumerate(totals[r])
                ]
                for is_first in loops.cases(body, ir.equal(depth_block, 0)):
                    for row, column, total in places:
                        kept = Read(products, ir.dot([term, row, column], products.strides), lanes)
                        if is_first and plan.is_paired:
                            pairs = Read(rows.pairs, row * plan.scheme.terms + term) + self.read(
                                "pairs", term, column
                            )
                            body.store(products, kept.offset, total - pairs)
                        else:
                            body.store(products, kept.offset, total if is_first else total + kept)

    def fetch_results(self, term: Expr, top: Expr, count: int, panel: Expr) -> None:
        """Each term asks for its tile in one of the result's blocks."""
        plan, gemm, side = self.plan, self.plan.gemm, self.plan.scheme.side
        row = self.rows.first + term // side % side * self.rows.part + top
        column = self.block * plan.nc + term % side * plan.part + panel * plan.nr
        corners: list[ir.Point] = [{gemm.row: row + n, gemm.column: column} for n in range(count)]
        fetch_results(self.body, gemm, corners, plan.nr)

    def combine(self, products: Buffer, sums: Buffer) -> None:
        body, plan, rows, lanes = self.body, self.plan, self.rows, self.plan.lanes
        with body.loops([rows.part, plan.part // lanes]) as (top, n):
            terms = [
                body.let(Read(products, ir.dot([Const(term), top, n * lanes], products.strides), lanes))
                for term in range(plan.scheme.terms)
            ]
            for block, signs in enumerate(plan.scheme.results):
                i, j = divmod(block, plan.scheme.side)
                row, column = top + i * rows.part, n * lanes + j * plan.part
                # Adding 0 makes a column of zeros give +0, as the plain sum does.
                value = ir.fma(
                    signed_sum(signs, terms) * Read(rows.scales, row), self.read("columns", column), 0
                )
                body.store(sums, row * plan.nc + column, value)

    def restored(self, half: int, panel: Expr) -> Buffer:
        """A panel of the weights as they were given."""
        body, plan, scheme = self.body, self.plan, self.plan.scheme
        weights = body.scratch(FLOAT, plan.depth, plan.nr, name="weights")
        span = plan.span
        for k in range(scheme.side):
            term = scheme.term_that_is(block := k * scheme.side + half)
            name, place = ("mixed", scheme.mixed_blocks.index(block)) if term is None else ("terms", term)
            with body.loops([plan.depth_blocks, plan.kc // span, span]) as (depth_block, step, within):
                row = (k * plan.depth_blocks + depth_block) * plan.kc + within * (plan.kc // span) + step
                for _ in filter(None, loops.cases(body, row < plan.depth)):
                    for n in range(0, plan.nr, plan.lanes):
                        stored = self.read(name, depth_block, place, panel, step * span + within, n)
                        value = body.let(
                            stored * self.read("columns", half * plan.part + panel * plan.nr + n)
                        )
                        body.store(weights, row * plan.nr + n, value * plan.read(self.packed, "steps", row))
        return weights

    def sum_plainly(self, weights: Buffer, count: Expr, sums: Buffer, panel: Expr) -> None:
        body, plan, rows = self.body, self.plan, self.rows
        height, size = min(_PLAIN_ROWS, plan.tile.mr), math.prod(plan.shapes["terms"][1:])
        following, tiles = self.read("terms", 0, 0, 0, 0, 0).offset + size, ceiling(rows.height, height)
        vectors = [Read(weights, n, plan.lanes) for n in range(0, plan.nr, plan.lanes)]
        with body.loop((count + (height - 1)) // height) as tile:
            places = [body.let(ir.minimum(tile * height + r, count - 1)) for r in range(height)]
            ahead = Lookahead.share(
                self.packed,
                following,
                plan.depth,
                size,
                panel * tiles + tile,
                plan.scheme.side * plan.count * tiles,
            )
            scalars = [Read(rows.values, each * plan.depth) for each in places]
            totals = multiply(
                body,
                plan.gemm.product,
                FLOAT,
                scalars,
                vectors,
                [Reduction(Const(plan.depth), 1, plan.nr)],
                [ahead],
            )
            for place, row in zip(places, totals, strict=True):
                for n, total in enumerate(row):
                    body.store(
                        sums, Read(rows.listed, place) * plan.nc + panel * plan.nr + n * plan.lanes, total
                    )
