"""A tensor function as plain data: stages that each define whole buffers. Nothing here loads TVM."""

from collections.abc import Sequence
from dataclasses import dataclass

from tunefarm.ir.expressions import Buffer, Expr, Var, loads, substitute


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
    def inputs(self) -> list[Buffer]:
        return list(dict.fromkeys(load.buffer for load in loads(*self.values, *self.initial)))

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
