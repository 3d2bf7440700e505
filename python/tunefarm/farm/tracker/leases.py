"""Who gets which device. Plain logic that is told the time and does no I/O.

Invariants:
- A grant uses up the device's offer, so a device is granted again only after it has offered itself again.
- No request waits while a device of its key, which it does not avoid, is free.
- A request ends exactly once: granted, expired or cancelled.
- Higher priorities go first and equal ones take turns by client, except that a request that has waited
  `Policy.overdue_seconds` goes ahead of all younger ones. So none starves.
"""

import math
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from tunefarm.farm.address import format_address
from tunefarm.farm.wire import Demand

_FORMER_KEYS = 256
_MAX_HEALTH_RECORDS = 20_000


@dataclass(frozen=True)
class Policy:
    turn_seconds: float = 2.0  # How long a holder may keep a device that its equal wants.
    overdue_seconds: float = 120.0
    silence_seconds: float = 6.0
    lease_seconds: float = 3600.0  # For devices that send no heartbeat; the others end leases themselves.
    strikes: int = 3  # Failures in a row that set a device aside.
    first_rest_seconds: float = 5.0
    longest_rest_seconds: float = 300.0


class State(StrEnum):
    FREE = "free"
    BUSY = "busy"
    DRAINING = "draining"
    SET_ASIDE = "set_aside"


class Pulse(StrEnum):
    """When a device can be expected to speak, and so what its silence means."""

    NEVER = "never"  # The Android app, or a device that has not shown its habit yet.
    WHEN_IDLE = "when_idle"  # The stock Python and C++ servers.
    ALWAYS = "always"


@dataclass(eq=False, slots=True)
class Request:
    key: str
    priority: float
    client: str
    arrived: float
    deadline: float = math.inf
    owner: Any = None  # The caller's, to know whom to answer.
    avoid: frozenset[str] = frozenset()  # Addresses.


@dataclass(eq=False, slots=True)
class Device:
    key: str
    host: str
    port: int
    address: str
    heard: float
    since: float  # When it last went on offer or on lease.
    pulse: Pulse = Pulse.NEVER
    matchkey: str | None = None
    holder: Request | None = None
    draining: bool = False
    silent: bool = False
    trouble: str = ""  # How the control that it runs for itself fails.
    leases: int = 0
    measured: int = 0


@dataclass(slots=True)
class _Health:
    """Kept by address, so that a device cannot shed its record by reconnecting."""

    strikes: int = 0
    rest_seconds: float = 0.0
    probe_at: float | None = None  # Set while it is set aside; infinite during a probe.
    reason: str = ""
    failed_control: bool = False


_HEALTHY = _Health()


class Grant(NamedTuple):
    request: Request
    device: Device
    matchkey: str


@dataclass
class Due:
    """What the passing of time asks of the caller."""

    expired: list[Request] = field(default_factory=list)
    silenced: list[Device] = field(default_factory=list)
    to_probe: list[Device] = field(default_factory=list)


class _Turns(OrderedDict[str, OrderedDict[Request, None]]):
    """The requests of one priority, by client. The first client is served next."""

    def __missing__(self, client: str) -> OrderedDict[Request, None]:
        self[client] = OrderedDict()
        return self[client]


class _Queue:
    """One key's devices and requests. The ordered dicts serve as queues with cheap removal."""

    def __init__(self) -> None:
        self.devices: dict[Device, None] = {}
        self.free: OrderedDict[Device, None] = OrderedDict()
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.turns: defaultdict[float, _Turns] = defaultdict(_Turns)

    def add(self, request: Request) -> None:
        self.waiting[request] = None
        self.turns[request.priority][request.client][request] = None

    def remove(self, request: Request, *, served: bool) -> None:
        del self.waiting[request]
        clients = self.turns[request.priority]
        del clients[request.client][request]
        if not clients[request.client]:
            del clients[request.client]
            if not clients:
                del self.turns[request.priority]
        elif served:
            clients.move_to_end(request.client)

    def next(self, address: str, overdue_before: float) -> Request | None:
        """Whose turn it is, among those that would take the device at `address`."""
        oldest = next((each for each in self.waiting if address not in each.avoid), None)
        if oldest is None or oldest.arrived <= overdue_before:
            return oldest
        return next(
            request
            for priority in sorted(self.turns, reverse=True)
            for requests in self.turns[priority].values()
            for request in requests
            if address not in request.avoid
        )


