"""One offered part of this machine, which admits one client at a time."""

import asyncio
import ipaddress
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any

from tunefarm.farm import events, net, wire
from tunefarm.farm.address import format_address
from tunefarm.farm.server.relay import Relay
from tunefarm.farm.server.settings import MAX_CONNECTIONS, DeviceSettings, Share
from tunefarm.farm.tls import explain, server_context
from tunefarm.protocol import description

_DEREGISTER_SECONDS = 1.0


class OfferedDevice:
    """One share of the machine, with its own port and its own place at the tracker."""

    def __init__(self, settings: DeviceSettings, share: Share) -> None:
        self.settings = settings
        self.share = share
        self._tls = server_context(settings.tls)
        secured = self._secured = settings.insecure or self._tls is not None
        self._listener = net.listen(settings.host, settings.port, settings.last_port, secured=secured)
        host, self.port = self._listener.getsockname()[:2]
        self.address = format_address(host, self.port)
        self.on_loopback = ipaddress.ip_address(host).is_loopback
        # None leaves it to the tracker, which takes the address that we dial from.
        self.advertised_host = settings.custom_addr or (
            None if ipaddress.ip_address(host).is_unspecified else host
        )
        self.about = _about(share)
        self.matchkey = None if settings.tracker else settings.key
        self.relay: Relay | None = None
        self.draining = False
        self.unreported = 0  # Candidates measured since the last heartbeat.
        self.changed = asyncio.Event()
        self._turn = asyncio.Lock()
        self._asked_to_drain = asyncio.Event()

    @property
    def available(self) -> bool:
        return self.relay is None and not self.draining

    @property
    def drained(self) -> bool:
        return self.relay is None and self.draining

    def new_matchkey(self) -> str:
        self.matchkey = f"{self.settings.key}:{secrets.token_hex(12)}"
        return self.matchkey

    def drain(self) -> None:
        """Takes no more clients and asks the present one to leave. A second call ends its session."""
        if self.relay is not None:
            self.relay.demand = wire.Demand.URGENT
            delay = 0 if self.draining else self.settings.drain_seconds
            asyncio.get_running_loop().call_later(delay, self.relay.evict)
        self.draining, self.matchkey = True, None
        self._asked_to_drain.set()
        self.changed.set()

    async def serve(self, register: Callable[[], Coroutine[Any, Any, None]] | None) -> None:
        """Returns once drained. `register` keeps it known to a tracker."""
        async with asyncio.TaskGroup() as group:
            accepting = net.accept_forever(self._listener, MAX_CONNECTIONS, self._attend, not self._secured)
            tasks = [group.create_task(accepting)]
            if register:
                tasks.append(group.create_task(register()))
            await self._asked_to_drain.wait()
            async with self._turn:
                await asyncio.wait(tasks, timeout=_DEREGISTER_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()

    async def _attend(self, connection: socket.socket, host: str) -> None:
        reader: asyncio.StreamReader = asyncio.StreamReader(limit=1 << 18)
        opened: list[asyncio.StreamWriter] = []
        protocol = asyncio.StreamReaderProtocol(reader, lambda _, writer: opened.append(writer))
        try:
            async with asyncio.timeout(wire.HANDSHAKE_SECONDS):
                await net.adopt(connection, protocol, self._tls)
                net.acknowledge_now(connection)
                size = wire.greeting_size(await reader.readexactly(8))
                matchkey, seconds = wire.parse_client_greeting(await reader.readexactly(size))
            if not await self._admit(matchkey, seconds, (reader, opened[0]), connection, host):
                opened[0].write(wire.WRONG_KEY)
                if matchkey != wire.KNOCK_KEY:
                    events.warning("peer_refused", peer=host, reason="its key is wrong or has expired")
        except (OSError, EOFError) as error:
            events.warning("peer_refused", peer=host, reason=explain(error, tls=self._tls is not None))
        finally:
            for writer in opened:
                writer.transport.abort()

    async def _admit(
        self,
        matchkey: str,
        seconds: float | None,
        client: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        connection: socket.socket,
        host: str,
    ) -> bool:
        if self.matchkey is None or not secrets.compare_digest(matchkey.encode(), self.matchkey.encode()):
            return False
        if self.settings.tracker:
            self.matchkey = None
        async with self._turn:  # With no tracker to queue them, clients wait here.
            if self.draining:
                return False
            relay = self.relay = Relay(self.settings, client, connection, seconds, self._count)
            events.event("session_started", device=self.address, peer=host)
            try:
                client[1].write(wire.greeting(f"server:{self.settings.key}"))
                trouble = await relay.run(self.share)
            finally:
                self.relay = None
                self.changed.set()
        took = round(time.monotonic() - relay.began, 3)
        if trouble:
            events.warning("session_failed", device=self.address, peer=host, seconds=took, reason=trouble)
            await relay.explain(trouble)
        else:
            events.event("session_ended", device=self.address, peer=host, seconds=took)
        return True

    def _count(self, measured: int) -> None:
        self.unreported = min(self.unreported + measured, 1 << 30)


def _about(share: Share) -> str:
    here = description.describe(share.cores)
    first, last = share.cores[0], share.cores[-1]
    cores = f"cores {first}-{last}" if last - first + 1 == len(share.cores) else f"{len(share.cores)} cores"
    gpu = "" if share.gpu is None else f", GPU {share.gpu}"
    return f"{here.host}, {here.machine}, {f'core {first}' if first == last else cores}{gpu}, TVM {here.tvm}"
