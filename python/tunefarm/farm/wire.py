"""TVM's tracker and device protocols as bytes, and our extensions to them. No I/O."""

import struct
from enum import IntEnum
from typing import Annotated, Any

import msgspec

from tunefarm.support.errors import InputError

INT32 = struct.Struct("<i")
TRACKER_MAGIC = INT32.pack(0x2F271)
DEVICE_MAGIC = INT32.pack(0xFF271)
WRONG_KEY = INT32.pack(0xFF273)
SUCCESS = 0
FAILURE = -1

EXTENSION = "tunefarm"  # The field that holds our additions, in SUMMARY and in a device's record.
EXTENSION_VERSION = 1

# TVM copies an argument byte by byte, at some 40 MB a second, so our own messages leave its protocol. A
# client
# calls this function of our server's and sends TVM's goodbye. Packets then hold our messages.
STREAM_FUNCTION = "tunefarm.stream"
OLD_DEVICES_FUNCTION = "tunefarm.renew"  # Tells a device that must be upgraded from a stock one.
PACKET_LENGTH = struct.Struct("<Q")
GOODBYE = struct.pack("<i", 1)
RENEWAL, REQUEST = b"n", b"q"  # A message's first byte.

MAX_REQUEST_BYTES = 64 << 10
MAX_REPLY_BYTES = 64 << 20
MAX_KEY_CHARS = 200
MAX_REASON_CHARS = 400
MAX_GREETING_BYTES = 2048
HANDSHAKE_SECONDS = 10.0

# A key that no device has. The C++ server hangs up unanswered on one shorter than its own.
KNOCK_KEY = "tunefarm-knock-" + "0" * (2 * MAX_KEY_CHARS)


class Code(IntEnum):
    PING = 1
    STOP = 2
    PUT = 3
    REQUEST = 4
    UPDATE_INFO = 5
    SUMMARY = 6
    GET_PENDING_MATCHKEYS = 7
    # Ours. A stock tracker hangs up on these, so look for EXTENSION in SUMMARY first.
    LEASE = 100
    REPORT = 101
    HEARTBEAT = 102
    STATUS = 103


class Demand(IntEnum):
    """How much others want a device that is on lease."""

    NONE = 0
    WAITING = 1  # Give it back unless it is in use.
    URGENT = 2  # Give it back after the candidate in hand.


class ProtocolError(ConnectionError):
    """The peer sent something that the protocol does not allow."""


Name = Annotated[str, msgspec.Meta(max_length=MAX_KEY_CHARS)]
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 30)]


class LeaseRequest(msgspec.Struct):
    key: Name
    priority: int = 1
    client: Name = ""
    wait_seconds: Annotated[float, msgspec.Meta(ge=0)] | None = None
    avoid: frozenset[str] = frozenset()  # Addresses of devices that are of no use to the client.


class Report(msgspec.Struct):
    """A client's report on a device that it held."""

    address: Annotated[str, msgspec.Meta(max_length=300)]
    failure: str | None = None
    measured: Count = 0
    failed_control: bool = False  # Again and again, so it is set aside at once.


class Heartbeat(msgspec.Struct):
    draining: bool = False
    measured: Count = 0  # Candidates since the last heartbeat.
    trouble: Annotated[str, msgspec.Meta(max_length=MAX_REASON_CHARS)] = ""  # How its own control fails.


class HeartbeatReply(msgspec.Struct):
    offered: bool
    demand: Demand
    suspected: bool = False  # The device is to run its own control, and go on until that passes.


class Renewal(msgspec.Struct):
    """A client's request to keep its session for `seconds` from now."""

    seconds: Annotated[float, msgspec.Meta(ge=0)]
    measured: Count = 0


class Renewed(msgspec.Struct):
    demand: Demand
    stalled: bool  # The machine has stood still since the last renewal, so a timeout may be false.


def check_key(key: str) -> str:
    """`key`, if every kind of peer can carry it: the handshake splits at white space."""
    if not key or len(key) > MAX_KEY_CHARS or not key.isprintable() or " " in key:
        raise InputError(
            f"{key[:MAX_KEY_CHARS]!r} cannot be a device key. "
            f"Use 1 to {MAX_KEY_CHARS} characters and no white space, such as rasp4b."
        )
    return key


# msgspec leaves `/` and non-ASCII text unescaped. The C++ and Android servers rely on that: they
# search the raw reply for their matchkey.
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode


def frame(message: object) -> bytes:
    body = _encode(message)
    return INT32.pack(len(body)) + body


def unframe(data: bytes | bytearray, start: int, limit: int) -> tuple[Any, int]:
    """The message at `start` and the position after it. The position is `start` if it is incomplete."""
    body = start + 4
    if len(data) < body:
        return None, start
    (size,) = INT32.unpack_from(data, start)
    if not 0 < size <= limit:
        raise ProtocolError(f"a frame of {size:,} bytes is outside the limit of {limit:,}")
    end = body + size
    if len(data) < end:
        return None, start
    try:
        return _decode(data[body:end]), end
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ProtocolError(f"a frame is not JSON: {error}") from None


def greeting(text: str) -> bytes:
    """Either side's half of the device handshake."""
    body = text.encode()
    return DEVICE_MAGIC + INT32.pack(len(body)) + body


def greeting_size(head: bytes) -> int:
    """The length of the text that follows a greeting's first eight bytes."""
    if head[:4] != DEVICE_MAGIC:
        raise ProtocolError("the peer does not speak TVM's RPC protocol")
    size: int = INT32.unpack_from(head, 4)[0]
    if not 0 < size <= MAX_GREETING_BYTES:
        raise ProtocolError(f"a key of {size:,} bytes is outside the limit of {MAX_GREETING_BYTES:,}")
    return size


def parse_client_greeting(body: bytes) -> tuple[str, float | None]:
    """The matchkey and the session's time limit, if the client set one."""
    role, *options = body.decode(errors="replace").split() or [""]
    if not role.startswith("client:"):
        raise ProtocolError("the key does not begin with 'client:'")
    seconds = 0.0
    for option in options:
        if option.startswith("-timeout="):
            try:
                seconds = float(option.removeprefix("-timeout="))
            except ValueError:
                raise ProtocolError("the timeout is not a number") from None
    return role.removeprefix("client:"), seconds if seconds > 0 else None
