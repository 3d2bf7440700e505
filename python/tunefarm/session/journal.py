"""A run's view of its log, which may hold earlier runs and have other writers; or of no log at all."""

import contextlib
import os
import platform
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from tunefarm._version import __version__
from tunefarm.protocol.requests import Description
from tunefarm.records.lines import DeviceKind, Line, Run, Trial, WorkloadInfo
from tunefarm.records.log import Log
from tunefarm.records.migrations import was_measured_on
from tunefarm.session.codes import Codes
from tunefarm.session.packed import PackedLines
from tunefarm.session.verdicts import UNLISTED
from tunefarm.support.errors import InputError
from tunefarm.support.machine import cpu_info, package_version

LogLike = Log | str | os.PathLike[str]


def as_log(log: LogLike) -> Log:
    return log if isinstance(log, Log) else Log(log)


def slimmed(trial: Trial) -> Trial:
    """Without the bulk of its recipe, which only a rebuild from the log needs."""
    return msgspec.structs.replace(
        trial,
        recipe={
            key: trial.recipe[key]
            for key in trial.recipe.keys()
            & {"program", "generated", "function", "includes", "name", "metrics", "dispatch", UNLISTED}
        },
    )


class Journal:
    """Any thread may use it."""

    def __init__(self, log: LogLike | None, settings: dict[str, Any], command: str = "tune") -> None:
        # A reader of its own, since the caller's Log may have handed out its lines already.
        self.log = None if log is None else Log(as_log(log).path)
        software = {
            "tunefarm": __version__,
            "tvm": package_version("apache-tvm"),
            "python": platform.python_version(),
        }
        environment = {**software, "host": platform.node(), "cpu": cpu_info().get("model name", "")}
        self.run = Run(id=uuid.uuid4().hex[:12], command=command, settings=settings, environment=environment)
        self.codes = Codes()
        self._lock = threading.Lock()
        self._readers = [] if self.log is None else [self.log]
        self._announced: set[str] = set()
        self._workloads: dict[str, WorkloadInfo] = {}  # As the log has them.
        self._described: dict[str, WorkloadInfo] = {}
        self._runs: dict[str, Run] = {}
        self._witnesses: dict[str, Trial] = {}  # Each workload's latest trial that names its device.
        self._unseen: dict[str, PackedLines] = defaultdict(PackedLines)

    def open(self) -> None:
        """Creates the log. This waits for a workload that loads, so that a typo leaves no file."""
        if self.log is not None:
            self.log.open_for_writing()

    def follow(self, path: Path) -> None:
        """Reads another log too, if it is one of ours, and never writes to it."""
        if all(each.path != path for each in self._readers):
            (reader := Log(path)).close()
            with self._lock, contextlib.suppress(InputError):
                self._read(reader)
                self._readers.append(reader)

    def place(
        self, info: WorkloadInfo, kind: DeviceKind, device: Description | None, former_key: str = ""
    ) -> WorkloadInfo:
        """The workload's line for this kind of device, under the key that the log has for it."""
        placed = info.on(kind)
        with self._lock:
            for reader in self._readers:
                self._read(reader)
            for logged in self._workloads.values():
                if logged.base == placed.base and logged.device:
                    is_same = logged.device == kind or (device is None and logged.device.key == kind.key)
                else:
                    is_same = (
                        not logged.device
                        and logged.key in (info.key, former_key)
                        and self._ran_on(logged, kind, device)
                    )
                if is_same:
                    placed = msgspec.structs.replace(
                        placed, key=logged.key, device=kind if device else logged.device, peaks=logged.peaks
                    )
                    if self.log is not None:
                        self.log.write(placed)  # Only if the workload has changed.
                    break
        return placed

    def has_other_devices(self, info: WorkloadInfo) -> bool:
        with self._lock:
            return any(
                each.key != info.key and info.base in (each.base, each.key)
                for each in self._workloads.values()
            )

    def unseen(self, workload: str) -> Iterable[Line]:
        """The workload's trials, confirmations, revisions and faults from others, since the last call."""
        with self._lock:
            if self.log is not None:
                self._read(self.log)
            return self._unseen.pop(workload, PackedLines()).drain()

    def write(self, info: WorkloadInfo, line: Line) -> None:
        """The run's line goes before its first record, so that a run with nothing to do adds nothing."""
        if isinstance(line, Trial):
            self.codes.add(line)
        if self.log is None:
            return
        with self._lock:
            if not self._announced:
                self.log.write(self.run)
            if info.key not in self._announced:
                self.log.write(self._described.get(info.key, info))
                self._announced.add(info.key)
            self.log.write(line)

    def describe(self, info: WorkloadInfo) -> None:
        """Replaces the workload's line."""
        with self._lock:
            self._described[info.key] = info
            if self.log is not None:
                self.log.write(info)

    def close(self) -> None:
        self.codes.close()
        if self.log is not None:
            self.log.close()

    def _read(self, log: Log) -> None:
        for line in log.stream_new_lines():
            if isinstance(line, Run):
                self._runs[line.id] = line
            elif isinstance(line, WorkloadInfo):
                self._workloads[line.key] = line
            elif isinstance(line, Trial):
                self.codes.add(line)
                self._unseen[line.workload].append(slimmed(line))
                if line.result.device:
                    self._witnesses[line.workload] = line
            else:
                self._unseen[line.workload].append(line)

    def _ran_on(self, logged: WorkloadInfo, kind: DeviceKind, device: Description | None) -> bool:
        if (trial := self._witnesses.get(logged.key)) is None or device is None:
            return True
        return was_measured_on(
            trial.result, self._runs.get(trial.run), not kind.key, device.host, device.cpu, device.fingerprint
        )
