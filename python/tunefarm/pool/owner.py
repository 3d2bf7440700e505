"""What both kinds of worker are: the owner of at most one process at a time."""

import threading
from collections.abc import Callable

from tunefarm.pool import checks
from tunefarm.pool.child import Child
from tunefarm.pool.forkserver import ForkServer
from tunefarm.pool.output import Stream, echoes
from tunefarm.support.closing import Closable


class ProcessOwner(Closable):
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

    def _pause(self, paused: bool) -> None:
        if (child := self._child) is not None:
            child.pause(paused)

    def _pass_on_output(self) -> None:
        """Reads what an idle process has written."""
        with self._calling:
            if self._child is not None:
                self._child.take_output()
