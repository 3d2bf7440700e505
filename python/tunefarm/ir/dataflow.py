"""A tensor function as plain data: stages that each define whole buffers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tunefarm.ir.expressions import Buffer, Expr, Load, Rules, Var, loads, rewrite, substitute


@dataclass(frozen=True, eq=False)
class Stage:
    """For every point of `axes`, one for each dimension, `outputs[i][axes] = values[i]`.

    In a reduction, `accumulators` start at `initial` and become `values` at each point of `reduced`, all at
    once; the outputs get their last values. An axis of extent 1 never appears in an expression.

    A scan has nothing reduced. Its output is `initial` at the start of the axis `running`, and further on it
    is `values`, in which the accumulator is the element before.
    """

    outputs: tuple[Buffer, ...]
    axes: tuple[Var, ...]
    values: tuple[Expr, ...]
    reduced: tuple[Var, ...] = ()
    accumulators: tuple[Var, ...] = ()
    initial: tuple[Expr, ...] = ()
    running: Var | None = None

    @property
    def is_reduction(self) -> bool:
        return bool(self.accumulators)

    @property
    def loads(self) -> list[Load]:
        return loads(*self.values, *self.initial)

    @property
    def inputs(self) -> list[Buffer]:
        return list(dict.fromkeys(load.buffer for load in self.loads))

    def rewritten(self, rules: Rules, replacements: Mapping[Any, Expr] | None = None) -> "Stage":
        values, initial = (
            [rewrite(v, rules, replacements) for v in each] for each in (self.values, self.initial)
        )
        return replace(self, values=tuple(values), initial=tuple(initial))

    def at(self, indices: Sequence[Expr]) -> Expr:
        """The element at these indices, for a stage with one output and no reduction."""
        return substitute(self.values[0], dict(zip(self.axes, indices, strict=True)))


@dataclass(frozen=True, eq=False)
class Program:
    """Stages in order. One stage writes each buffer, before any reads it.

    `parameters` exist outside the program. Any other buffer is a temporary, which need never be stored.
    """

    parameters: tuple[Buffer, ...]
    stages: tuple[Stage, ...]

    @property
    def temporaries(self) -> list[Buffer]:
        return [each for stage in self.stages for each in stage.outputs if each not in self.parameters]

    def writer(self, buffer: Buffer) -> Stage | None:
        return next((stage for stage in self.stages if buffer in stage.outputs), None)

    def readers(self, buffer: Buffer) -> list[Stage]:
        return [stage for stage in self.stages if buffer in stage.inputs]

    def without_unread(self) -> "Program":
        needed, kept = set(self.parameters), list[Stage]()
        for stage in reversed(self.stages):
            if needed.intersection(stage.outputs):
                kept.insert(0, stage)
                needed.update(stage.inputs)
        return Program(self.parameters, tuple(kept))


def element(buffer: Buffer, axes: Iterable[Var]) -> Load:
    return Load(buffer, [axis if axis.extent != 1 else 0 for axis in axes])
