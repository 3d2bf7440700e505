"""A workload's seeded inputs, its reference answer and its tolerances, as a device's plain data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from tunefarm.checking import decoys, small_elements, tolerance
from tunefarm.checking.arguments import Argument, Role
from tunefarm.checking.check import Answer, Array, allowance_dtype, poison_byte
from tunefarm.checking.layout import Layout
from tunefarm.checking.precision import is_float, sample, widened
from tunefarm.checking.reference import Answers, Reference
from tunefarm.checking.sensitivity import Experiments
from tunefarm.checking.tolerance import Bounds
from tunefarm.records.lines import digest
from tunefarm.support.mistakes import mistake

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
    scratch: Sequence[int] = ()  # Arrays that a kernel may leave in any state.
    private: bool = False  # The inputs may be the user's own data.

    @property
    def is_given(self) -> bool:
        return self.rtol is not None or self.atol is not None


def describe_arguments(
    given: Sequence[Any], checking: Checking
) -> tuple[tuple[Argument, ...], dict[str, bytes]]:
    """The arguments with their roles and expected contents, and the blobs that they name."""
    layout = Layout(given)
    values, checking = layout.flat(given), in_flat_terms(checking, layout, given)
    known = checking.outputs is not None or checking.reference is not None
    roles: dict[int, Role] = {
        index: "scalar" if not isinstance(value, np.ndarray) else "input" if known else "free"
        for index, value in enumerate(values)
    }
    roles.update(dict.fromkeys(checking.scratch, "free"))
    if checking.reference is None:
        # With no reference to probe, an output may well be read first, so it is not poisoned.
        roles.update(dict.fromkeys(checking.outputs or (), "free"))
        roles.update(dict.fromkeys(checking.inplace or (), "inout"))
        describer = Describer(values, roles, checking)
        return layout.gathered(describer.arguments({})), describer.blobs

    reference = Reference(checking.reference, checking.outputs)
    answers, updated = _answers_and_inplace(reference, values, checking.inplace, checking.overwrites)
    for index in answers:
        roles[index] = "returned" if index >= len(values) else "inout" if index in updated else "output"
    describer = Describer(values, roles, checking)
    with np.errstate(all="ignore"):
        arguments = describer.with_answers(reference, answers, _EXPERIMENT_SECONDS)
    return layout.gathered(arguments), describer.blobs


def in_flat_terms(checking: Checking, layout: Layout, given: Sequence[Any], answers: int = 0) -> Checking:
    """`checking` for the layout's flat arrays, with its outputs worked out.

    `answers` is how many arrays the reference gives, if that is known.
    """
    tensors = [position for position, value in enumerate(given) if isinstance(value, np.ndarray)]
    outputs = _positions("outputs", checking.outputs, given, tensors)
    inplace = _positions("inplace", checking.inplace, given, tensors)
    if checking.reference is not None and outputs is None:
        outputs = inplace or None
        if outputs is None and not checking.may_return:
            copies = layout.given(layout.flat(given))
            outputs = tensors[-(answers or len(Reference(checking.reference, None).results(copies))) :]
    return replace(
        checking,
        outputs=None if outputs is None else layout.indices(outputs),
        inplace=None if inplace is None else layout.indices(inplace),
        structural=layout.indices(checking.structural),
        scratch=layout.indices(checking.scratch),
        reference=checking.reference and layout.reference(checking.reference),
    )


class Describer:
    """Turns one set of values into arguments, and gathers the blobs that those name."""

    def __init__(self, values: list[Any], roles: dict[int, Role], checking: Checking) -> None:
        self.blobs: dict[str, bytes] = {}
        self._values, self._roles, self._checking = values, roles, checking
        self._read = [index for index in range(len(values)) if roles[index] not in ("output", "free")]
        self._inputs = [values[index] for index in self._read if roles[index] != "scalar"]

    def with_answers(
        self,
        reference: Reference,
        answers: Answers,
        seconds: float,
        slack: float = 1.0,
        extreme: bool = False,
        nudge: float = tolerance.NUDGE,
    ) -> tuple[Argument, ...]:
        """Spends about `seconds` more of the reference's time on the tolerances.

        On `extreme` values a function may be ill-conditioned, which no given tolerance allows for.
        """
        checking, elements = self._checking, sum(each.size for each in answers.values())
        terms = checking.reduction_length or _likely_reduction(elements, self._inputs)
        if checking.is_given and not extreme:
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
        bounds = tolerance.derived_bounds(experiments, answers, summing, runs, nudge)
        if extreme:
            bounds = tolerance.with_conditioning(bounds, experiments, terms)
        if checking.is_given:
            bounds = {
                index: tolerance.at_least(each, *self._given_tolerances(each.expected, terms, slack))
                for index, each in bounds.items()
            }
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
            number = value.item()
            real, imaginary = (number.real, number.imag) if isinstance(number, complex) else (number, 0.0)
            return Argument(role=role, dtype=value.dtype.name, value=real, imaginary=imaginary)
        initial = None if role in ("output", "returned") else self._stored(self._values[index])
        private = self._checking.private
        return Argument(
            role=role, dtype=value.dtype.name, shape=value.shape, initial=initial, private=private
        )

    def _given_tolerances(self, expected: Array, terms: int, slack: float) -> tuple[float, float]:
        rtol, atol = tolerance.given_tolerances(expected, terms, self._checking.rtol, self._checking.atol)
        if slack > 1 and is_float(expected):  # The user's atol was chosen for answers of the usual size.
            usual = tolerance.given_tolerances(expected, terms, None, None)[1] * slack
            atol = max(atol, usual, tolerance.given_tolerances(expected, terms, max(rtol, atol), None)[1])
        return rtol, atol

    def _given(self, index: int, expected: Array, terms: int, slack: float) -> Argument:
        rtol, atol = self._given_tolerances(expected, terms, slack)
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
        self.blobs[name := digest(data)] = data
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
    reference: Reference, values: list[Any], inplace: Sequence[int] | None, overwrites: bool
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

    def is_changed(found: Answers) -> bool:
        return any(unpoisoned[index].tobytes() != found[index].tobytes() for index in outputs)

    def is_read(output: int) -> bool:
        return is_changed(reference.answers([*values[:output], probe[output], *values[output + 1 :]]))

    read = [each for each in outputs if len(outputs) == 1 or is_read(each)] if is_changed(answers) else []
    return unpoisoned, read


def _has_poison(array: Array) -> bool:
    return bytes([poison_byte(array.dtype.name)]) * array.itemsize in array.tobytes()


def _positions(
    option: str, given: Sequence[int] | None, values: Sequence[Any], tensors: list[int]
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