class Ledger:
    """Every device and waiting request. A method that can free a device returns the grants to deliver."""

    def __init__(self, policy: Policy | None = None) -> None:
        self.policy = policy or Policy()
        self._queues: dict[str, _Queue] = {}
        self.former_keys: OrderedDict[str, None] = OrderedDict()  # Of devices that have left; the latest.
        self._at: dict[str, list[Device]] = {}  # A proxy has many devices at one address.
        self._health: OrderedDict[str, _Health] = OrderedDict()

    # Devices

    def join(self, key: str, host: str, port: int, now: float) -> Device:
        device = Device(key, host, port, format_address(host, port), heard=now, since=now)
        self._queue(key).devices[device] = None
        self._at.setdefault(device.address, []).append(device)
        return device

    def leave(self, device: Device) -> None:
        queue = self._queues[device.key]
        del queue.devices[device]
        queue.free.pop(device, None)
        self._at[device.address].remove(device)
        if not self._at[device.address]:
            del self._at[device.address]
        self._forget_if_unused(device.key)
        self.former_keys[device.key] = None
        if len(self.former_keys) > _FORMER_KEYS:
            self.former_keys.popitem(last=False)

    def offer(self, device: Device, matchkey: str, now: float) -> list[Grant]:
        """The device is ready for a client. This is also the only sign that a lease has ended."""
        device.matchkey = matchkey
        device.holder = None
        device.heard = device.since = now
        device.silent = False
        return self._refile(device, now)

    def hear(self, device: Device, now: float, *, draining: bool = False, trouble: str = "") -> list[Grant]:
        device.heard = now
        if not device.silent and (device.draining, device.trouble) == (draining, trouble):
            return []
        device.silent = False
        device.draining, device.trouble = draining, trouble
        return self._refile(device, now)

    # Requests

    def request(self, request: Request) -> list[Grant]:
        queue = self._queue(request.key)
        for device in queue.free:
            if device.address not in request.avoid:
                return [self._grant(queue, request, device, request.arrived)]
        queue.add(request)
        return []

    def cancel(self, request: Request) -> None:
        queue = self._queues.get(request.key)
        if queue is not None and request in queue.waiting:
            queue.remove(request, served=False)
            self._forget_if_unused(request.key)

    def demand(self, device: Device, now: float) -> Demand:
        """Whether the device's holder should give it back. Its own further requests do not count."""
        queue, holder = self._queues[device.key], device.holder
        if not queue.waiting:
            return Demand.NONE
        turn_is_over = now - device.since >= self.policy.turn_seconds
        if holder is None:  # Leased before this tracker started.
            return Demand.URGENT if turn_is_over else Demand.WAITING
        rivals = [
            priority
            for priority, clients in queue.turns.items()
            if any(
                client != holder.client and device.address not in next(iter(requests)).avoid
                for client, requests in clients.items()
            )
        ]
        if not rivals:
            return Demand.NONE
        overdue = now - next(iter(queue.waiting)).arrived >= self.policy.overdue_seconds
        if max(rivals) > holder.priority or (turn_is_over and (overdue or max(rivals) == holder.priority)):
            return Demand.URGENT
        return Demand.WAITING

    # Health

    def succeeded(self, address: str) -> None:
        health = self._health.get(address)
        if health is not None and health.probe_at is None:
            del self._health[address]

    def failed(self, address: str, reason: str, now: float, *, control: bool = False) -> bool:
        """Counts a failure. True if it sets the device aside."""
        health = self._health.setdefault(address, _Health())
        self._health.move_to_end(address)
        if len(self._health) > _MAX_HEALTH_RECORDS:
            self._drop_oldest_health()
        health.strikes += 1
        if (health.strikes < self.policy.strikes and not control) or health.probe_at is not None:
            return False
        health.reason, health.failed_control = reason, control
        self._rest(health, now)
        for device in self.at(address):
            self._queues[device.key].free.pop(device, None)
        return True

    def probed(self, address: str, answered: bool, now: float) -> list[Grant]:
        """A readmitted device keeps its strikes until it succeeds, so one more failure rests it again."""
        health = self._health.get(address)
        if health is None or health.probe_at is None:
            return []
        if not answered:
            self._rest(health, now)
            return []
        health.probe_at = None
        return [grant for device in self.at(address) for grant in self._refile(device, now)]

    def tick(self, now: float) -> Due:
        due = Due()
        for queue in self._queues.values():
            due.expired += [request for request in queue.waiting if request.deadline <= now]
            for device in queue.devices:
                if not device.silent and now - device.heard > self._allowed_silence(device):
                    device.silent = True
                    queue.free.pop(device, None)
                    due.silenced.append(device)
        for request in due.expired:
            self.cancel(request)
        for address, health in self._health.items():
            if health.probe_at is not None and health.probe_at <= now:
                # A stock server answers nobody while it is in a session.
                idle = [device for device in self.at(address) if device.matchkey is not None]
                if idle:
                    health.probe_at = math.inf
                    due.to_probe.append(idle[0])
        return due

    # Views

    def at(self, address: str) -> list[Device]:
        return list(self._at.get(address, ()))

    def devices(self) -> list[Device]:
        return [device for queue in self._queues.values() for device in queue.devices]

    def queues(self) -> dict[str, dict[str, int]]:
        return {
            key: {"total": len(queue.devices), "free": len(queue.free), "pending": len(queue.waiting)}
            for key, queue in self._queues.items()
        }

    def state(self, device: Device) -> State:
        if self.why_set_aside(device):
            return State.SET_ASIDE
        if device.draining:
            return State.DRAINING
        return State.BUSY if device.matchkey is None else State.FREE

    def why_set_aside(self, device: Device) -> str:
        if device.silent:
            on_lease = device.matchkey is None and device.pulse is not Pulse.ALWAYS
            return "its lease ran out" if on_lease else "it went silent"
        health = self._health.get(device.address, _HEALTHY)
        if self.fails_control(device):
            return f"it fails its control: {device.trouble or health.reason}"
        return "" if health.probe_at is None else f"{health.strikes} failures in a row: {health.reason}"

    def fails_control(self, device: Device) -> bool:
        health = self._health.get(device.address)
        return bool(device.trouble or (health and health.failed_control and health.probe_at is not None))

    # Internals

    def _queue(self, key: str) -> _Queue:
        return self._queues.get(key) or self._queues.setdefault(key, _Queue())

    def _forget_if_unused(self, key: str) -> None:
        if not (self._queues[key].devices or self._queues[key].waiting):
            del self._queues[key]

    def _drop_oldest_health(self) -> None:
        # Only a record whose device has left can go without stranding that device.
        gone = next((address for address in self._health if address not in self._at), None)
        if gone is not None:
            del self._health[gone]

    def _refile(self, device: Device, now: float) -> list[Grant]:
        queue = self._queues[device.key]
        if device.matchkey is None or device.draining or self.why_set_aside(device):
            queue.free.pop(device, None)
            return []
        queue.free[device] = None
        if (request := queue.next(device.address, now - self.policy.overdue_seconds)) is None:
            return []
        queue.remove(request, served=True)
        return [self._grant(queue, request, device, now)]

    def _grant(self, queue: _Queue, request: Request, device: Device, now: float) -> Grant:
        del queue.free[device]
        matchkey, device.matchkey = device.matchkey, None
        assert matchkey is not None
        device.holder = request
        device.since = now
        device.leases += 1
        if device.pulse is not Pulse.ALWAYS:
            device.heard = now  # Its allowed silence now runs from the grant.
        return Grant(request, device, matchkey)

    def _rest(self, health: _Health, now: float) -> None:
        doubled = max(2 * health.rest_seconds, self.policy.first_rest_seconds)
        health.rest_seconds = min(doubled, self.policy.longest_rest_seconds)
        health.probe_at = now + health.rest_seconds

    def _allowed_silence(self, device: Device) -> float:
        if device.pulse is Pulse.ALWAYS:
            return self.policy.silence_seconds
        if device.matchkey is None:
            return self.policy.lease_seconds
        return self.policy.silence_seconds if device.pulse is Pulse.WHEN_IDLE else math.inf
