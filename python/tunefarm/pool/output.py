"""Copying a worker's output to a stream that the user named."""

import contextlib
import io
import os
import select
import stat
import subprocess
from typing import IO, Any

from tunefarm.support.errors import InputError

Stream = int | IO[Any] | None

_STALL_MILLISECONDS = 200


class Echo:
    """Copies output to a stream. What a stalled reader will not take is dropped, so that deadlines hold."""

    def __init__(self, stream: int | IO[Any]) -> None:
        self._stream = stream
        self._stalled = False

    def write(self, data: bytes) -> None:
        # The user may close the stream at any time, and that is not the task's fault.
        with contextlib.suppress(OSError, ValueError):
            if isinstance(self._stream, int):
                self._write_to(self._stream, data)
                return
            try:
                descriptor = self._stream.fileno()
            except (AttributeError, io.UnsupportedOperation):
                binary = isinstance(self._stream, io.RawIOBase | io.BufferedIOBase)
                self._stream.write(data if binary else data.decode(errors="replace"))
            else:
                self._write_to(descriptor, data)

    def _write_to(self, descriptor: int, data: bytes) -> None:
        step = len(data) if stat.S_ISREG(os.fstat(descriptor).st_mode) else select.PIPE_BUF
        poll = select.poll()
        poll.register(descriptor, select.POLLOUT)
        rest = memoryview(data)
        while rest:
            self._stalled = not poll.poll(0 if self._stalled else _STALL_MILLISECONDS)
            if self._stalled:
                return
            rest = rest[os.write(descriptor, rest[:step]) :]


def echoes(stdout: Stream, stderr: Stream) -> list[Echo | None]:
    """An entry per pipe that a worker needs: a single pipe keeps the two streams in order."""
    if stderr == subprocess.STDOUT:
        stderr = stdout
    streams = [None if s in (subprocess.PIPE, subprocess.DEVNULL) else s for s in (stdout, stderr)]
    for stream in streams:
        if not (stream is None or hasattr(stream, "write") or (isinstance(stream, int) and stream >= 0)):
            raise InputError(f"stdout and stderr take an open file, a descriptor or None, not {stream!r}.")
    if streams[0] == streams[1]:
        del streams[1]
    return [None if stream is None else Echo(stream) for stream in streams]
