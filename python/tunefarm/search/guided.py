"""The model-guided search: propose many, forecast all, and pick a few that are promising and unalike."""

import logging
import random
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tunefarm.kernels.space import SearchSpace, config_key
from tunefarm.records.results import Config, MeasureResult
from tunefarm.search.experience import best_first
from tunefarm.search.features import Encoded
from tunefarm.search.forecast import Forecast
from tunefarm.search.model import CostModel
from tunefarm.search.strategies import drawn_quickly
from tunefarm.search.surrogate import one_thread
from tunefarm.support.digests import DigestSet
from tunefarm.support.errors import TunefarmError

FIRST_SAMPLES = 8
FIRST_FROM_SOURCES = 4  # The other first samples are what a cold start would try.
SMALL_SPACE = 12_000  # One this small is forecast whole.
RANDOM_PROPOSALS = 200
PARENTS = 12
GENERATIONS = 2
OFFSPRING = 200
INSPECTED_PER_PICK = 3
MAX_PENDING = 32
# With few features the best candidates are picked. With this many the forecast is too rough for that, and
# they are drawn in proportion to their worth.
FEATURES_FOR_DRAWING = 24
# While nothing improves the draws grow more even, in case the forecast is what holds the search back.
WARMING_TRIALS, HOTTEST = 12, 4

_logger = logging.getLogger("tunefarm")


