"""One connection to the tracker: turns its messages into calls on the ledger."""

import asyncio
import math
import socket
import time
from collections.abc import Callable
from typing import Any, cast

import msgspec

from tunefarm.farm import events, net, wire
from tunefarm.farm.tracker.leases import Device, Grant, Pulse, Request
from tunefarm.farm.tracker.registry import Registry
from tunefarm.farm.wire import Code, ProtocolError

MAX_PER_CONNECTION = 1024  # Of devices, and of waiting requests.
MAX_INFO_BYTES = 4096
_MAX_NAME_CHARS = 2 * wire.MAX_KEY_CHARS
_SUCCESS = wire.frame(wire.SUCCESS)
_FAILURE = wire.frame(wire.FAILURE)

# The loop fills it and we copy it out in one step, so all connections can share it.
_INBOX = memoryview(bytearray(16 << 10))


class Peer(asyncio.BufferedProtocol):
    """A device, a client, or both."""

    def __init__(self, tracker: Registry, connection: socket.socket, host: str) -> None:
        self.info: dict[str, Any] = {}
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._tracker = tracker
        self._ledger = tracker.ledger
        self._socket = connection
        self._host = host
        self._transport: asyncio.Transport | None = None
        self._unread = b""
        self._greeted = self._congested = self._gone = False
        self._devices: list[Device] = []
        self._requests: dict[Request, None] = {}

    @property
    def is_server(self) -> bool:
        return str(self.info.get("key", "")).startswith("server") and "addr" in self.info

    @property
    def about(self) -> str:
        ours = self.info.get(wire.EXTENSION)
        return str(ours.get("about", "")) if isinstance(ours, dict) else "stock server"

    # The transport's side

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._tracker.peers[self] = None
        self._tracker.unfinished[self] = time.monotonic()

    def connection_lost(self, exc: Exception | None) -> None:
        self.hang_up()

    def eof_received(self) -> None:
        self._withdraw()  # At once, or a device could be granted to a client that has left.

    def get_buffer(self, sizehint: int) -> memoryview:
        return _INBOX

    def buffer_updated(self, nbytes: int) -> None:
        self._unread += _INBOX[:nbytes]
        self._read()

    def pause_writing(self) -> None:
        """A peer that does not read its replies gets no more until it does."""
        self._congested = True
        if self._transport is not None:
            self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._congested = False
        if self._transport is not None:
            self._transport.resume_reading()
            asyncio.get_running_loop().call_soon(self._read)

    # The tracker's side

    def granted(self, grant: Grant) -> None:
        del self._requests[grant.request]
        self._send(wire.frame((wire.SUCCESS, (grant.device.host, grant.device.port, grant.matchkey))))

    def expired(self, request: Request) -> None:
        del self._requests[request]
        self._send(wire.frame((wire.FAILURE, "expired")))

    def refuse(self, reason: str) -> None:
        self._tracker.note_refusal(self._host, reason)
        self.hang_up()

    def hang_up(self) -> None:
        self._withdraw()
        if self._transport is not None:
            self._transport.abort()
            self._transport = None
        if not self.closed.done():
            self.closed.set_result(None)

    def _withdraw(self) -> None:
        self._gone = True
        for request in self._requests:
            self._ledger.cancel(request)
        for device in self._devices:
            self._ledger.leave(device)
            del self._tracker.owners[device]
            events.event("device_left", key=device.key, device=device.address)
            if device.pulse is Pulse.ALWAYS and not (device.draining or self._tracker.stopping):
                self._tracker.note_failure(device.key, device.address, "it disconnected without draining")
        self._requests, self._devices = {}, []
        self._tracker.peers.pop(self, None)
        self._tracker.unfinished.pop(self, None)

    # Messages

    def _send(self, data: bytes) -> None:
        if self._transport is not None:
            self._transport.write(data)

    def _read(self) -> None:
        data, position, now = self._unread, 0, time.monotonic()
        try:
            if not self._greeted and len(data) >= 4:
                if data[:4] != wire.TRACKER_MAGIC:
                    raise ProtocolError("it does not speak the tracker's protocol, or uses TLS")
                self._greeted, position = True, 4
                self._send(wire.TRACKER_MAGIC)
            while position < len(data) and not (self._congested or self._gone):
                message, end = wire.unframe(data, position, wire.MAX_REQUEST_BYTES)
                if end == position:
                    break
                position = end
                if type(message) is not list or not message or message[0] not in _HANDLERS:
                    raise ProtocolError("it sent an unknown request")
                _HANDLERS[message[0]](self, message, now)
        except ProtocolError as error:
            return self.refuse(str(error))
        except (ValueError, TypeError, LookupError, RecursionError, msgspec.MsgspecError) as error:
            return self.refuse(f"it sent a malformed request: {error}")
        self._unread = data[position:]
        if position:
            self._tracker.unfinished.pop(self, None)
        if self._unread and not self._gone:
            self._tracker.unfinished.setdefault(self, now)
            net.acknowledge_now(self._socket)
        return None

    def _ping(self, message: list[Any], now: float) -> None:
        self._send(_SUCCESS)

    def _stop(self, message: list[Any], now: float) -> None:
        self._send(_FAILURE)  # There is no stop key: a signal stops this tracker.

    def _put(self, message: list[Any], now: float) -> None:
        key, (port, matchkey) = message[1], message[2]
        host = (message[3] if len(message) > 3 else None) or self._host
        _check_names(matchkey)
        self._send(_SUCCESS)
        device = self._device_for(key, host, port, matchkey, now)
        if grants := self._ledger.offer(device, matchkey, now):
            self._tracker.deliver(grants, now)

    def _device_for(self, key: Any, host: Any, port: Any, matchkey: str, now: float) -> Device:
        """The device that an offer renews. A proxy has several on offer at once, so it may be a new one."""
        returning = None
        for device in self._devices:
            if device.key == key and device.port == port and device.host == host:
                if device.matchkey == matchkey:
                    return device
                if device.matchkey is None:
                    returning = device
        if returning is not None:
            return returning
        if len(self._devices) == 1 and self._devices[0].matchkey is None and not self._devices[0].leases:
            # Known only from UPDATE_INFO, which gave another address than the offer does.
            self._ledger.leave(self._devices[0])
            del self._tracker.owners[self._devices.pop()]
        return self._join(key, host, port, now)

    def _join(self, key: Any, host: Any, port: Any, now: float) -> Device:
        _check_names(key, host)
        if type(port) is not int or not 0 <= port < 65536:
            raise ProtocolError("it named an impossible port")
        if len(self._devices) >= MAX_PER_CONNECTION:
            raise ProtocolError(f"it offered over {MAX_PER_CONNECTION} devices on one connection")
        device = self._ledger.join(key, host, port, now)
        self._devices.append(device)
        self._tracker.owners[device] = self
        if wire.EXTENSION in self.info:
            # Ours has one connection per address, so an earlier one is the remains of a broken link.
            for other in self._ledger.at(device.address):
                if self._tracker.owners.get(other, self) is not self:
                    self._tracker.owners[other].hang_up()
        events.event("device_joined", key=key, device=device.address)
        return device

    def _update_info(self, message: list[Any], now: float) -> None:
        info = self.info | message[1]
        _check_names(info.get("key", ""))
        if len(msgspec.json.encode(info)) > MAX_INFO_BYTES or _depth(info) > 8:
            raise ProtocolError(f"its record is over {MAX_INFO_BYTES} bytes or 8 levels")
        if "addr" in info:
            host, port = info["addr"]
            info["addr"] = [host or self._host, port]
        self.info = info
        if self.is_server and not self._devices and info["key"].startswith("server:"):
            host, port = info["addr"]
            # The C++ and Android servers send this port as text.
            self._join(info["key"].removeprefix("server:"), host, int(port), now)
        self._send(_SUCCESS)

    def _request(self, message: list[Any], now: float) -> None:
        key, user, priority = message[1:4]
        _check_names(key, user or "")
        if type(priority) not in (int, float):
            raise ProtocolError("its priority is not a number")
        self._wait(Request(key, priority, user or self._host, now, math.inf, self))

    def _lease(self, message: list[Any], now: float) -> None:
        wanted = msgspec.convert(message[1], wire.LeaseRequest)
        deadline = math.inf if wanted.wait_seconds is None else now + wanted.wait_seconds
        self._wait(
            Request(
                wanted.key, wanted.priority, wanted.client or self._host, now, deadline, self, wanted.avoid
            )
        )

    def _wait(self, request: Request) -> None:
        if len(self._requests) >= MAX_PER_CONNECTION:
            raise ProtocolError(f"it has over {MAX_PER_CONNECTION} requests waiting on one connection")
        self._requests[request] = None
        if grants := self._ledger.request(request):
            self._tracker.deliver(grants, request.arrived)

    def _pending_matchkeys(self, message: list[Any], now: float) -> None:
        for device in self._devices:
            if device.pulse is Pulse.NEVER and now - device.heard < self._ledger.policy.silence_seconds:
                device.pulse = Pulse.WHEN_IDLE
            self._tracker.deliver(self._ledger.hear(device, now), now)
        self._send(wire.frame([device.matchkey for device in self._devices if device.matchkey is not None]))

    def _heartbeat(self, message: list[Any], now: float) -> None:
        beat = msgspec.convert(message[1], wire.Heartbeat)
        device = self._devices[0]
        device.pulse = Pulse.ALWAYS
        if beat.measured:
            self._tracker.count_measured(device, beat.measured, now)
            self._ledger.succeeded(device.address)
        self._tracker.deliver(
            self._ledger.hear(device, now, draining=beat.draining, trouble=beat.trouble), now
        )
        reply = wire.HeartbeatReply(
            device.matchkey is not None,
            self._ledger.demand(device, now),
            bool(self._ledger.why_set_aside(device)),
        )
        self._send(wire.frame((wire.SUCCESS, reply)))

    def _report(self, message: list[Any], now: float) -> None:
        self._tracker.report(msgspec.convert(message[1], wire.Report), now)
        self._send(_SUCCESS)

    def _summary(self, message: list[Any], now: float) -> None:
        # A stock tracker ignores the argument, so anyone may ask for the brief form.
        self._send(wire.frame((wire.SUCCESS, self._tracker.summary(brief=message[1:] == ["brief"]))))

    def _status(self, message: list[Any], now: float) -> None:
        self._send(wire.frame((wire.SUCCESS, self._tracker.status())))


def _check_names(*names: object) -> None:
    for name in names:
        if type(name) is not str or len(name) > _MAX_NAME_CHARS:
            raise ProtocolError(f"it sent a name that is not text of up to {_MAX_NAME_CHARS} characters")


def _depth(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


_HANDLERS: dict[int, Callable[[Peer, list[Any], float], None]] = {
    Code.PING: Peer._ping,
    Code.STOP: Peer._stop,
    Code.PUT: Peer._put,
    Code.REQUEST: Peer._request,
    Code.UPDATE_INFO: Peer._update_info,
    Code.SUMMARY: Peer._summary,
    Code.GET_PENDING_MATCHKEYS: Peer._pending_matchkeys,
    Code.LEASE: Peer._lease,
    Code.REPORT: Peer._report,
    Code.HEARTBEAT: Peer._heartbeat,
    Code.STATUS: Peer._status,
}
