"""Two subjects in the measuring routine's shuffled paired rounds, so that the machine's drift cancels."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import msgspec

from tunefarm.kernels.task import Job
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.results import MeasureResult
from tunefarm.records.status import Depth
from tunefarm.runner.local import LocalRunner
from tunefarm.studies.session import Session
from tunefarm.studies.subjects import (
    CompiledSubject,
    PythonSubject,
    Subject,
    as_failure,
)
from tunefarm.timing.routine import Routine, Standing
from tunefarm.timing.settings import Timing
from tunefarm.timing.subject import Subject as Contender

_Turn = Callable[[], AbstractContextManager[Any]]


class SideFailed(Exception):
    def __init__(self, subject: Subject, failure: CandidateFailure) -> None:
        super().__init__(str(failure))
        self.subject, self.failure = subject, failure


class _RunnerContender:
    """A compiled candidate whose rival is not of its workload. The runner takes each sample."""

    flush: str | None = None
    predictable = checked = False

    def __init__(self, runner: LocalRunner, job: Job) -> None:
        self._runner, self._job = runner, job

    def start(self, cutoff_seconds: float | None) -> float:
        return self.sample(1, False)

    def sample(self, calls: int, warm_up: bool) -> float:
        # The process is new, so a first batch serves to warm it.
        timing = msgspec.structs.replace(self._runner.timing, number=calls, repeat=2 if warm_up else 1)
        ((_, result),) = self._runner.measure([self._job], timing)
        if not result.ok:
            raise as_failure(result)
        return result.costs[-1]

    def close(self) -> None:
        self._runner.close()


class Side:
    """A subject's live contender. It outlasts a routine, and remembers a failure that the routine hides."""

    flush: str | None = None
    predictable = checked = False

    def __init__(self, subject: Subject, contender: Contender, turn: _Turn) -> None:
        self.subject, self._contender, self._turn = subject, contender, turn
        self.failure: CandidateFailure | None = None
        self.calls = 1
        self.call_seconds = contender.start(None)

    def start(self, cutoff_seconds: float | None) -> float:
        return self.call_seconds

    def sample(self, calls: int, warm_up: bool) -> float:
        try:
            with self._turn():
                self.calls, self.call_seconds = calls, self._contender.sample(calls, warm_up)
        except CandidateFailure as failure:
            self.failure = failure
            raise
        return self.call_seconds

    def close(self) -> None:
        pass


class Ring:
    """The cores on which subjects take turns."""

    def __init__(self, session: Session, cores: Sequence[int], held: bool) -> None:
        self.cores, self._session, self._held = cores, session, held

    @classmethod
    @contextlib.contextmanager
    def open(cls, session: Session, subjects: Sequence[Subject]) -> Iterator["Ring"]:
        """Leases cores throughout, unless a runner needs them too: then each turn takes its own lease."""
        held = all(isinstance(subject, PythonSubject) for subject in subjects)
        with contextlib.ExitStack() as stack:
            lease = stack.enter_context(session.lease(session.cores, max(each.threads for each in subjects)))
            if not held:
                stack.close()
            yield cls(session, lease.cores, held)

    @contextlib.contextmanager
    def side(self, subject: Subject, with_check: bool = False) -> Iterator[Side]:
        """The subject in a fresh process. Raises SideFailed."""
        turn: _Turn = contextlib.nullcontext
        with contextlib.ExitStack() as stack:
            try:
                contender: Contender
                if isinstance(subject, CompiledSubject):
                    job = subject.job
                    contender = _RunnerContender(stack.enter_context(subject.runner(self.cores)), job)
                    subject.checked = job.problem.checked
                else:
                    assert isinstance(subject, PythonSubject)
                    contender = stack.enter_context(subject.running(self.cores, with_check))
                    turn = turn if self._held else lambda: self._session.lease(self.cores)
                side = Side(subject, contender, turn)
            except CandidateFailure as failure:
                raise SideFailed(subject, failure) from None
            yield side


def meet(sides: Sequence[Side], seconds: float) -> list[MeasureResult]:
    """One result a side, whose `seconds` keep the paired ratio. Each stage of rounds gets about `seconds`."""
    standings, _ = Routine[Side](lambda side, _: side).confirm(sides, Timing(timeout=seconds))
    for side in sides:
        if side.failure:
            raise SideFailed(side.subject, side.failure)
    ordered = sorted(standings, key=lambda standing: standing.index)
    return [_result(each, side.subject, side.calls) for each, side in zip(ordered, sides, strict=True)]


def share_a_problem(subjects: Sequence[Subject]) -> bool:
    """Whether one runner can hold them all, on the same arguments."""
    problems = [each.job.problem for each in subjects if isinstance(each, CompiledSubject) and each.built]
    calls = {(each.arguments, each.threads, each.device_type) for each in problems}
    return len(problems) == len(subjects) and len(calls) == 1


def meet_in_runner(runner: LocalRunner, subjects: Sequence[CompiledSubject]) -> list[MeasureResult] | None:
    """Like `meet`, in fresh children of the runner. None if one failed, which `Ring.side` can explain."""
    standings = sorted(runner.confirm([each.job for each in subjects]), key=lambda standing: standing.index)
    if len(standings) < len(subjects):
        return None
    for subject in subjects:
        subject.checked = subject.job.problem.checked
    return [_result(each, subject, 1) for each, subject in zip(standings, subjects, strict=True)]


def _result(standing: Standing, subject: Subject, calls: int) -> MeasureResult:
    return MeasureResult(
        costs=standing.costs,
        seconds=standing.seconds,
        interval=standing.interval,
        depth=Depth.RACED.value,
        checked=subject.checked,
        calls=calls,
        environment=subject.fingerprint,
    )
