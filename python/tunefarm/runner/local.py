"""Timing on this machine, with no tracker."""

import logging
import os
import queue
import signal
import threading
import time
from collections.abc import Collection, Sequence
from typing import Any

from tunefarm.checking.arguments import Blobs
from tunefarm.device.cores import for_timing, physical_cores, siblings, split_cores, usable_cores
from tunefarm.pool import TaskTimeout, Worker, WorkerDied
from tunefarm.protocol.client import DeviceClient
from tunefarm.protocol.description import describe
from tunefarm.protocol.requests import Describe, Description, Measured, Reply, Work
from tunefarm.records.failures import CandidateFailure, timed_out
from tunefarm.records.status import Cause, MeasureErrorNo, Stage
from tunefarm.runner.base import Runner
from tunefarm.runner.blame import RunJudge
from tunefarm.support import surroundings
from tunefarm.support.errors import InputError, SetupError, TunefarmError, require_positive
from tunefarm.support.surroundings import MachineFault
from tunefarm.support.text import printable

PRELOAD = ("tunefarm.device.supervisor", __name__)
ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"}  # A process that forks should have no threads of its own.
_PAUSE_SECONDS = 0.5
_supervisors: list[Any] = []  # In a worker, its own.
_logger = logging.getLogger("tunefarm")


class LocalTransport(Runner):
    """Times candidates on `cores` (by default, any that this process may use) or on GPU number `gpu`.

    With `n_parallel`, that many single-threaded requests run side by side, each on a core of its own.
    """

    def __init__(
        self, *, cores: Sequence[int] | None = None, gpu: int = 0, n_parallel: int = 1, **timing: Any
    ) -> None:
        super().__init__(**timing)
        require_positive(n_parallel=n_parallel)
        if foreign := sorted(set(cores or ()).difference(os.sched_getaffinity(0))):
            raise InputError(
                f"Cores {foreign} are not among this process's: {sorted(os.sched_getaffinity(0))}."
            )
        self._cores, self.n_parallel = cores, n_parallel
        judge = RunJudge()
        self._lanes = [_Lane(cores, gpu, judge) for _ in range(n_parallel)]
        self._free: queue.LifoQueue[_Lane] = queue.LifoQueue()
        for lane in reversed(self._lanes):
            self._free.put(lane)
        self._turn = threading.Lock()

    def timing_cores(self, threads: int) -> Collection[int]:
        """Only paired rounds on warm caches make up for a compiler on the next core of a small machine."""
        if not self.timing.adaptive or self.timing.cold:
            return self._cores or split_cores(threads)[1]
        best = self._cores or for_timing(physical_cores(usable_cores()))[: threads * self.n_parallel]
        return {sibling for core in best for sibling in siblings(core)}

    def device(self, device_type: str) -> Description | None:
        if device_type == "cpu":
            return describe()
        lane = self._free.get()
        try:
            return lane.describe(device_type)
        except (
            SetupError,
            MachineFault,
            TaskTimeout,
            WorkerDied,
        ):  # The first measurement says what is wrong.
            return None
        finally:
            self._free.put(lane)

    def start(self) -> None:
        self._lanes[0].started_worker()

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()

    def deliver(self, request: Work, blobs: Blobs, devices_lost: int = 0) -> Reply:
        taken: list[_Lane] = []
        try:
            with self._turn:  # A lane for each thread, so that no request waits long for its cores.
                while len(taken) < min(request.problem.threads, self.n_parallel):
                    taken.append(self._free.get())
            return taken[0].deliver(request, blobs)
        finally:
            for lane in reversed(taken):
                self._free.put(lane)


class _Lane:
    """One supervisor, in a worker that starts with its first request."""

    def __init__(self, cores: Sequence[int] | None, gpu: int, judge: RunJudge) -> None:
        self._cores, self._gpu, self._judge = cores, gpu, judge
        self._closings = 0
        self._worker: Worker | None = None
        self._device = DeviceClient(self._exchange)

    def close(self) -> None:
        self._closings += 1
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()

    def started_worker(self) -> Worker:
        if self._worker is None:
            self._worker = Worker(
                preload=PRELOAD,
                env=ENVIRONMENT,
                initializer=install,
                initargs=(self._cores, self._gpu),
            )
            self._worker.start()
        return self._worker

    def describe(self, device_type: str) -> Description:
        reply = self._device.ask(Describe(device_type=device_type), {})
        assert isinstance(reply, Description)
        return reply

    def _exchange(self, message: bytes, timeout: float) -> bytes:
        try:
            return self.started_worker().call(handle, message, timeout=timeout)
        except (TaskTimeout, WorkerDied):
            raise
        except (SetupError, OSError, MemoryError) as error:  # A supervisor that has started raises none.
            raise MachineFault(surroundings.explained(error)) from None

    def deliver(self, request: Work, blobs: Blobs) -> Reply:
        """Waits out a fault of the machine, each time with a fresh supervisor. Raises if the fault lasts."""
        began, faults, closings = time.monotonic(), 0, self._closings
        while True:
            try:
                if faults:
                    self._judge.control(self._ask, request, blobs)
                return self._judge.deliver(self._ask, request, blobs)
            except MachineFault as fault:
                faults += 1
                if faults == 2:
                    _logger.warning(printable(f"Waiting, since this machine fails a control: {fault}"))
                if faults > 2 and time.monotonic() - began > surroundings.LASTING_SECONDS:
                    raise SetupError(
                        f"This machine keeps failing to run a known-good program: {fault} "
                        "No candidate was blamed; the same command resumes."
                    ) from None
                began = began if faults > 1 else time.monotonic()
            if worker := self._worker:
                worker.kill()
            time.sleep(_PAUSE_SECONDS)
            if self._closings != closings:
                raise TunefarmError("The runner was closed during the measurement.")

    def _ask(self, request: Work, blobs: Blobs) -> Reply:
        try:
            return self._device.ask(request, blobs)
        except TaskTimeout as error:
            failure = timed_out(request.timing.timeout, error.output)
            failure.signal = signal.SIGSTOP.value  # A supervisor that runs keeps the time limit itself.
            return Measured(result=failure.result())
        except WorkerDied as error:
            if self._worker is None:
                raise
            message = f"The kernel took its supervisor down. {error}"
            cause = Cause.OUT_OF_MEMORY if error.out_of_memory else Cause.SIGNAL
            failure = CandidateFailure(MeasureErrorNo.RUNTIME_DEVICE, Stage.RUN, cause, message, error.output)
            failure.signal = error.signal or signal.SIGKILL.value
            return Measured(result=failure.result())


def install(cores: Sequence[int] | None, gpu: int) -> None:
    from tunefarm.device.supervisor import Supervisor

    _supervisors[:] = [Supervisor(cores, gpu)]


def handle(message: bytes) -> bytes:
    reply: bytes = _supervisors[0].handle(message)
    return reply
