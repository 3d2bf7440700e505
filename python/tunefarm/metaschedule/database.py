"""Our log as a MetaSchedule database."""

import logging
import sys
from dataclasses import dataclass, field
from typing import Any

from tunefarm.apply.rebuild import trace_of
from tunefarm.kernels import targets
from tunefarm.kernels.tir import standalone
from tunefarm.kernels.tir.compiler import as_module, ms, plain, tvm, tvm_ffi
from tunefarm.metaschedule.candidates import config_and_recipe
from tunefarm.metaschedule.plumbing import plain_target, plug_in
from tunefarm.records import codec, naming
from tunefarm.records.foreign.common import result_of
from tunefarm.records.lines import FarmFault, Trial, WorkloadInfo, trial_id
from tunefarm.records.log import Log
from tunefarm.session.journal import LogLike, as_log
from tunefarm.support.errors import InputError

_FAILED_SECONDS = 1e10  # How TVM records a failure.
_INCIDENTAL_OPTIONS = ("host", "keys", "tag")
_logger = logging.getLogger("tunefarm")


@dataclass
class _Shelf:
    """One workload's trials that have traces, each with the time that TVM is told; the best first."""

    info: WorkloadInfo
    module: Any
    ranked: list[tuple[Trial, float]] = field(default_factory=list)
    failed: list[Trial] = field(default_factory=list)


