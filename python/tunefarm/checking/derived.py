"""Inputs for a function that comes with none: inside its domain, and spread across it."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tunefarm.checking.check import Array, is_inexact, numpy_dtype
from tunefarm.checking.precision import widened

Range = tuple[float, float]

# Tried in turn: most functions, then roots and logarithms, then acosh, then what wants negative numbers.
_RANGES: tuple[Range, ...] = ((-1, 1), (0.05, 0.95), (1.1, 4), (-0.95, -0.05), (-4, -1.1))
_MOST_ATTEMPTS = 32
_WEIGHT_SPREAD = 32  # Quantizing puts the largest weight, some four deviations out, at the type's end.


@dataclass(frozen=True)
class Use:
    """What an integer argument must be: from `least` to below `bound`."""

    least: int = 0
    bound: int | None = None
    distinct: bool = False  # It says where to store, and repeats would make the order of stores matter.
    rising: bool = False  # Neighbours are the ends of a loop, as in a sparse matrix's row starts.

    def combined(self, other: "Use") -> "Use":
        bound = min(filter(None, (self.bound, other.bound)), default=None)
        return Use(
            max(self.least, other.least), bound, self.distinct or other.distinct, self.rising or other.rising
        )


@dataclass(frozen=True)
class Uses:
    """What is known of a function. By default nothing is."""

    integers: dict[int, Use] = field(default_factory=dict)
    structural: tuple[int, ...] = ()  # Arguments of any type that become indices, loop bounds or divisors.
    opaque: bool = True  # Any integer may be an index into any axis.
    partial: bool = True  # Some of its operators have no value for some numbers.


class DerivedInputs:
    """A function from a generator to arguments. Its first call finds the ranges that `reference` takes."""

    def __init__(
        self,
        tensors: Sequence[tuple[str, tuple[int, ...]]],
        uses: Uses,
        reference: Callable[..., Sequence[Array]] | None,
        weights: Sequence[int] = (),
    ) -> None:
        self._tensors, self._uses, self._reference, self._weights = tensors, uses, reference, weights
        self._ranges: Sequence[Range] | None = None

    @property
    def structural(self) -> tuple[int, ...]:
        integers = (index for index, (dtype, _) in enumerate(self._tensors) if not is_inexact(dtype))
        return (*self._uses.structural, *(integers if self._uses.opaque else ()))

    def __call__(self, rng: np.random.Generator) -> list[Array]:
        self._ranges = self._ranges or self._finite_ranges()
        return self._drawn(rng, self._ranges)

    def _finite_ranges(self) -> Sequence[Range]:
        """One range for all the arguments if there is one; else a mix; else whatever is finite most often."""
        count = len(self._tensors)
        best, best_share = [_RANGES[0]] * count, -1.0
        if self._reference is None or not self._uses.partial:
            return best
        alike = ([each] * count for each in _RANGES)
        mixed = (list(reversed(each)) for each in itertools.product(_RANGES[:3], repeat=count))
        for ranges in itertools.islice(itertools.chain(alike, mixed), _MOST_ATTEMPTS):
            with np.errstate(all="ignore"):
                answers = self._reference(*self._drawn(np.random.default_rng(0), ranges))
            share = min(float(np.isfinite(widened(np.asarray(each))).mean()) for each in answers)
            if share > best_share + 0.01 or share == 1:
                best, best_share = ranges, share
            if share == 1:
                break
        return best

    def _drawn(self, rng: np.random.Generator, ranges: Sequence[Range]) -> list[Array]:
        return [
            np.asarray(
                rng.uniform(*ranges[index], shape)
                if is_inexact(dtype)
                else self._integers(rng, index, ranges[index])
            ).astype(numpy_dtype(dtype))
            for index, (dtype, shape) in enumerate(self._tensors)
        ]

    def _integers(self, rng: np.random.Generator, index: int, floats: Range) -> Array:
        dtype, shape = self._tensors[index]
        if dtype == "bool":
            return np.asarray(rng.integers(0, 2, shape))
        use = self._uses.integers.get(index)
        if use is None and not self._uses.opaque:
            if floats != _RANGES[0]:  # They may be on their way to a root or a logarithm too.
                return np.asarray(rng.integers(1, 12, shape))
            # All of an 8-bit type, and no more of a wider one, so that sums of products do not overflow.
            least = 0 if dtype.startswith("u") else -128
            if index in self._weights:  # Bell-shaped, as trained ones are. Some methods' speed depends on it.
                return np.asarray(least + rng.normal(128, _WEIGHT_SPREAD, shape).round().clip(0, 255))
            return np.asarray(rng.integers(least, least + 256, shape))
        use = use or Use()
        any_axis = min((extent for _, each in self._tensors for extent in each), default=1)
        bound = max(min(use.bound or any_axis, int(np.iinfo(dtype).max) + 1), use.least + 1)
        if use.distinct and bound - use.least >= math.prod(shape):
            return np.asarray(rng.permutation(np.arange(use.least, bound))[: math.prod(shape)]).reshape(shape)
        values = np.asarray(rng.integers(use.least, bound, shape))
        return np.sort(values, axis=None).reshape(shape) if use.rising else values
