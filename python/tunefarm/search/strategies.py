"""The ask/tell interface, and the two strategies that do not learn."""

import itertools
import random
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from tunefarm.kernels.space import SearchSpace, config_key
from tunefarm.records.results import Config, MeasureResult
from tunefarm.search.model import CostModel
from tunefarm.support.digests import DigestSet

_DRAWING_SECONDS = 0.3


class Strategy(Protocol):
    def ask(self, count: int) -> list[Config]:
        """Up to `count` configurations that it has neither given nor been told of; none at the end."""

    def tell(self, config: Config, result: MeasureResult) -> None:
        """A result: of one that it gave, or from the log when a run resumes."""


StrategyFactory = Callable[[SearchSpace, CostModel, int], Strategy]  # The last argument is the seed.


def drawn_quickly(configs: Iterable[Config], count: int) -> list[Config]:
    """The first `count`, or fewer where a tight where= makes each slow to find."""
    deadline, drawn = time.thread_time() + _DRAWING_SECONDS, []
    for config in itertools.islice(configs, max(count, 0)):
        drawn.append(config)
        if time.thread_time() > deadline:
            break
    return drawn


class _InOrder:
    def __init__(self, configs: Iterator[Config]) -> None:
        self._told = DigestSet()
        self._untold = (config for config in configs if config_key(config) not in self._told)

    def ask(self, count: int) -> list[Config]:
        return drawn_quickly(self._untold, count)

    def tell(self, config: Config, result: MeasureResult) -> None:
        self._told.add(config_key(config))


def grid_search(space: SearchSpace, model: CostModel, seed: int) -> Strategy:
    return _InOrder(iter(space))


def random_search(space: SearchSpace, model: CostModel, seed: int) -> Strategy:
    return _InOrder(space.shuffled(random.Random(seed)))
