"""Vectors along a reduced axis, for several rows at once. Lanes are combined at the end.

for each block of rows:
    for each chunk of the reduced axis:          # several vectors, then single ones, then the tail
        totals[row] = combine(totals[row], terms)
    store fold(totals)                           # one lane for each row
"""

from collections.abc import Sequence

from tunefarm.codegen import costs
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.loop_nests.choices import Choices
from tunefarm.codegen.loop_nests.combiners import Combiner
from tunefarm.codegen.loop_nests.nests import Nest, store_result, vector_lanes, vector_step
from tunefarm.codegen.loop_nests.rewriting import is_costly
from tunefarm.codegen.loops import chunks, power_of_two_below, remainder
from tunefarm.codegen.vectorize import vectorize_all
from tunefarm.codegen.vectors import lanes_of, padded_lanes
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Const, Expr, Point, Read, Var
from tunefarm.ir.ranges import at
from tunefarm.ir.sizes import Extent, most
from tunefarm.ir.statements import Body

Totals = Sequence[Expr]  # One vector for each of the reduction's outputs.


def emit_any_order(body: Body, nest: Nest, axis: Var, combiner: Combiner, cpu: Cpu, choices: Choices) -> None:
    lanes = min(vector_lanes(nest, cpu, choices), _widest(axis.extent))
    is_long = is_costly(*combiner.terms) or len(nest.outputs) > 1
    chains = costs.FMA_CHAINS // 2 if is_long else costs.FMA_CHAINS
    *others, row_axis = nest.axes or (Var("row", 1),)
    # Short rows share the cost of combining lanes. Long ones are best read one after another.
    wanted = chains if nest.steps <= (4 if is_long else 16) * lanes else chains // 4
    rows = power_of_two_below(min(choices.scaled("row_scale", wanted), most(row_axis.extent), lanes))

    def emit(place: Point, start: Expr, count: int) -> None:
        vectors = choices.scaled("vector_scale", max(chains // count, 1))
        width = lanes * power_of_two_below(min(vectors, most(axis.extent) // lanes))
        places = [{**place, row_axis: start + row} for row in range(count)]
        results = _fold(body, combiner, _Rows(body, nest, axis, combiner, cpu).reduce(places, lanes, width))
        if tuple(nest.initial) != combiner.starts:
            results = combiner.combine([ir.broadcast(each, count) for each in nest.initial], results)
        lane = Var("lane", count)
        for output, result in zip(nest.outputs, results, strict=True):
            store_result(body, output, at(nest.offset, {**place, row_axis: start + lane}), lane, result)

    with body.over(others) as point:
        for start, count in chunks(body, row_axis.extent, rows):
            if isinstance(count, int) and count == power_of_two_below(count):
                emit(point, start, count)
                continue
            with body.loop(count) as row:
                emit(point, start + row, 1)


def _widest(extent: Extent) -> int:
    """A fixed tail steps back, so a vector must fit. A run-time tail is masked."""
    return power_of_two_below(extent) if isinstance(extent, int) else lanes_of(extent)


def suits_any_order(nest: Nest) -> bool:
    return not any(output.dtype in ir.HALF_FLOATS for output in nest.outputs)


class _Rows:
    def __init__(self, body: Body, nest: Nest, axis: Var, combiner: Combiner, cpu: Cpu) -> None:
        self.body, self.nest, self.axis, self.combiner, self.cpu = body, nest, axis, combiner, cpu

    def reduce(self, places: Sequence[Point], lanes: int, width: int) -> list[Totals]:
        """For each row, totals of `lanes` lanes. Most terms are taken `width` at a time."""
        body, extent = self.body, self.axis.extent
        wide = [self.registers(width) for _ in places]
        narrow = wide if width == lanes or extent % width == 0 else [self.registers(lanes) for _ in places]
        others = [each for each in self.nest.reduced if each is not self.axis]
        with body.over(others) as step:
            places = [place | step for place in places]
            with body.loop(extent // width) as tile:
                self.add(wide, places, tile * width)
            if most(extent % width) >= lanes:
                with body.loop(extent % width // lanes) as tile:
                    self.add(narrow, places, tile * lanes + extent // width * width)
            for start, rest in remainder(body, extent, lanes):
                if isinstance(extent, int):
                    is_new = ir.ramp(lanes, "int32") >= lanes - rest
                    self.add(
                        narrow, places, Const(extent - lanes), None if self.combiner.is_repeatable else is_new
                    )
                else:
                    self.add(narrow, places, start, ir.ramp(lanes, "int32") < rest, rest)
        totals = [self.narrowed(each, lanes) for each in wide]
        return totals if narrow is wide else list(map(self.combiner.combine, totals, narrow))

    def registers(self, lanes: int) -> list[Read]:
        starts = vectorize_all(self.body, list(self.combiner.starts), Var("lane", lanes), self.cpu)
        return [self.body.register(each) for each in starts]

    def add(
        self,
        rows: list[list[Read]],
        places: Sequence[Point],
        start: Expr,
        mask: Expr | None = None,
        count: Extent = 0,
    ) -> None:
        """Takes in a vector of terms for each row: those under `mask`, of which only `count` exist."""
        body, lanes = self.body, rows[0][0].lanes
        lane = Var("lane", lanes if count == 0 else count)
        for registers, row in zip(rows, places, strict=True):
            terms = vector_step(
                body, self.nest, self.combiner.terms, {**row, self.axis: start + lane}, lane, self.cpu
            )
            updated = self.combiner.combine(registers, [padded_lanes(each, lanes) for each in terms])
            for register, value in zip(registers, [body.let(each) for each in updated], strict=True):
                body.assign(register, value if mask is None else ir.select(mask, value, register))

    def narrowed(self, totals: Totals, lanes: int) -> Totals:
        while (width := totals[0].lanes) > lanes:
            totals = _join(self.body, self.combiner, [totals], width // 2)
        return totals


def _join(body: Body, combiner: Combiner, sources: Sequence[Totals], half: int) -> Totals:
    """Lays the sources end to end, and combines each run of `half` lanes with the next."""
    vectors = [[body.let(each) for each in output] for output in zip(*sources, strict=True)]
    lower = [lane for lane in range(len(sources) * sources[0][0].lanes) if lane // half % 2 == 0]
    left, right = (
        [body.let(ir.shuffle(each, [lane + shift for lane in lower])) for each in vectors]
        for shift in (0, half)
    )
    return [body.let(each) for each in combiner.combine(left, right)]


def _fold(body: Body, combiner: Combiner, rows: list[Totals]) -> Totals:
    """One lane for each row. Rows are folded in pairs, so that every step fills its vectors."""
    per_row = rows[0][0].lanes
    while (per_row := per_row // 2) >= 1:
        rows = [_join(body, combiner, rows[n : n + 2], per_row) for n in range(0, len(rows), 2)]
    return rows[0]
