"""Each output element's allowed error: how far honest rounding and reordering can move it.

An element y has a sensitivity S: its change, per unit, when every input moves by a small random share of
itself. For a sum, S is the root of the sum of the terms' squares. Adding n terms in any order with unit
roundoff u errs by some 0.3 u sqrt(n) times the greater of S and |y|, and the factors below are 10 times that.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tunefarm.checking.arguments import TYPICAL_SHARE
from tunefarm.checking.check import Array
from tunefarm.checking.precision import (
    SINGLE_ROUNDOFF,
    in_blocks,
    is_float,
    masks,
    root_mean_square,
    roundoff,
    sample,
    underflow,
    widened,
)
from tunefarm.checking.reference import Answers
from tunefarm.checking.sensitivity import Experiments, Nudge

_APPROXIMATION = 64  # Roundoffs that a polynomial exp, or a reciprocal in place of a division, may cost.
_SUM_OF_ANSWER, _SUM_OF_SENSITIVITY = 2, 4  # Times u sqrt(n).
_NARROW_OF_ANSWER, _NARROW_OF_SENSITIVITY = 3, 5  # Roundoffs of a 16-bit or 8-bit output type.
_WRITTEN_ERRORS = 8  # Times the typical error of the reference in its own precision.
# A 16-bit sum of both signs that is rounded at a few steps uses under 0.09 of its allowance. One that is
# rounded at each of 64 steps uses 0.15, and yet no single element of it is out of bounds.
_SHARE_OF_WIDE_SUM, _LONG_SUM = 1 / 8, 32
NUDGE, _INTEGER_NUDGE = 2.0**-10, 2.0**-12
OFFSET_NUDGE = 2.0**-16  # Beside a large common offset, the usual one would swamp the values' own spread.
_HONEST_NUDGE = 16  # Roundoffs, times the fourth root of the number of terms.
_LIFT = 16  # How far the other elements may raise one's sensitivity, which a few nudges can underrate.
_JUMP = 16  # A nudge that moves an element this much more one way than the other has crossed a step.


@dataclass(frozen=True)
class Summing:
    """What an honest kernel is taken to do."""

    terms: int
    slack: float = 1.0  # Widens the part that float32 sums and polynomials need.
    narrow: bool = False  # It sums 16-bit numbers in their own type, and not in float32.

    def factors(self, dtype: np.dtype[Any]) -> tuple[float, float]:
        """The allowed error per unit of |y| and per unit of S."""
        own = roundoff(dtype)
        unit, root = min(own, SINGLE_ROUNDOFF), math.sqrt(self.terms)
        # A very long sum of one sign rounds its smallest terms away, and those errors do not cancel.
        absorbed = min((self.terms * unit) ** 1.5, 1) / 4
        of_answer = self.slack * (unit * (_APPROXIMATION + _SUM_OF_ANSWER * root) + absorbed)
        of_sensitivity = self.slack * unit * (_APPROXIMATION + _SUM_OF_SENSITIVITY * root)
        if own == unit:
            return of_answer, of_sensitivity
        root = root if self.narrow else 0
        return (
            of_answer + own * (_NARROW_OF_ANSWER + root),
            of_sensitivity + own * (_NARROW_OF_SENSITIVITY + root),
        )


@dataclass(frozen=True)
class Bounds:
    """An element is right within `allowed` of `expected` or `other`; a float, also between the two."""

    expected: Array
    allowed: Array | None = None
    other: Array | None = None
    typical_share: float = TYPICAL_SHARE

    def scaled(self, factor: float) -> "Bounds":
        """A float keeps the room of one rounding."""
        assert self.allowed is not None
        least = 2 * roundoff(self.expected.dtype) * _sizes(self.expected) if is_float(self.expected) else 0
        allowed = np.maximum(self.allowed * factor, np.minimum(self.allowed, least))
        return replace(self, allowed=allowed, typical_share=TYPICAL_SHARE)


def derived_bounds(
    experiments: Experiments, written: Answers, summing: Summing, runs: int, nudge: float = NUDGE
) -> dict[int, Bounds]:
    """Calls the reference about `runs` times."""
    floats = [each for each in written.values() if is_float(each)]
    size = max([nudge, *(2 * roundoff(each.dtype) for each in floats)]) if floats else _INTEGER_NUDGE
    tried = [experiments.nudge(size, runs > 1) for _ in range(max(runs // 2, 1)) if experiments.can_nudge]
    nudges = [each for each in tried if each]
    return {
        index: _float_bounds(experiments, index, answer, nudges, summing)
        if is_float(answer)
        else _integer_bounds(experiments, index, answer, nudges, summing.terms)
        for index, answer in written.items()
    }


def exact_bounds(experiments: Experiments, written: Answers, terms: int) -> dict[int, Bounds]:
    """Around the double-precision answer alone, with no allowance for the reference's own rounding."""
    exact = {index: experiments.centre[index].astype(each.dtype) for index, each in written.items()}
    bounds = derived_bounds(experiments, exact, Summing(terms), 2)
    return {
        index: replace(each, allowed=each.allowed + _sizes(each.expected) / 8, typical_share=TYPICAL_SHARE)
        if each.allowed is not None and is_float(each.expected)
        else each
        for index, each in bounds.items()
    }


