"""What stays with the user and out of logs: their workloads, and which code they have measured themselves."""

import contextlib
import os
from pathlib import Path

import msgspec

from tunefarm.builder.worker import ArtifactCache
from tunefarm.kernels.spec import Source
from tunefarm.kernels.task import Task
from tunefarm.records.lines import WorkloadInfo, fingerprint
from tunefarm.records.results import Config
from tunefarm.support.machine import cache_folder

_WORKLOAD_BYTES = 16 << 20  # One that captures large arrays is not kept.
_ALL_WORKLOADS_BYTES = 256 << 20


def keep_workload(task: Task) -> None:
    """So that a log serves its owner when the notebook is closed or the files are gone."""
    source = task.spec.source
    folders = {_root_of(path) for path, _ in source.helpers if source.pickled}
    data = msgspec.msgpack.encode(
        msgspec.structs.replace(source, files=tuple(task.spec.files.items()), folders=tuple(sorted(folders)))
    )
    if (source.text or source.pickled) and len(data) <= _WORKLOAD_BYTES:
        with contextlib.suppress(OSError):
            _workloads().add(_name_of(task.info), data, ".workload")


def kept_workload(info: WorkloadInfo) -> Source | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        if entry := (cache := _workloads()).find(_name_of(info)):
            return msgspec.msgpack.decode((cache.folder / entry.artifact).read_bytes(), type=Source)
    return None


class OwnCandidates:
    """Those that bring code or unlisted knob values, which a log alone does not get run."""

    def __init__(self) -> None:
        self._known: set[str] = set()
        self._read_bytes = 0

    def add(self, config: Config, code: object) -> None:
        with contextlib.suppress(OSError), open(_folder() / "measured", "a") as file:
            file.write(f"{fingerprint(config, code)}\n")

    def holds(self, config: Config, code: object) -> bool:
        with contextlib.suppress(OSError), open(_folder() / "measured", "rb") as file:
            file.seek(self._read_bytes)
            self._known.update(file.read().decode("latin-1").split())
            self._read_bytes = file.tell()
        return fingerprint(config, code) in self._known


def _folder() -> Path:
    """Raises OSError unless it is this user's alone: a cache may be shared."""
    folder = cache_folder() / f"private-{os.getuid()}"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if (status := folder.lstat()).st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(folder)
    return folder


def _workloads() -> ArtifactCache:
    return ArtifactCache(_folder() / "workloads", _ALL_WORKLOADS_BYTES)


def _name_of(info: WorkloadInfo) -> str:
    return fingerprint(info.base or info.key, info.basis, info.files)


def _root_of(module: str) -> str:
    """The folder from which a module's file is imported."""
    return str(next(each for each in Path(module).parents if not (each / "__init__.py").exists()))
