"""The ask/tell interface, and the two strategies that do not learn."""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import Protocol

from tunefarm.kernels.space import SearchSpace, config_key
from tunefarm.records.results import Config, MeasureResult
from tunefarm.search.model import CostModel
from tunefarm.support.digests import DigestSet


class Strategy(Protocol):
    def ask(self, count: int) -> list[Config]:
        """Up to `count` configurations that it has neither given nor been told of; none at the end."""

    def tell(self, config: Config, result: MeasureResult) -> None:
        """A result: of one that it gave, or from the log when a run resumes."""


StrategyFactory = Callable[[SearchSpace, CostModel, int], Strategy]  # The last argument is the seed.


class _InOrder:
    def __init__(self, configs: Iterator[Config]) -> None:
        self._told = DigestSet()
        self._untold = (config for config in configs if config_key(config) not in self._told)

    def ask(self, count: int) -> list[Config]:
        return list(itertools.islice(self._untold, count))

    def tell(self, config: Config, result: MeasureResult) -> None:
        self._told.add(config_key(config))


def grid_search(space: SearchSpace, model: CostModel, seed: int) -> Strategy:
    return _InOrder(iter(space))


def random_search(space: SearchSpace, model: CostModel, seed: int) -> Strategy:
    return _InOrder(space.shuffled(random.Random(seed)))
