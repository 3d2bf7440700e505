"""Building a logged trial again: from its trace or program if it has one, else from its workload's file."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import msgspec

from tunefarm.builder.worker import Order
from tunefarm.checking.arguments import Blobs
from tunefarm.kernels.c import GIVEN_FLAGS
from tunefarm.kernels.candidates import logged
from tunefarm.kernels.recorded import recorded_order
from tunefarm.kernels.spec import (
    BUILT_INS,
    COMPILER_PRELOAD,
    WORKER_ENVIRONMENT,
    Source,
    WorkloadLike,
    python_digest,
)
from tunefarm.kernels.task import LOAD_TIMEOUT_SECONDS, Job, Task, load_task
from tunefarm.kernels.tir.generated import with_packed_forms
from tunefarm.kernels.tir.kernel import UNTUNED
from tunefarm.kernels.tir.logged import GeneratedOrder
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import Plan
from tunefarm.pool import TaskTimeout, Worker, WorkerDied
from tunefarm.protocol.requests import Problem
from tunefarm.records.lines import Trial, WorkloadInfo
from tunefarm.records.migrations import snapshot_of
from tunefarm.records.naming import label
from tunefarm.records.results import BuildResult, Config
from tunefarm.session.first_reference import with_first_as_reference
from tunefarm.session.pipeline import Pipeline
from tunefarm.session.private import OwnCandidates, kept_workload
from tunefarm.session.verdicts import is_unlisted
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
    """Makes orders and jobs for one workload's trials. `source` stands in for the file that the log names.

    It runs no file that has changed since the log was written, unless it is that `source`, or with `trust`.
    `logged_at` tells that for logs which hold no digests of their files.
    """

    def __init__(
        self,
        info: WorkloadInfo,
        source: WorkloadLike | None = None,
        trust: bool = False,
        logged_at: float = 0.0,
    ) -> None:
        if not (info.module or info.source or info.snapshot or info.kernel or source):
            raise InputError(
                f"The log holds neither the program of {label(info)!r} nor the name of its file, so it "
                "cannot be built again. If tunefarm wrote the log, name the file with --workload-file."
            )
        if info.target["kind"] == "unknown":
            raise InputError(f"The log names no target for {label(info)!r}, so it cannot be built again.")
        self.info, self._source, self._trust, self._logged_at = info, source, trust, logged_at

    def order(self, trial: Trial, *, as_timed: bool = True) -> Order:
        """As timed, a kernel may expect repacked weights; otherwise it repacks them itself."""
        info, recipe = self.info, trial.recipe
        if "dispatch" in recipe:
            raise InputError(
                f"{label(info)!r} is a choice among kernels. Name one of its sizes with --workload."
            )
        if info.module and "scheduled" not in recipe and (trace := trace_of(trial)):
            return TraceOrder(info, trace, as_timed)
        if recipe.get("packed"):
            raise InputError(
                f"{label(info)!r} was timed with a model's packed weights, so it cannot be built alone. "
                "Build the model from this log with: tunefarm tune MODEL --trials 0 --output lib.so"
            )
        if info.module and recipe.keys() & {"function" if info.ranges else "generated", "scheduled"}:
            return GeneratedOrder(info, trial.config, recipe)
        if (task := self.task) is None:
            return recorded_order(info, trial)
        if (
            (task.info.kind == "command" or task.info.kernel.get(GIVEN_FLAGS))
            and is_unlisted(trial.config, task)
            and not self._trust
        ):
            code = trial.recipe.get("code")
            if not OwnCandidates().holds(trial.config, code):
                raise InputError(
                    f"The log gives {label(info)!r} knob values that its space does not list, "
                    "and that you have "
                    "not measured. They would become part of a command. To run it, give --trust."
                )
        return logged(task, trial).order

    def job(self, trial: Trial, build: BuildResult) -> Job:
        if "interface" in build.recipe:
            job: Job = build.recipe["interface"].job(*self.case, build.filename, build.time_cost)
            return with_packed_forms(job, build.recipe)
        return logged(self.required_task, trial).job(build)

    @property
    def required_task(self) -> Task:
        if self.task is None:
            where = (
                f"{self.info.source}, which is not there" if self.info.source else "another user's program"
            )
            raise InputError(f"{label(self.info)!r} came from {where}. Name its file with --workload-file.")
        return self.task

    @cached_property
    def task(self) -> Task | None:
        """The workload as it was measured, from its file or from a copy. None if there is neither."""
        info, source = self.info, self._source
        if source is None and info.source in BUILT_INS:
            source = info.source
        if source is None and not self._trust and (changed := self._changed_file()):
            if info.module:
                return None
            raise InputError(
                f"{changed} has changed since {label(info)!r} was measured, so it is not run. Tune it again, "
                "or give --trust or --workload-file to check the record against it."
            )
        if (
            source is None
            and info.source
            and all(map(os.path.isfile, [info.source, *info.kernel.get("sources", ())]))
        ):
            source = info.source
        if source is not None:
            return self._loaded(source)
        snapshot = msgspec.convert(snapshot_of(info), Source) if info.snapshot else None
        if (copy := snapshot or kept_workload(info)) is None or (
            info.source and not all(map(os.path.isfile, info.files.keys() - {info.source}))
        ):
            return None
        task = load_task(copy, sizes=info.sizes, target=info.target, cold=info.cold, ranges=info.ranges)
        return replace(
            task, info=info
        )  # A pickled function's identity depends on whether its file can be read.

    def _changed_file(self) -> str | None:
        info = self.info
        if info.files or not (info.source and os.path.isfile(info.source)):
            return next(
                (
                    path
                    for path, held in info.files.items()
                    if os.path.exists(path) and python_digest(path) != held
                ),
                None,
            )
        if info.snapshot:
            is_same = python_digest(info.source) == python_digest(
                info.source, snapshot_of(info).get("text") or ""
            )
        else:
            is_same = os.stat(info.source).st_mtime <= self._logged_at
        return None if is_same else info.source

    def _loaded(self, source: WorkloadLike) -> Task | None:
        info = self.info
        task = load_task(source, sizes=info.sizes, target=info.target, cold=info.cold, ranges=info.ranges)
        if task.info.key in (info.key, info.base):
            return task
        if info.module and self._source is None:
            return None
        raise InputError(
            f"{task.info.source or 'The workload'} is not what was tuned: its key is {task.info.key}, "
            f"and the log's is {info.base or info.key}. Its source, flags or arguments have changed, "
            "or it was built "
            "for another CPU. Name the original with --workload-file, or tune it again."
        )

    @cached_property
    def case(self) -> tuple[Problem, Blobs]:
        """The workload's own inputs and reference if they can be had; else the unscheduled function's."""
        if self.task or not self.info.module:
            return self.required_task.problem, self.required_task.blobs
        if self.info.source:
            _logger.warning(
                "%s is not at hand as it was, so answers are checked against the program in the log.",
                self.info.source,
            )
        return run_reference(_problem_of_stored, self.info)

    def answer_on(self, pipeline: Pipeline) -> None:
        """Gives a workload with no reference the answers that its Session had."""
        if self.task:
            self.task = with_first_as_reference(self.task, pipeline)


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

    @property
    def case(self) -> tuple[Problem, Blobs]:
        return self.rebuilder.case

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
