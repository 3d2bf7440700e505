"""Comparing what a kernel wrote with what it should have written."""

import ast
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefarm.checking.arguments import Argument, Blobs
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.status import Cause, MeasureErrorNo, Stage

Array = NDArray[Any]

_MANY_ELEMENTS = 64


def dtype_name(dtype: np.dtype[Any]) -> str:
    """A struct is spelt as in a .npy file, which keeps its offsets and padding."""
    return repr(np.lib.format.dtype_to_descr(dtype)) if dtype.names else dtype.name


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name.startswith("["):
        return np.lib.format.descr_to_dtype(ast.literal_eval(name))
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16 and the float8 types; slow to import.

        return np.dtype(name)


def is_inexact(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def poison_byte(dtype: str) -> int:
    """Fills an output before the call: a NaN in every float type, and an unlikely integer."""
    return 0xFF if is_inexact(dtype) else 0xA5


def as_array(data: Any, argument: Argument) -> Array:
    return np.frombuffer(data, numpy_dtype(argument.dtype)).reshape(argument.shape)


def wrong_answer(cause: Cause, message: str) -> CandidateFailure:
    return CandidateFailure(MeasureErrorNo.WRONG_ANSWER, Stage.CHECK, cause, message)


def wrong_after_timing(failure: CandidateFailure) -> CandidateFailure:
    return wrong_answer(failure.cause, f"On the first inputs, after its timed calls: {failure}")


def allowance_dtype(dtype: str) -> str:
    return "float64" if dtype in ("float64", "complex128") else "float32"


@dataclass(frozen=True)
class Answer:
    """What one output must hold. Without `allowed` and `other`, the argument's rtol and atol decide."""

    argument: Argument
    expected: Array
    allowed: Array | None = None
    other: Array | None = None

    @classmethod
    def of(cls, argument: Argument, blobs: Blobs) -> "Answer":
        assert argument.expected is not None
        allowed = other = None
        if argument.allowed:
            allowed = np.frombuffer(blobs[argument.allowed], allowance_dtype(argument.dtype))
            allowed = allowed.reshape(argument.shape)
        if argument.other:
            other = as_array(blobs[argument.other], argument)
        return cls(argument, as_array(blobs[argument.expected], argument), allowed, other)

    def accepts(self, got: Array) -> bool:
        good, share = self.compare(got)
        return bool(good.all()) and share <= self.argument.typical_share

    def compare(self, got: Array) -> tuple[NDArray[np.bool_], float]:
        """Which elements are right, and the root mean square of the errors as shares of those allowed."""
        argument, expected, other = self.argument, self.expected, self.other
        inexact = is_inexact(argument.dtype)
        if (
            not inexact
            and self.allowed is None
            and (other is not None or not (argument.rtol or argument.atol))
        ):
            good = got == expected if other is None else (got == expected) | (got == other)
            if argument.dtype == "bool":  # NumPy would take the poison for True.
                good = good & (got.view(np.uint8) != poison_byte("bool"))
            return np.asarray(good), 0.0
        if got.dtype.kind not in "fc" or got.itemsize < 4:
            kind = np.float32 if inexact else np.float64
            got, expected = got.astype(kind), expected.astype(kind)
            other = None if other is None else other.astype(kind)
        with np.errstate(all="ignore"):
            error = np.abs(got - expected)
            if other is not None and inexact and got.dtype.kind != "c":
                error = np.abs(got - np.clip(got, np.fmin(expected, other), np.fmax(expected, other)))
            elif other is not None:
                error = np.fmin(error, np.abs(got - other))
            allowed = (
                argument.atol + argument.rtol * np.abs(expected) if self.allowed is None else self.allowed
            )
            good = np.asarray(error <= allowed)
            if self.allowed is None or not good.all():
                good = (
                    (good & np.isfinite(expected)) | (got == expected) | (np.isnan(got) & np.isnan(expected))
                )
                error = np.where(np.isfinite(error), error, 0)
            if self.allowed is None or not inexact or got.size < _MANY_ELEMENTS:
                return np.asarray(good), 0.0
            shares = (error / allowed).reshape(-1)
            return np.asarray(good), math.sqrt(np.einsum("i,i", shares, shares) / shares.size)


def check_output(index: int, got: Array, answer: Answer, inputs: Iterable[tuple[int, Array]] = ()) -> None:
    """Raises CandidateFailure with the first element that is out of tolerance, and `inputs` at its index."""
    argument, expected = answer.argument, answer.expected
    subject = "The returned value" if argument.role == "returned" else _named(index, argument)
    good, share = answer.compare(got)
    if good.all():
        if share > argument.typical_share:
            raise wrong_answer(
                Cause.MISMATCH,
                f"{subject} is slightly wrong throughout: a typical element uses {share:.0%} of its allowed "
                f"error, and rounding explains at most {argument.typical_share:.0%}.",
            )
        return
    where = _first(~good)
    raw = got.reshape(-1)[[int(np.argmax(~good))]].tobytes()  # A NumPy bool would not keep the poison.
    cause, remark = Cause.MISMATCH, f"rtol {argument.rtol:.2g}, atol {argument.atol:.2g}"
    if answer.allowed is not None:
        remark = f"allowed error {answer.allowed[where]:.2g}"
    elif answer.other is not None:
        remark = "allowed error 0"
    if argument.role != "inout" and set(raw) == {poison_byte(argument.dtype)}:
        cause = Cause.UNWRITTEN_OUTPUT
        remark = "never written, or read before being written; a kernel that updates it needs inplace="
    elif got[where] != got[where]:
        cause, remark = Cause.NOT_A_NUMBER, "not a number"
    held = [f"argument {number} held {each[where]!s}" for number, each in inputs if each.shape == got.shape]
    values = f": got {got[where]!s}, expected {expected[where]!s}"
    if argument.private:
        values, held = "", []
    raise wrong_answer(
        cause,
        f"{subject} is wrong at {list(where)}{values} ({remark}). "
        f"{good.size - np.count_nonzero(good)} of {good.size} elements differ."
        + f" At that index, {' and '.join(held[:4])}."
        * bool(held),
    )


def check_input(index: int, argument: Argument, got: Array, initial: Array) -> None:
    """Raises CandidateFailure if an input has changed by so much as a bit."""
    word = f"u{min(got.itemsize, 8)}"
    changed = np.ascontiguousarray(got).reshape(-1).view(word) != initial.reshape(-1).view(word)
    if changed.any():
        where = _first(changed.reshape(*got.shape, -1).any(axis=-1))
        values = "" if argument.private else f" from {initial[where]!s} to {got[where]!s}"
        raise wrong_answer(
            Cause.ALTERED_INPUT,
            f"{_named(index, argument)} is an input, but changed at {list(where)}{values}. "
            "If the kernel is meant to write it, list it in outputs=.",
        )


def _named(index: int, argument: Argument) -> str:
    return f"Field {'.'.join(argument.path)} of argument {index}" if argument.path else f"Argument {index}"


def _first(mask: NDArray[np.bool_]) -> tuple[int, ...]:
    return tuple(int(axis) for axis in np.unravel_index(int(np.argmax(mask)), mask.shape))
