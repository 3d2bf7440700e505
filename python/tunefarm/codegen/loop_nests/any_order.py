"""Vectors along a reduced axis, for several rows at once. Lanes are combined at the end."""

from collections.abc import Mapping, Sequence

from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.indices import simplify
from tunefarm.codegen.loop_nests.choices import Choices
from tunefarm.codegen.loop_nests.combiners import Combiner
from tunefarm.codegen.loop_nests.nests import Nest, for_blocks, power_of_two_below
from tunefarm.codegen.loop_nests.rewriting import is_costly
from tunefarm.codegen.loop_nests.vectors import store_lanes, vector_lanes, vector_step
from tunefarm.codegen.vectorize import HALF_FLOATS, vectorize_all
from tunefarm.ir.expressions import Const, Expr, Read, Var, broadcast, ramp, select, shuffle, substitute
from tunefarm.ir.statements import Body

Totals = Sequence[Expr]  # One vector for each of the reduction's outputs.

_CHAINS = 8  # Additions in flight that keep two units busy.


def emit_any_order(body: Body, nest: Nest, axis: Var, combiner: Combiner, cpu: Cpu, choices: Choices) -> None:
    lanes = min(vector_lanes(nest, cpu, choices), power_of_two_below(axis.extent))
    is_long = is_costly(*combiner.terms) or len(nest.outputs) > 1
    chains = _CHAINS // 2 if is_long else _CHAINS
    *others, row_axis = nest.axes or (Var("row", 1),)
    # Short rows share the cost of combining lanes. Long ones are best read one after another.
    wanted = chains if nest.steps <= (4 if is_long else 16) * lanes else chains // 4
    rows = power_of_two_below(min(choices.scaled("row_scale", wanted), row_axis.extent, lanes))

    with body.loops([each.extent for each in others]) as point:

        def emit(start: Expr, count: int) -> None:
            if count != power_of_two_below(count):
                with body.loop(count) as row:
                    emit(start + row, 1)
                return
            place = dict(zip(others, point, strict=True))
            vectors = choices.scaled("vector_scale", max(chains // count, 1))
            width = lanes * power_of_two_below(min(vectors, axis.extent // lanes))
            places = [{**place, row_axis: start + row} for row in range(count)]
            totals = _Rows(body, nest, axis, combiner, cpu).reduce(places, lanes, width)
            results = _fold(body, combiner, totals)
            if tuple(nest.initial) != combiner.starts:
                results = combiner.combine([broadcast(each, count) for each in nest.initial], results)
            lane = Var("lane", count)
            offset = simplify(substitute(nest.offset, {**place, row_axis: start + lane}))
            for output, result in zip(nest.outputs, results, strict=True):
                store_lanes(body, output, offset, lane, result)

        for_blocks(body, row_axis.extent, rows, emit)


def suits_any_order(nest: Nest) -> bool:
    return not any(output.dtype in HALF_FLOATS for output in nest.outputs)


class _Rows:
    def __init__(self, body: Body, nest: Nest, axis: Var, combiner: Combiner, cpu: Cpu) -> None:
        self.body, self.nest, self.axis, self.combiner, self.cpu = body, nest, axis, combiner, cpu

    def reduce(self, places: Sequence[Mapping[Var, Expr]], lanes: int, width: int) -> list[Totals]:
        """For each row, totals of `lanes` lanes. Most terms are taken `width` at a time."""
        body, extent = self.body, self.axis.extent
        wide = [self.registers(width) for _ in places]
        narrow = wide if width == lanes or extent % width == 0 else [self.registers(lanes) for _ in places]
        others = [each for each in self.nest.reduced if each is not self.axis]
        with body.loops([each.extent for each in others]) as step:
            places = [{**place, **dict(zip(others, step, strict=True))} for place in places]
            with body.loop(extent // width) as tile:
                self.add(wide, places, tile * width)
            if extent % width >= lanes:
                with body.loop(extent % width // lanes) as tile:
                    self.add(narrow, places, tile * lanes + extent // width * width)
            if rest := extent % lanes:
                self.add(narrow, places, Const(extent - lanes), repeated=lanes - rest)
        totals = [self.narrowed(each, lanes) for each in wide]
        return totals if narrow is wide else list(map(self.combiner.combine, totals, narrow))

    def registers(self, lanes: int) -> list[Read]:
        starts = vectorize_all(self.body, list(self.combiner.starts), Var("lane", lanes), self.cpu)
        return [self.body.register(each) for each in starts]

    def add(
        self, rows: list[list[Read]], places: Sequence[Mapping[Var, Expr]], start: Expr, repeated: int = 0
    ) -> None:
        """Takes in a vector of terms for each row. The first `repeated` were taken before."""
        body = self.body
        lane = Var("lane", rows[0][0].lanes)
        for registers, row in zip(rows, places, strict=True):
            place = {**row, self.axis: start + lane}
            terms = vector_step(body, self.nest, self.combiner.terms, place, lane, self.cpu)
            updated = [body.let(each) for each in self.combiner.combine(registers, terms)]
            for register, value in zip(registers, updated, strict=True):
                is_new = ramp(Const(0, "int32"), 1, lane.extent) >= repeated
                is_exact = self.combiner.is_repeatable or not repeated
                body.assign(register, value if is_exact else select(is_new, value, register))

    def narrowed(self, totals: Totals, lanes: int) -> Totals:
        while (width := totals[0].lanes) > lanes:
            totals = _join(self.body, self.combiner, [totals], width // 2)
        return totals


def _join(body: Body, combiner: Combiner, sources: Sequence[Totals], half: int) -> Totals:
    """Lays the sources end to end, and combines each run of `half` lanes with the next."""
    vectors = [[body.let(each) for each in output] for output in zip(*sources, strict=True)]
    lower = [lane for lane in range(len(sources) * sources[0][0].lanes) if lane // half % 2 == 0]
    left, right = (
        [body.let(shuffle(each, [lane + shift for lane in lower])) for each in vectors] for shift in (0, half)
    )
    return [body.let(each) for each in combiner.combine(left, right)]


def _fold(body: Body, combiner: Combiner, rows: list[Totals]) -> Totals:
    """One lane for each row. Rows are folded in pairs, so that every step fills its vectors."""
    per_row = rows[0][0].lanes
    while (per_row := per_row // 2) >= 1:
        rows = [_join(body, combiner, rows[n : n + 2], per_row) for n in range(0, len(rows), 2)]
    return rows[0]
