"""Convolutions of stride one by Winograd's method: transform, multiply matrices, transform back.

The error is a few times that of the plain sum, and is relative to the largest input of a patch. An infinity
or a NaN would spoil its whole patch of outputs, so a block that has one is done again with plain sums.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tunefarm.codegen.contractions import transforms
from tunefarm.codegen.contractions.axes import (
    Point,
    at,
    block_start,
    ceiling,
    even_chunks,
    first_step,
    flat_index,
    round_up,
    volume,
)
from tunefarm.codegen.contractions.filling import fill
from tunefarm.codegen.contractions.methods import Method, Settings
from tunefarm.codegen.contractions.panels import Panels
from tunefarm.codegen.contractions.patches import Blocking, Plan, choose_blocking, winograd_plans
from tunefarm.codegen.contractions.products import Product
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.staging import LINE_BYTES, padded_layout
from tunefarm.codegen.contractions.tiles import (
    Lookahead,
    Reduction,
    multiply,
    write_block,
)
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.indices import simplify
from tunefarm.codegen.vector_math import fold_lanes
from tunefarm.ir.expressions import (
    Buffer,
    Const,
    Expr,
    Read,
    Var,
    equal,
    reinterpret,
    select,
    size_of,
    substitute,
)
from tunefarm.ir.statements import Body


def winograd_methods(problem: Contraction, cpu: Cpu, constants: Collection[Buffer]) -> Iterator[Method]:
    for plan in winograd_plans(problem, cpu, constants):
        yield Method(f"winograd{plan.size}", choose_blocking(plan, Settings()).cost, partial(_emit, plan))


def _emit(plan: Plan, body: Body, settings: Settings) -> None:
    cpu, blocking, dtype = plan.cpu, choose_blocking(plan, settings), plan.problem.dtype
    width = blocking.tile.vectors * plan.lanes
    reduced = [plan.channel, *(window.tap for window in plan.windows)]
    panels = Panels(plan.weights.inlined, plan.filter, reduced, dtype, 1, width, 1, plan.channel.extent)
    shape = (panels.column_blocks, plan.points, plan.channel.extent, width)
    panel_size = math.prod(shape[1:])
    weights = None
    if plan.constant is not None:
        weights = Buffer(plan.constant.name, dtype, (volume(plan.groups), *shape))
        body.take_packed(plan.constant, weights, partial(_transformed_constant, plan, panels))
    # Threads share the blocks, or the panels of the only block.
    by_blocks, by_panels = (cpu.threads > 1 and each for each in (blocking.count > 1, blocking.count == 1))
    spans = [
        min(n * each, axis.extent)
        for n, (axis, each) in zip(blocking.patches, plan.outputs.items(), strict=True)
    ]

    with body.loops([axis.extent for axis in plan.groups]) as group:
        point: Point = dict(zip(plan.groups, group, strict=True))
        start = at(flat_index(plan.groups), point) * math.prod(shape) if weights else Const(0)
        if weights is None and blocking.count > 1:
            weights = body.scratch(dtype, *shape, name="weights")
            with body.loop(panels.column_blocks, parallel=by_blocks) as panel:
                _transform_weights(body, plan, panels, point, panel, Read(weights, panel * panel_size))
        counts = [ceiling(axis.extent, span) for axis, span in zip(plan.outputs, spans, strict=True)]
        with body.loops(counts, parallel=by_blocks) as indices:
            local = [Var(axis.name, span) for axis, span in zip(plan.outputs, spans, strict=True)]
            for axis, index, inner in zip(plan.outputs, indices, local, strict=True):
                point[axis] = block_start(index, inner.extent, axis.extent) + inner
            image, inputs = _transform_inputs(body, plan, blocking, point, local, by_panels)
            with body.loop(panels.column_blocks, "panel", parallel=by_panels) as panel:
                if weights is None:
                    source = Read(body.scratch(dtype, panel_size, name="weights"), 0)
                    _transform_weights(body, plan, panels, point, panel, source)
                else:
                    source = Read(weights, start + panel * panel_size)
                sums = _multiply(body, plan, blocking, inputs, source, settings.prefetch > 0)
                results, is_spoiled = _transform_sums(body, plan, blocking, sums)
                with body.when(is_spoiled):
                    _sum_plainly(body, plan, image, source, results)
                _write_outputs(body, plan, panels, point, local, panel, results)


def _transformed_constant(plan: Plan, panels: Panels, array: Any) -> Any:
    values = panels.pack_constant(plan.groups, array)
    values = values.reshape(volume(plan.groups), -1, *panels.extents, panels.width)
    matrix: Any = np.ones((1, 1))
    for window in plan.windows:
        matrix = np.kron(matrix, transforms.weight_matrix(plan.size, window.tap.extent))
    lines = values.reshape(*values.shape[:3], -1, panels.width).astype("float64")
    return np.ascontiguousarray((matrix @ lines).swapaxes(2, 3), panels.dtype)


def _box_strides(extents: Sequence[int], unit: int) -> list[int]:
    return [unit * math.prod(extents[n + 1 :]) for n in range(len(extents))]


def _transform_weights(
    body: Body, plan: Plan, panels: Panels, point: Point, panel: Expr, target: Read
) -> None:
    lanes, width, taps = plan.lanes, panels.width, panels.extents[1:]
    packed = body.scratch(panels.dtype, panels.block_size, name="panel")
    if plan.filter.extent % width:
        with body.when(equal(panel, panels.column_blocks - 1)), body.loop(packed.size // lanes) as n:
            body.store(packed, n * lanes, Const(0, panels.dtype, lanes))
    panels.pack(body, plan.cpu, packed, {axis: point[axis] for axis in plan.groups}, panel, Const(0))
    matrices, sizes = [transforms.weight_matrix(plan.size, n) for n in taps], [plan.size] * len(taps)
    with body.loops([plan.channel.extent, width // lanes]) as (channel, n):
        source = Read(packed, channel * (math.prod(taps) * width) + n * lanes, lanes)
        result = Read(target.buffer, target.args[0] + channel * width + n * lanes, lanes)
        transforms.transform(
            body,
            lambda dimension, line: transforms.expand(body, matrices[dimension], line),
            (source, taps, _box_strides(taps, width)),
            (result, sizes, _box_strides(sizes, plan.channel.extent * width)),
        )


def _point_major(body: Body, plan: Plan, rows: int, columns: int, name: str) -> Buffer:
    """[point][row * column], where an odd number of lines keeps the points in different cache sets."""
    line = LINE_BYTES // size_of(plan.problem.dtype)
    return body.scratch(
        plan.problem.dtype, plan.points, (ceiling(rows * columns, line) | 1) * line, name=name
    )


def _pitch(plan: Plan) -> int:
    """The distance between the channels of two patches."""
    channels = Var("channel", round_up(plan.channel.extent, plan.lanes))
    return padded_layout([Var("patch", 2), channels], plan.problem.dtype)[1] // 2


def _transform_inputs(
    body: Body, plan: Plan, blocking: Blocking, point: Point, local: list[Var], parallel: bool
) -> tuple[Buffer, Buffer]:
    """The block's padded image with the channels last, and its patches transformed."""
    lanes, pitch, count = plan.lanes, _pitch(plan), len(plan.images)
    axes, source = local[:count], dict(point)
    conditions: Expr = Const(1, "bool")
    for window, inner, patches in zip(plan.windows, local[count:], blocking.patches[count:], strict=True):
        axes.append(axis := Var("input", patches * plan.outputs[window.position] + window.tap.extent - 1))
        source[window.coordinate] = substitute(point[window.position], {inner: axis})
        conditions &= axis < inner.extent + window.tap.extent - 1
    others = {w: index for w, index in plan.image.windows.items() if w not in source}
    value = substitute(substitute(plan.image.value, others), source)
    place = flat_index(axes) * pitch + plan.channel
    staged = body.scratch(value.dtype, *(axis.extent for axis in axes), pitch, name="staged")
    value = simplify(select(conditions, value, 0, lazy=True))
    fill(body, plan.cpu, [*axes, plan.channel], value, staged, place, pad=True, parallel=parallel)

    inputs = _point_major(body, plan, math.prod(blocking.patches), pitch, "inputs")
    strides = _box_strides([axis.extent for axis in axes], pitch)
    matrix, sizes = transforms.input_matrix(plan.size), [plan.size] * len(plan.windows)
    with (
        body.loops(blocking.patches, parallel=parallel) as patch,
        body.loop(ceiling(plan.channel.extent, lanes)) as n,
    ):
        corner = _dot(patch, [a * b for a, b in zip(plan.outputs.values(), strides, strict=True)])
        row = _dot(patch, _box_strides(blocking.patches, pitch))
        transforms.transform(
            body,
            lambda _, line: transforms.expand(body, matrix, line),
            (Read(staged, corner + n * lanes, lanes), sizes, strides[count:]),
            (Read(inputs, row + n * lanes, lanes), sizes, _box_strides(sizes, inputs.shape[1])),
        )
    return staged, inputs


