"""A workload's seeded inputs, its reference answer and its tolerances, as a device's plain data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunefarm.checking.arguments import Argument, Role, blob_name
from tunefarm.checking.check import Array, is_inexact, poison_byte
from tunefarm.support.mistakes import mistake, place_of, users_code

_EPSILONS = {"float64": 2.0**-52, "complex128": 2.0**-52, "float32": 2.0**-23, "complex64": 2.0**-23}
_EPSILONS |= {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_FLOAT8_EPSILON = 2.0**-2
_APPROXIMATION_ULPS = 64  # What a vectorised exp or a reciprocal in place of a division may cost.
_MAX_RTOL = 0.25
_FEW_ELEMENTS = 64


@dataclass(frozen=True)
class Checking:
    """How answers are checked. Whatever is None is worked out."""

    outputs: Sequence[int] | None = None
    reference: Callable[..., Any] | None = None
    inplace: Sequence[int] | None = None
    rtol: float | None = None
    atol: float | None = None
    reduction_length: int | None = None
    may_return: bool = False  # A Python kernel may return its results instead of writing them.


def random_tensor(
    rng: np.random.Generator, dtype: np.dtype[Any], shape: Sequence[int], index_bound: int
) -> Array:
    """Values that suit any kernel: floats of both signs, and integers that are valid as indices."""
    if is_inexact(dtype.name):
        return np.asarray(rng.uniform(-1, 1, tuple(shape))).astype(dtype)
    bound = 2 if dtype.kind == "b" else min(max(index_bound, 1), 100)
    return np.asarray(rng.integers(0, bound, tuple(shape))).astype(dtype)


def as_arguments(values: object, function: object) -> list[Any]:
    """What an inputs function returned, as NumPy arrays and scalars."""
    if not isinstance(values, list | tuple):
        raise mistake(
            place_of(function), f"inputs must return a list of arguments, not {type(values).__name__}."
        )
    arguments = []
    for index, value in enumerate(values):
        if (
            not isinstance(value, np.ndarray | np.generic | int | float)
            or np.asarray(value).dtype.kind in "OSUMm"
            or np.asarray(value).dtype.names
            or isinstance(value, np.complexfloating)
        ):
            raise mistake(
                place_of(function),
                f"Argument {index} is a {type(value).__name__}. "
                "inputs must give NumPy arrays of numbers, or real numbers.",
            )
        if isinstance(value, np.ndarray):
            native = value.dtype if value.dtype.isnative else value.dtype.newbyteorder()
            arguments.append(np.array(value, native, order="C"))
        else:
            arguments.append(np.asarray(value)[()])
    return arguments


def describe_arguments(
    values: list[Any], checking: Checking
) -> tuple[tuple[Argument, ...], dict[str, bytes]]:
    """The arguments with their roles and expected contents, and the blobs that they name."""
    tensors = [index for index, value in enumerate(values) if isinstance(value, np.ndarray)]
    roles, expected = _roles_and_answers(values, tensors, checking)
    blobs: dict[str, bytes] = {}

    def stored(array: Array) -> str:
        data = array.tobytes()
        blobs[name := blob_name(data)] = data
        return name

    inputs = [values[index] for index in tensors if roles[index] != "output"]
    arguments = []
    for index, role in sorted(roles.items()):
        value = values[index] if index < len(values) else expected[index]
        if role == "scalar":
            arguments.append(Argument(role=role, dtype=value.dtype.name, value=value.item()))
            continue
        answer = expected.get(index)
        rtol, atol = _tolerances(answer, inputs, checking) if answer is not None else (0.0, 0.0)
        arguments.append(
            Argument(
                role=role,
                dtype=value.dtype.name,
                shape=value.shape,
                initial=None if role in ("output", "returned") else stored(value),
                expected=None if answer is None else stored(answer),
                rtol=rtol,
                atol=atol,
            )
        )
    return tuple(arguments), blobs


def _roles_and_answers(
    values: list[Any], tensors: list[int], checking: Checking
) -> tuple[dict[int, Role], dict[int, Array]]:
    known = checking.outputs is not None or checking.reference is not None
    roles: dict[int, Role] = dict.fromkeys(range(len(values)), "scalar")
    roles.update(dict.fromkeys(tensors, "input" if known else "free"))
    outputs = _positions("outputs", checking.outputs, values, tensors)
    inplace = _positions("inplace", checking.inplace, values, tensors)
    if checking.reference is None:
        # With no reference to probe, an output may well be read first, so it is not poisoned.
        roles.update(dict.fromkeys(outputs or (), "free"))
        roles.update(dict.fromkeys(inplace or (), "inout"))
        return roles, {}

    outputs = outputs if outputs is not None else inplace or None
    if outputs is None:
        answers = _call_reference(checking.reference, values)
        if checking.may_return:
            returned = {len(values) + position: answer for position, answer in enumerate(answers)}
            return roles | dict.fromkeys(returned, "returned"), returned
        outputs = tensors[-len(answers) :]
    probe = [
        poisoned(value) if index in outputs and index not in (inplace or ()) else value
        for index, value in enumerate(values)
    ]
    expected = _answers(checking.reference, probe, outputs)
    if inplace is None:
        # If the poison changed the answer, the kernel works in place. A comparison leaves no NaN to show it.
        unpoisoned = _answers(checking.reference, values, outputs)
        if any(unpoisoned[index].tobytes() != expected[index].tobytes() for index in outputs):
            inplace, expected = outputs, unpoisoned
    roles.update({index: "inout" if index in (inplace or ()) else "output" for index in outputs})
    return roles, expected


def _positions(
    option: str, given: Sequence[int] | None, values: list[Any], tensors: list[int]
) -> list[int] | None:
    if given is None:
        return None
    positions = [index + len(values) if index < 0 else index for index in given]
    if not set(positions) <= set(tensors):
        raise mistake(
            "", f"{option}={list(given)} must name arrays among the inputs, which are at {tensors}."
        )
    return positions


def poisoned(array: Array) -> Array:
    return (
        np.full(array.nbytes, poison_byte(array.dtype.name), np.uint8).view(array.dtype).reshape(array.shape)
    )


def _call_reference(reference: Callable[..., Any], values: list[Any]) -> list[Array]:
    with users_code("The reference failed", reference), np.errstate(all="ignore"):
        result = reference(
            *(value.copy() if isinstance(value, np.ndarray) else value.item() for value in values)
        )
        results = list(result) if isinstance(result, list | tuple) else [result]
        answers = [np.asarray(each.detach().cpu() if hasattr(each, "detach") else each) for each in results]
    if not answers or any(answer.dtype.kind in "OSU" for answer in answers):
        raise mistake(place_of(reference), "The reference must return a list with an array for each output.")
    return answers


def _answers(reference: Callable[..., Any], values: list[Any], outputs: list[int]) -> dict[int, Array]:
    answers = _call_reference(reference, values)
    if len(answers) != len(outputs):
        raise mistake(
            place_of(reference),
            f"The reference gave {len(answers)} array(s) for {len(outputs)} output(s). Return one for each.",
        )
    expected = {}
    for index, answer in zip(outputs, answers, strict=True):
        wanted = values[index]
        if answer.squeeze().shape != wanted.squeeze().shape:
            raise mistake(
                place_of(reference),
                f"The reference gave shape {answer.shape} for argument {index}, "
                f"whose shape is {wanted.shape}. "
                "Check outputs= and the order of the results.",
            )
        with np.errstate(all="ignore"):
            expected[index] = answer.reshape(wanted.shape).astype(wanted.dtype)
    return expected


def _tolerances(expected: Array, inputs: list[Array], checking: Checking) -> tuple[float, float]:
    """Rounding errors add like a random walk, so the allowance grows as a reduction length's root."""
    if not is_inexact(expected.dtype.name):
        return float(checking.rtol or 0), float(checking.atol or 0)
    floats = [array for array in (expected, *inputs) if is_inexact(array.dtype.name)]
    epsilon = max(_EPSILONS.get(array.dtype.name, _FLOAT8_EPSILON) for array in floats)
    length = checking.reduction_length or _likely_reduction(expected, inputs)
    floor = _APPROXIMATION_ULPS if epsilon <= _EPSILONS["float32"] else 4
    rtol = (
        min(epsilon * (floor + 4 * math.sqrt(length)), _MAX_RTOL) if checking.rtol is None else checking.rtol
    )
    # An element near zero is the difference of large terms, and carries their error.
    scale = _root_mean_square(expected)
    if expected.size < _FEW_ELEMENTS and len(floats) > 1:
        scale = max(scale, min(map(_root_mean_square, floats[1:])))
    return float(rtol), float(rtol * scale if checking.atol is None else checking.atol)


def _likely_reduction(output: Array, inputs: list[Array]) -> int:
    """For a kernel that we cannot look into. A matmul's inputs, flat or not, give at least its root."""
    largest = max((array.size for array in inputs), default=1)
    return max(largest // max(output.size, 1), math.isqrt(largest), 1)


def _root_mean_square(array: Array) -> float:
    magnitudes = np.abs(array[np.isfinite(array)]).astype(np.float64)
    return float(np.sqrt(np.mean(magnitudes**2))) if magnitudes.size else 0.0