@plug_in
class Database(ms.database.PyDatabase):  # type: ignore[misc, name-defined]
    """Reads a log, and adds to it what TVM commits. With `target`, only records that match it are seen."""

    def __init__(self, log: LogLike, target: Any = None) -> None:
        self._log = as_log(log)
        self._target = _options(plain_target(target)) if isinstance(target, tvm.target.Target) else target
        self._others = Log(self._log.path)  # To this one, every writer is another.
        self._logged: set[str] = set()
        self._committed: list[Any] = []
        self._modules: dict[tuple[str, str], Any] = {}
        self._shelves: list[_Shelf] = []
        self._stamp: object = None

    def has_workload(self, mod: Any) -> bool:
        return any(_same(mod, each.mod) for each in self._committed) or bool(self._holding(mod))

    def commit_workload(self, mod: Any) -> Any:
        if not self._log.path.exists():
            self._log.open_for_writing()
        found = next((each for each in self._committed if tvm_ffi.structural_equal(mod, each.mod)), None)
        if found is None:
            self._committed.append(found := ms.database.Workload(mod))
        return found

    def commit_tuning_record(self, record: Any) -> None:
        target = {"kind": "unknown"} if record.target is None else plain_target(record.target)
        info = standalone.workload_info(record.workload.mod, "main", target)
        config, recipe = config_and_recipe(record.trace)
        config = codec.as_stored(config)
        result = result_of([float(seconds) for seconds in plain(record.run_secs) or ()])
        # A Runner with the same log has already written a richer line, warm or cold, or a farm's fault.
        for line in self._others.new_lines():
            if isinstance(line, Trial | FarmFault):
                self._logged.add(trial_id(line.workload, line.config))
        own = trial_id(info.key, config)
        cold = trial_id(standalone.workload_key(info.module, target, cold=True), config)
        if own not in self._logged and cold not in self._logged:
            self._log.write(info)
            self._log.write(Trial(id=own, workload=info.key, config=config, result=result, recipe=recipe))

    def get_top_k(self, workload: Any, top_k: int) -> list[Any]:
        entries = [(shelf, *entry) for shelf in self._holding(workload.mod) for entry in shelf.ranked[:top_k]]
        best = sorted(entries, key=lambda entry: entry[2])[:top_k]
        return [_record(shelf.info, workload, trial, seconds) for shelf, trial, seconds in best]

    def get_all_tuning_records(self) -> list[Any]:
        records = []
        for shelf in self._read():
            workload = ms.database.Workload(shelf.module)
            entries = [*shelf.ranked, *((trial, _FAILED_SECONDS) for trial in shelf.failed)]
            records += [_record(shelf.info, workload, trial, seconds) for trial, seconds in entries]
        return records

    def query_tuning_record(self, mod: Any, target: Any, workload_name: str | None = None) -> Any:
        wanted = plain_target(target)
        shelves = [shelf for shelf in self._holding(mod) if shelf.ranked]
        suited = [shelf for shelf in shelves if _suits(shelf.info, wanted)]
        if not suited:
            if shelves:
                listing = naming.listing(shelf.info for shelf in shelves)
                asked = naming.target_text(_options(wanted))
                _logger.warning("%s has that function, but not for %s:%s", self._log.path, asked, listing)
            return None
        shelf = min(
            suited,
            key=lambda each: (
                _options(each.info.target) != _options(wanted),
                each.info.cold,
                each.ranked[0][1],
            ),
        )
        return _record(shelf.info, ms.database.Workload(mod), *shelf.ranked[0])

    def __len__(self) -> int:
        return sum(len(shelf.ranked) + len(shelf.failed) for shelf in self._read())

    def _holding(self, mod: Any) -> list[_Shelf]:
        return [shelf for shelf in self._read() if _same(mod, shelf.module)]

    def _read(self) -> list[_Shelf]:
        """The log as it is now. It is read again only when it has changed."""
        try:
            status = self._log.path.stat()
        except OSError as error:
            raise InputError(f"Cannot read {self._log.path}: {error.strerror}. Check the path.") from None
        if (stamp := (status.st_ino, status.st_size, status.st_mtime_ns)) == self._stamp:
            return self._shelves
        shelves: dict[str, _Shelf] = {}
        if status.st_size:
            for info in self._log.workloads():
                if info.module is not None and naming.matches(info, None, self._target):
                    if info.module not in self._modules:
                        self._modules[info.module] = standalone.stored_module(info)
                    shelves[info.key] = _Shelf(info, self._modules[info.module])
            for best in self._log.winners(k=sys.maxsize):
                if (shelf := shelves.get(best.workload.key)) and trace_of(best.trial):
                    # TVM ranks by time alone, so a lucky first timing is held behind the confirmed winner.
                    floor = shelf.ranked[0][1] * 1.001 if shelf.ranked else 0.0
                    shelf.ranked.append((best.trial, max(best.seconds, floor)))
            for trial in self._log.trials():
                if not trial.result.ok and trace_of(trial) and trial.workload in shelves:
                    shelves[trial.workload].failed.append(trial)
        self._shelves, self._stamp = list(shelves.values()), stamp
        return self._shelves


def _same(one: Any, other: Any) -> bool:
    """Equal but for the function's name, and for the attribute that MetaSchedule adds to each."""
    try:
        return bool(tvm_ffi.structural_equal(as_module(one), as_module(other)))
    except InputError:
        return bool(tvm_ffi.structural_equal(one, other))


def _options(target: targets.Target) -> targets.Target:
    return {name: value for name, value in target.items() if name not in _INCIDENTAL_OPTIONS}


def _suits(info: WorkloadInfo, wanted: targets.Target) -> bool:
    """The record's target has every option that was asked for, on the same architecture."""
    if wanted["kind"] == "llvm" and targets.machine_of(info.target) != targets.machine_of(wanted):
        return False
    return naming.matches(info, None, {k: v for k, v in _options(wanted).items() if k != "mtriple"})


def _record(info: WorkloadInfo, workload: Any, trial: Trial, seconds: float) -> Any:
    trace = trace_of(trial)
    standalone.load_intrinsics(trace, info.target)
    target = None if info.target["kind"] == "unknown" else info.target
    arguments = [["TENSOR", dtype, shape] for dtype, shape in info.arguments] or None
    return ms.database.TuningRecord.from_json([trace, [seconds], target, arguments], workload)
