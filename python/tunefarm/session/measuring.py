"""One workload's candidates, taken one at a time through building, timing and the deep check."""

import concurrent.futures
import contextlib
import itertools
import logging
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec

from tunefarm.builder.worker import Order
from tunefarm.checking.arguments import Blobs
from tunefarm.kernels import candidates
from tunefarm.kernels.spec import with_name
from tunefarm.kernels.task import Job, Task
from tunefarm.kernels.tir.logged import GeneratedOrder
from tunefarm.protocol.requests import Problem
from tunefarm.records import codec, log
from tunefarm.records.code import has_code, is_only_knobs
from tunefarm.records.failures import CandidateFailure, artifact_gone, withdrawn
from tunefarm.records.leaderboard import FINALIST_RATIO, is_rankable, reading_of
from tunefarm.records.lines import Line, Trial, fingerprint, trial_id
from tunefarm.records.objective import FASTEST
from tunefarm.records.results import BuildResult, MeasureResult
from tunefarm.records.status import Cause, Depth
from tunefarm.runner.base import Rival
from tunefarm.session import verdicts
from tunefarm.session.examiner import Sets, Verdict
from tunefarm.session.ledger import Ledger
from tunefarm.session.metrics import depends_on_time, with_metrics
from tunefarm.session.pipeline import Attempt, Pipeline
from tunefarm.session.private import OwnCandidates
from tunefarm.timing.subject import NEVER_CUT_OFF, Timing

T = TypeVar("T")
_RETRIED_AT_ONCE = 64
# A candidate that only leads for now gets as much of the deep check as fits in this. A winner gets it all.
_GENERATED_CHECK_SECONDS, _CHECK_SECONDS = 0.04, 3.0


class Measurable(log.Loggable, Protocol):
    """A workload and a recipe, such as a MeasureInput."""

    @property
    def order(self) -> Order | BuildResult:
        """What to build, or a build that was made elsewhere."""

    @property
    def case(self) -> tuple[Problem, Blobs] | None: ...

    def job(self, build: BuildResult) -> Job: ...


@dataclass(frozen=True)
class _Submission:
    candidate: Measurable
    sets: "Future[Sets]"
    timing: Timing
    predicted: float | None
    is_shared: bool  # Whether an earlier result of the same program will do.


