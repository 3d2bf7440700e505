"""Recognises attention: a contraction, a softmax along one of its axes, and a contraction over that axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.loop_nests.combiners import term_of
from tunefarm.codegen.loops import planned, point_at, unflatten, volume
from tunefarm.ir import expressions as ir
from tunefarm.ir.dataflow import Stage
from tunefarm.ir.expressions import Buffer, Const, Expr, Op, Point, Read, Var
from tunefarm.ir.ranges import at, linear
from tunefarm.ir.sizes import least


@dataclass(frozen=True)
class Attention:
    """`problem` sums `v` over `key`, weighted by the softmax of `score`.

    `score` is `dot`, which sums `q * k` over `depth`, with any scale, bias and mask.
    `column` is the axis that only `v` has.
    """

    problem: Contraction
    batch: list[Var]
    query: Var
    key: Var
    depth: Var
    column: Var
    q: Expr
    k: Expr
    v: Expr
    dot: Var
    score: Expr

    @property
    def inputs(self) -> set[Buffer]:
        return {each.buffer for each in ir.reads(self.q, self.k, self.v, self.score, self.problem.result)}


def find_attention(first: Contraction, between: Sequence[Stage], second: Contraction) -> Attention | None:
    if len(first.reduced) != 1 or len(second.reduced) != 1 or not ir.is_float(second.dtype):
        return None
    if not first.dtype == first.output.dtype == second.dtype or any(
        each.windows for each in (*first.operands, *second.operands)
    ):
        return None
    (depth,), (key,) = first.reduced, second.reduced
    for weights, v in (second.operands, second.operands[::-1]):
        columns = [axis for axis in second.axes if axis not in weights.axes]
        offset = _softmax_input(weights.value, key, first.output, between)
        if (
            offset is None
            or len(columns) != 1
            or (point := point_at(first.place, offset, first.output.size)) is None
        ):
            continue
        k, q = sorted(
            (at(each.value, point) for each in first.operands), key=lambda each: not ir.uses(each, key)
        )
        queries = [
            axis
            for axis in second.axes
            if axis not in columns and not any(ir.uses(each, axis) for each in (k, v.value))
        ]
        if ir.uses(q, key) or len(point) != len(first.axes) or least(volume([key, depth])) == 0:
            continue
        query = max(queries, key=lambda axis: planned(axis.extent), default=Var("query", 1))
        batch = [axis for axis in second.axes if axis not in (query, *columns)]
        score = at(first.result, point)
        return Attention(second, batch, query, key, depth, columns[0], q, k, v.value, first.total, score)
    return None


def _softmax_input(weight: Expr, key: Var, scores: Buffer, stages: Sequence[Stage]) -> Expr | None:
    """The offset of x in `scores`, if the weight is exp(x - max x) / sum exp(x - max x) along `key`."""
    writers = {stage.outputs[0]: stage for stage in stages if len(stage.outputs) == 1}

    def expanded(value: Expr) -> Expr:
        def written(read: Read) -> Expr | None:
            stage = writers.get(read.buffer)
            return None if stage is None or stage.is_reduction else inside(stage, stage.values[0], read, {})

        return ir.rewrite(value, {Op.READ: written})

    def inside(stage: Stage, value: Expr, read: Read, step: Point) -> Expr:
        return expanded(at(ir.flatten(value), unflatten(read.offset, stage.axes) | step))

    def term(total: Expr, op: Op, start: Callable[[float], bool]) -> Expr | None:
        stage = writers.get(total.buffer) if isinstance(total, Read) and not ir.uses(total, key) else None
        if stage is None or [axis.extent for axis in stage.reduced] != [key.extent]:
            return None
        found, (initial,) = term_of(stage.values[0], stage.accumulators[0], stage.accumulators), stage.initial
        if found is None or found[0] is not op or not (isinstance(initial, Const) and start(initial.value)):
            return None
        assert isinstance(total, Read)
        return inside(stage, found[1], total, {stage.reduced[0]: key})

    def shifted(power: Expr | None) -> list[Expr | None]:
        """x, and the term of its maximum."""
        if power is None or (power.op, power.detail) != (Op.MATH, "exp") or power.args[0].op is not Op.SUB:
            return [None]
        x, peak = power.args[0].args
        return [x, term(peak, Op.MAX, lambda start: start < -1e38)]

    if (weight := expanded(weight)).op is not Op.DIV:
        return None
    found = [*shifted(weight.args[0]), *shifted(term(weight.args[1], Op.ADD, lambda start: start == 0))]
    offsets = [each.offset for each in found if isinstance(each, Read) and each.buffer is scores]
    return (
        offsets[0]
        if len(offsets) == 4 and all(linear(each) == linear(offsets[0]) for each in offsets)
        else None
    )
