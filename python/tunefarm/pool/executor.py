"""A pool of workers behind the standard Executor interface. Each worker has one thread in the owner."""

import contextlib
import functools
import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple, TypeVar

from tunefarm.pool import checks
from tunefarm.pool.failures import TaskTimeout
from tunefarm.pool.output import Stream
from tunefarm.pool.processes import DEATH_WAIT_SECONDS, confine
from tunefarm.pool.served import STARTUP_SECONDS
from tunefarm.pool.worker import Outcome, Worker
from tunefarm.records.status import StatusKind

T = TypeVar("T")
_THE_POOLS: Any = object()


class MapResult(NamedTuple):
    """`value` is the task's result when `status` is COMPLETE, and otherwise the exception."""

    status: StatusKind
    value: Any


class TaskFuture(Future[T]):
    """A future that, once done, also holds the tail of the task's output and its own run time."""

    output: str = ""
    seconds: float = 0.0


class _Task(NamedTuple):
    future: TaskFuture[Any]
    attempt: Callable[[Worker], Outcome]


class _Workers:
    """The workers and their threads. They never refer to the executor, so that it can be collected."""

    def __init__(
        self, make_worker: Callable[[], Worker], size: int, uses: int | None, grown: int | None
    ) -> None:
        self.tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()  # None ends every thread.
        self._make_worker = make_worker
        self._size = size
        self._recycling_limits = (uses, grown)
        self._lock = threading.RLock()
        self._running: list[tuple[Worker, threading.Thread]] = []
        self._unfinished = 0
        self._closed = False

    def add(self, task: _Task | None) -> None:
        """Queues a task. With None, only sees to it that there is a worker."""
        with self._lock:
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            wanted = 1 if task is None else min(self._unfinished + 1, self._size)
            if len(self._running) < wanted:
                self._grow()
            if task is not None:
                self._unfinished += 1
                self.tasks.put(task)

    def _grow(self) -> None:
        worker = self._make_worker()
        # Whatever fails here fails again for the first task, whose future reports it.
        with contextlib.suppress(Exception):
            worker.start()
        thread = threading.Thread(target=self._work, args=(worker,), name="tunefarm-pool", daemon=True)
        thread.start()
        self._running.append((worker, thread))

    def _work(self, worker: Worker) -> None:
        with worker:
            while (task := self.tasks.get()) is not None:
                self._perform(worker, task)
                del task
                worker.recycle_if_due(*self._recycling_limits)
            self.tasks.put(None)

    def _perform(self, worker: Worker, task: _Task) -> None:
        future = task.future
        outcome = task.attempt(worker) if future.set_running_or_notify_cancel() else None
        with self._lock:
            self._unfinished -= 1
        if outcome is None:
            return
        future.output, future.seconds = outcome.output, outcome.seconds
        if outcome.error is None:
            future.set_result(outcome.value)
        else:
            future.set_exception(outcome.error)

    def close(self, cancel: bool) -> None:
        waiting = []
        with self._lock:
            self._closed = True
            with contextlib.suppress(queue.Empty):
                while cancel:
                    waiting.append(self.tasks.get_nowait())
            self.tasks.put(None)
        for task in filter(None, waiting):
            task.future.cancel()
            task.future.set_running_or_notify_cancel()  # Wakes concurrent.futures.wait.

    def pause(self, paused: bool) -> None:
        for worker, _ in self._running:
            worker.pause(paused)

    def confine(self, cores: Collection[int]) -> None:
        for pid in filter(None, (worker.pid for worker, _ in self._running)):
            confine(pid, cores)

    def abort(self) -> None:
        for worker, _ in self._running:
            worker.abort(for_good=True)

    def join(self, seconds_each: float | None = None) -> None:
        threads = [thread for _, thread in self._running]
        if threading.current_thread() not in threads:  # A future's callback may shut the pool down.
            for thread in threads:
                thread.join(seconds_each)


