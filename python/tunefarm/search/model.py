"""The cost model: it learns the objective, failure and build time, and knows how unsure it is."""

import math
import os
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import msgspec
import numpy as np

from tunefarm.builder.local import BuildPool
from tunefarm.kernels.space import SearchSpace, config_key
from tunefarm.kernels.task import MeasureInput, Task
from tunefarm.records.lines import WorkloadInfo
from tunefarm.records.objective import FASTEST
from tunefarm.records.results import Config, MeasureResult
from tunefarm.search.experience import Sample, labels_of, thinned
from tunefarm.search.features import Encoded, Matrix
from tunefarm.search.forecast import Fit, Forecast
from tunefarm.search.inspection import Inspector
from tunefarm.search.prior import CpuPrior
from tunefarm.search.surrogate import Vector
from tunefarm.search.transfer import Column, History, Source, Sources, weigh
from tunefarm.support.closing import Closable
from tunefarm.support.errors import InputError
from tunefarm.support.files import whole_file
from tunefarm.support.text import read_text

MODEL_VERSION = 1
MAX_MODEL_BYTES = 64 << 20
MIN_SAMPLES = 4
_PROPOSALS_PER_SOURCE = 64
_LEAST_GAIN = 0.02
_DETOUR_TRIALS, _DETOUR_PERIOD = range(6, 38), 56  # Counted from the last gain.
_SAMPLES_BEFORE_DETOUR = 12

Candidates = Sequence[MeasureInput | Config]


class _Saved(msgspec.Struct):
    tunefarm_model: int
    samples: list[Sample]


