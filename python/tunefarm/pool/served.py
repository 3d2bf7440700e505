"""A process that a fork server starts for us, and tells us the end of."""

import contextlib
import os
import pickle
import select
import signal
import socket
from collections.abc import Mapping, Sequence

from tunefarm.pool import processes
from tunefarm.pool.child import Child
from tunefarm.pool.failures import WorkerDied
from tunefarm.pool.forkserver import ForkServer
from tunefarm.pool.output import Echo
from tunefarm.pool.server import ENDED, STARTED
from tunefarm.pool.tasks import Context, Launch
from tunefarm.support.errors import SetupError

STARTUP_SECONDS = 120.0


class ServedChild(Child):
    """It serves calls, or with a `command` becomes that program."""

    def __init__(
        self,
        server: ForkServer,
        *,
        cores: Sequence[int] | None = None,
        echoes: Sequence[Echo | None] = (None,),
        command: list[str] | None = None,
        variables: Mapping[str, str | None] | None = None,
    ) -> None:
        self._server, self._news = server, b""
        self._changes: dict[str, str | None] = {}
        try:
            super().__init__(echoes)
        except OSError as error:
            raise SetupError(f"Cannot start a worker: {error}. Use fewer, or raise `ulimit -n`.") from None
        self._poll.register(self._lifeline, select.POLLIN)
        allowed = sorted(cores or os.sched_getaffinity(self._owner))
        self.send(
            pickle.dumps(
                Launch({**self._changes, **(variables or {})}, allowed, Context.current().folder, command)
            )
        )

    def _start(self, channel: int, stdout: int, stderr: int) -> None:
        self._lifeline, theirs = socket.socketpair()
        self._lifeline.setblocking(False)
        with theirs:
            self._changes = self._server.request_process([theirs.fileno(), channel, stdout, stderr])

    def _look(self) -> None:
        with self._lock:
            while not self._gone:
                try:
                    news = self._lifeline.recv(64)
                except BlockingIOError:
                    return
                except OSError:
                    news = b""
                self._news += news
                self._gone = not news
                if len(self._news) >= STARTED.size:
                    self._pid = STARTED.unpack_from(self._news)[0]

    def _never_started(self) -> Exception:
        return self._server.start_failure("it is too slow")

    def _why_it_ended(self, output: str) -> Exception:
        if self._pid < 0:
            return SetupError(
                f"Cannot start a worker: {os.strerror(-self._pid)}. Free some memory or disk space."
            )
        if len(self._news) < STARTED.size + ENDED.size:
            self._server.recover()
            return WorkerDied("The worker died with its fork server.", signal=signal.SIGKILL, output=output)
        return WorkerDied.of(*ENDED.unpack_from(self._news, STARTED.size), output=output)

    def _dismiss(self) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def _await_end(self) -> None:
        with self._lifeline:
            # A process not yet forked is killed as soon as it is, and has nothing to wait for.
            if (pid := self.pid) is None:
                return
            poll = select.poll()
            poll.register(self._lifeline, select.POLLIN)
            while not self._gone and poll.poll(1000 * processes.DEATH_WAIT_SECONDS):
                self._look()
            if len(self._news) < STARTED.size + ENDED.size:
                processes.kill_session(pid)  # The server is dead or stuck, and cannot do it.
