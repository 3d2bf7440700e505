"""One long-lived process that runs Python calls, and is replaced when it dies."""

import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import cloudpickle

from tunefarm.pool import checks
from tunefarm.pool.child import Child
from tunefarm.pool.failures import RemoteTraceback, TaskTimeout, WorkerDied
from tunefarm.pool.forkserver import ForkServer
from tunefarm.pool.output import Stream, echoes
from tunefarm.pool.served import STARTUP_SECONDS, ServedChild
from tunefarm.pool.tasks import Context, Reply
from tunefarm.support.closing import Closable

T = TypeVar("T")


@dataclass
class Outcome:
    """How a call ended: with `error`, or else with `value`."""

    value: Any = None
    error: BaseException | None = None
    output: str = ""
    seconds: float = 0.0


class ProcessOwner(Closable):
    """The owner of at most one process at a time."""

    def __init__(self, stdout: Stream, stderr: Stream, startup_timeout: float | None) -> None:
        self.output = ""
        self.seconds = 0.0
        self._echoes = echoes(stdout, stderr)
        self._startup_timeout = checks.seconds("startup_timeout", startup_timeout)
        self._calling = threading.Lock()  # Held by whoever talks to the child.
        self._state = threading.RLock()  # Held briefly, so that no kill slips past a launch.
        self._server: ForkServer | None = None
        self._child: Child | None = None
        self._closed = False

    @property
    def alive(self) -> bool:
        """Whether a process is running or on its way."""
        child = self._child
        return child is not None and child.alive

    @property
    def pid(self) -> int | None:
        """None when there is no process, or it has not been forked yet."""
        child = self._child
        return child.pid if child is not None and child.alive else None

    def _discard(self) -> None:
        if self._child is not None:
            self._child.end()
            self._child = None

    def _if_idle(self, action: Callable[[], object]) -> None:
        """Does nothing while another thread is in a call."""
        if self._calling.acquire(blocking=False):
            try:
                action()
            finally:
                self._calling.release()

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("This worker has been closed. Make a new one.")

    def pause(self, paused: bool) -> None:
        if (child := self._child) is not None:
            child.pause(paused)

    def _pass_on_output(self) -> None:
        """Reads what an idle process has written."""
        with self._calling:
            if self._child is not None:
                self._child.take_output()


