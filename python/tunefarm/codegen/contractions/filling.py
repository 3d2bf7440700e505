"""Evaluates an expression over a box of indices in vectors, transposing in registers where that is needed."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

from tunefarm.codegen.contractions.axes import (
    Point,
    at,
    block_start,
    ceiling,
    chunks,
    divisions,
    first_step,
    merge_axes,
    uses,
    volume,
)
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.indices import simplify, stride
from tunefarm.codegen.vectorize import reads, vectorize
from tunefarm.ir.expressions import (
    COMPARISONS,
    INDEX,
    Buffer,
    Const,
    Expr,
    Read,
    Var,
    cast,
    is_op,
    nodes,
    reinterpret,
    shuffle,
    size_of,
    substitute,
    variables,
)
from tunefarm.ir.statements import Body

LARGEST_TRANSPOSE = 16
SMALLEST_TRANSPOSE = 3
SMALLEST_PARALLEL_FILL = 16384


def source_step(value: Expr, axis: Var) -> int | None:
    """How far the largest array that the value reads moves with a step of the axis."""
    found = [each for each in reads(value) if variables(each)]
    return first_step(max(found, key=lambda read: read.buffer.size).args[0], axis) if found else 0


def leading_lanes(vector: Expr, count: int) -> Expr:
    return shuffle([vector], range(count))


def padded_lanes(vector: Expr, count: int) -> Expr:
    if vector.lanes == count:
        return vector
    zeros = Const(0, vector.dtype, vector.lanes)
    return shuffle([vector, zeros], [min(lane, vector.lanes) for lane in range(count)])


def store_lanes(body: Body, target: Buffer, place: Expr, lane: Var, vector: Expr) -> None:
    """Stores each lane at `place`, which is in terms of `lane`."""
    place = simplify(place)
    if stride(place, lane) == 1 or vector.lanes == 1:
        body.store(target, at(place, {lane: Const(0)}), vector)
        return
    # A loop over a copy in memory is as quick as extracting lanes, and far less code.
    copy = body.scratch(vector.dtype, vector.lanes)
    body.store(copy, 0, vector)
    with body.loop(vector.lanes) as index:
        body.store(target, at(place, {lane: index}), Read(copy, index))


def transpose(body: Body, rows: Sequence[Expr]) -> list[Expr]:
    """Of a square whose size is a power of two. Shuffles within 16 bytes are cheap, so most are such."""
    size = len(rows)
    part = min(16 // size_of(rows[0].dtype), size)
    half, parts = part // 2, size // part
    groups = [[body.let(row) for row in rows[first : first + part]] for first in range(0, size, part)]
    zips = [
        [n // part * part + side * half + n % part // 2 + n % 2 * size for n in range(size)]
        for side in (0, 1)
    ]
    for _ in range(part.bit_length() - 1):
        groups = [
            [body.let(shuffle([g[n], g[n + half]], z)) for n in range(half) for z in zips] for g in groups
        ]
    columns = [list(each) for each in zip(*groups, strict=True)]
    unzips = [[(n // part * 2 + side) * part + n % part for n in range(size)] for side in (0, 1)]
    for _ in range(parts.bit_length() - 1):
        columns = [
            [body.let(shuffle(c[n : n + 2], z)) for z in unzips for n in range(0, parts, 2)] for c in columns
        ]
    return [columns[n % part][n // part] for n in range(size)]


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
    fixed = [*counts, *live[-1:]] if pad or live[-1].extent == 1 else list(counts)
    (*outer, last), (value, place), _ = merge_axes(live, [at(value, units), at(place, units)], fixed)
    if last.extent == 1:
        value, place = at(value, {last: Const(0)}), at(place, {last: Const(0)})
    group = 1 if within is None else within.extent
    across = None
    if abs(source_step(value, last) or 0) > 2 * group and first_step(place, last) == 1:
        free = [axis for axis in outer if axis not in counts and axis.extent >= SMALLEST_TRANSPOSE]
        across = next((axis for axis in free if source_step(value, axis) in (group, -group)), None)
    outer = sorted((a for a in outer if a is not across), key=lambda a: -abs(source_step(value, a) or 0))

    def vector(point: Point, axis: Var, start: Expr, count: int) -> Expr:
        return _evaluate(body, cpu, substitute(value, point), axis, start, count, within, target.dtype)

    def store(point: Point, start: Expr, values: Expr) -> None:
        lane = Var("lane", values.lanes)
        if pad:
            body.store(target, at(place, {**point, last: start}), values)
        else:
            store_lanes(body, target, substitute(place, {**point, last: start + lane}), lane, values)

    width = cpu.lanes(target.dtype)
    parallel = parallel and cpu.threads > 1 and volume(live) >= SMALLEST_PARALLEL_FILL
    if parallel and not outer and across is None and last.extent >= 64 * width:
        size = last.extent // (8 * cpu.threads) // width * width + width
        block, inner = Var("block", ceiling(last.extent, size)), Var("inner", size)
        shift: Point = {last: block_start(block, size, last.extent) + inner}
        value, place, outer, last = substitute(value, shift), substitute(place, shift), [block], inner
    for point in _points(body, outer, counts, parallel):
        if across is None:
            for start, count in _row_chunks(body, value, last, width, overlap=not pad):
                values = vector(point, last, start, count)
                store(point, start, padded_lanes(values, width) if pad else values)
            continue
        size = min(width, LARGEST_TRANSPOSE)
        if not pad:
            size = min(size, 1 << (max(last.extent, across.extent) - 1).bit_length())
        depth = min(size, across.extent)
        for start, count in _row_chunks(body, None, last, size, overlap=not pad):
            with body.loop(ceiling(across.extent, depth)) as index:
                first = block_start(index, depth, across.extent)
                rows = [vector({**point, last: start + n}, across, first, depth) for n in range(count)]
                rows = [padded_lanes(row, size) for row in rows]
                rows += [Const(0, target.dtype, size)] * (size - count)
                for n, column in enumerate(transpose(body, rows)[:depth]):
                    store(
                        {**point, across: first + n}, start, column if pad else leading_lanes(column, count)
                    )


def _points(body: Body, axes: Sequence[Var], counts: Mapping[Var, Expr], parallel: bool) -> Iterator[Point]:
    if not axes:
        yield {}
    elif parallel:
        shared = next((n for n in range(1, len(axes)) if volume(axes[:n]) >= 64), len(axes))
        with body.loops([axis.extent for axis in axes[:shared]], parallel=True) as indices:
            for point in _points(body, axes[shared:], counts, False):
                yield {**point, **dict(zip(axes, indices, strict=False))}
    else:
        with body.loop(counts.get(axes[0], axes[0].extent), axes[0].name) as index:
            if isinstance(index, Var):
                index.extent = axes[0].extent
            for point in _points(body, axes[1:], counts, False):
                yield {**point, axes[0]: index}


def _row_chunks(
    body: Body, value: Expr | None, axis: Var, width: int, *, overlap: bool
) -> Iterator[tuple[Expr, int]]:
    extent = axis.extent
    tests = [] if value is None else [node for node in nodes(value) if is_op(node, *COMPARISONS)]
    # A chunk that steps back would not start at a known remainder.
    is_divided = value is not None and any(uses(each, axis) for each in divisions([value]))
    if not overlap or extent <= width or is_divided:
        yield from chunks(body, extent, width)
    elif any(test.args[0].dtype == INDEX and uses(test, axis) for test in tests):
        # Apart from the two ends, the tests for padding are decided when compiling.
        yield Const(0), width
        if extent > 2 * width:
            with body.loop(ceiling(extent, width) - 2) as index:
                yield (index + 1) * width, width
        yield Const(extent - width), width
    else:
        with body.loop(ceiling(extent, width)) as index:
            yield block_start(index, width, extent), width


def _evaluate(
    body: Body, cpu: Cpu, value: Expr, axis: Var, start: Expr, count: int, within: Var | None, dtype: str
) -> Expr:
    lane = Var("lane", count)
    if within is None:
        return vectorize(body, substitute(value, {axis: start + lane}), lane, cpu)
    group = within.extent
    if source_step(value, within) == 1 and source_step(value, axis) == group:
        lane = Var("lane", count * group)
        value = substitute(value, {axis: start + lane // group, within: lane % group})
        return reinterpret(vectorize(body, value, lane, cpu), dtype)
    parts = [
        vectorize(body, substitute(value, {axis: start + lane, within: n}), lane, cpu) for n in range(group)
    ]
    # LLVM would interleave by shuffles of 16 bytes at a time, which takes three times the instructions.
    bits = 8 * size_of(value.dtype)
    words = [cast(cast(part, f"uint{bits}"), "uint32") << n * bits for n, part in enumerate(parts)]
    return reinterpret(reduce(operator.or_, words), dtype)
