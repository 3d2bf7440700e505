"""From rows of features to forecasts: a Gaussian process, and boosted trees once there is enough to learn.

The process ranks well from few samples and knows how unsure it is. Trees find the features that matter among
many, and the process then measures distance along those.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from tunefarm.search.features import Matrix

Vector = NDArray[np.float64]

# Below both of these, trees add nothing to the process, and XGBoost is not even imported.
SAMPLES_FOR_TREES, FEATURES_FOR_TREES = 128, 64
TREE_SHARE = 0.5
_ROUNDS = 25
_TREES = {"max_depth": 4, "eta": 0.2, "subsample": 0.8, "colsample_bylevel": 0.35, "tree_method": "exact"}
_EVEN_RELEVANCE = 2.0  # Every feature's share of distance, beside a mean of 1 from the trees' gains.
_HAMMING_SHARE = 0.4  # Of distance: whether features differ at all. The rest is how far they differ.
_NOISE = 0.05  # Of a sample with weight 1, as a share of the labels' variance.


_libraries = cache(ThreadpoolController)


def one_thread() -> Any:
    """A context. BLAS threads spin on after their work, which would be beside the timing that follows."""
    return _libraries().limit(limits=1)


class GaussianProcess:
    """Its Laplace kernel is rough, as programs' speeds are: any step in any one knob may matter.

    The kernel's length scale is the mean distance between the samples.
    """

    def __init__(self, features: Matrix, weights: Vector, relevance: Vector) -> None:
        self._levels = [np.unique(column, return_inverse=True) for column in features.T]
        mean_gap, unequal = np.zeros((2, features.shape[1]))
        for position, (levels, chosen) in enumerate(self._levels):
            shares = np.bincount(chosen) / len(chosen)
            below = shares.cumsum()[:-1]
            mean_gap[position], unequal[position] = (
                2 * np.diff(levels) @ (below * (1 - below)),
                1 - shares @ shares,
            )
        spread = features.std(axis=0, dtype=np.float64)
        per_unit = relevance / (spread + 0.5 * spread.sum() / max(len(spread), 1) + 1e-6)
        self._per_unit = ((1 - _HAMMING_SHARE) * per_unit / (mean_gap @ per_unit + 1e-9)).astype(np.float32)
        self._per_change = (_HAMMING_SHARE * relevance / (unequal @ relevance + 1e-9)).astype(np.float32)
        self._count = len(features)
        covariance = self._covariance(np.ascontiguousarray(features.T)) + np.diag(_NOISE / weights)
        self.whiten = np.linalg.inv(np.linalg.cholesky(covariance)).astype(np.float32)

    def at(self, features: Matrix) -> "Posterior":
        columns = np.ascontiguousarray(features.T)
        return Posterior(self, columns, self.whiten @ self._covariance(columns))

    def left_out(self, labels: Vector) -> Vector:
        """What the other samples forecast for each."""
        residuals = self.whiten.T @ (self.whiten @ (labels - labels.mean())) / (self.whiten**2).sum(axis=0)
        return np.asarray(labels - residuals)

    def kernel(self, columns: Matrix, index: int) -> Matrix:
        """Between one candidate and all."""
        gaps = np.abs(columns - columns[:, index, None])
        return np.asarray(np.exp(-self._per_unit @ gaps - self._per_change @ np.sign(gaps)))

    def _covariance(self, columns: Matrix) -> Matrix:
        distance = np.zeros((self._count, columns.shape[1]), np.float32)
        # A knob has few values, so distances are worked out for each value and then looked up.
        for position, (levels, chosen) in enumerate(self._levels):
            gaps = np.abs(levels[:, None] - columns[position])
            distance -= (gaps * self._per_unit[position] + np.sign(gaps) * self._per_change[position])[chosen]
        return np.asarray(np.exp(distance, out=distance))


class Posterior:
    """A process at some candidates."""

    def __init__(self, process: GaussianProcess, columns: Matrix, explained: Matrix) -> None:
        self._process, self._columns, self._explained = process, columns, explained
        self._assumed = explained[:0]  # As `explained`, which has a row for each sample.
        self._variance = 1 - np.einsum("ij,ij->j", explained, explained)

    def mean(self, labels: Vector, default: float | None = None) -> Vector:
        """Of any quantity that the samples have. Far from them all it is `default`, or their mean."""
        level = labels.mean() if default is None else default
        return np.asarray(
            level + (self._process.whiten @ (labels - level).astype(np.float32)) @ self._explained, float
        )

    @property
    def deviation(self) -> Vector:
        """In units of the labels' own."""
        return np.asarray(np.sqrt(np.maximum(self._variance, 1e-6)), np.float64)

    def assume_measured(self, index: int) -> None:
        """Shrinks the deviation of a chosen candidate's look-alikes, which is what makes a batch diverse."""
        row = self._process.kernel(self._columns, index)
        for rows in (self._explained, self._assumed):
            row -= rows[:, index] @ rows
        row /= math.sqrt(max(self._variance[index], 0) + _NOISE)
        self._assumed, self._variance = np.vstack([self._assumed, row]), self._variance - row**2