def _dot(indices: Sequence[Expr], strides: Sequence[int]) -> Expr:
    return sum((index * each for index, each in zip(indices, strides, strict=True)), Const(0))


def _multiply(
    body: Body, plan: Plan, blocking: Blocking, inputs: Buffer, weights: Read, prefetches: bool
) -> Buffer:
    lanes, pitch, tile, rows = plan.lanes, _pitch(plan), blocking.tile, math.prod(blocking.patches)
    width, channels, tiles = tile.vectors * lanes, plan.channel.extent, ceiling(rows, tile.rows)
    sums = _point_major(body, plan, rows, width, "sums")
    product, loops = Product((plan.image, plan.weights)), [Reduction(Const(channels), 1, width)]
    with body.loop(plan.points, "point") as index:
        start = body.let(weights.args[0] + index * (channels * width))
        for number, top, count in even_chunks(body, rows, tile.rows):
            scalars = [Read(inputs, index * inputs.shape[1] + (top + r) * pitch) for r in range(count)]
            vectors = [Read(weights.buffer, start + n, lanes) for n in range(0, width, lanes)]
            size = channels * width
            lookahead = [
                Lookahead.share(weights.buffer, start + size, channels, size, number, tiles)
            ] * prefetches
            for r, row in enumerate(multiply(body, product, sums.dtype, scalars, vectors, loops, lookahead)):
                for n, total in enumerate(row):
                    body.store(sums, index * sums.shape[1] + top * width + (r * width + n * lanes), total)
    return sums


