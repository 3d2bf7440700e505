"""Temporary folders that do not outlive their owner.

The owner holds a lock on the folder, which the kernel releases however it dies. Anyone who can take
that lock may remove the folder.
"""

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
import weakref
from pathlib import Path

from tunefarm.support.closing import Closable
from tunefarm.support.surroundings import MachineFault

# Strict, so that a user's own /tmp/tunefarm-results is never swept.
_NAME = re.compile(r"tunefarm-[0-9a-f]{12}\.tmp")
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

_held: set[int] = set()
_swept: set[str] = set()


def _drop_inherited_locks() -> None:
    """A forked child shares its parent's locks, and would make a dead owner look alive."""
    while _held:
        with contextlib.suppress(OSError):
            os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


def remove_folder(path: str | Path) -> None:
    """Removes all that it can, read-only subfolders included."""
    shutil.rmtree(path, ignore_errors=True)
    if os.path.isdir(path) and not os.path.islink(path):
        with contextlib.suppress(OSError):
            os.chmod(path, 0o700)
            for parent, folders, _ in os.walk(path):
                for folder in (os.path.join(parent, name) for name in folders):
                    if not os.path.islink(folder):
                        os.chmod(folder, 0o700)
        shutil.rmtree(path, ignore_errors=True)


def sweep(parent: str) -> None:
    """Removes this user's scratch folders under `parent` whose owners have died."""
    try:
        names = os.listdir(parent)
    except OSError:
        return
    for name in filter(_NAME.fullmatch, names):
        path = os.path.join(parent, name)
        with contextlib.suppress(OSError):
            lock = os.open(path, _OPEN_FOLDER)
            try:
                if os.fstat(lock).st_uid == os.geteuid():
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove_folder(path)
            finally:
                os.close(lock)


def _create(parent: str) -> tuple[str, int]:
    # Another process may sweep the folder between its creation and its locking. Then make another.
    while True:
        path = os.path.join(parent, f"tunefarm-{os.urandom(6).hex()}.tmp")
        os.mkdir(path, 0o700)
        try:
            lock = os.open(path, _OPEN_FOLDER)
        except FileNotFoundError:
            continue
        _held.add(lock)
        # Where the file system has no locks, no sweeper gets one either.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if os.path.isdir(path):
            return path, lock
        _held.discard(lock)
        os.close(lock)


def _release(path: str, lock: int, owner: int) -> None:
    if os.getpid() == owner:
        remove_folder(path)
        _held.discard(lock)
        os.close(lock)


class Scratch(Closable):
    """A private temporary folder, removed on `close`, on garbage collection, at exit or after a kill."""

    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        if parent not in _swept:
            _swept.add(parent)
            sweep(parent)
        try:
            path, lock = _create(parent)
        except OSError as error:
            raise MachineFault(
                f"Cannot make a temporary folder in {parent}: {error.strerror}. Set TMPDIR to another place."
            ) from None
        self.path = Path(path)
        self._release = weakref.finalize(self, _release, path, lock, os.getpid())

    def close(self) -> None:
        self._release()
