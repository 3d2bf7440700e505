"""Evaluates an expression over a box of indices in vectors, transposing in registers where that is needed."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

from tunefarm.codegen import costs, loops
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.vectorize import vectorize
from tunefarm.codegen.vectors import leading_lanes, padded_lanes, store_lanes, transpose
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Buffer, Const, Expr, Point, Var
from tunefarm.ir.ranges import at
from tunefarm.ir.sizes import Extent, Size, ceiling, fixed, most, smaller, typical
from tunefarm.ir.statements import Body

LARGEST_TRANSPOSE = 16
SMALLEST_TRANSPOSE = 3


def source_step(value: Expr, axis: Var) -> int | None:
    """How far the largest array that the value reads moves with a step of the axis."""
    found = [each for each in ir.reads(value) if ir.variables(each)]
    return (
        loops.first_step(max(found, key=lambda read: typical(read.buffer.size)).offset, axis) if found else 0
    )


def fill(
    body: Body,
    cpu: Cpu,
    axes: Sequence[Var],
    value: Expr,
    target: Buffer,
    place: Expr,
    *,
    counts: Mapping[Var, Expr] | None = None,
    within: Var | None = None,
    pad: bool = False,
    parallel: bool = False,
) -> None:
    """`target[place] = value` at each point of `axes`, of which the last is vectorized.

    `counts` gives some outer axes a smaller extent at run time. The values along `within` make up one
    element of the target. With `pad`, the last vector of each row is filled up with zeros.
    """
    counts = counts or {}
    units: Point = {axis: Const(0) for axis in axes[:-1] if axis.extent == 1 and axis not in counts}
    live = [axis for axis in axes if axis not in units] or [Var("unit", 1)]
    kept = [*counts, *live[-1:]] if pad or live[-1].extent == 1 else list(counts)
    (*outer, last), (value, place), _ = loops.merge_axes(live, [at(value, units), at(place, units)], kept)
    if last.extent == 1:
        value, place = at(value, {last: Const(0)}), at(place, {last: Const(0)})
    group = 1 if within is None else fixed(within.extent)
    across = None
    if abs(source_step(value, last) or 0) > 2 * group and loops.first_step(place, last) == 1:
        free = [axis for axis in outer if axis not in counts and most(axis.extent) >= SMALLEST_TRANSPOSE]
        across = next((axis for axis in free if source_step(value, axis) in (group, -group)), None)
    outer = sorted((a for a in outer if a is not across), key=lambda a: -abs(source_step(value, a) or 0))

    def vector(point: Point, axis: Var, start: Expr, count: Extent) -> Expr:
        return _evaluate(body, cpu, ir.substitute(value, point), axis, start, count, within, target.dtype)

    def store(point: Point, start: Expr, count: Extent, values: Expr) -> None:
        if pad:
            body.store(target, at(place, {**point, last: start}), values)
        else:
            lane = Var("lane", count)
            store_lanes(
                body,
                target,
                ir.substitute(place, {**point, last: start + lane}),
                lane,
                leading_lanes(values, count),
            )

    width = cpu.lanes(target.dtype)
    parallel = parallel and cpu.threads > 1 and loops.work(live) >= costs.PARALLEL_COPIES
    if (
        parallel
        and not outer
        and across is None
        and isinstance(last.extent, int)
        and last.extent >= 64 * width
    ):
        size = last.extent // (8 * cpu.threads) // width * width + width
        block, inner = Var("block", ceiling(last.extent, size)), Var("inner", size)
        shift: Point = {last: loops.block_start(block, size, last.extent) + inner}
        value, place, outer, last = ir.substitute(value, shift), ir.substitute(place, shift), [block], inner
    for point in _points(body, outer, counts, parallel):
        if across is None:
            for start, count in _row_chunks(body, value, last, width, overlap=not pad):
                values = vector(point, last, start, count)
                store(point, start, count, padded_lanes(values, width, count) if pad else values)
            continue
        size = min(width, LARGEST_TRANSPOSE)
        if not pad:
            size = min(size, loops.power_of_two_above(max(most(last.extent), most(across.extent))))
        for start, count in _row_chunks(body, None, last, size, overlap=not pad):
            for first, depth in _row_chunks(body, None, across, size, overlap=True):
                # Rows beyond a run-time count repeat the last.
                places = [{**point, last: start + smaller(n, count - 1)} for n in range(most(count))]
                rows = [
                    padded_lanes(row, size) for row in [vector(each, across, first, depth) for each in places]
                ]
                rows += [Const(0, target.dtype, size)] * (size - len(rows))
                for n, column in enumerate(transpose(body, rows)[: most(depth)]):
                    for _ in filter(None, loops.cases(body, ir.as_index(depth) > n)):
                        store({**point, across: first + n}, start, count, column)


def _points(body: Body, axes: Sequence[Var], counts: Mapping[Var, Expr], parallel: bool) -> Iterator[Point]:
    if not axes:
        yield {}
    elif parallel:
        shared = next((n for n in range(1, len(axes)) if loops.work(axes[:n]) >= 64), len(axes))
        with body.over(axes[:shared], parallel=True) as task:
            yield from (point | task for point in _points(body, axes[shared:], counts, False))
    else:
        with body.loop(counts.get(axes[0], axes[0].extent), axes[0].name, extent=axes[0].extent) as index:
            for point in _points(body, axes[1:], counts, False):
                yield {**point, axes[0]: index}


def _row_chunks(
    body: Body, value: Expr | None, axis: Var, width: int, *, overlap: bool
) -> Iterator[tuple[Expr, Extent]]:
    extent = axis.extent
    tests = [] if value is None else [node for node in ir.nodes(value) if node.op in ir.COMPARISONS]
    # A chunk that steps back would not start at a known remainder.
    is_divided = value is not None and any(ir.uses(each, axis) for each in loops.divisions([value]))
    if not overlap or isinstance(extent, Size) or extent <= width or is_divided:
        yield from loops.chunks(body, extent, width)
    elif any(test.args[0].dtype == ir.INDEX and ir.uses(test, axis) for test in tests):
        # Apart from the two ends, the tests for padding are decided when compiling.
        yield Const(0), width
        if extent > 2 * width:
            with body.loop(ceiling(extent, width) - 2) as index:
                yield (index + 1) * width, width
        yield Const(extent - width), width
    else:
        with body.loop(ceiling(extent, width)) as index:
            yield loops.block_start(index, width, extent), width


def _evaluate(
    body: Body, cpu: Cpu, value: Expr, axis: Var, start: Expr, count: Extent, within: Var | None, dtype: str
) -> Expr:
    lane = Var("lane", count)
    if within is None:
        return vectorize(body, ir.substitute(value, {axis: start + lane}), lane, cpu)
    group = fixed(within.extent)
    if source_step(value, within) == 1 and source_step(value, axis) == group:
        lane = Var("lane", count * group)
        value = ir.substitute(value, {axis: start + lane // group, within: lane % group})
        return ir.reinterpret(vectorize(body, value, lane, cpu), dtype)
    parts = [
        vectorize(body, ir.substitute(value, {axis: start + lane, within: n}), lane, cpu)
        for n in range(group)
    ]
    # LLVM would interleave by shuffles of 16 bytes at a time, which takes three times the instructions.
    bits = 8 * ir.size_of(value.dtype)
    words = [ir.cast(ir.cast(part, f"uint{bits}"), "uint32") << n * bits for n, part in enumerate(parts)]
    return ir.reinterpret(reduce(operator.or_, words), dtype)
