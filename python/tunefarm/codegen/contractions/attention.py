"""Attention as one kernel, with a running softmax, so that only a tile of the scores ever exists.

for each batch and head:                         # threads share these, and if need be the queries
    for each NR queries:
        pack them into a panel
        for each KC keys, unless all are masked out:
            S = K . Q                            # GEMM
            peak = max(peak, score(S)), P = exp(score(S) - peak), total = total * decay + sum(P)
            O = O * decay + V . P                # GEMM, with P as its panel
        store O / total

Vectors run along the queries. So the softmax never combines lanes, and K and V need no packing. A few
queries, as with a cache, would leave most lanes empty, and each gets two GEMVs instead.
"""

import contextlib
import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from tunefarm.codegen import costs, loops
from tunefarm.codegen.contractions.attention_pattern import Attention
from tunefarm.codegen.contractions.filling import fill
from tunefarm.codegen.contractions.methods import Method, Settings
from tunefarm.codegen.contractions.operands import Operand
from tunefarm.codegen.contractions.products import Product
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.regimes import Planner
from tunefarm.codegen.contractions.staging import plain_read, stage
from tunefarm.codegen.contractions.tiles import (
    MOST_RUN_TIME_ROWS,
    Reduction,
    multiply,
    tile_shapes,
    write_block,
)
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.loop_nests.rewriting import as_product
from tunefarm.codegen.loops import Blocking
from tunefarm.codegen.vector_math import expand
from tunefarm.codegen.vectorize import vectorize
from tunefarm.codegen.vectors import fold_lanes, leading_lanes, padded_lanes
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Buffer, Const, Expr, Op, Point, Read, Var
from tunefarm.ir.ranges import at, linear, may_fault, stride
from tunefarm.ir.sizes import Extent, Size, ceiling, most, round_up, smaller, typical
from tunefarm.ir.statements import Body

KC = 96  # Its scores fill most of L1.
_LEAST_QUERIES_TO_COPY = 256  # To repay copies of K and V whose rows lie together.
_LEAST_SCORES = 64 * 64
_ROWS_AT_ONCE = 2  # Whose exponentials hide each other's latency.
_UNDERFLOW = 750  # exp(-750) is 0 in float64 too.


def is_worth_fusing(found: Attention) -> bool:
    """A few short rows of scores stay in L1 anyway, and three kernels for just that shape are quicker."""
    scores = found.query.extent * found.key.extent
    return isinstance(scores, Size) or scores >= _LEAST_SCORES


def attention_method(found: Attention, cpu: Cpu, planner: Planner) -> Method:
    found = replace(found, score=ir.rewrite(found.score, {Op.DIV: as_product}))
    return Method("attention", 0, partial(_emit, found, cpu, planner))


