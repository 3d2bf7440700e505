"""Transposed convolutions, whose image has zeros between its elements.

With a step of s, the outputs s apart form a phase, and each phase meets the image with every s-th weight.
So the phases are further filters of a smaller, dense convolution, whose sums are then interleaved.

sums[phase, filter, position] = a dense convolution, by any other method
for each output: store sums[output % s, filter, output // s]

A window that is no multiple of s gains weights of zero, which would spread an infinity or a NaN beyond it.
Where the sums hold one, the outputs are computed as they were written.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from tunefarm.codegen import costs
from tunefarm.codegen.contractions.direct import direct_methods
from tunefarm.codegen.contractions.filling import fill
from tunefarm.codegen.contractions.methods import Method, Settings
from tunefarm.codegen.contractions.operands import Operand
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.loops import first_step, flat_index, unflatten, volume, work
from tunefarm.codegen.vectors import sum_is_not_finite
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Buffer, Const, Expr, Op, Point, Read, Var
from tunefarm.ir.ranges import at, linear
from tunefarm.ir.sizes import ceiling
from tunefarm.ir.statements import Body

LARGEST_STEP = 32


@dataclass(frozen=True)
class _Spread:
    """The image is zero unless `window % step == offset`. The window is `position` plus or minus `tap`."""

    window: Var
    position: Var
    tap: Var
    is_flipped: bool
    step: int
    offset: int


def phase_methods(
    problem: Contraction,
    cpu: Cpu,
    constants: Collection[Buffer],
    dense_methods: Callable[[Contraction, Collection[Buffer]], Iterable[Method]],
) -> Iterator[Method]:
    weights, image = sorted(problem.operands, key=lambda operand: len(operand.windows))
    spreads = [each for each in _spreads(problem, image) if each.position not in weights.axes]
    if not spreads or weights.windows:
        return
    dense, sums = _dense(problem, image, weights, spreads)
    interleaving = (costs.COPY + 1) * work(problem.axes) / cpu.lanes(problem.dtype)
    may_spread = ir.is_float(problem.dtype) and any(n.tap.extent % n.step != 0 for n in spreads)

    def interleave(body: Body) -> None:
        axes = sorted(problem.axes, key=lambda axis: -abs(first_step(problem.place, axis) or 0))
        value = ir.substitute(problem.result, {problem.total: sums})
        fill(body, cpu, axes, value, problem.output, problem.place, parallel=True)

    def emit(method: Method, body: Body, settings: Settings) -> None:
        body.allocate(dense.output)
        method.emit(body, settings)
        if not may_spread:
            interleave(body)
            return
        with body.when(sum_is_not_finite(body, _total(body, dense.output, cpu.lanes(problem.dtype)))):
            next(direct_methods(problem, cpu)).emit(body, Settings())
        with body.otherwise():
            interleave(body)

    for method in dense_methods(dense, () if may_spread else constants):
        yield replace(
            method, name=f"phases_{method.name}", cost=method.cost + interleaving, emit=partial(emit, method)
        )


def _total(body: Body, buffer: Buffer, lanes: int) -> Expr:
    """A vector to which every element has been added."""
    total, whole = body.register(Const(0, buffer.dtype, lanes)), buffer.size // lanes
    with body.loop(whole) as n:
        body.assign(total, total + Read(buffer, n * lanes, lanes))
    with body.loop(buffer.size - whole * lanes) as n:
        body.assign(total, total + ir.broadcast(Read(buffer, n + whole * lanes), lanes))
    return total


def _spreads(problem: Contraction, image: Operand) -> Iterator[_Spread]:
    divisors = [node.args[1] for node in ir.nodes(image.value) if node.op in (Op.FLOORMOD, Op.MOD)]
    steps = {each.value for each in divisors if isinstance(each, Const) and 1 < each.value <= LARGEST_STEP}
    for window in (each for each in image.coordinates if each in image.windows):
        terms = linear(image.index(window)).terms
        positions, taps = ([a for a in among if a in terms] for among in (problem.axes, problem.reduced))
        if [terms[each] for each in positions] != [1] or [terms[each] for each in taps] not in ([1], [-1]):
            continue
        for step in sorted(steps, reverse=True):
            whole = Var("whole", ceiling(window.extent, step)) * step
            live = [n for n in range(step) if not _is_zero(at(image.value, {window: whole + n}))]
            if len(live) == 1:
                yield _Spread(window, positions[0], taps[0], terms[taps[0]] == -1, step, live[0])
                break


def _is_zero(value: Expr) -> bool:
    if value.op in ir.CHOICES:
        return all(map(_is_zero, value.args[1:]))
    return _is_zero(value.args[0]) if value.op is Op.CAST else isinstance(value, Const) and value.value == 0


def _dense(
    problem: Contraction, image: Operand, weights: Operand, spreads: list[_Spread]
) -> tuple[Contraction, Read]:
    """The dense convolution, and where it leaves the sum for each point of the problem."""
    phases = [Var("phase", each.step) for each in spreads]
    filters = [axis for axis in problem.axes if axis in weights.axes and axis not in image.axes][-1:]
    joined = [*phases, *filters] if filters == [problem.axes[-1]] else [*filters, *phases]
    column = Var("filter", volume(joined))
    renamed = dict.fromkeys(filters, column)
    source: Point = {}  # The problem's variables in terms of the new ones.
    back: Point = {}
    windows = dict(image.windows)
    in_image: Expr = Const(1, "bool")
    in_weights = in_image
    for each, phase in zip(spreads, phases, strict=True):
        step, shift = each.step, each.step - 1 - each.offset
        position = renamed[each.position] = Var("position", ceiling(each.position.extent + shift, step))
        tap = renamed[each.tap] = Var("tap", ceiling(each.tap.extent, step))
        back |= {position: (each.position + shift) // step, phase: (each.position + shift) % step}
        del windows[each.window]
        renamed[each.window] = position
        if tap.extent != 1:
            renamed[each.window] = Var("window", position.extent + tap.extent - 1)
            windows[renamed[each.window]] = position + tap
        source[each.window] = renamed[each.window] * step + each.offset
        index = tap * step + (step - 1 - phase)
        source[each.tap] = each.tap.extent - 1 - index if each.is_flipped else index
        in_image &= source[each.window] < each.window.extent
        in_weights &= index < each.tap.extent

    def moved(operand: Operand, is_inside: Expr, windows: Point) -> Operand:
        value = ir.select(is_inside, ir.substitute(operand.value, source), 0, lazy=True)
        value = at(value, {**unflatten(column, joined), **units})
        order = [renamed.get(each, each) for each in operand.coordinates]
        kept = [each for each in dict.fromkeys([*order, column]) if each in ir.variables(value)]
        return Operand(value, tuple(kept), windows)

    units: Point = {each: Const(0) for each in renamed.values() if each.extent == 1}
    axes = [renamed.get(axis, axis) for axis in problem.axes]
    if not filters:
        axes.insert(min(problem.axes.index(each.position) for each in spreads), column)
    axes = [axis for axis in axes if axis not in units]
    reduced = [renamed.get(axis, axis) for axis in problem.reduced]
    reduced = [axis for axis in reduced if axis not in units] or reduced[:1]
    sums = Buffer("phases", problem.dtype, (volume(axes),))
    operands = moved(image, in_image, windows), moved(weights, in_weights, {})
    total = problem.total
    dense = Contraction(tuple(axes), tuple(reduced), operands, total, total, sums, flat_index(axes))
    return dense, Read(sums, at(dense.place, {**back, column: ir.substitute(flat_index(joined), back)}))
