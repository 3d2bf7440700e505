"""The numbers behind a report's charts."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tunefarm.records.code import has_code
from tunefarm.records.leaderboard import is_rankable
from tunefarm.records.lines import Trial
from tunefarm.records.naming import value_text

MAX_LEVELS = 8


class KnobEffect(NamedTuple):
    name: str
    explained: float  # The share of the variance of log time that this knob alone accounts for.
    levels: list[tuple[str, list[float]]]  # Each value, or range of values, with its trials' seconds.


def seconds_of(trial: Trial) -> float | None:
    """The trial's time, if it is a true one that a logarithmic axis can show."""
    seconds = trial.result.seconds
    return seconds if is_rankable(trial.result) and seconds is not None and seconds > 0 else None


def time_spent(trials: Sequence[Trial]) -> dict[str, float]:
    """Recorded seconds by activity. Logs that do not tell building from timing have fewer parts."""
    split = any(trial.result.build_seconds for trial in trials)
    parts: defaultdict[str, float] = defaultdict(float)
    for result in (trial.result for trial in trials):
        if not result.ok:
            parts["Timeouts" if result.status.name == "TIMEOUT" else "Other failures"] += result.all_cost
        elif not split:
            parts["Building and timing"] += result.all_cost
        else:
            parts["Building"] += result.build_seconds
            activity = {"cut": "Dismissing losers", "screened": "Dismissing losers"}.get(result.depth or "")
            parts[activity or "Timing"] += max(0.0, result.all_cost - result.build_seconds)
    return {
        name: seconds for name, seconds in sorted(parts.items(), key=lambda part: -part[1]) if seconds > 0
    }


def knob_effects(trials: Sequence[Trial]) -> list[KnobEffect]:
    """Every knob that varies among the timed trials, the strongest first. A list is a knob per item."""
    trials = [trial for trial in trials if not has_code(trial.config)]
    timed = [(_scalars(trial.config), seconds) for trial in trials if (seconds := seconds_of(trial))]
    effects = []
    for name in dict.fromkeys(name for config, _ in timed for name in config):
        by_value: defaultdict[Any, list[float]] = defaultdict(list)
        for config, seconds in timed:
            by_value[config.get(name)].append(seconds)
        if len(by_value) > 1:
            levels = _levels(by_value)
            effects.append(KnobEffect(name, _explained([times for _, times in levels]), levels))
    return sorted(effects, key=lambda effect: -effect.explained)


def _scalars(config: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in config.items():
        items = enumerate(value) if isinstance(value, list) else [(None, value)]
        for position, item in items:
            key = name if position is None else f"{name}[{position}]"
            flat[key] = item if type(item) in (int, float) else value_text(item)
    return flat


def _levels(by_value: dict[Any, list[float]]) -> list[tuple[str, list[float]]]:
    """At most MAX_LEVELS groups of each sort: numbers in ranges, and rare words together."""
    numbers = sorted(value for value in by_value if isinstance(value, int | float))
    levels = []
    step = math.ceil(len(numbers) / MAX_LEVELS) or 1
    for group in (numbers[start : start + step] for start in range(0, len(numbers), step)):
        name = f"{group[0]}" if len(group) == 1 else f"{group[0]}-{group[-1]}"
        levels.append((name, [seconds for value in group for seconds in by_value[value]]))
    words = Counter({value: len(times) for value, times in by_value.items() if isinstance(value, str)})
    ranked = [word for word, _ in words.most_common()]
    shown = len(ranked) if len(ranked) <= MAX_LEVELS else MAX_LEVELS - 1
    levels += [(word, by_value[word]) for word in sorted(ranked[:shown])]
    if ranked[shown:]:
        levels.append(("(other)", [seconds for word in ranked[shown:] for seconds in by_value[word]]))
    if None in by_value:
        levels.append(("(unset)", by_value[None]))
    return levels


def _explained(groups: list[list[float]]) -> float:
    """Adjusted R squared, which gives a knob no credit for merely having many values."""
    logs = [np.log(group) for group in groups]
    everything = np.concatenate(logs)
    if len(everything) <= len(logs) or np.ptp(everything) == 0:
        return 0.0
    within = sum(float(group.var()) * len(group) for group in logs) / (len(everything) - len(logs))
    return max(0.0, 1 - within / float(everything.var(ddof=1)))
