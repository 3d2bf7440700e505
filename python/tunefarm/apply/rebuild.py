"""Building a logged trial again: from its trace or program if it has one, else from its workload's file."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from tunefarm.builder.worker import Order
from tunefarm.checking.arguments import Blobs
from tunefarm.kernels.candidates import logged
from tunefarm.kernels.snapshot import task_from_snapshot
from tunefarm.kernels.spec import BUILT_INS, COMPILER_PRELOAD, WORKER_ENVIRONMENT, WorkloadLike
from tunefarm.kernels.task import LOAD_TIMEOUT_SECONDS, Job, Task, load_task
from tunefarm.kernels.tir.kernel import UNTUNED
from tunefarm.kernels.tir.logged import GeneratedOrder
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import Plan
from tunefarm.pool import TaskTimeout, Worker, WorkerDied
from tunefarm.protocol.requests import Problem
from tunefarm.records.lines import Trial, WorkloadInfo
from tunefarm.records.naming import label
from tunefarm.records.results import BuildResult, Config
from tunefarm.support.errors import InputError

_logger = logging.getLogger("tunefarm")


def trace_of(trial: Trial) -> Any:
    """The trial's schedule as MetaSchedule stores it, if it has one."""
    return trial.recipe.get("trace") or ([[], []] if trial.config == UNTUNED else None)


class TraceOrder(msgspec.Struct, frozen=True):
    info: WorkloadInfo
    trace: Any
    prepacked: bool

    @property
    def preload(self) -> tuple[str, ...]:
        return COMPILER_PRELOAD

    def plan(self, toolchain: Toolchain) -> Plan:
        from tunefarm.kernels.tir import standalone
        from tunefarm.tvm_api import scheduling

        target = self.info.target
        schedule = scheduling.replay(scheduling.stored_module(self.info), self.trace, target)
        steps = [str(step) for step in schedule.trace.as_python()]
        return standalone.plan(
            schedule.mod, target, toolchain, prepacked=self.prepacked, trace=self.trace, schedule=steps
        )


class Rebuilder:
    """Makes orders and jobs for one workload's trials. `source` stands in for the file that the log names."""

    def __init__(self, info: WorkloadInfo, source: WorkloadLike | None = None) -> None:
        if info.module is None and info.source is None and info.snapshot is None and source is None:
            raise InputError(
                f"The log holds neither the program of {label(info)!r} nor the name of its file, so it "
                "cannot be built again. If tunefarm wrote the log, name the file with --workload-file."
            )
        if info.target["kind"] == "unknown":
            raise InputError(f"The log names no target for {label(info)!r}, so it cannot be built again.")
        self.info, self._source = info, source
        self.was_named = source is not None

    def order(self, trial: Trial, *, as_timed: bool = True) -> Order:
        """As timed, a kernel may expect repacked weights; otherwise it repacks them itself."""
        if self.info.module is not None and (trace := trace_of(trial)):
            return TraceOrder(self.info, trace, as_timed)
        if trial.recipe.get("packed"):
            raise InputError(
                f"{label(self.info)!r} was timed with a model's packed weights, so it cannot be built alone. "
                "Build the model from this log with: tunefarm tune MODEL --trials 0 --output lib.so"
            )
        if self.info.module is not None and "generated" in trial.recipe:
            return GeneratedOrder(self.info, trial.config, trial.recipe)
        return logged(self.task, trial).order

    def job(self, trial: Trial, build: BuildResult) -> Job:
        if "interface" not in build.recipe:
            return logged(self.task, trial).job(build)
        job: Job = build.recipe["interface"].job(*self._problem, build.filename, build.time_cost)
        return job

    @cached_property
    def task(self) -> Task:
        """The workload, loaded as it was when the log was written. This runs its file, or the log's copy."""
        try:
            return self._from_file()
        except InputError:
            if self._source is not None or self.info.snapshot is None:
                raise
        return task_from_snapshot(self.info)

    def _from_file(self) -> Task:
        info, source = self.info, self._source or self.info.source
        if source is None:
            raise InputError(
                f"That record has no trace, and the log names no file for {label(info)!r}. "
                "Name it with --workload-file."
            )
        if self._source is None and source not in BUILT_INS and not os.path.isfile(str(source)):
            raise InputError(
                f"{label(info)!r} came from {source}, which is not there. Name it with --workload-file."
            )
        task = load_task(source, sizes=info.sizes, target=info.target, cold=info.cold)
        if task.info.key != info.key:
            raise InputError(
                f"{task.info.source or 'The workload'} is not what was tuned: its key is {task.info.key}, "
                f"and the log's is {info.key}. Its source, flags or arguments have changed, or it was built "
                "for another CPU. Name the original with --workload-file, or tune it again."
            )
        return task

    @cached_property
    def _problem(self) -> tuple[Problem, Blobs]:
        """The workload's own inputs and reference if they can be had; else the unscheduled function's."""
        if self._source or self.info.source or self.info.snapshot:
            try:
                return self.task.problem, self.task.blobs
            except InputError as error:
                if self._source:
                    raise
                _logger.warning("%s Meanwhile, answers are checked against the program in the log.", error)
        return run_reference(_problem_of_stored, self.info)


@dataclass(frozen=True)
class Logged:
    """A logged trial as a session's candidate."""

    rebuilder: Rebuilder
    trial: Trial

    @property
    def info(self) -> WorkloadInfo:
        return self.rebuilder.info

    @property
    def config(self) -> Config:
        return self.trial.config

    @property
    def order(self) -> Order:
        return self.rebuilder.order(self.trial)

    def job(self, build: BuildResult) -> Job:
        return self.rebuilder.job(self.trial, build)


def run_reference(make: Callable[..., tuple[Problem, Blobs]], *arguments: Any) -> tuple[Problem, Blobs]:
    """Calls `make` in a worker, since an unscheduled function may crash or never end."""
    with Worker(preload=COMPILER_PRELOAD, env=WORKER_ENVIRONMENT) as worker:
        try:
            return worker.call(make, *arguments, timeout=LOAD_TIMEOUT_SECONDS)
        except (TaskTimeout, WorkerDied) as error:
            raise InputError(f"The unscheduled function gave no reference answer. {error}") from None


def _problem_of_stored(info: WorkloadInfo) -> tuple[Problem, Blobs]:
    from tunefarm.kernels.tir import standalone
    from tunefarm.tvm_api import functions, scheduling

    function = functions.entry_function(scheduling.stored_module(info))
    return standalone.checked_problem(info.key, function, info.target)
