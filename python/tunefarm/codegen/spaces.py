"""The entry point: the space of our own programs for a function."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tunefarm.codegen.contractions.space import contraction_part
from tunefarm.codegen.cpu import describe_cpu
from tunefarm.codegen.loop_nests.part import loop_nest_part
from tunefarm.codegen.parts import Config, Part
from tunefarm.ir.dataflow import Program
from tunefarm.ir.expressions import Buffer, Var
from tunefarm.ir.printer import program_text, statements_text
from tunefarm.ir.sizes import symbols
from tunefarm.ir.statements import Body
from tunefarm.ir.verifier import verify_program, verify_statements
from tunefarm.support.errors import InputError
from tunefarm.tvm_api.emitting import as_converter, emit_function
from tunefarm.tvm_api.functions import PACKS_ATTRIBUTE
from tunefarm.tvm_api.reading import read_program
from tunefarm.tvm_api.sizes import is_scalar, sizes_of


@dataclass(frozen=True)
class Match:
    """Every combination of the knobs' values gives a correct program. `first` is the analytic choice."""

    knobs: dict[str, list[Any]]
    first: dict[str, Any]
    _function: Any
    _program: Program
    _parameters: list[Buffer | None]  # None for a size.
    _part: Part
    _constants: Collection[Buffer]
    # The code for the last configuration, since a model packs many arrays for each.
    _latest: dict[str, Body] = field(default_factory=dict, compare=False)

    def build(self, config: Config) -> Any:
        """A PrimFunc with the parameters of the original, except that constants are as `pack` gives them."""
        body = self._body(config)
        taken = [body.packings[p].buffer if p in body.packings else p for p in self._program.parameters]
        return emit_function(body, taken, self._function)

    def build_with_packing(self, config: Config) -> Any:
        """A PrimFunc that can pack its own constants, if it takes any in another form.

        After the original's parameters come the packed forms, and then 1 to fill those or 0 to compute.
        """
        computing, body, is_packing = self._body(config), Body(), Var("is_packing")
        if not (
            packings := {
                n: computing.packings[p]
                for n, p in enumerate(self._parameters)
                if p and p in computing.packings
            }
        ):
            return self.build(config)
        with body.when(is_packing > 0):
            for each in packings.values():
                each.emit(body)
        with body.otherwise():
            body.statements += computing.statements
        body.limits |= computing.limits
        added: list[Buffer | Var] = [*(each.buffer for each in packings.values()), is_packing]
        verify_statements(body.statements, [*self._program.parameters, *added])
        return emit_function(body, self._program.parameters, self._function, added).with_attr(
            PACKS_ATTRIBUTE, list(packings)
        )

    def pack(self, config: Config, position: int, array: Any) -> Any:
        """The NumPy array to pass at this position to what `build` gives for the same configuration.

        Its shape and type may differ from the original's. It is `array` itself if that is read as it is.
        """
        parameter = self._parameters[position]
        if parameter is None or symbols(*parameter.shape):
            return array
        if (tuple(array.shape), str(array.dtype)) != (parameter.shape, parameter.dtype):
            raise InputError(
                f"Parameter {position} is {parameter.dtype}{list(parameter.shape)}, "
                f"but the array to pack is {array.dtype}{list(array.shape)}."
            )
        packings = self._body(config).packings if parameter in self._constants else {}
        if (packing := packings.get(parameter)) is None:
            return array
        if (convert := packing.convert) is None:
            packing.emit(body := Body())
            packings[parameter] = replace(
                packing, convert=(convert := as_converter(body, parameter, packing.buffer))
            )
        return convert(array)

    def text(self, config: Config) -> str:
        """The stages as they were read, and the loops for a configuration."""
        return f"{program_text(self._program)}\n\n{statements_text(self._body(config).statements)}"

    def _body(self, config: Config) -> Body:
        if (body := self._latest.get(key := repr(sorted((n, config[n]) for n in self.knobs)))) is None:
            self._part.emit(body := Body(), config)
            packed = [each.buffer for each in body.packings.values()]
            verify_statements(
                body.statements, [*self._program.parameters, *packed, *sizes_of(self._function)]
            )
            self._latest.clear()
            self._latest[key] = body
        return body


def match(function: Any, target: dict[str, Any], constants: Sequence[int] = ()) -> Match | None:
    """The space for an unscheduled PrimFunc on an LLVM target, or None if it is not understood.

    `constants` are the positions of parameters whose values never change. Pass each through `Match.pack`.
    With symbolic sizes, each program serves their whole ranges, and `first` suits their typical values.
    """
    program = read_program(function) if target.get("kind") == "llvm" else None
    if program is None:
        return None
    cpu, tensors = describe_cpu(target), iter(verify_program(program).parameters)
    parameters = [None if is_scalar(each) else next(tensors) for each in function.params]
    packable = [each for n in constants if (each := parameters[n]) and not symbols(*each.shape)]
    part = contraction_part(program, cpu, packable, loop_nest_part) or loop_nest_part(program, cpu)
    return Match(part.knobs, part.first, function, program, parameters, part, packable)
