"""A workload's own metrics, worked out from a candidate's time, knobs and outputs."""

import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np

from tunefarm.checking.check import Array, as_array, numpy_dtype
from tunefarm.kernels.task import Job, Task
from tunefarm.kernels.workload import call_with_known
from tunefarm.records.code import knobs_of
from tunefarm.records.lines import Finalist
from tunefarm.records.results import Config, MeasureResult
from tunefarm.runner.base import Runner
from tunefarm.support.mistakes import users_code

Timed = TypeVar("Timed", MeasureResult, Finalist)


def with_metrics(timed: Timed, task: Task, config: Config, job: Job, runner: Runner) -> Timed:
    """A metric that is not a finite number is left out.

    Raises CandidateFailure if the call for `outputs` fails.
    """
    known = {**task.info.sizes, **(task.baseline or {}), **knobs_of(config), "seconds": timed.seconds}
    if any(_takes(each, "outputs") for each in task.metrics.values()):
        known["outputs"] = _outputs(job, runner)
    if any(_takes(each, "expected") for each in task.metrics.values()):
        parts = (part for each in job.problem.arguments for part in each.parts)
        known["expected"] = [as_array(job.blobs[part.expected], part) for part in parts if part.expected]
        if command := job.problem.command:
            known["expected"] = [np.frombuffer(job.blobs[name], np.uint8) for name in command.expected]
    values: dict[str, float] = {}
    intervals: dict[str, tuple[float, float]] = {}
    for name, function in task.metrics.items():
        ends: tuple[float | None, ...] = (
            (timed.interval or (timed.seconds,)) if _takes(function, "seconds") else ()
        )
        with users_code(f"The metric {name!r} failed on {config}", function), np.errstate(all="ignore"):
            found = [
                float(call_with_known(function, known | {"seconds": each})) for each in (timed.seconds, *ends)
            ]
        if all(map(math.isfinite, found)):
            values[name] = found[0]
            intervals |= {name: (min(found), max(found))} if ends else {}
    return msgspec.structs.replace(timed, metrics=values, metric_intervals=intervals)


def depends_on_time(task: Task, name: str) -> bool:
    return name not in task.metrics or _takes(task.metrics[name], "seconds")


def _takes(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _outputs(job: Job, runner: Runner) -> list[Array]:
    called, arguments = runner.call(job), job.problem.arguments
    written = [
        as_array(called.changed[at] if at in called.changed else job.blobs[each.initial or ""], each)
        for at, each in enumerate(arguments)
        if (at in called.changed and each.role != "input") or (each.role == "inout" and each.initial)
    ]
    return written or [
        np.frombuffer(data, numpy_dtype(dtype)).reshape(shape) for dtype, shape, data in called.returned
    ]
