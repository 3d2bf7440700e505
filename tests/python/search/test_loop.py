"""The loop, the strategies and the model, on an invented landscape with a clock of its own."""

import json
import logging
import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import ROOT
from tunefarm import CostModel, InputError, MeasureErrorNo, MeasureResult, Space
from tunefarm.kernels.space import config_key
from tunefarm.records.failures import farm_fault
from tunefarm.records.objective import Objective
from tunefarm.records.roofline import Bound
from tunefarm.search import experience
from tunefarm.search.catalogue import STRATEGIES
from tunefarm.search.evaluation import pairwise_accuracy, top_k_recall
from tunefarm.search.features import Encoded
from tunefarm.search.loop import Budget, Search, Stop
from tunefarm.search.recorded import RecordedMeasurer

POWERS = [2**power for power in range(10)]
LARGE = Space(dict.fromkeys("abcde", POWERS))
SMALL = Space({"a": POWERS[:5], "b": POWERS[:4]}, where=lambda c: c["a"] != c["b"])
BROKEN = MeasureResult(
    error_no=MeasureErrorNo.COMPILE_HOST, error_msg="x.h is missing", cause="compile_error"
)


def bowl(config):
    seconds = 1 + sum((math.log2(value) - 3) ** 2 for value in config.values()) / 4
    return MeasureResult(costs=(seconds,), seconds=seconds, all_cost=1.0)


class Landscape(dict):
    def __init__(self, function):
        self.function, self.asked = function, []

    def get(self, key):
        self.asked.append(key)
        return self.function(json.loads(key))


def search_of(space, function=bowl, strategy="model", seed=0, model=None, overlaps=False):
    landscape = Landscape(function)
    pipeline = RecordedMeasurer(landscape)
    pipeline.overlaps = overlaps
    return Search(STRATEGIES[strategy](space, model or CostModel(), seed), pipeline), landscape


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_small_space_is_walked_exactly_once(strategy, overlaps):
    search, landscape = search_of(SMALL, strategy=strategy, overlaps=overlaps)
    assert search.run(Budget(trials=100)) is Stop.EXHAUSTED
    assert sorted(landscape.asked) == sorted(map(config_key, SMALL))


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), max_size=6), st.booleans())
def test_budgets_in_steps_neither_lose_nor_repeat_a_candidate(steps, overlaps):
    search, landscape = search_of(SMALL, strategy="random", overlaps=overlaps)
    for trials, seconds in steps:
        before = search.tally.trials
        search.run(Budget(trials=before + trials, time=seconds))
        assert search.tally.trials == min(before + min(trials, seconds), 16)
    search.run(Budget())
    assert sorted(landscape.asked) == sorted(map(config_key, SMALL))


def test_the_model_finds_what_random_search_misses():
    best = {}
    for strategy in ("model", "random"):
        search, _ = search_of(LARGE, strategy=strategy)
        search.run(Budget(trials=120))
        best[strategy] = search.tally.best_seconds
    assert best["model"] <= 1.25 < best["random"]


def test_a_batch_differs_from_the_one_still_being_measured():
    def second_batch(is_pending):
        strategy = STRATEGIES["model"](Space(dict.fromkeys("abc", POWERS)), CostModel(), 0)
        for config in strategy.ask(12):
            strategy.tell(config, bowl(config))
        return strategy.ask(4) + strategy.ask(4) if is_pending else strategy.ask(8)

    shared = set(map(config_key, second_batch(True))) & set(map(config_key, second_batch(False)))
    assert len(shared) >= 6


def test_the_search_follows_the_objective_and_steers_clear_of_a_limit():
    def result(config):
        metrics = {
            "score": math.log2(config["a"]) - bowl(config | {"a": 8}).seconds,
            "error": config["a"] * 1e-4,
        }
        return MeasureResult(seconds=1.0, metrics=metrics)

    model = CostModel()
    model.objective = Objective.parse("max:score", ["error<=4e-3"])
    search, landscape = search_of(Space(dict.fromkeys("abcd", POWERS)), result, model=model)
    search.run(Budget(trials=64))
    tried = list(map(json.loads, landscape.asked))
    assert {"a": 32, "b": 8, "c": 8, "d": 8} in tried
    assert sum(each["a"] > 32 for each in tried[16:]) <= 10  # At random it would be 19.


@pytest.mark.parametrize(
    ("least", "stop"), [(0.5, Stop.TRIALS), (0.95, Stop.LITTLE_LEFT), (1.5, Stop.TRIALS)]
)
def test_near_a_bound_that_holds_a_short_plateau_is_enough(least, stop):
    search, _ = search_of(LARGE, lambda _: MeasureResult(seconds=1.0), "random")
    assert search.run(Budget(64, bound=Bound(least, "memory", 1, 1, 1, 1))) is stop


def test_a_plateau_stops_the_search():
    search, _ = search_of(LARGE, lambda _: MeasureResult(seconds=1.0), strategy="random")
    assert search.run(Budget(trials=500, plateau=20)) is Stop.PLATEAU
    assert 21 <= search.tally.trials <= 25


def test_a_plateau_goes_by_the_objective():
    def smaller_but_no_faster(config):
        return MeasureResult(seconds=1.0, metrics={"size": 10_000 - config["a"]})

    strategy = STRATEGIES["grid"](Space({"a": range(40)}), CostModel(), 0)
    search = Search(strategy, RecordedMeasurer(Landscape(smaller_but_no_faster)), objective=Objective("size"))
    assert search.run(Budget(plateau=8)) is Stop.EXHAUSTED


