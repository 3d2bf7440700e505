"""One build inside a worker, and the cache of artifacts that it goes through."""

import contextlib
import fcntl
import os
import random
import tempfile
import time
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import msgspec

from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import Plan
from tunefarm.records.lines import digest, file_digest
from tunefarm.records.results import BuildResult
from tunefarm.records.status import Cause, MeasureErrorNo, Stage
from tunefarm.support.errors import InvalidConfig, SetupError, TunefarmError
from tunefarm.support.machine import cache_folder
from tunefarm.support.tools import CompileError

MESSAGE_CHARACTERS = 600
OUTPUT_CHARACTERS = 2000
DEFAULT_MAX_BYTES = 2 << 30
IN_USE_SECONDS = 900  # Another run may be about to time anything used more recently than this.
_ADDS_BETWEEN_TRIMS = 512
_SYSTEM_FOLDERS = ("/usr/", "/lib/", "/lib64/")
_chance = random.SystemRandom()  # Forked workers would all draw the same numbers from any other.


class Order(Protocol):
    """Something that a worker can plan and build."""

    @property
    def preload(self) -> tuple[str, ...]: ...

    def plan(self, toolchain: Toolchain) -> Plan: ...


class Entry(msgspec.Struct, frozen=True):
    artifact: str  # Its file's name: its digest, then its format.
    read: dict[str, str | None]  # The digests of the headers and libraries that went into it.


@dataclass(frozen=True)
class ArtifactCache:
    """Files appear whole and are verified when they are used, so runs share the folder freely."""

    folder: Path
    max_bytes: int = DEFAULT_MAX_BYTES

    @classmethod
    def at(cls, folder: str | os.PathLike[str] | None, max_bytes: int = DEFAULT_MAX_BYTES) -> "ArtifactCache":
        return cls((Path(folder).absolute() if folder else cache_folder()) / "artifacts-v1", max_bytes)

    def find(self, key: str) -> Entry | None:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            entry = msgspec.json.decode((note := self.folder / f"{key}.json").read_bytes(), type=Entry)
            path = self.folder / entry.artifact
            if digest(path.read_bytes()) == path.stem and all(
                file_digest(name) == held for name, held in entry.read.items()
            ):
                os.utime(note)
                os.utime(path)
                return entry
        return None

    def add(self, key: str, data: bytes, suffix: str, read: Iterable[str] = ()) -> Entry:
        entry = Entry(self.keep(data, suffix).name, {name: file_digest(name) for name in read})
        self._write(f"{key}.json", msgspec.json.encode(entry))
        return entry

    def made(self, key: str, make: Callable[[], bytes]) -> bytes:
        entry = self.find(key) or self.add(key, make(), ".o")
        return (self.folder / entry.artifact).read_bytes()

    def keep(self, data: bytes, suffix: str) -> Path:
        if not _chance.randrange(_ADDS_BETWEEN_TRIMS):
            self.trim()
        return self._write(digest(data) + suffix, data)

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
        """Removes the least recently used files beyond the cap, and what killed builds left."""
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

    def _write(self, name: str, data: bytes) -> Path:
        partial = self.folder / f"{uuid.uuid4().hex}.partial"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(data)
            return partial.replace(self.folder / name)
        except OSError as error:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise self._unusable(error) from None

    def _unusable(self, error: OSError) -> SetupError:
        return SetupError(
            f"Cannot write to the artifact cache {self.folder}: {error.strerror}. "
            "Set TUNEFARM_CACHE_DIR to a writable folder with free space."
        )


def failed_build(
    error_no: MeasureErrorNo,
    cause: Cause,
    message: str,
    output: str,
    seconds: float,
    recipe: dict[str, Any] | None = None,
) -> BuildResult:
    stage = Stage.INSTANTIATE if error_no is MeasureErrorNo.INSTANTIATION_ERROR else Stage.BUILD
    return BuildResult(
        error_no=error_no,
        error_msg=message[:MESSAGE_CHARACTERS],
        time_cost=seconds,
        stage=stage.value,
        cause=cause.value,
        output=output[-OUTPUT_CHARACTERS:],
        recipe=recipe or {},
    )


@lru_cache(maxsize=1)
def _workshop(pid: int) -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


@contextlib.contextmanager
def _empty_folder() -> Iterator[Path]:
    """Its subfolders stay for the next build, since removing one can take a disk milliseconds."""
    (folder := Path(_workshop(os.getpid()).name)).mkdir(parents=True, exist_ok=True)
    try:
        yield folder
    finally:
        for parent, _, names in os.walk(folder):
            for name in names:
                os.unlink(os.path.join(parent, name))


def build(order: Order, toolchain: Toolchain, cache: ArtifactCache) -> BuildResult:
    """Raises only for a broken set-up or workload, which no other candidate would escape."""
    began = time.monotonic()
    recipe: dict[str, Any] = {}
    try:
        plan = order.plan(replace(toolchain, objects=cache))
        recipe = plan.recipe
        entry = found = cache.find(plan.key)
        if entry is None:
            with _empty_folder() as folder:
                artifact = plan.make(folder)
                entry = cache.add(plan.key, artifact.read_bytes(), artifact.suffix, plan.read(folder))
        if own := {name: held for name, held in entry.read.items() if not name.startswith(_SYSTEM_FOLDERS)}:
            recipe = {**recipe, "includes": own}
        return BuildResult(
            filename=str(cache.folder / entry.artifact),
            time_cost=time.monotonic() - began,
            cached=bool(found),
            recipe=recipe,
        )
    except TunefarmError:
        raise
    except InvalidConfig as error:
        failure = (MeasureErrorNo.INSTANTIATION_ERROR, Cause.INVALID_CONFIG, str(error), "")
    except CompileError as error:
        failure = (MeasureErrorNo.COMPILE_HOST, Cause.COMPILE_ERROR, str(error), error.output)
    except Exception as error:
        cause = Cause.OUT_OF_MEMORY if isinstance(error, MemoryError) else Cause.COMPILE_ERROR
        failure = (
            MeasureErrorNo.COMPILE_HOST,
            cause,
            f"{type(error).__name__}: {error}",
            traceback.format_exc(),
        )
    return failed_build(*failure, time.monotonic() - began, recipe)
