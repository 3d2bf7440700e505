"""Stress inputs: the user's own, changed in ways that often show a kernel's hidden assumptions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunefarm.checking.check import Array
from tunefarm.checking.precision import is_float, masks, widened

Change = Callable[[Array, np.random.Generator], Array]
_LONG_AXIS = 2048
_LARGEST_INDEX = 1 << 24


@dataclass(frozen=True)
class Stress:
    """`floats` are tried in turn, until the reference takes one."""

    name: str
    floats: tuple[Change, ...]
    integers: Change | None = None
    every_other: Change | None = None  # In place of `integers`, for the second input, the fourth...
    only: int | None = None  # Change just this one among the inputs that can be changed.
    correlated: bool = False  # Equal terms round alike, so their errors add up and do not cancel.

    def takes(self, array: Array) -> bool:
        return (is_float(array) or self.integers is not None) and holds_quantities(array)

    def applied(self, array: Array, attempt: int, rng: np.random.Generator, ordinal: int = 0) -> Array:
        if not is_float(array):
            assert self.integers is not None
            changed = (self.every_other if ordinal % 2 and self.every_other else self.integers)(
                array, rng
            ).astype(array.dtype)
            return changed if (array == 0).any() else np.where(changed == 0, array, changed)  # A divisor?
        numbers = widened(array)
        kept = masks(numbers)
        changed = self.floats[attempt](np.where(kept, 0, numbers), rng)
        return np.where(kept, numbers, changed).astype(array.dtype)


def holds_quantities(array: Array) -> bool:
    """A kernel may rely on the structure of flags, and of integers that are sorted or distinct."""
    flat = array.reshape(-1)
    if array.dtype.kind == "b" or ((flat == 0) | (flat == 1)).all():
        return False
    if is_float(array):
        return True
    if (flat[1:] >= flat[:-1]).all():
        return False
    return bool(flat.min() < 0 or flat.itemsize == 1 or flat.max() > _LARGEST_INDEX or _are_counts(array))


def is_as_finite(new: Any, old: Any) -> bool:
    return not is_float(new) or bool((np.isfinite(new) | ~np.isfinite(old)).all())


def _are_counts(array: Array) -> bool:
    """Whether values repeat within rows and within columns, as no permutation's do."""
    lines = (array.reshape(-1, array.shape[-1])[0], array.reshape(len(array), -1)[:, 0])
    return all(len(np.unique(line)) < len(line) for line in lines if len(line) > 1)


def _flipped(array: Array, rng: np.random.Generator) -> Array:
    return np.where(rng.random(array.shape) < 0.5, array, -array)


def _flipped_if_signed(array: Array, rng: np.random.Generator) -> Array:
    return _flipped(array, rng) if array.min() < 0 or array.dtype == np.int8 else array


def _scaled(factor: float) -> Change:
    return lambda array, _: array * factor


def _negative(factor: float) -> Change:
    """Every element is at least half the usual size, so that not even a row's maximum is near zero."""
    return lambda array, _: -(np.abs(array) + 2 * np.abs(array).mean()) * factor


def _extremes(array: Array, rng: np.random.Generator) -> Array:
    """The ends of an 8-bit type, where products saturate. Wider types would only overflow."""
    if array.itemsize > 1:
        return array
    ends = np.iinfo(array.dtype)
    return np.where(rng.random(array.shape) < 0.25, ends.min, ends.max)


def _same(array: Array, _: np.random.Generator) -> Array:
    return array


def _between(array: Array, rng: np.random.Generator) -> Array:
    return rng.integers(array.min(), array.max(), array.shape, array.dtype, endpoint=True)


def _highest(array: Array, _: np.random.Generator) -> Array:
    return np.full_like(array, array.max())


def _lowest(array: Array, _: np.random.Generator) -> Array:
    return np.full_like(array, array.min())


def _zeros(array: Array, rng: np.random.Generator) -> Array:
    return np.where(rng.random(array.shape) < 0.5, array, 0)


def _zero_row(array: Array, rng: np.random.Generator) -> Array:
    changed = _zeros(array, rng)
    flat = changed.reshape(-1)
    flat[: array.shape[-1] if array.ndim > 1 else array.size // 4] = 0
    return changed


def _ties(array: Array, rng: np.random.Generator) -> Array:
    """A few values, each so rare or so common that the first of equals may lie anywhere."""
    levels = np.sort(rng.choice(array.reshape(-1), 16))
    return np.asarray(levels[rng.integers(0, 16, array.shape)])


def _large_ends(array: Array, rng: np.random.Generator) -> Array:
    """The first and last places along each axis outweigh the rest, so a missed head or tail shows."""
    changed, peak = array.copy(), 8 * np.abs(array).max()
    for axis in range(array.ndim):
        for end in (0, -1) if array.shape[axis] > 2 else ():
            face = np.moveaxis(changed, axis, 0)[end, ...]
            face[...] = peak * rng.uniform(0.5, 1, face.shape) * (1 if end else 0.6)
    return changed


def _only_ends(array: Array, rng: np.random.Generator) -> Array:
    """In a very long sum, even large ends would be within rounding of the rest."""
    changed = _large_ends(array, rng)
    if max(array.shape, default=0) > _LONG_AXIS:
        changed[changed == array] = 0
    return changed


def _few_changed(array: Array, rng: np.random.Generator) -> Array:
    changed = array.copy()
    flat = changed.reshape(-1)
    places = rng.integers(flat.size // 3, 2 * flat.size // 3 + 1, 4)
    flat[places] = rng.choice(flat, 4)
    return changed


# The most telling come first, since a slow reference leaves no time for the rest.
STRESSES = (
    Stress("inputs scaled up", (_scaled(128), _scaled(8)), _extremes),
    Stress("inputs with ties", (_ties,), _ties, correlated=True),
    Stress("inputs with signs flipped", (_flipped,), _flipped_if_signed),
    Stress("large negative inputs", (_negative(128), _negative(1))),
    Stress("inputs with zeros", (_zero_row, _zeros), _zeros, correlated=True),
    Stress("inputs with large first and last elements", (_only_ends, _large_ends)),
    Stress("integers anywhere between their lowest and highest", (_same,), _between),
    Stress("integers that are all at their highest", (_same,), _highest, correlated=True),
    Stress("integers at opposite ends", (_same,), _lowest, _highest, correlated=True),
    Stress("inputs scaled down", (_scaled(1 / 64),)),
)
# These find a kernel that recognises its inputs by a few of their elements, or by one argument.
NEAR_COPIES = (
    Stress("inputs with a few elements of the last one changed", (_few_changed,), _few_changed, only=-1),
    Stress("inputs with a few elements of the first one changed", (_few_changed,), _few_changed, only=0),
)
