"""Convolutions of stride one by Winograd's method: transform, multiply matrices, transform back.

The error is a few times that of the plain sum, and is relative to the largest input of a patch. An infinity
or a NaN spoils its whole patch of outputs.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tunefarm.schedules.contractions import transforms
from tunefarm.schedules.contractions.axes import (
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
from tunefarm.schedules.contractions.constants import sole_constant
from tunefarm.schedules.contractions.filling import fill
from tunefarm.schedules.contractions.methods import Method, Settings
from tunefarm.schedules.contractions.panels import Panels
from tunefarm.schedules.contractions.products import Product
from tunefarm.schedules.contractions.recognition import Contraction, Operand
from tunefarm.schedules.contractions.staging import LINE_BYTES, padded_layout
from tunefarm.schedules.contractions.tiles import (
    Lookahead,
    Reduction,
    Tile,
    multiply,
    tile_shapes,
    write_block,
)
from tunefarm.schedules.cpu import Cpu
from tunefarm.schedules.indices import linear, simplify
from tunefarm.schedules.vectorize import reads
from tunefarm.tvm_api.expressions import (
    Buffer,
    Const,
    Expr,
    Read,
    Var,
    equal,
    is_float,
    select,
    size_of,
    substitute,
)
from tunefarm.tvm_api.statements import Body

MOST_PATCHES = 128


@dataclass(frozen=True)
class _Window:
    """The image's `coordinate` is `position + tap`."""

    coordinate: Expr
    position: Var
    tap: Var


@dataclass(frozen=True)
class _Plan:
    """A patch has `size` inputs along each window. Only the image has `images`; the weights have `groups`."""

    cpu: Cpu
    problem: Contraction
    image: Operand
    weights: Operand
    windows: list[_Window]
    images: list[Var]
    groups: list[Var]
    channel: Var
    filter: Var
    size: int
    constant: Buffer | None

    @property
    def lanes(self) -> int:
        return self.cpu.lanes(self.problem.dtype)

    @property
    def points(self) -> int:
        return int(self.size ** len(self.windows))

    @property
    def outputs(self) -> dict[Var, int]:
        """The extent of a patch's outputs along each axis."""
        return dict.fromkeys(self.images, 1) | {
            w.position: self.size - w.tap.extent + 1 for w in self.windows
        }


@dataclass(frozen=True)
class _Blocking:
    """`patches` are how many a block has along each axis of `outputs`."""

    patches: tuple[int, ...]
    count: int
    tile: Tile
    cost: float


def winograd_methods(problem: Contraction, cpu: Cpu, constants: Collection[Buffer]) -> Iterator[Method]:
    weights, image = sorted(problem.operands, key=lambda operand: len(operand.windows))
    windows = []
    for coordinate, index in image.windows.items():
        terms = {axis: n for axis, n in linear(index).terms.items() if isinstance(axis, Var)}
        positions, taps = (
            [axis for axis in among if axis in terms] for among in (problem.axes, problem.reduced)
        )
        if (
            len(positions) == len(taps) == 1
            and set(terms.values()) == {1}
            and positions[0] not in weights.axes
        ):
            windows.append(_Window(coordinate, positions[0], taps[0]))
    windows.sort(key=lambda window: problem.axes.index(window.position))
    channels = [axis for axis in problem.reduced if all(axis is not window.tap for window in windows)]
    filters = [axis for axis in problem.axes if axis not in image.axes and axis in weights.axes]
    if not (is_float(problem.dtype) and windows and filters and len(channels) == 1) or weights.windows:
        return
    if any(window.tap not in weights.axes for window in windows):
        return
    images = [a for a in problem.axes if a not in weights.axes and all(a is not w.position for w in windows)]
    groups = [axis for axis in problem.axes if axis in weights.axes and axis is not filters[-1]]
    constant = sole_constant(
        weights.value, set(constants) - {r.buffer for r in reads(image.value, problem.result)}
    )
    for size in transforms.SIZES:
        if all(window.tap.extent < size for window in windows) and size ** len(windows) <= 64:
            plan = _Plan(
                cpu,
                problem,
                image,
                weights,
                windows,
                images,
                groups,
                channels[0],
                filters[-1],
                size,
                constant,
            )
            yield Method(f"winograd{size}", _blocking(plan, Settings()).cost, partial(_emit, plan))


