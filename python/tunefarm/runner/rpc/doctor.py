"""A real round trip to each of a farm's devices, which names the hop that fails."""

import asyncio
import time

import msgspec

from tunefarm.farm import net
from tunefarm.farm.address import format_address, parse_address
from tunefarm.farm.client import Lease, TrackerClient
from tunefarm.farm.status import DeviceStatus
from tunefarm.farm.tls import Folder, client_context, explain
from tunefarm.pool import Worker
from tunefarm.runner.rpc import client
from tunefarm.runner.rpc.failures import DeviceLost
from tunefarm.runner.rpc.link import Link, new_worker
from tunefarm.support.errors import SetupError, unknown_name

_KNOCK_SECONDS = 5.0
_LEASE_SECONDS = 4.0
_SESSION_SECONDS = 30.0


class RoundTrip(msgspec.Struct, frozen=True):
    """`hop` is where it stopped: tracker, registration, network, lease or session. None if it got through."""

    key: str
    address: str
    hop: str | None
    message: str
    seconds: float = 0.0

    @property
    def ok(self) -> bool:
        return self.hop is None


def round_trips(host: str, port: int, key: str | None = None, tls: Folder | None = None) -> list[RoundTrip]:
    """One outcome for each device under `key`, or under any key; a single failure if there are none."""
    address = format_address(host, port)
    with TrackerClient(host, port, tls=tls) as tracker, new_worker() as worker:
        try:
            known = tracker.status().devices
            if not (devices := [device for device in known if key in (None, device.key)]):
                keys = {each.key for each in known}
                problem = unknown_name("device key", key, keys) if key and keys else "No devices."
                fix = f"Start one with: tunefarm device --tracker {address} --key {key or 'KEY'}"
                return [RoundTrip(key or "", address, "registration", f"{problem} {fix}")]
            outcomes: dict[tuple[str, str], RoundTrip] = {}
            for name in dict.fromkeys(device.key for device in devices):
                _visit(tracker, worker, [each for each in devices if each.key == name], tls, outcomes)
        except SetupError as error:
            return [RoundTrip(key or "", address, "tracker", str(error))]
    return [outcomes.get((each.key, each.address)) or _not_leased(each, tls) for each in devices]


def _visit(
    tracker: TrackerClient,
    worker: Worker,
    devices: list[DeviceStatus],
    tls: Folder | None,
    outcomes: dict[tuple[str, str], RoundTrip],
) -> None:
    """Free devices are granted oldest first, so leasing again and again goes round them all."""
    key, unseen = devices[0].key, {each.address for each in devices if each.state != "set_aside"}
    for _ in range(3 * len(devices)):
        worker.call(client.ready)
        if not unseen or (lease := tracker.lease(key, wait_seconds=_LEASE_SECONDS, client="doctor")) is None:
            return
        unseen.discard(lease.address)
        outcomes[key, lease.address] = _round_trip(worker, key, lease, tls)


def _round_trip(worker: Worker, key: str, lease: Lease, tls: Folder | None) -> RoundTrip:
    began = time.monotonic()
    try:
        link = Link(worker, lease, _SESSION_SECONDS, tls)
        device = link.describe()
    except (DeviceLost, SetupError) as error:
        worker.kill()
        advice = (
            ""
            if isinstance(error, SetupError)
            else " See the device's log, and that it runs this TVM release."
        )
        broken = RoundTrip(key, lease.address, "session", f"No session: {str(error).rstrip('.')}.{advice}")
        return _unreachable(key, lease.address, tls) or broken
    worker.kill()
    server = "stock server" if link.is_stock else f"TVM {device.tvm}"
    about = ", ".join(filter(None, [device.machine, device.cpu, server]))
    return RoundTrip(key, lease.address, None, about, time.monotonic() - began)


def _not_leased(device: DeviceStatus, tls: Folder | None) -> RoundTrip:
    why = (
        f"It is set aside: {device.reason}."
        if device.reason
        else "It stayed busy; try again when it is free."
    )
    # A busy stock server answers no knock, which would read as a broken network.
    knocked = device.reason or device.about not in ("", "stock server")
    unreachable = _unreachable(device.key, device.address, tls) if knocked else None
    return unreachable or RoundTrip(device.key, device.address, "lease", why)


def _unreachable(key: str, address: str, tls: Folder | None) -> RoundTrip | None:
    try:
        asyncio.run(net.knock(*parse_address(address), client_context(tls), _KNOCK_SECONDS))
    except (OSError, EOFError, ValueError) as error:
        message = (
            f"The tracker lists it, but from here {explain(error, tls=tls is not None)}. "
            "Check that it runs, its --host and --custom-addr, and any firewall."
        )
        return RoundTrip(key, address, "network", message)
    return None
