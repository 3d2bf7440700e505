"""What the tracker knows: its ledger, its peers, and its counts of leases and failures."""

import ssl
import time
from collections import deque
from typing import Any, Protocol

from tunefarm._version import __version__
from tunefarm.farm import events, wire
from tunefarm.farm.status import DeviceStatus, Failure, FarmStatus, QueueStatus, Rate
from tunefarm.farm.tls import Folder, server_context
from tunefarm.farm.tracker.leases import Device, Grant, Ledger, Policy


class Connection(Protocol):
    """What the registry needs of a peer."""

    info: dict[str, Any]

    @property
    def is_server(self) -> bool: ...

    @property
    def about(self) -> str: ...

    def hang_up(self) -> None: ...

    def refuse(self, reason: str) -> None: ...


class Registry:
    """Holds nothing that devices and clients will not tell it again, so a tracker can restart at any time."""

    def __init__(self, tls: Folder | None, policy: Policy | None) -> None:
        self.ledger = Ledger(policy)
        self.peers: dict[Connection, None] = {}
        self.owners: dict[Device, Connection] = {}
        self.unfinished: dict[Connection, float] = {}  # Since when each has been in mid-message.
        self.leases, self.measured = Rate(), Rate()
        self.failure_count = self.refusal_count = 0
        self.stopping = False
        self.tls: ssl.SSLContext | None = server_context(tls)
        self._failures: deque[Failure] = deque(maxlen=50)
        self._started = time.monotonic()

    def deliver(self, grants: list[Grant], now: float) -> None:
        for grant in grants:
            self.leases.add(1, now)
            grant.request.owner.granted(grant)

    def count_measured(self, device: Device, count: int, now: float) -> None:
        device.measured += count
        self.measured.add(count, now)

    def report(self, report: wire.Report, now: float) -> None:
        device = next(iter(self.ledger.at(report.address)), None)
        if device is not None:
            self.count_measured(device, report.measured, now)
        if report.failure is None:
            self.ledger.succeeded(report.address)
            return
        reason = report.failure[: wire.MAX_REASON_CHARS]
        self.note_failure(device.key if device else "", report.address, reason)
        if self.ledger.failed(report.address, reason, now, control=report.failed_control):
            events.warning("device_set_aside", device=report.address, reason=reason)

    def note_failure(self, key: str, address: str, reason: str) -> None:
        self.failure_count += 1
        self._failures.appendleft(Failure(time.time(), key, address, reason))
        events.warning("device_failed", key=key, device=address, reason=reason)

    def note_refusal(self, host: str, reason: str) -> None:
        self.refusal_count += 1
        events.warning("peer_refused", peer=host, reason=reason[: wire.MAX_REASON_CHARS])

    def summary(self, *, brief: bool) -> dict[str, Any]:
        ours = {"version": wire.EXTENSION_VERSION, "release": __version__}
        if brief:
            return {wire.EXTENSION: ours}
        return {
            # Stock scripts look up a key after its last device has left.
            "queue_info": {key: {"free": 0, "pending": 0} for key in self.ledger.former_keys}
            | {
                key: {"free": queue["free"], "pending": queue["pending"]}
                for key, queue in self.ledger.queues().items()
            },
            "server_info": [peer.info for peer in self.peers if peer.is_server],
            wire.EXTENSION: ours,
        }

    def status(self) -> FarmStatus:
        now = time.monotonic()
        devices = [
            DeviceStatus(
                key=device.key,
                state=self.ledger.state(device),
                address=device.address,
                holder=device.holder.client if device.holder else None,
                seconds=round(now - device.since, 1),
                leases=device.leases,
                measured=device.measured,
                reason=self.ledger.why_set_aside(device),
                about=self.owners[device].about,
                failed_control=self.ledger.fails_control(device),
            )
            for device in sorted(self.ledger.devices(), key=lambda d: (d.key, d.host, d.port))
        ]
        return FarmStatus(
            tracker=f"tunefarm {__version__}",
            devices=devices,
            queues={key: QueueStatus(**counts) for key, counts in sorted(self.ledger.queues().items())},
            uptime_seconds=round(now - self._started, 1),
            leases_per_minute=self.leases.last_minute(now),
            measured_per_minute=self.measured.last_minute(now),
            failures=list(self._failures),
        )
