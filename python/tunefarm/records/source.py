"""A log's bytes, however they were saved: plain or gzip, UTF-8 or UTF-16, any line ends, file or pipe."""

import codecs
import gzip
import io
import logging
import os
import shutil
import stat
import sys
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from tunefarm.support.errors import InputError
from tunefarm.support.text import encoding_of, printable

MAX_LINE_BYTES = 64 << 20
CHUNK_BYTES = 256 << 10
GZIP_MAGIC = b"\x1f\x8b"
_MAX_NOTES = 20
_OTHER_CONTAINERS = {
    b"PK\x03\x04": "zip",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
}


class Damage:
    """What one pass over a log had to leave out. Under `strict`, the first damaged line is an error."""

    def __init__(self, strict: bool = False, warned: set[str] | None = None) -> None:
        self.skipped = 0
        self.notes: list[str] = []
        self.strict = strict
        self._warned = set() if warned is None else warned

    def skip(self, name: str, line: int, reason: str) -> None:
        if self.strict:
            raise InputError(f"{name}:{line}: {reason}. Mend or delete that line, or leave out --strict.")
        self.skipped += 1
        if self.skipped <= _MAX_NOTES:
            self.notes.append(f"{name}:{line}: skipped: {reason}")

    def torn(self, name: str, line: int) -> None:
        """An interrupted writer is normal, so its last fragment does not count as damage."""
        self.notes.append(f"{name}:{line}: ignored an unfinished last record")

    def warn(self) -> None:
        """Reports each note once, however many passes meet it."""
        more = self.skipped - _MAX_NOTES
        for note in self.notes + ([f"and {more:,} more damaged lines"] if more > 0 else []):
            if note not in self._warned:
                self._warned.add(note)
                logging.getLogger("tunefarm").warning(printable(note))


class Source:
    """A file that can be read many times. Standard input ("-") and pipes are copied aside for that."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = "<stdin>" if str(path) == "-" else str(path)
        self._copy: IO[bytes] | None = None

    def is_folder(self) -> bool:
        return str(self.path) != "-" and os.path.isdir(self.path)

    def chunks(self, damage: Damage) -> Iterator[bytes]:
        """The content as UTF-8 with "\\n" line ends, in pieces of no particular alignment."""
        lines = 0
        try:
            with self._open() as file:
                if not file.peek(2).startswith(GZIP_MAGIC):
                    yield from self._normalised(file.read)
                    return
                for chunk in self._normalised(gzip.GzipFile(fileobj=file).read1):
                    lines += chunk.count(b"\n")
                    yield chunk
        except EOFError:
            damage.notes.append(f"{self.name}: the gzip stream ends early, after line {lines}")
        except (gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{self.name} is a corrupt gzip file ({error}). Copy it again.") from None
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror}. Check the path.") from None

    def _open(self) -> "io.BufferedReader[Any]":
        if self._copy is None:
            if str(self.path) == "-":
                if sys.stdin is None or sys.stdin.isatty():
                    raise InputError("Nothing is piped to standard input. Pipe a log in, or name a file.")
                self._copy = self._copy_of(sys.stdin.buffer)
            elif stat.S_ISFIFO(os.stat(self.path).st_mode):
                with open(self.path, "rb") as pipe:
                    self._copy = self._copy_of(pipe)
            else:
                return open(self.path, "rb")
        return open(f"/proc/self/fd/{self._copy.fileno()}", "rb")  # Unlike a dup, it has its own position.

    def _copy_of(self, stream: IO[bytes]) -> IO[bytes]:
        copy = tempfile.TemporaryFile(prefix="tunefarm-")  # noqa: SIM115 - lives as long as the source
        weakref.finalize(self, copy.close)
        shutil.copyfileobj(stream, copy)
        copy.flush()
        return copy

    def _normalised(self, read: Callable[[int], bytes]) -> Iterator[bytes]:
        chunk = read(CHUNK_BYTES)
        for magic, container in _OTHER_CONTAINERS.items():
            if chunk.startswith(magic):
                raise InputError(f"{self.name} is a {container} file. Unpack it, or pack it with gzip.")
        encoding = encoding_of(chunk)
        decoder = None if encoding.startswith("utf-8") else codecs.getincrementaldecoder(encoding)("replace")
        first, after_return = True, False
        while chunk:
            if decoder:
                chunk = decoder.decode(chunk).encode()
            if first:
                chunk, first = chunk.removeprefix(codecs.BOM_UTF8), False
            if after_return:
                chunk = chunk.removeprefix(b"\n")
            after_return = chunk.endswith(b"\r")
            yield chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in chunk else chunk
            chunk = read(CHUNK_BYTES)


def blocks(chunks: Iterable[bytes], name: str) -> Iterator[bytes]:
    """Runs of whole lines. Only the last block can lack its final newline."""
    held: list[bytes | memoryview] = []
    held_bytes = 0
    for chunk in chunks:
        end = chunk.rfind(b"\n") + 1
        if held_bytes + (chunk.find(b"\n") if end else len(chunk)) > MAX_LINE_BYTES:
            raise InputError(
                f"{name} has a line longer than the limit of {MAX_LINE_BYTES >> 20} MiB. "
                "Check that it is a tuning log, and delete that line."
            )
        if end:
            yield b"".join([*held, memoryview(chunk)[:end]])
            held, held_bytes = [], 0
        held.append(chunk[end:])
        held_bytes += len(chunk) - end
    if held_bytes:
        yield b"".join(held)
