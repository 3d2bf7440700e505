"""One workload's candidates, taken one at a time through building, timing, the leaderboard and the log."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import threading
import time
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec

from tunefarm.builder.worker import Order
from tunefarm.checking.arguments import blob_name
from tunefarm.kernels.task import Job, MeasureInput, Task
from tunefarm.kernels.tir.logged import GeneratedOrder
from tunefarm.records import codec, log
from tunefarm.records.leaderboard import FINALIST_RATIO, FINALISTS, Leaderboard, is_rankable
from tunefarm.records.lines import (
    Confirmation,
    FarmFault,
    Finalist,
    Line,
    Revision,
    Trial,
    WorkloadInfo,
    fingerprint,
    trial_id,
)
from tunefarm.records.results import BuildResult, Config, MeasureResult
from tunefarm.records.status import Cause
from tunefarm.session import verdicts
from tunefarm.session.journal import slimmed
from tunefarm.session.packed import Trials
from tunefarm.session.pipeline import Attempt, Pipeline
from tunefarm.timing.routine import Standing
from tunefarm.timing.settings import Timing

T = TypeVar("T")
_CLOSE_UNTUNED_RATIO = 10  # Beyond this speed-up, one rough sample of the untuned kernel is enough.
_REMEMBERED_PROGRAMS = 4096
_SOUGHT_WITHOUT_CAVEATS = 16  # How far down the ranking a kernel without caveats is looked for.
_RETRIED_AT_ONCE = 64


class Candidate(log.Candidate, Protocol):
    """A workload and a recipe, such as a MeasureInput."""

    @property
    def order(self) -> Order | BuildResult:
        """What to build, or a build that was made elsewhere."""

    def job(self, build: BuildResult) -> Job: ...


@dataclass(frozen=True)
class Winner:
    config: Config
    seconds: float
    interval: tuple[float, float]
    checked: bool  # It passed the deep check against a reference.
    confirmed: bool  # Its time comes from fresh paired rounds.
    tied: list[Config]  # Finalists that could not be told apart from it.
    caveats: tuple[str, ...] = ()  # Limits that the deep check found, or why it is not called checked.


class Session:
    """Any thread may use it.

    Given a Task, it resumes from the log, and the untuned kernel takes part in every confirmation.
    Given only a WorkloadInfo, it knows just the candidates that it is handed.
    """

    def __init__(self, pipeline: Pipeline, workload: Task | WorkloadInfo) -> None:
        self.pipeline = pipeline
        self.task = workload if isinstance(workload, Task) else None
        self.info = workload.info if isinstance(workload, Task) else workload
        self.board = Leaderboard()
        self.trials = Trials()  # By id, earlier runs' included.
        self._lock = threading.RLock()
        self._pending: dict[str, Future[Trial]] = {}
        self._builds: dict[str, tuple[Candidate, BuildResult]] = {}  # Of those on the leaderboard.
        self._by_program: OrderedDict[str, MeasureResult] = OrderedDict()
        self._recalled = array("q")  # Positions in `trials`.
        self._devices_lost: dict[str, int] = {}  # By trial id: how many went down under that candidate.
        self._untuned_seconds: float | None = None
        self._resumed = False
        pipeline.threads = max(pipeline.threads, self.task.problem.threads if self.task else 1)
        pipeline.journal.open()
        self._recall()

    def submit(
        self,
        candidate: Candidate,
        *,
        timing: Timing | None = None,
        worthwhile_seconds: float | None = None,
        predicted: float | None = None,
    ) -> "Future[Trial]":
        """A candidate is measured once. A build that outlasts `worthwhile_seconds` is given up."""
        self._resume()
        identity = trial_id(self.info.key, codec.as_stored(candidate.config))
        with self._lock:
            if identity in self.trials and not self._is_outdated(self.trials[identity]):
                return _finished(self.trials[identity])
            if identity in self._pending:
                return self._pending[identity]
            future = self._pending[identity] = Future()
        future.add_done_callback(lambda _: self._pending.pop(identity))
        timing = timing or self.pipeline.runner.timing
        return self._start(candidate, timing, future, worthwhile_seconds, predicted)

    def recalled(self) -> Iterator[Trial]:
        """Trials that came from elsewhere since the last call: an earlier run, or another writer."""
        with self._lock:
            self._recall()
            recalled, self._recalled = self._recalled, array("q")
        trials = (self.trials[self.trials.at(position).id] for position in recalled)
        return (each for each in trials if not (self.task and verdicts.is_void(each, self.task.problem)))

    def retry_failed(self) -> None:
        """Measures the failed trials again, and forgets which candidates took devices down."""
        self._devices_lost.clear()
        self._by_program = OrderedDict(each for each in self._by_program.items() if each[1].ok)
        self._resume()
        failed = (self._candidate(each) for each in self.trials.values() if not each.result.ok)
        while batch := list(itertools.islice(filter(None, failed), _RETRIED_AT_ONCE)):
            futures = [self._start(each, self.pipeline.runner.timing, Future()) for each in batch]
            for future in futures:
                future.result()

    def untuned_seconds(self) -> float | None:
        """From the confirmation that stands; else a rough time, outside the log, as it may be very slow."""
        if self.board.confirmation and self.board.confirmation.baseline_seconds:
            return self.board.confirmation.baseline_seconds
        if self._untuned_seconds is None and (untuned := self._untuned):
            once = msgspec.structs.replace(
                self.pipeline.runner.timing, number=1, repeat=1, min_repeat_ms=10.0
            )
            jobs = list(self._jobs([untuned]).values())
            with self.pipeline.timing() as runner:
                self._untuned_seconds = sum(result.seconds or 0 for _, result in runner.measure(jobs, once))
        return self._untuned_seconds or None

    def confirm(self, finalists: Sequence[Trial] | None = None) -> Winner | None:
        """Has the finalists meet in fresh paired rounds. One that fails there gives way to the next best."""
        self.wait()
        with self._lock:
            self._recall()
        if self.trials and not self.board.winner and self._untuned and self.untuned_seconds():
            self.submit(self._untuned).result()
        while self.board.winner and (finalists is not None or not self._is_settled()):
            field = [each for each in finalists or () if each.id in self.board] or self.board.finalists
            clean = self._without_caveats(field, widen=finalists is None)
            if self._meet([self._candidate(each) for each in clean or field], only_clean=bool(clean)):
                break
        return self.winner

    @property
    def winner(self) -> Winner | None:
        with self._lock:
            places = self.board.ranking(len(self.trials))
        if not places:
            return None
        first, tied = places[0], [each.trial.config for each in places[1:] if each.tied]
        interval = first.interval or (first.seconds, first.seconds)
        result, problem = first.trial.result, self.task.problem if self.task else None
        sealed = result.seal.startswith(f"{problem.basis}:") if problem else bool(result.seal)
        caveats = (*result.caveats, *(problem.doubts if problem else ()))
        return Winner(
            first.trial.config,
            first.seconds,
            interval,
            result.checked and sealed,
            first.confirmed,
            tied * first.confirmed,
            caveats,
        )

    def wait(self) -> None:
        """Until all that was submitted is measured or cancelled."""
        concurrent.futures.wait([each for each in list(self._pending.values()) if not each.cancelled()])

    def race_against(self, trial: Trial, seconds: float) -> None:
        """Makes `trial` the rival of the next candidates, and `seconds` the scale of their times."""
        for job in self._jobs([self._candidate(trial)]).values():
            self.pipeline.runner.set_incumbent(job, seconds)

    def revise(self, identity: str, result: MeasureResult) -> None:
        """Records what a trial has turned out to be."""
        result = msgspec.structs.replace(result, timestamp=time.time())
        with self._lock:
            self._write(Revision(workload=self.info.key, trial=identity, result=result, run=self._run))
            self._resumed = False  # It may have been the incumbent.
        self.pipeline.runner.drop_incumbent(self.info.key)

    # One candidate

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
        logged = self.trials.get(trial_id(self.info.key, codec.as_stored(candidate.config)))
        if logged and "generated" in logged.recipe:  # The generator may have changed since.
            order = GeneratedOrder(self.info, logged.config, logged.recipe)
        return self.pipeline.builder.submit(order, worthwhile_seconds)

    def _prepare(self, candidate: Candidate, build: BuildResult) -> Job | MeasureResult:
        """Each program is timed once; the candidates that share it share its result."""
        if build.error_no:
            return MeasureResult.of_failed_build(build)
        job, twin = candidate.job(build), self._by_program.get(self._program(candidate, build))
        if twin and twin.basis == job.problem.basis:
            return msgspec.structs.replace(twin, all_cost=build.time_cost, build_seconds=build.time_cost)
        lost = self._devices_lost.get(trial_id(self.info.key, codec.as_stored(candidate.config)), 0)
        return dataclasses.replace(job, devices_lost=lost)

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
        with self._lock:
            if not self.board.would_be_finalist(result):  # A whole program is too large to log every time.
                small = {key: value for key, value in build.recipe.items() if key != "function"}
                build = msgspec.structs.replace(build, recipe=small)
            trial = log.as_trial(candidate, result, build, self._run, predicted)
            line: Line = log.line_for(trial)
            if isinstance(line, Trial) and trial.id in self.trials and not self.trials[trial.id].result.ok:
                line = log.revision_for(line)
            self._write(line)
            self._builds[trial.id] = (candidate, build)
            self._builds = {each: kept for each, kept in self._builds.items() if each in self.board}
        return trial

    def _program(self, candidate: Candidate, build: BuildResult) -> str:
        """Equal for candidates that run the same code."""
        knobs = candidate.config if self.info.kind == "python" else None
        return fingerprint(blob_name(Path(build.filename or "").read_bytes()), knobs)

    # The leaderboard and the log

    @property
    def _run(self) -> str:
        return self.pipeline.journal.run.id

    def _write(self, line: Line) -> None:
        self.pipeline.journal.write(self.info, line)
        self._tell(slimmed(line) if isinstance(line, Trial) else line)

    def _recall(self) -> None:
        for line in self.pipeline.journal.unseen(self.info.key) if self.task else ():
            if isinstance(line, Trial) and line.id not in self.trials:
                self._recalled.append(self.trials.next_position)
            self._tell(line)

    def _tell(self, line: Line) -> None:
        self.board.tell(line)
        if isinstance(line, Revision) and line.trial in self.trials:
            earlier = self.trials[line.trial]
            line = slimmed(line.applied_to(earlier))
            if not earlier.result.ok:  # The leaderboard keeps no failures.
                self.board.tell(line)
        elif isinstance(line, FarmFault):
            log.note_devices_lost(line, self._devices_lost)
        if isinstance(line, Trial):
            self.trials[line.id] = line
            if program := line.recipe.get("program"):
                self._by_program[program] = line.result
                if len(self._by_program) > _REMEMBERED_PROGRAMS:
                    self._by_program.popitem(last=False)
        else:
            for identity in filter(self.trials.__contains__, self.board.missing):
                self.board.restore(self.trials[identity])

    def _resume(self) -> None:
        """The log's incumbent sets the scale again, so that old and new records can be compared."""
        resumed, self._resumed = self._resumed, True
        while not resumed and (incumbent := self.board.incumbent) and incumbent.result.seconds:
            if self._examined(incumbent).result.ok:
                self.race_against(incumbent, incumbent.result.seconds)
                resumed = self._resumed = True

    # The deep check

    def _is_outdated(self, trial: Trial) -> bool:
        return self.task is not None and verdicts.is_outdated(trial, self.task.problem)

    def _is_settled(self) -> bool:
        """Whether the confirmation stands, and its winner's verdict with it."""
        if not (self.board.is_confirmed and (winner := self.board.winner)):
            return False
        before = winner.trial.result
        after = self._examined(winner.trial).result
        return after.ok and after.caveats == before.caveats and before.seal.partition(":")[2] in after.seal

    def _examined(self, trial: Trial) -> Trial:
        """`trial` after the whole deep check, whose verdict is logged. Unchanged if that cannot run."""
        job = next(iter(self._jobs([self._candidate(trial)]).values()), None)
        if job is None or trial.result.seal == job.seal:
            return trial
        with self.pipeline.timing() as runner:
            verdict = runner.deep_check(job)
        if verdict.failure and not verdict.failure.farm_fault:
            for twin in self._twins(trial.id):
                self.revise(twin, verdict.failure)
        elif verdict.seal:
            result = msgspec.structs.replace(
                verdict.applied_to(trial.result), checked=job.problem.checked, basis=job.problem.basis
            )
            with self._lock:
                self._write(Revision(workload=self.info.key, trial=trial.id, result=result, run=self._run))
        return self.trials[trial.id]

    def _without_caveats(self, field: list[Trial], widen: bool) -> list[Trial]:
        """Those of `field` that are not known to have any. With `widen`, slower ones if need be."""
        clean = [each for each in field if not self.trials[each.id].result.caveats]
        if clean or not widen:
            return clean
        ranked = sorted((each for each in self.trials.values() if is_rankable(each.result)), key=_seconds)
        if sum(bool(each.result.caveats) for each in ranked) >= _SOUGHT_WITHOUT_CAVEATS:
            ranked = []
        clean = [each for each in ranked if not each.result.caveats]
        if clean and not _is_clean(self._examined(clean[0])):
            return self._without_caveats(field, widen)
        if not clean and self._untuned and self.untuned_seconds():
            untuned = self.submit(self._untuned).result()
            clean = [untuned] if untuned.result.ok and _is_clean(self._examined(untuned)) else []
        return [each for each in clean[:FINALISTS] if _seconds(each) <= _seconds(clean[0]) * FINALIST_RATIO]

    # Confirmation

    @property
    def _untuned(self) -> Candidate | None:
        task = self.task
        return None if task is None or task.baseline is None else MeasureInput(task, task.baseline)

    def _candidate(self, trial: Trial) -> Candidate | None:
        if trial.id in self._builds:
            return self._builds[trial.id][0]
        return MeasureInput(self.task, trial.config) if self.task else None

    def _jobs(self, candidates: Sequence[Candidate | None]) -> dict[str, Job]:
        """Those that still build, by trial id. As a rule their artifacts are at hand."""
        building = {}
        for candidate in filter(None, candidates):
            identity = trial_id(self.info.key, codec.as_stored(candidate.config))
            kept = self._builds[identity][1] if identity in self._builds else None
            at_hand = kept is not None and Path(kept.filename or "").is_file()
            building[identity] = (candidate, _finished(kept) if kept and at_hand else self._build(candidate))
        jobs = {}
        for identity, (candidate, future) in building.items():
            if not (build := future.result()).error_no:
                with contextlib.suppress(OSError):  # An artifact that was built elsewhere, and is gone.
                    jobs[identity] = candidate.job(build)
            elif build.cause == Cause.INVALID_CONFIG and identity in self.board:
                self.revise(identity, MeasureResult.of_failed_build(build))
        return jobs

    def _meet(self, field: list[Candidate | None], only_clean: bool) -> bool:
        """Logs the confirmation of `field`, or else its failures. False if they must meet again."""
        untuned, leader = self._untuned, self.board.winner
        untuned_id = trial_id(self.info.key, untuned.config) if untuned else ""
        untuned_seconds = self.untuned_seconds()
        known = self.trials.get(untuned_id)
        if leader and untuned_seconds and untuned_seconds < leader.seconds * _CLOSE_UNTUNED_RATIO:
            fit = known is None or (_is_clean(known) if only_clean else known.result.ok)
            field = [*field, untuned if fit else None]
        jobs = self._jobs(field)
        with self.pipeline.timing() as runner:
            met = runner.confirm_with_failures(list(jobs.values()))
        ids = list(jobs)
        failed = {ids[index]: result for index, result in met.failures.items() if ids[index] in self.trials}
        for identity, result in failed.items():
            for twin in self._twins(identity):
                self.revise(twin, result)
        standings = {ids[each.index]: each for each in met.standings}
        if failed or not standings:
            return not failed
        if untuned and known is None and next(iter(standings)) == untuned_id:
            result = self.submit(untuned).result().result  # A winner needs a record of its own.
            if not result.ok:
                return result.farm_fault
        best = self.trials.get(next(iter(standings)))
        if best and self._examined(best).result.caveats and only_clean:
            return False
        finalists = [
            _finalist(identity, each) for identity, each in standings.items() if identity in self.trials
        ]
        baseline = standings[untuned_id].seconds if untuned_id in standings else untuned_seconds
        with self._lock:
            self._write(
                Confirmation(
                    workload=self.info.key, finalists=finalists, baseline_seconds=baseline, run=self._run
                )
            )
        return True

    def _twins(self, identity: str) -> list[str]:
        """The trial, and those that share its program."""
        program = self.trials[identity].recipe.get("program")
        return [
            each.id for each in self.trials.values() if program and each.recipe.get("program") == program
        ] or [identity]


def _is_clean(trial: Trial) -> bool:
    return trial.result.ok and not trial.result.caveats


def _seconds(trial: Trial) -> float:
    return trial.result.seconds or 0.0


def _finalist(identity: str, standing: Standing) -> Finalist:
    return Finalist(
        trial=identity,
        seconds=standing.seconds,
        interval=standing.interval,
        costs=standing.costs,
        tied=standing.tied,
    )


def _finished(value: T) -> "Future[T]":
    future: Future[T] = Future()
    future.set_result(value)
    return future