class Surrogate:
    """Where `ceilings` is set, the truth is at most the label."""

    def __init__(
        self,
        features: Matrix,
        labels: Vector,
        weights: Vector,
        ceilings: NDArray[np.bool_],
        trees: bool = True,
    ) -> None:
        count, width = features.shape
        has_trees = trees and width and (count >= SAMPLES_FOR_TREES or width >= FEATURES_FOR_TREES)
        self._trees = _fit_trees(features, labels, weights, ceilings) if has_trees else None
        gains = np.zeros(width)
        for name, gain in self._trees.get_score(importance_type="total_gain").items() if self._trees else ():
            gains[int(name[1:])] = np.sqrt(gain)
        self.process = GaussianProcess(
            features, weights, _EVEN_RELEVANCE + width * gains / (gains.sum() or 1)
        )
        self.labels = np.where(ceilings, np.clip(self.process.left_out(labels), 0, labels), labels)

    def predict(self, features: Matrix, posterior: Posterior | None = None) -> Vector:
        smooth = (posterior or self.process.at(features)).mean(self.labels)
        if self._trees is None:
            return smooth
        return np.asarray(TREE_SHARE * self._trees.inplace_predict(features) + (1 - TREE_SHARE) * smooth)


def _fit_trees(features: Matrix, labels: Vector, weights: Vector, ceilings: NDArray[np.bool_]) -> Any:
    import xgboost

    def gradients(forecast: Vector, _: object) -> tuple[Vector, Vector]:
        error = forecast - labels
        error[ceilings & (error < 0)] = 0
        return error * weights, weights

    mean = float(np.average(labels, weights=weights))
    parameters = {**_TREES, "nthread": 1, "verbosity": 0, "base_score": mean}
    return xgboost.train(parameters, xgboost.DMatrix(features, labels, nthread=1), _ROUNDS, obj=gradients)


@cache
def _normal_table() -> tuple[Vector, Vector, Vector]:
    """NumPy has no erfc, and SciPy is slow to import."""
    points = np.linspace(-30, 30, 1201, dtype=np.float64)
    below = np.array([math.erfc(-point / math.sqrt(2)) / 2 for point in points])
    return points, np.log(below), np.log(points * below + np.exp(-(points**2) / 2) / math.sqrt(2 * math.pi))


def log_chance_above_zero(mean: Vector, deviation: Vector) -> Vector:
    points, chances, _ = _normal_table()
    return np.asarray(np.interp(mean / deviation, points, chances))


def log_expected_improvement(mean: Vector, deviation: Vector) -> Vector:
    """Over zero."""
    points, _, improvements = _normal_table()
    return np.asarray(np.log(deviation) + np.interp(mean / deviation, points, improvements))
