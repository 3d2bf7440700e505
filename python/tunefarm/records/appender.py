"""Appends to a log that other processes may be appending to, and follows what they add.

Every change happens under an exclusive flock, so a fragment at the end of a locked file was left by a
dead writer. The file is opened anew for each change: no forked child inherits it, and a log that was
moved or deleted meanwhile is begun again rather than written where nobody can see it.
"""

import codecs
import contextlib
import fcntl
import os
import re
import stat
import threading
import typing
from collections.abc import Iterator
from pathlib import Path

import msgspec

from tunefarm.records import codec
from tunefarm.records.lines import Line, Trial, WorkloadInfo
from tunefarm.records.source import CHUNK_BYTES, GZIP_MAGIC, Damage, blocks
from tunefarm.support.digests import DigestSet
from tunefarm.support.errors import InputError, TunefarmError
from tunefarm.support.text import encoding_of

_OPENINGS = [
    f'{{"type":"{kind.__struct_config__.tag}","tunefarm":'.encode() for kind in typing.get_args(Line)
]
# A C header can consist of nothing but lines that would pass for a log's comments.
_DIRECTIVE = re.compile(rb"#(define|include|pragma|ifn?def)\s")


class Appender:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.opened = False
        self._is_stdin = str(path) == "-"
        self._lock = threading.Lock()
        self._identity: tuple[int, int] | None = None
        self._offered: dict[str, WorkloadInfo] = {}
        self._warned: set[str] = set()
        self._forget()

    def _forget(self) -> None:
        self._trial_ids = DigestSet()
        self._workloads: dict[str, int] = {}  # By key: the hash of the line that stands.
        self._indexed = 0  # The ids cover the bytes before this offset.
        self._line_count = 0
        # Byte ranges from other writers that new_lines has not handed out; None before its first call.
        self._unseen: list[tuple[int, int]] | None = None

    def open(self) -> None:
        with self._locked_for_writing():
            pass

    def write(self, line: Line) -> bool:
        data = codec.encode(line)
        with self._locked_for_writing() as fd:
            added = [line]
            if isinstance(line, WorkloadInfo):
                self._offered[line.key] = line
                if self._workloads.get(line.key) == _hash_of(line):
                    return False
            elif isinstance(line, Trial):
                if line.id in self._trial_ids:
                    return False
                if line.workload not in self._workloads and line.workload in self._offered:
                    added.append(self._offered[line.workload])
                    data = codec.encode(added[-1]) + data
            self._append(fd, data)
            for each in added:
                self._remember(each)
        return True

    def has_workload(self, key: str) -> bool:
        return key in self._workloads and key in self._offered

    def new_lines(self) -> Iterator[Line]:
        with contextlib.ExitStack() as stack:
            with self._lock:
                try:
                    fd = self._open(os.O_RDONLY)
                except FileNotFoundError:
                    self._forget()
                    self._identity, self._unseen = None, []
                    return
                except OSError as error:
                    raise InputError(f"Cannot read {self.path}: {error.strerror}. Check the path.") from None
                stack.callback(_release, fd)
                fcntl.flock(fd, fcntl.LOCK_SH)
                self._notice_replacement(fd)
                ranges, indexed = (
                    [(0, self._indexed)] if self._unseen is None else self._unseen,
                    self._indexed,
                )
                self._catch_up(fd)
                ranges, self._unseen = [*ranges, (indexed, self._indexed)], []
                fcntl.flock(fd, fcntl.LOCK_UN)  # Whole lines never change, so they are read with no lock.
            for start, end in ranges:
                for block in self._blocks(fd, start, end):
                    yield from filter(None, map(self._decoded, block.split(b"\n")))

    def sync(self) -> None:
        if self.opened:
            with contextlib.suppress(OSError), open(self.path, "rb") as file:
                os.fsync(file.fileno())

    def _open(self, flags: int) -> int:
        if not self._is_stdin:
            fd = os.open(self.path, flags | os.O_NONBLOCK, 0o666)
            if stat.S_ISREG(os.fstat(fd).st_mode):
                return fd
            os.close(fd)
        raise InputError(f"{self.path} is not a regular file, so a log cannot be kept there. Name a file.")

    @contextlib.contextmanager
    def _locked_for_writing(self) -> Iterator[int]:
        with self._lock:
            flags = os.O_RDWR | os.O_APPEND | os.O_CREAT
            try:
                try:
                    fd = self._open(flags)
                except FileNotFoundError:
                    self.path.parent.mkdir(parents=True, exist_ok=True)
                    fd = self._open(flags)
            except OSError as error:
                raise InputError(
                    f"Cannot write the log {self.path}: {error.strerror}. Name a file in a writable folder."
                ) from None
            try:
                fcntl.flock(fd, fcntl.LOCK_EX)
                self._notice_replacement(fd)
                start = self._indexed
                fragment = self._catch_up(fd)
                if self._unseen is not None and self._indexed > start:
                    self._unseen.append((start, self._indexed))
                if fragment:
                    os.ftruncate(fd, self._indexed)
                if self._indexed and os.pread(fd, 1, self._indexed - 1) != b"\n":
                    self._append(fd, b"\n")
                self.opened = True
                yield fd
            finally:
                _release(fd)

    def _append(self, fd: int, data: bytes) -> None:
        written = 0
        try:
            while written < len(data):  # A short write means a full disk; the next one says so.
                written += os.write(fd, data[written:])
        except OSError as error:
            with contextlib.suppress(OSError):  # Failing that, the next writer drops the fragment.
                os.ftruncate(fd, self._indexed)
            raise TunefarmError(
                f"Cannot add to the log {self.path}: {error.strerror}. No whole record was lost. "
                "Free some space, then run the same command to resume."
            ) from None
        self._indexed += len(data)
        self._line_count += data.count(b"\n")

    def _notice_replacement(self, fd: int) -> None:
        status = os.fstat(fd)
        identity = (status.st_dev, status.st_ino)
        if self._identity is not None and (identity != self._identity or status.st_size < self._indexed):
            self._forget()
        self._identity = identity

    def _catch_up(self, fd: int) -> bool:
        """Indexes what others have added. True if a dead writer's fragment follows it."""
        start, size = self._indexed, os.fstat(fd).st_size
        if start == size:
            return False
        if start == 0:
            self._refuse_packed(os.pread(fd, 4, 0))
        damage = Damage(warned=self._warned)
        offset, line_count, fragment = start, self._line_count, False
        for block in self._blocks(fd, start, size):
            if not block.endswith(b"\n") and _is_fragment(block) and self._decoded(block) is None:
                fragment = True
                break
            found = False
            for number, data in enumerate(block.split(b"\n"), line_count + 1):
                if line := self._decoded(data):
                    found = True
                    self._remember(line)
                elif _content(data):
                    damage.skip(str(self.path), number, "not a whole tunefarm record")
            if offset == 0 and damage.skipped and not found:
                raise InputError(
                    f"{self.path} is not a tunefarm log, so nothing was added to it. Name a new file; "
                    "`tunefarm log convert` turns another tool's log into one."
                )
            offset += len(block)
            line_count += block.count(b"\n")
        self._indexed, self._line_count = offset, line_count
        damage.warn()
        return fragment

    def _refuse_packed(self, head: bytes) -> None:
        if head.startswith(GZIP_MAGIC) or not encoding_of(head).startswith("utf-8"):
            raise InputError(
                f"{self.path} is {'compressed' if head.startswith(GZIP_MAGIC) else 'not UTF-8'}, so nothing "
                "can be added to it. Make a plain copy with `tunefarm log convert`, and use that."
            )

    def _blocks(self, fd: int, start: int, end: int) -> Iterator[bytes]:
        chunks = (os.pread(fd, min(CHUNK_BYTES, end - at), at) for at in range(start, end, CHUNK_BYTES))
        return blocks(chunks, str(self.path))

    def _decoded(self, data: bytes) -> Line | None:
        try:
            return codec.decode(data, str(self.path)) if (data := _content(data)) else None
        except codec.BadRecord:
            return None

    def _remember(self, line: Line) -> None:
        if isinstance(line, Trial):
            self._trial_ids.add(line.id)
        elif isinstance(line, WorkloadInfo):
            self._workloads[line.key] = _hash_of(line)


def _hash_of(info: WorkloadInfo) -> int:
    return hash(msgspec.json.encode(codec.as_stored(info), order="sorted"))


def _release(fd: int) -> None:
    fcntl.flock(fd, fcntl.LOCK_UN)  # Closing is not enough if another thread has just forked.
    os.close(fd)


def _content(data: bytes) -> bytes:
    data = data.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\0")
    return b"" if data.startswith(b"#") and not _DIRECTIVE.match(data) else data


def _is_fragment(tail: bytes) -> bool:
    """Whether `tail` is the start of one of our lines and no more, so that dropping it loses nothing."""
    if b"\r" in tail or b"}" + codec.LINE_START in tail:
        return False
    return any(opening.startswith(tail.rstrip(b"\0")[: len(opening)]) for opening in _OPENINGS)
