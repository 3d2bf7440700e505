"""Artifacts kept between runs, named by the hash of all that went into them."""

import contextlib
import fcntl
import os
import shutil
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from tunefarm.support.errors import SetupError
from tunefarm.support.machine import cache_folder

DEFAULT_MAX_BYTES = 2 << 30
IN_USE_SECONDS = 900  # Another run may be about to time anything used more recently than this.
_FORMATS = ("so", "tar", "o", "py", "opencl", "pickle", "pt")


@dataclass(frozen=True)
class ArtifactCache:
    """Files appear whole, by renaming, so runs can share the folder with no lock between them."""

    folder: Path
    max_bytes: int = DEFAULT_MAX_BYTES

    @classmethod
    def at(cls, folder: str | os.PathLike[str] | None, max_bytes: int = DEFAULT_MAX_BYTES) -> "ArtifactCache":
        return cls((Path(folder).absolute() if folder else cache_folder()) / "artifacts-v1", max_bytes)

    def find(self, key: str) -> Path | None:
        for path in (self.folder / f"{key}.{extension}" for extension in _FORMATS):
            with contextlib.suppress(OSError):
                os.utime(path)
                return path
        return None

    def add(self, key: str, artifact: Path) -> Path:
        partial = self.folder / f"{uuid.uuid4().hex}.partial"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(artifact, partial)
            with partial.open("rb") as written:
                os.fdatasync(written.fileno())  # Or a power cut could leave an empty file under a good name.
            return partial.replace(self.folder / f"{key}{artifact.suffix}")
        except OSError as error:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise self._unusable(error) from None

    def join(self) -> int:
        """Marks the cache as in use until `leave` is given the descriptor that this returns."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.folder, os.O_RDONLY)
        except OSError as error:
            raise self._unusable(error) from None
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor

    def leave(self, descriptor: int) -> None:
        """The last run to leave trims the cache to its cap, sparing nothing."""
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.trim(spare_seconds=0)
        except OSError:
            self.trim()
        finally:
            os.close(descriptor)

    def trim(self, spare_seconds: float = IN_USE_SECONDS) -> None:
        """Removes the least recently used artifacts beyond the cap, and what killed builds left."""
        entries = []
        for path in self.folder.glob("*"):
            with contextlib.suppress(OSError):
                entries.append(((status := path.stat()).st_mtime, status.st_size, path))
        excess = sum(size for _, size, _ in entries) - self.max_bytes
        for used_at, size, path in sorted(entries):
            if (excess > 0 or path.suffix == ".partial") and used_at <= time.time() - spare_seconds:
                with contextlib.suppress(OSError):
                    path.unlink()
                excess -= size

    def _unusable(self, error: OSError) -> SetupError:
        return SetupError(
            f"Cannot write to the artifact cache {self.folder}: {error.strerror}. "
            "Set TUNEFARM_CACHE_DIR to a writable folder with free space."
        )