class Worker(ProcessOwner):
    """A process forked from the shared server for `preload` and `env`. It has no threads of its own.

    Module globals persist between calls. After a death or a timeout the next call starts a fresh
    process, which runs `initializer` again. `output` and `seconds` describe the latest call.
    """

    def __init__(
        self,
        *,
        preload: Iterable[str] = (),
        env: Mapping[str, str] | None = None,
        cores: Iterable[int] | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        stdout: Stream = None,
        stderr: Stream = None,
        startup_timeout: float | None = STARTUP_SECONDS,
    ) -> None:
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be callable, not {initializer!r}.")
        super().__init__(stdout, stderr, startup_timeout)
        self._preload = checks.modules(preload)
        self._env = checks.variables(env)
        self._cores = checks.cores(cores)
        self._initializer = initializer
        self._initargs = tuple(initargs)
        self._context: Context | None = None
        self._initializing = False
        self._uses = 0
        self._kills = 0

    def start(self) -> None:
        """Begins launching the process and running its initializer, without waiting for either."""
        self._check_open()
        self._if_idle(lambda: self.alive or self._launch(self._kills))

    def call(
        self,
        fn: Callable[..., T],
        /,
        *args: Any,
        timeout: float | None = None,
        memory_limit_bytes: int | None = None,
    ) -> T:
        """Returns `fn(*args)` from the process, or raises its exception, TaskTimeout or WorkerDied."""
        self._check_open()
        timeout = checks.seconds("timeout", timeout)
        outcome = self.attempt(fn, args, {}, timeout, checks.count("memory_limit_bytes", memory_limit_bytes))
        self.output, self.seconds = outcome.output, outcome.seconds
        if outcome.error is None:
            return cast(T, outcome.value)
        try:
            raise outcome.error
        finally:
            del outcome  # The traceback holds this frame: no cycle may keep the arguments alive.

    def attempt(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        timeout: float | None,
        memory_limit: int | None,
    ) -> Outcome:
        """Like `call`, but returns a failure rather than raising it."""
        kills = self._kills
        try:
            request = cloudpickle.dumps((fn, args, kwargs))
        except Exception as error:
            error.add_note("The task could not be pickled, so it was not sent to a worker.")
            return Outcome(error=error)
        with self._calling:
            try:
                return self._deliver(request, kills, timeout, memory_limit)
            except BaseException as error:
                # After Ctrl-C too: the process may be in mid-message, and is of no more use.
                self._discard()
                if not isinstance(error, Exception):
                    raise
                return Outcome(error=error, output=getattr(error, "output", ""))

    def _deliver(
        self, request: bytes, kills: int, timeout: float | None, memory_limit: int | None
    ) -> Outcome:
        retried = False
        while True:
            child = self._child if self._child is not None and self._child.alive else self._launch(kills)
            try:
                if self._initializing and (setup := self._finish_initializing(child)).error is not None:
                    self._discard()
                    return setup
                child.prepare()
                self._send(child, request)
                child.receive(self._startup_timeout, memory_limit, doing="Starting and unpickling the task")
            except WorkerDied as death:
                # The task has not begun, so the first death may have happened while the worker was idle.
                if retried or death.out_of_memory:
                    raise
                retried = True
            else:
                self._uses += 1
                return self._collect(child, timeout, memory_limit)

    def _launch(self, kills: int) -> Child:
        self._discard()
        setup = None
        if self._initializer is not None:
            setup = cloudpickle.dumps((_initialize, (self._initializer, self._initargs), {}))
        with self._state:
            if self._closed or self._kills != kills:
                raise WorkerDied("The worker was killed on request.", signal=signal.SIGKILL)
            self._server = self._server or ForkServer.shared(self._preload, self._env)
            child = self._child = ServedChild(self._server, cores=self._cores, echoes=self._echoes)
        self._context, self._uses, self._initializing = None, 0, setup is not None
        if setup is not None:
            self._send(child, setup)
        return child

    def _send(self, child: Child, request: bytes) -> None:
        context = Context.current()
        child.send(b"" if context == self._context else pickle.dumps(context), request)
        self._context = context

    def _finish_initializing(self, child: Child) -> Outcome:
        child.receive(self._startup_timeout, doing="Starting and unpickling the initializer")
        reply = child.receive(self._startup_timeout, doing="The initializer")
        self._initializing = False
        outcome = _read_reply(reply, child.take_output())
        if outcome.error is not None:
            outcome.error.add_note("The worker's initializer failed, so the task did not run.")
        return outcome

    def _collect(self, child: Child, timeout: float | None, memory_limit: int | None) -> Outcome:
        began = time.monotonic()
        try:
            reply = child.receive(timeout, memory_limit)
        except (TaskTimeout, WorkerDied) as error:
            return Outcome(error=error, output=error.output, seconds=time.monotonic() - began)
        return _read_reply(reply, child.take_output())

    def recycle_if_due(self, uses: int | None, resident_bytes: int | None) -> None:
        """Ends the process if it has run `uses` calls or grown beyond `resident_bytes`."""
        with self._calling:
            used_up = uses is not None and self._uses >= uses
            if used_up or (
                resident_bytes is not None and self._child and self._child.exceeds(resident_bytes)
            ):
                self._discard()

    def abort(self, *, for_good: bool = False) -> None:
        """Like `kill`, but never waits. With `for_good`, no later call gets a process."""
        with self._state:
            self._kills += 1
            self._closed |= for_good
            if self._child is not None:
                self._child.abort()

    def kill(self) -> None:
        """Ends the process and its descendants. A call in another thread raises WorkerDied."""
        self.abort()
        self._if_idle(self._discard)

    def close(self) -> None:
        """Ends the process for good and lets go of the fork server. May be repeated."""
        self.abort(for_good=True)
        with self._calling:
            self._discard()
            if self._server is not None:
                self._server.close()


def _initialize(initializer: Callable[..., object], initargs: tuple[Any, ...]) -> None:
    """Drops the initializer's result, which need not be picklable."""
    initializer(*initargs)


def _read_reply(message: bytes, output: str) -> Outcome:
    try:
        reply = Reply(*pickle.loads(message))
    except Exception as problem:
        problem.add_note("The task finished, but its result could not be unpickled.")
        return Outcome(error=problem, output=output)
    if reply.traceback is None:
        return Outcome(reply.value, None, output, reply.seconds)
    try:
        error = pickle.loads(reply.value)
    except Exception as problem:
        error = RuntimeError(f"The task's exception cannot be unpickled ({problem}):\n{reply.traceback}")
    error.__cause__ = RemoteTraceback("\n" + reply.traceback.rstrip())
    return Outcome(None, error, output, reply.seconds)