def _blocking(plan: _Plan, settings: Settings) -> _Blocking:
    cpu, channels, vectors = plan.cpu, plan.channel.extent, ceiling(plan.filter.extent, plan.lanes)
    totals = [ceiling(axis.extent, each) for axis, each in plan.outputs.items()]
    options = [sorted({ceiling(total, n) for n in range(1, total + 1)}) for total in totals]
    weights = plan.points * channels * vectors
    is_far = weights * cpu.vector_bytes > cpu.l2_bytes // 2
    fetch = (
        (10 if weights * cpu.vector_bytes > 4 * cpu.l2_bytes else 5 * is_far) * cpu.vector_bytes / LINE_BYTES
    )
    found = []
    for patches in itertools.product(*([n for n in each if n <= MOST_PATCHES] for each in options)):
        if (rows := math.prod(patches)) > MOST_PATCHES:
            continue
        count = math.prod(map(ceiling, totals, patches))
        # Every panel is whole here, so a tile that does not divide the filters wastes work.
        tiles = [
            Tile(t.rows, t.vectors, t.cost * round_up(vectors, t.vectors) / vectors)
            for t in tile_shapes(cpu, rows, vectors)
        ]
        tile = settings.ranked(sorted(tiles, key=lambda tile: tile.cost))
        products = plan.points * (tile.cost * channels + 2 * rows * vectors)
        moved = rows * plan.points * (ceiling(channels, plan.lanes) + vectors)
        held = rows * plan.points * (channels + tile.vectors * plan.lanes) * size_of(plan.problem.dtype)
        spill = max(1 - cpu.l2_bytes * settings.height / 200 / held, 0)
        each = (
            max(products, fetch * weights) + fetch * weights / 4 + moved * (6 + 10 * spill + 2 / patches[-1])
        )
        rounds = round_up(count, cpu.threads) if count > 1 else 1
        found.append(
            _Blocking(
                patches,
                count,
                tile,
                volume(plan.groups) * (rounds * each + (8 * weights if plan.constant is None else 0)),
            )
        )
    return min(found, key=lambda each: each.cost)


def _emit(plan: _Plan, body: Body, settings: Settings) -> None:
    cpu, blocking, dtype = plan.cpu, _blocking(plan, settings), plan.problem.dtype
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
            inputs = _transform_inputs(body, plan, blocking, point, local, by_panels)
            with body.loop(panels.column_blocks, "panel", parallel=by_panels) as panel:
                if weights is None:
                    source = Read(body.scratch(dtype, panel_size, name="weights"), 0)
                    _transform_weights(body, plan, panels, point, panel, source)
                else:
                    source = Read(weights, start + panel * panel_size)
                sums = _multiply(body, plan, blocking, inputs, source, settings.prefetch > 0)
                _write_outputs(body, plan, blocking, panels, point, local, panel, sums)


def _transformed_constant(plan: _Plan, panels: Panels, array: Any) -> Any:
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
    body: Body, plan: _Plan, panels: Panels, point: Point, panel: Expr, target: Read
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


def _point_major(body: Body, plan: _Plan, rows: int, columns: int, name: str) -> Buffer:
    """[point][row * column], where an odd number of lines keeps the points in different cache sets."""
    line = LINE_BYTES // size_of(plan.problem.dtype)
    return body.scratch(
        plan.problem.dtype, plan.points, (ceiling(rows * columns, line) | 1) * line, name=name
    )


def _pitch(plan: _Plan) -> int:
    """The distance between the channels of two patches."""
    channels = Var("channel", round_up(plan.channel.extent, plan.lanes))
    return padded_layout([Var("patch", 2), channels], plan.problem.dtype)[1] // 2


def _transform_inputs(
    body: Body, plan: _Plan, blocking: _Blocking, point: Point, local: list[Var], parallel: bool
) -> Buffer:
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
    staged = body.scratch(value.dtype, volume(axes) * pitch, name="staged")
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
    return inputs


def _dot(indices: Sequence[Expr], strides: Sequence[int]) -> Expr:
    return sum((index * each for index, each in zip(indices, strides, strict=True)), Const(0))


def _multiply(
    body: Body, plan: _Plan, blocking: _Blocking, inputs: Buffer, weights: Read, prefetches: bool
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
            ahead = start + channels * width + number * (channels * ceiling(width, tiles))
            lookahead = Lookahead(weights.buffer, ahead, tiles) if prefetches else None
            for r, row in enumerate(multiply(body, product, sums.dtype, scalars, vectors, loops, lookahead)):
                for n, total in enumerate(row):
                    body.store(sums, index * sums.shape[1] + top * width + (r * width + n * lanes), total)
    return sums


def _write_outputs(
    body: Body,
    plan: _Plan,
    blocking: _Blocking,
    panels: Panels,
    point: Point,
    local: list[Var],
    panel: Expr,
    sums: Buffer,
) -> None:
    lanes, width, count, outputs = plan.lanes, panels.width, len(plan.images), list(plan.outputs.values())
    extents = [a * b for a, b in zip(blocking.patches, outputs, strict=True)]
    results = body.scratch(sums.dtype, *extents, width, name="results")
    strides, sizes = _box_strides(extents, width), [plan.size] * len(plan.windows)
    with body.loops([*blocking.patches, width // lanes]) as (*patch, n):
        row = _dot(patch, _box_strides(blocking.patches, width))
        corner = _dot(patch, [a * b for a, b in zip(outputs, strides, strict=True)])
        transforms.transform(
            body,
            lambda dimension, line: transforms.contract(body, outputs[count + dimension], line),
            (Read(sums, row + n * lanes, lanes), sizes, _box_strides(sizes, sums.shape[1])),
            (Read(results, corner + n * lanes, lanes), outputs[count:], strides[count:]),
        )
    turn = first_step(plan.problem.place, plan.filter) != 1
    for _, columns in panels.walk(body, panel):
        column = Var("column", columns)
        source, moved = (
            Read(results, _dot(local, strides) + column),
            {**point, plan.filter: panel * width + column},
        )
        write_block(body, plan.cpu, plan.problem, [*local, column], moved, source, turn=turn)
