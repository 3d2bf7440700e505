"""Our own programs first, and MetaSchedule's as rivals for a small share of the time."""

import math
import random
import time

from tunefarm.kernels.space import SearchSpace, Space
from tunefarm.kernels.tir.generated import is_generated
from tunefarm.kernels.tir.space import ScheduleSpace
from tunefarm.records.leaderboard import reading_of
from tunefarm.records.objective import Objective
from tunefarm.records.results import Config, MeasureResult
from tunefarm.search.guided import FIRST_SAMPLES, GuidedSearch
from tunefarm.search.model import CostModel
from tunefarm.search.strategies import Strategy

RIVAL_SHARE = 0.1
TRIALS_TO_JUDGE_BY = 6
HOPELESS_RATIO = 3.0  # Rivals whose best is this many times slower get no more of the time.


def model_search(space: SearchSpace, model: CostModel, seed: int) -> Strategy:
    if isinstance(space, ScheduleSpace) and space.generated is not None:
        return RivalSearch(space, model, seed)
    return GuidedSearch(space, model, seed)


def metaschedule_search(space: SearchSpace, model: CostModel, seed: int) -> Strategy:
    """Without our own programs, so that every trial has a trace that TVM's databases can hold."""
    if isinstance(space, ScheduleSpace) and space.generated is not None:
        return RivalSearch(space, model, seed, only_rivals=True)
    return GuidedSearch(space, model, seed)


class _Side:
    def __init__(self, search: GuidedSearch, objective: Objective) -> None:
        self.search, self._objective = search, objective
        self.trials, self.seconds_spent, self.best_seconds = 0, 0.0, math.inf

    def ask(self, count: int) -> list[Config]:
        began = time.monotonic()
        configs = self.search.ask(count) if count > 0 else []
        self.seconds_spent += time.monotonic() - began
        return configs

    def tell(self, config: Config, result: MeasureResult) -> None:
        self.search.tell(config, result)
        self.trials += 1
        self.seconds_spent += result.all_cost
        if (
            result.ok
            and result.seconds
            and self._objective.is_time
            and self._objective.admits(reading_of(result))
        ):
            self.best_seconds = min(self.best_seconds, result.seconds)


class RivalSearch:
    """Each side has its own model, since the other's speeds would say nothing of its knobs."""

    def __init__(self, space: ScheduleSpace, model: CostModel, seed: int, only_rivals: bool = False) -> None:
        assert space.generated is not None and space.first is not None
        self._model, self._only_rivals = model, only_rivals
        own = model.for_part(is_generated, inspects=False)
        own.favourites = [space.first, *own.favourites]
        steps = _first_steps(space.generated, space.first, random.Random(seed))
        self._own = _Side(GuidedSearch(space.generated, own, seed, steps, space.close_calls), model.objective)
        rivals = model.for_part(lambda config: not is_generated(config), inspects=True)
        self._rivals = _Side(GuidedSearch(ScheduleSpace(space.sketches), rivals, seed), model.objective)

    def ask(self, count: int) -> list[Config]:
        own, rivals = self._own, self._rivals
        if self._only_rivals:
            return rivals.ask(count)
        is_judged = rivals.trials >= TRIALS_TO_JUDGE_BY
        if own.trials < FIRST_SAMPLES or (
            is_judged and rivals.best_seconds > HOPELESS_RATIO * own.best_seconds
        ):
            share = 0
        elif rivals.best_seconds < own.best_seconds:
            share = (count + 1) // 2 if rivals.seconds_spent < own.seconds_spent else 0
        else:
            share = int(rivals.seconds_spent < RIVAL_SHARE * (own.seconds_spent + rivals.seconds_spent))
        chosen = own.ask(count - share)
        chosen += rivals.ask(count - len(chosen))
        return chosen or own.ask(count)

    def tell(self, config: Config, result: MeasureResult) -> None:
        self._model.update([config], [result])
        (self._own if is_generated(config) else self._rivals).tell(config, result)


def _first_steps(space: Space, first: Config, rng: random.Random) -> list[Config]:
    """One knob changed at a time: other methods first, then the nearest values."""

    def distance(config: Config) -> float:
        (name,) = (name for name in first if config[name] != first[name])
        values = space.knobs[name]
        apart = abs(values.index(config[name]) - values.index(first[name]))
        return apart / len(values) if isinstance(first[name], str) else apart + rng.random()

    return sorted(space.neighbours(first), key=distance)
