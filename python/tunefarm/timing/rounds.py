"""The one loop of paired rounds. Whoever uses it brings the stopping rule."""

import math
import random
import time
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from tunefarm.records.failures import CandidateFailure

Key = TypeVar("Key")


class Rounds(Generic[Key]):
    """Each round takes one sample of every entrant, so that drift common to a round cancels in their ratios.

    An entrant that fails leaves, and its failure is kept. A rule may drop others from `times`.
    """

    def __init__(
        self,
        entrants: Mapping[Key, Callable[[], float]],
        clock: Callable[[], float] = time.monotonic,
        rng: random.Random | None = None,
    ) -> None:
        self.times: dict[Key, list[float]] = {key: [] for key in entrants}
        self.failures: dict[Key, CandidateFailure] = {}
        self.count = 0
        self._entrants, self._clock, self._random = entrants, clock, rng or random.Random(0)
        self._began = clock()

    @property
    def seconds(self) -> float:
        return self._clock() - self._began

    @property
    def rows(self) -> list[list[float]]:
        return list(self.times.values())

    def until(
        self, is_over: Callable[["Rounds[Key]"], bool], limit_seconds: float = math.inf
    ) -> "Rounds[Key]":
        """Runs one round at least, and asks `is_over` after each."""
        while self.times:
            self.each(lambda key: self.times[key].append(self._entrants[key]()))
            self.count += 1
            if not self.times or is_over(self) or self.seconds > limit_seconds:
                break
        return self

    def each(self, step: Callable[[Key], object]) -> None:
        """Two take turns to go first, and more go in random order."""
        keys = list(self.times)
        for key in (
            self._random.sample(keys, len(keys)) if len(keys) > 2 else keys[:: 1 if self.count % 2 else -1]
        ):
            try:
                step(key)
            except CandidateFailure as failure:
                self.failures[key] = failure
                del self.times[key]
