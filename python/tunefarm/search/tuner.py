"""One task's tuning, from resuming its log to confirming its winner."""

import time
from collections.abc import Callable

from tunefarm.kernels.task import Job, Task
from tunefarm.records.lines import Confirmation, Finalist, trial_id
from tunefarm.runner.base import Runner
from tunefarm.search.live import LivePipeline
from tunefarm.search.loop import Budget, Search, Stop
from tunefarm.search.results import Progress, TuneResult, Winner
from tunefarm.search.strategies import Strategy
from tunefarm.session.journal import Journal
from tunefarm.session.tally import Tally

_CLOSE_BASELINE_RATIO = 10  # Below this speed-up, the error of one rough sample would show.


class Tuner:
    """Call `search` any number of times, then `finish`."""

    def __init__(
        self,
        task: Task,
        strategy: Strategy,
        pipeline: LivePipeline,
        runner: Runner,
        journal: Journal,
        progress: Callable[[Progress], None],
    ) -> None:
        self.task = task
        self.stopped = Stop.TRIALS
        self._pipeline, self._runner, self._journal, self._progress = pipeline, runner, journal, progress
        self._search = Search(strategy, pipeline, self._report)
        self._search.recall()
        self._resumed = False
        self._budget, self._began, self._trials_at_start = Budget(), time.monotonic(), 0

    @property
    def tally(self) -> Tally:
        return self._search.tally

    def search(self, budget: Budget) -> Stop:
        self._budget, self._began, self._trials_at_start = budget, time.monotonic(), self.tally.trials
        self._report()
        if not self._resumed and self.tally.trials < (budget.trials or float("inf")):
            self._resumed = True
            # The log's incumbent sets the scale again, so that old and new records can be compared.
            if incumbent := self.tally.incumbent:
                for job in self._pipeline.jobs([incumbent.config]).values():
                    self._runner.set_incumbent(job, incumbent.seconds)
        self.stopped = self._search.run(budget)
        return self.stopped

    def baseline_seconds(self) -> float | None:
        earlier, _ = self._journal.confirmation(self.task.info.key)
        if earlier and earlier.baseline_seconds:
            return earlier.baseline_seconds
        return None if self.task.baseline is None else self._pipeline.time_once(self.task.baseline)

    def finish(self) -> TuneResult:
        tally, log = self.tally, self._journal.log
        confirmation, current = self._journal.confirmation(self.task.info.key)
        if tally.leaders and not current and self.stopped is not Stop.FAILING:
            self._report("confirming")
            confirmation = self._confirm()
        elif not current:
            confirmation = None
        return TuneResult(
            workload=self.task.info,
            trials=tally.trials,
            statuses=tally.statuses,
            errors={int(error): count for error, count in sorted(tally.errors.items())},
            best=self._winner(confirmation),
            baseline_seconds=confirmation.baseline_seconds if confirmation else None,
            failures=sorted(tally.failures.values(), key=lambda kind: -kind.count),
            farm_faults=tally.farm_faults,
            stopped=self.stopped.value,
            diagnosis=self._diagnosis(),
            log=str(log.path) if log else None,
        )

    def _diagnosis(self) -> str:
        if self.stopped is Stop.FAILING:
            return self._search.diagnosis
        if self.tally.trials:
            return ""
        if self.tally.farm_faults:
            return f"The farm measured nothing: {self.tally.last_farm_fault}"
        return "The time ran out before the first trial. Allow more." if self.stopped is Stop.TIME else ""

    def _confirm(self) -> Confirmation | None:
        key, finalists = self.task.info.key, self.tally.finalists
        jobs = self._pipeline.jobs([each.config for each in finalists])
        configs = [finalists[position].config for position in jobs]
        standings = self._runner.confirm(list(jobs.values())) if jobs else []
        if not standings:
            return None
        ranked = [
            Finalist(
                trial=trial_id(key, configs[each.index]),
                seconds=each.seconds,
                interval=each.interval,
                costs=each.costs,
                tied=each.tied,
            )
            for each in standings
        ]
        measured = {each.trial: each.seconds for each in ranked}
        baseline = measured.get(trial_id(key, self.task.baseline or {})) or self._baseline_beside(
            list(jobs.values())[standings[0].index], standings[0].seconds
        )
        confirmation = Confirmation(workload=key, finalists=ranked, baseline_seconds=baseline)
        self._journal.confirm(confirmation)
        return confirmation

    def _baseline_beside(self, winner: Job, seconds: float) -> float | None:
        """The untuned kernel's time on the winner's scale: from paired rounds, unless it is far slower."""
        rough = self.baseline_seconds()
        if not rough or rough > seconds * _CLOSE_BASELINE_RATIO:
            return rough
        pair = [winner, *self._pipeline.jobs([self.task.baseline or {}]).values()]
        paired = {each.index: each.seconds for each in self._runner.confirm(pair)}
        return seconds * paired[1] / paired[0] if len(paired) == 2 else rough

    def _winner(self, confirmation: Confirmation | None) -> Winner | None:
        leaders = {trial_id(self.task.info.key, each.config): each for each in self.tally.leaders}
        ranked = [each for each in confirmation.finalists if each.trial in leaders] if confirmation else []
        if ranked:
            first = leaders[ranked[0].trial]
            tied = [leaders[each.trial].config for each in ranked[1:] if each.tied]
            return Winner(
                first.config, ranked[0].seconds, ranked[0].interval, first.result.checked, True, tied
            )
        for each in leaders.values():
            interval = each.result.interval or (each.seconds, each.seconds)
            return Winner(each.config, each.seconds, interval, each.result.checked, False, [])
        return None

    def _report(self, stage: str = "searching") -> None:
        tally, budget = self.tally, self._budget
        elapsed, done = time.monotonic() - self._began, tally.trials - self._trials_at_start
        total = min(budget.trials, self.task.space.size) if budget.trials else None
        estimates = [budget.time - elapsed] if budget.time else []
        if total and done:
            estimates.append((total - tally.trials) * elapsed / done)
        left = max(min(estimates), 0) if estimates else None
        self._progress(
            Progress(
                self.task.info.name, stage, tally.trials, total, tally.statuses, tally.best_seconds, left
            )
        )
