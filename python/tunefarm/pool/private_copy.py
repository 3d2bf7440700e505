"""A folder that holds a program's files, and can be put back as it was."""

import contextlib
import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from tunefarm.pool.programs import TEMPORARY, entries
from tunefarm.pool.scratch import remove_folder

_WRITTEN_AT = 1_000_000_000  # Long ago, so that any later write shows, however coarse the clock.
_COMPILED = (b"\x7fELF", b"!<ar")


class _Entry(msgspec.Struct, array_like=True):
    """Python's tarfile would take longer over a few files than many a program runs."""

    name: bytes
    mode: int
    data: bytes = b""  # Of a link, where it leads.


def packed(files: Iterable[tuple[str, Path]], *, keep_links: bool = False) -> bytes:
    """An archive of files and folders, each under its given name. Equal files give equal bytes."""
    found = []
    for name, path in sorted(files):
        if keep_links and path.is_symlink():
            found.append(_Entry(os.fsencode(name), stat.S_IFLNK, os.fsencode(os.readlink(path))))
        elif path.is_dir():
            found.append(_Entry(os.fsencode(name), stat.S_IFDIR))
        elif path.is_file():
            mode = 0o755 if path.stat().st_mode & 0o111 else 0o644
            found.append(_Entry(os.fsencode(name), mode, path.read_bytes()))
    return msgspec.msgpack.encode(found)


def file_names(archive: bytes) -> set[Path]:
    listed = msgspec.msgpack.decode(archive, type=list[_Entry])
    return {Path(os.fsdecode(each.name)) for each in listed if not stat.S_ISDIR(each.mode)}


def _write(entry: _Entry, folder: bytes) -> None:
    path = os.path.join(folder, entry.name)
    os.makedirs(path if stat.S_ISDIR(entry.mode) else os.path.dirname(path), exist_ok=True)
    if stat.S_ISDIR(entry.mode):
        return
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    if stat.S_ISLNK(entry.mode):
        os.symlink(entry.data, path)
        return
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, entry.mode), "wb") as file:
        file.write(entry.data)
    # Compiled files are the older ones, or make would keep what was built with other knobs.
    os.utime(path, (_WRITTEN_AT, _WRITTEN_AT - 60 * entry.data.startswith(_COMPILED)))


class PrivateCopy:
    """The archives, each unpacked over the one before, in `files` under the new folder `root`."""

    def __init__(self, root: Path, archives: Sequence[bytes]) -> None:
        self.root, self.files, self._archives = root, root / "files", archives
        try:
            self._unpack()
        except OSError:
            remove_folder(root)
            raise

    def changed(self) -> list[Path]:
        """What is new or has been written, each folder before its contents."""
        return [Path(name) for name, state in self._states().items() if self._pristine.get(name) != state]

    def restore(self) -> None:
        states = self._states()
        if any(states.get(name) != state for name, state in self._pristine.items()):
            return self._unpack()
        try:
            for name in reversed(states):
                if name not in self._pristine:
                    (os.rmdir if stat.S_ISDIR(states[name][0]) else os.unlink)(name)
        except OSError:
            return self._unpack()

    def _unpack(self) -> None:
        remove_folder(self.root)
        self.files.mkdir(parents=True)
        (self.root / TEMPORARY).mkdir()
        for data in self._archives:
            for entry in msgspec.msgpack.decode(data, type=list[_Entry]):
                _write(entry, os.fsencode(self.files))
        self._pristine = self._states()

    def _states(self) -> dict[str, tuple[int, ...]]:
        return {
            name: (each.st_mode,)
            if stat.S_ISDIR(each.st_mode)
            else (each.st_mode, each.st_size, each.st_mtime_ns)
            for name, each in entries(self.root)
        }
