"""Scans, such as cumulative sums. Each line is computed in its written order, and several side by side.

for each few lines:                              # or one slice of whole vectors across the running axis
    for each step of the running axis:
        total[line] = output[line, step] = values(total[line])
"""

from dataclasses import replace

from tunefarm.codegen import costs
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.loop_nests.choices import Choices
from tunefarm.codegen.loop_nests.nests import Nest, nest_of
from tunefarm.codegen.loop_nests.strategies import emit_nest
from tunefarm.codegen.loops import first_step, shares, unrolled_chunks
from tunefarm.codegen.vectorize import vectorize
from tunefarm.ir.dataflow import Stage
from tunefarm.ir.expressions import Const, Expr, Point, Read, Var, substitute
from tunefarm.ir.ranges import at
from tunefarm.ir.sizes import ceiling, typical
from tunefarm.ir.statements import Body


def emit_scan(body: Body, stage: Stage, cpu: Cpu, choices: Choices, threads: int) -> None:
    assert stage.running is not None
    nest, running = nest_of(stage), stage.running
    is_across = (first_step(nest.offset, running) or 0) >= costs.SCAN_CHAINS
    emit = _emit_slices if is_across else _emit_lines
    shared = next((axis for axis in nest.axes if axis is not running), None)
    if threads == 1 or shared is None:
        emit(body, nest, running, cpu, choices)
        return
    for _, start, count in shares(body, shared.extent, ceiling(typical(shared.extent), threads), threads):
        emit(body, nest.sliced(shared, start, count), running, cpu, choices)


def _emit_slices(body: Body, nest: Nest, running: Var, cpu: Cpu, choices: Choices) -> None:
    """Each slice across the running axis is element-wise work on the slice before."""
    outer = nest.axes[: nest.axes.index(running)]
    before = Read(nest.outputs[0], substitute(nest.offset, {running: running - 1}))
    values = (substitute(nest.values[0], {nest.accumulators[0]: before}),)
    later = Nest(nest.outputs, nest.offset, nest.axes, values)
    gone: dict[Var, tuple[Var, ...]] = dict.fromkeys((*outer, running), ())
    with body.over(outer) as place:
        first = replace(later, values=nest.initial).with_indices({**place, running: Const(0)}, gone)
        emit_nest(body, first, cpu, choices)
        with body.loop(running.extent - 1) as step:
            emit_nest(body, later.with_indices({**place, running: step + 1}, gone), cpu, choices)


def _emit_lines(body: Body, nest: Nest, running: Var, cpu: Cpu, choices: Choices) -> None:
    *outer, line = [axis for axis in nest.axes if axis is not running] or [Var("line", 1)]

    def stored(value: Expr, place: Point, known: Point) -> Expr:
        result = body.let(vectorize(body, substitute(value, place), Var("lane", 1), cpu, known))
        body.store(nest.outputs[0], at(nest.offset, place), result)
        return result

    with body.over(outer) as point:
        for start, count in unrolled_chunks(
            body, line.extent, choices.scaled("row_scale", costs.SCAN_CHAINS)
        ):
            places = [{**point, line: start + n} for n in range(count)]
            totals = [body.register(stored(nest.initial[0], {**p, running: Const(0)}, {})) for p in places]
            with body.loop(running.extent - 1) as step:
                for place, total in zip(places, totals, strict=True):
                    value = stored(
                        nest.values[0], {**place, running: step + 1}, {nest.accumulators[0]: total}
                    )
                    body.assign(total, value)
