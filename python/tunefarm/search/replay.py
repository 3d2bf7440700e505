"""Running a strategy against a log in place of hardware, beside random search."""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import msgspec

from tunefarm.kernels.space import config_key
from tunefarm.records import naming
from tunefarm.records.leaderboard import reading_of
from tunefarm.records.lines import Trial, WorkloadInfo
from tunefarm.records.objective import SECONDS, Objective
from tunefarm.records.queries import select
from tunefarm.records.results import MeasureResult
from tunefarm.search import evaluation
from tunefarm.search.catalogue import strategy_factory
from tunefarm.search.loop import Budget, Search, Stop, batch_size
from tunefarm.search.model import CostModel
from tunefarm.search.options import WarmStart
from tunefarm.search.recorded import ListedSpace, RecordedMeasurer
from tunefarm.search.strategies import StrategyFactory, random_search
from tunefarm.search.surrogate import one_thread
from tunefarm.search.transfer import History
from tunefarm.session.journal import LogLike, as_log
from tunefarm.support.errors import InputError, require_positive
from tunefarm.support.options import Flag, Limits, ObjectiveName

WITHIN = 0.05
CURVE_TRIALS = 128  # A repeat goes at least this far, and on until it is within 5% of the best.
_EVALUATED_TRIALS = 4000

Progression = list[tuple[float, float]]  # Each trial's cost, and the recorded seconds up to its end.


@dataclass(frozen=True)
class CurvePoint:
    trials: int
    recorded_seconds: float  # What those trials took when they were recorded; the mean over repeats.
    best_seconds: float | None  # As `best_value`, if the objective is time.
    best_value: float | None  # Of the objective. The median over repeats.


@dataclass(frozen=True)
class Performance:
    """Means over repeats. They are None if a limit on the trials stopped some repeat short."""

    trials_to_within_5pct: float | None
    recorded_seconds_to_within_5pct: float | None
    curve: list[CurvePoint]


@dataclass(frozen=True)
class ReplayResult:
    workload: str
    workloads_in_log: int
    candidates: int
    good_candidates: int
    best_seconds: float | None
    repeats: int
    strategy: Performance
    random: Performance
    random_expected_trials: float
    pairwise_accuracy: float | None
    top_k_recall: float | None
    objective: str
    best_value: float


class Recording:
    """The largest matching workload of a log, with one trial for each configuration."""

    def __init__(
        self,
        log: LogLike,
        workload: str | None = None,
        target: naming.Target | None = None,
        objective: Objective | None = None,
    ) -> None:
        opened, infos, trials = as_log(log), dict[str, WorkloadInfo](), defaultdict[str, list[Trial]](list)
        opened.check_choice(workload, target)
        for line in select(opened.lines(), workload, target):
            if isinstance(line, WorkloadInfo):
                infos[line.key] = line
            elif isinstance(line, Trial):
                trials[line.workload].append(line)
        if not trials:
            raise InputError(f"{opened.path} holds no trials to replay. Tune something into it first.")
        key = max(trials, key=lambda key: len(trials[key]))
        info = infos.get(key) or naming.unknown_workload(key)
        self.objective = objective or info.objective
        self.info, self.matches = msgspec.structs.replace(info, objective=self.objective), len(trials)
        metrics = {name for trial in trials[key] for name in trial.result.metrics}
        if any(trial.result.ok for trial in trials[key]):
            self.objective.require_known(metrics)
        # A log's order gives away the good ones, so it is forgotten.
        ranked = sorted(trials[key], key=lambda trial: -self.cost(trial.result))
        self._trials = dict(sorted({config_key(trial.config): trial for trial in ranked}.items()))
        self.trials = list(self._trials.values())
        self.best = min(self.trials, key=lambda trial: self.cost(trial.result)).result
        if (least := self.cost(self.best)) == math.inf:
            others = f", or an --objective among {', '.join(sorted(metrics))}" if metrics else ""
            raise InputError(
                f"No trial of {naming.label(info)} succeeded with a value for {self.objective}, "
                f"so there is nothing to find. Choose another --workload{others}."
            )
        self.goal = least + WITHIN * abs(least)
        self.good = sum(self.cost(trial.result) <= self.goal for trial in self.trials)

    def cost(self, result: MeasureResult) -> float:
        """Infinite for a trial that could not win."""
        reading = reading_of(result)
        is_eligible = result.ok and not result.lower_bound and self.objective.admits(reading)
        return self.objective.cost(reading) if is_eligible else math.inf

    def value(self, cost: float) -> float | None:
        return None if cost == math.inf else -cost if self.objective.maximize else cost

    def replay(
        self,
        factory: StrategyFactory,
        model: CostModel,
        seed: int,
        trials: int | None = None,
        at_least: int = CURVE_TRIALS,
        history: History | None = None,
    ) -> Progression:
        """One repeat. Without `trials`, it goes on from `at_least` until it reaches the goal."""
        configs = [trial.config for trial in self.trials]
        random.Random(f"order {seed}").shuffle(configs)
        space, model.objective = ListedSpace(configs), self.objective
        if history:
            model.learn_from(history, self.info, space)
        measurer = RecordedMeasurer({key: trial.result for key, trial in self._trials.items()})
        search, limit, best = Search(factory(space, model, seed), measurer), trials or len(configs), math.inf
        while (done := search.tally.trials) < limit and (trials or done < at_least or best > self.goal):
            if search.run(Budget(min(done + batch_size(done, measurer.width), limit))) is Stop.EXHAUSTED:
                break
            best = min([best, *(self.cost(result) for result, _ in measurer.history[done:])])
        return [(self.cost(result), clock) for result, clock in measurer.history]

    def arrival(self, progression: Progression) -> tuple[int, float] | None:
        """The number of trials and the recorded seconds that it took to reach the goal."""
        return next(
            ((place, clock) for place, (cost, clock) in enumerate(progression, 1) if cost <= self.goal), None
        )