def with_conditioning(bounds: dict[int, Bounds], experiments: Experiments, terms: int) -> dict[int, Bounds]:
    """Allows for how far a nudge of the size of honest rounding moves each answer.

    Where a function is ill-conditioned, the larger nudges move it no further, and so understate that.
    """
    size = _HONEST_NUDGE * terms**0.25 * min(experiments.input_roundoff, SINGLE_ROUNDOFF)
    nudge = experiments.nudge(size, both_ways=True) if experiments.can_nudge else None
    widened_bounds = dict(bounds)
    for index, each in bounds.items() if nudge else ():
        assert nudge is not None
        centre = experiments.centre[index]
        moved = np.maximum(
            *(_distances(side[index], centre) for side in (nudge.forth, nudge.back or nudge.forth))
        )
        allowed = np.zeros(moved.shape) if each.allowed is None else each.allowed
        if (moved > allowed).any():  # Any other element may be as unlucky as the one that moved most.
            widened_bounds[index] = replace(
                each, allowed=np.maximum(allowed, 4 * moved.max()), typical_share=1.0
            )
    return widened_bounds


def at_least(bounds: Bounds, rtol: float, atol: float) -> Bounds:
    given = atol + rtol * _sizes(bounds.expected)
    allowed = given if bounds.allowed is None else np.maximum(bounds.allowed, given)
    return replace(bounds, allowed=allowed, typical_share=1.0)


def given_tolerances(
    expected: Array, terms: int, rtol: float | None, atol: float | None
) -> tuple[float, float]:
    """The user's `rtol` and `atol`, with a value for the one that is left out."""
    if not is_float(expected):
        return float(rtol or 0), float(atol or 0)
    if rtol is None:
        of_answer, of_sensitivity = Summing(terms).factors(expected.dtype)
        rtol = of_answer + of_sensitivity
    if atol is None:  # An element near zero is the difference of large terms, and carries their error.
        sizes = _sizes(expected)[~masks(widened(expected))]
        atol = rtol * root_mean_square(sizes)
    return float(rtol), float(atol)


def _float_bounds(
    experiments: Experiments, index: int, written: Array, nudges: Sequence[Nudge], summing: Summing
) -> Bounds:
    centre = widened(experiments.centre[index])
    expected = centre.astype(written.dtype)
    # A reference may name its type's largest number, or overflow on purpose.
    expected = np.where(np.isfinite(expected) & np.isfinite(written), expected, written)
    sizes, other = _sizes(expected), written
    # In units of the largest answer where squares of doubles could overflow or vanish.
    largest = float(sizes.max(initial=0))
    squares, unit = np.zeros(written.shape), largest if largest and not 1e-100 < largest < 1e100 else 1.0
    for nudge in nudges:
        moved = _distances(nudge.forth[index], centre)
        if nudge.back is not None:
            back = _distances(nudge.back[index], centre)
            less, more = np.minimum(moved, back), np.maximum(moved, back)
            if (jumped := more > _JUMP * less).any():
                beyond = np.where(moved > back, nudge.forth[index], nudge.back[index]).astype(written.dtype)
                other = np.where(jumped & (more > _distances(other, centre)), beyond, other)
            moved = np.where(jumped, less, more)
        moved /= nudge.size * unit
        squares += np.square(moved, out=moved)
    own = unit * np.sqrt(squares / len(nudges)) if nudges else np.where(masks(widened(expected)), 0, sizes)
    # Without a wider answer, the reference's rounding adds to the kernel's.
    summing = summing if experiments.is_wide else replace(summing, slack=2 * summing.slack)
    of_answer, of_sensitivity = summing.factors(written.dtype)
    pooled = _pooled(own, sizes, experiments.input_size)
    allowed = in_blocks(lambda size, each: of_answer * size + of_sensitivity * each, sizes, pooled)
    typical_share = TYPICAL_SHARE
    if experiments.is_wide:
        # The function as it was written is right by definition, and so is its like in another order.
        errors = _distances(sample(written), sample(expected))
        shares = errors / np.maximum(sample(allowed), np.finfo(np.float64).tiny)
        excess = _WRITTEN_ERRORS * math.sqrt(np.mean(np.minimum(shares, 1e6) ** 2)) if shares.size else 0
        allowed *= max(excess, 1)
        if _is_wide_sum(centre, written.dtype, summing):
            typical_share = max(_SHARE_OF_WIDE_SUM, TYPICAL_SHARE * min(excess, 1))
    allowed += underflow(written.dtype)
    other = in_blocks(_if_far, other, expected, allowed)
    return Bounds(expected, allowed, None if other.tobytes() == expected.tobytes() else other, typical_share)


