"""Scans, such as cumulative sums. Each line is computed in its written order, and several side by side."""

from dataclasses import replace

from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.indices import simplify, stride
from tunefarm.codegen.loop_nests.choices import Choices
from tunefarm.codegen.loop_nests.nests import Nest, for_blocks, in_block, nest_of
from tunefarm.codegen.loop_nests.strategies import emit_nest
from tunefarm.codegen.vectorize import vectorize
from tunefarm.ir.dataflow import Stage
from tunefarm.ir.expressions import Const, Expr, Read, Var, substitute
from tunefarm.ir.statements import Body

_CHAINS = 4  # Lines that hide the latency of each other's additions.


def emit_scan(body: Body, stage: Stage, cpu: Cpu, choices: Choices, threads: int) -> None:
    assert stage.running is not None
    nest, running = nest_of(stage), stage.running
    is_across = (stride(nest.offset, running) or 0) >= _CHAINS
    emit = _emit_slices if is_across else _emit_lines
    shared = next((axis for axis in nest.axes if axis is not running), None)
    if threads == 1 or shared is None:
        emit(body, nest, running, cpu, choices)
        return
    size = -(-shared.extent // threads)
    with body.loop(-(-shared.extent // size), parallel=True) as task:

        def emit_share(start: Expr, count: int) -> None:
            emit(body, nest.sliced(shared, start, count), running, cpu, choices)

        in_block(body, task, shared.extent, size, emit_share)


def _emit_slices(body: Body, nest: Nest, running: Var, cpu: Cpu, choices: Choices) -> None:
    """Each slice across the running axis is element-wise work on the slice before."""
    outer = nest.axes[: nest.axes.index(running)]
    before = Read(nest.outputs[0], substitute(nest.offset, {running: running - 1}))
    values = (substitute(nest.values[0], {nest.accumulators[0]: before}),)
    later = Nest(nest.outputs, nest.offset, nest.axes, values)
    fixed: dict[Var, tuple[Var, ...]] = dict.fromkeys((*outer, running), ())
    with body.loops([axis.extent for axis in outer]) as point:
        place = dict(zip(outer, point, strict=True))
        first = replace(later, values=nest.initial).with_indices({**place, running: Const(0)}, fixed)
        emit_nest(body, first, cpu, choices)
        with body.loop(running.extent - 1) as step:
            emit_nest(body, later.with_indices({**place, running: step + 1}, fixed), cpu, choices)


def _emit_lines(body: Body, nest: Nest, running: Var, cpu: Cpu, choices: Choices) -> None:
    *outer, line = [axis for axis in nest.axes if axis is not running] or [Var("line", 1)]

    def stored(value: Expr, place: dict[Var, Expr], known: dict[Expr, Expr]) -> Expr:
        result = body.let(vectorize(body, substitute(value, place), Var("lane", 1), cpu, known))
        body.store(nest.outputs[0], simplify(substitute(nest.offset, place)), result)
        return result

    with body.loops([axis.extent for axis in outer]) as point:

        def emit(start: Expr, count: int) -> None:
            places = [{**dict(zip(outer, point, strict=True)), line: start + n} for n in range(count)]
            totals = [body.register(stored(nest.initial[0], {**at, running: Const(0)}, {})) for at in places]
            with body.loop(running.extent - 1) as step:
                for at, total in zip(places, totals, strict=True):
                    known: dict[Expr, Expr] = {nest.accumulators[0]: total}
                    body.assign(total, stored(nest.values[0], {**at, running: step + 1}, known))

        for_blocks(body, line.extent, choices.scaled("row_scale", _CHAINS), emit)
