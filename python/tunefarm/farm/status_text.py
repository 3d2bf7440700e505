"""A farm's status as text for a terminal."""

from datetime import datetime

from tunefarm.farm.status import FarmStatus
from tunefarm.support.text import table

_FAILURES_SHOWN = 10


def describe(farm: FarmStatus, address: str) -> str:
    heading = f"Tracker {address} ({farm.tracker})"
    if farm.measured_per_minute is not None:
        heading += (
            f": {farm.measured_per_minute:,} candidates, {farm.leases_per_minute:,} leases in the last minute"
        )
    parts = [heading]
    if farm.devices:
        devices = [
            (d.key, d.address, d.state.replace("_", " "), d.holder or "-", d.measured, d.reason or d.about)
            for d in farm.devices
        ]
        parts.append(table(("KEY", "ADDRESS", "STATE", "HOLDER", "MEASURED", "NOTES"), devices))
    else:
        parts.append(f"No devices. Start one with: tunefarm device --tracker {address} --key KEY")
    if farm.queues:
        queues = [(key, queue.total, queue.free, queue.pending) for key, queue in farm.queues.items()]
        parts.append(table(("QUEUE", "DEVICES", "FREE", "WAITING"), queues))
    if farm.failures:
        failures = [
            (f"{datetime.fromtimestamp(failure.time):%b %d %H:%M:%S}", failure.address, failure.reason)
            for failure in farm.failures[:_FAILURES_SHOWN]
        ]
        parts.append(table(("FAILED AT", "DEVICE", "WHAT HAPPENED"), failures))
    return "\n\n".join(parts)
