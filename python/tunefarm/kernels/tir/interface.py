"""A TIR function's arguments as plain data, with the layouts in which a schedule wants its weights."""

import math
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tunefarm.checking.arguments import Blobs, blob_name
from tunefarm.checking.check import Array, as_array
from tunefarm.kernels.task import Job
from tunefarm.protocol.requests import Problem, Repacking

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


class Interface(msgspec.Struct, frozen=True, kw_only=True):
    """How a scheduled function is called. `signature` is the unscheduled function's."""

    signature: Signature
    outputs: tuple[int, ...] | None = None
    layouts: tuple[Layout, ...] = ()
    likeness: str = ""  # The same for schedules of one function, and rarely for those of two.
    cpu_features: tuple[str, ...] = ()

    def job(self, problem: Problem, blobs: Blobs, artifact: str | Path, build_seconds: float = 0.0) -> Job:
        """The job for an artifact that was built without its layout rewrites, and so needs them done."""
        repackings, packed = [], {}
        for layout in self.layouts:
            argument = problem.arguments[layout.index]
            assert argument.initial is not None
            name = argument.initial
            # Where no answer is checked, the same numbers in any order will do.
            if problem.checked or math.prod(layout.shape) != math.prod(argument.shape):
                data = layout.repack(as_array(blobs[name], argument)).tobytes()
                packed[name := blob_name(data)] = data
            repackings.append(Repacking(index=layout.index, shape=layout.shape, blob=name))
        all_blobs = {**blobs, **packed}
        return Job.of(problem, all_blobs, artifact, build_seconds, tuple(repackings), generated=True)
