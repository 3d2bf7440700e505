"""GPUs and other accelerators: rivals take turns in one long-lived worker, on the same device buffers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from tunefarm.checking.arguments import Blobs
from tunefarm.device import oclgrind
from tunefarm.device.accelerator_worker import AcceleratorWorker
from tunefarm.device.arena import Arena
from tunefarm.device.backends.base import Backend, DeviceUse, Probe
from tunefarm.device.callers import Caller
from tunefarm.device.device_lease import device_lease
from tunefarm.device.drivers.base import DeviceError, KernelRefused
from tunefarm.device.drivers.context import DRIVERS, Context
from tunefarm.pool import TaskTimeout, WorkerDied
from tunefarm.pool.processes import describe_exit
from tunefarm.protocol.requests import LEASE_WAIT_SECONDS, LOAD_SECONDS, Program
from tunefarm.records.failures import CandidateFailure, timed_out
from tunefarm.records.status import Cause, MeasureErrorNo, Stage
from tunefarm.timing.subject import CutOff, Subject, Timing

# A launch can only be stopped by ending the worker, and a new one takes about this long to get going.
LEAST_CUTOFF_SECONDS = 1.5
_NO_LIMIT = 86_400.0
_OUTPUT_CHARACTERS = 2000
_BREAKDOWNS = (DeviceError, MemoryError, TaskTimeout, WorkerDied)


class AcceleratorBackend(Backend):
    """`kind` names the driver, and `index` the device among those that it shows."""

    def __init__(self, kind: str, index: int = 0, echo: bool = False) -> None:
        self.driver = DRIVERS[kind]
        self._settings = (kind, index, echo)
        self._worker: AcceleratorWorker | None = None
        self.use = DeviceUse()

    @property
    def worker(self) -> AcceleratorWorker:
        self._worker = self._worker or AcceleratorWorker(*self._settings)
        return self._worker

    @contextmanager
    def lease(self, threads: int) -> Iterator[DeviceUse]:
        worker = self.worker
        if worker.loads >= self.driver.loads_per_process:
            worker.end()
        identity = worker.identify(threads)
        with ExitStack() as stack:
            granted = not identity.address or stack.enter_context(
                device_lease(identity.address, LEASE_WAIT_SECONDS)
            )
            self.use = DeviceUse(str(identity), disturbed=not granted)
            yield self.use
            with suppress(*_BREAKDOWNS):
                self.use.disturbed |= worker.is_open and worker.call(Context.has_other_processes)

    def subject(self, arena: Arena, program: Program, timing: Timing, blobs: Blobs) -> Subject:
        return AcceleratorSubject(self, arena, program, blobs[program.blob], timing)

    def probe(self, arena: Arena, program: Program, timing: Timing, blobs: Blobs) -> Probe:
        return AcceleratorSubject(self, arena, program, blobs[program.blob], timing)

    def load(self, path: Path, program: Program, arena: Arena, cold: bool) -> Caller:
        return AcceleratorSubject(
            self, arena, program, path.read_bytes(), Timing(timeout=_NO_LIMIT, cold=cold)
        )

    def model(self) -> str:
        return self.worker.identify(self.worker.threads or 1).name

    def seek_races(self, arena: Arena, program: Program, timing: Timing, blobs: Blobs) -> str:
        if program.generated or self.worker.identify(self.worker.threads).address:
            return ""
        arena.reset()
        return oclgrind.seek_races(blobs[program.blob], arena)  # Cores run a group's items one by one.

    def release(self) -> None:
        if self._worker is not None:
            self._worker.end()

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()


class AcceleratorSubject(Caller):
    """A Subject, a Probe and a Caller. If a rival ends the worker, this loads itself again in the next."""

    predictable = True  # Its times are the device's, so no set-up on the host slows its first calls.
    interpreted = False

    def __init__(
        self, backend: AcceleratorBackend, arena: Arena, program: Program, artifact: bytes, timing: Timing
    ) -> None:
        self._backend, self._worker, self._arena = backend, backend.worker, arena
        self._program, self._artifact, self._timing = program, artifact, timing
        self._number = -1
        self.checked = arena.problem.checked
        self.flush = backend.driver.flush if timing.cold else None

    def start(self, cutoff_seconds: float | None) -> float:
        limit = self._timing.timeout
        # Hand-written code may never return, and only the timeout tells that from slowness.
        if cutoff_seconds and (self._program.generated or self._timing.cutoff):
            limit = min(limit, max(cutoff_seconds, LEAST_CUTOFF_SECONDS))
        self._arena.reset()
        try:
            seconds = self._checked_call(limit)
        except CandidateFailure as failure:
            if failure.error_no is MeasureErrorNo.RUN_TIMEOUT and limit < self._timing.timeout:
                raise CutOff(limit) from None
            raise
        return seconds if self._backend.driver.first_call_is_timed else self.sample(1, warm_up=False)

    def call(self) -> float:
        return self._call(self._timing.timeout)

    def sample(self, calls: int, warm_up: bool) -> float:
        worker, timing = self._worker, self._timing
        with self._blamed(timing.timeout):
            worker.ready()
        if self._number not in worker.kernels or not worker.holds(self._arena):
            self._arena.reset()
            self.call()
        with self._blamed(timing.timeout):
            seconds, throttled = worker.call(
                Context.sample, self._number, calls, warm_up, timing.cold, timeout=timing.timeout
            )
        self._backend.use.disturbed |= throttled
        return float(seconds) / calls

    def first_call(self) -> float:
        return self.call()

    def time_calls(self, calls: int) -> float:
        return calls * self.sample(calls, warm_up=False)

    def ask(self, method: str, *arguments: Any) -> Any:
        return True if method == "uses_threads" else None

    def check_again(self) -> None:
        pass

    def close(self) -> None:
        self._worker.unload(self._number)

    def _checked_call(self, limit_seconds: float) -> float:
        seconds = self._call(limit_seconds)
        try:
            self._arena.verify()
        except CandidateFailure as failure:
            self._worker.intact.clear()
            if failure.cause is Cause.OUT_OF_BOUNDS:  # It may have written beyond the guard zones too.
                self._worker.end()
            raise
        return seconds

    def _call(self, limit_seconds: float) -> float:
        """A crash at first meeting a used process may be an earlier kernel's doing, so a new one decides."""
        inherited = self._worker.loads > 0 and self._number not in self._worker.kernels
        try:
            return self._attempt(limit_seconds)
        except CandidateFailure as failure:
            if not (inherited and failure.cause in (Cause.SIGNAL, Cause.EXCEPTION, Cause.OUT_OF_MEMORY)):
                raise
        return self._attempt(limit_seconds)

    def _attempt(self, limit_seconds: float) -> float:
        worker, compile_seconds = self._worker, max(self._timing.timeout, LOAD_SECONDS)
        with self._blamed(compile_seconds, Stage.LOAD):
            worker.ready()
            worker.upload(self._arena)
            if self._number not in worker.kernels:
                self._number = worker.load(self._arena, self._program, self._artifact, compile_seconds)
            worker.call(Context.begin_call, self._number)
        seconds = 0.0
        while True:
            with self._blamed(compile_seconds, compiling=True):
                if not worker.call(Context.compile_launch, timeout=compile_seconds):
                    worker.download(self._arena)
                    return seconds
            with self._blamed(limit_seconds):
                seconds += worker.call(Context.finish_launch, timeout=max(limit_seconds - seconds, 1e-3))

    @contextmanager
    def _blamed(
        self, limit_seconds: float, stage: Stage = Stage.RUN, compiling: bool = False
    ) -> Iterator[None]:
        number = MeasureErrorNo.COMPILE_DEVICE if stage is Stage.LOAD else MeasureErrorNo.RUNTIME_DEVICE
        try:
            yield
        except KernelRefused as refusal:
            output = refusal.output[:_OUTPUT_CHARACTERS]
            raise CandidateFailure(number, stage, refusal.cause, str(refusal), output) from None
        except _BREAKDOWNS as error:
            self._worker.end()
            output = getattr(error, "output", "")[-_OUTPUT_CHARACTERS:]
            if isinstance(error, TaskTimeout) and (compiling or stage is Stage.LOAD):
                message = f"TIMEOUT: the device was still compiling it after {limit_seconds:g} s."
                number = MeasureErrorNo.COMPILE_DEVICE
                raise CandidateFailure(number, Stage.LOAD, Cause.TIMEOUT, message, output) from None
            if isinstance(error, TaskTimeout):
                raise timed_out(limit_seconds, output) from None
            failure = CandidateFailure(number, stage, *_explained(error), output)
            failure.signal = getattr(error, "signal", None)
            raise failure from None


def _explained(error: Exception) -> tuple[Cause, str]:
    if isinstance(error, MemoryError) or getattr(error, "out_of_memory", False):
        return Cause.OUT_OF_MEMORY, f"Out of memory: {error}"
    if not isinstance(error, WorkerDied):
        return Cause.EXCEPTION, str(error)
    if error.signal:
        return Cause.SIGNAL, f"The kernel was {describe_exit(error.signal, None)}."
    return Cause.EXIT, f"The kernel {describe_exit(None, error.exit_code)}."
