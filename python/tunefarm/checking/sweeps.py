"""Sweeps: stress inputs that go as far in one direction as the reference can follow.

A sweep's level is a power of two. Its edge is found by bisection, within a bounded share of time.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from tunefarm.checking.check import Array
from tunefarm.checking.precision import is_float, masks, root_mean_square, roundoff, sample, widened
from tunefarm.checking.reference import Answers, Reference
from tunefarm.checking.stress import holds_quantities, is_as_finite
from tunefarm.support.errors import InputError

_PROBES, _PROBE_SECONDS = 10, 0.25
_AGREEMENT = 1 / 16  # How far the reference may be from its own answer in a wider type.
_PLAIN_LEVELS = 16  # Within so many, no square of an ordinary float32 overflows or underflows.
_HEADROOM = 8  # Levels left for partial sums and transformed tiles, which may exceed the answer.
_MOST_LEVELS = 900  # Beyond this the checker's own arithmetic in doubles would overflow.
_LARGEST_SHIFT = 63


@dataclass(frozen=True)
class Sweep:
    name: str  # With a place for two to the power of the level.
    change: Callable[[Array, float, np.random.Generator], Array]
    levels: Callable[[Sequence[Array]], tuple[float, float]]  # Of the inputs as they are, and the farthest.
    on_integers: bool = False
    trap: str = ""  # The floating-point event that ends a formula's domain this way.


def _ordinary(array: Array) -> Array:
    numbers = widened(sample(array))
    return np.asarray(numbers[~masks(numbers)])


def _level(size: float) -> float:
    return math.log2(size) if size else 0.0


def _upwards(arrays: Sequence[Array]) -> tuple[float, float]:
    room = (_level(float(ml_dtypes.finfo(each.dtype).max)) - _level(8 * _size(each)) for each in arrays)
    return 0, min(*room, _MOST_LEVELS)


def _downwards(arrays: Sequence[Array]) -> tuple[float, float]:
    room = (
        _level(float(ml_dtypes.finfo(each.dtype).smallest_normal)) - _level(_size(each) / 64)
        for each in arrays
    )
    return 0, min(max(*room, -_MOST_LEVELS), 0)


def _offsets(arrays: Sequence[Array]) -> tuple[float, float]:
    """At the farthest, half of the digits are left, and none in a difference of squares."""
    level = round(_level(max(map(_size, arrays))))
    return level, level - _level(max(roundoff(each.dtype) for each in arrays)) / 2


def _integer_range(arrays: Sequence[Array]) -> tuple[float, float]:
    return _level(max(float(np.abs(widened(each)).max()) for each in arrays)), max(
        _level(np.iinfo(each.dtype).max) for each in arrays
    )


def _size(array: Array) -> float:
    return root_mean_square(_ordinary(array))


def _scaled(array: Array, level: float, _: np.random.Generator) -> Array:
    return np.asarray(array * 2.0**level)


def _large_integers(array: Array, level: float, rng: np.random.Generator) -> Array:
    """With the signs and zeros that it had. Half lie near the top, so that their sums overflow."""
    top = min(int(2.0**level), int(np.iinfo(array.dtype).max))
    least = np.where(rng.random(array.shape) < 0.5, 1, top // 2 + 1).astype(array.dtype)
    return np.asarray(np.sign(array) * rng.integers(least, top, array.shape, array.dtype, endpoint=True))


OFFSET = Sweep("inputs with {} added to each", lambda array, level, _: array + 2.0**level, _offsets)
UP = Sweep("inputs times {}", _scaled, _upwards, trap="over")
DOWN = Sweep("inputs times {}", _scaled, _downwards, trap="under")
INTEGERS = Sweep("integers of up to {}", _large_integers, _integer_range, on_integers=True)
NEGATIVE = Sweep(
    "negative integers of down to -{}",
    lambda array, level, rng: -_large_integers(array, level, rng),
    lambda arrays: (level := _integer_range(arrays)[0] - 1, level + 1),
    on_integers=True,
)


@dataclass(frozen=True)
class Stop:
    """A place on a sweep, as a share of the way to its edge."""

    sweep: Sweep
    share: float = 1.0


class Sweeper:
    """`places` are those of `first` that may be changed, and `answers` are the reference's to `first`."""

    def __init__(
        self, reference: Reference, first: Sequence[Any], places: Sequence[int], answers: Answers
    ) -> None:
        self._reference, self._first, self._answers = reference, first, answers
        self._places = [at for at in places if holds_quantities(first[at]) and not self._addresses(at)]
        self._edges: dict[Sweep, float] = {}

    def at(self, stop: Stop) -> tuple[str, list[Any], Answers] | None:
        """The name, the values and the answers there. None where the reference goes nowhere."""
        sweep = stop.sweep
        if not (places := self._places_of(sweep)):
            return None
        start, farthest = sweep.levels([self._first[at] for at in places])
        if sweep not in self._edges:
            self._edges[sweep] = self._edge(sweep, start, farthest)
        if abs(way := (self._edges[sweep] - start) * stop.share) < (1 if stop.share == 1 else 8):
            return None
        values = self._values(sweep, start + way)
        answers = self._in_domain(sweep, values)
        return (sweep.name.format(f"{2.0 ** (start + way):.3g}"), values, answers) if answers else None

    def _addresses(self, at: int) -> bool:
        """Whether it holds indices or lengths: past the arrays' ends, the reference refuses or ignores it."""
        own, end = self._first[at], max(each.size for each in self._first)
        if is_float(own) or own.min() < 0 or own.max() > end:
            return False
        top = int(np.iinfo(own.dtype).max)
        beyond = [
            np.minimum(own.astype(np.uint64) + end * factor, top).astype(own.dtype) for factor in (1, 2)
        ]
        one, other = (
            self._reference.attempt([*self._first[:at], each, *self._first[at + 1 :]], self._answers)
            for each in beyond
        )
        if not (one and other):
            return True
        return 3 * end <= top and all(one[index].tobytes() == other[index].tobytes() for index in one)

    def _places_of(self, sweep: Sweep) -> list[int]:
        places = [at for at in self._places if is_float(self._first[at]) != sweep.on_integers]
        if sweep.on_integers:  # Beside larger numbers, small ones are often shift counts, which C limits.
            large = [
                at
                for at in places
                if not 0 <= self._first[at].min() <= self._first[at].max() <= _LARGEST_SHIFT
            ]
            signed = [at for at in large if self._first[at].dtype.kind == "i" and self._first[at].min() >= 0]
            return signed if sweep is NEGATIVE else large or places
        return places

    def _edge(self, sweep: Sweep, inside: float, outside: float) -> float:
        start, level, deadline = inside, outside, time.thread_time() + _PROBE_SECONDS
        for probe in range(_PROBES):
            if self._formula_holds(sweep, level) and self._in_domain(sweep, self._values(sweep, level)):
                inside = level
            else:
                outside = level
            is_close = abs(outside - inside) < (4 if abs(inside - start) > _PLAIN_LEVELS else 0.1)
            if is_close or (probe and time.thread_time() > deadline):
                break
            # Domains end either soon, as that of exp does, or where some power overflows.
            is_wide = abs(outside - start) > _PLAIN_LEVELS and inside == start
            level = (
                start + math.copysign(_PLAIN_LEVELS, outside - start) if is_wide else (inside + outside) / 2
            )
        if sweep.trap and abs(inside) > _PLAIN_LEVELS:
            return math.copysign(max(abs(inside) - _HEADROOM, _PLAIN_LEVELS), inside)
        return inside if inside == outside else inside - math.copysign(0.15, outside - start)

    def _values(self, sweep: Sweep, level: float) -> list[Any]:
        values, rng = list(self._first), np.random.default_rng(0)
        for at in self._places_of(sweep):
            if sweep.on_integers:
                values[at] = sweep.change(values[at], level, rng)
            else:
                numbers = widened(values[at])
                values[at] = np.where(masks(numbers), numbers, sweep.change(numbers, level, rng)).astype(
                    values[at].dtype
                )
        return values

    def _formula_holds(self, sweep: Sweep, level: float) -> bool:
        """Whether the reference's steps stay in range in the inputs' own type, even if it works in doubles.

        It is run on doubles that lie as far into their range as the inputs would lie into theirs.
        """
        if not sweep.trap or abs(level) <= _PLAIN_LEVELS:
            return True
        values = [widened(each) if is_float(each) else each for each in self._first]
        for at in self._places_of(sweep):
            stretch = 1024 / ml_dtypes.finfo(self._first[at].dtype).maxexp
            own = _level(_size(self._first[at]))
            far = _scaled(
                values[at],
                float(np.clip((own + level) * stretch - own, -1020, 1020)),
                np.random.default_rng(0),
            )
            values[at] = np.where(masks(values[at]), values[at], far)
        try:
            self._reference.results(values, **{sweep.trap: "raise"})
        except InputError:
            return False
        return True

    def _in_domain(self, sweep: Sweep, values: list[Any]) -> Answers | None:
        """The answers, if they are finite and the reference's own types have not spoilt them."""
        if not all(map(is_as_finite, values, self._first)):
            return None
        answers = self._reference.attempt(values, self._answers)
        if not answers or not all(is_as_finite(answers[at], each) for at, each in self._answers.items()):
            return None
        for kind in (np.int64, np.float64) if sweep.on_integers else (None,):
            wide = [_wider(each, kind) for each in values]
            is_wider = any(one.dtype != other.dtype for one, other in zip(wide, values, strict=True))
            if is_wider and (exact := self._reference.attempt(wide, answers)):
                return answers if all(_agree(answers[at], exact[at]) for at in answers) else None
        return None if sweep.on_integers else answers  # An integer that wraps leaves no other trace.


def _wider(value: Any, integers: type | None) -> Any:
    if is_float(value):
        return widened(value)
    is_narrow = integers is np.float64 or value.dtype.itemsize < 8
    return (
        value.astype(integers)
        if integers and is_narrow and value.ndim and value.dtype.kind in "iu"
        else value
    )


def _agree(written: Array, exact: Array) -> bool:
    errors = np.abs(widened(written) - widened(exact))
    if not is_float(written):
        return bool((errors <= 1 + 1e-9 * np.abs(widened(exact))).all())
    is_as_large = root_mean_square(widened(exact)) * _AGREEMENT >= errors.max(
        where=np.isfinite(errors), initial=0
    )
    return is_as_finite(exact, written) and bool(is_as_large)
