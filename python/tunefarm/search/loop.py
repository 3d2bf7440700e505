"""The loop that live tuning and replay share: ask, measure, tell."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Protocol

from tunefarm.kernels.space import config_key
from tunefarm.records.objective import FASTEST, Objective
from tunefarm.records.results import Config, MeasureResult
from tunefarm.records.roofline import Bound, is_near
from tunefarm.search.strategies import Strategy
from tunefarm.search.tally import Tally
from tunefarm.support.digests import DigestSet
from tunefarm.support.errors import require_positive

MAX_BATCH = 32
_PLATEAU_NEAR_BOUND = 24
_REPEATED_ASKS = 100  # A strategy that offers nothing new this often in a row has run out.


class Outcome(NamedTuple):
    config: Config
    result: MeasureResult


class Measurer(Protocol):
    """Where results come from: a session, or a replayed log."""

    @property
    def overlaps(self) -> bool:
        """Whether the next batch may be submitted while this one is measured."""

    @property
    def width(self) -> int:
        """How many candidates keep it busy."""

    @property
    def under_way(self) -> int:
        """Candidates submitted and not yet collected."""

    @property
    def stragglers(self) -> int:
        """Those of them that are too slow to wait for."""

    def now(self) -> float: ...

    def submit(self, config: Config) -> None: ...

    def collect(self, deadline: float) -> list[Outcome]:
        """Waits for an outcome, but not long, and not past a deadline on `now`'s clock."""

    def recalled(self) -> Iterable[Outcome]:
        """Results that came from elsewhere since the last call: an earlier run, or another writer."""

    def thinking(self) -> AbstractContextManager[object]:
        """Held while the strategy works, to keep that away from timing."""

    def abandon(self) -> list[Outcome]:
        """Drops what is under way, but for measurements that have begun."""


class Stop(StrEnum):
    TRIALS = "trials"
    TIME = "time"
    PLATEAU = "plateau"
    LITTLE_LEFT = "little_left"
    EXHAUSTED = "exhausted"
    NONE_FOUND = "none_found"  # In a space that is too large to be sure of.
    FAILING = "failing"


@dataclass(frozen=True)
class Budget:
    """Whichever runs out first. `trials` counts recalled ones too; `plateau` is trials without a gain.

    Near `bound`, a short plateau is enough.
    """

    trials: int | None = None
    time: float | None = None
    plateau: int | None = None
    bound: Bound | None = None

    def __post_init__(self) -> None:
        require_positive(trials=self.trials, time=self.time, plateau=self.plateau)


def batch_size(trials: int, width: int) -> int:
    """Small at first, when each result changes the model most; later, large enough to make thinking cheap."""
    return width * math.ceil(min(max(trials // 8, 4), MAX_BATCH) / width)


class Search:
    """One workload's search. `run` may be called again with a larger budget."""

    def __init__(
        self,
        strategy: Strategy,
        measurer: Measurer,
        observer: Callable[[], None] = lambda: None,
        objective: Objective = FASTEST,
    ) -> None:
        self.tally = Tally(objective)
        self.diagnosis = ""  # Why it stopped, if that was Stop.FAILING.
        self._strategy, self._measurer, self._observer = strategy, measurer, observer
        self._asked = DigestSet()
        self._known = DigestSet()
        self._unfinished: dict[bytes, Config] = {}  # Given by the strategy, and cut short by a budget.

    def recall(self) -> None:
        for outcome in self._measurer.recalled():
            self.learn(outcome)

    def run(self, budget: Budget) -> Stop:
        stop = self._run(budget)
        for outcome in self._measurer.abandon():
            self.learn(outcome)
        return stop

    def _run(self, budget: Budget) -> Stop:
        measurer = self._measurer
        deadline = measurer.now() + (budget.time or math.inf)
        leftovers = list(self._unfinished.values())
        while True:
            self.recall()
            if stop := self._spent(budget, deadline):
                return stop
            size = batch_size(self.tally.trials, measurer.width)
            count = int(min(size, (budget.trials or math.inf) - self.tally.trials - measurer.under_way))
            if count > 0 and measurer.under_way - measurer.stragglers <= size * measurer.overlaps:
                batch, leftovers = leftovers[:count], leftovers[count:]
                for config in batch or self._ask(count):
                    measurer.submit(config)
            if not measurer.under_way:
                return Stop.EXHAUSTED
            for outcome in measurer.collect(deadline):
                self.learn(outcome)
                self._observer()
                self.diagnosis = self.diagnosis or self.tally.hopeless_after(outcome.result) or ""
            if self.diagnosis:
                return Stop.FAILING

    def _spent(self, budget: Budget, deadline: float) -> Stop | None:
        if budget.trials and self.tally.trials >= budget.trials:
            return Stop.TRIALS
        if self._measurer.now() >= deadline:
            return Stop.TIME
        idle = self.tally.improved_at and self.tally.trials - self.tally.improved_at
        if budget.plateau and idle >= budget.plateau:
            return Stop.PLATEAU
        if idle >= _PLATEAU_NEAR_BOUND and is_near(budget.bound, self.tally.best_seconds):
            return Stop.LITTLE_LEFT
        return None

    def _ask(self, count: int) -> list[Config]:
        for _ in range(_REPEATED_ASKS):
            with self._measurer.thinking():
                offered = self._strategy.ask(count)[:count]
            fresh = {key: config for config in offered if (key := config_key(config)) not in self._asked}
            self._asked.update(fresh)
            self._unfinished.update(fresh)
            if fresh or not offered:
                return list(fresh.values())
        return []

    def learn(self, outcome: Outcome) -> None:
        key = config_key(outcome.config)
        self._asked.add(key)
        self._unfinished.pop(key, None)
        if outcome.result.farm_fault:
            self.tally.add(outcome.result)
        elif key not in self._known:
            self._known.add(key)
            self.tally.add(outcome.result)
            self._strategy.tell(outcome.config, outcome.result)
