"""Timing on this machine, with no tracker."""

import os
import queue
import threading
from collections.abc import Sequence
from typing import Any

from tunefarm.checking.arguments import Blobs
from tunefarm.device import resident
from tunefarm.device.cores import split_cores
from tunefarm.pool import TaskTimeout, Worker, WorkerDied
from tunefarm.protocol.client import DeviceClient
from tunefarm.protocol.requests import Measured, Reply, Work
from tunefarm.records.failures import CandidateFailure, timed_out
from tunefarm.records.status import Cause, MeasureErrorNo, Stage
from tunefarm.runner.base import Runner
from tunefarm.support.errors import InputError, require_positive


class LocalRunner(Runner):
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
        self._lanes = [_Lane(cores, gpu) for _ in range(n_parallel)]
        self._free: queue.LifoQueue[_Lane] = queue.LifoQueue()
        for lane in reversed(self._lanes):
            self._free.put(lane)
        self._turn = threading.Lock()

    def overlaps_builds(self, threads: int) -> bool:
        building, timing = split_cores(threads)
        return set(building).isdisjoint(self._cores or timing)

    def start(self) -> None:
        self._lanes[0].started_worker()

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()

    def _deliver(self, request: Work, blobs: Blobs) -> Reply:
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

    def __init__(self, cores: Sequence[int] | None, gpu: int) -> None:
        self._cores, self._gpu = cores, gpu
        self._worker: Worker | None = None
        self._device = DeviceClient(self._exchange)

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()

    def started_worker(self) -> Worker:
        if self._worker is None:
            self._worker = Worker(
                preload=resident.PRELOAD,
                env=resident.ENVIRONMENT,
                initializer=resident.install,
                initargs=(self._cores, self._gpu),
            )
            self._worker.start()
        return self._worker

    def _exchange(self, message: bytes, timeout: float) -> bytes:
        return self.started_worker().call(resident.handle, message, timeout=timeout)

    def deliver(self, request: Work, blobs: Blobs) -> Reply:
        try:
            try:
                return self._device.ask(request, blobs)
            except WorkerDied:
                if self._worker is None:
                    raise
                return self._device.ask(request, blobs)  # Only a second death points at the candidate.
        except TaskTimeout as error:
            return Measured(result=timed_out(request.timing.timeout, error.output).result())
        except WorkerDied as error:
            if self._worker is None:
                raise
            message = f"The kernel took its supervisor down twice. {error}"
            cause = Cause.OUT_OF_MEMORY if error.out_of_memory else Cause.SIGNAL
            failure = CandidateFailure(MeasureErrorNo.RUNTIME_DEVICE, Stage.RUN, cause, message, error.output)
            failure.signal = error.signal
            return Measured(result=failure.result())
