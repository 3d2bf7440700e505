"""The store of results: what earlier runs learnt, in a folder that several machines may share.

Each run writes files of its own, and each file appears whole or not at all, so no lock is needed. They hold
names, sizes, knob values and measurements, and never code.
"""

import contextlib
import logging
import os
import random
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from tunefarm.kernels.space import config_key
from tunefarm.records.lines import WorkloadInfo, fingerprint
from tunefarm.records.results import Config
from tunefarm.search.experience import Sample, thinned
from tunefarm.search.transfer import Column, stem
from tunefarm.support.errors import TunefarmError
from tunefarm.support.files import whole_file
from tunefarm.support.machine import cache_folder

STORE_VERSION = 1
OFF = "off"
DEFAULT_LIMIT_BYTES = 64 << 20
MAX_FILE_BYTES = 4 << 20
_FILES_READ = 32  # For one workload: those of the very same kernel first, then the newest.
_DRAFT_LIFE_SECONDS = 24 * 3600
_NAME = re.compile(r"(?P<family>[0-9a-f]{20})-(?P<kernel>[0-9a-f]{20})-[0-9a-f]{16}\.json")
_LIMIT_FILE = "tunefarm-store-limit"

_logger = logging.getLogger("tunefarm")


class _Stored(msgspec.Struct):
    tunefarm_store: Annotated[int, msgspec.Meta(le=STORE_VERSION)]
    workload: WorkloadInfo
    trials: int
    samples: list[Sample]
    winner: Config | None = None


class _File(NamedTuple):
    written: float
    path: Path
    size_bytes: int
    family: str
    kernel: str


class Contents(msgspec.Struct):
    folder: str
    size_bytes: int
    limit_bytes: int
    unreadable: int  # Files that are damaged, or of a later release.
    workloads: list[tuple[WorkloadInfo, int]]  # With their trials.


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._writer = secrets.token_hex(8)
        self._read: set[Path] = set()

    @classmethod
    def chosen(cls, setting: str | os.PathLike[str] | None = None) -> "Store | None":
        """By the option, else TUNEFARM_STORE, else in the cache folder. None if it is switched off."""
        setting = setting or os.environ.get("TUNEFARM_STORE") or cache_folder() / "results"
        return None if str(setting) == OFF else cls(Path(setting).expanduser().absolute())

    def columns_like(self, info: WorkloadInfo) -> list[Column]:
        """Those that it has not given before. Runs of one column are joined."""
        family, kernel = _family(info), _kernel(info)
        files = [each for each in self._files() if each.family == family or each.kernel == kernel]
        paths = [each.path for each in sorted(files, key=lambda each: each.kernel != kernel)[:_FILES_READ]]
        runs = defaultdict(list)
        for stored in filter(None, map(_load, [path for path in paths if path not in self._read])):
            runs[stored.workload.key].append(stored)
        self._read.update(paths)
        return list(map(_joined, runs.values()))

    def knows(self, name: str) -> bool:
        """Whether it has results of a workload of this name."""
        return any(each.family == fingerprint(stem(name)) for each in self._files())

    def write(self, column: Column) -> None:
        """Replaces what this run wrote of it before. A store that cannot be written costs the run nothing."""
        info = column.info
        # No source, path or program goes to a folder that others read.
        public = ("key", "base", "name", "kind", "target", "device", "sizes", "arguments", "objective")
        described = WorkloadInfo(**{name: getattr(info, name) for name in public})
        samples = thinned(column.samples, random.Random(0), info.objective)
        data = msgspec.json.encode(_Stored(STORE_VERSION, described, column.trials, samples, column.winner))
        path = (
            self.folder / f"{_family(info)}-{_kernel(info)}-{fingerprint(self._writer, info.key)[:16]}.json"
        )
        self._read.add(path)
        try:
            if len(data) <= MAX_FILE_BYTES:
                with whole_file(path) as file:
                    file.write(data)
                self.shrink(self.limit_bytes)
        except TunefarmError as error:
            _logger.warning("These results are not in the store. %s", error)

    @property
    def limit_bytes(self) -> int:
        """It is kept in the folder, so that every writer holds to the same."""
        try:
            return max(int(_small_file(self.folder / _LIMIT_FILE)), 1)
        except (OSError, ValueError):
            return DEFAULT_LIMIT_BYTES

    def set_limit(self, size_bytes: int) -> None:
        with whole_file(self.folder / _LIMIT_FILE) as file:
            file.write(b"%d\n" % size_bytes)
        self.shrink(size_bytes)

    def shrink(self, size_bytes: int) -> None:
        """Deletes the oldest results beyond that size, and drafts that killed writers left. Nothing else."""
        total = 0
        for each in self._files():
            if (total := total + each.size_bytes) > size_bytes or not size_bytes:
                with contextlib.suppress(OSError):
                    each.path.unlink()
        with contextlib.suppress(OSError):
            for draft in self.folder.glob(".tunefarm-*.part"):
                if time.time() - draft.lstat().st_mtime > _DRAFT_LIFE_SECONDS:
                    draft.unlink()

    def contents(self) -> Contents:
        files, unreadable = self._files(), 0
        workloads: dict[str, tuple[WorkloadInfo, int]] = {}
        for stored in (_load(each.path) for each in files):
            if stored is None:
                unreadable += 1
            elif stored.trials >= workloads.get(stored.workload.key, (None, 0))[1]:
                workloads[stored.workload.key] = stored.workload, stored.trials
        size_bytes = sum(each.size_bytes for each in files)
        return Contents(str(self.folder), size_bytes, self.limit_bytes, unreadable, list(workloads.values()))

    def _files(self) -> list[_File]:
        """The newest first."""
        return sorted(self._listed(), reverse=True)

    def _listed(self) -> Iterator[_File]:
        with contextlib.suppress(OSError), os.scandir(self.folder) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):  # Another writer may have just deleted it.
                    if (name := _NAME.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                        status = entry.stat()
                        yield _File(status.st_mtime, Path(entry.path), status.st_size, *name.groups())


def _family(info: WorkloadInfo) -> str:
    return fingerprint(stem(info.name))


def _kernel(info: WorkloadInfo) -> str:
    return fingerprint(info.base or info.key)


def _small_file(path: Path) -> bytes:
    with open(
        os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb"
    ) as file:  # A pipe in its place must not hang a run.
        return file.read(MAX_FILE_BYTES) or b""


def _load(path: Path) -> _Stored | None:
    try:
        return msgspec.json.decode(_small_file(path), type=_Stored)
    except (OSError, ValueError, msgspec.DecodeError, RecursionError):
        return None


def _joined(runs: list[_Stored]) -> Column:
    """`runs` has the newest first, and its results stand."""
    samples = {config_key(sample.config): sample for run in reversed(runs) for sample in run.samples}
    trials = max(len(samples), *(run.trials for run in runs))
    longest = max(runs, key=lambda run: (run.winner is not None, run.trials))
    return Column(runs[0].workload, list(samples.values()), trials, longest.winner)
