"""Relays one client's packets to its session process, within limits of size and time."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable

import msgspec

from tunefarm.farm import net, wire
from tunefarm.farm.server.processes import SessionProcess
from tunefarm.farm.server.settings import DeviceSettings, Share
from tunefarm.farm.wire import Demand
from tunefarm.tvm_api.rpc import error_packet

_CHUNK_BYTES = 1 << 18
_PACKET_OVERHEAD_BYTES = 4096
STALLED_UPLOAD_SECONDS = 30.0
_TICK_SECONDS = 0.25
_STALL_SECONDS = 0.75
_LINGER_SECONDS = 2.0


class _Ended(Exception):
    """The session is over. The text, if any, is raised in the client."""


class Relay:
    """The server stays between client and session, so it sees at once when either goes away."""

    def __init__(
        self,
        settings: DeviceSettings,
        client: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        connection: socket.socket,
        seconds: float | None,
        on_measured: Callable[[int], None],
    ) -> None:
        self.demand = Demand.NONE
        self.began = self._ticked = time.monotonic()
        self._settings = settings
        self._reader, self._writer = client
        self._connection = connection
        self._on_measured = on_measured
        self._asked_until = self.began + (seconds or settings.max_lease_seconds)
        self._evicted = self._stalled = self._mid_reply = False

    def evict(self) -> None:
        self._evicted = True

    async def run(self, share: Share) -> str:
        """Serves the client. Gives what went wrong, or nothing if it simply left."""
        session = SessionProcess(share, self._settings.max_upload_bytes)
        reader, writer = await asyncio.open_unix_connection(sock=session.stream, limit=_CHUNK_BYTES)
        trouble = ""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._relay_requests(writer))
                tasks.create_task(self._relay_replies(reader))
                tasks.create_task(self._renew(session.control))
                tasks.create_task(self._watch_the_clock())
        except* (_Ended, OSError, EOFError) as group:
            trouble = next((str(each) for each in group.exceptions if isinstance(each, _Ended)), "")
        finally:
            writer.transport.abort()
            death = await session.end()
        return trouble or (f"RuntimeError: The session's process on the device was {death}." if death else "")

    async def explain(self, trouble: str) -> None:
        """Raises `trouble` in the client. Closing on unread data would reset it away, so read on a while."""
        if self._mid_reply:
            return
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_LINGER_SECONDS):
                self._writer.write(error_packet(trouble))
                while await self._reader.read(_CHUNK_BYTES):
                    pass

    async def _relay_requests(self, session: asyncio.StreamWriter) -> None:
        limit = self._settings.max_upload_bytes
        while True:
            head = await self._reader.readexactly(wire.PACKET_LENGTH.size)
            (left,) = wire.PACKET_LENGTH.unpack(head)
            if left > limit + _PACKET_OVERHEAD_BYTES:
                raise _Ended(
                    f"ValueError: A message of {left:,} bytes is over the limit of {limit >> 20} MiB. "
                    "Raise the device's --max-upload-mib."
                )
            while left:
                try:
                    async with asyncio.timeout(STALLED_UPLOAD_SECONDS):
                        chunk = await _some(self._reader, left)
                except TimeoutError:
                    raise _Ended(
                        f"TimeoutError: An upload stalled for {STALLED_UPLOAD_SECONDS:g} s."
                    ) from None
                left -= len(chunk)
                if left:
                    net.acknowledge_now(self._connection)
                session.write(head + chunk)
                head = b""
                await session.drain()

    async def _relay_replies(self, session: asyncio.StreamReader) -> None:
        while True:
            head = await session.readexactly(wire.PACKET_LENGTH.size)
            (left,) = wire.PACKET_LENGTH.unpack(head)
            self._writer.write(head * (not left))
            while left:
                chunk = await _some(session, left)
                left -= len(chunk)
                self._writer.write(head + chunk)
                head, self._mid_reply = b"", left > 0
                await self._writer.drain()

    async def _renew(self, control: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while message := await loop.sock_recv(control, wire.MAX_GREETING_BYTES):
            try:
                renewal = msgspec.json.decode(message, type=wire.Renewal)
            except msgspec.DecodeError:
                raise _Ended("ValueError: The session sent a malformed renewal.") from None
            now = self._tick()
            self._asked_until = now + renewal.seconds
            self._on_measured(renewal.measured)
            # Leave half of the longest lease for the request that may follow.
            ageing = now - self.began > self._settings.max_lease_seconds / 2
            reply = wire.Renewed(Demand.URGENT if ageing else self.demand, self._stalled)
            self._stalled = False
            await loop.sock_sendall(control, msgspec.json.encode(reply))

    async def _watch_the_clock(self) -> None:
        longest = self._settings.max_lease_seconds
        while not self._evicted:
            now = self._tick()
            if now - self.began >= longest:
                raise _Ended(
                    f"RPCSessionTimeoutError: The session passed the device's limit of {longest:g} s. "
                    "Raise its --max-lease."
                )
            if now >= self._asked_until:
                raise _Ended(
                    f"RPCSessionTimeoutError: The session passed its limit of "
                    f"{self._asked_until - self.began:.3g} s. Raise the client's session_timeout."
                )
            await asyncio.sleep(min(_TICK_SECONDS, self._asked_until - now))
        raise _Ended("RuntimeError: The device was shut down during the session.")

    def _tick(self) -> float:
        now = time.monotonic()
        self._stalled |= now - self._ticked > _STALL_SECONDS
        self._ticked = now
        return now


async def _some(reader: asyncio.StreamReader, most: int) -> bytes:
    if not (chunk := await reader.read(min(most, _CHUNK_BYTES))):
        raise EOFError
    return chunk
