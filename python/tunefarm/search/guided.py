"""The model-guided search: propose many, forecast all, and pick a few that are promising and unalike."""

import logging
import math
import random
from collections.abc import Iterable, Sequence

import numpy as np
from threadpoolctl import ThreadpoolController

from tunefarm.kernels.space import SearchSpace, config_key
from tunefarm.records.results import Config, MeasureResult
from tunefarm.search.model import CostModel
from tunefarm.search.strategies import drawn_quickly
from tunefarm.search.surrogate import Belief, Vector
from tunefarm.support.digests import DigestSet
from tunefarm.support.errors import TunefarmError

FIRST_SAMPLES = 8
SMALL_SPACE = 1500  # One this small is forecast whole.
RANDOM_PROPOSALS = 200
PARENTS = 12
GENERATIONS = 2
OFFSPRING = 200
INSPECTED_PER_PICK = 3
PRIOR_HALF_LIFE = 24  # In samples.
# Picks aim this many deviations above the best so far. The aim rises while nothing improves, which
# turns the search from a region that it has worked out towards those that it knows least.
FIRST_AIM = -0.5
AIM_RISE_PER_TRIAL = 0.03
HIGHEST_AIM = 0.7
DESCENT_EVERY = 4  # One pick in this many is the model's favourite.

_logger = logging.getLogger("tunefarm")


class GuidedSearch:
    def __init__(self, space: SearchSpace, model: CostModel, seed: int) -> None:
        self._space, self._model = space, model
        self._random = random.Random(seed)
        self._shuffled = space.shuffled(self._random)
        self._whole = (
            {config_key(each): each for each in self._shuffled} if space.size <= SMALL_SPACE else None
        )
        self._taken = DigestSet()
        self._programs: set[int] = set()
        self._best_seconds, self._stale_trials = math.inf, 0
        self._libraries: ThreadpoolController | None = None

    def tell(self, config: Config, result: MeasureResult) -> None:
        self._taken.add(config_key(config))
        self._model.update([config], [result])
        self._stale_trials += 1
        if result.seconds and not result.lower_bound and result.seconds < self._best_seconds * 0.98:
            self._best_seconds, self._stale_trials = result.seconds, 0

    def ask(self, count: int) -> list[Config]:
        try:
            self._libraries = self._libraries or ThreadpoolController()
            # BLAS threads spin on after their work, which would be beside the timing that follows.
            with self._libraries.limit(limits=1):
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
        self._taken.update(map(config_key, chosen))
        filler = self._random_configs(count - len(chosen))
        self._taken.update(map(config_key, filler))
        return chosen + filler

    def _first(self, count: int) -> list[Config]:
        """Before there is anything to learn from: earlier logs' favourites, then what the prior likes."""
        favourites = self._fresh(self._model.favourites)[:count]
        pool = self._random_configs(RANDOM_PROPOSALS * 4, keep=True)
        prior = self._model.prior(pool)
        order = np.argsort(-prior * np.array([self._random.uniform(0.7, 1) for _ in pool]), kind="stable")
        ranked = self._fresh([*favourites, *(pool[index] for index in order[: count * INSPECTED_PER_PICK])])
        return self._claim(self._buildable(ranked)[:count])

    def _guided(self, count: int) -> list[Config]:
        pool = self._proposals()
        if self._model.inspector and pool:
            # Scheduling a candidate costs far more than reading its knobs, so only a shortlist gets it.
            shortlist = self._picks(pool, self._model.belief(pool), count * INSPECTED_PER_PICK, 1.0)
            pool = self._buildable(
                self._fresh([*self._model.favourites, *(pool[index] for index in shortlist)])
            )
        if not pool:
            return []
        forecast = self._model.forecast(pool, inspect=True)
        picks = self._picks(pool, forecast.belief, count, (1 - forecast.failure) / forecast.build_seconds)
        for index in picks:
            self._model.note_choice(pool[index], float(forecast.belief.mean[index]))
        picks.sort(key=lambda index: -forecast.build_seconds[index])  # Long builds first pack best.
        return self._claim([pool[index] for index in picks])

    def _picks(self, pool: list[Config], belief: Belief, count: int, per_second: float | Vector) -> list[int]:
        """Mostly drawn by their chance of contending, so that no one mistake of the model takes a batch."""
        bonus = self._prior_bonus(pool)
        aim = min(FIRST_AIM + AIM_RISE_PER_TRIAL * self._stale_trials, HIGHEST_AIM)
        is_open = np.ones(len(pool), bool)
        picks: list[int] = []
        for turn in range(min(count, len(pool))):
            if turn % DESCENT_EVERY == DESCENT_EVERY - 1:
                pick = int(np.argmax(np.where(is_open, belief.mean + belief.spread + bonus, -np.inf)))
            else:
                chances = belief.chance_above(aim - bonus / belief.scale) * per_second + 1e-300
                pick = self._random.choices(range(len(pool)), (chances * is_open).tolist())[0]
            picks.append(pick)
            is_open[pick] = False
            belief.assume_measured(pick)
        return picks

    def _proposals(self) -> list[Config]:
        """The winner's neighbours, and the fittest of an evolution that starts from the best so far."""
        if self._whole is not None:
            return [config for key, config in self._whole.items() if key not in self._taken]
        timed = [sample for sample in self._model.samples if sample.seconds and not sample.lower_bound]
        parents = [
            sample.config for sample in sorted(timed, key=lambda sample: sample.seconds or 0)[:PARENTS]
        ]
        descent = self._fresh(step for parent in parents[:2] for step in self._space.neighbours(parent))
        pool = self._fresh([*descent, *self._random_configs(RANDOM_PROPOSALS, keep=True)])
        breeders = parents
        for _ in range(GENERATIONS if parents else 0):
            pool = self._fresh([*pool, *filter(None, (self._child(breeders) for _ in range(OFFSPRING)))])
            if pool:
                belief = self._model.belief(pool)
                fitness = belief.mean + belief.spread + self._prior_bonus(pool)
                pool = [pool[index] for index in np.argsort(-fitness)[:OFFSPRING]]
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

    def _prior_bonus(self, configs: Sequence[Config]) -> Vector:
        weight: float = 0.5 ** (1 + len(self._model.samples) / PRIOR_HALF_LIFE)
        prior = self._model.prior(configs)
        return np.asarray(weight * (prior - prior.max()))

    def _random_configs(self, count: int, keep: bool = False) -> list[Config]:
        """Untaken ones at random. With `keep` they stay available, for they are only being looked at."""
        if self._whole is not None:
            source: Iterable[Config] = self._whole.values()
        else:
            source = self._space.shuffled(self._random) if keep else self._shuffled
        return drawn_quickly((each for each in source if config_key(each) not in self._taken), count)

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
            elif inspection or self._whole is None:  # In a small space, invalid ones get their records.
                self._taken.add(config_key(config))
        return list(by_program.values())

    def _claim(self, configs: list[Config]) -> list[Config]:
        if inspector := self._model.inspector:
            self._programs.update(each.program for each in inspector.inspect(configs) if each)
        return configs
