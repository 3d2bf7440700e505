"""Learning from other columns of results: other devices, sizes, runs and tools.

Each related column is a source of scores for this one's configurations. It counts by how well it has
ranked this column's own results, so a misleading one fades.
"""

import logging
import math
import os
import random
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from tunefarm.kernels.space import SearchSpace, config_key
from tunefarm.records.code import is_only_knobs
from tunefarm.records.lines import Trial, WorkloadInfo
from tunefarm.records.log import Log
from tunefarm.records.objective import FASTEST, Objective
from tunefarm.records.results import Config
from tunefarm.search.experience import Sample, best_first, labels_of, ranks_among, thinned
from tunefarm.search.features import Encoded, hashable
from tunefarm.search.surrogate import Surrogate, Vector
from tunefarm.session.journal import LogLike, as_log
from tunefarm.support.errors import InputError

MAX_SOURCES = 8  # The nearest.
USUAL_TRUST = 0.5  # The rank correlation that a source is expected to have, until results show it.
_TRUST_WORTH_SAMPLES = 4
_REFIT_GROWTH = 1.25  # A column that is still being measured is learnt again when it has grown by this much.
# With this many results, a source whose knobs explain less of them than this is noise.
_SAMPLES_TO_JUDGE_BY, _LEAST_CORRELATION = 64, 0.2

_logger = logging.getLogger("tunefarm")


@dataclass(eq=False)
class Column:
    """One workload's results at one size on one kind of device. Its lists are replaced, never changed."""

    info: WorkloadInfo
    samples: list[Sample] = field(default_factory=list)
    trials: int = 0  # The samples may be fewer.
    winner: Config | None = None
    is_named: bool = False  # The user gave its log.

    def judged_by(self, objective: Objective) -> Objective:
        """Without the limits on metrics that it lacks, as another tool's log may."""
        kept = (
            limit
            for limit in objective.limits
            if any(limit.name in each.reading.values for each in self.samples)
        )
        return msgspec.structs.replace(objective, limits=tuple(kept))


class History:
    """Every column that a run may learn from: those of earlier logs, and its own as they are measured."""

    def __init__(self, warm_start: Sequence[LogLike] | LogLike = ()) -> None:
        self._columns: list[Column] = []
        self._lock = threading.Lock()
        logs = [warm_start] if isinstance(warm_start, Log | str | os.PathLike) else warm_start
        self._is_warm = bool(logs)
        for log in logs:
            self.add(*columns_in(log, is_named=True))

    def add(self, *columns: Column) -> None:
        with self._lock:
            self._columns = [*self._columns, *columns]

    def related(self, info: WorkloadInfo, knobs: set[str], objective: Objective) -> list[Column]:
        """The nearest first."""
        related = [
            column
            for column in self._columns
            if _is_related(column, info, knobs)
            and any(map(column.judged_by(objective).admits, (each.reading for each in column.samples)))
        ]
        return sorted(related, key=lambda column: _distance(column.info, info) - 0.05 * column.is_named)

    def trials_of(self, info: WorkloadInfo) -> int:
        """How far an earlier run has searched this very workload, for this objective."""
        same = (
            each
            for each in self._columns
            if (each.info.key, each.info.objective) == (info.key, info.objective)
        )
        return max((each.trials for each in same), default=0)

    def require_any(self, wanted: Sequence[tuple[WorkloadInfo, SearchSpace]]) -> None:
        """Raises InputError if the logs that the user gave can teach none of these."""
        found = (
            each for info, space in wanted for each in self.related(info, knobs_of(space), info.objective)
        )
        if self._is_warm and wanted and not any(each.is_named for each in found):
            held = sorted({each.info.name for each in self._columns if each.is_named})
            raise InputError(
                f"The warm-start logs have no successful trial of "
                f"{' or '.join(repr(info.name) for info, _ in wanted[:10])} for a "
                f"{wanted[0][0].target['kind']} "
                f"target, nor of a kernel with its knobs. "
                f"They hold: {', '.join(held[:10]) or 'nothing'}. "
                "Give a log of this workload, from any size, device or tool."
            )


def columns_in(log: LogLike, is_named: bool = False) -> list[Column]:
    infos, trials = {}, defaultdict[str, list[Sample]](list)
    for line in as_log(log).lines():
        if isinstance(line, WorkloadInfo):
            infos[line.key] = line
        elif isinstance(line, Trial):
            trials[line.workload] += samples_of([line])
    return [Column(info, trials[key], len(trials[key]), is_named=is_named) for key, info in infos.items()]


def samples_of(trials: Iterable[Trial]) -> list[Sample]:
    """A candidate that brought its own code says nothing about the knobs."""
    return [Sample.of(trial.config, trial.result) for trial in trials if is_only_knobs(trial.config)]


def knobs_of(space: SearchSpace) -> set[str]:
    return {
        name
        for _, config in zip(range(32), space.shuffled(random.Random(0)), strict=False)
        for name in config
    }


def stem(name: str) -> str:
    """A model's functions are numbered, as in fused_matmul1_add2, and the numbers differ between models."""
    return re.sub(r"\d+(?=_|$)", "", name)


def _is_related(column: Column, info: WorkloadInfo, knobs: set[str]) -> bool:
    other = column.info
    if "tir" in (other.kind, info.kind):  # Every function's schedules have much the same knobs.
        kinds = [
            (each.target.get("kind"), [len(shape) for _, shape in each.arguments]) for each in (other, info)
        ]
        return _is_same_kernel(other, info) or (stem(other.name) == stem(info.name) and kinds[0] == kinds[1])
    shared = knobs.intersection(name for sample in column.samples[:32] for name in sample.config)
    # Another tool names the kernel in its own way, but not the knobs.
    return bool(shared) and (
        stem(other.name) == stem(info.name) or (column.is_named and 2 * len(shared) > len(knobs))
    )


