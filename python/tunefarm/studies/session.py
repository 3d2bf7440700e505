"""What a study holds while it runs: processes, cores, the log and its listener. Closing it ends them all."""

import contextlib
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, Self, TypeVar

import msgspec

from tunefarm._version import __version__
from tunefarm.device.cores import CoreLease, physical_cores, usable_cores
from tunefarm.pool import ForkServer
from tunefarm.protocol import description
from tunefarm.protocol.requests import LEASE_WAIT_SECONDS
from tunefarm.records import codec
from tunefarm.records.lines import Run, Trial, WorkloadInfo, fingerprint
from tunefarm.records.results import Config, MeasureResult
from tunefarm.session.journal import LogLike, as_log
from tunefarm.support.errors import InputError, require_positive

Event = dict[str, Any]
Listener = Callable[[Event], None]
DEFAULT_TIMEOUT_SECONDS = 60.0
_GLANCE_SECONDS = 0.1


class Cancelled(Exception):
    """Raised in a study's other threads once its session has closed."""


class _Closable(Protocol):
    def close(self) -> None: ...


_Resource = TypeVar("_Resource", bound=_Closable)


class Session:
    def __init__(
        self,
        command: str,
        log: LogLike | None,
        on_event: Listener | None,
        timeout: float,
        cores: Sequence[int] | None = None,
        memory_limit_bytes: int | None = None,
    ) -> None:
        require_positive(timeout=timeout, memory_limit_bytes=memory_limit_bytes)
        if foreign := sorted(set(cores or ()).difference(os.sched_getaffinity(0))):
            raise InputError(
                f"Cores {foreign} are not among this process's: {sorted(os.sched_getaffinity(0))}."
            )
        self.id = uuid.uuid4().hex[:12]
        self.timeout, self.memory_limit_bytes = timeout, memory_limit_bytes
        self.cores = list(cores or usable_cores())
        self._command, self._on_event = command, on_event
        self._log = None if log is None else as_log(log)
        self._trials = 0
        self._free = physical_cores(self.cores)
        self._changed = threading.Condition()
        self._resources: weakref.WeakSet[Any] = weakref.WeakSet()
        self._closed = False
        if self._log:
            self._log.open_for_writing()
        self._fork_server = ForkServer.shared()  # Held, or it would end with each worker.

    def begin(self, **settings: Any) -> None:
        """Writes the run's line and tells the listener."""
        settings = codec.as_stored({**settings, "timeout": self.timeout})
        here = {"tunefarm": __version__, **msgspec.to_builtins(description.describe(self.cores))}
        if self._log:
            self._log.write(Run(id=self.id, command=self._command, settings=settings, environment=here))
        self.emit("start", command=self._command, run=self.id, settings=settings)

    def record(self, info: WorkloadInfo, knobs: Config, result: MeasureResult, **recipe: Any) -> None:
        """Logs one measurement. Its id is its own, since a study measures one candidate many times."""
        self._trials += 1
        if self._log:
            self._log.write(info)
            identity, config = fingerprint(self.id, self._trials), codec.as_stored(knobs)
            self._log.write(
                Trial(
                    id=identity, workload=info.key, config=config, result=result, run=self.id, recipe=recipe
                )
            )

    def emit(self, kind: str, **fields: Any) -> None:
        if self._on_event:
            self._on_event({"event": kind, **msgspec.to_builtins(fields)})

    def own(self, resource: _Resource) -> _Resource:
        """Closes `resource` with the session, unless it is gone by then."""
        with self._changed:
            self._resources.add(resource)
            if not self._closed:
                return resource
        resource.close()
        raise Cancelled

    @contextlib.contextmanager
    def threads(self) -> Iterator[ThreadPoolExecutor]:
        """A thread a core. An exception in the block closes the session, so that none of them lingers."""
        pool = ThreadPoolExecutor(len(physical_cores(self.cores)))
        try:
            yield pool
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            self.close()
            raise
        finally:
            pool.shutdown()

    @contextlib.contextmanager
    def reserve(self, threads: int) -> Iterator[list[int]]:
        """Cores that no other part of this study will use. Other processes are kept off by `lease`."""
        physical = physical_cores(self.cores)
        count = min(threads, len(physical))
        with self._changed:
            self._changed.wait_for(lambda: self._closed or len(self._free) >= count)
            if self._closed:
                raise Cancelled
            self._free.sort()
            taken, self._free = self._free[-count:], self._free[:-count]
        try:
            yield taken if threads <= len(physical) else self.cores
        finally:
            with self._changed:
                self._free += taken
                self._changed.notify_all()

    @contextlib.contextmanager
    def lease(self, cores: Sequence[int], count: int | None = None) -> Iterator[CoreLease]:
        """A host-wide lease on `count` of `cores`. The wait for it ends if the session closes."""
        deadline = time.monotonic() + LEASE_WAIT_SECONDS
        while not self._closed:
            with CoreLease(cores, count or len(cores), wait_seconds=_GLANCE_SECONDS) as lease:
                if lease.granted or time.monotonic() > deadline:
                    yield lease
                    return
        raise Cancelled

    def close(self) -> None:
        with self._changed:
            if self._closed:
                return
            self._closed = True
            self._changed.notify_all()
            resources = list(self._resources)
        with contextlib.ExitStack() as closing:
            for resource in filter(None, (self._log, self._fork_server, *resources)):
                closing.callback(resource.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
