"""A run's view of its log, which may hold earlier runs and have other writers; or of no log at all."""

import os
import platform
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec

from tunefarm._version import __version__
from tunefarm.records.lines import Line, Run, Trial, WorkloadInfo
from tunefarm.records.log import Log
from tunefarm.session.codes import Codes
from tunefarm.session.packed import PackedLines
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
            for key in trial.recipe.keys() & {"program", "generated", "function", "includes", "name"}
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
        self._announced: set[str] = set()
        self._unseen: dict[str, PackedLines] = defaultdict(PackedLines)

    def open(self) -> None:
        """Creates the log. This waits for a workload that loads, so that a typo leaves no file."""
        if self.log is not None:
            self.log.open_for_writing()

    def unseen(self, workload: str) -> Iterable[Line]:
        """The workload's trials, confirmations, revisions and faults from others, since the last call."""
        with self._lock:
            for line in self.log.stream_new_lines() if self.log else ():
                if isinstance(line, Trial):
                    self.codes.add(line)
                if not isinstance(line, Run | WorkloadInfo):
                    self._unseen[line.workload].append(slimmed(line) if isinstance(line, Trial) else line)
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
                self.log.write(info)
                self._announced.add(info.key)
            self.log.write(line)

    def close(self) -> None:
        self.codes.close()
        if self.log is not None:
            self.log.close()
