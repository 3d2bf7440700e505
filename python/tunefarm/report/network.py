"""The closing summary of tuning a model, as text and as JSON."""

import dataclasses
from typing import Any

from tunefarm.models.results import Latencies, Latency, ModelResult, TaskResult
from tunefarm.records.naming import target_text, time_text
from tunefarm.report.tables import counted, interval_text, table
from tunefarm.support.text import printable

_LEAST_ROWS = 12
_ENDINGS = {
    "time": "The time ran out.",
    "plateau": "It stopped on a plateau.",
    "little_left": "It stopped, since little is left to gain. --time searches on.",
    "exhausted": "Every configuration worth trying has been tried.",
    "failing": "Some tasks kept failing.",
}


def network_json(result: ModelResult) -> dict[str, Any]:
    named = {"target": target_text(result.target), "tasks": [_task_json(task) for task in result.tasks]}
    return {**dataclasses.asdict(result), **named, "speedup": result.speedup}


def network_text(result: ModelResult) -> str:
    counts = ", ".join(f"{count} {name.lower()}" for name, count in result.statuses.items() if count)
    applied = sum(task.applied for task in result.tasks)
    header = ["share", "in model", "calls", "trials", "untuned", "best", "task", "schedule"]
    total = sum(task.weight * (task.profiled_seconds or 0) for task in result.tasks)
    shown = [task for n, task in enumerate(result.tasks) if n < _LEAST_ROWS or task.tuning]
    rest = len(result.tasks) - len(shown)
    lines = [
        f"{printable(result.model)}  ({target_text(result.target)})",
        f"{counted(result.trials, 'trial')}: {counts or 'none'}. {_ENDINGS.get(result.stopped, '')}".rstrip(),
        "",
        table(header, [_row(task, total) for task in shown], numeric=6),
        *([f"and {counted(rest, 'smaller task')}"] if rest else []),
        "",
        f"Untuned model: {_latency_text(result.baseline)}",
    ]
    if applied:
        lines.append(f"Tuned model: {_latency_text(result.best)}, {result.speedup:.3g} times as fast")
        lines.append(f"Tuned schedules: {applied} of {counted(len(result.tasks), 'task')}.")
    elif result.trials:
        lines.append("NO tuned schedule beat its analytic choice, so the model is the untuned one.")
    if rival := result.onnxruntime:
        ratio = rival.seconds / result.best.seconds
        lines.append(f"onnxruntime: {_latency_text(rival)}; this model is {ratio:.3g} times as fast")
    if result.by_size:
        spans = ", ".join(f"{name}={least}..{most}" for name, (least, most, _) in result.sizes.items())
        columns = [*result.sizes, "this model", "onnxruntime", "times as fast"]
        rows = list(map(_size_row, result.by_size))
        lines += ["", f"It serves {spans}.", table(columns, rows, numeric=len(columns)), ""]
    lines.append(f"The outputs match those of {printable(result.reference)}.")
    if lost := sum(task.tuning.farm_faults for task in result.tasks if task.tuning):
        lines.append(f"The farm lost {counted(lost, 'attempt')}. Run this again to measure them.")
    lines += [f"{label}: {path}" for label, path in (("Library", result.output), ("Log", result.log)) if path]
    return "\n".join(lines)


def _task_json(task: TaskResult) -> dict[str, Any]:
    tuning = task.tuning
    return {
        "name": task.name,
        "key": tuning.workload.key if tuning else None,
        "weight": task.weight,
        "trials": tuning.trials if tuning else 0,
        "baseline_seconds": task.baseline_seconds,
        "best": dataclasses.asdict(tuning.best) if tuning and tuning.best else None,
        "applied": task.applied,
        "reason": task.reason,
        "profiled_seconds": task.profiled_seconds,
        "flops": task.flops,
        "config": task.config,
    }


def _row(task: TaskResult, total: float) -> list[str]:
    best = task.tuning.best if task.tuning else None
    spent = task.weight * (task.profiled_seconds or 0)
    return [
        f"{spent / total:.1%}" if spent else "",
        time_text(spent) if spent else "",
        str(task.weight),
        str(task.tuning.trials if task.tuning else 0),
        time_text(task.baseline_seconds) if task.baseline_seconds else "",
        time_text(best.seconds) if best else "",
        printable(task.name),
        "tuned" if task.applied else f"untuned: {printable(task.reason)[:200]}",
    ]


def _size_row(timed: Latencies) -> list[str]:
    ours, rival = timed.best.seconds, timed.onnxruntime
    beside = [time_text(rival.seconds), f"{rival.seconds / ours:.3g}"] if rival else ["", ""]
    return [*map(str, timed.sizes.values()), time_text(ours), *beside]


def _latency_text(latency: Latency) -> str:
    return f"{time_text(latency.seconds)} ({interval_text(latency.interval)})"
