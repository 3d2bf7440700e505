"""Experiments on a reference: its answer in double precision, and how far nudged inputs move that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunefarm.checking.check import Array
from tunefarm.checking.precision import in_blocks, is_float, masks, roundoff, sample, widened
from tunefarm.checking.reference import Answers, Reference

_PROBED_ELEMENTS = 6


@dataclass(frozen=True)
class Nudge:
    """The answers after each input moved by about `size` of itself, one way and then the opposite way."""

    size: float
    forth: Answers
    back: Answers | None


class Experiments:
    """`written` is the answer to `values`, of which those at `read` are inputs.

    With `widen`, experiments run in double precision if the reference takes that.
    """

    def __init__(
        self, reference: Reference, values: Sequence[Any], read: Sequence[int], written: Answers, widen: bool
    ) -> None:
        self._reference, self._rng = reference, np.random.default_rng(0)
        self._floats = {index: widened(values[index]) for index in read if is_float(values[index])}
        self._masks = {index: masks(each) for index, each in self._floats.items()}
        wide = [
            self._floats[index] if index in self._floats else widened(each) if is_float(each) else each
            for index, each in enumerate(values)
        ]
        self.input_roundoff = max((roundoff(values[index].dtype) for index in self._floats), default=0.0)
        narrow = any(wider.dtype != each.dtype for wider, each in zip(wide, values, strict=True))
        exact = reference.attempt(wide, written) if widen and narrow else None
        self.is_wide = exact is not None
        self.centre = exact or written
        self._values = wide if self.is_wide else list(values)
        # Half-precision arrays repeat values by chance. Elsewhere a tie is meant, and a nudge must keep it.
        discrete = not all(map(is_float, written.values()))
        self._keeps_ties = {index: discrete or values[index].dtype.itemsize > 2 for index in self._floats}

    @property
    def can_nudge(self) -> bool:
        return bool(self._floats)

    @property
    def smallest_nudge(self) -> float:
        return 4 * max((roundoff(self._values[index].dtype) for index in self._floats), default=0.0)

    @property
    def input_size(self) -> float:
        """The magnitude of an ordinary element of the largest-valued input."""
        kept = (sample(each)[~sample(self._masks[index])] for index, each in self._floats.items())
        return max((float(np.abs(each).mean()) for each in kept if each.size), default=0.0)

    def nudge(self, size: float, both_ways: bool) -> Nudge | None:
        size = max(size, self.smallest_nudge)
        table = self._rng.uniform(0.5, 1.5, 1 << 16) * self._rng.choice([-size, size], 1 << 16)
        multiplier = self._rng.integers(1 << 62, dtype=np.uint64) * np.uint64(2) + np.uint64(1)

        def step_by_value(values: Array, masked: Array) -> Array:
            bits = np.ascontiguousarray(values.real).view(np.uint64)
            places = ((bits ^ bits >> np.uint64(29)) * multiplier >> np.uint64(48)).view(np.int64)
            return np.where(masked, 0, values * table[places])

        steps = {}
        for index, each in self._floats.items():
            if self._keeps_ties[index]:
                steps[index] = in_blocks(step_by_value, each, self._masks[index])
            else:
                places = self._rng.integers(0, 1 << 16, each.size)
                steps[index] = np.where(self._masks[index], 0, each * table[places].reshape(each.shape))
        forth = self._answers({index: self._floats[index] + step for index, step in steps.items()})
        if forth is None or not both_ways:
            return None if forth is None else Nudge(size, forth, None)
        back = self._answers({index: self._floats[index] - step for index, step in steps.items()})
        return Nudge(size, forth, back)

    def terms(self) -> int | None:
        """How many inputs an output element depends on, from the share of outputs that a few inputs reach."""
        arrays = {index: each for index, each in self._floats.items() if np.ndim(each)}
        largest = max((each.size for each in arrays.values()), default=0)
        if not largest:
            return None
        changed = {}
        for index, each in arrays.items():
            changed[index] = each.copy()
            count = round(_PROBED_ELEMENTS * each.size / largest)
            changed[index].reshape(-1)[self._rng.integers(0, each.size, count)] *= 0.75
        answers = self._answers(changed) or {}
        share = max((_share_moved(self.centre[index], each) for index, each in answers.items()), default=0)
        if not share:
            return None
        return largest if share > 0.75 else math.ceil(-math.log1p(-share) * largest / _PROBED_ELEMENTS)

    def _answers(self, changed: dict[int, Any]) -> Answers | None:
        values = [
            changed[index].astype(each.dtype, copy=False) if index in changed else each
            for index, each in enumerate(self._values)
        ]
        return self._reference.attempt(values, self.centre)


def _share_moved(before: Array, after: Array) -> float:
    return np.count_nonzero((before != after) & (before == before)) / max(before.size, 1)
