"""The CostModel plug-in, on real schedules and in TVM's own loop."""

import json
import logging

import numpy as np
import pytest

from support import ROOT
from tunefarm import InputError, Space
from tunefarm.kernels.tir.building import complete_target
from tunefarm.kernels.tir.space import ScheduleSpace
from tunefarm.metaschedule import Builder, CostModel, Runner, cost_model
from tunefarm.tvm_api.compiler import as_module
from tunefarm.tvm_api.modules import ms, tvm
from tunefarm.tvm_api.scheduling import Scheduler

TARGET = complete_target({"kind": "llvm", "num-cores": 1})


def matmul(n):
    te = tvm.te
    a, b, k = te.placeholder((n, n), name="A"), te.placeholder((n, n), name="B"), te.reduce_axis((0, n))
    return as_module([a, b, te.compute((n, n), lambda i, j: te.sum(a[i, k] * b[k, j], k), name="C")])


@pytest.fixture(scope="module")
def task():
    """A context, candidates, and made-up times that fall as the innermost tile grows."""
    scheduler = Scheduler(matmul(32), TARGET, None)
    configs = ScheduleSpace([Space(each) for each in scheduler.knobs()]).sample(56, seed=0)
    candidates = [ms.MeasureCandidate(scheduler.apply(config), []) for config in configs]
    return scheduler.context, candidates, np.array([1e-3 / config["tile_j"][-1] for config in configs])


def trained(task):
    context, candidates, seconds = task
    model = CostModel()
    results = [ms.runner.RunnerResult([float(each)], None) for each in seconds[:31]]
    model.update(context, candidates[:32], [*results, ms.runner.RunnerResult(None, "It crashed.")])
    return model


def test_it_ranks_unseen_candidates_and_keeps_tasks_apart(task):
    context, candidates, seconds = task
    model = trained(task)
    scores = model.predict(context, candidates[32:])
    assert np.corrcoef(scores, -np.log(seconds[32:]))[0, 1] > 0.6
    other = Scheduler(matmul(16), TARGET, None).context
    assert not np.array_equal(model.predict(other, candidates[:4]), model.predict(other, candidates[:4]))


def test_a_failure_costs_one_round(task, monkeypatch, caplog):
    context, candidates, _ = task
    expected, model = trained(task).predict(context, candidates[:4]), trained(task)
    with monkeypatch.context() as patch:
        patch.setattr(cost_model, "Surrogate", lambda *_: 1 / 0)
        assert [len(model.predict(context, candidates[:4])) for _ in range(2)] == [4, 4]
    assert caplog.text.count("ranked at random") == 1
    model.update(context, [], [])
    np.testing.assert_allclose(model.predict(context, candidates[:4]), expected)


def test_saving_and_loading(task, tmp_path):
    context, candidates, _ = task
    model, again, path = trained(task), CostModel(), tmp_path / "model.json"
    model.save(path)
    again.load(path)
    np.testing.assert_allclose(again.predict(context, candidates[:4]), model.predict(context, candidates[:4]))
    sample = ROOT / "tests/python/samples/metaschedule-model-v1.json"
    again.load(sample)
    again.save(path)
    assert json.loads(path.read_text()) == json.loads(sample.read_text())
    for text, message in (("[]", "not a saved"), ('{"tunefarm_metaschedule_model": 2}', "Upgrade")):
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            again.load(path)


def test_in_tvms_loop(warm_compiler, tmp_path, caplog):
    logging.getLogger("tvm.s_tir.meta_schedule").handlers.clear()  # TVM's set-up fails on pytest's.
    model = CostModel()
    search = ms.search_strategy.EvolutionarySearch(
        population_size=8, init_min_unmeasured=4, genetic_num_iters=1
    )
    with Builder() as builder, Runner() as runner:
        options = {"builder": builder, "runner": runner, "cost_model": model, "strategy": search, "seed": 1}
        target = tvm.target.Target(TARGET)
        database = ms.tune_tir(
            matmul(16), target, str(tmp_path), 6, num_trials_per_iter=4, num_tuning_cores=1, **options
        )
    model.save(str(tmp_path / "model.json"))
    (samples,) = json.loads((tmp_path / "model.json").read_text())["tasks"].values()
    assert len(samples) == len(database) == 6
    assert "The cost model" not in caplog.text
