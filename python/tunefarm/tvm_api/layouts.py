"""The layouts in which a schedule wants its weights, as plain data. It does not load TVM."""

import operator
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from tunefarm.checking.check import Array

Signature = tuple[tuple[str, tuple[int, ...]], ...]  # Each tensor's dtype and shape.

# By TVM's names for them. Indices are never negative, so both of its divisions round alike.
OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.floordiv,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "FloorMod": operator.mod,
}


class Layout(msgspec.Struct, frozen=True):
    """Where each element of argument `index` goes in an array of `shape`."""

    index: int
    shape: tuple[int, ...]
    places: tuple[Any, ...]  # For each new axis: a number, ["axis", n], or [operator, place, place].

    def repack(self, array: Array) -> Array:
        axes = np.indices(array.shape, sparse=True)

        def evaluate(place: Any) -> Any:
            if isinstance(place, int):
                return place
            return axes[place[1]] if place[0] == "axis" else OPERATORS[place[0]](*map(evaluate, place[1:]))

        packed = np.zeros(self.shape, array.dtype)
        packed[tuple(np.broadcast_to(evaluate(place), array.shape) for place in self.places)] = array
        return packed
