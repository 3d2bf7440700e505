"""A snapshot of a farm, as `tunefarm status` and the status page show it."""

from collections import Counter, deque
from typing import Any

import msgspec

from tunefarm.farm.address import format_address

STATUS_VERSION = 1


class DeviceStatus(msgspec.Struct, kw_only=True):
    key: str
    state: str  # free, busy, draining or set_aside; unknown where a stock tracker cannot tell.
    address: str
    holder: str | None = None
    seconds: float | None = None  # Since it last went on offer or on lease.
    leases: int = 0
    measured: int = 0
    reason: str = ""  # Why it is set aside.
    about: str = ""
    failed_control: bool = False  # It answers, and is set aside because it cannot run good code.


class QueueStatus(msgspec.Struct):
    total: int
    free: int
    pending: int


class Failure(msgspec.Struct):
    time: float
    key: str
    address: str
    reason: str


class FarmStatus(msgspec.Struct, kw_only=True):
    version: int = STATUS_VERSION
    tracker: str  # "tunefarm RELEASE", or "stock".
    devices: list[DeviceStatus]
    queues: dict[str, QueueStatus]
    uptime_seconds: float | None = None
    leases_per_minute: int | None = None
    measured_per_minute: int | None = None
    failures: list[Failure] = []  # Newest first.

    @classmethod
    def of_summary(cls, summary: dict[str, Any]) -> "FarmStatus":
        """What a stock tracker's SUMMARY reveals. It counts free devices but does not say which they are."""
        records = [(str(info["key"]).partition(":")[2], info["addr"]) for info in summary["server_info"]]
        totals = Counter(key for key, _ in records)
        queues = {key: QueueStatus(total, 0, 0) for key, total in totals.items()}
        for key, counts in summary["queue_info"].items():
            free, pending = int(counts["free"]), int(counts["pending"])
            if totals[key] or free or pending:
                queues[key] = QueueStatus(max(totals[key], free), free, pending)

        def state(queue: QueueStatus) -> str:
            return "free" if queue.free == queue.total else "unknown" if queue.free else "busy"

        devices = [
            DeviceStatus(key=key, state=state(queues[key]), address=format_address(str(host), port))
            for key, (host, port) in records
        ]
        return cls(tracker="stock", devices=devices, queues=queues)


class Rate:
    """A running total, and how much of it fell in the last minute."""

    def __init__(self) -> None:
        self.total = 0
        self._seconds: deque[list[int]] = deque(maxlen=60)

    def add(self, count: int, now: float) -> None:
        self.total += count
        if self._seconds and self._seconds[-1][0] == int(now):
            self._seconds[-1][1] += count
        else:
            self._seconds.append([int(now), count])

    def last_minute(self, now: float) -> int:
        return sum(count for second, count in self._seconds if second > now - 60)
