"""A workload's seeded inputs, its reference answer and its tolerances, as a device's plain data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from tunefarm.checking import decoys, small_elements, tolerance
from tunefarm.checking.arguments import Argument, Role, blob_name
from tunefarm.checking.check import Answer, Array, allowance_dtype, poison_byte
from tunefarm.checking.precision import is_float, sample, widened
from tunefarm.checking.reference import Answers, Reference
from tunefarm.checking.sensitivity import Experiments
from tunefarm.checking.tolerance import Bounds
from tunefarm.support.mistakes import mistake, place_of

INPUT_SEED = 0  # Fixed, so that a resumed run and every device see the same inputs.
_EXPERIMENT_SECONDS = 1.0  # Of the reference's time as a workload loads, beyond one nudge.
_TIGHTENINGS = 8  # Halvings of a tolerance that lets a decoy pass.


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
    overwrites: bool = False  # The reference is known not to read its outputs.
    sums_narrowly: bool = False  # The reference is known to keep its totals in its output's 16-bit type.
    structural: Sequence[int] = ()  # Inputs that stress must leave alone: indices, divisors and their like.

    @property
    def is_given(self) -> bool:
        return self.rtol is not None or self.atol is not None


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
    known = checking.outputs is not None or checking.reference is not None
    roles: dict[int, Role] = dict.fromkeys(range(len(values)), "scalar")
    roles.update(dict.fromkeys(tensors, "input" if known else "free"))
    outputs = _positions("outputs", checking.outputs, values, tensors)
    inplace = _positions("inplace", checking.inplace, values, tensors)
    if checking.reference is None:
        # With no reference to probe, an output may well be read first, so it is not poisoned.
        roles.update(dict.fromkeys(outputs or (), "free"))
        roles.update(dict.fromkeys(inplace or (), "inout"))
        describer = Describer(values, roles, checking)
        return describer.arguments({}), describer.blobs
    reference = Reference(checking.reference, outputs if outputs is not None else inplace or None)
    if reference.outputs is None and not checking.may_return:
        reference.outputs = tensors[-len(reference.results(values)) :]
    answers, updated = _answers_and_inplace(reference, values, inplace, checking.overwrites)
    for index in answers:
        roles[index] = "returned" if index >= len(values) else "inout" if index in updated else "output"
    describer = Describer(values, roles, checking)
    with np.errstate(all="ignore"):
        return describer.with_answers(reference, answers, _EXPERIMENT_SECONDS), describer.blobs


class Describer:
    """Turns one set of values into arguments, and gathers the blobs that those name."""

    def __init__(self, values: list[Any], roles: dict[int, Role], checking: Checking) -> None:
        self.blobs: dict[str, bytes] = {}
        self._values, self._roles, self._checking = values, roles, checking
        self._read = [index for index in range(len(values)) if roles[index] != "output"]
        self._inputs = [values[index] for index in self._read if roles[index] != "scalar"]

    def with_answers(
        self, reference: Reference, answers: Answers, seconds: float, slack: float = 1.0
    ) -> tuple[Argument, ...]:
        """Spends about `seconds` more of the reference's time on the tolerances."""
        checking, elements = self._checking, sum(each.size for each in answers.values())
        terms = checking.reduction_length or _likely_reduction(elements, self._inputs)
        if checking.is_given:
            return self.arguments(
                {index: self._given(index, each, terms, slack) for index, each in answers.items()}
            )
        affordable = int(seconds / max(reference.seconds, 1e-6))
        halves = any(is_float(each) and each.itemsize < 4 for each in (*self._inputs, *answers.values()))
        experiments = Experiments(reference, self._values, self._read, answers, halves or affordable >= 3)
        if not checking.reduction_length and affordable >= 3 and (found := experiments.terms()):
            terms = max(found, max(each.size for each in self._inputs) // max(elements, 1))
        # Many elements tell of one another. A few need more nudges, and so do integers, which have edges.
        floats = all(map(is_float, answers.values()))
        wanted = 8 if elements < 1 << 10 else 2 if elements > 1 << 16 and floats else 4
        runs = max(min(wanted, affordable - 1), 1 if floats else 2)
        summing = tolerance.Summing(terms, slack, checking.sums_narrowly)
        bounds = tolerance.derived_bounds(experiments, answers, summing, runs)
        describe = self._derived if slack == 1 else self._bounded  # The user's own inputs check the check.
        return self.arguments({index: describe(index, each, terms) for index, each in bounds.items()})

    def against_exact_answer(self, reference: Reference, answers: Answers) -> tuple[Argument, ...]:
        terms = self._checking.reduction_length or 1
        experiments = Experiments(reference, self._values, self._read, answers, widen=True)
        bounds = tolerance.exact_bounds(experiments, answers, terms)
        return self.arguments({index: self._derived(index, each, terms) for index, each in bounds.items()})

    def for_small_elements(self, reference: Reference, answers: Answers) -> tuple[Argument, ...] | None:
        experiments = Experiments(reference, self._values, self._read, answers, widen=True)
        if (bounds := small_elements.relative_bounds(experiments, answers)) is None:
            return None
        terms = self._checking.reduction_length or 1
        return self.arguments({index: self._bounded(index, each, terms) for index, each in bounds.items()})

    def arguments(self, outputs: dict[int, Argument]) -> tuple[Argument, ...]:
        return tuple(
            outputs.get(index) or self._plain(index, self._values[index]) for index in sorted(self._roles)
        )

    def _plain(self, index: int, value: Any) -> Argument:
        role = self._roles[index]
        if role == "scalar":
            return Argument(role=role, dtype=value.dtype.name, value=value.item())
        initial = None if role in ("output", "returned") else self._stored(self._values[index])
        return Argument(role=role, dtype=value.dtype.name, shape=value.shape, initial=initial)

    def _given(self, index: int, expected: Array, terms: int, slack: float) -> Argument:
        rtol, atol = tolerance.given_tolerances(expected, terms, self._checking.rtol, self._checking.atol)
        if slack > 1 and is_float(expected):  # The user's atol was chosen for answers of the usual size.
            atol = max(atol, tolerance.given_tolerances(expected, terms, None, None)[1] * slack)
        argument = msgspec.structs.replace(
            self._plain(index, expected), expected=self._stored(expected), rtol=rtol, atol=atol, terms=terms
        )
        decoy = decoys.passing_decoy(expected, self._inputs, Answer(argument, expected).accepts)
        doubt = decoy and f"{decoy} would pass with rtol {rtol:.2g} and atol {atol:.2g}"
        return msgspec.structs.replace(argument, doubt=decoys.blindness(expected, self._inputs) or doubt)

    def _derived(self, index: int, bounds: Bounds, terms: int) -> Argument:
        expected, argument = bounds.expected, self._plain(index, bounds.expected)

        def decoy_within(tried: Bounds) -> str:
            answer = Answer(argument, expected, tried.allowed, tried.other)
            return decoys.passing_decoy(expected, self._inputs, answer.accepts)

        if (decoy := decoy_within(bounds)) and bounds.allowed is not None:
            tighter = (bounds.scaled(0.5**halvings) for halvings in range(1, _TIGHTENINGS + 1))
            if found := next((each for each in tighter if not decoy_within(each)), None):
                bounds, decoy = found, ""
        rtol, atol = _enclosing(bounds)
        doubt = decoys.blindness(expected, self._inputs) or (decoy and f"{decoy} is within rounding of it")
        return msgspec.structs.replace(self._bounded(index, bounds, terms), rtol=rtol, atol=atol, doubt=doubt)

    def _bounded(self, index: int, bounds: Bounds, terms: int) -> Argument:
        argument = self._plain(index, bounds.expected)
        kind = allowance_dtype(argument.dtype)
        return msgspec.structs.replace(
            argument,
            expected=self._stored(bounds.expected),
            allowed=None if bounds.allowed is None else self._stored(np.asarray(bounds.allowed, kind)),
            other=None if bounds.other is None else self._stored(bounds.other),
            typical_share=bounds.typical_share,
            terms=terms,
        )

    def _stored(self, array: Array) -> str:
        data = array.tobytes()
        self.blobs[name := blob_name(data)] = data
        return name


def _enclosing(bounds: Bounds) -> tuple[float, float]:
    """An rtol and an atol that accept all that `bounds` does."""
    if bounds.allowed is None and bounds.other is None:
        return 0.0, 0.0
    expected = widened(bounds.expected)
    reach = np.zeros(expected.shape) if bounds.allowed is None else bounds.allowed
    if bounds.other is not None:
        reach = reach + np.abs(widened(bounds.other) - expected)
    shares = sample(reach) / np.abs(sample(expected))
    shares = shares[np.isfinite(shares)]
    rtol = float(np.median(shares)) if shares.size and is_float(bounds.expected) else 0.0
    rest = reach - rtol * np.abs(expected)
    return rtol, float(np.max(rest, where=np.isfinite(rest), initial=0))


def _answers_and_inplace(
    reference: Reference, values: list[Any], inplace: list[int] | None, overwrites: bool
) -> tuple[Answers, Sequence[int]]:
    outputs = reference.outputs or ()
    probe = [
        poisoned(value) if index in outputs and index not in (inplace or ()) else value
        for index, value in enumerate(values)
    ]
    answers = reference.answers(probe)
    if inplace is not None or not outputs:
        return answers, inplace or ()
    if overwrites and not any(_has_poison(answers[index]) for index in outputs):
        return answers, ()
    # If the poison changed the answer, the kernel works in place. A comparison leaves no NaN to show it.
    unpoisoned = reference.answers(values)
    differs = any(unpoisoned[index].tobytes() != answers[index].tobytes() for index in outputs)
    return unpoisoned, outputs if differs else ()


def _has_poison(array: Array) -> bool:
    return bytes([poison_byte(array.dtype.name)]) * array.itemsize in array.tobytes()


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


def _likely_reduction(elements: int, inputs: list[Array]) -> int:
    """From the shapes alone. A matmul's inputs, flat or not, give at least its root."""
    largest = max((array.size for array in inputs), default=1)
    longest = max((max(array.shape) for array in inputs if array.ndim > 1), default=1)
    return max(largest // max(elements, 1), math.isqrt(largest), longest)
