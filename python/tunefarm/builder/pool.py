"""The workers that schedule and compile. While any is at work, its cores are closed to timing."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from tunefarm.device.cores import CoreLease, split_cores
from tunefarm.kernels.spec import WORKER_ENVIRONMENT
from tunefarm.pool import PopenPoolExecutor, TaskFuture
from tunefarm.pool.executor import pause_workers

T = TypeVar("T")

# LLVM and TVM's caches grow with every build; a fresh fork costs about ten milliseconds.
WORKER_USES = 200
WORKER_RESIDENT_BYTES = 1 << 30


class BuildPool:
    def __init__(self, size: int | None = None, cores: Sequence[int] | None = None) -> None:
        self.cores = list(cores or split_cores(1)[0])
        self.size = size or len(self.cores)
        self._pools: dict[tuple[str, ...], PopenPoolExecutor] = {}
        self._lock = threading.RLock()
        self._busy = 0
        self._lease = contextlib.ExitStack()
        self._pauses: deque[tuple[float, float]] = deque(maxlen=256)
        self._paused = False

    def pool(self, preload: tuple[str, ...]) -> PopenPoolExecutor:
        """The pool for tasks that need `preload`. Asking for it begins its start-up."""
        with self._lock:
            if preload not in self._pools:
                self._pools[preload] = PopenPoolExecutor(
                    self.size,
                    maximum_process_uses=WORKER_USES,
                    preload=preload,
                    env=WORKER_ENVIRONMENT,
                    cores=self.cores,
                    recycle_above_bytes=WORKER_RESIDENT_BYTES,
                )
                self._pools[preload].start()
            return self._pools[preload]

    def submit(
        self,
        preload: tuple[str, ...],
        function: Callable[..., T],
        arguments: tuple[Any, ...],
        timeout: float,
        memory_limit_bytes: int | None = None,
    ) -> "TaskFuture[T]":
        with self._lock:
            if not (self._busy or self._paused):
                self._lease.enter_context(CoreLease(self.cores, shared=True))
            self._busy += 1
        try:
            future = self.pool(preload).submit_task(
                function, arguments, timeout=timeout, memory_limit_bytes=memory_limit_bytes
            )
        except BaseException:
            self._finished(None)
            raise
        future.add_done_callback(self._finished)
        return future

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Frees the cores for timing, however long the builds under way may take."""
        began = time.monotonic()
        self._pause(True)
        try:
            yield
        finally:
            self._pauses.append((began, time.monotonic()))
            self._pause(False)

    def paused_within(self, seconds: float) -> float:
        """How many of the last `seconds` went on pauses."""
        since = time.monotonic() - seconds
        return sum(max(ended - max(began, since), 0) for began, ended in list(self._pauses))

    def _pause(self, paused: bool) -> None:
        with self._lock:
            self._paused = paused
            self._lease.close()
            if self._busy and not paused:
                self._lease.enter_context(CoreLease(self.cores, shared=True))
            for pool in self._pools.values():
                pause_workers(pool, paused)

    def close(self) -> None:
        with self._lock:
            pools, self._pools = list(self._pools.values()), {}
        for pool in pools:
            pool.kill()
            pool.shutdown(cancel_futures=True)

    def _finished(self, _: object) -> None:
        with self._lock:
            self._busy -= 1
            if not self._busy:
                self._lease.close()
