"""A run's view of its log, which may hold earlier runs and have other writers; or of no log at all."""

import os
import platform
import uuid
from collections import defaultdict
from typing import Any

import msgspec

from tunefarm._version import __version__
from tunefarm.records import codec
from tunefarm.records.lines import Confirmation, Run, Trial, WorkloadInfo
from tunefarm.records.log import Candidate, Log
from tunefarm.records.results import BuildResult, Config, MeasureResult
from tunefarm.support.machine import cpu_info, package_version

LogLike = Log | str | os.PathLike[str]


def as_log(log: LogLike) -> Log:
    return log if isinstance(log, Log) else Log(log)


class Journal:
    def __init__(self, log: LogLike | None, settings: dict[str, Any], command: str = "tune") -> None:
        # A reader of its own, since the caller's Log may have handed out its lines already.
        self.log = None if log is None else Log(as_log(log).path)
        software = {
            "tunefarm": __version__,
            "tvm": package_version("apache-tvm"),
            "python": platform.python_version(),
        }
        environment = {**software, "host": platform.node(), "cpu": cpu_info().get("model name", "")}
        self._run = Run(id=uuid.uuid4().hex[:12], command=command, settings=settings, environment=environment)
        self.run_id = self._run.id
        self._announced = False
        self._unseen: dict[str, list[Trial]] = defaultdict(list)
        self._confirmations: dict[str, Confirmation] = {}
        self._confirmed_last: set[str] = set()

    def open(self) -> None:
        """Creates the log. This waits for a workload that loads, so that a typo leaves no file."""
        if self.log is not None:
            self.log.open_for_writing()

    def unseen_trials(self, workload: str) -> list[Trial]:
        for line in self.log.new_lines() if self.log else ():
            if isinstance(line, Trial):
                slim = {"program": line.recipe["program"]} if "program" in line.recipe else {}
                self._unseen[line.workload].append(msgspec.structs.replace(line, recipe=slim))
                self._confirmed_last.discard(line.workload)
            elif isinstance(line, Confirmation):
                self._confirmations[line.workload] = line
                self._confirmed_last.add(line.workload)
        return self._unseen.pop(workload, [])

    def confirmation(self, workload: str) -> tuple[Confirmation | None, bool]:
        """The latest one, and whether no trial has come after it."""
        return self._confirmations.get(workload), workload in self._confirmed_last

    def append(
        self, candidate: Candidate, result: MeasureResult, build: BuildResult, predicted: float | None
    ) -> None:
        if not result.farm_fault:
            self._confirmed_last.discard(candidate.info.key)
        if log := self._announce():
            log.append(candidate, result, build=build, run=self._run.id, predicted=predicted)

    def begin(self, settings: dict[str, Any]) -> None:
        """Writes the run's line now, with settings that were not known at first."""
        self._run = msgspec.structs.replace(self._run, settings=settings)
        self.open()
        self._announce()

    def append_repeated(
        self, info: WorkloadInfo, config: Config, result: MeasureResult, recipe: dict[str, Any]
    ) -> None:
        """One of many measurements of a candidate, each of which gets an id of its own."""
        if log := self._announce():
            log.write(info)
            identity, config = uuid.uuid4().hex[:16], codec.as_stored(config)
            log.write(
                Trial(
                    id=identity,
                    workload=info.key,
                    config=config,
                    result=result,
                    run=self.run_id,
                    recipe=recipe,
                )
            )

    def confirm(self, confirmation: Confirmation) -> None:
        self._confirmations[confirmation.workload] = confirmation
        self._confirmed_last.add(confirmation.workload)
        if log := self._announce():
            log.write(msgspec.structs.replace(confirmation, run=self._run.id))

    def close(self) -> None:
        if self.log is not None:
            self.log.close()

    def _announce(self) -> Log | None:
        """Writes the run's line before its first record, so that a run with nothing to do adds nothing."""
        if self.log is not None and not self._announced:
            self.log.write(self._run)
            self._announced = True
        return self.log