def replay(
    log: LogLike,
    *,
    strategy: Annotated[
        str | StrategyFactory, Flag("model (the default), random or grid.", typed=str | None)
    ] = "model",
    model: Callable[[], CostModel] = CostModel,
    workload: Annotated[str | None, Flag("A key or a name. Default: the largest.")] = None,
    target: Annotated[naming.Target | None, Flag("Only workloads for this target.", typed=str | None)] = None,
    repeats: Annotated[int, Flag("How many seeds to average over.")] = 10,
    seed: Annotated[int, Flag("The first seed.")] = 0,
    trials: Annotated[int | None, Flag("Stop each repeat here. Default: on reaching the best.")] = None,
    warm_start: WarmStart = (),
    objective: ObjectiveName = None,
    limits: Limits = (),
) -> ReplayResult:
    """Replays the largest matching workload of a log in any known format. `model` makes a cost model."""
    require_positive(repeats=repeats, trials=trials)
    factory = strategy_factory(strategy)
    recording = Recording(
        log, workload, target, Objective.parse(objective, limits) if objective or limits else None
    )
    history = History(warm_start) if warm_start else None
    if history:
        history.require_any([(recording.info, ListedSpace([trial.config for trial in recording.trials]))])

    def make_model() -> CostModel:
        made = model()
        made.objective = recording.objective
        return made

    def performance(chosen: StrategyFactory) -> Performance:
        seeds = range(seed, seed + repeats)
        return _performance(
            recording, [recording.replay(chosen, model(), each, trials, history=history) for each in seeds]
        )

    held_out = random.Random(seed).sample(recording.trials, min(len(recording.trials), _EVALUATED_TRIALS))
    with one_thread():
        scored = zip(evaluation.held_out_scores(held_out, seed, make_model), held_out, strict=True)
    pairs = [
        (score, cost)
        for score, trial in scored
        if score is not None and (cost := recording.cost(trial.result)) < math.inf
    ]
    scores, costs = [score for score, _ in pairs], [cost for _, cost in pairs]
    return ReplayResult(
        workload=naming.label(recording.info),
        workloads_in_log=recording.matches,
        candidates=len(recording.trials),
        good_candidates=recording.good,
        best_seconds=recording.best.seconds,
        repeats=repeats,
        strategy=performance(factory),
        random=performance(random_search),
        random_expected_trials=(len(recording.trials) + 1) / (recording.good + 1),
        pairwise_accuracy=evaluation.pairwise_accuracy(scores, costs),
        top_k_recall=evaluation.top_k_recall(scores, costs),
        objective=str(recording.objective),
        best_value=reading_of(recording.best).values[recording.objective.name],
    )


def _performance(recording: Recording, repeats: list[Progression]) -> Performance:
    arrived = list(filter(None, map(recording.arrival, repeats)))
    complete = len(arrived) == len(repeats)
    shortest = min(map(len, repeats))
    curve = []
    for count in sorted({2**power for power in range(shortest.bit_length())} | {shortest} - {0}):
        best = recording.value(statistics.median(min(each[:count])[0] for each in repeats))
        clock = statistics.fmean(each[count - 1][1] for each in repeats)
        curve.append(CurvePoint(count, clock, best if recording.objective.name == SECONDS else None, best))
    return Performance(
        statistics.fmean(place for place, _ in arrived) if complete else None,
        statistics.fmean(clock for _, clock in arrived) if complete else None,
        curve,
    )
