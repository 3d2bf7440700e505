"""The process of one RPC session, which runs whatever the client sends."""

import asyncio
import ctypes
import os
import signal
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tunefarm.device.cores import physical_cores
from tunefarm.device.drivers.opencl import DEVICE_VARIABLE
from tunefarm.device.timer import native_timer
from tunefarm.farm import net
from tunefarm.farm.server.functions import SessionFunctions
from tunefarm.farm.server.settings import Share
from tunefarm.pool.keeper import Kept
from tunefarm.protocol.client import PIECE_BYTES
from tunefarm.support.allocator import reuse_blocks
from tunefarm.support.errors import InputError
from tunefarm.tvm_api import rpc

_SESSION_EXIT_SECONDS = 0.25
_KEEPER_SECONDS = 10.0


def prepare(libraries: Sequence[Path]) -> None:
    """Loads, once, what every session needs. None of it starts CUDA or TVM's thread pool."""
    rpc.prepare_server()
    native_timer()
    reuse_blocks(4 * PIECE_BYTES)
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
        self.control.setblocking(False)

        def serve(folder: Path) -> None:
            _enter(share, folder)
            SessionFunctions(Path.cwd(), share.cores, max_upload_bytes, control).serve(stream)

        with stream, control:
            self._kept = Kept(serve, {stream.fileno(), control.fileno()})

    async def end(self) -> str | None:
        """Ends the processes once `stream` is closed. Says how the session died, if it did so by itself."""
        self.control.close()
        if not await self._keeper_exits(_SESSION_EXIT_SECONDS):
            self._kept.dismiss()
        return self._kept.reap(await self._keeper_exits(_KEEPER_SECONDS))

    async def _keeper_exits(self, seconds: float) -> bool:
        try:
            await asyncio.wait_for(net.readable(self._kept.lifeline.fileno()), seconds)
        except TimeoutError:
            return False
        return True


def _enter(share: Share, folder: Path) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # Unlike SIG_IGN, not passed on to a linker.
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