def _if_far(other: Array, expected: Array, allowed: Array) -> Array:
    return np.where(_sizes(widened(other) - widened(expected)) > allowed / 4, other, expected)


def _is_wide_sum(centre: Array, dtype: np.dtype[Any], summing: Summing) -> bool:
    """Whether 16-bit answers of both signs come from long sums that are to be kept in float32."""
    if dtype.itemsize != 2 or summing.narrow or summing.slack > 1 or summing.terms < _LONG_SUM:
        return False
    return bool((centre < 0).any() and (centre > 0).any())


def _pooled(own: Array, sizes: Array, input_size: float) -> Array:
    """Sensitivities with what the other elements tell of them."""
    seen = sample(own)
    seen = seen[seen > 0] if seen.any() else own[own > 0]
    if not seen.size:
        return own
    median, high = np.quantile(seen, [0.5, 0.9])
    # No nudge shows a cancellation inside the function, such as that of 1 + erf(x) far below zero.
    floor = max(median, min(seen.mean(), input_size))
    return in_blocks(
        lambda each, size: np.maximum(np.maximum(each, floor), np.minimum(_LIFT * (each + size), high)),
        own,
        sizes,
    )


def _integer_bounds(
    experiments: Experiments, index: int, written: Array, nudges: Sequence[Nudge], terms: int
) -> Bounds:
    """Exact, but for elements that lie at the edge between two answers."""
    if not nudges:
        return Bounds(written)
    numbers, other, allowed = widened(written), written, np.zeros(written.shape)
    honest = sum(Summing(terms).factors(np.dtype(np.float32)))
    leaps = False
    for nudge in nudges:
        sides = [side[index] for side in (nudge.forth, nudge.back) if side]
        moves = [widened(side) - numbers for side in sides]
        for side, move in zip(sides, moves, strict=True):
            other = np.where(np.abs(move) == 1, side, other)
        # Where units are finer than the nudge, the integer behaves like the float that it was rounded from.
        smooth = (np.abs(moves[0]) > 1) & (np.abs(moves[0] + moves[-1]) <= 2)
        allowed = np.maximum(allowed, smooth * np.ceil(honest * np.abs(moves[0]) / nudge.size))
        leaps = leaps or any(((np.abs(move) > 1) & ~smooth).any() for move in moves)
    # An index may leap to a rival that is better by no more than rounding.
    if leaps and (slight := experiments.nudge(honest / 4, both_ways=True)):
        for answers in filter(None, (slight.forth, slight.back, experiments.centre)):
            other = np.where(answers[index] != written, answers[index], other)
    other = other.astype(written.dtype)
    return Bounds(written, allowed if allowed.any() else None, other if (other != written).any() else None)


def _distances(first: Array, second: Array) -> Array:
    return in_blocks(lambda one, other: _sizes(widened(one) - widened(other)), first, second)


def _sizes(values: Array) -> Array:
    """Magnitudes in double precision, with zero for what is not finite."""
    sizes = np.abs(values if values.dtype in (np.float64, np.complex128) else widened(values))
    return np.asarray(sizes if np.isfinite(sizes.max(initial=0)) else np.where(np.isfinite(sizes), sizes, 0))
