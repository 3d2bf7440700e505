"""Building in this machine's workers. While any is at work, its cores are closed to timing."""

import contextlib
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

import msgspec
import psutil

from tunefarm.builder import worker
from tunefarm.builder.base import DEFAULT_TIMEOUT_SECONDS, Builder
from tunefarm.builder.blame import Build, BuildJudge, build_control, settle
from tunefarm.builder.worker import DEFAULT_MAX_BYTES
from tunefarm.device.cores import CoreLease, split_cores
from tunefarm.kernels.spec import WORKER_ENVIRONMENT, CandidateOrder
from tunefarm.kernels.toolchain import BuildFunc
from tunefarm.pool import PopenPoolExecutor, TaskFuture, TaskTimeout, WorkerDied
from tunefarm.records.results import BuildResult
from tunefarm.records.status import Cause, MeasureErrorNo
from tunefarm.support.errors import TunefarmError, require_positive

T = TypeVar("T")
# LLVM and TVM's caches grow with every build; a fresh fork costs about ten milliseconds.
WORKER_USES = 400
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
        self._paused_at: float | None = None
        self._open_cores = self.cores  # Those that timing has not taken.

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
            if self._open_cores and not self._busy:
                self._lease.enter_context(CoreLease(self._open_cores, shared=True))
            self._busy += 1
        try:
            future = self.pool(preload).start_task(function, arguments, {}, timeout, memory_limit_bytes)
        except BaseException:
            self._finished(None)
            raise
        future.add_done_callback(self._finished)
        return future

    def clear(self, taken: Collection[int]) -> None:
        """Keeps off the cores that timing has `taken`.

        With none left, builds are frozen, however long they may take.
        """
        with self._lock:
            if (cores := [each for each in self.cores if each not in taken]) == self._open_cores:
                return
            if self._paused_at is not None:
                self._pauses.append((self._paused_at, time.monotonic()))
            self._open_cores, self._paused_at = cores, None if cores else time.monotonic()
            self._lease.close()
            if self._busy and cores:
                self._lease.enter_context(CoreLease(cores, shared=True))
            for pool in self._pools.values():
                pool.confine(cores or self.cores)
                pool.pause(not cores)

    def paused_within(self, seconds: float) -> float:
        """How many of the last `seconds` went on pauses."""
        since = time.monotonic() - seconds
        return sum(max(ended - max(began, since), 0) for began, ended in list(self._pauses))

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


