"""The bounded set of results that a cost model learns from, and their labels."""

import math
import random
from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np

from tunefarm.records.objective import FASTEST, SECONDS, Objective, Reading
from tunefarm.records.results import Config, MeasureResult
from tunefarm.records.status import Cause, Depth
from tunefarm.search.surrogate import Vector

MAX_SAMPLES = 384  # Half are the best ever seen, the rest a thinning sample of the others.


class Sample(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A failure has neither seconds nor metrics."""

    config: Config
    seconds: float | None = None
    lower_bound: bool = False
    weight: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    build_seconds: float = 0.0  # 0 where unknown.
    metrics: dict[str, float] = {}

    @classmethod
    def of(cls, config: Config, result: MeasureResult) -> "Sample":
        seconds = result.seconds or (sum(result.costs) / len(result.costs) if result.costs else None)
        weight = 0.6 if result.depth == Depth.SCREENED else 1.0
        if result.interval and seconds:
            weight /= 1 + 2 * min((result.interval[1] - result.interval[0]) / seconds, 1)
        if result.noisy or result.cause == Cause.SLOW_BUILD:  # A build that was given up may have run fast.
            weight /= 2
        return cls(
            config=config,
            seconds=seconds if result.ok else None,
            lower_bound=result.lower_bound,
            weight=weight,
            build_seconds=result.build_seconds,
            metrics=result.metrics if result.ok else {},
        )

    @property
    def reading(self) -> Reading:
        return Reading({**self.metrics, SECONDS: self.seconds} if self.seconds else self.metrics, {})


def best_first(samples: Sequence[Sample], objective: Objective) -> list[Sample]:
    """Those within the limits, then those beyond them, then failures."""

    def order(sample: Sample) -> tuple[bool, float]:
        reading = sample.reading
        return not objective.admits(reading), objective.cost(reading)

    return sorted(samples, key=order)


def thinned(samples: list[Sample], rng: random.Random, objective: Objective = FASTEST) -> list[Sample]:
    """Without a random choice of poor samples, if there are too many."""
    if len(samples) <= MAX_SAMPLES:
        return samples
    ranked, half = best_first(samples, objective), MAX_SAMPLES // 2
    return ranked[:half] + rng.sample(ranked[half:], half)


def costs_of(samples: Sequence[Sample], objective: Objective = FASTEST) -> Vector:
    """Lower is better, and a failure is infinite."""
    return np.array([objective.cost(sample.reading) for sample in samples], np.float64)


def ranks_among(costs: Vector, others: Vector) -> Vector:
    """The share of `others` that each beats. Ties count half."""
    ordered = np.sort(others)
    worse = 2 * len(ordered) - np.searchsorted(ordered, costs) - np.searchsorted(ordered, costs, "right")
    return np.asarray(worse / (2 * len(ordered)))


def labels_of(samples: Sequence[Sample], objective: Objective = FASTEST) -> Vector:
    """From 0 for a failure to 1 for the best: a share of the best speed, or another objective's rank.

    Another metric may be negative, or differ only in its last digits, so its ratios say little.
    """
    costs = costs_of(samples, objective)
    labels = 1 / costs if objective.is_time else np.where(costs < math.inf, ranks_among(costs, costs), 0)
    return np.asarray(labels / (labels.max() or 1))
