"""One workload's candidates, taken one at a time through building, timing and the deep check."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec

from tunefarm.builder.worker import Order
from tunefarm.checking.arguments import blob_name
from tunefarm.kernels import candidates
from tunefarm.kernels.spec import with_name
from tunefarm.kernels.task import Job, Task
from tunefarm.kernels.tir.logged import GeneratedOrder
from tunefarm.records import codec, log
from tunefarm.records.code import has_code
from tunefarm.records.lines import Line, Trial, fingerprint, trial_id
from tunefarm.records.results import BuildResult, MeasureResult
from tunefarm.records.status import Cause
from tunefarm.session import verdicts
from tunefarm.session.ledger import Ledger
from tunefarm.session.pipeline import Attempt, Pipeline
from tunefarm.timing.settings import Timing

T = TypeVar("T")
_RETRIED_AT_ONCE = 64


class Candidate(log.Candidate, Protocol):
    """A workload and a recipe, such as a MeasureInput."""

    @property
    def order(self) -> Order | BuildResult:
        """What to build, or a build that was made elsewhere."""

    def job(self, build: BuildResult) -> Job: ...


class Measuring:
    """Any thread may use it. With no Task, it can rebuild only the candidates that it is handed."""

    def __init__(self, pipeline: Pipeline, ledger: Ledger, task: Task | None) -> None:
        self.pipeline, self.ledger, self.task = pipeline, ledger, task
        self._info, self._trials, self._board = ledger.info, ledger.trials, ledger.board
        self._pending: dict[str, Future[Trial]] = {}
        self._builds: dict[str, tuple[Candidate, BuildResult]] = {}  # Of those on the leaderboard.
        self._resumed = False

    def submit(
        self,
        candidate: Candidate,
        *,
        timing: Timing | None = None,
        worthwhile_seconds: float | None = None,
        predicted: float | None = None,
    ) -> "Future[Trial]":
        """A candidate is measured once. A build that outlasts `worthwhile_seconds` is given up."""
        self.resume()
        identity = self.id_of(candidate)
        with self.ledger.lock:
            if identity in self._trials and not self._is_outdated(self._trials[identity]):
                return _finished(self.ledger.with_code(self._trials[identity]))
            if (pending := self._pending.get(identity)) and not pending.done():
                return pending
            future = self._pending[identity] = Future()
        future.add_done_callback(partial(self._forget, identity))
        timing = timing or self.pipeline.runner.timing
        return self._start(candidate, timing, future, worthwhile_seconds, predicted)

    def wait(self) -> None:
        """Until all that was submitted is measured or cancelled."""
        concurrent.futures.wait([each for each in list(self._pending.values()) if not each.cancelled()])

    def recalled(self) -> Iterator[Trial]:
        """The trials from elsewhere, since the last call, that a search over knobs can learn from."""
        return (
            each
            for each in self.ledger.recalled()
            if not (has_code(each.config) or (self.task and verdicts.is_void(each, self.task.problem)))
        )

    def retry_failed(self) -> None:
        """Measures the failed trials again, and forgets which candidates took devices down."""
        ledger = self.ledger
        ledger.devices_lost.clear()
        ledger.by_program = OrderedDict(each for each in ledger.by_program.items() if each[1].ok)
        self.resume()
        failed = (self.candidate(each) for each in self._trials.values() if not each.result.ok)
        while batch := list(itertools.islice(filter(None, failed), _RETRIED_AT_ONCE)):
            futures = [self._start(each, self.pipeline.runner.timing, Future()) for each in batch]
            for future in futures:
                future.result()

    def resume(self) -> None:
        """The log's incumbent sets the scale again, so that old and new records can be compared."""
        resumed, self._resumed = self._resumed, True
        while not resumed and (incumbent := self._board.incumbent) and incumbent.result.seconds:
            if self.examined(incumbent).result.ok:
                self.race_against(incumbent, incumbent.result.seconds)
                resumed = self._resumed = True

    def race_against(self, trial: Trial, seconds: float) -> None:
        """Makes `trial` the rival of the next candidates, and `seconds` the scale of their times."""
        for job in self.jobs([self.candidate(trial)]).values():
            self.pipeline.runner.set_incumbent(job, seconds)

    def revise(self, identity: str, result: MeasureResult) -> None:
        """Records what a trial has turned out to be."""
        with self.ledger.lock:
            self.ledger.revise(identity, msgspec.structs.replace(result, timestamp=time.time()))
            self._resumed = False  # It may have been the incumbent.
        self.pipeline.runner.drop_incumbent(self._info.key)

    def examined(self, trial: Trial) -> Trial:
        """`trial` after the whole deep check, whose verdict is logged. Unchanged if that cannot run."""
        job = next(iter(self.jobs([self.candidate(trial)]).values()), None)
        if job is None or trial.result.seal == job.seal:
            return trial
        with self.pipeline.timing() as runner:
            verdict = runner.deep_check(job)
        if verdict.failure and not verdict.failure.farm_fault:
            for twin in self.ledger.twins(trial.id):
                self.revise(twin, verdict.failure)
        elif verdict.seal:
            result = msgspec.structs.replace(
                verdict.applied_to(trial.result), checked=job.problem.checked, basis=job.problem.basis
            )
            self.ledger.revise(trial.id, result)
        return self._trials[trial.id]

    def id_of(self, candidate: Candidate) -> str:
        return trial_id(self._info.key, codec.as_stored(candidate.config))

    def candidate(self, trial: Trial) -> Candidate | None:
        if kept := self._builds.get(trial.id):
            return kept[0]
        return candidates.logged(self.task, self.ledger.with_code(trial)) if self.task else None

    def jobs(self, wanted: Sequence[Candidate | None]) -> dict[str, Job]:
        """Those that still build, by trial id. As a rule their artifacts are at hand."""
        building = {}
        for candidate in filter(None, wanted):
            kept = self._builds.get(identity := self.id_of(candidate))
            at_hand = kept is not None and Path(kept[1].filename or "").is_file()
            building[identity] = (
                candidate,
                _finished(kept[1]) if kept and at_hand else self._build(candidate),
            )
        jobs = {}
        for identity, (candidate, future) in building.items():
            if not (build := future.result()).error_no:
                with contextlib.suppress(OSError):  # An artifact that was built elsewhere, and is gone.
                    jobs[identity] = candidate.job(build)
            elif build.cause == Cause.INVALID_CONFIG and identity in self._board:
                self.revise(identity, MeasureResult.of_failed_build(build))
        return jobs

    def _is_outdated(self, trial: Trial) -> bool:
        return self.task is not None and verdicts.is_outdated(trial, self.task.problem)

    def _forget(self, identity: str, future: "Future[Trial]") -> None:
        with self.ledger.lock:
            if self._pending.get(identity) is future:
                del self._pending[identity]

    def _start(
        self,
        candidate: Candidate,
        timing: Timing,
        future: "Future[Trial]",
        worthwhile_seconds: float | None = None,
        predicted: float | None = None,
    ) -> "Future[Trial]":
        prepare, finish = partial(self._prepare, candidate), partial(self._record, candidate, predicted)
        try:
            building = self._build(candidate, worthwhile_seconds)
            self.pipeline.submit(Attempt(building, prepare, finish, timing, future))
        except BaseException:
            future.cancel()
            raise
        return future

    def _build(self, candidate: Candidate, worthwhile_seconds: float | None = None) -> "Future[BuildResult]":
        if isinstance(order := candidate.order, BuildResult):
            return _finished(order)
        logged = self._trials.get(self.id_of(candidate))
        if logged and "generated" in logged.recipe:  # The generator may have changed since.
            order = GeneratedOrder(self._info, logged.config, logged.recipe)
        return self.pipeline.builder.submit(order, worthwhile_seconds)

    def _prepare(self, candidate: Candidate, build: BuildResult) -> Job | MeasureResult:
        """Each program is timed once; the candidates that share it share its result."""
        if build.error_no:
            return MeasureResult.of_failed_build(build)
        job, twin = candidate.job(build), self.ledger.by_program.get(self._program(candidate, build))
        if twin and twin.basis == job.problem.basis:
            return msgspec.structs.replace(twin, all_cost=build.time_cost, build_seconds=build.time_cost)
        return dataclasses.replace(job, devices_lost=self.ledger.devices_lost.get(self.id_of(candidate), 0))

    def _record(
        self, candidate: Candidate, predicted: float | None, build: BuildResult, result: MeasureResult
    ) -> Trial:
        if build.filename and not result.farm_fault:
            build = msgspec.structs.replace(
                build, recipe={**build.recipe, "program": self._program(candidate, build)}
            )
        # A device's clock may differ from ours, and the leaderboard orders trials and confirmations by time.
        result = msgspec.structs.replace(result, timestamp=time.time())
        if build.cached:  # The cost model would learn that this candidate is free to build.
            result = msgspec.structs.replace(result, build_seconds=0.0)
        if isinstance(candidate, candidates.Given):
            message, output = (with_name(each, candidate.name) for each in (result.error_msg, result.output))
            result = msgspec.structs.replace(result, error_msg=message, output=output)
        with self.ledger.lock:
            if not self._board.would_be_finalist(result):  # A whole program is too large to log every time.
                small = {key: value for key, value in build.recipe.items() if key != "function"}
                build = msgspec.structs.replace(build, recipe=small)
            trial = log.as_trial(candidate, result, build, self.ledger.run, predicted)
            line: Line = log.line_for(trial)
            if isinstance(line, Trial) and trial.id in self._trials and not self._trials[trial.id].result.ok:
                line = log.revision_for(line)
            self.ledger.write(line)
            builds = {**self._builds, trial.id: (candidate, build)}
            self._builds = {each: kept for each, kept in builds.items() if each in self._board}
        return trial

    def _program(self, candidate: Candidate, build: BuildResult) -> str:
        """Equal for candidates that run the same code."""
        knobs = candidate.config if self._info.kind == "python" else None
        return fingerprint(blob_name(Path(build.filename or "").read_bytes()), knobs)


def _finished(value: T) -> "Future[T]":
    future: Future[T] = Future()
    future.set_result(value)
    return future
