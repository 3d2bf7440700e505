"""Finds the contractions of a program, each with the element-wise work before and after it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tunefarm.codegen.contractions.operands import Operand, inline, is_window, read_operand, window_indices
from tunefarm.codegen.loops import divisions, merge_axes, point_at, split_divided, work
from tunefarm.ir import expressions as ir
from tunefarm.ir.dataflow import Program, Stage, element
from tunefarm.ir.expressions import Buffer, Const, Expr, Load, Op, Point, Var
from tunefarm.ir.ranges import at, exact_range, may_fault, simplify

MOST_FACTORS = 6


@dataclass(frozen=True, eq=False)
class Contraction:
    """At each point of `axes`, `output[place] = result`, where `total` sums the operands' product."""

    axes: tuple[Var, ...]
    reduced: tuple[Var, ...]
    operands: tuple[Operand, Operand]
    total: Var
    result: Expr
    output: Buffer
    place: Expr

    @property
    def dtype(self) -> str:
        return self.total.dtype

    @property
    def products(self) -> int:
        """At the typical sizes."""
        return work((*self.axes, *self.reduced))


@dataclass(frozen=True, eq=False)
class Fused:
    """The contraction takes the place of `last`, and does the work of `absorbed` as well."""

    contraction: Contraction
    last: Stage
    absorbed: frozenset[Stage]


def find_contractions(program: Program) -> list[Fused]:
    """Element-wise stages that are not in `absorbed` may be repeated inside a contraction."""
    factors = {stage: pair for stage in program.stages if (pair := _two_factors(program, stage))}
    epilogues: dict[Stage, list[Stage]] = {}
    for stage in reversed(factors):
        epilogues[stage] = _epilogue(program, stage, {each for taken in epilogues.values() for each in taken})
    taken = {each for stages in epilogues.values() for each in stages}
    inlined = _inlinable(program, taken, {*factors, *taken})
    found = []
    for stage, pair in factors.items():
        contraction = _contraction(stage, pair, epilogues[stage], inlined)
        stages = [stage, *epilogues[stage]]
        found.append(Fused(contraction, stages[-1], frozenset(stages)))
    return found


def _is_elementwise(stage: Stage) -> bool:
    return not stage.is_reduction and len(stage.outputs) == 1


def _inlinable(program: Program, taken: set[Stage], fused: set[Stage]) -> dict[Buffer, Stage]:
    """Element-wise temporaries, except those that finish another reduction, where they cost nothing."""
    found: dict[Buffer, Stage] = {}
    for stage in program.stages:
        if _is_elementwise(stage) and stage not in taken and stage.outputs[0] not in program.parameters:
            sources = [program.writer(each) for each in stage.inputs if each not in found]
            if all(each is None or each in fused for each in sources):
                found[stage.outputs[0]] = stage
    return found


def _factors(value: Expr) -> list[Expr]:
    if value.op is Op.MUL:
        return [each for arg in value.args for each in _factors(arg)]
    if value.op is Op.CAST and _commutes_with_product(value):
        return [ir.cast(each, value.dtype) for each in _factors(value.args[0])]
    return [value]


def _padded_factors(value: Expr, reduced: Sequence[Var]) -> list[Expr]:
    """A product that is skipped where a window leaves the image is a product with a padded image."""
    if value.op in ir.CHOICES:
        condition, then, otherwise = value.args
        if then == Const(0, value.dtype):
            condition, then, otherwise = ~condition, otherwise, then
        factors = _factors(then)
        images = [each for each in factors if window_indices(each, reduced)]
        others = [each for each in factors if each not in images]
        if (
            otherwise == Const(0, value.dtype)
            and len(images) == 1
            and set(ir.variables(condition)) <= set(ir.variables(*images))
            and not any(may_fault(each) for each in others)
        ):
            return [ir.select(condition, images[0], 0, lazy=True), *others]
    return _factors(value)


def _commutes_with_product(widened: Expr) -> bool:
    """Whether a cast of a product is the product of casts, but for rounding less."""
    inner = widened.args[0]
    if inner.op is not Op.MUL or ir.BITS[inner.dtype] > ir.BITS[widened.dtype]:
        return False
    if ir.is_float(inner.dtype) or ir.is_float(widened.dtype):
        return ir.is_float(inner.dtype) and ir.is_float(widened.dtype)
    return exact_range(inner) is not None


