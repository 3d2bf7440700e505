"""Decides by experiment whether a failed build is the candidate's fault or the machine's.

A failure stands once a control has passed after it, it has happened again, and a control has passed again.
One control answers for all the failures that came before it, which keeps a batch of bad candidates cheap.
"""

import contextlib
import logging
import math
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from pathlib import Path

from tunefarm.builder.worker import ArtifactCache, Order
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.records.results import BuildResult
from tunefarm.records.status import Cause, MeasureErrorNo
from tunefarm.support import surroundings
from tunefarm.support.errors import SetupError, TunefarmError
from tunefarm.support.machine import c_compiler
from tunefarm.support.text import printable
from tunefarm.support.tools import run_tool

_PAUSE_SECONDS = 0.5
_FRESH_CONTROL_SECONDS = 1.0
_MAX_ATTEMPTS = 12
# A tool that has filled the disk removes what it wrote, which may leave room for a smaller build.
_BALLAST_BYTES = 2 << 20

Preload = tuple[str, ...]  # Names the kind of worker.


@dataclass(eq=False)
class Build:
    order: Order
    limit_seconds: float
    judge: "BuildJudge"
    future: "Future[BuildResult]" = field(default_factory=Future)
    failure: BuildResult | SetupError | None = None
    repeated: bool = False  # This attempt follows a failure and a passed control.
    attempts: int = 0
    period: int = 0  # The judge's, when this attempt began.


class BuildJudge:
    """`attempt` starts a build. `control` starts a control, whose value is what went wrong, if anything.

    If `patient`, it waits a while for a fault of the machine to pass.
    """

    def __init__(
        self,
        attempt: Callable[[Build], None],
        control: Callable[[Preload], "Future[str | None]"],
        patient: bool = True,
    ) -> None:
        self._attempt, self._control, self._patient = attempt, control, patient
        self.closed = threading.Event()
        self.lock = threading.RLock()  # Guards what follows.
        self.period = 0  # Changes with every failed control, and with the recovery.
        self._failed: list[Build] = []
        self._judging = False
        self._proven: set[str] = set()  # Compilers' complaints that have been shown to be a candidate's.
        self._passed_at = -math.inf
        self._trouble = ""

    def close(self) -> None:
        with self.lock:
            self.closed.set()

    def judge(self, build: Build, failure: BuildResult | TunefarmError) -> None:
        """Settles the build with its failure, now or once that stands, or has it attempted again."""
        if not (
            isinstance(failure, SetupError) or (isinstance(failure, BuildResult) and self._doubts(failure))
        ):
            settle(build.future, failure)
            return
        build.failure = failure
        with self.lock:
            self._failed.append(build)
            if not self._judging:
                self._judging = True
                threading.Thread(target=self._judge_all, name="tunefarm-blame", daemon=True).start()

    def _doubts(self, result: BuildResult) -> bool:
        is_fresh = time.monotonic() - self._passed_at < _FRESH_CONTROL_SECONDS
        return result.cause != Cause.INVALID_CONFIG and not (is_fresh and result.error_msg in self._proven)

    def _judge_all(self) -> None:
        while True:
            with self.lock:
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
                with self.lock:
                    failed, self._failed = [*failed, *self._failed], []
                for build in failed:
                    settle(build.future, error)

    def _judge(self, build: Build) -> None:
        failure = build.failure
        assert failure is not None
        if build.period != self.period:
            if build.attempts >= _MAX_ATTEMPTS:
                raise self._lasting()
            build.repeated = False
        elif build.repeated or (isinstance(failure, BuildResult) and self._once_is_enough(failure)):
            if isinstance(failure, BuildResult) and failure.cause == Cause.COMPILE_ERROR:
                self._proven.add(failure.error_msg)
            return settle(build.future, failure)
        else:
            build.repeated = True
        return self._attempt(build)

    def _once_is_enough(self, failure: BuildResult) -> bool:
        """A timeout is too dear to repeat, and its clock leaves out the time that we were suspended."""
        return failure.error_no is MeasureErrorNo.BUILD_TIMEOUT or failure.error_msg in self._proven

    def _await_passed_control(self, preload: Preload, needs_memory: bool) -> None:
        deadline, failures = time.monotonic() + surroundings.LASTING_SECONDS, 0
        while trouble := self._run_control(preload, needs_memory):
            self.period, self._passed_at, self._trouble = self.period + 1, -math.inf, trouble
            if not self._patient:
                raise self._lasting()
            if (failures := failures + 1) == 2:
                notice = f"Waiting, since this machine fails to build a known-good program: {trouble}"
                logging.getLogger("tunefarm").warning(printable(notice))
            if (failures > 2 and time.monotonic() > deadline) or self.closed.wait(_PAUSE_SECONDS):
                raise self._lasting()
        self.period += failures
        self._passed_at = time.monotonic()

    def _run_control(self, preload: Preload, needs_memory: bool) -> str | None:
        if needs_memory and surroundings.memory_is_taken():
            return surroundings.MEMORY_TAKEN
        try:
            with self.lock:
                if self.closed.is_set():
                    return None
                control = self._control(preload)
            return control.result()
        except Exception as error:
            return None if self.closed.is_set() else surroundings.explained(error)

    def _lasting(self) -> SetupError:
        return SetupError(
            f"This machine keeps failing to build a known-good program: {self._trouble} "
            "No candidate was blamed; the same command resumes."
        )


def _ran_out_of_memory(build: Build) -> bool:
    return isinstance(build.failure, BuildResult) and build.failure.cause == Cause.OUT_OF_MEMORY


def settle(future: "Future[BuildResult]", outcome: BuildResult | BaseException) -> None:
    with contextlib.suppress(InvalidStateError):  # Cancelled or closed meanwhile.
        if isinstance(outcome, BaseException):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def build_control(known_good: Order | None, toolchain: Toolchain, cache: ArtifactCache) -> str | None:
    """In a worker: what went wrong, if anything.

    Until a candidate has been built, a small C function stands in.
    """
    try:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (artifact := folder / "ballast.o").write_bytes(bytes(_BALLAST_BYTES))
            if known_good is not None:
                artifact = known_good.plan(toolchain).make(folder)
            elif compiler := c_compiler():
                (folder / "control.c").write_text("int control(int x) { return x + 1; }\n")
                run_tool(compiler, "-O2", "-shared", "-fPIC", "-o", "control.so", "control.c", cwd=folder)
                artifact = folder / "control.so"
            cache.keep(artifact.read_bytes() + uuid.uuid4().bytes, ".partial").unlink(missing_ok=True)
    except Exception as error:
        return surroundings.explained(error)
    return None
