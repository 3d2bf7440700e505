"""Decides by experiment whether a failed build is the candidate's fault or the machine's.

A failure stands once a control has passed after it, it has happened again, and a control has passed again.
One control answers for all the failures that came before it, which keeps a batch of bad candidates cheap.
"""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field

from tunefarm.builder.worker import Order
from tunefarm.records.results import BuildResult
from tunefarm.records.status import Cause, MeasureErrorNo
from tunefarm.support import surroundings
from tunefarm.support.errors import SetupError, TunefarmError
from tunefarm.support.text import printable

_PAUSE_SECONDS = 0.5
_FRESH_CONTROL_SECONDS = 1.0
_MAX_ATTEMPTS = 12

Preload = tuple[str, ...]  # Names the kind of worker.


@dataclass(eq=False)
class _Build:
    order: Order
    worthwhile_seconds: float | None
    future: "Future[BuildResult]" = field(default_factory=Future)
    failure: BuildResult | SetupError | None = None
    repeated: bool = False  # This attempt follows a failure and a passed control.
    attempts: int = 0
    period: int = 0  # The judge's, when this attempt began.


class BuildJudge:
    """`attempt` starts a build. `control` starts a control, whose value is what went wrong, if anything."""

    def __init__(
        self,
        attempt: Callable[[Order, float | None], "Future[BuildResult]"],
        control: Callable[[Preload, Order | None], "Future[str | None]"],
    ) -> None:
        self._attempt, self._control = attempt, control
        self._closed = threading.Event()
        self._lock = threading.RLock()  # Guards what follows.
        self._open: set[_Build] = set()
        self._failed: list[_Build] = []
        self._judging = False
        self._known_good: dict[Preload, tuple[float, Order]] = {}  # The quickest, with its seconds.
        self._proven: set[str] = set()  # Compilers' complaints that have been shown to be a candidate's.
        self._period = 0  # Changes with every failed control, and with the recovery.
        self._passed_at = -math.inf
        self._trouble = ""

    def submit(self, order: Order, worthwhile_seconds: float | None) -> "Future[BuildResult]":
        build = _Build(order, worthwhile_seconds)
        self._open.add(build)
        build.future.add_done_callback(lambda _: self._forget(build))
        self._start(build)
        return build.future

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        for build in list(self._open):
            _settle(build, TunefarmError("The builder was closed during the build."))

    def _forget(self, build: _Build) -> None:
        self._open.discard(build)
        if build.future.cancelled():
            build.future.set_running_or_notify_cancel()  # Wakes concurrent.futures.wait.

    def _start(self, build: _Build) -> None:
        with self._lock:
            if self._closed.is_set() or build.future.done():
                return
            build.period, build.attempts = self._period, build.attempts + 1
            attempt = self._attempt(build.order, build.worthwhile_seconds)
        build.future.add_done_callback(lambda done: done.cancelled() and attempt.cancel())
        attempt.add_done_callback(lambda _: self._ended(build, attempt))

    def _ended(self, build: _Build, attempt: "Future[BuildResult]") -> None:
        if attempt.cancelled():
            build.future.cancel()
            return
        outcome = attempt.exception() or attempt.result()
        if isinstance(outcome, BuildResult) and not outcome.error_no:
            seconds, preload = math.inf if outcome.cached else outcome.time_cost, build.order.preload
            if preload not in self._known_good or seconds < self._known_good[preload][0]:
                self._known_good[preload] = (seconds, build.order)
        elif isinstance(outcome, SetupError) or (isinstance(outcome, BuildResult) and self._doubts(outcome)):
            build.failure = outcome
            with self._lock:
                self._failed.append(build)
                if not self._judging:
                    self._judging = True
                    threading.Thread(target=self._judge_all, name="tunefarm-blame", daemon=True).start()
            return
        _settle(build, outcome)

    def _doubts(self, result: BuildResult) -> bool:
        is_fresh = time.monotonic() - self._passed_at < _FRESH_CONTROL_SECONDS
        return result.cause != Cause.INVALID_CONFIG and not (is_fresh and result.error_msg in self._proven)

    def _judge_all(self) -> None:
        while True:
            with self._lock:
                failed, self._failed = [each for each in self._failed if not each.future.done()], []
                if not failed:
                    self._judging = False
                    return
            try:
                for preload in {build.order.preload for build in failed}:
                    self._await_passed_control(preload, any(map(_ran_out_of_memory, failed)))
                for build in failed:
                    self._judge(build)
            except BaseException as error:
                with self._lock:
                    failed, self._failed = [*failed, *self._failed], []
                for build in failed:
                    _settle(build, error)

    def _judge(self, build: _Build) -> None:
        failure = build.failure
        assert failure is not None
        if build.period != self._period:
            if build.attempts >= _MAX_ATTEMPTS:
                raise self._lasting()
            build.repeated = False
        elif build.repeated or (isinstance(failure, BuildResult) and self._once_is_enough(failure)):
            if isinstance(failure, BuildResult) and failure.cause == Cause.COMPILE_ERROR:
                self._proven.add(failure.error_msg)
            return _settle(build, failure)
        else:
            build.repeated = True
        return self._start(build)

    def _once_is_enough(self, failure: BuildResult) -> bool:
        """A timeout is too dear to repeat, and its clock leaves out the time that we were suspended."""
        return failure.error_no is MeasureErrorNo.BUILD_TIMEOUT or failure.error_msg in self._proven

    def _await_passed_control(self, preload: Preload, needs_memory: bool) -> None:
        deadline, failures = time.monotonic() + surroundings.LASTING_SECONDS, 0
        while trouble := self._run_control(preload, needs_memory):
            self._period, self._passed_at, self._trouble = self._period + 1, -math.inf, trouble
            if (failures := failures + 1) == 2:
                notice = f"Waiting, since this machine fails to build a known-good program: {trouble}"
                logging.getLogger("tunefarm").warning(printable(notice))
            if (failures > 2 and time.monotonic() > deadline) or self._closed.wait(_PAUSE_SECONDS):
                raise self._lasting()
        self._period += failures
        self._passed_at = time.monotonic()

    def _run_control(self, preload: Preload, needs_memory: bool) -> str | None:
        if needs_memory and surroundings.memory_is_taken():
            return surroundings.MEMORY_TAKEN
        try:
            with self._lock:
                if self._closed.is_set():
                    return None
                known = self._known_good.get(preload)
                control = self._control(preload, known[1] if known else None)
            return control.result()
        except Exception as error:
            return None if self._closed.is_set() else surroundings.explained(error)

    def _lasting(self) -> SetupError:
        return SetupError(
            f"This machine keeps failing to build a known-good program: {self._trouble} "
            "No candidate was blamed; the same command resumes."
        )


def _ran_out_of_memory(build: _Build) -> bool:
    return isinstance(build.failure, BuildResult) and build.failure.cause == Cause.OUT_OF_MEMORY


def _settle(build: _Build, outcome: BuildResult | BaseException) -> None:
    with contextlib.suppress(InvalidStateError):  # Cancelled or closed meanwhile.
        if isinstance(outcome, BaseException):
            build.future.set_exception(outcome)
        else:
            build.future.set_result(outcome)
