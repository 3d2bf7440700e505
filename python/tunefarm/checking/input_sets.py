"""The further inputs of the deep check, with their answers: more draws, and stress inputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from tunefarm.checking.arguments import Argument, InputSet
from tunefarm.checking.layout import Layout, as_arguments, flattened
from tunefarm.checking.precision import is_float, roundoff, widened
from tunefarm.checking.problem import INPUT_SEED, Checking, Describer, in_flat_terms
from tunefarm.checking.reference import Answers, Reference
from tunefarm.checking.small_elements import has_many_small
from tunefarm.checking.stress import NEAR_COPIES, STRESSES, Stress, is_as_finite
from tunefarm.checking.sweeps import DOWN, INTEGERS, NEGATIVE, OFFSET, UP, Stop, Sweeper
from tunefarm.checking.tolerance import NUDGE, OFFSET_NUDGE

Draw = Callable[[np.random.Generator], Sequence[Any]]
Made = tuple[InputSet, dict[str, bytes]]

EXACT = "the same inputs, against their answer in double precision"
SMALL = "the answer's smallest elements, each held to its own size"
REPEATED = "indices that repeat"
# In the order in which they are made. A number is a further draw.
PLAN: tuple[int | str | Stress | Stop, ...] = (
    1,
    EXACT,
    *STRESSES[:3],
    Stop(OFFSET),
    Stop(INTEGERS),
    2,
    *STRESSES[3:],
    Stop(UP),
    Stop(DOWN),
    Stop(NEGATIVE),
    REPEATED,
    *NEAR_COPIES,
    SMALL,
    Stop(UP, 1 / 3),
    Stop(DOWN, 1 / 4),
    Stop(INTEGERS, 1 / 2),
    *range(3, 16),
)
_SET_SECONDS = 0.4  # Of the reference's time, beyond the two calls that every set needs.
_STRESS_SLACK = 8.0  # Stress looks for gross failures, and honest code may be less accurate there.
_FEW_ELEMENTS = 1 << 12  # Outputs this small show a rare fault rarely, and get six more draws.
_CHEAP_BYTES = 1 << 18  # With inputs this small too, they get all the draws of the plan.
_POOR_ACCURACY = 0.25
_FLOOR_ROUNDINGS = 32


class InputSets:
    """`arguments` describe the first draw, and every set has their roles and shapes."""

    def __init__(self, draw: Draw, checking: Checking, arguments: Sequence[Argument]) -> None:
        given = as_arguments(draw(np.random.default_rng(INPUT_SEED)), draw)
        self._draw, self._layout = draw, Layout(given)
        written = sum(each.role in ("output", "inout") for each in arguments)
        checking, flat = in_flat_terms(checking, self._layout, given, written), flattened(arguments)
        assert checking.reference is not None
        self._checking = replace(checking, reduction_length=max(each.terms for each in flat))
        self._roles = {index: each.role for index, each in enumerate(flat)}
        self._first, self._outline = self._layout.flat(given), list(map(_outline, given))
        self._reference = Reference(checking.reference, checking.outputs)
        self._answers = self._reference.answers(self._first)
        self._changeable = [
            index
            for index in range(len(self._first))
            if self._roles[index] in ("input", "inout") and index not in checking.structural
        ]
        self._sweeper = Sweeper(self._reference, self._first, self._changeable, self._answers)

    def make(self, position: int) -> Made | None:
        """The set at this place in PLAN, or None if it does not apply."""
        step = PLAN[position]
        with np.errstate(all="ignore"):
            if isinstance(step, Stress):
                made = self._stressed(step, np.random.default_rng(position))
            elif isinstance(step, Stop):
                made = self._swept(step)
            elif isinstance(step, int):
                made = self._another_draw(step)
            else:
                made = {EXACT: self._exact, SMALL: self._small_elements, REPEATED: self._repeated}[step]()
        return made and (
            msgspec.structs.replace(made[0], arguments=self._layout.gathered(made[0].arguments)),
            made[1],
        )

    def _swept(self, stop: Stop) -> Made | None:
        if (found := self._sweeper.at(stop)) is None:
            return None
        # Terms with a common offset round alike, so their errors add up and do not cancel.
        slack = max(_STRESS_SLACK, (self._checking.reduction_length or 1) ** 0.5 / 4 * (stop.sweep is OFFSET))
        floor = self._floor() if stop.sweep is DOWN else 0.0
        nudge = OFFSET_NUDGE if stop.sweep is OFFSET else NUDGE
        return self._described(*found, slack, extreme=True, floor=floor, nudge=nudge)

    def _floor(self) -> float:
        """A function that saturates, as tanh does, has a scale that tiny inputs do not shrink."""
        larger = [
            each * 16 if at in self._changeable and is_float(each) else each
            for at, each in enumerate(self._first)
        ]
        grown, floor = self._reference.attempt(larger, self._answers) or {}, 0.0
        for index, each in grown.items():
            if (
                is_float(each)
                and each.size
                and np.abs(each).max() <= 1.5 * (peak := np.abs(self._answers[index]).max())
            ):
                floor = max(floor, _FLOOR_ROUNDINGS * roundoff(each.dtype) * float(peak))
        return floor

    def _repeated(self) -> Made | None:
        """Distinct indices may repeat if the reference's answer does not then depend on their order."""
        for at in self._changeable:
            indices = self._first[at]
            if (
                indices.dtype.kind in "iu"
                and indices.ndim == 1
                and len(np.unique(indices)) == len(indices) > 2
            ):
                values = [
                    np.repeat(each[::2], 2)[: len(each)] if own == at else each
                    for own, each in enumerate(self._first)
                ]
                backwards = [
                    each[::-1] if own in self._changeable and each.shape[:1] == indices.shape else each
                    for own, each in enumerate(values)
                ]
                one, other = (self._reference.attempt(each, self._answers) for each in (values, backwards))
                is_sorted = bool((indices[1:] > indices[:-1]).all())
                if (
                    one
                    and other
                    and not is_sorted
                    and all(np.allclose(widened(one[own]), widened(other[own])) for own in one)
                ):
                    return self._described(REPEATED, values, one, _STRESS_SLACK)
        return None

    def _another_draw(self, number: int) -> Made | None:
        if number > 2 and sum(each.size for each in self._answers.values()) > _FEW_ELEMENTS:
            return None
        if number > 8 and sum(each.nbytes for each in self._first) > _CHEAP_BYTES:
            return None
        given = as_arguments(self._draw(np.random.default_rng(INPUT_SEED + number)), self._draw)
        if list(map(_outline, given)) != self._outline:
            return None
        values = self._layout.flat(given)
        values = [new if isinstance(new, np.ndarray) else self._first[at] for at, new in enumerate(values)]
        if self._is_first(values) or not (answers := self._reference.attempt(values, self._answers)):
            return None
        return self._described(
            f"draw {number + 1} of the inputs (seed {INPUT_SEED + number})", values, answers
        )

    def _stressed(self, stress: Stress, rng: np.random.Generator) -> Made | None:
        places = [index for index in self._changeable if stress.takes(self._first[index])]
        if stress.only is not None:
            places = [places[stress.only]] if len(places) > (stress.only == 0) else []
        for attempt in range(len(stress.floats) if places else 0):
            values = list(self._first)
            for ordinal, index in enumerate(places):
                values[index] = stress.applied(values[index], attempt, rng, ordinal)
            if self._is_first(values) or not all(is_as_finite(values[at], self._first[at]) for at in places):
                continue
            answers = self._reference.attempt(values, self._answers)
            if answers and all(is_as_finite(answers[index], each) for index, each in self._answers.items()):
                terms = self._checking.reduction_length or 1
                slack = max(_STRESS_SLACK, terms**0.5 / 4 if stress.correlated else 0)
                return self._described(stress.name, values, answers, slack, near=stress.only is not None)
        return None

    def _exact(self) -> Made | None:
        """For a function whose own rounding ruins its answer, so that a kernel that does better is known."""
        if self._checking.is_given or not any(is_float(each) and each.itemsize < 4 for each in self._first):
            return None
        wide = [widened(each) if is_float(each) else each for each in self._first]
        exact = self._reference.attempt(wide, self._answers) or {}
        if not any(
            np.linalg.norm(widened(self._answers[index]) - each) > _POOR_ACCURACY * np.linalg.norm(each)
            for index, each in exact.items()
            if is_float(each)
        ):
            return None
        describer = Describer(self._first, self._roles, self._checking)
        arguments = describer.against_exact_answer(self._reference, self._answers)
        return InputSet(name=EXACT, arguments=arguments, stress=True), describer.blobs

    def _small_elements(self) -> Made | None:
        if self._checking.is_given or not any(map(has_many_small, self._answers.values())):
            return None
        describer = Describer(self._first, self._roles, self._checking)
        if (arguments := describer.for_small_elements(self._reference, self._answers)) is None:
            return None
        return InputSet(name=SMALL, arguments=arguments, stress=True), describer.blobs

    def _described(
        self,
        name: str,
        values: list[Any],
        answers: Answers,
        slack: float = 1.0,
        near: bool = False,
        extreme: bool = False,
        floor: float = 0.0,
        nudge: float = NUDGE,
    ) -> Made:
        checking = self._checking
        checking = replace(checking, atol=max(floor, checking.atol or 0)) if floor else checking
        describer = Describer(values, self._roles, checking)
        arguments = describer.with_answers(self._reference, answers, _SET_SECONDS, slack, extreme, nudge)
        return InputSet(name=name, arguments=arguments, stress=slack > 1, near_copy=near), describer.blobs

    def _is_first(self, values: list[Any]) -> bool:
        return all(
            new.tobytes() == old.tobytes()
            for index, (new, old) in enumerate(zip(values, self._first, strict=True))
            if self._roles[index] not in ("output", "free")
        )


def _outline(value: Any) -> object:
    """What a kernel was built for. A whole number may be a length, and the arrays may depend on it."""
    counts = not isinstance(value, np.ndarray) and not is_float(value)
    return value.dtype, value.shape, value.item() if counts else None
