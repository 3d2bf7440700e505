"""The entry point: the space of our own programs for a function."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunefarm.schedules.cpu import Cpu, describe_cpu
from tunefarm.schedules.parts import Config, Part, plain_part
from tunefarm.tvm_api.dataflow import Program
from tunefarm.tvm_api.emitting import emit_function
from tunefarm.tvm_api.reading import read_program
from tunefarm.tvm_api.statements import Body


@dataclass(frozen=True)
class Match:
    """Every combination of the knobs' values gives a correct program. `first` is the analytic choice."""

    knobs: dict[str, list[Any]]
    first: dict[str, Any]
    _function: Any
    _program: Program
    _part: Part

    def build(self, config: Config) -> Any:
        """A PrimFunc with the parameters of the original."""
        body = Body()
        self._part.emit(body, config)
        return emit_function(body, self._program.parameters, self._function)


def match(function: Any, target: dict[str, Any], constants: Sequence[int] = ()) -> Match | None:
    """The space for an unscheduled PrimFunc on an LLVM target, or None if it is not understood."""
    program = read_program(function) if target.get("kind") == "llvm" else None
    if program is None:
        return None
    part = _other_stages(program, describe_cpu(target))
    return Match(part.knobs, part.first, function, program, part)


def _other_stages(program: Program, cpu: Cpu) -> Part:
    return plain_part(program)
