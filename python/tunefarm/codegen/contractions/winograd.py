"""Convolutions of stride one by Winograd's method: transform, multiply matrices, transform back.

The error is a few times that of the plain sum, and is relative to the largest input of a patch. An infinity
or a NaN would spoil its whole patch of outputs, so a block that has one is done again with plain sums.

for each block of patches:                       # threads share these, or the panels of the only one
    transform the inputs
    for each panel of NR filters:
        for each point of a patch:
            GEMM: patches x channels x NR
        transform the sums back, and store them
"""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tunefarm.codegen import costs
from tunefarm.codegen.contractions import transforms
from tunefarm.codegen.contractions.filling import fill
from tunefarm.codegen.contractions.methods import Method, Settings
from tunefarm.codegen.contractions.panels import Panels
from tunefarm.codegen.contractions.patches import (
    PatchBlocks,
    PatchedConv,
    choose_blocking,
    cuts_for,
    patched_convs,
)
from tunefarm.codegen.contractions.products import Product
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.staging import padded_layout
from tunefarm.codegen.contractions.tiles import Lookahead, Reduction, multiply, write_block
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.loops import even_chunks, first_step, flat_index, volume, work
from tunefarm.codegen.vectors import sum_is_not_finite
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Buffer, Const, Expr, Point, Read, Var
from tunefarm.ir.ranges import at, simplify
from tunefarm.ir.sizes import Extent, ceiling, fixed, most, product, round_up, typical
from tunefarm.ir.statements import Body, Packing


def winograd_methods(problem: Contraction, cpu: Cpu, constants: Collection[Buffer]) -> Iterator[Method]:
    for conv in patched_convs(problem, cpu, constants):
        cost = choose_blocking(conv, Settings()).cost
        yield Method(f"winograd{conv.size}", cost, partial(_emit, conv), conv.constant is not None)


def _emit(conv: PatchedConv, body: Body, settings: Settings) -> None:
    cpu, blocking, dtype = conv.cpu, choose_blocking(conv, settings, most), conv.problem.dtype
    width = blocking.tile.vectors * conv.lanes
    reduced = [conv.channel, *(window.tap for window in conv.windows)]
    panels = Panels(conv.weights.inlined, conv.filter, reduced, dtype, 1, width, 1, conv.channel.extent)
    shape = (panels.column_blocks, conv.points, conv.channel.extent, width)
    panel_size = product(shape[1:])
    weights = None
    if conv.constant is not None:
        weights = Buffer(conv.constant.name, dtype, (volume(conv.groups), *shape))
        emit, convert = (
            partial(_transform_all, conv, panels, weights),
            partial(_transformed_constant, conv, panels),
        )
        body.take_packed(conv.constant, Packing(weights, emit, convert))
    # Threads share the blocks, or the panels of the only block.
    cuts = cuts_for(conv, blocking)
    count = product(cut.count for cut in cuts)
    by_blocks, by_panels = (cpu.threads > 1 and each for each in (typical(count) > 1, typical(count) <= 1))

    with body.over(conv.groups) as point:
        start = at(flat_index(conv.groups), point) * product(shape) if weights else Const(0)
        if weights is None and count != 1:
            weights = body.scratch(dtype, *shape, name="weights")
            with body.loop(panels.column_blocks, parallel=by_blocks) as panel:
                _transform_weights(body, conv, panels, point, panel, Read(weights, panel * panel_size))
        with body.loops([cut.count for cut in cuts], parallel=by_blocks) as indices:
            local = []
            for axis, cut, index in zip(conv.outputs, cuts, indices, strict=True):
                first, extent = cut.block(body, index)
                local.append(Var(axis.name, extent))
                point[axis] = first + local[-1]
            patches = [
                ceiling(axis.extent, each) for axis, each in zip(local, conv.outputs.values(), strict=True)
            ]
            image, inputs = _transform_inputs(body, conv, blocking, patches, point, local, by_panels)
            with body.loop(panels.column_blocks, "panel", parallel=by_panels) as panel:
                if weights is None:
                    source = Read(body.scratch(dtype, panel_size, name="weights"), 0)
                    _transform_weights(body, conv, panels, point, panel, source)
                else:
                    source = Read(weights, start + panel * panel_size)
                sums = _multiply(
                    body, conv, blocking, product(patches), inputs, source, settings.prefetch > 0
                )
                results, is_spoiled = _transform_sums(body, conv, width, patches, sums)
                with body.when(is_spoiled):
                    _sum_plainly(body, conv, image, source, results)
                _write_outputs(body, conv, panels, point, local, panel, results)


def _transform_all(conv: PatchedConv, panels: Panels, weights: Buffer, body: Body) -> None:
    with body.over(conv.groups) as point, body.loop(panels.column_blocks) as panel:
        start = ir.dot([at(flat_index(conv.groups), point), panel], weights.strides[:2])
        _transform_weights(body, conv, panels, point, panel, Read(weights, start))


