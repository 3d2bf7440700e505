"""The closing summaries of tuning and of replay, as text and as JSON."""

import dataclasses
import itertools
import math
from typing import Any

from tunefarm.records.naming import label, sizes_text, target_text, time_text
from tunefarm.report.tables import (
    OUTCOMES,
    bound_text,
    config_text,
    counted,
    interval_text,
    metric_text,
    metrics_text,
    table,
)
from tunefarm.search.evaluation import TOP_K
from tunefarm.search.replay import Performance, ReplayResult
from tunefarm.search.results import TuneResult
from tunefarm.session.session import Winner

_FRONT_ROWS = 12
_ENDINGS = {
    "time": "The time ran out.",
    "plateau": "It stopped on a plateau.",
    "little_left": "It stopped near its roofline, with little left to gain. --trials searches on.",
    "exhausted": "Every configuration has been tried.",
    "none_found": "No other valid configuration was found, but some may be missing: "
    "the space is too large to search whole.",
}


def tuning_json(result: TuneResult) -> dict[str, Any]:
    info = result.workload
    named = {"workload": info.name, "key": info.key, "sizes": info.sizes, "target": target_text(info.target)}
    fields = {name: value for name, value in vars(result).items() if name not in ("results", "compromise")}
    return {**fields, **named, "device": info.device, "speedup": result.speedup, "roofline": result.roofline}


def tuning_text(result: TuneResult) -> str:
    info, best = result.workload, result.best
    counts = ", ".join(f"{count} {name.lower()}" for name, count in result.statuses.items() if count)
    lines = [
        f"{label(info)}  ({target_text(info.target)})"
        + f"  {info.device}" * bool(info.device and info.device.key)
    ]
    lines.append(
        f"{counted(result.trials, 'trial')}: {counts or 'none'}. {_ENDINGS.get(result.stopped, '')}".rstrip()
    )
    if best and result.serving:
        lines += _range_lines(result, best)
    elif best:
        rate = f", {info.flops / best.seconds / 1e9:.3g} GFLOP/s" if info.flops else ""
        trust = [
            "answer checked" if best.checked else "answer UNCHECKED",
            "confirmed" if best.confirmed else "NOT confirmed",
        ]
        lines.append(
            f"Best: {time_text(best.seconds)} ({interval_text(best.interval)}){rate}; {', '.join(trust)}"
        )
        lines.append(f"  {config_text(best.config, best.name) or '(no knobs)'}")
        lines += [f"  {text}" for text in [metrics_text(best.metrics)] if text]
        lines += [f"  caveat: {caveat}" for caveat in best.caveats]
        lines += [f"  tied with: {config_text(config)}" for config in best.tied]
    if result.speedup and result.baseline_seconds:
        baseline = "the untuned kernel" if info.kind == "tir" else "the first configuration"
        lines.append(
            f"{result.speedup:.3g} times as fast as {baseline} ({time_text(result.baseline_seconds)})"
        )
    elif best and best.confirmed and not result.serving:
        lines.append("No speed-up is given, because the untuned kernel failed or timed out.")
    lines += [bound_text(bound)] if (bound := result.roofline) else []
    lines += _front_lines(result)
    for kind in result.failures:
        message = next(iter(kind.message.splitlines()), "")
        outcome, cause = OUTCOMES[kind.error_no], kind.cause.replace("_", " ")
        detail = "" if cause in (outcome, "") else f" ({cause})"
        lines.append(f"{kind.count} x {outcome}{detail}, first: {message}")
    if result.farm_faults:
        spent = result.stopped in ("trials", "plateau", "little_left")  # The same command would stop at once.
        advice = "They do not count as trials." if spent else "Run this again to measure them."
        lines.append(f"The farm lost {counted(result.farm_faults, 'attempt')}. {advice}")
    if result.log:
        lines.append(f"Log: {result.log}")
    return "\n".join(lines)


