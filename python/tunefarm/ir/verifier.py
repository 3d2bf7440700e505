"""Checks the rules that every program and every list of statements keeps. A breach is a generator's bug."""

from collections.abc import Iterable, Sequence

from tunefarm.ir.dataflow import Program
from tunefarm.ir.expressions import LEAVES, Op, nodes, variables
from tunefarm.ir.sizes import symbols
from tunefarm.ir.statements import Allocate, Branch, Let, Loop, Statement, Store, expressions_of


class InvalidIr(Exception):
    pass


def _check(condition: bool, breach: str, where: object) -> None:
    if not condition:
        raise InvalidIr(f"{breach}: {where}")


def verify_program(program: Program) -> Program:
    written = [each for stage in program.stages for each in stage.outputs]
    _check(len(set(written)) == len(written), "A buffer is written twice", [each.name for each in written])
    ready = set(program.parameters) - set(written)
    for stage in program.stages:
        shape, names = tuple(axis.extent for axis in stage.axes), [each.name for each in stage.outputs]
        _check(all(each.shape == shape for each in stage.outputs), "The axes do not fill the output", names)
        _check([v.dtype for v in stage.values] == [b.dtype for b in stage.outputs], "Types differ", names)
        _check(ready.issuperset(stage.inputs), "A buffer is read before it is written", names)
        bound = {*stage.axes, *stage.reduced, *stage.accumulators}
        _check(bound.issuperset(variables(*stage.values, *stage.initial)), "A variable is unbound", names)
        ready.update(stage.outputs)
    return program


def verify_statements(
    statements: Sequence[Statement], given: Iterable[object], in_parallel: bool = False
) -> None:
    """`given` are the buffers, variables and symbols that exist beforehand."""
    scope = set(given)
    for each in statements:
        for node in nodes(*expressions_of(each)):
            needed = symbols(node.detail) if node.op is Op.SIZE else [getattr(node, "buffer", node)]
            is_named = node.op in LEAVES and node.op is not Op.CONST
            _check(not is_named or scope.issuperset(needed), "This is used where it has no value", node)
        match each:
            case Let(name):
                scope.update(symbols(name.detail) if name.op is Op.SIZE else [name])
            case Allocate(buffer):
                scope.add(buffer)
            case Store(buffer, _, value, mask):
                _check(buffer in scope, "A buffer is written where it does not exist", buffer.name)
                _check(value.dtype == buffer.dtype, f"{buffer.name} holds another type than", value)
                _check(mask is None or mask.lanes == value.lanes, "The mask does not fit", value)
            case Loop(index, _, parallel, body):
                _check(not (parallel and in_parallel), "Parallel loops nest", index)
                verify_statements(body, {*scope, index}, parallel or in_parallel)
            case Branch(_, then, otherwise):
                verify_statements(then, scope, in_parallel)
                verify_statements(otherwise, scope, in_parallel)
