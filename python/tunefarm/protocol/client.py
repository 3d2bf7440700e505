"""The host's end of a conversation with a supervisor, over any transport."""

from collections.abc import Callable, Iterable

import msgspec

from tunefarm.checking.arguments import Blobs
from tunefarm.protocol.requests import (
    REQUEST_VERSION,
    Check,
    Envelope,
    Missing,
    Refused,
    Reply,
    Request,
    Store,
    blobs_of,
    patience_seconds,
)
from tunefarm.support.errors import InputError, SetupError
from tunefarm.support.surroundings import MachineFault

# Each piece has a deadline of its own, so a transfer may take any time while it makes progress.
PIECE_BYTES = 1 << 20
_decode_reply = msgspec.msgpack.Decoder(Reply).decode


class DeviceClient:
    """Sends requests through `exchange(message, timeout_seconds)`, and each blob only when it is new."""

    def __init__(self, exchange: Callable[[bytes, float], bytes]) -> None:
        self._exchange = exchange
        self._held: set[str] = set()  # A guess, which the device corrects by answering Missing.
        self._held_sets: set[str] = set()  # The latest deep check's, which the device keeps for the next.

    def ask(self, request: Request, blobs: Blobs) -> Reply:
        """The device's answer. Raises if it refuses."""
        needed = blobs_of(request)
        reply = self._send_with(request, blobs, needed - self._held - self._held_sets)
        if isinstance(reply, Missing):
            reply = self._send_with(request, blobs, needed.intersection(reply.blobs))
        if isinstance(reply, Missing):  # It was replaced in between.
            reply = self._send_with(request, blobs, needed)
        if isinstance(request, Check):
            self._held_sets = request.set_blobs
        self._held = needed or self._held
        return reply

    def _send_with(self, request: Request, blobs: Blobs, names: Iterable[str]) -> Reply:
        enclosed, room = {}, PIECE_BYTES // 2
        for name in names:
            if len(blobs[name]) <= room:
                enclosed[name] = blobs[name]
                room -= len(blobs[name])
            else:
                self._stream(name, blobs[name])
        return self._send(request, enclosed)

    def _stream(self, name: str, data: bytes) -> None:
        for offset in range(0, len(data), PIECE_BYTES):
            piece = memoryview(data)[offset : offset + PIECE_BYTES]
            self._send(Store(name=name, size=len(data), offset=offset, data=piece), {})

    def _send(self, request: Request | Store, blobs: dict[str, bytes]) -> Reply:
        encoded = msgspec.Raw(msgspec.msgpack.encode(request))
        message = msgspec.msgpack.encode(Envelope(version=REQUEST_VERSION, request=encoded, blobs=blobs))
        reply: Reply = _decode_reply(self._exchange(message, patience_seconds(request)))
        if isinstance(reply, Refused):
            raise (MachineFault if reply.surroundings else InputError if reply.mistake else SetupError)(
                reply.message
            )
        return reply