def _transformed_constant(conv: PatchedConv, panels: Panels, array: Any) -> Any:
    values = panels.pack_constant(conv.groups, array)
    values = values.reshape(work(conv.groups), -1, *map(fixed, panels.extents), panels.nr)
    matrix: Any = np.ones((1, 1))
    for window in conv.windows:
        matrix = np.kron(matrix, transforms.weight_matrix(conv.size, window.taps))
    lines = values.reshape(*values.shape[:3], -1, panels.nr).astype("float64")
    return np.ascontiguousarray((matrix @ lines).swapaxes(2, 3), panels.dtype)


def _transform_weights(
    body: Body, conv: PatchedConv, panels: Panels, point: Point, panel: Expr, target: Read
) -> None:
    lanes, width, taps = conv.lanes, panels.nr, [window.taps for window in conv.windows]
    packed = body.scratch(panels.dtype, panels.block_size, name="panel")
    if conv.filter.extent % width != 0:
        with body.when(ir.equal(panel, panels.column_blocks - 1)), body.loop(packed.size // lanes) as n:
            body.store(packed, n * lanes, Const(0, panels.dtype, lanes))
    panels.pack(body, conv.cpu, packed, {axis: point[axis] for axis in conv.groups}, panel, Const(0))
    matrices, sizes = [transforms.weight_matrix(conv.size, n) for n in taps], [conv.size] * len(taps)
    with body.loops([conv.channel.extent, width // lanes]) as (channel, n):
        source = Read(packed, channel * (math.prod(taps) * width) + n * lanes, lanes)
        result = Read(target.buffer, target.offset + channel * width + n * lanes, lanes)
        transforms.transform(
            body,
            lambda dimension, line: transforms.spread(body, matrices[dimension], line),
            (source, taps, ir.row_major(taps, width)),
            (result, sizes, ir.row_major(sizes, conv.channel.extent * width)),
        )


def _point_major(body: Body, conv: PatchedConv, rows: int, columns: int, name: str) -> Buffer:
    """[point][row * column], where an odd number of lines keeps the points in different cache sets."""
    line = costs.LINE_BYTES // ir.size_of(conv.problem.dtype)
    return body.scratch(
        conv.problem.dtype, conv.points, (ceiling(rows * columns, line) | 1) * line, name=name
    )


def _pitch(conv: PatchedConv) -> int:
    """The distance between the channels of two patches."""
    channels = Var("channel", round_up(conv.channel.extent, conv.lanes))
    return fixed(padded_layout([Var("patch", 2), channels], conv.problem.dtype)[1]) // 2


def _transform_inputs(
    body: Body,
    conv: PatchedConv,
    blocking: PatchBlocks,
    patches: list[Extent],
    point: Point,
    local: list[Var],
    parallel: bool,
) -> tuple[Buffer, Buffer]:
    """The block's padded image with the channels last, and its patches transformed."""
    lanes, pitch, count = conv.lanes, _pitch(conv), len(conv.images)
    axes, source = local[:count], dict(point)
    conditions: Expr = Const(1, "bool")
    for window, inner, n_patches in zip(conv.windows, local[count:], patches[count:], strict=True):
        axes.append(axis := Var("input", n_patches * conv.outputs[window.position] + window.taps - 1))
        source[window.coordinate] = ir.substitute(point[window.position], {inner: axis})
        conditions &= axis < inner.extent + window.taps - 1
    others = {w: index for w, index in conv.image.windows.items() if w not in source}
    value = ir.substitute(ir.substitute(conv.image.value, others), source)
    place = flat_index(axes) * pitch + conv.channel
    staged = body.scratch(value.dtype, *(axis.extent for axis in axes), pitch, name="staged")
    value = simplify(ir.select(conditions, value, 0, lazy=True))
    fill(body, conv.cpu, [*axes, conv.channel], value, staged, place, pad=True, parallel=parallel)

    inputs = _point_major(body, conv, math.prod(blocking.patches), pitch, "inputs")
    strides = ir.row_major([axis.extent for axis in axes], pitch)
    matrix, sizes = transforms.input_matrix(conv.size), [conv.size] * len(conv.windows)
    with (
        body.loops(patches, parallel=parallel) as patch,
        body.loop(ceiling(conv.channel.extent, lanes)) as n,
    ):
        corner = ir.dot(patch, [a * b for a, b in zip(conv.outputs.values(), strides, strict=True)])
        row = ir.dot(patch, ir.row_major(patches, pitch))
        transforms.transform(
            body,
            lambda _, line: transforms.spread(body, matrix, line),
            (Read(staged, corner + n * lanes, lanes), sizes, strides[count:]),
            (Read(inputs, row + n * lanes, lanes), sizes, ir.row_major(sizes, inputs.shape[1])),
        )
    return staged, inputs


def _multiply(
    body: Body,
    conv: PatchedConv,
    blocking: PatchBlocks,
    rows: Extent,
    inputs: Buffer,
    weights: Read,
    prefetches: bool,
) -> Buffer:
    lanes, pitch, tile = conv.lanes, _pitch(conv), blocking.tile
    width, channels, tiles = tile.vectors * lanes, conv.channel.extent, ceiling(rows, tile.mr)
    sums = _point_major(body, conv, math.prod(blocking.patches), width, "sums")
    step, loops = Product((conv.image, conv.weights)), [Reduction(ir.as_index(channels), 1, width)]
    with body.loop(conv.points, "point") as index:
        start = body.let(weights.offset + index * (channels * width))
        for number, top, count in even_chunks(body, rows, tile.mr):
            scalars = [Read(inputs, index * inputs.shape[1] + (top + r) * pitch) for r in range(count)]
            vectors = [Read(weights.buffer, start + n, lanes) for n in range(0, width, lanes)]
            size = channels * width
            lookahead = [
                Lookahead.share(weights.buffer, start + size, channels, size, number, tiles)
            ] * prefetches
            for r, row in enumerate(multiply(body, step, sums.dtype, scalars, vectors, loops, lookahead)):
                for n, total in enumerate(row):
                    body.store(sums, index * sums.shape[1] + top * width + (r * width + n * lanes), total)
    return sums


def _transform_sums(
    body: Body, conv: PatchedConv, width: int, patches: list[Extent], sums: Buffer
) -> tuple[Buffer, Expr]:
    """The block's outputs with the filters last, and whether any may not be finite."""
    lanes, count, outputs = conv.lanes, len(conv.images), list(conv.outputs.values())
    extents = [a * b for a, b in zip(patches, outputs, strict=True)]
    results = body.scratch(sums.dtype, *extents, width, name="results")
    strides, sizes = results.strides[:-1], [conv.size] * len(conv.windows)
    seen = body.register(Const(0, sums.dtype, lanes))

    def step(dimension: int, line: Sequence[Expr]) -> list[Expr]:
        made = [body.let(each) for each in transforms.contract(body, outputs[count + dimension], line)]
        if dimension == len(sizes) - 1:
            body.assign(seen, seen + sum(made[1:], made[0]))
        return made

    with body.loops([*patches, width // lanes]) as (*patch, n):
        row = ir.dot(patch, ir.row_major(patches, width))
        corner = ir.dot(patch, [a * b for a, b in zip(outputs, strides, strict=True)])
        transforms.transform(
            body,
            step,
            (Read(sums, row + n * lanes, lanes), sizes, ir.row_major(sizes, sums.shape[1])),
            (Read(results, corner + n * lanes, lanes), outputs[count:], strides[count:]),
        )
    return results, sum_is_not_finite(body, seen)


def _sum_plainly(body: Body, conv: PatchedConv, image: Buffer, transformed: Read, results: Buffer) -> None:
    """Only the transform of a constant is kept, so the weights are worked out from that."""
    lanes, channels, width = conv.lanes, conv.channel.extent, results.shape[-1]
    taps, sizes = [window.taps for window in conv.windows], [conv.size] * len(conv.windows)
    weights = body.scratch(results.dtype, *taps, channels, width, name="taps")
    with body.loop(channels * width // lanes) as n:
        source = Read(transformed.buffer, transformed.offset + n * lanes, lanes)
        transforms.transform(
            body,
            lambda dimension, line: transforms.recover(taps[dimension], line),
            (source, sizes, ir.row_major(sizes, channels * width)),
            (Read(weights, n * lanes, lanes), taps, weights.strides[:-2]),
        )
    steps = zip(weights.shape[:-1], image.strides[len(conv.images) :], weights.strides[:-1], strict=True)
    loops = [Reduction(ir.as_index(count), *each) for count, *each in steps]
    with body.loops([*results.shape[:-1], width // lanes]) as (*place, n):
        scalar, vector = Read(image, ir.dot(place, image.strides[:-1])), Read(weights, n * lanes, lanes)
        ((total,),) = multiply(
            body, Product((conv.image, conv.weights)), results.dtype, [scalar], [vector], loops
        )
        body.store(results, ir.dot(place, results.strides[:-1]) + n * lanes, total)


def _write_outputs(
    body: Body,
    conv: PatchedConv,
    panels: Panels,
    point: Point,
    local: list[Var],
    panel: Expr,
    results: Buffer,
) -> None:
    transposed = first_step(conv.problem.place, conv.filter) != 1
    for _, columns in panels.walk(body, panel):
        column = Var("column", columns)
        source = Read(results, ir.dot(local, results.strides[:-1]) + column)
        moved = {**point, conv.filter: panel * panels.nr + column}
        write_block(body, conv.cpu, conv.problem, [*local, column], moved, source, transposed=transposed)