def test_one_cause_for_every_failure_stops_the_search_and_is_named():
    search, _ = search_of(LARGE, lambda _: BROKEN)
    assert search.run(Budget(trials=500)) is Stop.FAILING
    assert search.tally.trials == 16
    assert "x.h is missing" in search.diagnosis


def test_farm_faults_are_neither_trials_nor_lessons():
    model = CostModel()
    search, _ = search_of(LARGE, lambda _: farm_fault(experience.Cause.DEVICE_LOST, "gone"), model=model)
    assert search.run(Budget(trials=50)) is Stop.FAILING
    assert (search.tally.trials, search.tally.farm_faults, model.samples) == (0, 8, [])


def test_a_failing_model_costs_one_round(caplog):
    class FailsOnce(CostModel):
        calls = 0

        def forecast(self, *arguments, **options):
            self.calls += 1
            if self.calls == 1:
                raise RuntimeError("no trees today")
            return super().forecast(*arguments, **options)

    model = FailsOnce()
    search, _ = search_of(LARGE, model=model)
    with caplog.at_level(logging.WARNING, "tunefarm"):
        assert search.run(Budget(trials=20)) is Stop.TRIALS
    assert caplog.text.count("no trees today") == 1
    assert model.calls > 1


def trained(function, count=100):
    model, configs = CostModel(), LARGE.sample(count, seed=1)
    model.update(configs, [function(config) for config in configs])
    return model


def test_sixteen_samples_already_rank():
    held_out = LARGE.sample(200, seed=2)
    scores = trained(bowl, 16).predict(held_out)
    assert pairwise_accuracy(scores, [bowl(config).seconds for config in held_out]) > 0.65


def test_failures_and_build_times_are_learnt():
    def costly(config):
        return BROKEN if config["a"] > 64 else MeasureResult(seconds=1.0, build_seconds=config["b"] / 10)

    base = dict.fromkeys("abcde", 8)
    forecast = trained(costly).forecast(Encoded([base, base | {"a": 512}, base | {"b": 256}]))
    assert forecast.failure[0] < 0.2 and forecast.failure[1] > 0.8
    assert forecast.score[0] > forecast.score[1] + 0.5
    assert forecast.build_seconds[2] > 5 * forecast.build_seconds[0]


def test_it_is_less_sure_far_from_its_samples():
    model = trained(bowl, 30)
    spread = model.forecast(
        Encoded([model.samples[0].config, dict.fromkeys("abcde", 2**20)])
    ).posterior.deviation
    assert spread[1] > 2 * spread[0]


def test_a_bound_does_not_make_a_slow_region_look_better():
    def score(lower_bound):
        configs = LARGE.sample(60, seed=1)
        doubtful = configs[0] | {"a": 512}
        results = [MeasureResult(seconds=100.0 if config["a"] > 16 else 1.0) for config in configs]
        model = CostModel()
        model.update([*configs, doubtful], [*results, MeasureResult(seconds=1.5, lower_bound=lower_bound)])
        return model.predict([doubtful])[0]

    assert score(lower_bound=True) < score(lower_bound=False) - 0.1


def test_the_training_set_is_bounded_and_keeps_the_best():
    model = trained(bowl, 2000)
    assert len(model.samples) == experience.MAX_SAMPLES
    best = min(bowl(config).seconds for config in LARGE.sample(2000, seed=1))
    assert min(sample.seconds for sample in model.samples) == best


def test_a_saved_model_predicts_the_same(tmp_path):
    model, configs = trained(bowl, 30), LARGE.sample(10, seed=3)
    model.save(tmp_path / "model.json")
    assert np.allclose(CostModel.load(tmp_path / "model.json").predict(configs), model.predict(configs))


def test_the_version_1_sample_opens():
    scores = CostModel.load(ROOT / "tests/python/samples/model-v1.json").predict(
        [{"TILE": 16}, {"TILE": 128}]
    )
    assert scores[0] > scores[1]


@pytest.mark.parametrize(
    ("text", "hint"), [("\x80", "not a saved"), ('{"tunefarm_model":9,"samples":[]}', "Upgrade")]
)
def test_other_files_are_refused_as_models(tmp_path, text, hint):
    (tmp_path / "model").write_text(text)
    with pytest.raises(InputError, match=hint):
        CostModel.load(tmp_path / "model")


values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9999) | st.floats() | st.text(max_size=3), st.lists
)


@given(st.lists(st.dictionaries(st.sampled_from("abc"), values), min_size=1, max_size=5))
def test_any_knobs_give_finite_features_whatever_their_company(configs):
    columns = Encoded(configs).varied
    matrix = Encoded(configs).under(columns)
    assert np.isfinite(matrix).all()
    assert np.allclose(Encoded(configs[:1]).under(columns)[0], matrix[0])


def test_ranking_measures():
    seconds = random.Random(0).sample(range(1, 41), 40)
    assert (
        pairwise_accuracy([-each for each in seconds], seconds)
        == top_k_recall([-each for each in seconds], seconds)
        == 1
    )
    assert pairwise_accuracy(seconds, seconds) == top_k_recall(seconds, seconds) == 0
    assert pairwise_accuracy([3, 2, 2], [1, 2, 3]) == pytest.approx(2.5 / 3)
    assert pairwise_accuracy([1, 2], [5, 5]) is None
