"""Chooses the axis along which a nest's vectors run, and how threads share the nest."""

from dataclasses import replace

from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.indices import stride
from tunefarm.codegen.loop_nests.any_order import emit_any_order, suits_any_order
from tunefarm.codegen.loop_nests.choices import Choices
from tunefarm.codegen.loop_nests.combiners import Combiner, find_combiner
from tunefarm.codegen.loop_nests.in_order import emit_in_order
from tunefarm.codegen.loop_nests.nests import Nest, in_block, with_simplest_axes
from tunefarm.codegen.loop_nests.transposes import emit_transposed, transposed_axis
from tunefarm.codegen.vectorize import LARGEST_SHUFFLED_STRIDE, reads
from tunefarm.ir.expressions import Expr, Read, Var, nodes
from tunefarm.ir.statements import Body

_FOLD_COST = 8  # Of combining one row's lanes, in vector operations.
_EVEN = 1.15  # The largest share may be this many times the mean.


def emit_nest(body: Body, nest: Nest, cpu: Cpu, choices: Choices) -> None:
    nest = with_simplest_axes(nest)
    if (across := transposed_axis(nest)) is not None:
        emit_transposed(body, nest, across, cpu, choices)
        return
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
    lanes = min(full, axis.extent)
    if not nest.accumulators and stride(nest.offset, axis) == 1 and len(nest.axes) > 1:
        lanes = max(lanes, full // 2)  # Several short rows share a vector.

    def moving(offset: Expr) -> float:
        step = stride(offset, axis)
        return 2 * lanes if step is None or abs(step) > LARGEST_SHUFFLED_STRIDE else abs(step)

    arithmetic = 1 + sum(getattr(node, "name", "") == "math" for node in nodes(*nest.values)) * 10
    each_step = (
        arithmetic + sum(moving(read.args[0]) for read in reads(*nest.values, *nest.kept_at))
    ) / lanes
    if axis in nest.reduced:
        return each_step + _FOLD_COST / nest.steps
    return each_step + (1 / lanes if stride(nest.offset, axis) == 1 else 4) / nest.steps


def emit_shared_nest(body: Body, nest: Nest, cpu: Cpu, choices: Choices) -> None:
    """Each thread takes a slice of the outermost axis that can be shared evenly."""
    nest = with_simplest_axes(nest)
    lanes, threads = cpu.lanes(nest.widest_type), cpu.threads

    def share(axis: Var) -> int:
        unit = lanes if axis in (*nest.axes[-1:], *nest.reduced[-1:]) and axis.extent >= 4 * lanes else 1
        return min(-(-axis.extent // (threads * unit)) * unit, axis.extent)

    def waste(axis: Var) -> float:
        return max(share(axis) * threads / axis.extent, _EVEN)

    def is_read_across(axis: Var) -> bool:
        return _cost(nest, axis, cpu) < _cost(nest, nest.reduced[-1], cpu)

    axis = min(nest.axes, key=waste, default=None)
    combiner = _combiner(nest)
    has_few_outputs = nest.steps > 64 * nest.points and nest.points < 4 * lanes * threads
    if combiner and has_few_outputs and (axis is None or waste(axis) > _EVEN or is_read_across(axis)):
        axis = min(nest.reduced, key=waste)
        _emit_partial_totals(body, nest, axis, share(axis), combiner, cpu, choices)
        return
    if axis is None:
        emit_nest(body, nest, cpu, choices)
        return
    shared, size = axis, share(axis)
    with body.loop(-(-shared.extent // size), parallel=True) as task:

        def emit(start: Expr, count: int) -> None:
            emit_nest(body, nest.sliced(shared, start, count), cpu, choices)

        in_block(body, task, shared.extent, size, emit)


def _emit_partial_totals(
    body: Body, nest: Nest, axis: Var, size: int, combiner: Combiner, cpu: Cpu, choices: Choices
) -> None:
    """For few outputs with many terms: each thread reduces some of the terms."""
    tasks = Var("task", -(-axis.extent // size))
    apart = max(output.size for output in nest.outputs) + 64  # No two threads write to one cache line.
    partial = tuple(body.scratch(output.dtype, tasks.extent, apart) for output in nest.outputs)
    with body.loop(tasks.extent, parallel=True) as task:
        own = replace(nest, outputs=partial, offset=task * apart + nest.offset, initial=combiner.starts)
        in_block(
            body,
            task,
            axis.extent,
            size,
            lambda *part: emit_nest(body, own.sliced(axis, *part), cpu, choices),
        )
    terms = [Read(buffer, tasks * apart + nest.offset) for buffer in partial]
    joining = replace(nest, values=tuple(combiner.combine(nest.accumulators, terms)), reduced=(tasks,))
    emit_nest(body, joining.with_indices({}, {tasks: (tasks,)}), cpu, choices)