class LocalBuilder(Builder):
    """Builds `n_parallel` candidates at a time (by default one a core), each within `timeout` seconds."""

    _patient = True

    def __init__(
        self,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        n_parallel: int | None = None,
        build_func: BuildFunc = "default",
        *,
        cross_compiler: str | None = None,
        cores: Sequence[int] | None = None,
        memory_limit_bytes: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int = DEFAULT_MAX_BYTES,
    ) -> None:
        super().__init__(timeout, build_func, cross_compiler, cache_dir, cache_bytes)
        require_positive(n_parallel=n_parallel, memory_limit_bytes=memory_limit_bytes)
        self.build_pool = BuildPool(n_parallel, cores)
        self.n_parallel = self.build_pool.size
        self._memory_limit_bytes = memory_limit_bytes or psutil.virtual_memory().total // 2
        self._judge = BuildJudge(self._attempt, self.control, self._patient)
        self._known_good: dict[tuple[str, ...], tuple[float, worker.Order]] = {}  # The quickest, by preload.
        self._open: set[Build] = set()

    def submit(self, order: worker.Order, give_up_seconds: float | None = None) -> "Future[BuildResult]":
        if self._cache_hold is None:
            self._cache_hold = self._cache.join()
        build = Build(order, min(self.timeout, give_up_seconds or math.inf), self._judge)
        twin = next(
            (each for each in list(self._open) if isinstance(order, CandidateOrder) and each.order == order),
            None,
        )
        self._open.add(build)
        build.future.add_done_callback(lambda _: self._forget(build))
        if twin:  # As for two kinds of device with one target. This one then finds it in the cache.
            twin.future.add_done_callback(lambda _: self._attempt(build))
        else:
            self._attempt(build)
        return build.future

    def control(self, preload: tuple[str, ...]) -> "Future[str | None]":
        """Builds what is known to be good. The value is what went wrong, if anything."""
        known = self._known_good.get(preload)
        return self.control_with(preload, known[1] if known else None)

    def control_with(self, preload: tuple[str, ...], order: worker.Order | None) -> "Future[str | None]":
        arguments = (order, self.toolchain, self._cache)
        return self.build_pool.submit(
            preload, build_control, arguments, max(self.timeout, DEFAULT_TIMEOUT_SECONDS)
        )

    def close(self) -> None:
        judge, self._judge = self._judge, BuildJudge(self._attempt, self.control, self._patient)
        judge.close()
        for build in list(self._open):
            settle(build.future, TunefarmError("The builder was closed during the build."))
        self.build_pool.close()
        super().close()

    def _forget(self, build: Build) -> None:
        self._open.discard(build)
        if build.future.cancelled():
            build.future.set_running_or_notify_cancel()  # Wakes concurrent.futures.wait.

    def _attempt(self, build: Build) -> None:
        with build.judge.lock:
            if build.judge.closed.is_set() or build.future.done():
                return
            build.period, build.attempts = build.judge.period, build.attempts + 1
            arguments = (build.order, self.toolchain, self._cache)
            task = self.build_pool.submit(
                build.order.preload, worker.build, arguments, build.limit_seconds, self._memory_limit_bytes
            )
        build.future.add_done_callback(lambda done: done.cancelled() and task.cancel())
        task.add_done_callback(lambda _: self._ended(build, task))

    def _ended(self, build: Build, task: "TaskFuture[BuildResult]") -> None:
        if task.cancelled():
            build.future.cancel()
        elif isinstance(error := task.exception(), TunefarmError):
            build.judge.judge(build, error)
        elif error:
            limit = build.limit_seconds
            build.judge.judge(
                build, unfinished_build(error, task.output, task.seconds, limit, limit < self.timeout)
            )
        else:
            result = task.result()
            result = msgspec.structs.replace(
                result, time_cost=result.time_cost - self.build_pool.paused_within(result.time_cost)
            )
            if result.error_no:
                return build.judge.judge(build, result)
            seconds, known = (
                math.inf if result.cached else result.time_cost,
                self._known_good.get(build.order.preload),
            )
            if known is None or seconds < known[0]:
                self._known_good[build.order.preload] = (seconds, build.order)
            with contextlib.suppress(InvalidStateError):  # Cancelled or closed meanwhile.
                build.future.set_result(result)
        return None


def unfinished_build(
    error: BaseException, output: str, seconds: float, limit: float, given_up: bool = False
) -> BuildResult:
    """The result of a build whose worker gave no answer."""
    error_no, cause = MeasureErrorNo.UNKNOWN_ERROR, Cause.EXCEPTION
    message = f"{type(error).__name__}: {error}"
    if isinstance(error, WorkerDied):
        error_no, cause = MeasureErrorNo.COMPILE_HOST, error.cause
        message = f"The compiler did not finish. {error}"
    elif isinstance(error, TaskTimeout) and given_up:
        error_no, cause = MeasureErrorNo.BUILD_TIMEOUT, Cause.SLOW_BUILD
        message = (
            f"Given up after {limit:.2g} s, far longer than other builds take. "
            "Give --build-timeout to wait for every build."
        )
    elif isinstance(error, TaskTimeout):
        error_no, cause = MeasureErrorNo.BUILD_TIMEOUT, Cause.TIMEOUT
        message = (
            f"TIMEOUT: still building after the limit of {limit:g} s. "
            "If it needs longer, raise --build-timeout."
        )
    return worker.failed_build(error_no, cause, message, output, seconds)
