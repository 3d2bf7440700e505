"""Building on this machine."""

import os
from collections.abc import Sequence
from concurrent.futures import Future

import msgspec
import psutil

from tunefarm.builder import worker
from tunefarm.builder.base import DEFAULT_TIMEOUT_SECONDS, Builder
from tunefarm.builder.blame import BuildJudge
from tunefarm.builder.cache import DEFAULT_MAX_BYTES
from tunefarm.builder.control import build_control
from tunefarm.builder.pool import BuildPool
from tunefarm.kernels.toolchain import BuildFunc
from tunefarm.pool import TaskFuture, TaskTimeout, WorkerDied
from tunefarm.records.results import BuildResult
from tunefarm.records.status import Cause, MeasureErrorNo
from tunefarm.support.errors import TunefarmError, require_positive


class LocalBuilder(Builder):
    """Builds `n_parallel` candidates at a time (by default one a core), each within `timeout` seconds."""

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
        self._judge = BuildJudge(self._attempt, self._control)

    def close(self) -> None:
        judge, self._judge = self._judge, BuildJudge(self._attempt, self._control)
        judge.close()
        self.build_pool.close()
        super().close()

    def _submit(self, order: worker.Order, worthwhile_seconds: float | None) -> "Future[BuildResult]":
        return self._judge.submit(order, worthwhile_seconds)

    def _control(self, preload: tuple[str, ...], known_good: worker.Order | None) -> "Future[str | None]":
        arguments = (known_good, self.toolchain, self._cache)
        limit = max(self.timeout, DEFAULT_TIMEOUT_SECONDS)
        return self.build_pool.submit(preload, build_control, arguments, limit)

    def _attempt(self, order: worker.Order, worthwhile_seconds: float | None) -> "Future[BuildResult]":
        limit = min(self.timeout, worthwhile_seconds or self.timeout)
        arguments = (order, self.toolchain, self._cache)
        task = self.build_pool.submit(order.preload, worker.build, arguments, limit, self._memory_limit_bytes)
        built: Future[BuildResult] = Future()

        def finish(_: object) -> None:
            if task.cancelled():
                built.cancel()
            if built.set_running_or_notify_cancel():
                try:
                    built.set_result(self._result_of(task, limit))
                except TunefarmError as error:
                    built.set_exception(error)

        built.add_done_callback(lambda _: built.cancelled() and task.cancel())
        task.add_done_callback(finish)
        return built

    def _result_of(self, task: "TaskFuture[BuildResult]", limit: float) -> BuildResult:
        try:
            build = task.result()
            own_seconds = build.time_cost - self.build_pool.paused_within(build.time_cost)
            return msgspec.structs.replace(build, time_cost=own_seconds)
        except TunefarmError:
            raise
        except BaseException as error:
            return unfinished_build(error, task.output, task.seconds, limit, given_up=limit < self.timeout)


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