class PopenPoolExecutor(Executor):
    """Runs each task in a worker process under its own limits. No task's failure touches another.

    It stands in for `tvm.support.popen_pool.PopenPoolExecutor`. docs/pool.md describes the options.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        timeout: float | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maximum_process_uses: int | None = None,
        stdout: Stream = None,
        stderr: Stream = None,
        *,
        preload: Iterable[str] = (),
        env: Mapping[str, str] | None = None,
        cores: Iterable[int] | None = None,
        memory_limit_bytes: int | None = None,
        recycle_above_bytes: int | None = None,
        startup_timeout: float | None = STARTUP_SECONDS,
    ) -> None:
        cores = checks.cores(cores)
        make_worker = functools.partial(
            Worker,
            preload=checks.modules(preload),
            env=checks.variables(env),
            cores=cores,
            initializer=initializer,
            initargs=tuple(initargs),
            stdout=stdout,
            stderr=stderr,
            startup_timeout=startup_timeout,
        )
        make_worker()  # Checks the remaining arguments now; it starts nothing.
        self.max_workers = checks.count("max_workers", max_workers) or len(cores or os.sched_getaffinity(0))
        self._timeout = checks.seconds("timeout", timeout)
        self._memory_limit = checks.count("memory_limit_bytes", memory_limit_bytes)
        self._workers = _Workers(
            make_worker,
            self.max_workers,
            checks.count("maximum_process_uses", maximum_process_uses),
            checks.count("recycle_above_bytes", recycle_above_bytes),
        )
        # SimpleQueue.put neither blocks nor minds being re-entered, as a finalizer needs.
        weakref.finalize(self, self._workers.tasks.put, None)

    def start(self) -> None:
        """Begins launching the fork server and the first worker, without waiting for them."""
        self._workers.add(None)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> TaskFuture[T]:
        return self.submit_task(fn, args, kwargs)

    def submit_task(
        self,
        fn: Callable[..., T],
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = _THE_POOLS,
        memory_limit_bytes: int | None = _THE_POOLS,
    ) -> TaskFuture[T]:
        """Like `submit`, with limits for this task in place of the pool's. None lifts a limit."""
        timeout = self._timeout if timeout is _THE_POOLS else checks.seconds("timeout", timeout)
        memory_limit = self._memory_limit
        if memory_limit_bytes is not _THE_POOLS:
            memory_limit = checks.count("memory_limit_bytes", memory_limit_bytes)
        return self.start_task(fn, tuple(args), dict(kwargs or {}), timeout, memory_limit)

    def start_task(self, *call: Any) -> TaskFuture[Any]:
        """`call` is what Worker.attempt takes, and is not checked."""
        future: TaskFuture[Any] = TaskFuture()
        self._workers.add(_Task(future, lambda worker: worker.attempt(*call)))
        return future

    def map_with_error_catching(self, fn: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[MapResult]:
        """Submits every item now, and yields their outcomes in order."""
        return _outcomes(deque(self.submit(fn, item) for item in items))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more tasks, and ends each worker when the queue is empty. May be repeated."""
        self._workers.close(cancel_futures)
        if wait:
            try:
                self._workers.join()
            except KeyboardInterrupt:
                self.kill()
                raise

    def kill(self) -> None:
        """Shuts down now: waiting tasks are cancelled, and running ones fail with WorkerDied."""
        self._workers.close(cancel=True)
        self._workers.abort()
        self._workers.join(DEATH_WAIT_SECONDS)

    def pause(self, paused: bool) -> None:
        """Freezes its processes, or lets them go on. Time limits leave a pause out."""
        self._workers.pause(paused)

    def confine(self, cores: Collection[int]) -> None:
        """Moves its present processes to `cores`."""
        self._workers.confine(cores)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and not issubclass(kind, Exception):  # Ctrl-C or sys.exit must not wait.
            self.kill()
        else:
            self.shutdown()


def _outcomes(futures: deque[TaskFuture[Any]]) -> Iterator[MapResult]:
    try:
        while futures:
            error = futures[0].exception()
            future = futures.popleft()
            if error is None:
                yield MapResult(StatusKind.COMPLETE, future.result())
            else:
                timed_out = isinstance(error, TaskTimeout)
                yield MapResult(StatusKind.TIMEOUT if timed_out else StatusKind.EXCEPTION, error)
    finally:
        for future in futures:
            future.cancel()
