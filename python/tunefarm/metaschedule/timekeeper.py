"""Takes batches through timing and confirmation, and keeps each task's problem and champion."""

import logging
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tunefarm.checking.arguments import Blobs
from tunefarm.kernels.task import Job
from tunefarm.metaschedule import scale
from tunefarm.metaschedule.candidates import Batch, Candidate, config_and_recipe
from tunefarm.metaschedule.references import References
from tunefarm.protocol.requests import Problem
from tunefarm.records import codec
from tunefarm.records.failures import farm_fault
from tunefarm.records.lines import Confirmation, Finalist, WorkloadInfo, trial_id
from tunefarm.records.results import BuildResult, Config, MeasureResult
from tunefarm.records.status import Cause
from tunefarm.runner.base import Runner
from tunefarm.session.journal import Journal, LogLike
from tunefarm.support.errors import TunefarmError
from tunefarm.timing.routine import Standing

REPACKED_ELEMENTS_AT_ONCE = 64 << 20  # Each candidate may want its own copy of the weights.
_FAILURES_WORTH_A_WARNING = 4

Report = Callable[[int, list[float] | None, str | None], None]  # A position, then its times or its error.
_logger = logging.getLogger("tunefarm")


@dataclass(frozen=True)
class _Logged:
    info: WorkloadInfo
    config: Config


@dataclass(frozen=True)
class _Champion:
    job: Job
    seconds: float  # As reported to TVM.
    trial: str


@dataclass
class _Task:
    problem: Problem
    blobs: Blobs
    champion: _Champion | None = None

    def job(self, candidate: Candidate) -> Job:
        note = candidate.note
        return note.interface.job(self.problem, self.blobs, candidate.artifact, note.build_seconds)


class Timekeeper:
    def __init__(self, runner: Runner, references: References, log: LogLike | None) -> None:
        self.runner, self._references = runner, references
        self.stopped = threading.Event()
        self._tasks: dict[str, _Task] = {}
        self._journal = Journal(log, msgspec.to_builtins(runner.timing), "metaschedule")
        self._journal.open()

    def time(self, batch: Batch, tasks: int, report: Report) -> None:
        """Reports a failure at once, and an adaptive time once the batch's contenders have met."""
        for trace, build in batch.failed_builds:
            self._record(batch.info, MeasureResult.of_failed_build(build), trace)
        if not batch.candidates:
            return
        if batch.info.key not in self._tasks:
            self._tasks[batch.info.key] = _Task(*self._references.problem(batch, tasks))
        task = self._tasks[batch.info.key]
        first: dict[int, float] = {}
        trials: dict[int, str] = {}
        failures = []
        for candidate, result in self._results(task, batch.candidates):
            position = candidate.position
            trials[position] = self._record(batch.info, result, candidate.trace, candidate.artifact)
            if result.seconds is None or not result.ok:
                failures.append(result)
                message = result.error_msg.replace("--run-timeout (the runner's timeout)", "timeout_sec")
                report(position, None, f"{result.error_no.name}: {message}\n{result.output}".strip())
            elif self.runner.timing.adaptive:
                first[position] = result.seconds
            else:
                report(position, list(result.costs), None)
            self._check_not_stopped()
        if first:
            for position, seconds in self._confirmed(task, batch, first, trials).items():
                report(position, [seconds], None)
        # TVM would only put these in a file, and go on.
        if len(failures) == len(batch.candidates) >= _FAILURES_WORTH_A_WARNING:
            name, example = batch.info.name, failures[0].error_msg
            _logger.warning("All %d candidates of %r failed. The first: %s", len(failures), name, example)

    def close(self) -> None:
        self.stopped.set()
        self.runner.close()
        self._journal.close()

    def _results(self, task: _Task, candidates: list[Candidate]) -> Iterator[tuple[Candidate, MeasureResult]]:
        elements = max(
            sum(math.prod(each.shape) for each in one.note.interface.layouts) for one in candidates
        )
        step = max(REPACKED_ELEMENTS_AT_ONCE // max(elements, 1), self.runner.n_parallel)
        for start in range(0, len(candidates), step):
            self._check_not_stopped()
            present, jobs = [], []
            for candidate in candidates[start : start + step]:
                try:
                    jobs.append(task.job(candidate))
                    present.append(candidate)
                except OSError as error:
                    yield candidate, farm_fault(Cause.EXCEPTION, f"The artifact cannot be read: {error}.")
            yield from ((present[index], result) for index, result in self.runner.measure(jobs))

    def _confirmed(
        self, task: _Task, batch: Batch, first: dict[int, float], trials: dict[int, str]
    ) -> dict[int, float]:
        champion = task.champion
        to_beat = champion.seconds if champion else None
        candidates = {candidate.position: candidate for candidate in batch.candidates}
        field = {position: task.job(candidates[position]) for position in scale.contenders(first, to_beat)}
        if champion and field:
            field[scale.CHAMPION], trials[scale.CHAMPION] = champion.job, champion.trial
        positions = list(field)
        standings = self.runner.confirm(list(field.values())) if field else []
        met = {positions[standing.index]: standing for standing in standings}
        fresh = [(key, each.seconds) for key, each in met.items()]
        tied = scale.CHAMPION in met and met[scale.CHAMPION].tied
        winner, times = scale.settle(first, fresh, to_beat, champion_tied=tied)
        if winner != scale.CHAMPION:
            champion = _Champion(field[winner], times[winner], trials[winner])
        assert champion is not None
        task.champion = champion
        self.runner.set_incumbent(champion.job, champion.seconds)
        if winner in met:
            self._journal.confirm(self._confirmation(batch.info, winner, met, trials))
        return times

    def _confirmation(
        self, info: WorkloadInfo, winner: int, met: dict[int, Standing], trials: dict[int, str]
    ) -> Confirmation:
        leader = next(iter(met))  # Not the winner if it only tied with the champion.
        finalists: dict[str, Finalist] = {}
        for position in sorted(met, key=lambda position: position != winner):
            standing = met[position]
            finalist = Finalist(
                trial=trials[position],
                seconds=standing.seconds,
                interval=standing.interval,
                costs=standing.costs,
                tied=position != winner and (standing.tied or position == leader),
            )
            finalists.setdefault(finalist.trial, finalist)  # TVM may send one candidate twice.
        return Confirmation(workload=info.key, finalists=list(finalists.values()))

    def _record(self, info: WorkloadInfo, result: MeasureResult, trace: Any, path: Path | None = None) -> str:
        if self._journal.log is None:
            return ""
        config, recipe = config_and_recipe(trace, path)
        self._journal.append(_Logged(info, config), result, BuildResult(recipe=recipe), None)
        return trial_id(info.key, codec.as_stored(config))

    def _check_not_stopped(self) -> None:
        if self.stopped.is_set():
            raise TunefarmError("The Runner has been closed. Make a new one.")
