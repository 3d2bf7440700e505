"""Building on a Dask cluster. Dask cannot interrupt a task, so each of its workers runs a pool of ours."""

import asyncio
import contextlib
import logging
import os
import queue
import threading
import time
import uuid
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import msgspec

from tunefarm._version import __version__
from tunefarm.builder.base import DEFAULT_TIMEOUT_SECONDS, Builder
from tunefarm.builder.blame import Preload, settle
from tunefarm.builder.dask_blame import Workers
from tunefarm.builder.dask_worker import BuildSettings, software_here
from tunefarm.builder.worker import DEFAULT_MAX_BYTES, Order
from tunefarm.kernels.toolchain import BuildFunc
from tunefarm.records.results import BuildResult
from tunefarm.records.status import Cause, MeasureErrorNo, Stage
from tunefarm.support import cpu
from tunefarm.support.errors import InputError, SetupError, TunefarmError, require_positive
from tunefarm.support.text import printable

CONNECT_SECONDS = 10.0
_WATCH_SECONDS = 0.5


@dataclass(eq=False)
class _Build:
    order: Order
    message: bytes
    future: "Future[BuildResult]" = field(default_factory=Future)
    task: Any = None
    places: set[str] | None = None  # The workers that its task is confined to.
    tried: list[str] = field(default_factory=list)  # It failed on these, which then passed their controls.


class _Failure(NamedTuple):
    build: _Build
    address: str
    outcome: BuildResult | TunefarmError


