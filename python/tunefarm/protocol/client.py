"""The host's end of a conversation with a supervisor, over any transport."""

from collections.abc import Callable

import msgspec

from tunefarm.checking.arguments import Blobs
from tunefarm.protocol.requests import (
    Check,
    Envelope,
    Missing,
    Refused,
    Reply,
    Request,
    blobs_of,
    patience_seconds,
)
from tunefarm.support.errors import InputError, SetupError

_decode_reply = msgspec.msgpack.Decoder(Reply).decode


class DeviceClient:
    """Sends requests through `exchange(message, timeout_seconds)`, and each blob only when it is new."""

    def __init__(self, exchange: Callable[[bytes, float], bytes]) -> None:
        self._exchange = exchange
        self._held: set[str] = set()  # A guess, which the device corrects by answering Missing.
        self._held_sets: set[str] = set()  # The latest deep check's, which the device keeps for the next.
        self._no_deep_check: Refused | None = None

    def ask(self, request: Request, blobs: Blobs) -> Reply:
        """The device's answer. Raises SetupError or InputError if it refuses anything but the deep check."""
        if isinstance(request, Check) and self._no_deep_check:
            return self._no_deep_check
        needed = blobs_of(request)
        reply = self._send(request, {name: blobs[name] for name in needed - self._held - self._held_sets})
        if isinstance(reply, Missing):
            reply = self._send(request, {name: blobs[name] for name in needed.intersection(reply.blobs)})
        if isinstance(reply, Missing):  # It was replaced in between.
            reply = self._send(request, {name: blobs[name] for name in needed})
        if isinstance(reply, Refused):
            if not isinstance(request, Check):
                raise (InputError if reply.mistake else SetupError)(reply.message)
            self._no_deep_check = reply  # Timing can go on, and the input sets are too large to send in vain.
            return reply
        if isinstance(request, Check):
            self._held_sets = request.set_blobs
        self._held = needed
        return reply

    def _send(self, request: Request, blobs: dict[str, bytes]) -> Reply:
        encoded = msgspec.Raw(msgspec.msgpack.encode(request))
        message = msgspec.msgpack.encode(Envelope(version=request.version, request=encoded, blobs=blobs))
        reply: Reply = _decode_reply(self._exchange(message, patience_seconds(request)))
        return reply
