"""The streams between two processes: output, and whole messages as eight bytes of length and the bytes."""

import os
import socket
import struct

HEADER = struct.Struct("<Q")
TAIL_BYTES = 16 * 1024
_JOIN_BELOW_BYTES = 1 << 16
_READ_BYTES = 1 << 20


def frame(message: bytes) -> list[memoryview]:
    """The pieces to write. A small message is one piece, and a large one is not copied."""
    header = HEADER.pack(len(message))
    if len(message) < _JOIN_BELOW_BYTES:
        return [memoryview(header + message)]
    return [memoryview(header), memoryview(message)]


class Channel:
    """Blocking messages over a socket or a file descriptor, which it takes over and closes.

    It never reads ahead, so `select` on it tells truly whether a message has begun to arrive.
    """

    def __init__(self, sock_or_fd: socket.socket | int) -> None:
        descriptor = sock_or_fd if isinstance(sock_or_fd, int) else sock_or_fd.detach()
        os.set_blocking(descriptor, True)
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor

    def send(self, message: bytes) -> None:
        for piece in frame(message):
            while piece:
                piece = piece[os.write(self._descriptor, piece) :]

    def receive(self) -> bytes:
        """The next message. Raises EOFError when the other end has gone, even in mid-message."""
        (length,) = HEADER.unpack(self._read(HEADER.size))
        return self._read(length)

    def _read(self, length: int) -> bytes:
        # Memory follows what arrives, not what a garbled header announces.
        pieces = []
        while length:
            try:
                piece = os.read(self._descriptor, min(length, _READ_BYTES))
            except ConnectionResetError:
                piece = b""
            if not piece:
                raise EOFError("The other end of the channel has closed.")
            pieces.append(piece)
            length -= len(piece)
        return b"".join(pieces)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


class Inbox:
    """Cuts messages out of bytes as they arrive, for a reader that must not block."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def __bool__(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def pop(self) -> bytes | None:
        if len(self._buffer) < HEADER.size:
            return None
        end = HEADER.size + HEADER.unpack_from(self._buffer)[0]
        if len(self._buffer) < end:
            return None
        message = bytes(memoryview(self._buffer)[HEADER.size : end])
        del self._buffer[:end]
        return message


class OutputTail:
    """The last `limit` bytes of all that it is fed."""

    def __init__(self, limit: int = TAIL_BYTES) -> None:
        self._limit = limit
        self._kept = bytearray()
        self._dropped = 0

    def feed(self, data: bytes) -> None:
        self._kept += data
        excess = len(self._kept) - self._limit
        if excess > 0:
            del self._kept[:excess]
            self._dropped += excess

    def text(self) -> str:
        text = self._kept.decode(errors="replace")
        return f"[{self._dropped:,} earlier bytes dropped]\n{text}" if self._dropped else text
