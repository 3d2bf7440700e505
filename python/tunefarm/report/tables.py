"""The log commands' answers as plain text and as JSON. It imports nothing heavy, so they start at once."""

from collections.abc import Sequence
from typing import Any

import msgspec

from tunefarm.records.code import knobs_of
from tunefarm.records.convert import Written
from tunefarm.records.naming import label, target_text, time_text, value_text
from tunefarm.records.queries import Best, FailureGroup, Summary
from tunefarm.records.results import Config
from tunefarm.records.roofline import Bound
from tunefarm.records.status import MeasureErrorNo
from tunefarm.support.text import table as table

OUTCOMES = {
    MeasureErrorNo.NO_ERROR: "succeeded",
    MeasureErrorNo.INSTANTIATION_ERROR: "invalid configuration",
    MeasureErrorNo.COMPILE_HOST: "compile error",
    MeasureErrorNo.COMPILE_DEVICE: "device compile error",
    MeasureErrorNo.RUNTIME_DEVICE: "run-time error",
    MeasureErrorNo.WRONG_ANSWER: "wrong answer",
    MeasureErrorNo.BUILD_TIMEOUT: "build timeout",
    MeasureErrorNo.RUN_TIMEOUT: "run timeout",
    MeasureErrorNo.UNKNOWN_ERROR: "unknown error",
}


def bound_text(bound: Bound) -> str:
    peak = f"{bound.peak_flops_per_second / 1e9:.3g} GFLOP/s"
    if bound.limited_by == "memory":
        peak = f"{bound.peak_bytes_per_second / 1e9:.3g} GB/s for arguments of this size"
    return (
        f"Roofline: {bound.share or 0:.0%} of the {bound.limited_by} bound, "
        f"which is {time_text(bound.seconds)} at {peak}"
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def config_text(config: Config, name: str = "") -> str:
    """A candidate's name, where it has one, stands for the hash of its code."""
    shown = knobs_of(config) if name else config
    return " ".join([*name.split(), *(f"{knob}={value_text(value)}" for knob, value in shown.items())])


def metric_text(name: str, value: float) -> str:
    return (
        time_text(value)
        if name == "seconds"
        else f"{value:,.0f}"
        if value == round(value) and abs(value) < 1e15
        else f"{value:.4g}"
    )


def metrics_text(metrics: dict[str, float]) -> str:
    """The workload's own."""
    return ", ".join(
        f"{name} {metric_text(name, each)}" for name, each in metrics.items() if name != "seconds"
    )


def interval_text(interval: tuple[float, float] | None) -> str:
    return f"{time_text(interval[0])} to {time_text(interval[1])}" if interval else ""


def summary_counts(summary: Summary) -> list[str]:
    counts = [counted(summary.records, "record"), counted(len(summary.workloads), "workload")]
    if summary.farm_faults:
        counts.append(counted(summary.farm_faults, "farm fault"))
    if summary.skipped:
        counts.append(f"{counted(summary.skipped, 'damaged line')} skipped")
    return counts


def summary_text(summary: Summary) -> str:
    heading = f"{summary.format} log: {', '.join(summary_counts(summary))}"
    outcomes = [
        [f"{count:,}", str(number), OUTCOMES[MeasureErrorNo(number)]]
        for number, count in summary.errors.items()
    ]
    parts = [heading, table(["records", "error", "outcome"], outcomes, numeric=2)]
    for target in dict.fromkeys(workload.target for workload in summary.workloads):
        rows = [
            [
                f"{workload.records:,}",
                f"{workload.failures:,}",
                "none" if workload.best_seconds is None else time_text(workload.best_seconds),
                workload.key,
                " ".join([workload.name, config_text(workload.sizes)])
                + (" (confirmed)" if workload.confirmed else ""),
            ]
            for workload in summary.workloads
            if workload.target == target
        ]
        parts.append(f"Target: {target}\n" + table(["records", "failed", "best", "key", "workload"], rows, 3))
    return "\n\n".join(parts)


def best_json(best: Best) -> dict[str, Any]:
    return {
        "workload": best.workload.name,
        "key": best.workload.key,
        "sizes": best.workload.sizes,
        "target": target_text(best.workload.target),
        "id": best.trial.id,
        "line": best.line,
        "name": best.trial.name,
        "config": best.trial.config,
        "seconds": best.seconds,
        "interval": best.interval,
        "confirmed": best.confirmed,
        "tied": best.tied,
        "checked": best.trial.result.checked,
        "caveats": best.trial.result.caveats,
        "metrics": best.metrics,
        "device": str(best.workload.device or ""),
    }


def winners_text(winners: Sequence[Best]) -> str:
    lines, previous = [], None
    for best in winners:
        if best.workload.key != previous:
            info = best.workload
            lines.append(f"\n{label(info)}  ({target_text(info.target)})  {info.device or ''}".rstrip())
            previous = best.workload.key
        notes = [interval_text(best.interval), "confirmed" * best.confirmed, "tied" * best.tied]
        lines.append(
            f"  {time_text(best.seconds)}  ({', '.join(filter(None, [*notes, f'line {best.line}']))})"
        )
        lines.append(f"    {config_text(best.trial.config, best.trial.name) or '(no knobs)'}")
        lines += [f"    {text}" for text in [metrics_text(best.metrics)] if text]
        lines += [f"    caveat: {caveat}" for caveat in best.trial.result.caveats]
    return "\n".join(lines).lstrip("\n")


def failure_text(group: FailureGroup) -> str:
    outcome = OUTCOMES[MeasureErrorNo(group.error_no)]
    cause = (group.cause or "").replace("_", " ")
    return outcome if cause in outcome else f"{outcome}: {cause}"


def failure_json(group: FailureGroup) -> dict[str, Any]:
    result = group.example.result
    example = {"config": group.example.config, "message": result.error_msg, "output": result.output}
    return {**msgspec.structs.asdict(group), "example": {"name": group.example.name, **example}}


def failures_text(groups: Sequence[FailureGroup]) -> str:
    paragraphs = []
    for group in groups:
        result = group.example.result
        spent = f", {time_text(group.seconds_spent)} spent" if group.seconds_spent else ""
        lines = [f"{group.count:,} x {failure_text(group)} (error {group.error_no}{spent})"]
        lines.append(f"  first: {config_text(group.example.config, group.example.name) or '(no knobs)'}")
        lines += [f"  {line}" for line in result.error_msg.splitlines()[:5]]
        lines += [f"  | {line}" for line in result.output.splitlines()[-5:]]
        paragraphs.append("\n".join(lines))
    return "\n\n".join(paragraphs) or "No failures."


def written_text(written: Written) -> str:
    text = f"Wrote {counted(written.records, 'record')} to {written.output} ({written.format})."
    if not written.left_out:
        return text
    why = "no trace, or only a lower bound" if written.format == "metaschedule" else "already there"
    return f"{text} Left out {written.left_out:,}: {why}."