class CostModel(Closable):
    """Ranks one workload's candidates. Given a TIR task it also reads TVM's per-store features."""

    def __init__(self, task: Task | None = None, *, build_pool: BuildPool | None = None) -> None:
        self.objective = task.info.objective if task else FASTEST
        self.inspector = Inspector(task, build_pool) if task and task.info.kind == "tir" else None
        self.favourites: list[Config] = []  # To be tried first.
        self.samples: list[Sample] = []
        self.columns: Sequence[
            str
        ] = ()  # Features that vary in the space, though perhaps not yet in the samples.
        self.sources: list[Source] = []
        self.trials_since_gain, self._best_cost = 0, math.inf
        self._rule = CpuPrior.of(task) if task else None
        self._find_sources: Callable[[], list[Source]] = list
        self._belongs: Callable[[Config], bool] = lambda config: True
        self._column: Column | None = None
        self._fits: dict[bool, Callable[[Encoded], Forecast]] = {}
        self._scores: dict[bytes, float] = {}
        self._random = random.Random(0)

    def update(self, candidates: Candidates, results: Sequence[MeasureResult]) -> None:
        """Learns from results, failures included. Training waits for the next prediction."""
        pairs = zip(_configs(candidates), results, strict=True)
        new = [Sample.of(config, result) for config, result in pairs if not result.farm_fault]
        for reading in (sample.reading for sample in new):
            cost, self.trials_since_gain = self.objective.cost(reading), self.trials_since_gain + 1
            if self.objective.admits(reading) and cost + _LEAST_GAIN * abs(cost) < self._best_cost:
                self._best_cost, self.trials_since_gain = cost, 0
        self.samples = thinned(self.samples + new, self._random, self.objective)
        self._fits.clear()
        if self._column:
            self._column.samples, self._column.trials = self.samples, self._column.trials + len(new)

    def predict(self, candidates: Candidates) -> Vector:
        """A score for each: near 1 for the best so far, and near 0 if it is likely to break a limit."""
        encoded = Encoded(_configs(candidates))
        self.consult_sources()
        if not (self.trained and encoded.configs):
            return np.asarray(
                self.weights(Encoded([sample.config for sample in self.samples]))[0] @ self.priors(encoded)
            )
        forecast = self.forecast(encoded, inspect=True)
        return np.asarray(forecast.score * np.exp(forecast.log_within_limits))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes what it learns from, as JSON. The model is quick to fit again."""
        with whole_file(Path(path)) as file:
            file.write(msgspec.json.encode(_Saved(MODEL_VERSION, self.samples)))

    @classmethod
    def load(cls, path: str | os.PathLike[str], task: Task | None = None) -> Self:
        try:
            saved = msgspec.json.decode(read_text(path, MAX_MODEL_BYTES), type=_Saved)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(
                f"{path} is not a saved tunefarm model ({error}). Give a file from save()."
            ) from None
        if saved.tunefarm_model > MODEL_VERSION:
            raise InputError(f"{path} has model version {saved.tunefarm_model}. Upgrade tunefarm to open it.")
        model = cls(task)
        model.samples = saved.samples
        return model

    def close(self) -> None:
        if self.inspector:
            self.inspector.close()

    @property
    def trained(self) -> bool:
        return len(self.samples) >= MIN_SAMPLES

    def learn_from(self, history: History, info: WorkloadInfo, space: SearchSpace) -> Column:
        """Takes the related columns as priors. It gives its own column, for others to learn from."""
        self._column = Column(info, self.samples, len(self.samples))
        self._find_sources = Sources(history, self._column, space, self.objective)
        return self._column

    def consult_sources(self) -> None:
        """Catches up with columns that are being measured at the same time."""
        if (sources := self._find_sources()) != self.sources:
            self.sources = sources
            self._fits.clear()

    def suggestions(self) -> list[Config]:
        """The sources' best configurations."""
        return [
            config
            for each in self.sources
            for config in [*filter(self._belongs, each.best)][:_PROPOSALS_PER_SOURCE]
        ]

    def earlier_winners(self) -> list[Config]:
        """Of this very workload on this kind of device."""
        return [
            each.winner
            for each in self.sources
            if each.trust == 1 and each.winner and self._belongs(each.winner)
        ]

    def priors(self, candidates: Encoded) -> Vector:
        """Scores from 0 to 1 that need no result: a row for each source, and then one from how CPUs work."""
        known = candidates.scores
        candidates.scores = {
            each: known[each] if each in known else each.scores(candidates) for each in self._priors
        }
        return np.array(list(candidates.scores.values())).reshape(len(self._priors), len(candidates.configs))

    def weights(self, known: Encoded) -> tuple[Vector, float]:
        """Each prior's share, and the trust in them all. `known` is the samples."""
        labels = labels_of(self.samples, self.objective) if self.samples and self._priors else np.zeros(0)
        labels *= [self.objective.admits(each.reading) for each in self.samples[: len(labels)]]
        return weigh(list(self.priors(known)), [each.trust for each in self._priors], labels)

    def for_part(self, belongs: Callable[[Config], bool], inspects: bool) -> "CostModel":
        """An untrained model of some of the configurations. It shares this one's inspector and priors."""
        part = CostModel()
        part.objective, part._rule, part._find_sources = self.objective, self._rule, self._find_sources
        part._belongs, part._scores = belongs, self._scores
        part.inspector = self.inspector if inspects else None
        part.favourites = list(filter(belongs, self.favourites))
        return part

    def forecast(self, candidates: Encoded, inspect: bool = False) -> Forecast:
        """With `inspect`, from the scheduled programs too, which costs milliseconds for each."""
        inspect = inspect and self.inspector is not None
        if inspect not in self._fits:
            self._fits[inspect] = self._fitted(self.inspector if inspect else None)
        return self._fits[inspect](candidates)

    def note_choice(self, config: Config, score: float) -> None:
        self._scores[config_key(config)] = score

    def score_when_chosen(self, config: Config) -> float | None:
        return self._scores.pop(config_key(config), None)

    @property
    def _is_on_detour(self) -> bool:
        """Sources lead straight to their own best.

        Once that stops giving gains, this device's may lie elsewhere.
        """
        if self._rule or not self.sources or len(self.samples) < _SAMPLES_BEFORE_DETOUR:
            return False
        return self.trials_since_gain % _DETOUR_PERIOD in _DETOUR_TRIALS

    @property
    def _priors(self) -> list[Source | CpuPrior]:
        return [*self.sources, *filter(None, [self._rule])]

    def _fitted(self, inspector: Inspector | None) -> Callable[[Encoded], Forecast]:
        known = Encoded([sample.config for sample in self.samples])
        columns = sorted({*known.varied, *self.columns})
        varied = inspector.features(known.configs).std(axis=0) > 1e-6 if inspector else None
        weights, trust = self.weights(known)

        def features(candidates: Encoded) -> Matrix:
            knobs = candidates.under(columns)
            return (
                np.hstack([knobs, inspector.features(candidates.configs)[:, varied]]) if inspector else knobs
            )

        fit = Fit(
            self.samples,
            features(known),
            self.objective,
            weights @ self.priors(known),
            trust,
            self._is_on_detour,
        )
        return lambda candidates: Forecast(fit, features(candidates), weights @ self.priors(candidates))


def _configs(candidates: Candidates) -> list[Config]:
    return [each.config if isinstance(each, MeasureInput) else each for each in candidates]
