"""A folder that holds a program's files, and can be put back as it was."""

import io
import os
import stat
import tarfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from tunefarm.pool.programs import entries
from tunefarm.pool.scratch import remove_folder

_PACKED_AT = 1_000_000_000  # Fixed, so that equal files give equal archives, and any write shows.
_COMPILED = (b"\x7fELF", b"!<ar")


def packed(files: Iterable[tuple[str, Path]], *, keep_links: bool = False) -> bytes:
    """An archive of files and folders, each under its given name."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, path in sorted(files):
            entry, data = tarfile.TarInfo(name), b""
            if keep_links and path.is_symlink():
                entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)
            elif path.is_dir():
                entry.type = tarfile.DIRTYPE
            elif path.is_file():
                data = path.read_bytes()
            else:
                continue
            entry.size, entry.mode = len(data), 0o755 if os.access(path, os.X_OK) else 0o644
            # Compiled files are the older ones, or make would keep what was built with other knobs.
            entry.mtime = _PACKED_AT - 60 * data.startswith(_COMPILED)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


class PrivateCopy:
    """The archives, each unpacked over the one before, in `files` under the new folder `root`."""

    def __init__(self, root: Path, archives: Sequence[bytes]) -> None:
        self.root, self.files, self._archives = root, root / "files", archives
        self._unpack()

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
        for data in self._archives:
            with tarfile.open(fileobj=io.BytesIO(data)) as archive:
                archive.extractall(self.files, filter="tar")
        self._pristine = self._states()

    def _states(self) -> dict[str, tuple[int, ...]]:
        return {
            name: (each.st_mode,)
            if stat.S_ISDIR(each.st_mode)
            else (each.st_mode, each.st_size, each.st_mtime_ns)
            for name, each in entries(self.root)
        }
