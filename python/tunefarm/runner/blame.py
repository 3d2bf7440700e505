"""Decides by experiment whether a failure on a device is the candidate's fault or the machine's.

A failure stands only if a control passes straight after it, in the same place. Those that a fault which has
already gone can cause must also happen again. Crashes and wrong answers get no second try, which a kernel
that fails now and then could pass.
"""

import signal
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tunefarm.checking.arguments import Blobs
from tunefarm.protocol.requests import (
    Checked,
    Compare,
    Compared,
    Confirmed,
    Control,
    Controlled,
    Measure,
    Measured,
    Problem,
    Program,
    Reply,
    Work,
)
from tunefarm.records.lines import fingerprint
from tunefarm.records.results import MeasureResult
from tunefarm.records.status import Cause, Stage
from tunefarm.support.surroundings import MachineFault
from tunefarm.timing.subject import Timing

Ask = Callable[[Work, Blobs], Reply]

# Kernels do not send themselves these; people, service managers and the kernel's OOM killer do.
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_QUICKEST = 2  # Kept for each problem, with the latest. One alone could break, and condemn the machine.
_PROBLEMS = 64


class NoControl(Exception):
    """A failure that only another device can judge, since no other kernel is known to be good."""


class Failure(NamedTuple):
    problem: Problem
    program: Program
    result: MeasureResult


@dataclass(frozen=True)
class _Good:
    seconds: float
    program: Program
    blobs: Blobs


def failures_in(request: Work, reply: Reply) -> list[Failure]:
    results: dict[int, MeasureResult] = {}
    if isinstance(reply, Measured):
        results = {0: reply.result}
    elif isinstance(reply, Confirmed | Compared):
        results = reply.results if isinstance(reply, Compared) else reply.failures
    problems = (
        request.problems if isinstance(request, Compare) else (request.problem,) * len(request.programs)
    )
    return [
        Failure(problems[index], request.programs[index], result)
        for index, result in results.items()
        if not (result.ok or result.farm_fault) and index < len(problems)
    ]


def attempts_to_blame(failure: Failure, timing: Timing) -> int:
    """How often it must happen, each time with a passed control after it."""
    result = failure.result
    if result.cause == Cause.OUT_OF_MEMORY:
        return 1 if timing.memory_limit_bytes else 2
    if result.signal in _FROM_OUTSIDE:
        return 4
    if result.signal == signal.SIGSTOP:
        return 2
    is_loading = result.stage == Stage.LOAD and result.cause != Cause.TIMEOUT
    return 2 if is_loading and failure.program.format != "code" else 1


class RunJudge:
    """Remembers each problem's quickest good programs, which serve as controls. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._good: OrderedDict[tuple[str, str], list[_Good]] = OrderedDict()

    def deliver(
        self,
        ask: Ask,
        request: Work,
        blobs: Blobs,
        *,
        only_loading: bool = False,
        needs_control: bool = False,
    ) -> Reply:
        """The device's reply, whose failures are the candidates' own. Raises MachineFault otherwise.

        With `needs_control`, raises NoControl where no known-good kernel could serve as the control.
        """
        if isinstance(request, Measure) and request.incumbent:
            self._note(request.problem, request.incumbent.program, request.incumbent.seconds, blobs)
        attempts = 0
        while True:
            reply, attempts = ask(request, blobs), attempts + 1
            failures = failures_in(request, reply)
            doubted = [each for each in failures if not only_loading or each.result.stage == Stage.LOAD]
            if doubted and not self._run_control(ask, doubted, request.timing, blobs) and needs_control:
                raise NoControl
            if any(attempts >= attempts_to_blame(each, request.timing) for each in doubted) or not doubted:
                break
        for failure in failures:
            self._forget(failure.problem, failure.program)
        if isinstance(reply, Measured) and reply.result.seconds and not reply.result.lower_bound:
            self._note(request.problem, request.programs[0], reply.result.seconds, blobs)
        elif isinstance(reply, Checked):
            self._note(request.problem, request.programs[0], request.timing.timeout, blobs)
        return reply

    def control(self, ask: Ask, request: Work, blobs: Blobs) -> None:
        """Raises MachineFault unless the device can now run what `request` needs."""
        problem = request.problems[0] if isinstance(request, Compare) else request.problem
        self._run_control(
            ask, [Failure(problem, request.programs[0], MeasureResult())], request.timing, blobs
        )

    def _run_control(self, ask: Ask, failures: list[Failure], timing: Timing, blobs: Blobs) -> bool:
        """True if a known-good kernel passed, and False if only our own code could be tried."""
        problem, program, result = failures[0]
        good = self._controls(problem, failures)
        over_default_limit = result.cause == Cause.OUT_OF_MEMORY and not timing.memory_limit_bytes
        request = Control(
            problem=problem,
            timing=Timing(
                timeout=timing.timeout, cold=timing.cold, memory_limit_bytes=timing.memory_limit_bytes
            ),
            format=program.format,
            artifact_bytes=len(blobs[program.blob]),
            needs_memory=over_default_limit or (result.signal == signal.SIGKILL),
            programs=tuple(each.program for each in good),
        )
        reply = ask(request, {**blobs, **{name: each.blobs[name] for each in good for name in each.blobs}})
        if isinstance(reply, Measured):  # Its supervisor did not survive.
            raise MachineFault(reply.result.error_msg)
        if not (isinstance(reply, Controlled) and (found := reply.failure)):
            return bool(good) or program.format == "code"
        if len(good) == 1 and result.cause and (found.stage, found.cause) != (result.stage, result.cause):
            self._forget(problem, good[0].program)  # It has a fault of its own.
            return False
        raise MachineFault(
            f"A kernel that has passed before now fails: {found.error_msg.strip().rstrip('.')}. "
            "Check the machine's load and limits, and the files and libraries that the kernel uses."
        )

    def _controls(self, problem: Problem, failures: list[Failure]) -> list[_Good]:
        with self._lock:
            good = self._good.get(_name(problem), [])
        return [each for each in good if all(each.program != failure.program for failure in failures)]

    def _note(self, problem: Problem, program: Program, seconds: float, blobs: Blobs) -> None:
        with self._lock:
            good = self._good.pop(_name(problem), [])
            if all(each.program != program for each in good):
                latest = _Good(seconds, program, {name: blobs[name] for name in program.blobs})
                good = sorted([*good[:_QUICKEST], latest], key=lambda each: each.seconds)
            self._good[_name(problem)] = good
            if len(self._good) > _PROBLEMS:
                self._good.popitem(last=False)

    def _forget(self, problem: Problem, program: Program) -> None:
        with self._lock:
            if good := self._good.get(_name(problem)):
                self._good[_name(problem)] = [each for each in good if each.program != program]


def _name(problem: Problem) -> tuple[str, str]:
    """A program that was right by other inputs or tolerances is not known to be good."""
    return problem.key, problem.basis or fingerprint(problem.arguments)
