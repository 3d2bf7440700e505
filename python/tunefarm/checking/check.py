"""Comparing what a kernel wrote with what it should have written."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefarm.checking.arguments import Argument
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.status import Cause, MeasureErrorNo, Stage

Array = NDArray[Any]


def numpy_dtype(name: str) -> np.dtype[Any]:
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


def check_output(index: int, argument: Argument, got: Array, expected: Array) -> None:
    """Raises CandidateFailure with the first element that is out of tolerance."""
    good = _agreement(argument, got, expected)
    if good.all():
        return
    where = _first(~good)
    raw = got.reshape(-1)[[int(np.argmax(~good))]].tobytes()  # A NumPy bool would not keep the poison.
    cause, remark = Cause.MISMATCH, f"rtol {argument.rtol:.2g}, atol {argument.atol:.2g}"
    if argument.role != "inout" and set(raw) == {poison_byte(argument.dtype)}:
        cause = Cause.UNWRITTEN_OUTPUT
        remark = "never written, or read before being written; a kernel that updates it needs inplace="
    elif got[where] != got[where]:
        cause, remark = Cause.NOT_A_NUMBER, "not a number"
    subject = "The returned value" if argument.role == "returned" else f"Argument {index}"
    raise wrong_answer(
        cause,
        f"{subject} is wrong at {list(where)}: got {got[where]!s}, expected {expected[where]!s} ({remark}). "
        f"{good.size - np.count_nonzero(good)} of {good.size} elements differ.",
    )


def check_input(index: int, got: Array, initial: Array) -> None:
    """Raises CandidateFailure if an input has changed by so much as a bit."""
    changed = got.reshape(-1).view(np.uint8) != initial.reshape(-1).view(np.uint8)
    if changed.any():
        where = _first(changed.reshape(*got.shape, got.itemsize).any(axis=-1))
        raise wrong_answer(
            Cause.ALTERED_INPUT,
            f"Argument {index} is an input, but changed at {list(where)} from {initial[where]!s} to "
            f"{got[where]!s}. If the kernel is meant to write it, list it in outputs=.",
        )


def _agreement(argument: Argument, got: Array, expected: Array) -> NDArray[np.bool_]:
    if argument.dtype == "bool":  # NumPy would take the poison for True.
        return np.asarray((got == expected) & (got.view(np.uint8) != poison_byte("bool")))
    if not (is_inexact(argument.dtype) or argument.rtol or argument.atol):
        return np.asarray(got == expected)
    if got.dtype.kind not in "fc" or got.itemsize < 4:
        got, expected = got.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        error = np.abs(got - expected)
        good = np.asarray(error <= argument.atol)
        if good.all():  # The usual case, in a third of the passes.
            return good
        good = (error <= argument.atol + argument.rtol * np.abs(expected)) & np.isfinite(expected)
        return np.asarray(good | (got == expected) | (np.isnan(got) & np.isnan(expected)))


def _first(mask: NDArray[np.bool_]) -> tuple[int, ...]:
    return tuple(int(axis) for axis in np.unravel_index(int(np.argmax(mask)), mask.shape))
