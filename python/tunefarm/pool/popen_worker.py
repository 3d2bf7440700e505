"""TVM's PopenWorker interface over a Worker: `send` a call, then `recv` its result."""

import pickle
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any

import cloudpickle

from tunefarm.pool import checks
from tunefarm.pool.output import Stream
from tunefarm.pool.worker import Worker
from tunefarm.support.closing import Closable

_IDLE_SECONDS = 0.1
_JOIN_POLL_SECONDS = 0.01
_STDOUT, _STDERR = 1, 2


class _Snapshot:
    """A call as it was when sent. It unpickles as the call itself, before the time limit starts."""

    def __init__(self, *call: Any) -> None:
        self._pickled = cloudpickle.dumps(call)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)


_Calls = queue.SimpleQueue[tuple[Future[Any], _Snapshot, float | None] | None]


class PopenWorker(Closable):
    """Stands in for `tvm.support.popen_pool.PopenWorker`.

    A `send` starts a process if there is none, as after a kill, a death, a timeout or `maximum_uses` calls.
    """

    def __init__(
        self,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maximum_uses: int | None = None,
        stdout: Stream = None,
        stderr: Stream = None,
    ) -> None:
        self._maximum_uses = checks.count("maximum_uses", maximum_uses or None)
        self._worker = Worker(
            initializer=initializer,
            initargs=initargs,
            stdout=_STDOUT if stdout is None else stdout,
            stderr=_STDERR if stderr is None else stderr,
        )
        self._calls: _Calls = queue.SimpleQueue()
        self._unread: deque[Future[Any]] = deque()
        self._thread = threading.Thread(
            target=_serve, args=(self._worker, self._calls), name="tunefarm-popen", daemon=True
        )
        self._thread.start()
        self._end = weakref.finalize(self, _end, self._worker, self._calls)

    def send(
        self,
        fn: Callable[..., Any],
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Starts `fn(*args, **kwargs)`, and does not wait for it."""
        call, timeout = _Snapshot(fn, tuple(args), kwargs or {}), checks.seconds("timeout", timeout)
        if all(future.done() for future in self._unread):
            self._worker.recycle_if_due(self._maximum_uses, None)
        self._worker.start()
        self._unread.append(Future())
        self._calls.put((self._unread[-1], call, timeout))

    def recv(self) -> Any:
        """The earliest unread call's result. Raises its exception, TimeoutError or ChildProcessError."""
        if not self._unread:
            raise ChildProcessError("No call is waiting to be read. Call send() before recv().")
        self._unread[0].exception()  # After Ctrl-C here, the result can still be read.
        return self._unread.popleft().result()

    def is_alive(self) -> bool:
        return self._worker.alive

    def join(self, timeout: float | None = None) -> None:
        """Waits for the process to end, for at most `timeout` seconds."""
        began = time.monotonic()
        while self.is_alive() and (timeout is None or time.monotonic() - began < timeout):
            time.sleep(_JOIN_POLL_SECONDS)

    def kill(self) -> None:
        """Ends the process and its descendants, and drops the results not yet read."""
        dropped, self._unread = self._unread, deque()
        for future in [each for each in dropped if not each.cancel()]:
            while not future.done():  # The thread may be just about to start a process for it.
                self._worker.abort()
                time.sleep(_JOIN_POLL_SECONDS)
        self._worker.abort()
        self._worker.recycle_if_due(0, None)

    def close(self) -> None:
        """Ends the process for good."""
        self._end()
        self._thread.join()


def _serve(worker: Worker, calls: _Calls) -> None:
    with worker:
        while True:
            try:
                waiting = calls.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                # A call may have left a thread running, such as a server, which a full pipe would block.
                worker._pass_on_output()
                continue
            if waiting is None:
                return
            future, call, timeout = waiting
            if future.set_running_or_notify_cancel():
                outcome = worker.attempt(_perform, (call,), {}, timeout, None)
                if outcome.error is None:
                    future.set_result(outcome.value)
                else:
                    future.set_exception(outcome.error)


def _perform(call: Any) -> Any:
    fn, args, kwargs = call
    return fn(*args, **kwargs)


def _end(worker: Worker, calls: _Calls) -> None:
    worker.abort(for_good=True)
    calls.put(None)