class Measuring:
    """Any thread may use it. With no Task, it can rebuild only the candidates that it is handed."""

    def __init__(self, pipeline: Pipeline, ledger: Ledger, task: Task | None) -> None:
        self.pipeline, self.ledger, self.task = pipeline, ledger, task
        self.check_seconds = _CHECK_SECONDS
        self.checks_leaders = True  # Otherwise no input sets are made until a trial is `examined`.
        self._info, self._trials, self._board = ledger.info, ledger.trials, ledger.board
        self._pending: dict[str, Future[Trial]] = {}
        self._builds: dict[str, tuple[Measurable, BuildResult]] = {}  # Of those on the leaderboard.
        self._own = OwnCandidates()
        self._vetted: set[str] = set()
        self._rival: Rival | None = None
        self._rival_id = self._followed = ""  # The latter is the incumbent for which the rival was chosen.

    def submit(
        self,
        candidate: Measurable,
        *,
        built: BuildResult | None = None,
        timing: Timing | None = None,
        give_up_seconds: float | None = None,
        predicted: float | None = None,
    ) -> "Future[Trial]":
        """A candidate is measured once, unless it comes `built`.

        A build that outlasts `give_up_seconds` is given up.
        """
        identity = self.id_of(candidate)
        if self.task and (has_code(candidate.config) or verdicts.is_unlisted(candidate.config, self.task)):
            self._own.add(codec.as_stored(candidate.config), getattr(candidate, "recipe", {}).get("code"))
        self.resume()
        with self.ledger.lock:
            if built is None and identity in self._trials and self._stands(self._trials[identity]):
                return _finished(self.ledger.with_code(self._trials[identity]))
            if built is None and (pending := self._pending.get(identity)) and not pending.done():
                return pending
            future = self._pending[identity] = Future()
        future.add_done_callback(partial(self._forget, identity))
        return self._start(candidate, future, timing, built, give_up_seconds, predicted)

    @property
    def races(self) -> bool:
        """A program's runs are dear, and a race tells nothing of an objective such as its output's size."""
        task = self.task
        return not (task and task.problem.command) or depends_on_time(task, self._board.objective.name)

    def wait(self) -> None:
        """Until all that was submitted is measured or cancelled."""
        concurrent.futures.wait([each for each in list(self._pending.values()) if not each.cancelled()])

    def recalled(self) -> Iterator[Trial]:
        """The trials from elsewhere, since the last call, that a search over knobs can learn from."""
        return (
            each
            for each in self.ledger.recalled()
            if is_only_knobs(each.config) and not (self.task and verdicts.is_void(each, self.task))
        )

    def retry_failed(self) -> None:
        """Measures the failed trials again, and forgets which candidates took devices down."""
        ledger = self.ledger
        ledger.devices_lost.clear()
        self.resume()
        trials = (
            each
            for each in self._trials.values()
            if not each.result.ok and each.result.cause != Cause.WITHDRAWN
        )
        failed = filter(None, map(self.candidate, filter(self._may_run, trials)))
        ledger.by_program = OrderedDict(each for each in ledger.by_program.items() if each[1].ok)
        while batch := list(itertools.islice(failed, _RETRIED_AT_ONCE)):
            for future in [self._start(each, Future()) for each in batch]:
                future.result()

    def resume(self) -> None:
        """The log's incumbent sets the scale again, so that old and new records can be compared."""
        while True:
            with self.ledger.lock:
                self.vet_leaders()
                if (incumbent := self._board.incumbent) is None or incumbent.id == self._followed:
                    return
                self._followed = incumbent.id
            if incumbent.result.seconds and is_rankable(self.examined(incumbent).result):
                self.race_against(incumbent, incumbent.result.seconds)

    def vet_leaders(self) -> None:
        """Takes off the leaderboard what the workload no longer has, and what this user has not chosen to
        run.
        """
        with self.ledger.lock:
            while self.task and (fresh := [each for each in self._board.kept if each.id not in self._vetted]):
                for trial in fresh:
                    self._vetted.add(trial.id)
                    if reason := verdicts.withdrawal(trial, self.task):
                        self.revise(trial.id, withdrawn(reason))
                    elif not self._may_run(trial):
                        self.ledger.exclude(trial.id)
                    elif self.task.problem.strict and trial.result.fails_under_stress:
                        self.revise(trial.id, msgspec.structs.replace(trial.result, lenient=False))

    def race_against(self, trial: Trial, seconds: float) -> None:
        """Makes `trial` the rival of the next candidates, and `seconds` the scale of their times."""
        for job in self.jobs([self.candidate(trial)]).values():
            with self.ledger.lock:
                self._rival, self._rival_id = (job, seconds), trial.id
                self._followed = self._board.incumbent.id if self._board.incumbent else ""

    def revise(self, identity: str, result: MeasureResult) -> None:
        """Records what a trial has turned out to be."""
        with self.ledger.lock:
            self.ledger.revise(identity, msgspec.structs.replace(result, timestamp=time.time()))
            if identity == self._rival_id:
                self._rival, self._followed = None, ""

    def examined(self, trial: Trial) -> Trial:
        """`trial` after the whole deep check, whose verdict is logged. Unchanged if that cannot run."""
        job = next(iter(self.jobs([self.candidate(trial)]).values()), None)
        if job is None or not job.problem.has_answers or self._trials[trial.id].result.seal == job.seal:
            return self._trials[trial.id]
        sets = self.pipeline.examiner.sets_of(job.problem, job.blobs).result()
        with self.pipeline.timing(alone=False):
            verdict = self.pipeline.examiner.check(job, None, sets)
        if verdict.failure and not verdict.failure.farm_fault:
            for twin in self.ledger.twins(trial.id):
                self.revise(twin, verdict.failure)
        elif verdict.seal:
            passed = msgspec.structs.replace(self._trials[trial.id].result, checked=True)
            self.ledger.revise(trial.id, verdict.applied_to(self._judged(passed, job, trial)))
        return self._trials[trial.id]

    def id_of(self, candidate: Measurable) -> str:
        return trial_id(self._info.key, codec.as_stored(candidate.config))

    def candidate(self, trial: Trial) -> Measurable | None:
        if kept := self._builds.get(trial.id):
            return kept[0]
        return candidates.logged(self.task, self.ledger.with_code(trial)) if self.task else None

    def jobs(self, wanted: Sequence[Measurable | None]) -> dict[str, Job]:
        """Those that still build, by trial id. As a rule their artifacts are at hand."""
        building = {}
        for candidate in filter(None, wanted):
            kept = self._builds.get(identity := self.id_of(candidate))
            at_hand = kept is not None and Path(kept[1].filename or "").is_file()
            building[identity] = (
                candidate,
                _finished(kept[1]) if kept and at_hand else self.build(candidate),
            )
        jobs = {}
        for identity, (candidate, future) in building.items():
            if not (build := future.result()).error_no:
                with contextlib.suppress(OSError):  # An artifact that was built elsewhere, and is gone.
                    jobs[identity] = candidate.job(build)
            elif build.cause == Cause.INVALID_CONFIG and identity in self._board:
                self.revise(identity, MeasureResult.of_failed_build(build))
        return jobs

    def _may_run(self, trial: Trial) -> bool:
        is_unlisted = trial.recipe.get(verdicts.UNLISTED) or (
            self.task and verdicts.is_unlisted(trial.config, self.task)
        )
        if self.pipeline.trust or not (has_code(trial.config) or is_unlisted):
            return True
        is_own = self._own.holds(trial.config, self.ledger.with_code(trial).recipe.get("code"))
        if not (is_own or self.ledger.excluded):
            logging.getLogger("tunefarm").warning(
                "The log holds code that you have not measured, which is left out. To run it, give --trust."
            )
        return is_own

    def _stands(self, trial: Trial) -> bool:
        if trial.id in self.ledger.excluded:
            return False
        return self.task is None or not verdicts.is_outdated(trial, self.task)

    def _forget(self, identity: str, future: "Future[Trial]") -> None:
        with self.ledger.lock:
            if self._pending.get(identity) is future:
                del self._pending[identity]

    def _start(
        self,
        candidate: Measurable,
        future: "Future[Trial]",
        timing: Timing | None = None,
        built: BuildResult | None = None,
        give_up_seconds: float | None = None,
        predicted: float | None = None,
    ) -> "Future[Trial]":
        try:
            building = _finished(built) if built else self.build(candidate, give_up_seconds)
            case = candidate.case if self.checks_leaders else None
            sets = self.pipeline.examiner.sets_of(*case) if case else _finished(Sets())
            submission = _Submission(
                candidate, sets, timing or self.pipeline.runner.timing, predicted, built is None
            )
            self.pipeline.submit(Attempt(building, sets, partial(self._measure, submission), future))
        except BaseException:
            future.cancel()
            raise
        return future

    def build(self, candidate: Measurable, give_up_seconds: float | None = None) -> "Future[BuildResult]":
        if isinstance(order := candidate.order, BuildResult):
            return _finished(order)
        logged = self._trials.get(self.id_of(candidate))
        # The generator may have changed since.
        if logged and ("function" if self._info.ranges else "generated") in logged.recipe:
            order = GeneratedOrder(self._info, logged.config, logged.recipe, self.pipeline.trust)
        return self.pipeline.builder.submit(order, give_up_seconds)

    def _measure(self, submission: _Submission, build: BuildResult, outage: MeasureResult | None) -> Trial:
        """On a device's thread. Each program is timed once; the candidates that share it share its result."""
        candidate, timing = submission.candidate, submission.timing
        if self._board.objective != FASTEST and timing.cutoff is None:  # A slow one may be the best.
            timing = msgspec.structs.replace(timing, cutoff=NEVER_CUT_OFF)
        if build.error_no:
            return self._record(submission, build, MeasureResult.of_failed_build(build))
        try:
            job = candidate.job(build)
        except OSError as error:
            return self._record(submission, build, artifact_gone(error))
        program = fingerprint(job.program.blob, job.program.knobs if job.program.takes_knobs else None)
        build = msgspec.structs.replace(build, recipe={**build.recipe, "program": program})
        twin = self.ledger.by_program.get(program) if submission.is_shared else None
        if twin and (twin.basis, twin.lenient) == (job.problem.basis, not job.problem.strict):
            outage = msgspec.structs.replace(twin, all_cost=0.0)
        if outage:
            return self._record(submission, build, self._with_metrics(outage, candidate, job))
        is_raced = self.races
        while True:
            rival = self._rival if timing.adaptive and is_raced else None
            once = timing.adaptive and not is_raced
            result = self._timed(candidate, job, msgspec.structs.replace(timing, once=once), rival)
            if once and self._is_near_limit(result):
                result = self._timed(candidate, job, timing, None)
            with self.ledger.lock:
                would_lead = self._board.would_lead(result)
            if would_lead and self.checks_leaders:
                seconds = (
                    None
                    if job.given_module
                    else _GENERATED_CHECK_SECONDS
                    if job.program.generated
                    else self.check_seconds
                )
                result = self.pipeline.examiner.check(
                    job, timing, submission.sets.result(), seconds
                ).applied_to(result)
            with self.ledger.lock:
                # Unless it was timed alone while another became the incumbent, perhaps on a faster device.
                if rival or not is_raced or result.depth != Depth.FULL or self._rival is None:
                    return self._record(submission, build, result, job)

    def _timed(self, candidate: Measurable, job: Job, timing: Timing, rival: Rival | None) -> MeasureResult:
        lost = self.ledger.devices_lost.get(self.id_of(candidate), 0)
        result = self._judged(self.pipeline.runner.measure(job, timing, rival, lost), job, candidate)
        return self._with_metrics(result, candidate, job)

    def has_margin(self, result: MeasureResult) -> bool:
        """Whether it would keep to the limits even if its time turned out somewhat longer."""
        slower = msgspec.structs.replace(result, seconds=(result.seconds or 0) * FINALIST_RATIO)
        return self._board.objective.admits(reading_of(slower))

    def _is_near_limit(self, result: MeasureResult) -> bool:
        """Whether it may win, and one sample cannot tell if it keeps to a limit on its time."""
        with self.ledger.lock:
            return self._board.would_be_finalist(result) and not self.has_margin(result)

    def _with_metrics(self, result: MeasureResult, candidate: Measurable, job: Job) -> MeasureResult:
        if not (self.task and self.task.metrics and result.ok and result.seconds) or result.lower_bound:
            return result
        try:
            return with_metrics(result, self.task, candidate.config, job, self.pipeline.runner)
        except CandidateFailure as failure:
            return Verdict(failure.result()).applied_to(result)

    def _judged(self, result: MeasureResult, job: Job, candidate: Measurable | Trial) -> MeasureResult:
        """A lone configuration that is its own reference has not been checked by agreeing with itself."""
        problem, task = job.problem, self.task
        is_alone = bool(
            task and task.is_own_reference and task.space.size <= 1 and candidate.config == task.baseline
        )
        checked = result.checked and problem.checked and not is_alone
        return msgspec.structs.replace(
            result, basis=problem.basis, lenient=not problem.strict, checked=checked
        )

    def _record(
        self, submission: _Submission, build: BuildResult, result: MeasureResult, job: Job | None = None
    ) -> Trial:
        candidate, recipe = submission.candidate, dict(build.recipe)
        result = msgspec.structs.replace(
            result,
            timestamp=time.time(),  # The leaderboard orders lines by time, and a device's clock may differ.
            all_cost=result.all_cost + build.time_cost * (not build.error_no),
            build_seconds=0.0 if build.cached else build.time_cost,
        )
        if isinstance(candidate, candidates.Given):
            message, output = (with_name(each, candidate.name) for each in (result.error_msg, result.output))
            result = msgspec.structs.replace(result, error_msg=message, output=output)
        if self.task and verdicts.is_unlisted(candidate.config, self.task):
            recipe[verdicts.UNLISTED] = True
        if self.task and self.task.metrics:
            recipe["metrics"] = self.task.metrics_hash
        with self.ledger.lock:
            if not self._board.would_be_finalist(result):  # A whole program is too large to log every time.
                recipe.pop("function", None)
            build = msgspec.structs.replace(build, recipe=recipe)
            trial = log.as_trial(
                self._info.key, candidate, result, build, self.ledger.run, submission.predicted
            )
            line: Line = log.line_for(trial)
            self.ledger.write(log.revision_for(trial) if line is trial and trial.id in self._trials else line)
            builds = {**self._builds, trial.id: (candidate, build)}
            self._builds = {each: kept for each, kept in builds.items() if each in self._board}
            self._vetted = {each for each in (*self._vetted, trial.id) if each in self._board}
            if job and result.seconds and self._board.incumbent and self._board.incumbent.id == trial.id:
                self._rival, self._rival_id, self._followed = (job, result.seconds), trial.id, trial.id
        return trial


def _finished(value: T) -> "Future[T]":
    future: Future[T] = Future()
    future.set_result(value)
    return future
