"""Our log as a MetaSchedule database."""

import logging
import sys
from dataclasses import dataclass, field
from typing import Any

from tunefarm.apply.rebuild import trace_of
from tunefarm.kernels.tir import standalone
from tunefarm.metaschedule.candidates import config_and_recipe
from tunefarm.records import codec, naming
from tunefarm.records.foreign.common import result_of
from tunefarm.records.lines import FarmFault, Trial, WorkloadInfo, trial_id
from tunefarm.records.log import Log
from tunefarm.session.journal import LogLike, as_log
from tunefarm.support.errors import InputError
from tunefarm.tvm_api import plug_ins, scheduling, targets
from tunefarm.tvm_api.compiler import as_module, same_program
from tunefarm.tvm_api.plug_ins import plain_target, plug_in

_INCIDENTAL_OPTIONS = ("host", "keys", "tag")
_logger = logging.getLogger("tunefarm")


@dataclass
class _Records:
    """One workload's trials that have traces, each with the time that TVM is told; the best first."""

    info: WorkloadInfo
    module: Any
    ranked: list[tuple[Trial, float]] = field(default_factory=list)
    failed: list[Trial] = field(default_factory=list)


@plug_in
class Database(plug_ins.DatabaseBase):  # type: ignore[misc]
    """Reads a log, and adds to it what TVM commits. With `target`, only records that match it are seen."""

    def __init__(self, log: LogLike, target: Any = None) -> None:
        self._log = as_log(log)
        self._target = _options(plain_target(target)) if plug_ins.is_target(target) else target
        self._others = Log(self._log.path)  # To this one, every writer is another.
        self._logged: set[str] = set()
        self._bases: dict[str, str] = {}  # A Runner's keys name its device, which TVM's records do not.
        self._committed: list[Any] = []
        self._modules: dict[tuple[str, str], Any] = {}
        self._by_workload: list[_Records] = []
        self._stamp: object = None

    def has_workload(self, mod: Any) -> bool:
        return any(_same(mod, each.mod) for each in self._committed) or bool(self._holding(mod))

    def commit_workload(self, mod: Any) -> Any:
        if not self._log.path.exists():
            self._log.open_for_writing()
        found = next((each for each in self._committed if same_program(mod, each.mod)), None)
        if found is None:
            self._committed.append(found := plug_ins.database_workload(mod))
        return found

    def commit_tuning_record(self, record: Any) -> None:
        target = {"kind": "unknown"} if record.target is None else plain_target(record.target)
        info = standalone.workload_info(record.workload.mod, "main", target)
        config, recipe = config_and_recipe(record.trace)
        config = codec.as_stored(config)
        result = result_of(plug_ins.seconds_of(record))
        # A Runner with the same log has already written a richer line, warm or cold, or a farm's fault.
        for line in self._others.new_lines():
            if isinstance(line, WorkloadInfo):
                self._bases[line.key] = line.base or line.key
            elif isinstance(line, Trial | FarmFault):
                self._logged.add(trial_id(self._bases.get(line.workload, line.workload), line.config))
        own = trial_id(info.key, config)
        cold = trial_id(standalone.workload_key(info.module, target, cold=True), config)
        if own not in self._logged and cold not in self._logged:
            self._log.write(info)
            self._log.write(Trial(id=own, workload=info.key, config=config, result=result, recipe=recipe))

    def get_top_k(self, workload: Any, top_k: int) -> list[Any]:
        entries = [(group, *entry) for group in self._holding(workload.mod) for entry in group.ranked[:top_k]]
        best = sorted(entries, key=lambda entry: entry[2])[:top_k]
        return [_record(group.info, workload, trial, seconds) for group, trial, seconds in best]

    def get_all_tuning_records(self) -> list[Any]:
        records = []
        for group in self._read():
            workload = plug_ins.database_workload(group.module)
            entries = [*group.ranked, *((trial, plug_ins.FAILED_SECONDS) for trial in group.failed)]
            records += [_record(group.info, workload, trial, seconds) for trial, seconds in entries]
        return records

    def query_tuning_record(self, mod: Any, target: Any, workload_name: str | None = None) -> Any:
        wanted = plain_target(target)
        groups = [group for group in self._holding(mod) if group.ranked]
        suited = [group for group in groups if _suits(group.info, wanted)]
        if not suited:
            if groups:
                listing = naming.listing(group.info for group in groups)
                asked = naming.target_text(_options(wanted))
                _logger.warning("%s has that function, but not for %s:%s", self._log.path, asked, listing)
            return None
        group = min(
            suited,
            key=lambda each: (
                _options(each.info.target) != _options(wanted),
                each.info.cold,
                each.ranked[0][1],
            ),
        )
        return _record(group.info, plug_ins.database_workload(mod), *group.ranked[0])

    def __len__(self) -> int:
        return sum(len(group.ranked) + len(group.failed) for group in self._read())

    def _holding(self, mod: Any) -> list[_Records]:
        return [group for group in self._read() if _same(mod, group.module)]

    def _read(self) -> list[_Records]:
        """The log as it is now. It is read again only when it has changed."""
        try:
            status = self._log.path.stat()
        except OSError as error:
            raise InputError(f"Cannot read {self._log.path}: {error.strerror}. Check the path.") from None
        if (stamp := (status.st_ino, status.st_size, status.st_mtime_ns)) == self._stamp:
            return self._by_workload
        groups: dict[str, _Records] = {}
        if status.st_size:
            for info in self._log.workloads():
                if info.module is not None and naming.matches(info, None, self._target):
                    if info.module not in self._modules:
                        self._modules[info.module] = scheduling.stored_module(info)
                    groups[info.key] = _Records(info, self._modules[info.module])
            for best in self._log.winners(k=sys.maxsize):
                if (group := groups.get(best.workload.key)) and trace_of(best.trial):
                    # TVM ranks by time alone, so a lucky first timing is held behind the confirmed winner.
                    floor = group.ranked[0][1] * 1.001 if group.ranked else 0.0
                    group.ranked.append((best.trial, max(best.seconds, floor)))
            for trial in self._log.trials():
                if not trial.result.ok and trace_of(trial) and trial.workload in groups:
                    groups[trial.workload].failed.append(trial)
        self._by_workload, self._stamp = list(groups.values()), stamp
        return self._by_workload


def _same(one: Any, other: Any) -> bool:
    """Equal but for the function's name, and for the attribute that MetaSchedule adds to each."""
    try:
        return same_program(as_module(one), as_module(other))
    except InputError:
        return same_program(one, other)


def _options(target: targets.Target) -> targets.Target:
    return {name: value for name, value in target.items() if name not in _INCIDENTAL_OPTIONS}


def _suits(info: WorkloadInfo, wanted: targets.Target) -> bool:
    """The record's target has every option that was asked for, on the same architecture."""
    if wanted["kind"] == "llvm" and targets.machine_of(info.target) != targets.machine_of(wanted):
        return False
    return naming.matches(info, None, {k: v for k, v in _options(wanted).items() if k != "mtriple"})


def _record(info: WorkloadInfo, workload: Any, trial: Trial, seconds: float) -> Any:
    return plug_ins.tuning_record(info, workload, trace_of(trial), seconds)
