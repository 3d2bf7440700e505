"""Resuming a log of release 0.1, whose default target was the CPU's model name alone."""

from collections.abc import Callable
from dataclasses import replace

import msgspec

from tunefarm.kernels.task import Task
from tunefarm.records.log import Log
from tunefarm.support import machine


def as_logged(task: Task, log: Log | None, load: Callable[..., Task]) -> Task:
    """`task`, or the same for its former target if only that is in the log. `load` takes `target=`."""
    if log is None or task.former_target is None or not (log.path.is_file() and log.path.stat().st_size):
        return task
    keys = {each.key for each in log.workloads() if each.name == task.info.name}
    if not keys or task.info.key in keys or (former := load(target=task.former_target)).info.key not in keys:
        return task
    # Its trials ran here, so any feature that this machine lacks went unused.
    used = tuple(name for name in former.problem.cpu_features if name in machine.cpu_features())
    return replace(former, problem=msgspec.structs.replace(former.problem, cpu_features=used))
