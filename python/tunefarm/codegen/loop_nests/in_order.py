"""Vectors along an axis of the output. Each lane does what the plain loops would, in the same order.

This serves element-wise work, reductions of columns, and pooling.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.indices import Linear, linear, simplify, stride
from tunefarm.codegen.loop_nests.choices import Choices
from tunefarm.codegen.loop_nests.nests import Nest, for_blocks, power_of_two_below
from tunefarm.codegen.loop_nests.rewriting import is_costly
from tunefarm.codegen.loop_nests.vectors import store_lanes, vector_lanes, vector_step
from tunefarm.codegen.vectorize import vectorize_all
from tunefarm.ir.expressions import (
    COMPARISONS,
    INDEX,
    Const,
    Expr,
    Read,
    Var,
    is_op,
    nodes,
    size_of,
    substitute,
    variables,
)
from tunefarm.ir.statements import Body

_LARGEST_UNROLLED_WINDOW = 9
_LONGEST_UNROLLED_AXIS = 16
_WIDEST_EDGE = 32
_MOST_LANES = 256
_DEPTH = 8  # Rows that are read side by side. Hardware prefetchers follow that many.


def emit_in_order(body: Body, nest: Nest, axis: Var | None, cpu: Cpu, choices: Choices) -> None:
    if axis is None:
        _emit_tile(body, nest, {}, Var("lane", 1), cpu)
        return
    lanes = vector_lanes(nest, cpu, choices)
    is_long = is_costly(*nest.values) or 1 < nest.steps <= _LONGEST_UNROLLED_AXIS**2
    read_bytes = nest.points * nest.steps * size_of(nest.widest_type)
    # LLVM reorders a tile's loads and stores, and memory beyond the cache is quickest when taken in order.
    is_streamed = not (is_long or nest.accumulators) and read_bytes > cpu.l2_bytes // 2
    vectors = 1 if is_streamed else 2 if is_long and cpu.registers < 32 else 4
    width = lanes * choices.scaled("vector_scale", vectors)
    is_tall = nest.steps > 4 * _DEPTH and axis.extent > width and read_bytes > cpu.l2_bytes // 2
    if is_tall and not _edges(nest, axis):
        _emit_in_layers(body, nest, axis, lanes, width, cpu, choices)
    elif (outer := _axis_to_join(nest, axis, lanes)) is not None:
        _emit_short_rows(body, nest, outer, axis, lanes, cpu)
    else:
        _emit_rows(body, nest, axis, _tiles(axis.extent, lanes, width, overlap=True), cpu)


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
    for node in nodes(*nest.values):
        if is_op(node, *COMPARISONS, "min", "max") and node.args[0].dtype == INDEX:
            difference = node.args[0] - node.args[1]
            if slope := stride(difference, axis):
                ends = linear(difference).plus(Linear({axis: slope}), -1).bounds()
                low, high = sorted(-end / slope for end in ends)
                if high - low <= _WIDEST_EDGE:
                    found.append((low, high))
    return found


def _emit_rows(body: Body, nest: Nest, axis: Var, runs: Iterator[tuple[int, int, int]], cpu: Cpu) -> None:
    """Tiles on an edge are written out one by one, so that their conditions are settled here."""
    edges = _edges(nest, axis)
    others = [each for each in nest.axes if each is not axis]
    with body.loops([each.extent for each in others]) as point:
        for start, width, count in runs:
            on_edge = {
                tile
                for low, high in edges
                for tile in range(math.floor((low - start) / width), math.floor((high - start) / width) + 1)
            }
            cuts = {0, count} | {each for tile in on_edge for each in (tile, tile + 1) if 0 < each < count}
            for first, end in itertools.pairwise(sorted(cuts)):
                with body.loop(end - first) as tile:
                    lane = Var("lane", width)
                    place = {
                        **dict(zip(others, point, strict=True)),
                        axis: (tile + first) * width + start + lane,
                    }
                    _emit_tile(body, nest, place, lane, cpu)


def _axis_to_join(nest: Nest, axis: Var, lanes: int) -> Var | None:
    """The next axis of the output, if rows are so short that a vector should hold several."""
    if nest.accumulators or axis.extent >= min(lanes, 16) or stride(nest.offset, axis) != 1:
        return None
    compared = variables(
        *(node for node in nodes(*nest.values) if is_op(node, *COMPARISONS) and node.args[0].dtype == INDEX)
    )
    following = (each for each in nest.axes if stride(nest.offset, each) == axis.extent)
    return next((each for each in following if each not in compared), None)


def _emit_short_rows(body: Body, nest: Nest, outer: Var, inner: Var, lanes: int, cpu: Cpu) -> None:
    rows = min(lanes // math.gcd(lanes, inner.extent), power_of_two_below(_MOST_LANES / inner.extent))
    others = [each for each in nest.axes if each not in (outer, inner)]
    with body.loops([each.extent for each in others]) as point:

        def emit(start: Expr, count: int) -> None:
            for first, width in _pieces(0, count * inner.extent, 4 * lanes):
                lane = Var("lane", width)
                place = {outer: start + (lane + first) // inner.extent, inner: (lane + first) % inner.extent}
                _emit_tile(body, nest, {**dict(zip(others, point, strict=True)), **place}, lane, cpu)

        for_blocks(body, outer.extent, rows, emit)


def _emit_in_layers(
    body: Body, nest: Nest, axis: Var, lanes: int, width: int, cpu: Cpu, choices: Choices
) -> None:
    """Reads a few whole rows at a time, and keeps the totals in the output between them."""
    filling = Nest(nest.outputs, nest.offset, nest.axes, nest.initial)
    _emit_rows(body, filling, axis, _tiles(axis.extent, lanes, width, overlap=True), cpu)
    going_on = replace(nest, initial=tuple(Read(output, nest.offset) for output in nest.outputs))
    *slower, fastest = nest.reduced
    with body.loops([each.extent for each in slower]) as step:
        inner = going_on.with_indices(dict(zip(slower, step, strict=True)), dict.fromkeys(slower, ()))

        def emit(start: Expr, count: int) -> None:
            layer = inner.sliced(fastest, start, count)
            _emit_rows(body, layer, axis, _tiles(axis.extent, lanes, width, overlap=False), cpu)

        for_blocks(body, fastest.extent, choices.scaled("depth_scale", _DEPTH), emit)


def _unrolled_axes(nest: Nest) -> Sequence[Var]:
    """A small window, or else the last axis of one with conditions, which unrolling settles."""
    if len(nest.reduced) > 1 and nest.steps <= _LARGEST_UNROLLED_WINDOW:
        return nest.reduced
    has_conditions = any(
        is_op(node, "if", "select") and len(nest.outputs) == 1 for node in nodes(*nest.values)
    )
    longest = _LONGEST_UNROLLED_AXIS if has_conditions else 4
    return [axis for axis in nest.reduced[-1:] if axis.extent <= longest]


def _emit_tile(body: Body, nest: Nest, place: Mapping[Var, Expr], lane: Var, cpu: Cpu) -> None:
    if nest.accumulators:
        starts = vectorize_all(body, [substitute(each, place) for each in nest.initial], lane, cpu)
        registers = [body.register(each) for each in starts]
        unrolled = _unrolled_axes(nest)
        with body.loops([each.extent for each in nest.reduced if each not in unrolled]) as step:
            totals: Sequence[Expr] = registers
            for rest in itertools.product(*(range(each.extent) for each in unrolled)):
                at = dict(zip(nest.reduced, (*step, *map(Const, rest)), strict=True))
                known: dict[Expr, Expr] = dict(zip(nest.accumulators, totals, strict=True))
                totals = vector_step(body, nest, nest.values, {**place, **at}, lane, cpu, known)
            for register, total in zip(registers, totals, strict=True):
                body.assign(register, total)
        results: Sequence[Expr] = registers
    else:
        results = vector_step(body, nest, nest.values, place, lane, cpu)
    for output, result in zip(nest.outputs, results, strict=True):
        store_lanes(body, output, simplify(substitute(nest.offset, place)), lane, result)
