"""What a model's inputs can get wrong, and only a call can show."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tunefarm.ir.graph import Graph, Node, Unsupported, cast, constant, elementwise, number, reshape, where
from tunefarm.ir.operators.arithmetic import reduced
from tunefarm.ir.sizes import Extent


class Faults:
    """Collects a flag for each. `place` names the operator that is being imported."""

    def __init__(self) -> None:
        self.place = ""
        self._flags: dict[str, Node] = {}
        self._is_reached = constant(True)

    def forbid(self, is_wrong: Node, what: str) -> None:
        flag = reshape(reduced("max", is_wrong), ())
        if number(flag) != 0 and number(flag := where(self._is_reached, flag, False)) != 0:
            if flag.is_constant:
                raise Unsupported(f"it always has {what}")
            message = f"{self.place} was given {what}. Check the model's inputs."
            self._flags[message] = self._flags[message] | flag if message in self._flags else flag

    def index(self, index: Node, extent: Extent, *, from_end: bool = True) -> Node:
        """The index into an axis of that extent. With `from_end`, a negative one counts from there."""
        index, lowest = cast(index, "int64"), -extent if from_end else 0
        is_beyond = index >= extent
        if is_beyond.op == "less_equal":  # The model's check reads from this which indices to draw.
            is_beyond = is_beyond.on(*is_beyond.inputs, table=extent)
        self.forbid((index < lowest) | is_beyond, f"an index outside {lowest} to {extent - 1}")
        return where(index < 0, index + extent, index) if from_end else index

    def divided(self, op: str, a: Node, b: Node) -> Node:
        """A division or remainder. A CPU traps on an integer over 0, and on the least one over -1."""
        if a.is_float:
            return elementwise(op, a, b)
        self.forbid(is_zero := elementwise("equal", b, 0), "an integer divisor of 0")
        if a.dtype.startswith("u"):
            return elementwise(op, a, where(is_zero, 1, b))
        negates = elementwise("equal", b, -1)
        safe = elementwise(op, a, where(is_zero | negates, 1, b))
        return safe if op == "fmod" else where(negates, -a, safe)

    @contextmanager
    def only_if(self, condition: Node) -> Iterator[None]:
        """For a branch that is computed whether or not it is taken."""
        before, self._is_reached = self._is_reached, where(self._is_reached, condition, False)
        try:
            yield
        finally:
            self._is_reached = before

    def graph(self, inputs: Sequence[Node], results: Sequence[Node], nesting: Any = None) -> Graph:
        if nesting is None:
            nesting = 0 if len(results) == 1 else list(range(len(results)))
        return Graph(tuple(inputs), (*results, *self._flags.values()), nesting, tuple(self._flags))
