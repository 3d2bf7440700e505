"""Running a strategy against a log in place of hardware, beside random search."""

import math
import random
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tunefarm.kernels.space import config_key
from tunefarm.records.lines import Trial
from tunefarm.records.naming import Target, label
from tunefarm.records.results import MeasureResult
from tunefarm.search import evaluation
from tunefarm.search.catalogue import strategy_factory
from tunefarm.search.loop import Budget, Search, Stop, batch_size
from tunefarm.search.model import CostModel
from tunefarm.search.recorded import ListedSpace, RecordedMeasurer
from tunefarm.search.strategies import StrategyFactory, random_search
from tunefarm.session.journal import LogLike, as_log
from tunefarm.support.errors import InputError, require_positive

WITHIN = 1.05
CURVE_TRIALS = 128  # A repeat goes at least this far, and on until it is within 5% of the best.
_EVALUATED_TRIALS = 4000

History = list[tuple[MeasureResult, float]]


@dataclass(frozen=True)
class CurvePoint:
    trials: int
    recorded_seconds: float  # What those trials took when they were recorded; the mean over repeats.
    best_seconds: float | None  # The median over repeats.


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
    best_seconds: float
    repeats: int
    strategy: Performance
    random: Performance
    random_expected_trials: float
    pairwise_accuracy: float | None
    top_k_recall: float | None


def replay(
    log: LogLike,
    *,
    strategy: str | StrategyFactory = "model",
    model: Callable[[], CostModel] = CostModel,
    workload: str | None = None,
    target: Target | None = None,
    repeats: int = 10,
    seed: int = 0,
    trials: int | None = None,
) -> ReplayResult:
    """Replays the largest matching workload of a log in any known format. `model` makes a cost model."""
    require_positive(repeats=repeats, trials=trials)
    factory = strategy_factory(strategy)
    name, others, recorded = largest_workload(log, workload, target)
    times = [seconds for trial in recorded if (seconds := time_of(trial.result)) < math.inf]
    if not times:
        raise InputError(
            f"No trial of {name} succeeded, so there is nothing to find. Choose another --workload."
        )
    goal = min(times) * WITHIN
    good = sum(seconds <= goal for seconds in times)

    def performance(chosen: StrategyFactory) -> Performance:
        seeds = range(seed, seed + repeats)
        return _performance(
            [replay_once(recorded, chosen, model, each, goal, trials) for each in seeds], goal
        )

    held_out = random.Random(seed).sample(recorded, min(len(recorded), _EVALUATED_TRIALS))
    scored = zip(evaluation.held_out_scores(held_out, seed, model), held_out, strict=True)
    pairs = [
        (score, trial.result.seconds) for score, trial in scored if score is not None and trial.result.seconds
    ]
    scores, measured = [score for score, _ in pairs], [each for _, each in pairs]
    return ReplayResult(
        workload=name,
        workloads_in_log=others,
        candidates=len(recorded),
        good_candidates=good,
        best_seconds=min(times),
        repeats=repeats,
        strategy=performance(factory),
        random=performance(random_search),
        random_expected_trials=(len(recorded) + 1) / (good + 1),
        pairwise_accuracy=evaluation.pairwise_accuracy(scores, measured),
        top_k_recall=evaluation.top_k_recall(scores, measured),
    )


def replay_once(
    recorded: Sequence[Trial],
    factory: StrategyFactory,
    model: Callable[[], CostModel],
    seed: int,
    goal_seconds: float,
    trials: int | None = None,
    at_least: int = CURVE_TRIALS,
) -> History:
    # A log's order gives away the good ones, so it is first forgotten and then shuffled.
    configs = sorted((trial.config for trial in recorded), key=config_key)
    random.Random(f"order {seed}").shuffle(configs)
    pipeline = RecordedMeasurer({config_key(trial.config): trial.result for trial in recorded})
    search = Search(factory(ListedSpace(configs), model(), seed), pipeline)
    limit = trials or len(configs)
    while (done := search.tally.trials) < limit:
        if not trials and done >= at_least and (search.tally.best_seconds or math.inf) <= goal_seconds:
            break
        if search.run(Budget(min(done + batch_size(done, pipeline.width), limit))) is Stop.EXHAUSTED:
            break
    return pipeline.history


def largest_workload(
    log: LogLike, workload: str | None, target: Target | None
) -> tuple[str, int, list[Trial]]:
    """The workload's name, how many matched, and its trials, one for each configuration."""
    opened = as_log(log)
    opened.check_choice(workload, target)
    counts = Counter(trial.workload for trial in opened.trials(workload, target))
    if not counts:
        raise InputError(f"{opened.path} holds no trials to replay. Tune something into it first.")
    key = counts.most_common(1)[0][0]
    unique: dict[bytes, Trial] = {}
    for trial in sorted(opened.trials(key), key=lambda trial: time_of(trial.result)):
        unique.setdefault(config_key(trial.config), trial)
    name = next((label(info) for info in opened.workloads() if info.key == key), key)
    return name, len(counts), [unique[config] for config in sorted(unique)]


def time_of(result: MeasureResult) -> float:
    return result.seconds if result.seconds and not result.lower_bound else math.inf


def _first_within(history: History, goal_seconds: float) -> tuple[int, float] | None:
    """The number of trials and the recorded seconds that it took to reach the goal."""
    for place, (result, clock) in enumerate(history, 1):
        if time_of(result) <= goal_seconds:
            return place, clock
    return None


def _performance(histories: list[History], goal_seconds: float) -> Performance:
    arrived = [first for each in histories if (first := _first_within(each, goal_seconds))]
    complete = len(arrived) == len(histories)
    shortest = min(map(len, histories))
    curve = []
    for count in sorted({2**power for power in range(shortest.bit_length())} | {shortest} - {0}):
        best = statistics.median(min(time_of(result) for result, _ in each[:count]) for each in histories)
        clock = statistics.fmean(each[count - 1][1] for each in histories)
        curve.append(CurvePoint(count, clock, best if best < math.inf else None))
    return Performance(
        statistics.fmean(place for place, _ in arrived) if complete else None,
        statistics.fmean(clock for _, clock in arrived) if complete else None,
        curve,
    )
