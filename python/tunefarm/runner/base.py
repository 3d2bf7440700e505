"""What every runner does: turn candidates into requests, and remember each workload's incumbent."""

import dataclasses
import numbers
import sys
import threading
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import msgspec

from tunefarm.builder.local import LocalBuilder
from tunefarm.checking.arguments import Blobs
from tunefarm.kernels.candidates import logged
from tunefarm.kernels.rivals import Rivals
from tunefarm.kernels.task import Job, MeasureInput, Task
from tunefarm.protocol.requests import (
    Confirm,
    Confirmed,
    Description,
    Incumbent,
    Measure,
    Measured,
    Meet,
    Met,
    Meter,
    Read,
    Reading,
    Reply,
    Work,
)
from tunefarm.records.failures import CandidateFailure, artifact_gone
from tunefarm.records.leaderboard import is_rankable, replaces_incumbent
from tunefarm.records.lines import trial_id
from tunefarm.records.log import logged_devices_lost, logged_incumbent
from tunefarm.records.results import BuildResult, MeasureResult
from tunefarm.records.status import Cause, Depth
from tunefarm.runner.examiner import Examiner, Verdict
from tunefarm.support.closing import Closable
from tunefarm.support.errors import InputError, require_positive
from tunefarm.timing.routine import Standing
from tunefarm.timing.settings import Timing

T = TypeVar("T")
MAX_DEVICES = 64  # Used at once, unless n_parallel says otherwise.
_LOOK_SECONDS = 0.05  # How soon a device that has joined, or a job that has come, is noticed.


