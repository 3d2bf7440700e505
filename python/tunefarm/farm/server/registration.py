"""A device's connection to its tracker, ours or stock. It reconnects whenever it is lost."""

import asyncio
import contextlib
import ipaddress
import random
import time
from typing import Any

import msgspec

from tunefarm.device.control import try_folder
from tunefarm.farm import events, net, wire
from tunefarm.farm.address import format_address
from tunefarm.farm.server.device import OfferedDevice
from tunefarm.farm.tls import client_context, explain
from tunefarm.farm.tracker.leases import Policy
from tunefarm.farm.wire import Code, Demand, ProtocolError
from tunefarm.pool import Scratch
from tunefarm.support.errors import SetupError
from tunefarm.support.surroundings import explained
from tunefarm.support.text import printable

CLAIM_SECONDS = 5.0  # How long a granted device waits for its client before it offers itself again.
_IDLE_BEAT_SECONDS = 1.0
_BUSY_BEAT_SECONDS = 0.5
_FIRST_REDIAL_SECONDS = 0.1
_LONGEST_REDIAL_SECONDS = 3.0


class Registration:
    def __init__(self, device: OfferedDevice, tracker: tuple[str, int]) -> None:
        self._device = device
        self._tracker = tracker
        self._tls = client_context(device.settings.tls)
        self._trouble = ""
        self._reader: asyncio.StreamReader
        self._writer: asyncio.StreamWriter

    async def maintain(self) -> None:
        """Returns once the device has drained and the tracker, if it can be reached, has been told."""
        device, address = self._device, format_address(*self._tracker)
        pause, last_reason = _FIRST_REDIAL_SECONDS, ""
        while not device.draining:
            try:
                async with asyncio.timeout(wire.HANDSHAKE_SECONDS):
                    self._reader, self._writer = await asyncio.open_connection(*self._tracker, ssl=self._tls)
                try:
                    extended = await self._introduce()
                    events.event("tracker_joined", tracker=address, device=device.address)
                    pause, last_reason = _FIRST_REDIAL_SECONDS, ""
                    await self._keep_up(extended)
                finally:
                    self._writer.transport.abort()
            except (OSError, EOFError, LookupError, TypeError, ValueError, msgspec.MsgspecError) as error:
                if (reason := explain(error, tls=self._tls is not None)) != last_reason:
                    events.warning("tracker_unreachable", tracker=address, reason=reason, retrying=True)
                    last_reason = reason
                await asyncio.sleep(
                    pause * random.uniform(0.5, 1)
                )  # So that a farm does not reconnect all at once.
                pause = min(2 * pause, _LONGEST_REDIAL_SECONDS)

    async def _introduce(self) -> bool:
        """Says who we are. True if the tracker knows our extensions."""
        device = self._device
        net.tune_socket(self._writer.get_extra_info("socket"))
        self._writer.write(wire.TRACKER_MAGIC)
        async with asyncio.timeout(wire.HANDSHAKE_SECONDS):
            if await self._reader.readexactly(4) != wire.TRACKER_MAGIC:
                raise ProtocolError("what answers there is not a tracker")
        extended = wire.EXTENSION in (await self._ask([Code.SUMMARY, "brief"]))[1]
        record = {
            "key": f"server:{device.settings.key}",
            "addr": [device.advertised_host, device.port],
            wire.EXTENSION: {"version": wire.EXTENSION_VERSION, "about": device.about},
        }
        await self._ask([Code.UPDATE_INFO, record])
        tracker_is_here = ipaddress.ip_address(self._writer.get_extra_info("peername")[0]).is_loopback
        if device.on_loopback and not tracker_is_here and not device.settings.custom_addr:
            events.warning("unreachable_by_others", device=device.address, fix="set --host, with --tls")
        return extended

    async def _keep_up(self, extended: bool) -> None:
        device = self._device
        offered: str | None = None  # A new connection makes a new offer: the old one may have been granted.
        seen_on_offer = 0.0
        while extended or not device.draining:  # Hanging up is how to withdraw from a stock tracker.
            device.changed.clear()
            unclaimed = time.monotonic() - seen_on_offer > CLAIM_SECONDS
            if device.available and (offered is None or offered != device.matchkey or unclaimed):
                offered = device.new_matchkey()
                await self._ask(
                    [Code.PUT, device.settings.key, [device.port, offered], device.advertised_host]
                )
                seen_on_offer = time.monotonic()
            leaving = device.drained
            if await (self._heartbeat() if extended else self._poll(offered)):
                seen_on_offer = time.monotonic()
            if leaving:
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_BUSY_BEAT_SECONDS if device.relay else _IDLE_BEAT_SECONDS):
                    await device.changed.wait()

    async def _heartbeat(self) -> bool:
        """True while the tracker still holds our offer."""
        device, relay = self._device, self._device.relay
        beat = wire.Heartbeat(device.draining, device.unreported, self._trouble)
        device.unreported = 0
        reply = msgspec.convert((await self._ask([Code.HEARTBEAT, beat]))[1], wire.HeartbeatReply)
        if relay is not None and not device.draining:
            relay.demand = reply.demand
        if relay is None and (reply.suspected or self._trouble):
            self._trouble = _own_trouble()
        return reply.offered

    async def _poll(self, offered: str | None) -> bool:
        """The same from a stock tracker, which tells how many wait but not who."""
        device, relay = self._device, self._device.relay
        if relay is None:
            return offered in await self._ask([Code.GET_PENDING_MATCHKEYS])
        queue = (await self._ask([Code.SUMMARY]))[1]["queue_info"].get(device.settings.key, {})
        if not device.draining:
            turn_is_over = time.monotonic() - relay.began > Policy.turn_seconds
            wanted = Demand.URGENT if turn_is_over else Demand.WAITING
            relay.demand = wanted if queue.get("pending") else Demand.NONE
        return False

    async def _ask(self, message: object) -> Any:
        self._writer.write(wire.frame(message))
        data = bytearray()
        async with asyncio.timeout(wire.HANDSHAKE_SECONDS):
            while chunk := await self._reader.read(1 << 16):
                data += chunk
                reply, end = wire.unframe(data, 0, wire.MAX_REPLY_BYTES)
                if end:
                    return reply
                net.acknowledge_now(self._writer.get_extra_info("socket"))
        raise EOFError


def _own_trouble() -> str:
    """The part of a control that needs no client. A device stays set aside for as long as it fails."""
    try:
        with Scratch() as scratch:
            try_folder(scratch.path)
    except (OSError, SetupError) as error:
        return printable(explained(error))[: wire.MAX_REASON_CHARS]
    return ""