class DaskBuilder(Builder):
    """Builds on the workers of a Dask scheduler, given by address or as a `distributed.Client`.

    Builds wait `worker_wait` seconds for the cluster to have a worker. A client that is given stays open.
    """

    def __init__(
        self,
        address_or_client: Any,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        n_parallel: int | None = None,
        build_func: BuildFunc = "default",
        *,
        cross_compiler: str | None = None,
        worker_wait: float = 60.0,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int = DEFAULT_MAX_BYTES,
    ) -> None:
        super().__init__(timeout, build_func, cross_compiler, cache_dir, cache_bytes)
        require_positive(n_parallel=n_parallel, worker_wait=worker_wait)
        self._client = _connect(address_or_client)
        self._owns_client = self._client is not address_or_client
        self._address = str(self._client.scheduler.address)
        self._workers = Workers(self._client.nthreads())
        self.n_parallel = n_parallel or max(sum(self._workers.threads.values()), 1)
        self._worker_wait = worker_wait
        self._settings = BuildSettings(uuid.uuid4().hex, timeout, self.toolchain, software_here(), cpu.here())
        self._lock = threading.RLock()  # Guards the workers, and each build's task.
        self._pending: set[_Build] = set()
        self._failed: queue.SimpleQueue[_Failure] = queue.SimpleQueue()
        self._known_good: dict[Preload, tuple[Order, dict[str, Any]]] = {}  # With its recipe.
        self._sick_at: dict[str, Preload] = {}  # The kind of build whose control each has failed.
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="tunefarm-dask", daemon=True)
        self._watcher.start()

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            for build in list(self._pending):
                build.future.cancel()
            with contextlib.suppress(Exception):  # The cluster may be gone; idle pools close by themselves.
                ask = self._client.run
                ask(
                    _closing(),
                    self._settings.name,
                    on_error="ignore",
                    callback_timeout=CONNECT_SECONDS,
                )
            if self._owns_client:
                with contextlib.suppress(Exception):
                    self._client.close(timeout=CONNECT_SECONDS)
            self._watcher.join(CONNECT_SECONDS)
        super().close()

    def submit(self, order: Order, give_up_seconds: float | None = None) -> "Future[BuildResult]":
        if self._closed.is_set():
            raise TunefarmError("The DaskBuilder has been closed. Make a new one.")
        self._cache_hold = self._cache_hold or self._cache.join()
        # As bytes, so that Dask does not look inside, and the scheduler needs none of our types.
        message = cloudpickle.dumps((self._settings, order, give_up_seconds))
        self._pending.add(build := _Build(order, message))
        build.future.add_done_callback(lambda _: self._forget(build))
        self._place(build)
        return build.future

    def _place(self, build: _Build) -> None:
        """With no healthy worker, the build waits for the watcher."""
        with self._lock:
            self._withdraw(build)
            build.places = self._workers.places(build.tried)
            if build.future.done() or build.places == set():
                return
            try:
                task = build.task = self._client.submit(
                    _building(), build.message, key=f"tunefarm-{uuid.uuid4().hex}", workers=build.places
                )
            except Exception as error:
                settle(build.future, self._scheduler_lost(error))
                return
        task.add_done_callback(lambda done: self._finish(build, done))

    def _withdraw(self, build: _Build) -> None:
        with self._lock, contextlib.suppress(Exception):
            task, build.task = build.task, None
            if task is not None:
                task.release()  # Which also withdraws a task that has not started.

    def _forget(self, build: _Build) -> None:
        self._pending.discard(build)
        self._withdraw(build)

    def _finish(self, build: _Build, task: Any) -> None:
        if build.task is None or build.task.key != task.key:
            return
        try:
            address, outcome = self._outcome_of(task)
        except TunefarmError as error:
            address, outcome = "", error
        with self._lock:
            if build.task is None or build.task.key != task.key:
                return
            if isinstance(outcome, BuildResult) and not outcome.error_no:
                self._known_good[build.order.preload] = (build.order, outcome.recipe)
                settle(build.future, outcome)
            elif not address or (isinstance(outcome, BuildResult) and outcome.cause == Cause.INVALID_CONFIG):
                settle(build.future, outcome)
            else:
                build.places = None
                self._failed.put(_Failure(build, address, outcome))

    def _outcome_of(self, task: Any) -> tuple[str, BuildResult | TunefarmError]:
        """With the worker's address, if one answered."""
        from distributed import KilledWorker

        try:
            address, reply = task.result(timeout=self._worker_wait + self.timeout)
        except (KilledWorker, TimeoutError) as error:
            # A compiler runs in a process of its own, so it is not what took the workers down.
            return "", BuildResult(
                error_no=MeasureErrorNo.UNKNOWN_ERROR,
                error_msg=f"The Dask cluster lost this build. {error}",
                stage=Stage.FARM.value,
                cause=Cause.DEVICE_LOST.value,
            )
        except BaseException as error:
            return "", _as_ours(error) if task.status == "error" else self._scheduler_lost(error)
        if isinstance(reply, Exception):
            return address, _as_ours(reply)
        built, artifact = cloudpickle.loads(reply)
        if built.filename is not None:
            kept = self._cache.keep(artifact, Path(built.filename).suffix)
            built = msgspec.structs.replace(built, filename=str(kept))
        return address, built

    def _watch(self) -> None:
        """Judges failures, and sees that builds have a worker, for which Dask would wait for ever."""
        had_worker_at = time.monotonic()
        while not self._closed.is_set():
            failures = []
            with contextlib.suppress(queue.Empty):
                failures.append(self._failed.get(timeout=_WATCH_SECONDS))
            while not self._failed.empty():
                failures.append(self._failed.get())
            try:
                if self._pending:
                    threads = self._client.nthreads(callback_timeout=self._worker_wait)
                    with self._lock:
                        self._workers.threads = threads
                    self._judge(failures)
                if not self._pending or self._workers.threads:
                    had_worker_at = time.monotonic()
                trouble = self._lack_of_workers(time.monotonic() - had_worker_at)
            except Exception as error:
                trouble = self._scheduler_lost(error)
            for build in list(self._pending):
                if trouble:
                    settle(build.future, trouble)
                elif build.places is not None and not any(map(self._is_healthy, build.places)):
                    self._place(build)

    def _is_healthy(self, address: str) -> bool:
        return address in self._workers.threads and not self._workers.is_aside(address)

    def _lack_of_workers(self, seconds_without: float) -> SetupError | None:
        if fault := self._workers.lasting_fault(time.monotonic()):
            return SetupError(
                f"Every Dask worker fails to build a known-good program. {fault} "
                "No candidate was blamed; the same command resumes."
            )
        if seconds_without < self._worker_wait:
            return None
        return SetupError(
            f"The Dask scheduler at {self._address} has had no worker for {self._worker_wait:g} s. "
            f"Start one with: dask worker {self._address}"
        )

    def _judge(self, failures: list[_Failure]) -> None:
        """One control answers for all of a worker's failures before it."""
        known = set(self._known_good)
        for address, preload in {(each.address, each.build.order.preload) for each in failures}:
            if self._is_healthy(address):
                self._control(address, preload)
        for build, address, outcome in failures:
            if is_fair := self._is_healthy(address):
                build.tried.append(address)
            is_result = isinstance(outcome, BuildResult)
            if is_fair and self._workers.stands(build.tried, is_result, build.order.preload in known):
                settle(build.future, outcome)
            else:
                self._place(build)
        for address in self._workers.due(time.monotonic()):
            self._control(address, self._sick_at[address])

    def _control(self, address: str, preload: Preload) -> None:
        message = cloudpickle.dumps((self._settings, preload, *self._known_good.get(preload, (None, {}))))
        limit = 2 * max(self.timeout, DEFAULT_TIMEOUT_SECONDS) + CONNECT_SECONDS  # It may have to queue.
        try:
            replies = self._client.run(_controlling(), message, workers=[address], callback_timeout=limit)
            trouble, may_pass = replies[address], True
        except Exception as error:
            trouble, may_pass = str(_as_ours(error)), isinstance(error, OSError | KeyError)
        with self._lock:
            if not trouble:
                return self._workers.passed_control(address)
            if not self._workers.is_aside(address):
                notice = f"The Dask worker at {address} is set aside, since it fails a control: {trouble}"
                logging.getLogger("tunefarm").warning(printable(notice))
            self._sick_at[address] = preload
            return self._workers.failed_control(address, trouble, time.monotonic(), may_pass)

    def _scheduler_lost(self, error: BaseException) -> SetupError:
        return SetupError(
            f"Lost the Dask scheduler at {self._address} ({type(error).__name__}). Start it again and resume."
        )


