"""The cost model: it learns speed, failure and build time from results, and knows how unsure it is."""

import os
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from tunefarm.builder.local import BuildPool
from tunefarm.kernels.space import config_key
from tunefarm.kernels.task import MeasureInput, Task
from tunefarm.records.results import Config, MeasureResult
from tunefarm.search.experience import Sample, labels_of, thin
from tunefarm.search.features import Matrix, knob_features
from tunefarm.search.inspection import Inspector
from tunefarm.search.prior import cpu_prior
from tunefarm.search.surrogate import Belief, Surrogate, Vector, fit_trees
from tunefarm.support.closing import Closable
from tunefarm.support.errors import InputError
from tunefarm.support.files import whole_file
from tunefarm.support.text import read_text

MODEL_VERSION = 1
MAX_MODEL_BYTES = 64 << 20
MIN_SAMPLES = 4
_RECALLED_FAVOURITES = 4  # Half of the first samples. The rest are what a cold start would try.

Candidates = Sequence[MeasureInput | Config]


@dataclass
class Forecast:
    belief: Belief  # Of speed, from 0 to about 1 for the best so far.
    failure: Vector  # A probability.
    build_seconds: Vector


class _Saved(msgspec.Struct):
    tunefarm_model: int
    samples: list[Sample]


class _Fit:
    """Everything learnt from one set of samples on one kind of features."""

    def __init__(self, samples: Sequence[Sample], features: Matrix) -> None:
        self._samples, self._features = samples, features
        weights = np.array([sample.weight for sample in samples])
        ceilings = np.array([sample.lower_bound for sample in samples])
        self.speed = Surrogate(features, labels_of(samples), weights, ceilings)

    @cached_property
    def _failure(self) -> Any:
        failed = np.array([float(sample.seconds is None) for sample in self._samples])
        return fit_trees(self._features, failed, np.ones(len(failed))) if failed.any() else None

    @cached_property
    def _build(self) -> Any:
        seconds = np.array([sample.build_seconds for sample in self._samples])
        known = seconds > 0
        if known.sum() < MIN_SAMPLES:
            return None
        return fit_trees(self._features[known], np.log(seconds[known]), np.ones(known.sum()))

    def forecast(self, features: Matrix) -> Forecast:
        nothing = np.zeros(len(features))
        failure = np.clip(self._failure.inplace_predict(features), 0, 1) if self._failure else nothing
        build = np.exp(self._build.inplace_predict(features)) if self._build else nothing + 1
        return Forecast(self.speed.believe(features), failure, build)


class CostModel(Closable):
    """Ranks one workload's candidates. Given a TIR task it also reads TVM's per-store features."""

    def __init__(self, task: Task | None = None, *, build_pool: BuildPool | None = None) -> None:
        self._task = task
        self.inspector = Inspector(task, build_pool) if task and task.info.kind == "tir" else None
        self.favourites: list[Config] = []  # To be tried first, such as what earlier logs suggest.
        self.samples: list[Sample] = []
        self._fits: dict[bool, tuple[_Fit, list[str]]] = {}
        self._earlier: CostModel | None = None
        self._scores: dict[bytes, float] = {}
        self._random = random.Random(0)

    def update(self, candidates: Candidates, results: Sequence[MeasureResult]) -> None:
        """Learns from results, failures included. Training waits for the next prediction."""
        for config, result in zip(_configs(candidates), results, strict=True):
            if not result.farm_fault:
                self.samples.append(Sample.of(config, result))
        thin(self.samples, self._random)
        self._fits.clear()

    def predict(self, candidates: Candidates) -> Vector:
        """A score for each: higher means faster, and the best so far is near 1."""
        configs = _configs(candidates)
        if not (self.trained and configs):
            return self.prior(configs)
        return self.forecast(configs, inspect=True).belief.mean

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes what it learns from, as JSON. Trees are quick to grow again."""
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

    def warm_start(self, workloads: Sequence[Sequence[tuple[Config, MeasureResult]]]) -> None:
        """Takes other workloads' results, the nearest first, as the prior for this one's."""
        assert self._task is not None
        self._earlier = earlier = CostModel(self._task)
        earlier.inspector = None  # It scores thousands of configurations, so by their knobs alone.
        for distance, results in enumerate(workloads):
            samples = [Sample.of(config, result) for config, result in results]
            thin(samples, self._random)
            best = min(sample.seconds for sample in samples if sample.seconds)
            for sample in sorted(samples, key=lambda sample: sample.seconds or float("inf")):
                if (config := self._task.space.nearest(sample.config)) is not None:
                    sample.config, sample.weight = config, sample.weight / (1 + distance)
                    sample.seconds = sample.seconds and sample.seconds / best
                    earlier.samples.append(sample)
                    is_wanted = len(self.favourites) < _RECALLED_FAVOURITES and config not in self.favourites
                    if sample.seconds and is_wanted:
                        self.favourites.append(config)
        thin(earlier.samples, self._random)

    def prior(self, configs: Sequence[Config]) -> Vector:
        """What is believed before any result, from 0 to 1: from how CPUs work, and from earlier logs."""
        prior: Vector = np.array(cpu_prior(self._task, configs) if self._task else [0.0] * len(configs))
        if self._earlier and self._earlier.trained and configs:
            prior = (prior + self._earlier.predict(configs)) / 2
        return prior

    def for_part(self, belongs: Callable[[Config], bool], inspects: bool) -> "CostModel":
        """An untrained model of some of the configurations. It shares this one's inspector and warm start."""
        part = CostModel()
        part._task, part._earlier, part._scores = self._task, self._earlier, self._scores
        part.inspector = self.inspector if inspects else None
        part.favourites = list(filter(belongs, self.favourites))
        return part

    def forecast(self, configs: Sequence[Config], inspect: bool = False) -> Forecast:
        """With `inspect`, from the scheduled programs too, which costs milliseconds for each."""
        fit, features = self._fitted(configs, inspect and self.inspector is not None)
        return fit.forecast(features)

    def belief(self, configs: Sequence[Config]) -> Belief:
        """Speed alone, from the knobs alone: cheap enough for thousands."""
        fit, features = self._fitted(configs, False)
        return fit.speed.believe(features)

    def note_choice(self, config: Config, score: float) -> None:
        self._scores[config_key(config)] = score

    def score_when_chosen(self, config: Config) -> float | None:
        return self._scores.pop(config_key(config), None)

    def _fitted(self, configs: Sequence[Config], inspect: bool) -> tuple[_Fit, Matrix]:
        if inspect not in self._fits:
            known = [sample.config for sample in self.samples]
            knobs, columns = knob_features(known)
            parts: list[Any] = [
                knobs,
                self.prior(known)[:, None],
                *([self._known_programs()] if inspect else []),
            ]
            self._fits[inspect] = _Fit(list(self.samples), np.hstack(parts, dtype=np.float32)), columns
        fit, columns = self._fits[inspect]
        parts = [knob_features(configs, columns)[0], self.prior(configs)[:, None]]
        if inspect and self.inspector:
            parts.append(self.inspector.features(configs)[:, self._varied])
        return fit, np.hstack(parts, dtype=np.float32)

    def _known_programs(self) -> Matrix:
        assert self.inspector is not None
        features = self.inspector.features([sample.config for sample in self.samples])
        self._varied = features.std(axis=0) > 1e-6
        return features[:, self._varied]


def _configs(candidates: Candidates) -> list[Config]:
    return [each.config if isinstance(each, MeasureInput) else each for each in candidates]
