"""Building on a Dask cluster. Dask cannot interrupt a task, so each of its workers runs a pool of ours."""

import contextlib
import os
import threading
import time
import uuid
from concurrent.futures import Future, InvalidStateError
from pathlib import Path
from typing import Any

import cloudpickle
import msgspec

from tunefarm._version import __version__
from tunefarm.builder.base import DEFAULT_TIMEOUT_SECONDS, Builder
from tunefarm.builder.dask_worker import BuildSettings, software_here
from tunefarm.builder.worker import DEFAULT_MAX_BYTES, Order
from tunefarm.kernels.toolchain import BuildFunc
from tunefarm.records.results import BuildResult
from tunefarm.records.status import Cause, MeasureErrorNo, Stage
from tunefarm.support import cpu
from tunefarm.support.errors import InputError, SetupError, TunefarmError, require_positive

CONNECT_SECONDS = 10.0
_WATCH_SECONDS = 0.5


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
        self.n_parallel = n_parallel or max(sum(self._client.nthreads().values()), 1)
        self._worker_wait = worker_wait
        self._settings = BuildSettings(uuid.uuid4().hex, timeout, self.toolchain, software_here(), cpu.here())
        self._pending: dict[Future[BuildResult], Any] = {}
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="tunefarm-dask", daemon=True)
        self._watcher.start()

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            for built in list(self._pending):
                built.cancel()
            with contextlib.suppress(Exception):  # The cluster may be gone; idle pools close by themselves.
                ask = self._client.run
                ask(
                    _by_value("close_pool"),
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
        try:
            task = self._client.submit(_by_value("build_here"), message, key=f"tunefarm-{uuid.uuid4().hex}")
        except Exception as error:
            raise self._scheduler_lost(error) from None
        built: Future[BuildResult] = Future()
        self._pending[built] = task
        built.add_done_callback(self._forget)
        task.add_done_callback(lambda done: self._finish(built, done))
        return built

    def _forget(self, built: "Future[BuildResult]") -> None:
        with contextlib.suppress(Exception):
            self._pending.pop(built).release()  # Which also withdraws a task that has not started.

    def _finish(self, built: "Future[BuildResult]", task: Any) -> None:
        if built.done():
            return
        with contextlib.suppress(InvalidStateError):
            try:
                built.set_result(self._result_of(task))
            except TunefarmError as error:
                built.set_exception(error)

    def _result_of(self, task: Any) -> BuildResult:
        from distributed import KilledWorker

        try:
            result, artifact = cloudpickle.loads(task.result(timeout=self._worker_wait + self.timeout))
        except TunefarmError:
            raise
        except (KilledWorker, TimeoutError) as error:
            # A compiler runs in a process of its own, so it is not what took the workers down.
            return BuildResult(
                error_no=MeasureErrorNo.UNKNOWN_ERROR,
                error_msg=f"The Dask cluster lost this build. {error}",
                stage=Stage.FARM.value,
                cause=Cause.DEVICE_LOST.value,
            )
        except BaseException as error:
            if task.status != "error":
                raise self._scheduler_lost(error) from None
            raise SetupError(
                f"A Dask worker could not run a build: {type(error).__name__}: {error}. "
                f"Install tunefarm {__version__} in every worker's environment."
            ) from None
        built: BuildResult = result
        if built.filename is None:
            return built
        return msgspec.structs.replace(
            built, filename=str(self._cache.keep(artifact, Path(built.filename).suffix))
        )

    def _watch(self) -> None:
        """Dask would wait for ever for a worker."""
        had_worker_at = time.monotonic()
        while not self._closed.wait(_WATCH_SECONDS):
            waiting = list(self._pending)
            try:
                if not waiting or self._client.nthreads(callback_timeout=self._worker_wait):
                    had_worker_at = time.monotonic()
                if time.monotonic() - had_worker_at < self._worker_wait:
                    continue
                trouble = SetupError(
                    f"The Dask scheduler at {self._address} has had no worker for {self._worker_wait:g} s. "
                    f"Start one with: dask worker {self._address}"
                )
            except Exception as error:
                trouble = self._scheduler_lost(error)
            for built in waiting:
                with contextlib.suppress(InvalidStateError):
                    built.set_exception(trouble)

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


def _by_value(name: str) -> Any:
    """Calls dask_worker's function `name`. The scheduler can unpickle it without having tunefarm."""

    def call(*arguments: Any) -> Any:
        from tunefarm.builder import dask_worker

        return getattr(dask_worker, name)(*arguments)

    return call
