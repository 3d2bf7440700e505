"""The owner's side of a fork server: launching it, sharing it and asking it for processes."""

import _thread
import atexit
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Self

from tunefarm.pool import checks, processes
from tunefarm.pool.channel import TAIL_BYTES
from tunefarm.pool.scratch import Scratch
from tunefarm.pool.server import READY_FILE
from tunefarm.pool.tasks import Context
from tunefarm.support.closing import Closable
from tunefarm.support.errors import SetupError

# The user's main script is never imported, which is why it needs no __main__ guard.
_PROGRAM = (
    "import sys; settings, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from tunefarm.pool.server import main; main(settings)"
)

_Key = tuple[tuple[str, ...], frozenset[tuple[str, str]]]


class _Process:
    """One launch of a fork server."""

    def __init__(self, preload: tuple[str, ...], env: dict[str, str]) -> None:
        self.environ = {**os.environ, **env}
        self._scratch = Scratch()
        self._output = self._scratch.path / "output"
        self.control, theirs = socket.socketpair()
        settings = {
            "preload": preload,
            "owner": os.getpid(),
            "control": theirs.fileno(),
            "folder": str(self._scratch.path),
        }
        # -u makes C's streams unbuffered too, so that a crash loses no output.
        command = [sys.executable, "-P", "-u", "-c", _PROGRAM, json.dumps(settings)]
        try:
            with theirs, open(self._output, "wb") as output:
                self.popen = subprocess.Popen(
                    [*command, *Context.current().import_path],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs.fileno()],
                    env=self.environ,
                    start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
                )
        except OSError as error:
            self.control.close()
            self._scratch.close()
            raise SetupError(f"Cannot launch the fork server with {sys.executable}: {error}.") from None

    def became_ready(self) -> bool:
        return (self._scratch.path / READY_FILE).exists()

    def output(self) -> str:
        try:
            with open(self._output, "rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
                return file.read().decode(errors="replace")
        except OSError:
            return ""

    def end(self) -> None:
        if self.popen.poll() is None:
            processes.kill_descendants(self.popen.pid)
            self.popen.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.popen.wait(processes.DEATH_WAIT_SECONDS)
        self.control.close()
        self._scratch.close()


class _Shared:
    """A server that is launched again if it is killed, but not if it could not start."""

    def __init__(self, preload: tuple[str, ...], env: dict[str, str]) -> None:
        self.preload = preload
        self.env = env
        self.users = 0
        self.failure: str | None = None
        self.owner = os.getpid()
        self.process = _Process(preload, env)
        self._lock = threading.Lock()
        self._ended = False

    def running(self) -> _Process:
        with self._lock:
            if self._ended:
                raise SetupError("The fork server has been closed.")
            if self.failure is None and (code := self.process.popen.poll()) is not None:
                if self.process.became_ready():
                    self.process.end()
                    self.process = _Process(self.preload, self.env)
                else:
                    ending = processes.describe_exit(max(-code, 0), code)
                    self.failure = self.explain(ending)
            if self.failure is not None:
                raise SetupError(self.failure)
            return self.process

    def explain(self, problem: str) -> str:
        check = f"import {', '.join(self.preload) or 'tunefarm'}"
        return (
            f"The fork server could not start: {problem}. Check that `{check}` works in {sys.executable}. "
            f"Its output:\n{self.process.output().rstrip() or '(none)'}"
        )

    def end(self) -> None:
        with self._lock:
            if not self._ended:
                self._ended = True
                self.process.end()


_lock = threading.Lock()
_servers: dict[_Key, _Shared] = {}
_unfinished: set[_Shared] = set()


def _release(key: _Key, shared: _Shared) -> None:
    if shared.owner != os.getpid():
        return
    with _lock:
        shared.users -= 1
        if shared.users:
            return
        if _servers.get(key) is shared:
            del _servers[key]
    shared.end()
    _unfinished.discard(shared)


def _release_abandoned(key: _Key, shared: _Shared) -> None:
    # The collector may run this in a thread that holds `_lock`, and Thread.start would wait.
    with contextlib.suppress(RuntimeError):
        _thread.start_new_thread(_release, (key, shared))


@atexit.register
def _end_all() -> None:
    for shared in list(_unfinished):
        shared.end()


def _forget_inherited() -> None:
    global _lock
    _lock = threading.Lock()
    _servers.clear()
    _unfinished.clear()


os.register_at_fork(after_in_child=_forget_inherited)


class ForkServer(Closable):
    """A counted reference to the process that has imported `preload` and forks workers.

    Hold one to start the imports early, or to keep them between pools.
    """

    def __init__(self, preload: Iterable[str] = (), env: Mapping[str, str] | None = None) -> None:
        modules, variables = checks.modules(preload), checks.variables(env)
        self._key = (modules, frozenset(variables.items()))
        with _lock:
            shared = _servers.get(self._key)
            if shared is None or shared.failure is not None:
                shared = _servers[self._key] = _Shared(modules, variables)
                _unfinished.add(shared)
            shared.users += 1
        self._shared = shared
        self._finalizer = weakref.finalize(self, _release_abandoned, self._key, shared)
        self._finalizer.atexit = False

    @classmethod
    def shared(cls, preload: Iterable[str] = (), env: Mapping[str, str] | None = None) -> Self:
        """A reference to this process's server for `preload` and `env`, launched without waiting for it."""
        return cls(preload, env)

    @property
    def pid(self) -> int:
        return self._shared.process.popen.pid

    def request_process(self, descriptors: list[int]) -> dict[str, str | None]:
        """Queues a fork, and returns the variables to set or unset there to match this process's own."""
        process = self._shared.running()
        # If the server has just died, the lifeline closes and tells the caller.
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            socket.send_fds(process.control, [b"+"], descriptors, socket.MSG_NOSIGNAL)
        then, now = process.environ, {**os.environ, **self._shared.env}
        return {name: now.get(name) for name in then.keys() | now.keys() if then.get(name) != now.get(name)}

    def recover(self) -> None:
        """After a request went unanswered: launches the server again, or raises why it cannot start."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._shared.process.popen.wait(1)
        self._shared.running()

    def start_failure(self, problem: str) -> SetupError:
        return SetupError(self._shared.explain(problem))

    def close(self) -> None:
        """Gives up the reference. The last one to go ends the server."""
        if self._finalizer.detach():
            _release(self._key, self._shared)