def _emit(found: Attention, cpu: Cpu, planner: Planner, body: Body, settings: Settings) -> None:
    lanes, extent = cpu.lanes(found.problem.dtype), found.query.extent
    threads = cpu.threads if 2 * found.problem.products >= costs.PARALLEL_PRODUCTS else 1
    batch = loops.work(found.batch)
    tasks = threads if batch % threads and batch < 4 * threads else 1
    share = Blocking(extent, ceiling(extent, tasks) if isinstance(extent, int) else extent, lanes, tasks)
    extents = [*(axis.extent for axis in found.batch), share.count]
    with body.loops(extents, parallel=threads > 1) as (*indices, task):
        point: Point = dict(zip(found.batch, indices, strict=True))
        start, count = share.block(body, task)
        for is_few in loops.cases(body, ir.as_index(count) <= lanes * 3 // 8):
            if is_few:
                with body.loop(count) as row:
                    _emit_one_query(body, cpu, _at(found, point | {found.query: start + row}), planner)
                continue
            head = _Head(body, cpu, _at(found, point), settings)
            for first, queries in _blocks(body, count, head.nr):
                head.attend(start + first, queries)


def _blocks(body: Body, extent: Extent, size: int) -> Iterator[tuple[Expr, Extent]]:
    """As `loops.chunks`, but the last block has no code of its own."""
    with body.loop(count := ceiling(extent, size)) as block:
        if count == 1 or extent % size == 0:
            yield block * size, smaller(extent, size) if count == 1 else size
        else:
            yield block * size, body.size(ir.minimum(extent - block * size, size), 1, size, size)


def _at(found: Attention, point: Point) -> Attention:
    problem = replace(
        found.problem, result=at(found.problem.result, point), place=at(found.problem.place, point)
    )
    q, k, v, score = (at(each, point) for each in (found.q, found.k, found.v, found.score))
    return replace(found, problem=problem, q=q, k=k, v=v, score=score)


def _exp(body: Body, cpu: Cpu, x: Expr) -> Expr:
    return body.let(expand(body, "exp_nonpositive", [x], x.dtype, cpu.fma))


def _lowest(dtype: str, lanes: int) -> Expr:
    """Not minus infinity, since a mask may add that."""
    return Const(float(np.finfo(dtype).min), dtype, lanes)


def _emit_one_query(body: Body, cpu: Cpu, found: Attention, planner: Planner) -> None:
    problem, key, depth, lanes = found.problem, found.key, found.depth, cpu.lanes(found.problem.dtype)
    scores = body.scratch(problem.dtype, key.extent + lanes, name="scores")
    operands = Operand(found.q, (depth,), {}), Operand(found.k, (key, depth), {})
    scoring = Contraction((key,), (depth,), operands, found.dot, found.score, scores, key)
    planner(scoring)[0].emit(body, Settings())

    body.store(scores, key.extent, Const(-math.inf, problem.dtype, lanes))
    peaks = body.register(_lowest(problem.dtype, lanes))
    totals = body.register(Const(0, problem.dtype, lanes))
    with body.loop(ceiling(key.extent, lanes)) as n:
        body.assign(peaks, ir.maximum(peaks, Read(scores, n * lanes, lanes)))
    peak = body.let(fold_lanes(body, peaks, ir.maximum))
    with body.loop(ceiling(key.extent, lanes)) as n:
        body.store(scores, n * lanes, power := _exp(body, cpu, Read(scores, n * lanes, lanes) - peak))
        body.assign(totals, totals + power)
    scale = body.let(1 / fold_lanes(body, totals, operator.add))

    operands = Operand(Read(scores, key), (key,), {}), Operand(found.v, (key, found.column), {})
    result = ir.substitute(problem.result, {problem.total: problem.total * scale})
    planner(replace(problem, axes=(found.column,), operands=operands, result=result))[0].emit(
        body, Settings()
    )


class _Head:
    """Every scratch array has NR columns, one for each query."""

    def __init__(self, body: Body, cpu: Cpu, found: Attention, settings: Settings) -> None:
        self.body, self.cpu, self.found, self.dtype = body, cpu, found, found.problem.dtype
        self.lanes = cpu.lanes(self.dtype)
        vectors = ceiling(
            max(loops.planned(found.query.extent), min(most(found.query.extent), 64)), self.lanes
        )
        tile = settings.ranked(tile_shapes(cpu, 960, vectors, most_rows=MOST_RUN_TIME_ROWS))
        self.mr, self.nr, self.kc = tile.mr, tile.vectors * self.lanes, KC * settings.depth // 100
        self.k, self.v = self.scalars(found.k, found.depth), self.scalars(found.v, found.column)
        self.may_skip = most(found.key.extent) > self.kc and _is_masked(found)
        if self.may_skip:  # A sum of squares bounds every dot product, and shows any NaN or infinity.
            squares = self.summed(self.k * self.k, found.key, found.depth)
            self.squares = body.let(squares + self.summed(self.v * self.v, found.key, found.column))

    def scalars(self, value: Expr, inner: Var) -> Read:
        key, read = self.found.key, plain_read(value, self.dtype)
        is_reused = typical(self.found.query.extent) >= _LEAST_QUERIES_TO_COPY
        if read is not None and not (is_reused and stride(read.offset, key) != inner.extent):
            return read
        return stage(self.body, self.cpu, Operand(value, (key, inner), {}))

    def summed(self, value: Expr, outer: Var, inner: Var) -> Expr:
        body = self.body
        total = body.register(Const(0, self.dtype, self.lanes))
        with body.over([outer]) as point:
            for first, count in loops.chunks(body, inner.extent, self.lanes):
                lane = Var("lane", count)
                terms = vectorize(body, ir.substitute(value, point | {inner: first + lane}), lane, self.cpu)
                body.assign(total, total + padded_lanes(terms, self.lanes, count))
        return body.let(fold_lanes(body, total, operator.add))

    def attend(self, start: Expr, count: Extent) -> None:
        body, nr, lanes = self.body, self.nr, self.lanes
        query = Var("query", count)
        found = _at(self.found, {self.found.query: start + query})
        depth, column = found.depth, found.column
        panel = body.scratch(self.dtype, depth.extent, nr, name="queries")
        fill(body, self.cpu, [depth, query], found.q, panel, depth * nr + query, pad=True)
        sums = body.scratch(self.dtype, column.extent, nr, name="sums")
        scores = body.scratch(self.dtype, self.kc, nr, name="scores")
        peaks, totals, decays = state = [
            body.scratch(self.dtype, nr, name=name) for name in ("peaks", "totals", "decays")
        ]
        with body.loop(ceiling(count, lanes)) as n:
            body.store(peaks, n * lanes, _lowest(self.dtype, lanes))
            body.store(totals, n * lanes, zeros := Const(0, self.dtype, lanes))
            with body.loop(column.extent) as row:
                body.store(sums, row * nr + n * lanes, zeros)
        if self.may_skip:
            bound = body.let(self.squares + self.summed(found.q * found.q, query, depth))

        for first, length in _blocks(body, found.key.extent, self.kc):
            key = Var("key", length)
            score, k, v = (at(each, {found.key: first + key}) for each in (found.score, self.k, self.v))
            with (
                body.when(self.is_needed(score, query, key, bound, Read(peaks, query)))
                if self.may_skip
                else contextlib.nullcontext()
            ):
                for row, left, total in self.gemm(k, key, depth, panel, count):
                    body.store(scores, row * nr + left, total)
                self.softmax(self.with_transposed_reads(score, query, key), query, key, scores, state)
                for row, left, total in self.gemm(v, column, key, scores, count):
                    before = Read(sums, row * nr + left, lanes)
                    body.store(sums, before.offset, ir.fma(before, Read(decays, left, lanes), total))

        with body.loop(ceiling(count, lanes)) as n:
            scale = body.let(1 / Read(totals, n * lanes, lanes))
            with body.loop(column.extent) as row:
                body.store(sums, place := row * nr + n * lanes, Read(sums, place, lanes) * scale)
        problem, transposed = found.problem, loops.first_step(found.problem.place, query) != 1
        write_block(
            body,
            self.cpu,
            problem,
            [column, query],
            {},
            Read(sums, column * nr + query),
            transposed=transposed,
        )

    def gemm(
        self, scalars: Expr, row: Var, step: Var, panel: Buffer, count: Extent
    ) -> Iterator[tuple[Expr, int, Expr]]:
        """Each vector of sums, after its row and its first column."""
        assert isinstance(scalars, Read)
        reductions = [Reduction(ir.as_index(step.extent), linear(scalars.offset).terms.get(step, 0), self.nr)]
        for vectors in loops.vector_cases(self.body, count, self.lanes):
            starts = [Read(panel, n, self.lanes) for n, _ in vectors]
            for top, mr in loops.row_tiles(self.body, row.extent, self.mr):
                firsts = [
                    Read(scalars.buffer, at(scalars.offset, {row: top + r, step: 0})) for r in range(mr)
                ]
                totals = multiply(
                    self.body, Product(self.found.problem.operands), self.dtype, firsts, starts, reductions
                )
                yield from (
                    (top + r, n * self.lanes, each) for r in range(mr) for n, each in enumerate(totals[r])
                )

    def softmax(self, score: Expr, query: Var, key: Var, scores: Buffer, state: list[Buffer]) -> None:
        """Replaces the dot products by their weights, and brings each query's peak and total up to date."""
        body, lanes, (peaks, totals, decays) = self.body, self.lanes, state
        for n, count in loops.chunks(body, query.extent, lanes):
            peak, lane = body.register(Read(peaks, n, lanes)), Var("lane", count)
            with body.loop(key.extent) as row:
                dots: Point = {self.found.dot: leading_lanes(Read(scores, row * self.nr + n, lanes), count)}
                value = vectorize(
                    body, ir.substitute(score, {key: row, query: n + lane}), lane, self.cpu, dots
                )
                body.store(scores, row * self.nr + n, value := body.let(padded_lanes(value, lanes, count)))
                body.assign(peak, ir.maximum(peak, value))
            body.store(decays, n, Read(peaks, n, lanes) - peak)
            body.store(peaks, n, peak)
        with body.loop(ceiling(query.extent, lanes)) as vector:
            n = vector * lanes
            highest, decay = body.let(Read(peaks, n, lanes)), _exp(body, self.cpu, Read(decays, n, lanes))
            total = body.register(Read(totals, n, lanes) * decay)
            for top, rows in loops.unrolled_chunks(body, key.extent, _ROWS_AT_ONCE):
                places = [(top + r) * self.nr + n for r in range(rows)]
                shifted = ir.concatenate([Read(scores, place, lanes) - highest for place in places])
                powers = _exp(body, self.cpu, shifted)
                parts = [
                    body.let(ir.shuffle([powers], range(r * lanes, (r + 1) * lanes))) for r in range(rows)
                ]
                for place, part in zip(places, parts, strict=True):
                    body.store(scores, place, part)
                body.assign(total, total + reduce(operator.add, parts))
            body.store(totals, n, total)
            body.store(decays, n, decay)

    def is_needed(self, score: Expr, query: Var, key: Var, bound: Expr, peak: Expr) -> Expr:
        """False if every weight is 0, for any dot product within the bound. A NaN makes it true."""
        body, dot = self.body, self.found.dot
        limit = peak - _UNDERFLOW
        is_out = (
            (ir.substitute(score, {dot: bound}) < limit)
            & (ir.substitute(score, {dot: -bound}) < limit)
            & (bound < math.inf)
        )
        kept = ir.select(is_out, Const(0, self.dtype), 1)
        # One corner settles most tiles that a causal mask keeps.
        corner = ir.substitute(kept, {query: query.extent - 1, key: 0})
        count = body.register(vectorize(body, corner, Var("lane", 1), self.cpu))
        with body.when(count < 0.5):
            body.assign(count, self.summed(kept, query, key))
        return count > 0.5

    def with_transposed_reads(self, score: Expr, query: Var, key: Var) -> Expr:
        """A mask or a bias that lies along the keys is copied so as to lie along the queries."""
        guarded, copies = (
            ir.reads(*(node for node in ir.nodes(score) if node.op in ir.CHOICES and may_fault(node))),
            {},
        )
        for read in ir.reads(score):
            if (
                stride(read.offset, query) not in (0, 1)
                and stride(read.offset, key) == 1
                and read not in guarded
            ):
                # A padded row of a narrow type ends in a whole vector of that type.
                pitch = round_up(self.nr, self.cpu.lanes(read.dtype))
                copies[read] = Read(
                    self.body.scratch(read.dtype, self.kc, pitch, name="mask"), key * pitch + query
                )
                fill(
                    self.body,
                    self.cpu,
                    [key, query],
                    read,
                    copies[read].buffer,
                    copies[read].offset,
                    pad=True,
                )
        return ir.substitute(score, copies)


def _is_masked(found: Attention) -> bool:
    """Whether the score varies with the key apart from the dot product, and is monotonic in that."""

    def is_monotonic(value: Expr) -> bool:
        varying = [arg for arg in value.args if ir.uses(arg, found.dot)]
        if value.op in ir.CHOICES:
            return value.args[0] not in varying and all(map(is_monotonic, varying))
        is_affine = value.op in (Op.ADD, Op.SUB, Op.MUL) or (
            value.op is Op.DIV and varying == [value.args[0]]
        )
        return not varying or (is_affine and len(varying) == 1 and is_monotonic(varying[0]))

    return ir.uses(found.score, found.key) and is_monotonic(found.score)
