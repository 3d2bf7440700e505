"""What a generator offers for some stages, and the plain loops that can run any stage."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tunefarm.ir.dataflow import Program, Stage
from tunefarm.ir.expressions import Expr, Load, substitute
from tunefarm.ir.statements import Body

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Part:
    """`emit(body, config)` writes the code, which is right for every combination of the knobs' values.

    The program's parameters already exist. The part allocates whichever temporaries it stores.
    """

    knobs: dict[str, list[Any]]
    first: dict[str, Any]
    emit: Callable[[Body, Config], None]


def plain_part(program: Program) -> Part:
    def emit(body: Body, config: Config) -> None:
        for buffer in program.temporaries:
            body.allocate(buffer)
        for stage in program.stages:
            emit_plain_loops(body, stage)

    return Part({}, {}, emit)


def emit_plain_loops(body: Body, stage: Stage) -> None:
    """One element at a time, in the order in which the stage is written."""
    with body.loops([axis.extent for axis in stage.axes]) as point:
        known: dict[Expr, Expr] = dict(zip(stage.axes, point, strict=True))
        if stage.is_reduction:
            totals = [body.register(substitute(start, known)) for start in stage.initial]
            known.update(zip(stage.accumulators, totals, strict=True))
            with body.loops([axis.extent for axis in stage.reduced]) as step:
                known.update(zip(stage.reduced, step, strict=True))
                updated = [body.let(substitute(value, known)) for value in stage.values]
                for total, value in zip(totals, updated, strict=True):
                    body.assign(total, value)
            results: list[Expr] = list(totals)
        else:
            results = [substitute(value, known) for value in stage.values]
        for output, result in zip(stage.outputs, results, strict=True):
            body.store(output, Load(output, point).offset, result)
