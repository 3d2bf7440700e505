"""What `tunefarm check` says of a loaded workload."""

import itertools
from typing import Any

from tunefarm.kernels.space import Space
from tunefarm.kernels.task import Task
from tunefarm.records.naming import target_text

_SHOWN_VALUES = 12


def overview(task: Task) -> dict[str, Any]:
    space, info = task.space, task.info
    knobs = space.knobs if isinstance(space, Space) else {}
    arguments = []
    for argument in task.problem.arguments:
        entry: dict[str, Any] = {
            "role": argument.role,
            "dtype": argument.dtype,
            "shape": list(argument.shape),
        }
        if argument.role == "scalar":
            entry["value"] = argument.value
        if argument.expected:
            entry |= {"rtol": argument.rtol, "atol": argument.atol}
        arguments.append(entry)
    return {
        "workload": info.name,
        "kind": info.kind,
        "key": info.key,
        "target": target_text(info.target),
        "sizes": info.sizes,
        "threads": task.problem.threads,
        "flops": info.flops,
        "checked": task.problem.checked,
        "doubts": task.problem.doubts,
        "arguments": arguments,
        "space": {
            "combinations": space.size,
            "admitted": space.count if isinstance(space, Space) else None,
            "knobs": {
                name: {"count": len(values), "first": list(itertools.islice(values, _SHOWN_VALUES))}
                for name, values in knobs.items()
            },
        },
        "baseline": task.baseline,
    }


def describe(report: dict[str, Any]) -> str:
    sizes = ", ".join(f"{name}={value}" for name, value in report["sizes"].items())
    lines = [
        f"{report['workload']}: a {report['kind']} kernel on {report['threads']} thread(s)",
        f"Target: {report['target']}",
        f"Sizes: {sizes or 'none'}",
        "Arguments:" if report["arguments"] else "Arguments: none",
    ]
    for index, argument in enumerate(report["arguments"]):
        detail = f" = {argument['value']}" if "value" in argument else str(argument["shape"])
        tolerance = (
            f"  rtol {argument['rtol']:.2g}, atol {argument['atol']:.2g}" if "rtol" in argument else ""
        )
        lines.append(f"  {index}  {argument['role']:<8}  {argument['dtype']}{detail}{tolerance}")
    space = report["space"]
    if space["admitted"] is None:
        lines.append(f"Space: at most {space['combinations']:,} configurations")
    else:
        lines.append(f"Space: {space['admitted']:,} of {space['combinations']:,} combinations")
    for name, knob in space["knobs"].items():
        more = f", ... ({knob['count']:,} values)" if knob["count"] > len(knob["first"]) else ""
        lines.append(f"  {name}: {', '.join(map(str, knob['first']))}{more}")
    lines += report["doubts"]
    if not (report["checked"] or report["doubts"]):
        lines.append("There is no reference=, so the first configuration's outputs count as right.")
    return "\n".join(lines)
