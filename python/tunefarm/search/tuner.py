"""One task's tuning, from resuming its log to confirming its winner."""

import itertools
import time
from collections.abc import Callable, Iterable

import msgspec

from tunefarm.codegen.contractions.schemes import least_share
from tunefarm.kernels.space import Space
from tunefarm.kernels.task import Task
from tunefarm.kernels.tir.generated import methods_in
from tunefarm.kernels.tir.space import ScheduleSpace
from tunefarm.records.failures import stress_failure
from tunefarm.records.lines import Trial
from tunefarm.records.objective import FASTEST
from tunefarm.records.pareto import pareto_front, unmet_limits
from tunefarm.records.results import Config
from tunefarm.records.roofline import Bound, bound_of
from tunefarm.records.status import Cause
from tunefarm.search.loop import Budget, Measurer, Outcome, Search, Stop
from tunefarm.search.results import Progress, TuneResult
from tunefarm.search.strategies import Strategy
from tunefarm.search.tally import Tally
from tunefarm.session.peaks import with_peaks
from tunefarm.session.session import Session


class Tuner:
    """Call `search` any number of times, then `finish`."""

    def __init__(
        self,
        task: Task,
        session: Session,
        strategy: Strategy,
        measurer: Measurer,
        progress: Callable[[Progress], None],
        keep: Callable[[Iterable[Trial], Config | None], None] = lambda trials, winner: None,
        earlier_trials: int = 0,
    ) -> None:
        """`keep` stores the trials and the winner. `earlier_trials` are what other runs gave this task."""
        self._keep, self.earlier_trials = keep, earlier_trials
        self.task, self.session = task, session
        self.stopped = Stop.TRIALS
        self._progress = progress
        self._search = Search(strategy, measurer, self._report, task.info.objective)
        self._search.recall()
        self._trials_recalled = self.tally.trials
        self._budget, self._began, self._trials_at_start = Budget(), time.monotonic(), 0

    @property
    def tally(self) -> Tally:
        return self._search.tally

    @property
    def bound(self) -> Bound | None:
        """The roofline of the method with the fewest multiplications, where time alone counts."""
        info, space = self.task.info, self.task.space
        if info.objective != FASTEST:
            return None
        info = with_peaks(self.session.pipeline, info)
        if info.flops and isinstance(space, ScheduleSpace) and space.generated:
            methods = itertools.chain(*methods_in(space.generated.knobs).values())
            info = msgspec.structs.replace(info, flops=info.flops * least_share(methods))
        return bound_of(info)

    @property
    def close_calls(self) -> int:
        """How many other methods are tried right after the analytic choice."""
        return len(self.task.space.close_calls) if isinstance(self.task.space, ScheduleSpace) else 0

    def search(self, budget: Budget) -> Stop:
        self._budget, self._began, self._trials_at_start = budget, time.monotonic(), self.tally.trials
        self._report()
        self.stopped = self._search.run(budget)
        if (
            self.stopped is Stop.EXHAUSTED
            and isinstance(self.task.space, Space)
            and self.task.space.count is None
        ):
            self.stopped = Stop.NONE_FOUND
        return self.stopped

    def learn(self, trials: Iterable[Trial]) -> None:
        """Of trials that its session took from another planner."""
        for trial in trials:
            self._search.learn(Outcome(trial.config, trial.result))

    def finish(self, *, confirm: bool = True) -> TuneResult:
        session, log = self.session, self.session.pipeline.journal.log
        if session.board.winner and not session.board.is_confirmed:
            self._report("confirming")
        lost = (
            self.stopped is Stop.FAILING and self.tally.farm_faults
        )  # The farm would lose these rounds too.
        best = session.winner if lost or not confirm else session.confirm()
        if self.tally.trials > self._trials_recalled or not self.earlier_trials:
            self._keep(session.trials.values(), best.config if best else None)
        final = Tally()  # Confirmation may have revised trials, or added the untuned kernel's.
        for trial in session.trials.values():
            if trial.result.cause != Cause.WITHDRAWN:
                final.add(trial.result)
        confirmation = session.board.confirmation if best and best.confirmed else None
        info = self.task.info
        return TuneResult(
            workload=with_peaks(session.pipeline, info, best.seconds) if best and confirmation else info,
            trials=final.trials,
            statuses=final.statuses,
            errors={int(error): count for error, count in sorted(final.errors.items())},
            best=best,
            baseline_seconds=confirmation.baseline_seconds if confirmation else None,
            failures=sorted(final.failures.values(), key=lambda kind: -kind.count),
            farm_faults=self.tally.farm_faults,
            stopped=self.stopped.value,
            diagnosis=self._diagnosis(),
            log=str(log.path) if log else None,
            pareto=pareto_front(
                session.trials.values() if self.task.metrics else (), session.board.objective
            ),
        )

    def _diagnosis(self) -> str:
        if self.stopped is Stop.FAILING:
            # If the untuned kernel works, then so does the set-up.
            diagnosis = stress_failure(self.session.trials.values()) or self._search.diagnosis
            return (
                self._search.diagnosis
                if self.tally.farm_faults
                else ""
                if self.session.board.winner
                else diagnosis
            )
        if self.tally.trials:
            board, trials = self.session.board, self.session.trials.values()
            return "" if board.winner else stress_failure(trials) or unmet_limits(trials, board.objective)
        if self.tally.farm_faults:
            return f"The farm measured nothing: {self.tally.last_farm_fault}"
        return "The time ran out before the first trial. Allow more." if self.stopped is Stop.TIME else ""

    def _report(self, stage: str = "searching") -> None:
        tally, budget = self.tally, self._budget
        elapsed, done = time.monotonic() - self._began, tally.trials - self._trials_at_start
        total = min(budget.trials, self.task.space.at_most) if budget.trials else None
        estimates = [budget.time - elapsed] if budget.time else []
        if total and done:
            estimates.append((total - tally.trials) * elapsed / done)
        left = max(min(estimates), 0) if estimates else None
        self._progress(
            Progress(
                self.task.info.name, stage, tally.trials, total, tally.statuses, tally.best_seconds, left
            )
        )