def _two_factors(program: Program, stage: Stage) -> tuple[Expr, Expr] | None:
    """The summand as two factors, of which one at least is used by several sums."""
    if len(stage.accumulators) != 1 or not stage.reduced or (update := stage.values[0]).op is not Op.ADD:
        return None
    (total,) = stage.accumulators
    summand = update.args[update.args[0] is total]
    if total not in update.args or ir.uses(summand, total) or total.dtype == "bool":
        return None
    writer = program.writer(summand.buffer) if isinstance(summand, Load) else None
    if writer is not None and _is_elementwise(writer) and writer.outputs[0] not in program.parameters:
        summand = writer.at(summand.args)
    factors = [
        ir.cast(each, _arithmetic_type(total.dtype)) for each in _padded_factors(summand, stage.reduced)
    ]
    if len(factors) > MOST_FACTORS:
        return None
    pairs = []
    for picks in itertools.product((True, False), repeat=len(factors) - 1):
        sides = [[f for f, pick in zip(factors, (True, *picks), strict=True) if pick == s] for s in (1, 0)]
        if all(any(ir.loads(each) and ir.uses(each, *stage.reduced) for each in side) for side in sides):
            pairs.append([math.prod(side[1:], start=side[0]) for side in sides])
    if not pairs:
        return None
    a, b = min(pairs, key=lambda pair: sum(work(ir.variables(each)) for each in pair))
    spatial = [set(ir.variables(each)) - set(stage.reduced) for each in (a, b)]
    is_shared = spatial[0] != spatial[1] and set(stage.reduced) <= set(ir.variables(a, b))
    return (a, b) if is_shared else None


def _arithmetic_type(dtype: str) -> str:
    """Narrow integers wrap around as the low bits of int32 do."""
    if ir.is_float(dtype):
        return dtype if dtype == "float64" else "float32"
    return "int32" if ir.BITS[dtype] <= 32 else "uint64"


def _epilogue(program: Program, stage: Stage, taken: set[Stage]) -> list[Stage]:
    """The longest run of stages that turns each sum into one element, and is all that needs the sums."""
    best: list[Stage] = []
    run: dict[Buffer, Stage] = {}
    (sums,) = stage.outputs
    for each in program.stages[program.stages.index(stage) + 1 :]:
        if {sums, *run}.isdisjoint(each.inputs):
            continue
        if each in taken or not _is_elementwise(each) or any(b in program.parameters for b in (sums, *run)):
            break
        is_closed = all(
            reader in (*run.values(), each) for b in (sums, *run) for reader in program.readers(b)
        )
        if is_closed and _consumer_point(stage, each, inline(each.values[0], run)) is not None:
            best = [*run.values(), each]
        run[each.outputs[0]] = each
    return best


def _consumer_point(stage: Stage, consumer: Stage, value: Expr) -> Point | None:
    """Where the consumer uses the sum at the stage's axes, if it only reshapes and permutes them."""
    (sums,) = stage.outputs
    offsets = {simplify(each.offset) for each in ir.loads(value) if each.buffer is sums}
    if len(offsets) != 1 or consumer.outputs[0].size != sums.size:
        return None
    offset = offsets.pop()
    pieces: dict[Expr, Expr] = {axis: axis for axis in consumer.axes if axis.extent != 1}
    while found := split_divided(ir.variables(*pieces.values()), [offset]):
        axis, outer, inner = found
        offset = at(offset, {axis: outer * inner.extent + inner})
        pieces = {old: at(new, {axis: outer * inner.extent + inner}) for old, new in pieces.items()}
    point = point_at(offset, element(sums, stage.axes).offset, sums.size)
    return None if point is None else {axis: at(piece, point) for axis, piece in pieces.items()}


def _contraction(
    stage: Stage, factors: Sequence[Expr], epilogue: list[Stage], inlined: dict[Buffer, Stage]
) -> Contraction:
    (sums,), (initial,) = stage.outputs, stage.initial
    total = Var("total", dtype=factors[0].dtype)
    is_zero = isinstance(initial, Const) and initial.value == 0
    result = ir.cast(total if is_zero else total + ir.cast(initial, total.dtype), sums.dtype)
    last = epilogue[-1] if epilogue else stage
    place = element(last.outputs[0], last.axes).offset
    if epilogue:
        value = inline(last.values[0], {each.outputs[0]: each for each in epilogue})
        point = _consumer_point(stage, last, value)
        assert point is not None
        summed: Point = {each: result for each in ir.loads(value) if each.buffer is sums}
        result, place = ir.substitute(value, {**point, **summed}), ir.substitute(place, point)

    axes, reduced = [axis for axis in stage.axes if axis.extent != 1], list(stage.reduced)
    values = [simplify(each) for each in (*factors, ir.flatten(inline(result, inlined)), place)]
    while found := split_divided(
        [*axes, *reduced], [each for each in divisions(values[:2]) if not is_window(each.args[0], reduced)]
    ):
        axis, outer, inner = found
        among = axes if axis in axes else reduced
        among[among.index(axis) : among.index(axis) + 1] = [outer, inner]
        values = [at(each, {axis: outer * inner.extent + inner}) for each in values]

    operands = [read_operand(each, reduced, inlined) for each in values[:2]]
    kept = ir.variables(*(window for each in operands for window in each.windows.values()))
    values[:2] = [each.value for each in operands]
    axes, values, old_axes = merge_axes(axes, values, kept)
    reduced, values, old_reduced = merge_axes(reduced, values, kept)
    old = {**old_axes, **old_reduced}
    a, b = (
        Operand(value, tuple(ir.variables(*(old.get(n, n) for n in each.coordinates))), each.windows)
        for each, value in zip(operands, values, strict=False)
    )
    return Contraction(tuple(axes), tuple(reduced), (a, b), total, values[2], last.outputs[0], values[3])
