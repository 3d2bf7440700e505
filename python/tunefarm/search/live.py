"""A session as the search loop's source of results."""

import statistics
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager

from tunefarm.kernels.task import MeasureInput, Task
from tunefarm.records.lines import Trial
from tunefarm.records.results import Config
from tunefarm.records.status import Cause, Stage
from tunefarm.search.loop import Outcome
from tunefarm.search.model import CostModel
from tunefarm.session.pipeline import TURN_SECONDS
from tunefarm.session.session import Session

# A build this much slower than the usual one costs more than several other candidates would.
SLOW_BUILD_FACTOR = 8.0
SLOW_BUILD_FLOOR_SECONDS = 1.5
FIRST_BUILD_SECONDS = 8.0  # While the usual one is unknown. It grows with each build that is given up.
_BUILDS_TO_JUDGE_BY = 3


class LiveMeasurer:
    """If `impatient`, it gives up builds that are far slower than the rest."""

    def __init__(self, session: Session, task: Task, model: CostModel, impatient: bool) -> None:
        self._session, self._task, self._model, self._impatient = session, task, model, impatient
        self._pipeline = session.pipeline
        self.overlaps = self._pipeline.overlaps
        self._build_seconds: deque[float] = deque(maxlen=64)
        self._given_up = 0
        self._futures: list[Future[Trial]] = []
        self._late: set[Future[Trial]] = set()

    @property
    def width(self) -> int:
        # Read afresh, since a runner learns the size of its farm only while it measures.
        return max(self._pipeline.builder.n_parallel, self._pipeline.runner.n_parallel)

    @property
    def under_way(self) -> int:
        return len(self._futures)

    @property
    def stragglers(self) -> int:
        return len(self._late.intersection(self._futures))

    def now(self) -> float:
        return time.monotonic()

    def recalled(self) -> Iterator[Outcome]:
        return (Outcome(each.config, each.result) for each in self._session.measuring.recalled())

    def thinking(self) -> AbstractContextManager[object]:
        return self._pipeline.thinking()

    def submit(self, config: Config) -> None:
        self._futures.append(
            self._session.measuring.submit(
                MeasureInput(self._task, config),
                give_up_seconds=self._give_up_seconds(),
                predicted=self._model.score_when_chosen(config),
            )
        )

    def collect(self, deadline: float) -> list[Outcome]:
        done = wait(self._futures, max(min(deadline - self.now(), TURN_SECONDS), 0), FIRST_COMPLETED).done
        only_building = self._pipeline.builds_under_way >= len(self._futures)
        if not done and only_building and len(self._futures) < self._pipeline.builder.n_parallel:
            self._late = set(self._futures)
        finished = [each for each in self._futures if each in done]
        self._futures = [each for each in self._futures if each not in done]
        return [self._outcome(each.result()) for each in finished]

    def abandon(self) -> list[Outcome]:
        begun, self._futures = [each for each in self._futures if not each.cancel()], []
        return [self._outcome(each.result()) for each in begun]

    def _outcome(self, trial: Trial) -> Outcome:
        result = trial.result
        self._given_up += result.cause == Cause.SLOW_BUILD
        if result.build_seconds and result.stage not in (Stage.INSTANTIATE, Stage.BUILD):
            self._build_seconds.append(result.build_seconds)
        return Outcome(trial.config, result)

    def _give_up_seconds(self) -> float | None:
        if not self._impatient:
            return None
        if len(self._build_seconds) < _BUILDS_TO_JUDGE_BY:
            return FIRST_BUILD_SECONDS * (1 + self._given_up / 2)
        return max(SLOW_BUILD_FACTOR * statistics.median(self._build_seconds), SLOW_BUILD_FLOOR_SECONDS)
