"""A blocking client of any tracker, ours or stock. Every call has a deadline."""

import socket
import ssl
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgspec

from tunefarm.farm import net, wire
from tunefarm.farm.address import format_address
from tunefarm.farm.status import FarmStatus
from tunefarm.farm.tls import TLS_HANG_UPS, Folder, client_context, explain
from tunefarm.farm.wire import Code, ProtocolError
from tunefarm.support.closing import Closable
from tunefarm.support.errors import SetupError

T = TypeVar("T")
_POLL_SECONDS = 0.05


class TrackerError(SetupError):
    """The tracker could not be reached, or stopped making sense."""


class Lease(NamedTuple):
    """The right to open one session on a device. It ends when that session does, or if none starts."""

    host: str
    port: int
    matchkey: str

    @property
    def address(self) -> str:
        return format_address(self.host, self.port)


def dial(host: str, port: int, tls: ssl.SSLContext | None, seconds: float) -> socket.socket:
    connection = socket.create_connection((host, port), seconds)
    net.tune_socket(connection)
    return connection if tls is None else tls.wrap_socket(connection)


class TrackerClient(Closable):
    """Connects on first use, and again after an error. For one thread at a time."""

    def __init__(self, host: str, port: int, *, tls: Folder | None = None, timeout: float = 10.0) -> None:
        self.address = format_address(host, port)
        self._target = (host, port)
        self._tls = client_context(tls)
        self._timeout = timeout
        self._socket: socket.socket | None = None
        self._extended = False

    def status(self) -> FarmStatus:
        def ask() -> FarmStatus:
            if self._extended:
                return msgspec.convert(self._ask([Code.STATUS])[1], FarmStatus)
            return FarmStatus.of_summary(self._ask([Code.SUMMARY])[1])

        return self._connected(ask)

    def lease(
        self,
        key: str,
        *,
        wait_seconds: float,
        priority: int = 1,
        client: str = "",
        cancelled: Callable[[], bool] = lambda: False,
        avoid: frozenset[str] = frozenset(),
    ) -> Lease | None:
        """A device, or None if none came in time or `cancelled()` turned true. Only ours heeds `avoid`."""

        def ask() -> Lease | None:
            message: list[object] = [Code.REQUEST, key, client, priority]
            if self._extended:
                message = [Code.LEASE, wire.LeaseRequest(key, priority, client, max(wait_seconds, 0), avoid)]
            try:
                # Ours expires the request itself, which cannot cross with a grant as hanging up can.
                reply = self._ask(message, wait_seconds + (1.0 if self._extended else 0.1), cancelled)
            except TimeoutError:
                self.close()  # Hanging up withdraws the request.
                return None
            return msgspec.convert(reply[1], Lease) if reply[0] == wire.SUCCESS else None

        return self._connected(ask)

    def report(
        self, address: str, *, failure: str | None = None, measured: int = 0, failed_control: bool = False
    ) -> None:
        """Tells the tracker how a device did. A stock tracker has no use for it."""
        report = wire.Report(address, failure and failure[:1000], measured, failed_control)
        self._connected(lambda: self._extended and self._ask([Code.REPORT, report]))

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def _connected(self, action: Callable[[], T]) -> T:
        try:
            if self._socket is not None:
                try:
                    return action()
                except (ConnectionError, *TLS_HANG_UPS):  # It may have restarted since the last call.
                    self.close()
            self._connect()
            return action()
        except BaseException as error:
            self.close()  # A reply may still be on its way, and would be taken for the next one.
            if isinstance(error, OSError):
                reason = explain(error, tls=self._tls is not None)
            elif isinstance(error, LookupError | TypeError | ValueError | msgspec.ValidationError):
                reason = f"its reply makes no sense ({error})"
            else:
                raise
            raise TrackerError(
                f"Cannot use the tracker at {self.address}: {reason}. "
                "Check the address, and that `tunefarm tracker` runs there."
            ) from None

    def _connect(self) -> None:
        self._socket = dial(*self._target, self._tls, self._timeout)
        self._socket.sendall(wire.TRACKER_MAGIC)
        echo, deadline = b"", time.monotonic() + self._timeout
        while len(echo) < 4:
            echo += self._receive(deadline, lambda: False)
        if echo != wire.TRACKER_MAGIC:
            raise ProtocolError("what answers there is not a tracker, or requires --tls")
        self._extended = wire.EXTENSION in self._ask([Code.SUMMARY, "brief"])[1]

    def _ask(
        self, message: object, seconds: float | None = None, cancelled: Callable[[], bool] = lambda: False
    ) -> Any:
        assert self._socket is not None
        deadline = time.monotonic() + (self._timeout if seconds is None else seconds)
        self._socket.settimeout(self._timeout)
        self._socket.sendall(wire.frame(message))
        data = bytearray()
        while True:
            data += self._receive(deadline, cancelled)
            reply, end = wire.unframe(data, 0, wire.MAX_REPLY_BYTES)
            if end:
                return reply
            net.acknowledge_now(self._socket)

    def _receive(self, deadline: float, cancelled: Callable[[], bool]) -> bytes:
        assert self._socket is not None
        self._socket.settimeout(_POLL_SECONDS)
        while True:
            try:
                data = self._socket.recv(1 << 16)
            except TimeoutError as error:
                if error.errno is not None:  # From the kernel: the link is dead.
                    raise ConnectionResetError from None
                if cancelled() or time.monotonic() > deadline:
                    raise
                continue
            if not data:
                raise ConnectionResetError
            if time.monotonic() > deadline + self._timeout:
                raise TimeoutError
            return data
