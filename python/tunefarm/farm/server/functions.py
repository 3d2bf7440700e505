"""What a client can call in an RPC session: TVM's file functions, or our own requests."""

import contextlib
import os
import socket
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from tunefarm.device.linking import link_here
from tunefarm.device.supervisor import Supervisor
from tunefarm.farm import wire
from tunefarm.pool.channel import Channel
from tunefarm.protocol.requests import Refused
from tunefarm.support.errors import SetupError
from tunefarm.support.surroundings import explained
from tunefarm.tvm_api import rpc, runtime


class SessionFunctions:
    """Lives in the session's own process. `control` leads to the device server."""

    def __init__(self, folder: Path, cores: tuple[int, ...], max_bytes: int, control: socket.socket) -> None:
        self._folder = folder.resolve()
        self._cores = cores
        self._max_bytes = max_bytes
        self._control = control

    def serve(self, stream: socket.socket) -> None:
        asked: list[bool] = []
        channel = Channel(stream.dup())
        rpc.serve(stream, self, {wire.STREAM_FUNCTION: lambda: asked.append(True)})
        reply = b""
        with contextlib.suppress(EOFError, OSError):
            while asked:
                channel.send(reply)
                message = memoryview(channel.receive())
                reply = (self._renew if message[:1] == wire.RENEWAL else self._handle)(message[1:])

    def _handle(self, message: memoryview) -> bytes:
        try:
            supervisor = self._supervisor
        except (OSError, SetupError) as error:
            return msgspec.msgpack.encode(Refused(message=explained(error), surroundings=True))
        return supervisor.handle(message)

    def _renew(self, renewal: memoryview) -> bytes:
        """An encoded Renewal in, an encoded Renewed out."""
        self._control.send(msgspec.json.encode(msgspec.json.decode(renewal, type=wire.Renewal)))
        return self._control.recv(wire.MAX_GREETING_BYTES)

    def workpath(self, name: str) -> str:
        self._folder.mkdir(exist_ok=True)  # The stock runner ends by removing it.
        path = (self._folder / name).resolve()
        if not path.is_relative_to(self._folder):
            raise ValueError(f"{name!r} is outside the session's work directory. Use a plain file name.")
        return str(path)

    def upload(self, name: str, data: bytes) -> None:
        path = Path(self.workpath(name))
        held = sum(other.lstat().st_size for other in self._folder.rglob("*") if other != path)
        if held + len(data) > self._max_bytes:
            raise ValueError(
                f"The session's files would pass the limit of {self._max_bytes >> 20} MiB. "
                "Remove some, or raise the device's --max-upload-mib."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # Writing over a loaded library would crash the session.
        path.write_bytes(data)

    def listdir(self, name: str) -> str:
        return ",".join(sorted(os.listdir(self.workpath(name))))

    def load_module(self, name: str) -> Any:
        return runtime.load_module(self._linked(name))

    def download_linked_module(self, name: str) -> bytes:
        return self._linked(name).read_bytes()

    def _linked(self, name: str) -> Path:
        path = Path(self.workpath(name))
        return link_here(path) if path.suffix in (".o", ".tar") else path

    @cached_property
    def _supervisor(self) -> Supervisor:
        return Supervisor(self._cores)