def kinds_text(result: TuneResult) -> str:
    """Several kinds of device, side by side."""
    losses = result.compromise.losses if result.compromise else [None] * len(result.results)
    rows = [
        [
            time_text(each.best.seconds) if each.best else "none",
            f"{loss:.2f}" if loss else "",
            str(each.workload.device),
            (counted(len(each.serving), "kernel") if each.serving else config_text(each.best.config))
            if each.best
            else "",
        ]
        for each, loss in zip(result.results, losses, strict=True)
    ]
    text = table(["best", "one for all" * bool(result.compromise), "device", "winner"], rows, 2)
    if result.compromise:
        worst, knobs = max(result.compromise.losses), config_text(result.compromise.config)
        text += f"\nOne for all, at most {worst:.2f} times the best: {knobs}"
    return text


def _range_lines(result: TuneResult, best: Winner) -> list[str]:
    trust = "answers checked across the range" if best.checked else "answers UNCHECKED"
    rows = [
        [
            time_text(each.seconds),
            f"{each.seconds / each.best_seconds:.2f}",
            str(each.kernel + 1),
            sizes_text(each.sizes),
        ]
        for each in result.times
    ]
    return [
        f"{counted(len(result.serving), 'kernel')} for the range; {trust}",
        *(
            f"  {number}. {each.sizes}: {config_text(each.config) or '(no knobs)'}"
            for number, each in enumerate(result.serving, 1)
        ),
        *(f"  caveat: {caveat}" for caveat in best.caveats),
        table(["time", "over the best", "kernel", "size"], rows, 3),
    ]


def _front_lines(result: TuneResult) -> list[str]:
    if not (front := result.pareto):
        return []
    step, winner = math.ceil(len(front) / _FRONT_ROWS), result.best and result.best.id
    rows = [
        [
            *itertools.starmap(metric_text, each.metrics.items()),
            config_text(each.config),
            "winner" if each.id == winner else "" if each.within_limits else "beyond a limit",
        ]
        for number, each in enumerate(front)
        if number % step == 0 or each is front[-1] or each.id == winner
    ]
    heading = f"Pareto front, {counted(len(front), 'candidate')} (objective: {result.workload.objective}):"
    return [heading, table([*front[0].metrics, "", ""], rows, len(front[0].metrics))]


def replay_json(result: ReplayResult) -> dict[str, Any]:
    fields = dataclasses.asdict(result)
    return {**fields.pop("strategy"), **fields, "top_k": TOP_K}


def replay_text(result: ReplayResult, strategy: str) -> str:
    chosen = f", the largest of {result.workloads_in_log} workloads" if result.workloads_in_log > 1 else ""
    rows = [
        [str(ours.trials)]
        + [
            "none" if point.best_value is None else f"{point.best_value / (result.best_value or 1):.3f}"
            for point in (ours, theirs)
        ]
        + [time_text(point.recorded_seconds) for point in (ours, theirs)]
        for ours in result.strategy.curve
        for theirs in result.random.curve
        if ours.trials == theirs.trials
    ]
    best = (
        time_text(result.best_value)
        if result.objective == "seconds"
        else f"{result.best_value:.6g} for {result.objective}"
    )
    header = ["trials", f"best: {strategy}", "best: random", f"time: {strategy}", "time: random"]
    lines = [
        f"{result.workload}{chosen}",
        f"{counted(result.candidates, 'candidate')}, {result.good_candidates} within 5% of the best "
        f"({best}). Over {counted(result.repeats, 'repeat')}:",
        "",
        table(header, rows, numeric=5),
        "",
        f"To come within 5%, {strategy}: {_arrival(result.strategy)}",
        f"To come within 5%, random: {_arrival(result.random)}; "
        f"{result.random_expected_trials:.1f} trials in theory",
    ]
    if result.pairwise_accuracy is not None:
        recall = "" if result.top_k_recall is None else f", top-{TOP_K} recall {result.top_k_recall:.2f}"
        lines.append(
            f"The cost model on held-out trials: pairwise accuracy {result.pairwise_accuracy:.2f}{recall}"
        )
    return "\n".join(lines)


def _arrival(performance: Performance) -> str:
    if performance.trials_to_within_5pct is None:
        return "not reached in every repeat"
    spent = time_text(performance.recorded_seconds_to_within_5pct or 0)
    return f"{performance.trials_to_within_5pct:.1f} trials, {spent} of recorded time"
