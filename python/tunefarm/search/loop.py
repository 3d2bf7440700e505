"""The loop that live tuning and replay share: ask, measure, tell."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Protocol

from tunefarm.kernels.space import config_key
from tunefarm.records.results import Config, MeasureResult
from tunefarm.search.strategies import Strategy
from tunefarm.session.tally import Tally
from tunefarm.support.errors import require_positive

MAX_BATCH = 32
_REPEATED_ASKS = 100  # A strategy that offers nothing new this often in a row has run out.


class Outcome(NamedTuple):
    config: Config
    result: MeasureResult
    program: str = ""  # Equal for candidates that compile to the same code.


class Pipeline(Protocol):
    """Where results come from: a builder, a runner and a log, or a replayed log."""

    overlaps: bool  # Whether the next batch may be submitted before this one is collected.

    @property
    def width(self) -> int:
        """How many candidates keep it busy."""

    def now(self) -> float: ...

    def submit(self, configs: Sequence[Config]) -> Callable[[float], Iterator[Outcome]]:
        """Starts a batch. The function returned yields its outcomes, until a deadline on `now`'s clock."""

    def recalled(self) -> list[Outcome]:
        """Results that came from elsewhere since the last call: an earlier run, or another writer."""

    def thinking(self) -> AbstractContextManager[object]:
        """Held while the strategy works, to keep that away from timing."""

    def abandon(self) -> None:
        """Drops batches that were submitted and not collected."""


class Stop(StrEnum):
    TRIALS = "trials"
    TIME = "time"
    PLATEAU = "plateau"
    EXHAUSTED = "exhausted"
    FAILING = "failing"


@dataclass(frozen=True)
class Budget:
    """Whichever runs out first. `trials` counts recalled ones too; `plateau` is trials without a gain."""

    trials: int | None = None
    time: float | None = None
    plateau: int | None = None

    def __post_init__(self) -> None:
        require_positive(trials=self.trials, time=self.time, plateau=self.plateau)


def batch_size(trials: int, width: int) -> int:
    """Small at first, when each result changes the model most; later, large enough to make thinking cheap."""
    return width * math.ceil(min(max(trials // 8, 4), MAX_BATCH) / width)


class Search:
    """One workload's search. `run` may be called again with a larger budget."""

    def __init__(
        self, strategy: Strategy, pipeline: Pipeline, observer: Callable[[], None] = lambda: None
    ) -> None:
        self.tally = Tally()
        self.diagnosis = ""  # Why it stopped, if that was Stop.FAILING.
        self._strategy, self._pipeline, self._observer = strategy, pipeline, observer
        self._asked: set[bytes] = set()
        self._known: set[bytes] = set()
        self._unfinished: dict[bytes, Config] = {}  # Given by the strategy, and cut short by a budget.

    def recall(self) -> None:
        for outcome in self._pipeline.recalled():
            self._learn(outcome)

    def run(self, budget: Budget) -> Stop:
        pipeline = self._pipeline
        deadline = pipeline.now() + (budget.time or math.inf)
        flying: deque[tuple[int, Callable[[float], Iterator[Outcome]]]] = deque()
        leftovers = list(self._unfinished.values())
        try:
            while True:
                self.recall()
                if stop := self._spent(budget, deadline):
                    return stop
                while len(flying) <= pipeline.overlaps:
                    room = (budget.trials or math.inf) - self.tally.trials - sum(size for size, _ in flying)
                    count = int(min(batch_size(self.tally.trials, pipeline.width), room))
                    batch, leftovers = leftovers[: max(count, 0)], leftovers[max(count, 0) :]
                    if count <= 0 or not (batch := batch or self._ask(count)):
                        break
                    flying.append((len(batch), pipeline.submit(batch)))
                if not flying:
                    return Stop.EXHAUSTED
                for outcome in flying.popleft()[1](deadline):
                    self._learn(outcome)
                    self._observer()
                    if diagnosis := self.tally.hopeless_after(outcome.result):
                        self.diagnosis = diagnosis
                        return Stop.FAILING
        finally:
            pipeline.abandon()

    def _spent(self, budget: Budget, deadline: float) -> Stop | None:
        if budget.trials and self.tally.trials >= budget.trials:
            return Stop.TRIALS
        if self._pipeline.now() >= deadline:
            return Stop.TIME
        if (
            budget.plateau
            and self.tally.leaders
            and self.tally.trials - self.tally.improved_at >= budget.plateau
        ):
            return Stop.PLATEAU
        return None

    def _ask(self, count: int) -> list[Config]:
        for _ in range(_REPEATED_ASKS):
            with self._pipeline.thinking():
                offered = self._strategy.ask(count)[:count]
            fresh = {key: config for config in offered if (key := config_key(config)) not in self._asked}
            self._asked.update(fresh)
            self._unfinished.update(fresh)
            if fresh or not offered:
                return list(fresh.values())
        return []

    def _learn(self, outcome: Outcome) -> None:
        key = config_key(outcome.config)
        self._asked.add(key)
        self._unfinished.pop(key, None)
        if outcome.result.farm_fault:
            self.tally.add(*outcome)
        elif key not in self._known:
            self._known.add(key)
            self.tally.add(*outcome)
            self._strategy.tell(outcome.config, outcome.result)
