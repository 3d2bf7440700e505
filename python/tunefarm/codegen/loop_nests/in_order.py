"""Vectors along an axis of the output. Each lane does what the plain loops would, in the same order.

This serves element-wise work, reductions of columns, and pooling.

for each point of the other axes:
    for each tile of the vector axis:            # several vectors, then single ones, then the tail
        totals = initial
        for each point of the reduced axes:      # small windows are unrolled
            totals = values(totals)
        store totals
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tunefarm.codegen import costs
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.loop_nests.choices import Choices
from tunefarm.codegen.loop_nests.nests import Nest, store_result, vector_lanes, vector_step
from tunefarm.codegen.loop_nests.rewriting import is_costly
from tunefarm.codegen.loops import chunks, power_of_two_below, remainder, unrolled_chunks, volume
from tunefarm.codegen.vectorize import vectorize_all
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Const, Expr, Op, Point, Read, Var
from tunefarm.ir.ranges import Linear, at, linear, stride
from tunefarm.ir.sizes import Extent, Size, fixed, most, typical
from tunefarm.ir.statements import Body

_LARGEST_UNROLLED_WINDOW = 9
_LONGEST_UNROLLED_AXIS = 16
_WIDEST_EDGE = 32
_MOST_LANES = 256


def emit_in_order(body: Body, nest: Nest, axis: Var | None, cpu: Cpu, choices: Choices) -> None:
    if axis is None:
        _emit_tile(body, nest, {}, Var("lane", 1), cpu)
        return
    lanes = vector_lanes(nest, cpu, choices)
    is_long = is_costly(*nest.values) or 1 < nest.steps <= _LONGEST_UNROLLED_AXIS**2
    read_bytes = nest.points * nest.steps * ir.size_of(nest.widest_type)
    # LLVM reorders a tile's loads and stores, and memory beyond the cache is quickest when taken in order.
    is_streamed = not (is_long or nest.accumulators) and read_bytes > cpu.l2_bytes // 2
    vectors = 1 if is_streamed else 2 if is_long and cpu.registers < 32 else 4
    width = lanes * choices.scaled("vector_scale", vectors)
    is_tall = (
        nest.steps > 4 * costs.STREAMS and typical(axis.extent) > width and read_bytes > cpu.l2_bytes // 2
    )
    if is_tall and not _edges(nest, axis):
        _emit_in_layers(body, nest, axis, lanes, width, cpu, choices)
    elif (outer := _axis_to_join(nest, axis, lanes)) is not None:
        _emit_short_rows(body, nest, outer, axis, lanes, cpu)
    else:
        _emit_rows(body, nest, axis, lanes, width, cpu)


def _tiles(extent: int, lanes: int, width: int, overlap: bool) -> Iterator[tuple[int, int, int]]:
    """(start, width, how many) of runs of tiles. With `overlap`, the last may redo some elements."""
    lanes = min(lanes, power_of_two_below(extent))
    whole = extent // lanes * lanes
    if whole >= width:
        yield 0, width, whole // width
    yield from ((start, size, 1) for start, size in _pieces(whole - whole % width, whole, width))
    if (rest := extent - whole) and overlap:
        yield extent - (last := power_of_two_below(2 * rest - 1)), last, 1
    else:
        yield from ((start, size, 1) for start, size in _pieces(whole, extent, width))


def _pieces(start: int, end: int, widest: int) -> Iterator[tuple[int, int]]:
    """(start, width). LLVM carries a vector from block to block lane by lane, unless it has 2 ** n lanes."""
    while start < end:
        yield start, (width := power_of_two_below(min(end - start, widest)))
        start += width


def _edges(nest: Nest, axis: Var) -> list[tuple[float, float]]:
    """The short ranges of the axis in which a condition changes, as at the border of a padded image."""
    found = []
    for node in ir.nodes(*nest.values):
        if node.op in (*ir.COMPARISONS, Op.MIN, Op.MAX) and node.args[0].dtype == ir.INDEX:
            difference = node.args[0] - node.args[1]
            if isinstance(slope := stride(difference, axis), int) and slope:
                ends = linear(difference).plus(Linear({axis: slope}), -1).bounds()
                low, high = sorted(-end / slope for end in ends)
                if high - low <= _WIDEST_EDGE:
                    found.append((low, high))
    return found


def _emit_rows(
    body: Body, nest: Nest, axis: Var, lanes: int, width: int, cpu: Cpu, *, overlap: bool = True
) -> None:
    with body.over([each for each in nest.axes if each is not axis]) as point:
        if isinstance(axis.extent, int):
            tiles = _fixed_tiles(body, _tiles(axis.extent, lanes, width, overlap), _edges(nest, axis))
        else:
            tiles = _run_time_tiles(body, axis.extent, min(lanes, power_of_two_below(width)), width)
        for start, count in tiles:
            lane = Var("lane", count)
            _emit_tile(body, nest, {**point, axis: start + lane}, lane, cpu)


def _fixed_tiles(
    body: Body, runs: Iterator[tuple[int, int, int]], edges: list[tuple[float, float]]
) -> Iterator[tuple[Expr, Extent]]:
    """Tiles on an edge are written out one by one, so that their conditions are settled here."""
    for start, width, count in runs:
        on_edge = {
            tile
            for low, high in edges
            for tile in range(math.floor((low - start) / width), math.floor((high - start) / width) + 1)
        }
        cuts = {0, count} | {each for tile in on_edge for each in (tile, tile + 1) if 0 < each < count}
        for first, end in itertools.pairwise(sorted(cuts)):
            with body.loop(end - first) as tile:
                yield (tile + first) * width + start, width


def _run_time_tiles(body: Body, extent: Extent, lanes: int, width: int) -> Iterator[tuple[Expr, Extent]]:
    if most(extent) >= width:
        with body.loop(extent // width) as tile:
            yield tile * width, width
    done = extent // width * width
    if most(extent % width) >= lanes:
        with body.loop(extent % width // lanes) as tile:
            yield tile * lanes + done, lanes
    yield from remainder(body, extent, lanes)


def _axis_to_join(nest: Nest, axis: Var, lanes: int) -> Var | None:
    """The next axis of the output, if rows are so short that a vector should hold several."""
    if (
        nest.accumulators
        or isinstance(axis.extent, Size)
        or axis.extent >= min(lanes, 16)
        or stride(nest.offset, axis) != 1
    ):
        return None
    compared = ir.variables(
        *(
            node
            for node in ir.nodes(*nest.values)
            if node.op in ir.COMPARISONS and node.args[0].dtype == ir.INDEX
        )
    )
    following = (each for each in nest.axes if stride(nest.offset, each) == axis.extent)
    return next((each for each in following if each not in compared), None)


def _emit_short_rows(body: Body, nest: Nest, outer: Var, inner: Var, lanes: int, cpu: Cpu) -> None:
    length = fixed(inner.extent)
    rows = min(lanes // math.gcd(lanes, length), power_of_two_below(_MOST_LANES / length))
    with body.over([each for each in nest.axes if each not in (outer, inner)]) as point:
        for start, count in unrolled_chunks(body, outer.extent, rows):
            for first, width in _pieces(0, count * length, 4 * lanes):
                lane = Var("lane", width)
                place: Point = {outer: start + (lane + first) // length, inner: (lane + first) % length}
                _emit_tile(body, nest, {**point, **place}, lane, cpu)


def _emit_in_layers(
    body: Body, nest: Nest, axis: Var, lanes: int, width: int, cpu: Cpu, choices: Choices
) -> None:
    """Reads a few whole rows at a time, and keeps the totals in the output between them."""
    filling = Nest(nest.outputs, nest.offset, nest.axes, nest.initial)
    _emit_rows(body, filling, axis, lanes, width, cpu)
    going_on = replace(nest, initial=tuple(Read(output, nest.offset) for output in nest.outputs))
    *slower, fastest = nest.reduced
    with body.over(slower) as step:
        inner = going_on.with_indices(step, dict.fromkeys(slower, ()))
        for start, count in chunks(body, fastest.extent, choices.scaled("depth_scale", costs.STREAMS)):
            _emit_rows(body, inner.sliced(fastest, start, count), axis, lanes, width, cpu, overlap=False)


def _unrolled_axes(nest: Nest) -> Sequence[Var]:
    """A small window, or else the last axis of one with conditions, which unrolling settles."""
    if (
        len(nest.reduced) > 1
        and isinstance(steps := volume(nest.reduced), int)
        and steps <= _LARGEST_UNROLLED_WINDOW
    ):
        return nest.reduced
    has_conditions = any(node.op in ir.CHOICES and len(nest.outputs) == 1 for node in ir.nodes(*nest.values))
    longest = _LONGEST_UNROLLED_AXIS if has_conditions else 4
    return [axis for axis in nest.reduced[-1:] if isinstance(axis.extent, int) and axis.extent <= longest]


def _emit_tile(body: Body, nest: Nest, place: Point, lane: Var, cpu: Cpu) -> None:
    if nest.accumulators:
        starts = vectorize_all(body, [ir.substitute(each, place) for each in nest.initial], lane, cpu)
        registers = [body.register(each) for each in starts]
        unrolled = _unrolled_axes(nest)
        with body.loops([each.extent for each in nest.reduced if each not in unrolled]) as step:
            totals: Sequence[Expr] = registers
            for rest in itertools.product(*(range(fixed(each.extent)) for each in unrolled)):
                tap: Point = dict(zip(nest.reduced, (*step, *map(Const, rest)), strict=True))
                known: dict[Expr, Expr] = dict(zip(nest.accumulators, totals, strict=True))
                totals = vector_step(body, nest, nest.values, place | tap, lane, cpu, known)
            for register, total in zip(registers, totals, strict=True):
                body.assign(register, total)
        results: Sequence[Expr] = registers
    else:
        results = vector_step(body, nest, nest.values, place, lane, cpu)
    for output, result in zip(nest.outputs, results, strict=True):
        store_result(body, output, at(nest.offset, place), lane, result)
