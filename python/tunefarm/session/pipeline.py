"""The builder, runner and journal that a run's sessions share, and the turns that they take on the cores."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from tunefarm.builder.base import DEFAULT_TIMEOUT_SECONDS, Builder
from tunefarm.builder.local import LocalBuilder
from tunefarm.builder.pool import BuildPool
from tunefarm.device.cores import CoreLease, split_cores
from tunefarm.kernels.spec import WORKER_ENVIRONMENT, Source, WorkloadLike
from tunefarm.kernels.task import Job, Task, load_task
from tunefarm.pool import ForkServer
from tunefarm.records.failures import artifact_gone
from tunefarm.records.results import BuildResult, MeasureResult
from tunefarm.runner.base import Runner
from tunefarm.runner.local import LocalRunner
from tunefarm.session.former_target import as_logged
from tunefarm.session.journal import Journal, LogLike
from tunefarm.support.closing import Closable
from tunefarm.support.errors import InputError, TunefarmError, require_positive
from tunefarm.timing.settings import Timing
from tunefarm.tvm_api.targets import Target

# Where builds and timing share cores, this is the longest that a built candidate waits for other builds.
TURN_SECONDS = 0.5
_CLOSED = "The session has been closed. Make a new one."


@dataclass(eq=False)
class Attempt:
    """A candidate on its way. Both functions are called on the timing thread."""

    building: "Future[BuildResult]"
    prepare: Callable[[BuildResult], Job | MeasureResult]  # Its job, or its result if it needs no timing.
    finish: Callable[[BuildResult, MeasureResult], Any]  # Gives the value of `future`.
    timing: Timing
    future: "Future[Any]" = field(default_factory=Future)  # Can be cancelled until its timing begins.


class Pipeline(Closable):
    """Closes what it opens; a builder or runner that it is given stays the caller's."""

    def __init__(
        self,
        command: str,
        log: LogLike | None = None,
        builder: Builder | None = None,
        runner: Runner | None = None,
        *,
        cold: bool = False,
        build_timeout: float | None = None,
        run_timeout: float | None = None,
        settings: dict[str, Any] | None = None,
    ) -> None:
        require_positive(build_timeout=build_timeout, run_timeout=run_timeout)
        if runner and (run_timeout or (cold and not runner.timing.cold)):
            raise InputError("With runner=, give it timeout= and enable_cpu_cache_flush= instead.")
        timeout: dict[str, Any] = {"timeout": run_timeout} if run_timeout else {}
        self._stack = contextlib.ExitStack()
        self.runner = runner or self._stack.enter_context(LocalRunner(enable_cpu_cache_flush=cold, **timeout))
        self.journal = Journal(
            log, {**(settings or {}), **msgspec.structs.asdict(self.runner.timing)}, command
        )
        self._stack.callback(self.journal.close)
        self.threads = 1  # The most that any of its kernels uses.
        self._builder, self._build_timeout = builder, build_timeout or DEFAULT_TIMEOUT_SECONDS
        self._own_pool: BuildPool | None = None
        self._turn = threading.RLock()  # Held by whoever has the cores, where they are shared.
        self._changed = threading.Condition()  # Guards what follows.
        self._building: set[Attempt] = set()
        self._built: deque[Attempt] = deque()
        self._timed: set[Attempt] = set()
        self._thread: threading.Thread | None = None
        self._closed = False

    def load(
        self,
        workload: WorkloadLike,
        sizes: dict[str, Any] | None = None,
        target: str | Target | None = None,
        threads: int | None = None,
    ) -> Task:
        # Held open, so that the builders fork from the server that has already imported TVM.
        self._stack.enter_context(ForkServer.shared(Source.of(workload).preload, WORKER_ENVIRONMENT))
        self.runner.start()
        load = partial(load_task, workload, sizes=sizes, threads=threads, cold=self.runner.timing.cold)
        device = self.runner.describe() if target is None else None
        return as_logged(load(target=target, device=device), self.journal.log, load)

    @property
    def builder(self) -> Builder:
        with self._changed:
            if self._closed:
                raise TunefarmError(_CLOSED)
            if self._builder is None:
                cores = split_cores(self.threads)[0]
                self._builder = self._stack.enter_context(LocalBuilder(self._build_timeout, cores=cores))
            return self._builder

    @property
    def build_pool(self) -> BuildPool:
        """Local workers that have the compiler loaded, even if the builds go elsewhere."""
        if isinstance(builder := self.builder, LocalBuilder):
            return builder.build_pool
        self._own_pool = self._own_pool or self._stack.enter_context(contextlib.closing(BuildPool()))
        return self._own_pool

    @property
    def overlaps(self) -> bool:
        """Whether building and thinking can go on during timing without disturbing it."""
        return self.runner.overlaps_builds(self.threads)

    @property
    def builds_under_way(self) -> int:
        return len(self._building)

    def submit(self, attempt: Attempt) -> None:
        with self._changed:
            if self._closed:
                raise TunefarmError(_CLOSED)
            self._building.add(attempt)
            if self._thread is None:
                self._thread = threading.Thread(target=self._time_all, name="tunefarm-timing", daemon=True)
                self._thread.start()
        attempt.future.add_done_callback(lambda _: self._withdraw(attempt))
        attempt.building.add_done_callback(lambda _: self._queue(attempt))

    @contextlib.contextmanager
    def timing(self) -> Iterator[Runner]:
        """The runner, with the cores cleared for it."""
        with self._turn, contextlib.ExitStack() as stack:
            if isinstance(self._builder, LocalBuilder) and not self.overlaps:
                stack.enter_context(self._builder.build_pool.paused())
            yield self.runner

    @contextlib.contextmanager
    def thinking(self) -> Iterator[None]:
        """Keeps a planner's own work away from timing."""
        home, cores = os.sched_getaffinity(0), split_cores(self.threads)[0]
        with contextlib.nullcontext() if self.overlaps else self._turn, CoreLease(cores, shared=True):
            os.sched_setaffinity(0, cores)
            try:
                yield
            finally:
                os.sched_setaffinity(0, home)

    def close(self) -> None:
        """Gives up what is under way. It may be repeated."""
        with self._changed:
            self._closed = True
            waiting = [*self._building, *self._built]
            self._changed.notify_all()
        for attempt in waiting:
            attempt.future.cancel()
        while self._thread and self._thread.is_alive() and self._thread is not threading.current_thread():
            if self._timed:
                self.runner.close()
            self._thread.join(0.05)
        self._stack.close()

    def _queue(self, attempt: Attempt) -> None:
        with self._changed:
            if attempt in self._building:
                self._building.remove(attempt)
                self._built.append(attempt)
                self._changed.notify_all()

    def _withdraw(self, attempt: Attempt) -> None:
        if not attempt.future.cancelled():
            return
        with self._changed:
            if attempt in self._building or attempt in self._built:
                self._building.discard(attempt)
                self._built = deque(each for each in self._built if each is not attempt)
                attempt.future.set_running_or_notify_cancel()  # Wakes concurrent.futures.wait.
                self._changed.notify_all()
        attempt.building.cancel()

    def _time_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._built)
                if not self.overlaps:
                    self._changed.wait_for(lambda: self._closed or not self._building, TURN_SECONDS)
                if self._closed:
                    return
            try:
                with self.timing() as runner, contextlib.closing(runner.spread(self._take)) as results:
                    for attempt, result in results:
                        self._finish(attempt, result)
            except BaseException as error:  # A broken set-up, which no waiting candidate would escape.
                with self._changed:
                    failed, self._timed = [*self._timed, *self._built], set()
                    self._built.clear()
                for attempt in failed:
                    with contextlib.suppress(InvalidStateError):  # Cancelled meanwhile.
                        attempt.future.set_exception(TunefarmError(_CLOSED) if self._closed else error)

    def _take(self) -> tuple[Attempt, Job, Timing] | None:
        while True:
            with self._changed:
                if self._closed or not self._built:
                    return None
                attempt = self._built.popleft()
                if not attempt.future.set_running_or_notify_cancel():
                    continue
                self._timed.add(attempt)
            try:
                prepared = attempt.prepare(attempt.building.result())
            except OSError as error:
                prepared = artifact_gone(error)
            if isinstance(prepared, Job):
                return attempt, prepared, attempt.timing
            self._finish(attempt, prepared)

    def _finish(self, attempt: Attempt, result: MeasureResult) -> None:
        value = attempt.finish(attempt.building.result(), result)
        self._timed.discard(attempt)
        attempt.future.set_result(value)
