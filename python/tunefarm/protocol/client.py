"""The host's end of a conversation with a supervisor, over any transport."""

from collections.abc import Callable

import msgspec

from tunefarm.checking.arguments import Blobs
from tunefarm.protocol.requests import (
    REQUEST_VERSION,
    Envelope,
    Missing,
    Refused,
    Reply,
    Request,
    blobs_of,
    patience_seconds,
)
from tunefarm.support.errors import SetupError

_decode_reply = msgspec.msgpack.Decoder(Reply).decode


class DeviceClient:
    """Sends requests through `exchange(message, timeout_seconds)`, and each blob only when it is new."""

    def __init__(self, exchange: Callable[[bytes, float], bytes]) -> None:
        self._exchange = exchange
        self._held: set[str] = set()  # A guess, which the device corrects by answering Missing.

    def ask(self, request: Request, blobs: Blobs) -> Reply:
        """The device's answer. Raises SetupError if it refuses."""
        needed = blobs_of(request)
        reply = self._send(request, {name: blobs[name] for name in needed - self._held})
        if isinstance(reply, Missing):
            reply = self._send(request, {name: blobs[name] for name in needed.intersection(reply.blobs)})
        if isinstance(reply, Missing):  # It was replaced in between.
            reply = self._send(request, {name: blobs[name] for name in needed})
        if isinstance(reply, Refused):
            raise SetupError(reply.message)
        self._held = needed
        return reply

    def _send(self, request: Request, blobs: dict[str, bytes]) -> Reply:
        encoded = msgspec.Raw(msgspec.msgpack.encode(request))
        message = msgspec.msgpack.encode(Envelope(version=REQUEST_VERSION, request=encoded, blobs=blobs))
        reply: Reply = _decode_reply(self._exchange(message, patience_seconds(request)))
        return reply
