"""What a contraction over a range of sizes needs beside its main method.

if an extent is 0:       store the results of empty sums
elif there are few rows: a GEMV-like method, unless the main one has packed its constants
else:                    the main method, planned for many rows
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from tunefarm.codegen.contractions.bands import band
from tunefarm.codegen.contractions.filling import fill
from tunefarm.codegen.contractions.methods import Method, Settings
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.loops import cases, planned, volume
from tunefarm.ir.expressions import Const, Var, as_index, substitute
from tunefarm.ir.sizes import Extent, Size, least, most, smaller, typical
from tunefarm.ir.statements import Body

_FEW_ROWS = (12, 8, 6, 4, 2, 1)

Planner = Callable[[Contraction], list[Method]]  # The most promising first.


def over_range(problem: Contraction, cpu: Cpu, planner: Planner) -> list[Method]:
    axis = _thin_axis(problem)

    def methods_at(body: Body, low: int, limit: Extent, usual: int) -> list[Method]:
        """For a narrower range of the thin axis, or another typical extent."""
        if axis is None or (limit == axis.extent and usual == typical(axis.extent)):
            return planner(problem)
        return planner(band(problem, {axis: body.size(axis.extent, low, limit, usual)}, {axis: Const(0)}))

    def for_many(body: Body, few: int) -> list[Method]:
        extent = 1 if axis is None else axis.extent
        return methods_at(body, max(least(extent), few + 1), extent, planned(extent))

    def for_few(body: Body, few: int) -> list[Method]:
        assert axis is not None
        return methods_at(body, max(least(axis.extent), 1), smaller(few, axis.extent), few)

    def is_outrun(main: Method, few: int) -> bool:
        if axis is None or main.packs or not least(axis.extent) <= few < most(axis.extent):
            return False
        found = for_few(Body(), few)
        return not found[0].packs and found[0].name != main.name

    def emit_rows(main: Method, body: Body, settings: Settings) -> None:
        if axis is None:
            main.emit(body, settings)
            return
        few = next((n for n in _FEW_ROWS if is_outrun(main, n)), 0)
        for is_many in cases(body, as_index(axis.extent) > few) if few else [True]:
            if is_many:
                next(each for each in for_many(body, few) if each.name == main.name).emit(body, settings)
            else:
                for_few(body, few)[0].emit(body, Settings())

    def emit(main: Method, body: Body, settings: Settings) -> None:
        shortest = reduce(smaller, (each.extent for each in (*problem.axes, *problem.reduced)))
        for has_terms in cases(body, as_index(shortest) > 0):
            if has_terms:
                emit_rows(main, body, settings)
            else:
                fill(
                    body,
                    cpu,
                    problem.axes,
                    substitute(problem.result, {problem.total: 0}),
                    problem.output,
                    problem.place,
                )

    return [replace(each, emit=partial(emit, each)) for each in for_many(Body(), 0)]


def _thin_axis(problem: Contraction) -> Var | None:
    """The run-time axis that can leave one operand with only a few rows, as a count of tokens does."""
    found = []
    for own, other in (problem.operands, problem.operands[::-1]):
        rows = [axis for axis in problem.axes if axis not in other.axes]
        ranged = [axis for axis in rows if isinstance(axis.extent, Size)]
        if ranged and not own.windows and len(problem.axes) > 1 and least(volume(rows)) <= _FEW_ROWS[0]:
            found.append(max(ranged, key=lambda axis: most(axis.extent)))
    return min(found, key=lambda axis: (most(axis.extent), problem.axes.index(axis)), default=None)
