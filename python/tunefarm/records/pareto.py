"""The Pareto front of a workload's trials. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass

from tunefarm.records.leaderboard import is_rankable, reading_of
from tunefarm.records.lines import Trial
from tunefarm.records.objective import FASTEST, SECONDS, Objective
from tunefarm.records.results import Config


@dataclass(frozen=True)
class FrontPoint:
    """A trial that no other matches in every metric of the front and beats in one."""

    id: str
    config: Config
    metrics: dict[str, float]  # Those of the front alone, from its first timing.
    within_limits: bool


def pareto_front(trials: Iterable[Trial], objective: Objective) -> list[FrontPoint]:
    """Over the objective, its limits and the time.

    If that is time alone, over all the metrics that are exact.
    """
    ranked = [
        (each, reading_of(each.result)) for each in trials if each.result.metrics and is_rankable(each.result)
    ]
    signs = {each.name: -1 if ">" in each.relation else 1 for each in objective.limits}
    signs = {objective.name: 1} | signs | {objective.name: -1 if objective.maximize else 1}
    if not any(name in reading.intervals for _, reading in ranked[:1] for name in signs):
        signs[SECONDS] = 1
    if len(signs) == 1:
        signs |= {
            name: 1 for _, reading in ranked for name in reading.values if name not in reading.intervals
        }
    costs = [
        (tuple(sign * reading.values[name] for name, sign in signs.items()), trial, reading)
        for trial, reading in ranked
        if len(signs) > 1 and signs.keys() <= reading.values.keys()
    ]
    front: list[tuple[tuple[float, ...], FrontPoint]] = []
    for cost, trial, reading in sorted(costs, key=lambda each: each[0]):
        if not any(all(map(float.__le__, map(float, other), map(float, cost))) for other, _ in front):
            metrics = {name: reading.values[name] for name in signs}
            front.append((cost, FrontPoint(trial.id, trial.config, metrics, objective.admits(reading))))
    return [point for _, point in front]


def unmet_limits(trials: Iterable[Trial], objective: Objective) -> str:
    """Why there is no winner, if candidates succeeded."""
    readings = [reading_of(each.result) for each in trials if is_rankable(each.result)]
    if not readings or objective == FASTEST:
        return ""
    nearest = [
        f"{limit.name} is {(max if '>' in limit.relation else min)(values):.4g} at best"
        for limit in objective.limits
        if (values := [each.values[limit.name] for each in readings if limit.name in each.values])
    ]
    wanted = " and ".join(map(str, objective.limits)) or f"the objective {objective}"
    found = ", ".join(nearest) or "none has those metrics"
    return f"No candidate meets {wanted}: {found}. Loosen a limit, or widen the space."
