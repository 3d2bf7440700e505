"""Calling a workload's reference: as it was written, and on wider numbers."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tunefarm.checking.check import Array
from tunefarm.checking.precision import is_float
from tunefarm.support.errors import InputError
from tunefarm.support.mistakes import mistake, place_of, users_code

Answers = dict[int, Array]  # By argument. What a kernel returns is numbered after its arguments.


class Reference:
    """`outputs` are the arguments that it answers for; None if the kernel returns its results."""

    def __init__(self, function: Callable[..., Any], outputs: Sequence[int] | None) -> None:
        self._function, self.outputs = function, outputs
        self.seconds = 0.0  # Of processor time in the latest call, which a busy machine does not lengthen.

    def results(self, values: Sequence[Any], **traps: Any) -> list[Array]:
        """`traps` are floating-point events, as np.errstate takes them."""
        began = time.process_time()
        with users_code("The reference failed", self._function), np.errstate(all="ignore", **traps):
            result = self._function(
                *(value.copy("K") if isinstance(value, np.ndarray) else value.item() for value in values)
            )
            results = list(result) if isinstance(result, list | tuple) else [result]
            arrays = [
                np.asarray(each.detach().cpu() if hasattr(each, "detach") else each) for each in results
            ]
        # A reference that compiles or remembers its answers knows its cost better.
        self.seconds = getattr(self._function, "call_seconds", time.process_time() - began)
        if not arrays or any(array.dtype.kind in "OSU" for array in arrays):
            raise self._mistake("The reference must return a list with an array for each output.")
        return arrays

    def answers(self, values: Sequence[Any]) -> Answers:
        """Each output in the shape and type of its argument among `values`."""
        results = self.results(values)
        if self.outputs is None:
            return dict(enumerate((_as_narrow(each, values) for each in results), len(values)))
        if len(results) != len(self.outputs):
            raise self._mistake(
                f"The reference gave {len(results)} array(s) for {len(self.outputs)} output(s). "
                "Return one for each."
            )
        answers = {}
        for index, result in zip(self.outputs, results, strict=True):
            wanted = values[index]
            if result.squeeze().shape != wanted.squeeze().shape:
                raise self._mistake(
                    f"The reference gave shape {result.shape} for argument {index}, "
                    f"whose shape is {wanted.shape}. Check outputs= and the order of the results."
                )
            with np.errstate(all="ignore"):
                answers[index] = result.reshape(wanted.shape).astype(wanted.dtype)
        return answers

    def attempt(self, values: Sequence[Any], like: Answers) -> Answers | None:
        """The answers to values of our own making, or None if the reference does not take them."""
        try:
            answers = self.answers(values)
        except InputError:
            return None
        alike = answers.keys() == like.keys() and all(answers[key].shape == like[key].shape for key in like)
        return answers if alike else None

    def _mistake(self, message: str) -> InputError:
        return mistake(place_of(self._function), message)


def _as_narrow(result: Array, values: Sequence[Any]) -> Array:
    """A reference that returns doubles for narrower inputs is being careful, and asks no kernel for them."""
    types = [each.dtype for each in values if isinstance(each, np.ndarray) and is_float(each)]
    if not types or result.dtype not in (np.float64, np.complex128):
        return result
    widest = max(types, key=lambda each: each.itemsize // (2 if each.kind == "c" else 1))
    if widest in (np.float64, np.complex128):
        return result
    kind = np.complex64 if result.dtype.kind == "c" else np.float32 if widest.kind == "c" else widest
    with np.errstate(all="ignore"):
        narrow = result.astype(kind)
    return narrow if (np.isfinite(narrow) == np.isfinite(result)).all() else result
