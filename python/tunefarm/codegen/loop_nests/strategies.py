"""Chooses the axis along which a nest's vectors run, and how threads share the nest."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from tunefarm.codegen import costs
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.loop_nests.any_order import emit_any_order, suits_any_order
from tunefarm.codegen.loop_nests.choices import Choices
from tunefarm.codegen.loop_nests.combiners import Combiner, find_combiner
from tunefarm.codegen.loop_nests.in_order import emit_in_order
from tunefarm.codegen.loop_nests.nests import Nest, with_simplest_axes
from tunefarm.codegen.loop_nests.transposes import emit_transposed, transpose_fits, transposed_axis
from tunefarm.codegen.loops import Blocking, cases, planned, shares
from tunefarm.ir.expressions import Expr, Op, Read, Var, nodes, reads
from tunefarm.ir.ranges import stride
from tunefarm.ir.sizes import Extent, ceiling, larger, round_up, typical
from tunefarm.ir.statements import Body

_EVEN = 1.15  # The largest share may be this many times the mean.


def emit_nest(body: Body, nest: Nest, cpu: Cpu, choices: Choices) -> None:
    nest = with_simplest_axes(nest)
    across = transposed_axis(nest)
    for is_transposed in (
        [False] if across is None else cases(body, transpose_fits(nest, across, cpu, choices))
    ):
        if across is not None and is_transposed:
            emit_transposed(body, nest, across, cpu, choices)
        else:
            _emit_vectors(body, nest, cpu, choices)


def _emit_vectors(body: Body, nest: Nest, cpu: Cpu, choices: Choices) -> None:
    combiner = _combiner(nest)
    possible = [*reversed(nest.axes), *(reversed(nest.reduced) if combiner else ())]
    axis = min(possible, key=lambda each: _cost(nest, each, cpu), default=None)
    if combiner and axis is not None and axis in nest.reduced:
        emit_any_order(body, nest, axis, combiner, cpu, choices)
    else:
        emit_in_order(body, nest, axis, cpu, choices)


def _combiner(nest: Nest) -> Combiner | None:
    may_reorder = nest.reduced and suits_any_order(nest)
    return find_combiner(nest.values, nest.accumulators, nest.initial) if may_reorder else None


def _cost(nest: Nest, axis: Var, cpu: Cpu) -> float:
    """Roughly the operations for each element, with vectors along this axis."""
    full = cpu.lanes(nest.widest_type)
    lanes = min(full, planned(axis.extent))
    if not nest.accumulators and stride(nest.offset, axis) == 1 and len(nest.axes) > 1:
        lanes = max(lanes, full // 2)  # Several short rows share a vector.

    def moving(offset: Expr) -> float:
        step = stride(offset, axis)
        return (
            abs(step)
            if isinstance(step, int) and abs(step) <= costs.LARGEST_SHUFFLED_STRIDE
            else costs.LANE_MOVE * lanes
        )

    arithmetic = 1 + sum(node.op is Op.MATH for node in nodes(*nest.values)) * costs.MATH
    each_step = (arithmetic + sum(moving(read.offset) for read in reads(*nest.values, *nest.kept_at))) / lanes
    if axis in nest.reduced:
        return each_step + costs.FOLD / nest.steps
    return each_step + (1 / lanes if stride(nest.offset, axis) == 1 else 4) / nest.steps


def emit_shared_nest(body: Body, nest: Nest, cpu: Cpu, choices: Choices) -> None:
    """Each thread takes a slice of the outermost axis that can be shared evenly."""
    nest = with_simplest_axes(nest)
    lanes, threads = cpu.lanes(nest.widest_type), cpu.threads

    def unit(axis: Var) -> int:
        return (
            lanes
            if axis in (*nest.axes[-1:], *nest.reduced[-1:]) and planned(axis.extent) >= 4 * lanes
            else 1
        )

    def share(axis: Var) -> int:
        return min(round_up(ceiling(typical(axis.extent), threads), unit(axis)), typical(axis.extent))

    def waste(axis: Var) -> float:
        return max(share(axis) * threads / max(typical(axis.extent), 1), _EVEN)

    def tasks(axis: Var) -> Iterator[tuple[Expr, Expr, Extent]]:
        return shares(body, axis.extent, share(axis), threads, unit(axis))

    def is_read_across(axis: Var) -> bool:
        return _cost(nest, axis, cpu) < _cost(nest, nest.reduced[-1], cpu)

    axis = min(nest.axes, key=waste, default=None)
    combiner = _combiner(nest)
    has_few_outputs = nest.steps > 64 * nest.points and nest.points < 4 * lanes * threads
    if combiner and has_few_outputs and (axis is None or waste(axis) > _EVEN or is_read_across(axis)):
        axis = min(nest.reduced, key=waste)
        count = Blocking(
            axis.extent, share(axis) if isinstance(axis.extent, int) else axis.extent, unit(axis), threads
        ).count
        _emit_partial_totals(body, nest, axis, Var("task", count), tasks(axis), combiner, cpu, choices)
    elif axis is None:
        emit_nest(body, nest, cpu, choices)
    else:
        for _, start, count in tasks(axis):
            emit_nest(body, nest.sliced(axis, start, count), cpu, choices)


def _emit_partial_totals(
    body: Body,
    nest: Nest,
    axis: Var,
    tasks: Var,
    parts: Iterator[tuple[Expr, Expr, Extent]],
    combiner: Combiner,
    cpu: Cpu,
    choices: Choices,
) -> None:
    """For few outputs with many terms: each thread reduces some of the terms."""
    apart = reduce(larger, (output.size for output in nest.outputs)) + 64  # No two threads write to one line.
    partial = tuple(body.scratch(output.dtype, tasks.extent, apart) for output in nest.outputs)
    for task, start, count in parts:
        own = replace(nest, outputs=partial, offset=task * apart + nest.offset, initial=combiner.starts)
        emit_nest(body, own.sliced(axis, start, count), cpu, choices)
    terms = [Read(buffer, tasks * apart + nest.offset) for buffer in partial]
    joining = replace(nest, values=tuple(combiner.combine(nest.accumulators, terms)), reduced=(tasks,))
    emit_nest(body, joining.with_indices({}, {tasks: (tasks,)}), cpu, choices)
