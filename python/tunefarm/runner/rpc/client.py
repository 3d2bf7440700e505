"""TVM's native RPC client, as functions to call in a worker: it has no deadline, so it must be killable."""

import asyncio
import contextlib
import os
import socket
import ssl
import threading
import time
from typing import Any

import msgspec

from tunefarm._version import __version__
from tunefarm.farm import net, wire
from tunefarm.farm.address import LOOPBACK
from tunefarm.farm.client import Lease
from tunefarm.farm.tls import Folder, client_context, explain
from tunefarm.pool.channel import Channel
from tunefarm.protocol.client import PIECE_BYTES
from tunefarm.runner.rpc.stock import StockDevice
from tunefarm.support.errors import SetupError
from tunefarm.tvm_api import rpc

UNRESPONSIVE_EXIT_CODE = 75
CONNECT_SECONDS = 10.0
IDLE_SECONDS = 30.0  # How long a device keeps the session of a host that has stopped speaking.
_KNOCK_AFTER_SECONDS = 2.0
_KNOCK_SECONDS = 6.0


class _Connection:
    def __init__(self, lease: Lease, seconds: int, tls: Folder | None) -> None:
        self._lease, self._tls = lease, client_context(tls)
        self._asked_at: float | None = None
        self._renewed_until = 0.0
        host, port = (lease.host, lease.port) if self._tls is None else _tunnel(lease, self._tls)
        expires = time.monotonic() + seconds
        remote = rpc.Remote(host, port, lease.matchkey, seconds)
        self._remote, self._channel = remote, Channel(_native_socket(port))  # Dropping it would hang up.
        self._stock: StockDevice | None = None
        if remote.has(wire.STREAM_FUNCTION):
            remote.function(wire.STREAM_FUNCTION)()
            self._exchange(wire.GOODBYE)
            threading.Thread(target=self._watch, daemon=True).start()
        elif remote.has(wire.OLD_DEVICES_FUNCTION):
            raise SetupError(
                f"The device at {lease.address} runs an older release of tunefarm. "
                f"Upgrade it to {__version__}."
            )
        else:
            self._stock = StockDevice(remote, lease.address, expires)

    @property
    def is_stock(self) -> bool:
        return self._stock is not None

    def ask(self, message: bytes, seconds: float) -> bytes:
        if self._stock:
            return self._stock.handle(message)
        self._asked_at = time.monotonic()
        try:
            # The pieces of a blob follow so closely that one renewal serves many.
            if (
                len(message) < PIECE_BYTES
                or self._asked_at + seconds + IDLE_SECONDS - 1 > self._renewed_until
            ):
                self.renew(0, seconds + IDLE_SECONDS)
            return self._exchange(wire.REQUEST + message)
        finally:
            self._asked_at = None

    def renew(self, measured: int, seconds: float = IDLE_SECONDS) -> wire.Renewed:
        self._renewed_until = time.monotonic() + seconds
        reply = self._exchange(wire.RENEWAL + msgspec.json.encode(wire.Renewal(seconds, measured)))
        return msgspec.json.decode(reply, type=wire.Renewed)

    def _exchange(self, message: bytes) -> bytes:
        self._channel.send(message)
        reply = self._channel.receive()
        if text := rpc.error_in(reply):  # The server's last words.
            raise ConnectionError(text)
        return reply

    def _watch(self) -> None:
        """Our server answers a knock even while busy, which tells a long measurement from a frozen board."""
        while True:
            time.sleep(_KNOCK_AFTER_SECONDS / 2)
            asked_at = self._asked_at
            if asked_at is not None and time.monotonic() - asked_at > _KNOCK_AFTER_SECONDS:
                try:
                    asyncio.run(net.knock(self._lease.host, self._lease.port, self._tls, _KNOCK_SECONDS))
                except TimeoutError:
                    if self._asked_at == asked_at:
                        os._exit(UNRESPONSIVE_EXIT_CODE)
                except (OSError, EOFError):
                    pass  # Its host is alive, so the session's own socket will tell.


_open: list[_Connection] = []  # At most one: the worker is ended to close it.


def connect(lease: Lease, seconds: int, tls: Folder | None) -> bool:
    """Opens the session. True if the device runs a stock server."""
    _open.append(_Connection(lease, seconds, tls))
    return _open[0].is_stock


def ask(message: bytes, seconds: float) -> bytes:
    return _open[0].ask(message, seconds)


def renew(measured: int) -> wire.Renewed:
    return _open[0].renew(measured)


def ready() -> None:
    """Returns once the worker has started."""


def _native_socket(port: int) -> socket.socket:
    """A copy of the native client's, with Nagle's algorithm off: that holds a message's tail for 40 ms."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            candidate = socket.socket(fileno=int(name))
            try:
                if candidate.family != socket.AF_UNIX and candidate.getpeername()[1] == port:
                    net.tune_socket(candidate)
                    return candidate.dup()
            finally:
                candidate.detach()
    raise ConnectionError("the connection has closed")


def _tunnel(lease: Lease, tls: ssl.SSLContext) -> tuple[str, int]:
    """A loopback port whose one connection is carried to the device under TLS."""
    loop = asyncio.new_event_loop()
    try:
        device = loop.run_until_complete(asyncio.open_connection(lease.host, lease.port, ssl=tls))
    except OSError as error:
        raise ConnectionError(explain(error, tls=True)) from None
    listener = socket.create_server((LOOPBACK, 0))
    listener.setblocking(False)

    async def pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, source: Any) -> None:
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 18):
                net.acknowledge_now(source)
                writer.write(data)
                await writer.drain()
        writer.close()

    async def relay() -> None:
        with listener:
            connection, _ = await loop.sock_accept(listener)
        net.tune_socket(connection)
        reader, writer = await asyncio.open_connection(sock=connection)
        remote = device[1].get_extra_info("socket")
        await asyncio.gather(pump(reader, device[1], connection), pump(device[0], writer, remote))

    port = listener.getsockname()[1]
    threading.Thread(target=loop.run_until_complete, args=(relay(),), daemon=True).start()
    return LOOPBACK, port