def _connect(given: Any) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise SetupError("Building on Dask needs its extra: pip install 'tunefarm[dask]'") from None
    if isinstance(given, Client):
        return given
    # With no address, Dask would start a cluster of its own.
    if not isinstance(given, str) or not given.strip():
        raise InputError(f"Give a Dask scheduler's address, such as tcp://127.0.0.1:8786, not {given!r}.")
    try:
        return Client(given.strip(), timeout=CONNECT_SECONDS, set_as_default=False)
    except (ValueError, TypeError) as error:
        raise InputError(f"{given!r} is not a Dask address ({error}). Write tcp://HOST:PORT.") from None
    except (OSError, RuntimeError) as error:
        raise SetupError(f"No Dask scheduler answers at {given}. Check the address. {error}") from None


def _as_ours(error: BaseException) -> TunefarmError:
    if isinstance(error, TunefarmError):
        return error
    advice = f" Install tunefarm {__version__} in its environment." * isinstance(error, ImportError)
    return SetupError(f"A Dask worker could not run a build: {type(error).__name__}: {error}.{advice}")


# These give local functions, which are pickled by value, so that the scheduler needs no tunefarm.
def _building() -> Any:
    def build(message: bytes) -> tuple[str, bytes | Exception]:
        from distributed import get_worker

        worker = get_worker()
        try:
            from tunefarm.builder.dask_worker import build_here

            return worker.address, build_here(worker.state.nthreads, message)
        except Exception as error:
            return worker.address, error

    return build


def _controlling() -> Any:
    async def control(message: bytes, dask_worker: Any) -> str | None:
        from tunefarm.builder.dask_worker import control_here

        return await asyncio.to_thread(control_here, dask_worker.state.nthreads, message)

    return control


def _closing() -> Any:
    def close(name: str) -> None:
        from tunefarm.builder.dask_worker import close_pool

        close_pool(name)

    return close
