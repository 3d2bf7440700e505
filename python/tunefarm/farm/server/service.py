"""Runs the device server as a process."""

import asyncio
import contextlib
import gc
import signal
from collections.abc import Callable

from tunefarm.farm import events
from tunefarm.farm.server import processes
from tunefarm.farm.server.device import OfferedDevice
from tunefarm.farm.server.registration import Registration
from tunefarm.farm.server.settings import DeviceSettings


def run_devices(settings: DeviceSettings, on_ready: Callable[[list[OfferedDevice]], None]) -> None:
    """Serves until SIGTERM or SIGINT has drained every share."""
    devices = [OfferedDevice(settings, share) for share in settings.shares]
    processes.prepare(settings.libraries)

    def drain() -> None:
        events.event("draining")
        for device in devices:
            device.drain()

    async def serve() -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, drain)
        for device in devices:
            events.event("device_started", key=settings.key, device=device.address, about=device.about)
        on_ready(devices)
        tracker = settings.tracker
        await asyncio.gather(
            *(device.serve(Registration(device, tracker).maintain if tracker else None) for device in devices)
        )

    gc.freeze()
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve())
    events.event("device_stopped")
