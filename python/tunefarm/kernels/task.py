"""Loading a workload, and naming one of its candidates."""

import contextlib
import weakref
from functools import partial
from typing import Annotated, Any

import msgspec

from tunefarm.checking.arguments import Blobs
from tunefarm.kernels.prepare import Task as Task
from tunefarm.kernels.prepare import prepare
from tunefarm.kernels.space import Space
from tunefarm.kernels.spec import WORKER_ENVIRONMENT, CandidateOrder, Source, WorkloadLike
from tunefarm.kernels.tir.generated import with_packed_forms
from tunefarm.kernels.workload import Workload
from tunefarm.pool import TaskTimeout, Worker, WorkerDied
from tunefarm.protocol.job import Job as Job
from tunefarm.protocol.requests import Description, Problem
from tunefarm.records.lines import WorkloadInfo
from tunefarm.records.results import BuildResult, Config
from tunefarm.support.errors import InputError, require_positive
from tunefarm.support.options import Flag, Sizes, Target, Threads
from tunefarm.tvm_api.targets import buildable_target

LOAD_TIMEOUT_SECONDS = 600.0  # Covers the reference, which may be a naive loop nest.


def load_task(
    workload: WorkloadLike | Source,
    *,
    sizes: Sizes = None,
    target: Target = None,
    threads: Threads = None,
    cold: bool = False,
    timeout: Annotated[float, Flag("Limit on loading it.", "S")] = LOAD_TIMEOUT_SECONDS,
    device: Description | None = None,
    ranges: dict[str, tuple[int, int, int]] | None = None,
) -> Task:
    """Loads a Workload, a workload file or a built-in in a worker, and computes its reference once.

    `device`, from a runner's `describe()`, chooses the target where none is named.
    """
    require_positive(threads=threads, timeout=timeout)
    source = Source.of(workload)
    parsed = None if target is None else buildable_target(target)
    name = source.name or "The workload"
    with Worker(preload=source.preload, env=WORKER_ENVIRONMENT) as worker:
        load = partial(worker.call, prepare, source, sizes or {}, parsed, threads, cold, device, ranges or {})
        try:
            with contextlib.suppress(WorkerDied):  # Only a second death points at the workload.
                return load(timeout=timeout)
            return load(timeout=timeout)
        except TaskTimeout:
            raise InputError(
                f"{name} was still loading after {timeout:g} s. Look for an endless loop or a slow reference."
            ) from None
        except WorkerDied as error:
            raise InputError(f"{name} ended the process that was loading it. {error}") from None


_loaded: "weakref.WeakKeyDictionary[Workload, Task]" = weakref.WeakKeyDictionary()


class MeasureInput:
    """One candidate. A Workload is loaded on first use, at its default sizes; load_task gives others."""

    def __init__(self, task: Task | Workload, config: Config | None = None) -> None:
        self.workload = task if isinstance(task, Workload) else None
        # What a runner has timed it as, for the log, by the `device` of its result.
        self.entered_as: dict[str, MeasureInput] = {}
        if isinstance(task, Workload):
            if task not in _loaded:
                _loaded[task] = load_task(task)
            task = _loaded[task]
        if not isinstance(task, Task):
            raise InputError(
                f"MeasureInput takes a Workload or what load_task returns, not {type(task).__name__}."
            )
        self.task = task
        try:  # As it will read from a log, and travel to a device.
            encoded = msgspec.json.encode(dict(config or {}), enc_hook=lambda value: value.tolist())
        except (TypeError, ValueError, AttributeError):
            raise InputError(
                f"A configuration is a dict of numbers, text or lists, not {config!r}."
            ) from None
        self.config: Config = msgspec.json.decode(encoded)

    def __repr__(self) -> str:
        return f"MeasureInput({self.info.name!r}, {self.config})"

    @property
    def info(self) -> WorkloadInfo:
        return self.task.info

    @property
    def case(self) -> tuple[Problem, Blobs]:
        return self.task.problem, self.task.blobs

    @property
    def order(self) -> CandidateOrder:
        task = self.task
        if isinstance(task.space, Space) and self.config != task.baseline:
            return CandidateOrder(task.spec, self.config, task.space.refusal(self.config))
        return CandidateOrder(task.spec, self.config)

    def job(self, build: BuildResult) -> Job:
        task, kind = self.task, self.info.kind
        python = {"knobs": self.config, "origin": self.info.source or "", "preload": task.imports}
        details: dict[str, Any] = python if kind == "python" else {"generated": kind == "tir"}
        if kind == "command":
            details = {"knobs": self.config}
        job = Job.of(task.problem, task.blobs, build.filename or "", build.time_cost, **details)
        return task.packer(self.config, job) if task.packer else with_packed_forms(job, build.recipe)
