"""A log standing in for a space and for hardware. The space knows the candidates, never their results."""

import contextlib
import random
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from tunefarm.kernels.space import config_key
from tunefarm.records.results import Config, MeasureResult
from tunefarm.search.features import Encoded, Matrix
from tunefarm.search.loop import Outcome
from tunefarm.support.errors import InputError

_NEIGHBOURS = 16


class ListedSpace:
    """Just these configurations. Neighbours are the nearest by their knobs."""

    def __init__(self, configs: Sequence[Config]) -> None:
        self._configs = list(configs)
        self.size = self.at_most = len(self._configs)
        self._neighbours: dict[bytes, list[Config]] = {}

    def __iter__(self) -> Iterator[Config]:
        return iter(self._configs)

    def shuffled(self, rng: random.Random) -> Iterator[Config]:
        return iter(rng.sample(self._configs, self.size))

    def neighbours(self, config: Config) -> list[Config]:
        if (key := config_key(config)) not in self._neighbours:
            self._neighbours[key] = [
                each for each in self._closest(config, _NEIGHBOURS + 1) if each != config
            ]
        return list(self._neighbours[key])

    def mutate(self, config: Config, rng: random.Random) -> Config | None:
        return rng.choice(self.neighbours(config) or [config])

    def nearest(self, config: Config) -> Config | None:
        return self._by_key.get(config_key(config)) or self._closest(config, 1)[0]

    @cached_property
    def _by_key(self) -> dict[bytes, Config]:
        return {config_key(each): each for each in self._configs}

    @cached_property
    def _features(self) -> tuple[Matrix, list[str]]:
        encoded = Encoded(self._configs)
        return encoded.under(encoded.varied), encoded.varied

    def _closest(self, config: Config, count: int) -> list[Config]:
        matrix, columns = self._features
        distances = np.zeros(self.size, np.float32)
        for column, value in zip(matrix.T, Encoded([config]).under(columns)[0], strict=True):
            distances += np.abs(column - value)
        near = np.flatnonzero(distances <= np.partition(distances, min(count, self.size) - 1)[:count].max())
        return [self._configs[index] for index in near[np.argsort(distances[near], kind="stable")[:count]]]


class RecordedMeasurer:
    """Answers from recorded results, and charges the time that they took to its own clock."""

    width = 1
    overlaps = False
    stragglers = 0

    def __init__(self, results: Mapping[bytes, MeasureResult]) -> None:
        self._results = results
        self._submitted: deque[Config] = deque()
        self.history: list[tuple[MeasureResult, float]] = []  # Each result, and the clock after it.

    def now(self) -> float:
        return self.history[-1][1] if self.history else 0.0

    @property
    def under_way(self) -> int:
        return len(self._submitted)

    def submit(self, config: Config) -> None:
        self._submitted.append(config)

    def collect(self, deadline: float) -> list[Outcome]:
        config = self._submitted.popleft()
        if (result := self._results.get(config_key(config))) is None:
            raise InputError(f"The strategy asked for {config}, which the log lacks. Pick from the space.")
        self.history.append((result, self.now() + result.all_cost))
        return [Outcome(config, result)]

    def recalled(self) -> list[Outcome]:
        return []

    def thinking(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def abandon(self) -> list[Outcome]:
        self._submitted.clear()
        return []