def _transform_sums(body: Body, plan: Plan, blocking: Blocking, sums: Buffer) -> tuple[Buffer, Expr]:
    """The block's outputs with the filters last, and whether any may not be finite."""
    lanes, count, outputs = plan.lanes, len(plan.images), list(plan.outputs.values())
    width, extents = (
        blocking.tile.vectors * lanes,
        [a * b for a, b in zip(blocking.patches, outputs, strict=True)],
    )
    results = body.scratch(sums.dtype, *extents, width, name="results")
    strides, sizes = results.strides[:-1], [plan.size] * len(plan.windows)
    seen = body.register(Const(0, sums.dtype, lanes))

    def step(dimension: int, line: Sequence[Expr]) -> list[Expr]:
        made = [body.let(each) for each in transforms.contract(body, outputs[count + dimension], line)]
        if dimension == len(sizes) - 1:
            body.assign(seen, seen + sum(made[1:], made[0]))
        return made

    with body.loops([*blocking.patches, width // lanes]) as (*patch, n):
        row = _dot(patch, _box_strides(blocking.patches, width))
        corner = _dot(patch, [a * b for a, b in zip(outputs, strides, strict=True)])
        transforms.transform(
            body,
            step,
            (Read(sums, row + n * lanes, lanes), sizes, _box_strides(sizes, sums.shape[1])),
            (Read(results, corner + n * lanes, lanes), outputs[count:], strides[count:]),
        )
    # TVM's simplifier takes no account of NaN, so the test is on the exponent's bits.
    limits = np.finfo(sums.dtype)
    bits = reinterpret(fold_lanes(body, seen, Expr.__add__), f"uint{limits.bits}")
    return results, equal((bits >> limits.nmant) & (2**limits.nexp - 1), 2**limits.nexp - 1)


def _sum_plainly(body: Body, plan: Plan, image: Buffer, transformed: Read, results: Buffer) -> None:
    """Only the transform of a constant is kept, so the weights are worked out from that."""
    lanes, channels, width = plan.lanes, plan.channel.extent, results.shape[-1]
    taps, sizes = [window.tap.extent for window in plan.windows], [plan.size] * len(plan.windows)
    weights = body.scratch(results.dtype, *taps, channels, width, name="taps")
    with body.loop(channels * width // lanes) as n:
        source = Read(transformed.buffer, transformed.args[0] + n * lanes, lanes)
        transforms.transform(
            body,
            lambda dimension, line: transforms.recover(taps[dimension], line),
            (source, sizes, _box_strides(sizes, channels * width)),
            (Read(weights, n * lanes, lanes), taps, weights.strides[:-2]),
        )
    steps = zip(weights.shape[:-1], image.strides[len(plan.images) :], weights.strides[:-1], strict=True)
    loops = [Reduction(Const(count), *each) for count, *each in steps]
    with body.loops([*results.shape[:-1], width // lanes]) as (*place, n):
        scalar, vector = Read(image, _dot(place, image.strides[:-1])), Read(weights, n * lanes, lanes)
        ((total,),) = multiply(
            body, Product((plan.image, plan.weights)), results.dtype, [scalar], [vector], loops
        )
        body.store(results, _dot(place, results.strides[:-1]) + n * lanes, total)


def _write_outputs(
    body: Body, plan: Plan, panels: Panels, point: Point, local: list[Var], panel: Expr, results: Buffer
) -> None:
    turn = first_step(plan.problem.place, plan.filter) != 1
    for _, columns in panels.walk(body, panel):
        column = Var("column", columns)
        source = Read(results, _dot(local, results.strides[:-1]) + column)
        moved = {**point, plan.filter: panel * panels.width + column}
        write_block(body, plan.cpu, plan.problem, [*local, column], moved, source, turn=turn)
