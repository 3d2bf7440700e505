"""What a cost model makes of its samples: what to expect of each candidate, and which is worth measuring."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tunefarm.records.objective import SECONDS, Limit, Objective
from tunefarm.search.experience import Sample, costs_of, labels_of
from tunefarm.search.features import Matrix
from tunefarm.search.surrogate import Surrogate, Vector, log_chance_above_zero, log_expected_improvement

# Merit is rank to this power, so that the best few stand out and a failure is no worse than a slow kernel.
_MERIT_POWER = 3
_LIMIT_CAUTION = 8  # The power of the chance of being within the limits.
_TIE = 0.15  # Labels this close share their ranks, so that noise does not decide them.
# Samples are chosen for their promise, so a candidate unlike them all is expected to fall this many
# deviations short of their mean merit.
_PESSIMISM = 0.75
# Before any result, merit is expected to rise along the prior by this many deviations times its trust.
_PRIOR_SLOPE, _PRIOR_SLOPE_DEVIATION = 3.0, 2.0
# On a detour, what has this share of the prior's top score counts for this much less.
_FAVOURITES_SHARE, _FAVOURITES_DISCOUNT = 0.7, 0.6


class Fit:
    """Everything learnt from one set of samples on one kind of features. `prior` has a score for each.

    On a `detour` the prior's favourites are discounted, so that the search climbs another hill.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        features: Matrix,
        objective: Objective,
        prior: Vector,
        trust: float,
        detour: bool,
    ) -> None:
        self.samples, self.objective = samples, objective
        weights = np.array([sample.weight for sample in samples])
        ceilings = np.array([sample.lower_bound and objective.is_time for sample in samples])
        self.surrogate = Surrogate(features, labels_of(samples, objective), weights, ceilings)
        self.failed = costs_of(samples, objective) == math.inf
        admitted = np.array([objective.admits(sample.reading) for sample in samples])
        # Results beyond the limits still show where the objective improves, but they set no standard.
        self.has_standard = bool(admitted.any())
        self._favoured_above = _FAVOURITES_SHARE * prior.max() if detour and trust > 0 else math.inf
        labels = self.surrogate.labels * self.discount(prior)
        standard = labels[admitted | self.failed] if self.has_standard else labels
        beaten = (1 + np.tanh((np.minimum(labels, standard.max())[:, None] - standard) / _TIE)) / 2
        merit = beaten.mean(axis=1) ** _MERIT_POWER
        merit = (merit - merit.mean()) / (merit.std() + 1e-9)
        self.merit = merit - merit[admitted if self.has_standard else slice(None)].max()
        self.prior, self.slope = (prior * self.discount(prior)) ** 2, 0.0
        if trust > 0:  # Bayesian linear regression, with the process as its noise.
            x, y = (self.surrogate.process.whiten @ (each - each.mean()) for each in (self.prior, merit))
            precision = _PRIOR_SLOPE_DEVIATION**-2
            self.slope = max(float((x @ y + precision * _PRIOR_SLOPE * trust) / (x @ x + precision)), 0)

    def discount(self, prior: Vector) -> Vector:
        return np.where(prior > self._favoured_above, _FAVOURITES_DISCOUNT, 1.0)


class Forecast:
    """For some candidates."""

    def __init__(self, fit: Fit, features: Matrix, prior: Vector) -> None:
        self._fit, self._features, self._prior = fit, features, (prior * fit.discount(prior)) ** 2
        self.width = features.shape[1]
        self.posterior = fit.surrogate.process.at(features)

    @cached_property
    def score(self) -> Vector:
        """From 0 to about 1 for the best so far."""
        return self._fit.surrogate.predict(self._features, self.posterior)

    @cached_property
    def failure(self) -> Vector:
        """A probability."""
        return np.clip(self.posterior.mean(self._fit.failed.astype(float)), 0, 0.99)

    @cached_property
    def build_seconds(self) -> Vector:
        seconds = np.array([sample.build_seconds for sample in self._fit.samples])
        return np.exp(self._mean_of_known(np.log(np.where(seconds > 0, seconds, np.nan)))[0])

    @cached_property
    def log_within_limits(self) -> Vector:
        """The logarithm of a probability."""
        return sum(map(self._log_chance_of, self._fit.objective.limits), np.zeros(len(self._features)))

    def log_worth(self) -> Vector:
        """The expected improvement for a second of building, given those that are assumed measured."""
        deviation = self.posterior.deviation
        gain = (
            log_expected_improvement(self._merit, deviation) if self._fit.has_standard else np.log(deviation)
        )
        return np.asarray(gain + self._log_factor)

    @cached_property
    def _merit(self) -> Vector:
        """In the samples' deviations, above the best so far."""
        fit = self._fit
        rest = fit.merit - fit.slope * fit.prior
        return self.posterior.mean(rest, rest.mean() - _PESSIMISM) + fit.slope * self._prior

    @cached_property
    def _log_factor(self) -> Vector:
        # The objective usually improves beyond a limit, so mere doubt about the limit would draw the search
        # there. But the best within a time limit is often a slow method cut short, which caution never finds.
        factor = np.log((1 - self.failure) / self.build_seconds)
        for limit in self._fit.objective.limits:
            factor = factor + (1 if limit.name == SECONDS else _LIMIT_CAUTION) * self._log_chance_of(limit)
        return np.asarray(factor)

    def _log_chance_of(self, limit: Limit) -> Vector:
        values = np.array([sample.reading.values.get(limit.name, np.nan) for sample in self._fit.samples])
        # Errors and times span many powers of ten, and asinh is a logarithm that reaches zero.
        unit = abs(limit.bound) / 10 or min(np.abs(values[np.abs(values) > 0]), default=1.0)
        room = np.arcsinh(values / unit) - math.asinh(limit.bound / unit)
        mean, scale = self._mean_of_known(room if limit.relation.startswith(">") else -room)
        # A value right on the bound meets the limit, or does not.
        mean += (scale / 10) * (1 if limit.relation.endswith("=") else -1)
        return log_chance_above_zero(mean, scale * self.posterior.deviation)

    def _mean_of_known(self, values: Vector) -> tuple[Vector, float]:
        """A quantity's forecast, and the scale of its errors. Samples have NaN where it is not known."""
        known = values[np.isfinite(values)]
        filled = np.where(np.isfinite(values), values, known.mean() if len(known) else 0)
        errors = self._fit.surrogate.process.whiten @ (filled - filled.mean())
        return self.posterior.mean(filled), float(np.sqrt(np.mean(errors**2))) or 1.0
