"""The host's end of a conversation with a supervisor, over any transport."""

from collections.abc import Callable, Iterable

import msgspec

from tunefarm.checking.arguments import Blobs
from tunefarm.protocol.requests import (
    Check,
    Control,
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
        self._no_deep_check: Refused | None = None

    def ask(self, request: Request, blobs: Blobs) -> Reply:
        """The device's answer. Raises if it refuses anything but the deep check or a control."""
        if isinstance(request, Check) and self._no_deep_check:
            return self._no_deep_check
        needed = blobs_of(request)
        reply = self._send_with(request, blobs, needed - self._held - self._held_sets)
        if isinstance(reply, Missing):
            reply = self._send_with(request, blobs, needed.intersection(reply.blobs))
        if isinstance(reply, Missing):  # It was replaced in between.
            reply = self._send_with(request, blobs, needed)
        if isinstance(reply, Refused):
            if not isinstance(request, Check | Control):
                raise (InputError if reply.mistake else SetupError)(reply.message)
            if isinstance(request, Check):  # Timing can go on, and its sets are too large to send in vain.
                self._no_deep_check = reply
            return reply
        if isinstance(request, Check):
            self._held_sets = request.set_blobs
        self._held = needed
        return reply

    def _send_with(self, request: Request, blobs: Blobs, names: Iterable[str]) -> Reply:
        enclosed, room = {}, PIECE_BYTES // 2
        for name in names:
            if len(blobs[name]) <= room or not self._stream(name, blobs[name]):
                enclosed[name] = blobs[name]
                room -= len(blobs[name])
        return self._send(request, enclosed)

    def _stream(self, name: str, data: bytes) -> bool:
        """False if the device takes no pieces, as one of release 0.1 does not."""
        for offset in range(0, max(len(data), 1), PIECE_BYTES):
            piece = Store(name=name, size=len(data), offset=offset, data=data[offset : offset + PIECE_BYTES])
            if isinstance(self._send(piece, {}), Refused):
                return False
        return True

    def _send(self, request: Request | Store, blobs: dict[str, bytes]) -> Reply:
        encoded = msgspec.Raw(msgspec.msgpack.encode(request))
        message = msgspec.msgpack.encode(Envelope(version=request.version, request=encoded, blobs=blobs))
        reply: Reply = _decode_reply(self._exchange(message, patience_seconds(request)))
        if isinstance(reply, Refused) and reply.surroundings:
            raise MachineFault(reply.message)
        return reply