def _is_same_kernel(one: WorkloadInfo, other: WorkloadInfo) -> bool:
    return (one.base or one.key) == (other.base or other.key)


def _distance(one: WorkloadInfo, other: WorkloadInfo) -> float:
    extents = [[extent for _, shape in info.arguments for extent in shape] for info in (one, other)]
    apart = sum(abs(math.log(max(a, 1)) - math.log(max(b, 1))) for a, b in zip(*extents, strict=False))
    return apart + ((one.target, one.device) != (other.target, other.device)) + (one.key != other.key) / 10


class Source:
    """What one column says of another's space: its own result where it has one, and else a forecast."""

    def __init__(
        self, column: Column, space: SearchSpace, knobs: set[str], objective: Objective, trust: float
    ) -> None:
        self.trust, self.trials = trust, column.trials
        samples = best_first(column.samples, objective)
        labels = labels_of(samples, objective) * [objective.admits(each.reading) for each in samples]
        labels /= labels.max() or 1
        self._knobs = sorted(knobs.intersection(name for sample in samples for name in sample.config))
        self._measured = {
            self._key(each.config): label for each, label in zip(samples[::-1], labels[::-1], strict=True)
        }
        # Only configurations of this space come out, so nothing that a log or a store holds is ever built.
        label_of = dict(zip(map(id, samples), labels, strict=True))
        kept = thinned(samples, random.Random(0), objective)
        mapped: dict[bytes, tuple[Config, Sample]] = {}
        for sample in kept:
            if (config := space.nearest(sample.config)) is not None:
                mapped.setdefault(config_key(config), (config, sample))
        labels = np.array([label_of[id(sample)] for _, sample in mapped.values()])
        self.best = [config for (config, _), label in zip(mapped.values(), labels, strict=True) if label]
        self.winner = space.nearest(column.winner) if column.winner else next(iter(self.best), None)
        self.is_useful = bool(self.best)
        if self.is_useful:
            encoded = Encoded([config for config, _ in mapped.values()])
            weights = np.array([sample.weight for _, sample in mapped.values()])
            self._columns = encoded.varied
            self._surrogate = Surrogate(
                encoded.under(self._columns), labels, weights, labels < 0, trees=False
            )
            self.is_useful = len(self.best) < _SAMPLES_TO_JUDGE_BY or self._explains(encoded, labels)

    def scores(self, candidates: Encoded) -> Vector:
        scores = np.array([self._measured.get(self._key(each), math.nan) for each in candidates.configs])
        if (unknown := np.isnan(scores)).any():
            posterior = self._surrogate.process.at(candidates.under(self._columns)[unknown])
            labels = self._surrogate.labels
            scores[unknown] = np.clip(posterior.mean(labels, labels.mean() - labels.std()), 0, 1)
        return scores

    def _key(self, config: Config) -> tuple[object, ...]:
        return tuple([hashable(config.get(name)) for name in self._knobs])

    def _explains(self, encoded: Encoded, labels: Vector) -> bool:
        """Whether its successes can be forecast from each other."""
        good = labels[labels > 0]
        ranks = ranks_among(good, good)
        features = encoded.under(self._columns)[labels > 0]
        process = Surrogate(features, ranks, np.ones(len(ranks)), ranks < 0, trees=False).process
        return bool(ranks.std() and np.corrcoef(process.left_out(ranks), ranks)[0, 1] > _LEAST_CORRELATION)


class Sources:
    """One column's sources. Call it for the present ones."""

    def __init__(
        self, history: History, own: Column, space: SearchSpace, objective: Objective = FASTEST
    ) -> None:
        self._history, self._own, self._space, self._objective = history, own, space, objective
        self._knobs = knobs_of(space)
        self._made: dict[Column, Source | None] = {}

    def __call__(self) -> list[Source]:
        related = [
            each
            for each in self._history.related(self._own.info, self._knobs, self._objective)
            if each is not self._own
        ]
        self._made = {column: self._source(column) for column in related[:MAX_SOURCES]}
        return [source for source in self._made.values() if source and source.is_useful]

    def _source(self, column: Column) -> Source | None:
        made = self._made.get(column)
        if column in self._made and (made is None or column.trials < _REFIT_GROWTH * made.trials):
            return made
        trust = 1.0 if column.info.key == self._own.info.key else USUAL_TRUST
        try:
            return Source(column, self._space, self._knobs, column.judged_by(self._objective), trust)
        except (ArithmeticError, ValueError, TypeError, RecursionError) as error:
            _logger.warning("Earlier results of %s cannot be used: %s", column.info.name, error)
            return None


def weigh(scores: Sequence[Vector], expected: Sequence[float], labels: Vector) -> tuple[Vector, float]:
    """Each source's share, and the trust in them all, by Kendall's correlation with the results so far."""
    count, order = len(labels), np.sign(labels[:, None] - labels)
    pairs = max(np.count_nonzero(order), 1)
    agreement = np.array([(np.sign(each[:, None] - each) * order).sum() / pairs for each in scores])
    trust = (count * agreement + _TRUST_WORTH_SAMPLES * np.array(expected)) / (count + _TRUST_WORTH_SAMPLES)
    weights = np.maximum(trust, 0) ** 3
    weights /= weights.sum() or 1
    return weights, float(weights @ trust)
