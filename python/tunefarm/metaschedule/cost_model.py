"""Our cost model in TVM's loop."""

import logging
import os
import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tunefarm.records.lines import fingerprint
from tunefarm.search.experience import Sample, labels_of, thinned
from tunefarm.search.model import MIN_SAMPLES
from tunefarm.search.surrogate import Surrogate, Vector
from tunefarm.support.errors import InputError
from tunefarm.support.files import whole_file
from tunefarm.support.text import read_text
from tunefarm.tvm_api import plug_ins
from tunefarm.tvm_api.compiler import program_hash
from tunefarm.tvm_api.plug_ins import plain_target, plug_in
from tunefarm.tvm_api.scheduling import store_features

SAVED_VERSION = 1
MAX_SAVED_BYTES = 256 << 20
_LEAST_SCORE = 1e-6  # TVM draws parents in proportion to their scores.
_logger = logging.getLogger("tunefarm")


class _Version(msgspec.Struct):
    tunefarm_metaschedule_model: int


class _Saved(_Version):
    tasks: dict[str, list[Sample]]  # A sample's config is {"features": [...]}.


class _Fit:
    def __init__(self, samples: Sequence[Sample]) -> None:
        features = np.array([sample.config["features"] for sample in samples], np.float32)
        varied = features.std(axis=0) > 1e-6
        self._columns = varied if varied.any() else ~varied
        weights = np.array([sample.weight for sample in samples])
        ceilings = np.array([sample.lower_bound for sample in samples])
        self._surrogate = Surrogate(features[:, self._columns], labels_of(samples), weights, ceilings)

    def scores(self, features: list[Any]) -> Vector:
        scores = self._surrogate.predict(np.array(features, np.float32)[:, self._columns])
        if not np.isfinite(scores).all():
            raise ValueError("a score is not a number")
        return np.maximum(scores, _LEAST_SCORE, dtype=np.float64)


@plug_in
class CostModel(plug_ins.CostModelBase):  # type: ignore[misc]
    """Ranks each task's candidates from its first few results. If it fails, one round is ranked at random."""

    def __init__(self, seed: int = 0) -> None:
        self._random = random.Random(seed)
        self._samples: dict[str, list[Sample]] = defaultdict(list)
        self._fits: dict[str, _Fit | None] = {}  # None once it has failed, until the next results.

    def update(self, context: Any, candidates: Sequence[Any], results: Sequence[Any]) -> None:
        key = _task_key(context)
        try:
            self._samples[key] += [
                Sample(
                    config={"features": store_features(context, candidate).tolist()}, seconds=_seconds(result)
                )
                for candidate, result in zip(candidates, results, strict=True)
            ]
        except Exception as error:
            _logger.warning("The cost model could not learn from this round: %s", error)
        self._samples[key] = thinned(self._samples[key], self._random)
        self._fits.pop(key, None)

    def predict(self, context: Any, candidates: Sequence[Any]) -> Vector:
        key = _task_key(context)
        samples = self._samples[key]
        if candidates and len(samples) >= MIN_SAMPLES and any(sample.seconds for sample in samples):
            try:
                if key not in self._fits:
                    self._fits[key] = _Fit(samples)
                if fit := self._fits[key]:
                    return fit.scores([store_features(context, candidate) for candidate in candidates])
            except Exception as error:
                _logger.warning("The cost model failed, so this round is ranked at random: %s", error)
                self._fits[key] = None
        return np.array([self._random.random() for _ in candidates], np.float64)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes what it learns from, as JSON."""
        with whole_file(Path(path)) as file:
            file.write(msgspec.json.encode(_Saved(SAVED_VERSION, dict(self._samples))))

    def load(self, path: str | os.PathLike[str]) -> None:
        text = read_text(path, MAX_SAVED_BYTES)
        try:
            if (
                version := msgspec.json.decode(text, type=_Version).tunefarm_metaschedule_model
            ) > SAVED_VERSION:
                raise InputError(f"{path} has model version {version}. Upgrade tunefarm to open it.")
            saved = msgspec.json.decode(text, type=_Saved)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{path} is not a saved CostModel ({error}). Give a file from save().") from None
        kept = {key: thinned(samples, self._random) for key, samples in saved.tasks.items()}
        self._samples, self._fits = defaultdict(list, kept), {}


# Called through TVM, these would refuse a Path, and an InputError would come back as a RuntimeError.
for _name in ("save", "load"):
    setattr(CostModel, _name, lambda self, path, name=_name: getattr(self._inst, name)(path))


def _task_key(context: Any) -> str:
    target = None if context.target is None else plain_target(context.target)
    return fingerprint(str(program_hash(context.mod)), target)


def _seconds(result: Any) -> float | None:
    costs = plug_ins.seconds_of(result)
    seconds = statistics.median(costs) if costs and not result.error_msg else 0.0
    return seconds if 0 < seconds < plug_ins.FAILED_SECONDS else None
