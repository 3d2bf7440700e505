"""Runs the tracker: its connections, its clock, and the process's ports, limits and signals."""

import asyncio
import contextlib
import gc
import resource
import signal
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any

from tunefarm.farm import events, net, wire
from tunefarm.farm.tls import Folder, client_context, explain
from tunefarm.farm.tracker.leases import Device, Policy
from tunefarm.farm.tracker.peer import Peer
from tunefarm.farm.tracker.registry import Registry

MAX_CONNECTIONS = 16_384
_TICK_SECONDS = 0.25
_PROBE_SECONDS = 5.0
_SPARE_DESCRIPTORS = 256


class Tracker(Registry):
    """Accepts peers, runs the ledger's clock, and probes devices that were set aside."""

    def __init__(
        self,
        *,
        tls: Folder | None = None,
        policy: Policy | None = None,
        max_connections: int = MAX_CONNECTIONS,
    ) -> None:
        super().__init__(tls, policy)
        self._probe_tls = client_context(tls)
        self._max_connections = max_connections

    async def serve(self, listener: socket.socket, own_user_only: bool = False) -> None:
        """Serves until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(
                net.accept_forever(listener, self._max_connections, self._attend, own_user_only)
            )
            while True:
                before = time.monotonic()
                await asyncio.sleep(_TICK_SECONDS)
                # After a stall of our own, read what has piled up before judging anyone silent.
                if time.monotonic() - before < self.ledger.policy.silence_seconds / 2:
                    for device in self._tick(time.monotonic()):
                        tasks.create_task(self._probe(device))

    async def _attend(self, connection: socket.socket, host: str) -> None:
        peer = Peer(self, connection, host)
        try:
            await net.adopt(connection, peer, self.tls)
            await peer.closed
        except OSError as error:
            self.note_refusal(host, explain(error, tls=self.tls is not None))
        finally:
            peer.hang_up()

    def _tick(self, now: float) -> list[Device]:
        due = self.ledger.tick(now)
        for request in due.expired:
            request.owner.expired(request)
        for device in due.silenced:
            self.note_failure(device.key, device.address, self.ledger.why_set_aside(device))
        for peer, since in list(self.unfinished.items()):
            if now - since > wire.HANDSHAKE_SECONDS:
                peer.refuse(f"it took over {wire.HANDSHAKE_SECONDS:g} s to finish a message")
        return due.to_probe

    async def _probe(self, device: Device) -> None:
        answered = False
        with contextlib.suppress(OSError, EOFError, ValueError):
            await net.knock(device.host, device.port, self._probe_tls, _PROBE_SECONDS)
            answered = True
        events.event("device_readmitted" if answered else "probe_failed", device=device.address)
        now = time.monotonic()
        self.deliver(self.ledger.probed(device.address, answered, now), now)


def run_tracker(
    host: str,
    port: int,
    *,
    port_end: int | None = None,
    http_port: int | None = None,
    tls: Folder | None = None,
    insecure: bool = False,
    max_connections: int = MAX_CONNECTIONS,
    on_ready: Callable[[int, int | None], None],
) -> None:
    """Serves until SIGTERM or SIGINT. `on_ready` is told the tracker's port and the status page's."""
    tracker = Tracker(tls=tls, max_connections=_connections_allowed(max_connections))
    secured = insecure or tls is not None
    listener = net.listen(host, port, port_end, secured=secured)
    page = None if http_port is None else net.listen(host, http_port, None, secured=secured)
    services: list[Coroutine[Any, Any, None]] = [tracker.serve(listener, own_user_only=not secured)]
    if page is not None:
        from tunefarm.farm.tracker.web import serve_status  # aiohttp doubles the start-up time.

        services.append(serve_status(tracker, page))

    async def serve() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(service) for service in services]
            ports = listener.getsockname()[1], None if page is None else page.getsockname()[1]
            events.event("tracker_started", host=host, port=ports[0], http_port=ports[1], tls=tls is not None)
            on_ready(*ports)
            await stop.wait()
            events.event("tracker_stopping")
            tracker.stopping = True
            for task in tasks:
                task.cancel()

    gc.freeze()
    gc.set_threshold(50_000)  # Requests come and go by the thousand, and form no cycles.
    asyncio.run(serve())


def _connections_allowed(wanted: int) -> int:
    """Raises the limit on open files as far as needed and permitted."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + _SPARE_DESCRIPTORS
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    with contextlib.suppress(ValueError, OSError):
        raised = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    if soft >= needed:
        return wanted
    allowed = max(soft - _SPARE_DESCRIPTORS, soft // 2)
    events.warning("connections_limited", limit=allowed, reason="the limit on open files (ulimit -n)")
    return allowed
