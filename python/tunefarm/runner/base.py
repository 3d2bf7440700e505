"""A runner carries a request to a device and brings the reply back. It decides nothing."""

import numbers
from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Annotated, Any

from tunefarm.checking.arguments import Blobs
from tunefarm.protocol.job import Job
from tunefarm.protocol.requests import (
    Call,
    Called,
    Compare,
    Compared,
    Confirm,
    Confirmed,
    Description,
    Incumbent,
    Measure,
    Measured,
    Meter,
    Read,
    Reading,
    Reply,
    Work,
)
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.results import MeasureResult
from tunefarm.support.closing import Closable
from tunefarm.support.errors import InputError, require_positive
from tunefarm.support.options import Flag, scaled_flag
from tunefarm.timing.subject import Timing

MAX_DEVICES = 64  # Used at once, unless n_parallel says otherwise.
Rival = tuple[Job, float]  # Its seconds set the scale on which a result is given.


class Runner(Closable):
    """Giving `number`, `repeat` or `min_repeat_ms` switches adaptive timing off."""

    n_parallel = 1  # How many requests `deliver` takes at once, each on a thread of its own.
    key = ""  # Of its devices, on a farm.

    def __init__(
        self,
        *,
        timeout: float = 10.0,
        number: Annotated[int | None, Flag("Calls in a sample; switches adaptive timing off.")] = None,
        repeat: Annotated[int | None, Flag("Samples; switches adaptive timing off.")] = None,
        min_repeat_ms: Annotated[float | None, Flag("Shortest sample; switches adaptive timing off.")] = None,
        cooldown_interval: float = 0.0,
        enable_cpu_cache_flush: bool = False,
        cutoff: Annotated[float | None, Flag("Stop a call at this multiple of the incumbent's time.")] = None,
        memory_limit_bytes: Annotated[
            int | None,
            scaled_flag("Limit on a running candidate's memory.", "memory-limit-mib", 1 << 20, int | None),
        ] = None,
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

    @abstractmethod
    def deliver(self, request: Work, blobs: Blobs, devices_lost: int = 0) -> Reply:
        """A device's answer, or Measured with a farm fault.

        `devices_lost` went down under it in earlier runs.
        """

    @abstractmethod
    def device(self, device_type: str) -> Description | None:
        """The kind that it times on. None if no device can be had."""

    @abstractmethod
    def close(self) -> None:
        """Ends its processes and any measurement under way. It may be repeated."""

    def describe(self) -> Description | None:
        """One of the devices that it times on. None for this machine, or if no device can be had."""
        return self.device("cpu") if self.key else None

    def start(self) -> None:
        """Begins slow start-up work in the background. Calling it is optional."""

    def width(self) -> int:
        """How many requests can be under way just now."""
        return self.n_parallel

    def timing_cores(self, threads: int) -> Collection[int]:
        """The cores of this machine that builds must leave while it times a kernel of so many threads."""
        return ()

    def measure(
        self, job: Job, timing: Timing | None = None, rival: Rival | None = None, devices_lost: int = 0
    ) -> MeasureResult:
        incumbent = rival and Incumbent(program=rival[0].program, seconds=rival[1])
        request = Measure(
            problem=job.problem, program=job.program, timing=timing or self.timing, incumbent=incumbent
        )
        reply = self.deliver(request, {**rival[0].blobs, **job.blobs} if rival else job.blobs, devices_lost)
        assert isinstance(reply, Measured)
        return reply.result

    def confirm(self, jobs: Sequence[Job]) -> Confirmed:
        """Times jobs of one workload in fresh paired rounds on one device."""
        if not jobs:
            return Confirmed(standings=())
        request = Confirm(
            problem=jobs[0].problem, programs=tuple(job.program for job in jobs), timing=self.timing
        )
        reply = self.deliver(request, _blobs_of(jobs))
        return reply if isinstance(reply, Confirmed) else Confirmed(standings=())

    def compare(
        self, jobs: Sequence[Job], timing: Timing, seconds: float, keep_first: bool = False
    ) -> Compared:
        """Times jobs of any workloads in paired rounds on one device, for at least `seconds`."""
        problems, programs = tuple(job.problem for job in jobs), tuple(job.program for job in jobs)
        request = Compare(
            problems=problems, programs=programs, timing=timing, seconds=seconds, keep_first=keep_first
        )
        reply = self.deliver(request, _blobs_of(jobs))
        if isinstance(reply, Measured):  # The device was lost, and cannot say under which job.
            return Compared(results={len(jobs) - 1: reply.result})
        assert isinstance(reply, Compared)
        return reply

    def read(self, job: Job, meter: Meter, timing: Timing) -> Any:
        """One meter's reading of a job. Raises CandidateFailure if there is none."""
        reply = self.deliver(
            Read(problem=job.problem, program=job.program, timing=timing, meter=meter), job.blobs
        )
        if isinstance(reply, Measured):
            raise CandidateFailure.of(reply.result)
        assert isinstance(reply, Reading)
        return reply.value

    def call(self, job: Job) -> Called:
        """What one call writes and returns. Raises CandidateFailure if it fails."""
        reply = self.deliver(Call(problem=job.problem, program=job.program, timing=self.timing), job.blobs)
        if isinstance(reply, Measured):
            raise CandidateFailure.of(reply.result)
        assert isinstance(reply, Called)
        return reply


def _blobs_of(jobs: Sequence[Job]) -> Blobs:
    return {name: data for job in jobs for name, data in job.blobs.items()}
