"""A process that may crash or hang, under a keeper that runs nothing of anyone else's.

    owner -> keeper -> process -> its descendants

The keeper outlives both the process and a killed owner, to end what is left and remove the files.
"""

import os
import signal
import socket
from collections.abc import Callable, Collection
from pathlib import Path

from tunefarm.pool import processes
from tunefarm.pool.scratch import Scratch

_END = signal.SIGUSR1  # Not SIGTERM, which service managers send to everyone when they mean "drain".
_SIGNALLED = 128


class Kept:
    """Runs `main(folder)` with the descriptors `keep`. `lifeline` becomes readable once all is over."""

    def __init__(self, main: Callable[[Path], None], keep: Collection[int]) -> None:
        self.lifeline, theirs = socket.socketpair()
        with theirs:
            self._keeper = processes.fork(
                lambda: _keep(main, keep), keep={*keep, theirs.fileno()}, session=True, on_orphaning=_END
            )

    def dismiss(self) -> None:
        os.kill(self._keeper, _END)

    def reap(self, is_over: bool) -> str | None:
        """Says how the process died, if it did so by itself."""
        if not is_over:
            processes.kill_tree(self._keeper)
        self.lifeline.close()
        code = os.waitstatus_to_exitcode(os.waitpid(self._keeper, 0)[1])
        return (
            processes.describe_exit(-code if code < 0 else max(code - _SIGNALLED, 0), code) if code else None
        )


def _keep(main: Callable[[Path], None], descriptors: Collection[int]) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with Scratch() as scratch:
        pid = processes.fork(lambda: main(scratch.path), keep=descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        while (number := signal.sigwait({_END, signal.SIGCHLD})) != _END:
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                break
        code = processes.end_child(pid)
    return 0 if number == _END else _SIGNALLED - code if code < 0 else min(code, _SIGNALLED)