class GuidedSearch:
    """`openings` are tried before there is anything to learn from, in place of random configurations.

    `close_calls` go before even what other logs suggest.
    """

    def __init__(
        self,
        space: SearchSpace,
        model: CostModel,
        seed: int,
        openings: Sequence[Config] = (),
        close_calls: Sequence[Config] = (),
    ) -> None:
        self._space, self._model, self._openings, self._close_calls = space, model, openings, close_calls
        self._random = random.Random(seed)
        self._noise = np.random.default_rng(self._random.getrandbits(64))
        self._shuffled = space.shuffled(self._random)
        self._is_small = space.at_most <= SMALL_SPACE
        self._taken = DigestSet()
        self._pending: dict[bytes, Config] = {}  # Given, and not yet told of.
        self._from_sources: list[Config] = []
        self._programs: set[int] = set()

    def tell(self, config: Config, result: MeasureResult) -> None:
        self._take([config])
        self._pending.pop(config_key(config), None)
        self._model.update([config], [result])

    def ask(self, count: int) -> list[Config]:
        try:
            with one_thread():
                self._model.consult_sources()
                chosen = (
                    self._first(count) if len(self._model.samples) < FIRST_SAMPLES else self._guided(count)
                )
        except TunefarmError:
            raise
        except Exception as error:
            _logger.warning(
                "The cost model failed (%s: %s); this round is random.", type(error).__name__, error
            )
            chosen = []
        self._take(chosen)
        chosen += self._take(self._untaken(self._shuffled, count - len(chosen)))
        self._pending = dict(
            [*self._pending.items(), *((config_key(each), each) for each in chosen)][-MAX_PENDING:]
        )
        return chosen

    def _take(self, configs: list[Config]) -> list[Config]:
        keys = list(map(config_key, configs))
        self._taken.update(keys)
        if "_whole" in vars(self):
            self._is_open[[self._rows[key] for key in keys if key in self._rows]] = False
        return configs

    @cached_property
    def _whole(self) -> Encoded:
        """A small space. It is not listed before a forecast needs it, so the first builds do not wait."""
        configs = list(self._space.shuffled(self._random))
        self._rows = {config_key(config): row for row, config in enumerate(configs)}
        self._is_open = np.array([key not in self._taken for key in self._rows], bool)
        return Encoded(configs)

    def _first(self, count: int) -> list[Config]:
        """Before there is anything to learn from: what has won before, then what the priors like."""
        model = self._model
        ranked = self._fresh([*model.favourites, *model.earlier_winners(), *self._close_calls])
        if (
            model.sources
            and (wanted := min(count - len(ranked), FIRST_FROM_SOURCES - len(self._from_sources))) > 0
        ):
            ranked += self._liked_by_sources(wanted, ranked)
        ranked = self._fresh([*ranked, *self._openings])
        if len(ranked) < count and model.inspector:
            pool = self._untaken(self._space.shuffled(self._random), RANDOM_PROPOSALS * 4)
            liked = model.priors(Encoded(pool))[len(model.sources) :].sum(axis=0) * self._noise.uniform(
                0.7, 1, len(pool)
            )
            ranked = self._fresh([*ranked, *(pool[index] for index in np.argsort(-liked, kind="stable"))])
        return self._claim(self._buildable(ranked[: count * INSPECTED_PER_PICK])[:count])

    def _liked_by_sources(self, count: int, others: list[Config]) -> list[Config]:
        """Good on the whole, and each the best for some source that the earlier ones serve badly."""
        model, earlier = self._model, len(self._from_sources)
        pool = [each for each in self._fresh(model.suggestions()) if each not in others]
        scores = model.priors(Encoded([*self._from_sources, *pool]))[: len(model.sources)]
        served, scores = scores[:, :earlier].max(axis=1, initial=0), scores[:, earlier:]
        weights = model.weights(Encoded([sample.config for sample in model.samples]))[0][: len(model.sources)]
        jitter = self._noise.uniform(1, 1.03, len(pool))
        for _ in range(min(count, len(pool)) if weights.any() else 0):
            pick = int(np.argmax(weights @ (scores + 2 * np.maximum(scores, served[:, None])) * jitter))
            served, jitter[pick] = np.maximum(served, scores[:, pick]), -1
            self._from_sources.append(pool[pick])
        return self._from_sources[earlier:]

    def _guided(self, count: int) -> list[Config]:
        model = self._model
        if self._is_small:
            pool, is_open = self._whole, self._is_open.copy()
            pending = [self._rows[key] for key in self._pending if key in self._rows]
            model.columns = pool.varied
        else:
            pool, is_open, pending = self._with_pending(self._proposals())
        if model.inspector and is_open.any():
            # Scheduling a candidate costs far more than reading its knobs, so only a shortlist gets it.
            shortlist = self._picks(model.forecast(pool), is_open, pending, count * INSPECTED_PER_PICK)
            pool, is_open, pending = self._with_pending(
                self._buildable([pool.configs[index] for index in shortlist])
            )
        if not is_open.any():
            return []
        forecast = model.forecast(pool, inspect=True)
        picks = self._picks(forecast, is_open, pending, count)
        for index in picks:
            model.note_choice(pool.configs[index], float(forecast.score[index]))
        picks.sort(key=lambda index: -forecast.build_seconds[index])  # Long builds first pack best.
        # A run that resumes, or whose sources came late, may not have tried these yet.
        overdue = self._buildable(self._fresh(model.earlier_winners()))
        return self._claim(self._fresh([*overdue, *(pool.configs[index] for index in picks)])[:count])

    def _with_pending(self, configs: list[Config]) -> tuple[Encoded, NDArray[np.bool_], list[int]]:
        pool = Encoded([*configs, *self._pending.values()])
        return pool, np.arange(len(pool.configs)) < len(configs), list(range(len(configs), len(pool.configs)))

    def _picks(
        self, forecast: Forecast, is_open: NDArray[np.bool_], pending: list[int], count: int
    ) -> list[int]:
        temperature = min(max((forecast.width / FEATURES_FOR_DRAWING) ** 3, 0.03), 1)
        temperature *= min(1 + self._model.trials_since_gain / WARMING_TRIALS, HOTTEST)
        for index in pending:
            forecast.posterior.assume_measured(index)
        # The largest after Gumbel noise is a draw in proportion to worth, or at a low temperature the best.
        bias = np.where(is_open, temperature * self._noise.gumbel(size=len(is_open)), -np.inf)
        picks: list[int] = []
        for _ in range(min(count, int(is_open.sum()))):
            picks.append(int(np.argmax(forecast.log_worth() + bias)))
            bias[picks[-1]] = -np.inf
            forecast.posterior.assume_measured(picks[-1])
        return picks

    def _proposals(self) -> list[Config]:
        """The winner's neighbours, and the fittest of an evolution that starts from the best so far."""
        model = self._model
        ranked = best_first(model.samples, model.objective)
        parents = [each.config for each in ranked if each.reading.values and not each.lower_bound][:PARENTS]
        descent = self._fresh(step for parent in parents[:2] for step in self._space.neighbours(parent))
        drawn = self._untaken(self._space.shuffled(self._random), RANDOM_PROPOSALS)
        model.columns = model.columns or Encoded(drawn).varied
        pool, breeders = self._fresh([*descent, *drawn, *model.suggestions()]), parents
        for _ in range(GENERATIONS if parents else 0):
            pool = self._fresh([*pool, *filter(None, (self._child(breeders) for _ in range(OFFSPRING)))])
            if pool:
                pool = [
                    pool[index]
                    for index in np.argsort(-model.forecast(Encoded(pool)).log_worth())[:OFFSPRING]
                ]
                breeders = parents + pool[: 2 * PARENTS]
        return self._fresh([*pool, *descent])

    def _child(self, parents: Sequence[Config]) -> Config | None:
        child: Config | None = self._random.choice(parents)
        if child and self._random.random() < 0.3:
            other = self._random.choice(parents)
            child = self._space.nearest(
                {k: self._random.choice([v, other.get(k, v)]) for k, v in child.items()}
            )
        for _ in range(self._random.choice([1, 1, 2, 3])):
            child = child and self._space.mutate(child, self._random)
        return child

    def _untaken(self, configs: Iterable[Config], count: int) -> list[Config]:
        return drawn_quickly((each for each in configs if config_key(each) not in self._taken), count)

    def _fresh(self, configs: Iterable[Config]) -> list[Config]:
        return list({key: each for each in configs if (key := config_key(each)) not in self._taken}.values())

    def _buildable(self, configs: list[Config]) -> list[Config]:
        """Those that give a valid program, and one that neither an earlier pick nor another of them gives."""
        inspector = self._model.inspector
        if inspector is None:
            return configs
        known = inspector.inspect([sample.config for sample in self._model.samples])
        self._programs.update(each.program for each in known if each)
        by_program: dict[int, Config] = {}
        for config, inspection in zip(configs, inspector.inspect(configs), strict=True):
            if inspection and inspection.program not in self._programs:
                by_program.setdefault(inspection.program, config)
            elif inspection or not self._is_small:  # In a small space, invalid ones get their records.
                self._take([config])
        return list(by_program.values())

    def _claim(self, configs: list[Config]) -> list[Config]:
        if inspector := self._model.inspector:
            self._programs.update(each.program for each in inspector.inspect(configs) if each)
        return configs
