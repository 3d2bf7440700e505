"""The processes of one RPC session.

    device server -> keeper -> session -> candidates

The session runs whatever the client sends, so it may crash or hang. The keeper runs nothing of the
client's. It outlives both the session and a killed server, to end what is left and remove the files.
"""

import asyncio
import ctypes
import gc
import os
import resource
import signal
import socket
import tempfile
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from tunefarm.device.cores import physical_cores
from tunefarm.device.drivers.opencl import DEVICE_VARIABLE
from tunefarm.device.timer import native_timer
from tunefarm.farm import net
from tunefarm.farm.server.functions import SessionFunctions
from tunefarm.farm.server.settings import Share
from tunefarm.pool import Scratch, processes
from tunefarm.pool.children import children
from tunefarm.support.errors import InputError
from tunefarm.tvm_api import rpc

_END = signal.SIGUSR1  # Not SIGTERM, which service managers send to everyone when they mean "drain".
_SESSION_EXIT_SECONDS = 0.25
_KEEPER_SECONDS = 10.0
_SIGNALLED = 128


def prepare(libraries: Sequence[Path]) -> None:
    """Loads, once, what every session needs. None of it starts CUDA or TVM's thread pool."""
    rpc.prepare_server()
    native_timer()
    for library in libraries:
        try:
            ctypes.CDLL(str(library.absolute()), ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise InputError(f"Cannot load --load-library {library}: {error}. Check the path.") from None


class SessionProcess:
    """`stream` carries TVM's packets, and `control` the session's renewals of its lease."""

    def __init__(self, share: Share, max_upload_bytes: int) -> None:
        self.stream, stream = socket.socketpair()
        self.control, control = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._lifeline, lifeline = socket.socketpair()
        self.control.setblocking(False)
        server = os.getpid()

        def serve(folder: Path) -> None:
            lifeline.close()
            _enter(share, folder)
            SessionFunctions(Path.cwd(), share.cores, max_upload_bytes, control).serve(stream)

        with stream, control, lifeline:
            # Until the keeper has dropped the server's handlers, a signal to it would reach the server.
            unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            try:
                self._keeper = os.fork()
                if self._keeper == 0:
                    _exit_with(lambda: _keep(server, serve, [stream, control], lifeline))
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)

    async def end(self) -> str | None:
        """Ends the processes once `stream` is closed. Says how the session died, if it did so by itself."""
        self.control.close()
        with self._lifeline:
            if not await self._keeper_exits(_SESSION_EXIT_SECONDS):
                os.kill(self._keeper, _END)
                if not await self._keeper_exits(_KEEPER_SECONDS):
                    processes.kill_tree(self._keeper)
        code = os.waitstatus_to_exitcode(os.waitpid(self._keeper, 0)[1])
        if code == 0:
            return None
        return processes.describe_exit(-code if code < 0 else max(code - _SIGNALLED, 0), code)

    async def _keeper_exits(self, seconds: float) -> bool:
        try:
            await asyncio.wait_for(net.readable(self._lifeline.fileno()), seconds)
        except TimeoutError:
            return False
        return True


def _exit_with(main: Callable[[], int | None]) -> NoReturn:
    code = 1
    try:
        code = main() or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _keep(
    server: int, serve: Callable[[Path], None], sockets: list[socket.socket], lifeline: socket.socket
) -> int:
    gc.freeze()  # Collecting one of the server's sockets would close whatever reuses its number.
    os.setsid()
    signal.set_wakeup_fd(-1)
    _close_all_but(sorted(each.fileno() for each in (*sockets, lifeline)))
    processes.adopt_orphans()
    processes.die_with_parent(server, signal=_END)
    keeper = os.getpid()
    with Scratch() as scratch:
        if (session := os.fork()) == 0:
            processes.die_with_parent(keeper)
            _exit_with(lambda: serve(scratch.path))
        for each in sockets:
            each.close()
        code = _wait_for(session)
        processes.reap_children()
        if children(keeper):
            processes.kill_descendants(keeper)
            processes.reap_children()
    return code


def _wait_for(session: int) -> int:
    while signal.sigwait({_END, signal.SIGCHLD}) != _END:
        if (status := dict(processes.reap_children()).get(session)) is not None:
            code = os.waitstatus_to_exitcode(status)
            return _SIGNALLED - code if code < 0 else min(code, _SIGNALLED)
    return 0


def _close_all_but(kept: list[int]) -> None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    for low, high in zip([2, *kept], [*kept, limit], strict=True):
        os.closerange(low + 1, high)


def _enter(share: Share, folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # TVM's handler takes so long over a backtrace that a crash can pass for a timeout.
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: None)  # Unlike SIG_IGN, not passed on to a linker.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(2, 1)
    os.sched_setaffinity(0, share.cores)
    os.environ["TVM_BIND_THREADS"] = "0"
    os.environ.setdefault("TVM_NUM_THREADS", str(len(physical_cores(share.cores))))
    if share.gpu is not None:
        # Clients always ask for GPU 0. Under a scheduler, --gpu counts among the GPUs that it has shown us.
        shown = os.environ.get("CUDA_VISIBLE_DEVICES")
        chosen = [str(share.gpu)] if shown is None else shown.split(",")[share.gpu : share.gpu + 1]
        os.environ["CUDA_VISIBLE_DEVICES"] = "".join(chosen)
        os.environ[DEVICE_VARIABLE] = str(share.gpu)
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder)
    (folder / "work").mkdir()
    os.chdir(folder / "work")
