"""Branches, loops and sequences. Loops are unrolled, and a sequence is a list of tensors."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

from tunefarm.ir.graph import Node, Unsupported, constant, number, reshape, where
from tunefarm.ir.operators.faults import Faults
from tunefarm.ir.operators.moving import concat, move_axis, row, split, squeeze, stack
from tunefarm.models.onnx_operators.table import extents, integer, moves

_MOST_ITERATIONS = 4096


class Translator(Protocol):
    def subgraph(self, graph: Any, inputs: Sequence[Any]) -> list[Any]: ...


@moves("If")
def _if(
    condition: Node, *, translator: Translator, faults: Faults, then_branch: Any, else_branch: Any
) -> list[Any]:
    """Where the condition depends on data, both branches are computed."""
    if (chosen := number(condition)) is not None:
        return translator.subgraph(then_branch if chosen else else_branch, [])
    condition, sides = reshape(condition, ()), []
    for is_taken, branch in ((condition, then_branch), (~condition, else_branch)):
        with faults.only_if(is_taken):
            sides.append(translator.subgraph(branch, []))
    if any(not isinstance(a, Node) or a.shape != b.shape for a, b in zip(*sides, strict=True)):
        raise Unsupported("its branches give different shapes, and its condition is known only at run time")
    return [where(condition, a, b) for a, b in zip(*sides, strict=True)]


@moves("Loop")
def _loop(
    trips: Node | None,
    condition: Node | None = None,
    *state: Any,
    translator: Translator,
    faults: Faults,
    body: Any,
) -> list[Any]:
    """An exit that depends on data leaves the state as it is for the remaining iterations."""
    limit = integer(trips, "number of iterations") if trips else None
    is_live, carried, scanned = reshape(condition, ()) if condition else constant(True), list(state), []
    for step in itertools.count():
        if step == limit or number(is_live) == 0:
            break
        if step == _MOST_ITERATIONS:
            raise Unsupported(f"it may run for more than {_MOST_ITERATIONS} iterations")
        with faults.only_if(is_live):
            again, *new = translator.subgraph(body, [constant(step, "int64"), is_live, *carried])
        if not is_live.is_constant:
            if (
                limit is None
                or new[len(state) :]
                or any(a.shape != b.shape for a, b in zip(new, carried, strict=True))
            ):
                raise Unsupported("its number of iterations would be known only at run time")
            new = [where(is_live, a, b) for a, b in zip(new, carried, strict=True)]
        carried = new[: len(state)]
        scanned.append(new[len(state) :])
        is_live = where(is_live, reshape(again, ()), False) if condition else is_live
    return [*carried, *(stack(each, 0) for each in zip(*scanned, strict=True))]


@moves("Scan")
def _scan(
    *given: Any, translator: Translator, opset: int, body: Any, num_scan_inputs: int, **ways: Sequence[int]
) -> list[Node]:
    def way(name: str, n: int) -> int:
        return ways[name][n] if name in ways else 0

    def scan(values: Sequence[Node]) -> list[Node]:
        state, scanned = list(values[:-num_scan_inputs]), []
        inputs = [move_axis(x, way("scan_input_axes", n), 0) for n, x in enumerate(values[len(state) :])]
        count = integer(inputs[0].shape[0], "number of steps")
        for step in range(count):
            steps = (count - 1 - step if way(backwards, n) else step for n in range(num_scan_inputs))
            new = translator.subgraph(body, [*state, *map(row, inputs, steps)])
            state = new[: len(state)]
            scanned.append(new[len(state) :])
        return state + [
            stack(each[:: -1 if way("scan_output_directions", n) else 1], way("scan_output_axes", n))
            for n, each in enumerate(zip(*scanned, strict=True))
        ]

    backwards = "scan_input_directions" if opset >= 9 else "directions"
    if opset >= 9:
        return scan(given)
    if given[0] is not None:
        raise Unsupported("it has sequence_lens")
    batch = [scan([row(x, n) for x in given[1:]]) for n in range(integer(given[1].shape[0], "batch"))]
    return [stack(each, 0) for each in zip(*batch, strict=True)]


@moves("SequenceConstruct", "SequenceEmpty")
def _sequence(*tensors: Node, dtype: int = 0) -> list[list[Node]]:
    return [list(tensors)]


@moves("SequenceInsert")
def _insert(sequence: list[Node], tensor: Node, position: Node | None = None) -> list[list[Node]]:
    at = integer(position, "position") if position else len(sequence)
    return [[*sequence[:at], tensor, *sequence[at:]]]


@moves("SequenceErase")
def _erase(sequence: list[Node], position: Node | None = None) -> list[list[Node]]:
    kept = list(sequence)
    del kept[integer(position, "position") if position else -1]
    return [kept]


@moves("SequenceAt")
def _at(sequence: list[Node], position: Node) -> Node:
    return sequence[integer(position, "position")]


@moves("SequenceLength")
def _length(sequence: list[Node]) -> Node:
    return constant(len(sequence), "int64")


@moves("ConcatFromSequence")
def _joined(sequence: list[Node], *, axis: int, new_axis: int = 0) -> Node:
    return stack(sequence, axis) if new_axis else concat(sequence, axis)


@moves("SplitToSequence")
def _pieces(x: Node, sizes: Node | None = None, *, axis: int = 0, keepdims: int = 1) -> list[list[Node]]:
    if sizes and sizes.rank:
        return [split(x, axis, extents(sizes, "sizes"))]
    extent, step = integer(x.shape[axis], "number of pieces"), integer(sizes, "size") if sizes else 1
    pieces = split(x, axis, [min(step, extent - start) for start in range(0, extent, step)])
    return [pieces if sizes or keepdims else [squeeze(each, axis) for each in pieces]]