class Runner(Closable):
    """Times built candidates. Giving `number`, `repeat` or `min_repeat_ms` switches adaptive timing off."""

    n_parallel = 1  # How many requests _deliver takes at once, each on a thread of its own.

    def __init__(
        self,
        *,
        timeout: float = 10.0,
        number: int | None = None,
        repeat: int | None = None,
        min_repeat_ms: float | None = None,
        cooldown_interval: float = 0.0,
        enable_cpu_cache_flush: bool = False,
        cutoff: float | None = None,
        memory_limit_bytes: int | None = None,
    ) -> None:
        require_positive(timeout=timeout, number=number, repeat=repeat, memory_limit_bytes=memory_limit_bytes)
        require_positive(min_repeat_ms=min_repeat_ms or None, cooldown_interval=cooldown_interval or None)
        for name, count in (("number", number), ("repeat", repeat)):
            if count is not None and not isinstance(count, numbers.Integral):
                raise InputError(f"{name} must be a whole number, not {count!r}.")
        if cutoff is not None and not cutoff > 1:
            raise InputError(f"cutoff is a multiple of the incumbent's time: give more than 1, not {cutoff}.")
        self.timing = Timing(
            timeout=float(timeout),
            number=None if number is None else int(number),
            repeat=None if repeat is None else int(repeat),
            min_repeat_ms=None if min_repeat_ms is None else float(min_repeat_ms),
            cooldown_interval=float(cooldown_interval),
            cold=bool(enable_cpu_cache_flush),
            cutoff=None if cutoff is None else float(cutoff),
            memory_limit_bytes=None if memory_limit_bytes is None else int(memory_limit_bytes),
        )
        self._incumbents: dict[str, tuple[Job, float]] = {}
        self._incumbents_lock = threading.RLock()
        self._resumed: set[str] = set()
        self._logged_losses: dict[str, dict[str, int]] = {}  # By workload, then trial.
        self._examiner, self._rivals = Examiner(), Rivals()
        self._lowest: dict[str, tuple[bool, float]] = {}  # By workload: whether it has caveats, and its time.

    def run(
        self, inputs: Sequence[MeasureInput], build_results: Sequence[BuildResult], verbose: int = 0
    ) -> list[MeasureResult]:
        """One result per input, in order."""
        results: dict[int, MeasureResult] = {}
        for index, result in self.stream(inputs, build_results):
            results[index] = result
            if verbose:
                print(f"run {index}: {result.seconds or result.error_msg}", file=sys.stderr)
        return [results[index] for index in range(len(inputs))]

    def stream(
        self, inputs: Sequence[MeasureInput], build_results: Sequence[BuildResult]
    ) -> Iterator[tuple[int, MeasureResult]]:
        """Each input's index and result, as it finishes."""
        if len(inputs) != len(build_results):
            raise InputError(
                f"Got {len(inputs)} inputs and {len(build_results)} build results; give one each."
            )
        inputs = list(map(self._rivals.enter, inputs))
        jobs: dict[int, Job] = {}
        for index, (candidate, build) in enumerate(zip(inputs, build_results, strict=True)):
            if build.error_no:
                yield index, MeasureResult.of_failed_build(build)
                continue
            try:
                jobs[index] = dataclasses.replace(
                    candidate.job(build), devices_lost=self._lost_under(candidate)
                )
            except OSError as error:
                yield index, artifact_gone(error)
        for task in {inputs[index].task for index in jobs}:
            self._resume(task)
        indices = list(jobs)
        for position, result in self.measure(list(jobs.values())):
            yield indices[position], result

    def measure(
        self, jobs: Sequence[Job], timing: Timing | None = None
    ) -> Iterator[tuple[int, MeasureResult]]:
        """Each job's index and result, as it finishes."""
        waiting = ((index, job, timing or self.timing) for index, job in enumerate(jobs))
        return self.spread(lambda: next(waiting, None))

    def spread(
        self, take: Callable[[], tuple[T, Job, Timing] | None]
    ) -> Generator[tuple[T, MeasureResult], None, None]:
        """Calls `take` whenever a device is free, so that each job meets the latest incumbent.

        Yields each job's label and result, until there is nothing to take and nothing under way.
        """
        running: dict[Future[MeasureResult], T] = {}
        threads = ThreadPoolExecutor(max(MAX_DEVICES, self.n_parallel))
        try:
            while True:
                while len(running) < self._width() and (taken := take()):
                    running[threads.submit(self._measure, *taken[1:])] = taken[0]
                if not running:
                    return
                for future in wait(running, _LOOK_SECONDS, FIRST_COMPLETED).done:
                    yield running.pop(future), (result := future.result())
                    # The rest would only wait for the same answer.
                    while result.cause == Cause.NO_DEVICE and (taken := take()):
                        yield taken[0], result
        except BaseException:  # Ctrl-C, or a caller that has stopped reading: give up what is under way.
            while wait(running, 0.01).not_done:
                self.close()
            raise
        finally:
            threads.shutdown(wait=False)

    def confirm(self, jobs: Sequence[Job]) -> list[Standing]:
        """Times jobs of one workload in fresh paired rounds on one device. The winner comes first."""
        return list(self.confirm_with_failures(jobs).standings)

    def confirm_with_failures(self, jobs: Sequence[Job]) -> Confirmed:
        if not jobs:
            return Confirmed(standings=())
        programs = tuple(job.program for job in jobs)
        request = Confirm(problem=jobs[0].problem, programs=programs, timing=self.timing)
        reply = self._deliver(request, {name: data for job in jobs for name, data in job.blobs.items()})
        if not isinstance(reply, Confirmed):
            return Confirmed(standings=())
        standings, failures = list(reply.standings), dict(reply.failures)
        while standings and (failure := self.deep_check(jobs[standings[0].index]).failure):
            if failure.farm_fault:
                return Confirmed(standings=(), failures=failures)
            failures[standings.pop(0).index] = failure
        basis = jobs[0].problem.basis
        failures = {index: msgspec.structs.replace(each, basis=basis) for index, each in failures.items()}
        return Confirmed(standings=tuple(standings), failures=failures)

    def deep_check(self, job: Job, timing: Timing | None = None) -> Verdict:
        """Puts `job` through the whole deep check, unless it has been already."""
        return self._examiner.check(job, timing or self.timing, self._deliver, whole=True)

    def meet(self, jobs: Sequence[Job], timing: Timing, seconds: float, keep_first: bool = False) -> Met:
        """Times jobs of any workloads in paired rounds on one device, for at least `seconds`."""
        problems, programs = tuple(job.problem for job in jobs), tuple(job.program for job in jobs)
        request = Meet(
            problems=problems, programs=programs, timing=timing, seconds=seconds, keep_first=keep_first
        )
        reply = self._deliver(request, {name: data for job in jobs for name, data in job.blobs.items()})
        if isinstance(reply, Measured):  # The device was lost, and cannot say under which job.
            return Met(results={len(jobs) - 1: reply.result})
        assert isinstance(reply, Met)
        return reply

    def read(self, job: Job, meter: Meter, timing: Timing) -> Any:
        """One meter's reading of a job. Raises CandidateFailure if there is none."""
        reply = self._deliver(
            Read(problem=job.problem, program=job.program, timing=timing, meter=meter), job.blobs
        )
        if isinstance(reply, Measured):
            raise CandidateFailure.of(reply.result)
        assert isinstance(reply, Reading)
        return reply.value

    def set_incumbent(self, job: Job, seconds: float) -> None:
        """Makes `job` the rival of its workload's next candidates, and `seconds` the scale of their times."""
        with self._incumbents_lock:
            self._incumbents[job.problem.key] = (job, seconds)

    def describe(self) -> Description | None:
        """One of the devices that it times on. None for this machine, or if no device can be had."""
        return None

    def drop_incumbent(self, key: str) -> None:
        with self._incumbents_lock:
            self._incumbents.pop(key, None)
            self._lowest.pop(key, None)

    def overlaps_builds(self, threads: int) -> bool:
        """Whether this machine can build while the runner times a kernel of so many threads."""
        return True

    def start(self) -> None:
        """Begins slow start-up work in the background. Calling it is optional."""

    @abstractmethod
    def close(self) -> None:
        """Ends its processes and any measurement under way. It may be repeated."""

    @abstractmethod
    def _deliver(self, request: Work, blobs: Blobs) -> Reply:
        """Gets a device's answer; Measured(farm_fault(...)) if none can be had. May raise SetupError."""

    def _width(self) -> int:
        return self.n_parallel

    def _lost_under(self, candidate: MeasureInput) -> int:
        """How many devices an open log says have gone down under it."""
        if (key := candidate.info.key) not in self._logged_losses:
            self._logged_losses[key] = logged_devices_lost(key)
        return (
            self._logged_losses[key].get(trial_id(key, candidate.config), 0)
            if self._logged_losses[key]
            else 0
        )

    def _resume(self, task: Task) -> None:
        """Makes the incumbent of an open log ours, so that old and new records are on one scale."""
        if task.info.key in self._resumed or task.info.key in self._incumbents or not self.timing.adaptive:
            return
        self._resumed.add(task.info.key)
        if (trial := logged_incumbent(task.info.key)) and trial.result.seconds:
            candidate = logged(task, trial)
            with LocalBuilder(n_parallel=1) as builder:
                (build,) = builder.build([candidate])
                if not build.error_no and not self.deep_check(candidate.job(build)).failure:
                    self.set_incumbent(candidate.job(build), trial.result.seconds)

    def _measure(self, job: Job, timing: Timing) -> MeasureResult:
        incumbent, blobs = None, job.blobs
        if held := self._incumbents.get(job.problem.key):
            incumbent, blobs = Incumbent(program=held[0].program, seconds=held[1]), {**held[0].blobs, **blobs}
        request = Measure(problem=job.problem, program=job.program, timing=timing, incumbent=incumbent)
        with self._examiner.expecting(job):
            reply = self._deliver(request, blobs)
            assert isinstance(reply, Measured)
            result = msgspec.structs.replace(reply.result, basis=job.problem.basis)
            # A device of release 0.1 knows nothing of doubts.
            if result.checked and not job.problem.checked:
                result = msgspec.structs.replace(result, checked=False)
            if self._would_lead(job, result):
                verdict = self._examiner.check(job, timing, self._deliver, whole=job.given_module)
                result = verdict.applied_to(result)
        with self._incumbents_lock:
            # Timed alone while another became the incumbent, perhaps on a device of another speed.
            off_scale = held is None and result.depth == Depth.FULL and job.problem.key in self._incumbents
            if not off_scale:
                self._promote(job, result)
        if off_scale:
            return self._measure(job, timing)
        all_cost = result.all_cost + job.build_seconds
        return msgspec.structs.replace(result, build_seconds=job.build_seconds, all_cost=all_cost)

    def _would_lead(self, job: Job, result: MeasureResult) -> bool:
        """Whether it would be the incumbent, or the choice of a caller who takes the lowest time."""
        if result.seconds is None or not is_rankable(result):
            return False
        with self._incumbents_lock:
            lowest, held = self._lowest.get(job.problem.key), self._incumbents.get(job.problem.key)
        return lowest is None or result.seconds < lowest[1] or _promotes(result, held)

    def _promote(self, job: Job, result: MeasureResult) -> None:
        """A kernel with caveats displaces none without, or the best of those would be timed only roughly."""
        if result.seconds is None or not is_rankable(result):
            return
        key, own = job.problem.key, (bool(result.caveats), result.seconds)
        with self._incumbents_lock:
            lowest = self._lowest.get(key, own)
            if own[1] < lowest[1] or key not in self._lowest:
                lowest = self._lowest[key] = min(lowest, own)
            if own[0] <= lowest[0] and _promotes(result, self._incumbents.get(key)):
                self._incumbents[key] = (job, result.seconds)


def _promotes(result: MeasureResult, held: tuple[Job, float] | None) -> bool:
    return result.depth in (Depth.FULL, Depth.RACED) and replaces_incumbent(result, held[1] if held else None)
