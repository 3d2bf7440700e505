"""How well the cost model ranks trials that it has not seen."""

import random
from collections.abc import Callable, Sequence

import numpy as np

from tunefarm.records.lines import Trial
from tunefarm.search.model import CostModel

FOLDS = 4
TOP_K = 10


def held_out_scores(
    trials: Sequence[Trial], seed: int = 0, make_model: Callable[[], CostModel] = CostModel
) -> list[float | None]:
    """Each trial's score from a model that was trained without it; None if there are too few."""
    order = random.Random(seed).sample(range(len(trials)), len(trials))
    scores: dict[int, float] = {}
    for fold in range(FOLDS):
        held = order[fold::FOLDS]
        training = [trials[index] for position, index in enumerate(order) if position % FOLDS != fold]
        model = make_model()
        model.update([trial.config for trial in training], [trial.result for trial in training])
        if model.trained:
            predicted = model.predict([trials[index].config for index in held])
            scores.update(zip(held, map(float, predicted), strict=True))
    return [scores.get(index) for index in range(len(trials))]


def pairwise_accuracy(scores: Sequence[float], seconds: Sequence[float]) -> float | None:
    """The share of pairs with different times in which the faster has the higher score. Ties count half."""
    score, time = np.asarray(scores), np.asarray(seconds)
    agreeing = pairs = 0.0
    for own_score, own_time in zip(score, time, strict=True):
        slower = score[time > own_time]
        agreeing += np.count_nonzero(slower < own_score) + np.count_nonzero(slower == own_score) / 2
        pairs += len(slower)
    return float(agreeing / pairs) if pairs else None


def top_k_recall(scores: Sequence[float], seconds: Sequence[float], k: int = TOP_K) -> float | None:
    """The share of the `k` fastest that are among the `k` highest scores."""
    if len(scores) <= k:
        return None
    return len(set(np.argsort(seconds)[:k]) & set(np.argsort(scores)[-k:])) / k
