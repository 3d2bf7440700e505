import json

import msgspec
import pytest

from support import ROOT, cli_json, run_cli
from tunefarm import CostModel, InputError, Log, MeasureResult, Space, replay
from tunefarm.records.lines import Trial, WorkloadInfo, trial_id
from tunefarm.search.guided import GuidedSearch
from tunefarm.search.replay import Recording

PUBLIC = ROOT.parent / "shared" / "logs"


def trials_of(key, count):
    """The best first, as a careless strategy would like it."""
    configs = Space({"x": range(1, 16), "y": range(1, 16)}).sample(count, seed=0)
    timed = sorted(
        ((1.0 + abs(each["x"] - 9) + abs(each["y"] - 4), each) for each in configs), key=lambda pair: pair[0]
    )
    return [
        Trial(
            id=trial_id(key, config),
            workload=key,
            config=config,
            result=MeasureResult(seconds=seconds, all_cost=2.0),
        )
        for seconds, config in timed
    ]


@pytest.fixture
def log(tmp_path):
    with Log(tmp_path / "log.jsonl") as written:
        for key, count in (("small", 5), ("large", 225)):
            written.write(WorkloadInfo(key=key, name=key, kind="c", target={"kind": "c"}))
            for trial in trials_of(key, count):
                written.write(trial)
    return written.path


def test_it_takes_the_largest_workload_and_says_so(log):
    text = run_cli("replay", log, "--repeats", 1, "--trials", 16).stdout
    assert "large, the largest of 2 workloads" in text
    assert "pairwise accuracy" in text


def test_a_seed_fixes_the_result_and_the_model_beats_random(log):
    first, second = (cli_json("replay", log, "--repeats", 2, "--seed", 5) for _ in range(2))
    assert first == second
    assert first["trials_to_within_5pct"] < first["random_expected_trials"] == 113
    assert first["recorded_seconds_to_within_5pct"] == 2 * first["trials_to_within_5pct"]


def test_the_logs_order_gives_nothing_away(log):
    assert replay(log, strategy="grid", repeats=20).strategy.trials_to_within_5pct > 60


def test_results_not_yet_asked_for_cannot_change_what_is_asked(tmp_path):
    def asked(trials, count):
        configs = []

        class Watched(GuidedSearch):
            def ask(self, count):
                configs.extend(batch := super().ask(count))
                return batch

        with Log(tmp_path / f"{trials[0].id}.jsonl") as log:
            for trial in trials:
                log.write(trial)
        Recording(log).replay(Watched, CostModel(), seed=3, trials=count)
        return configs

    trials = trials_of("large", 225)
    original = asked(trials, 28)
    turned_over = [
        each
        if each.config in original[:24]
        else msgspec.structs.replace(each, result=MeasureResult(seconds=1 / each.result.seconds))
        for each in reversed(trials)
    ]
    assert asked(turned_over, 28) == original


def cache(path, time):
    """As Kernel Tuner writes it."""
    entries = {
        str(each): {**each, "time": time(**each), "energy": 1.0 + abs(each["x"] - 2) + abs(each["y"] - 12)}
        for each in Space({"x": range(1, 16), "y": range(1, 16)})
    }
    path.write_text(json.dumps({"kernel_name": "theirs", "tune_params_keys": ["x", "y"], "cache": entries}))
    return path


def test_another_tools_log_replays_by_its_own_metric_within_a_limit(tmp_path):
    path = cache(tmp_path / "cache.json", lambda x, y: float(y))
    found = cli_json("replay", path, "--objective", "energy", "--limit", "time<=0.0105", "--repeats", 2)
    assert (found["best_value"], found["best_seconds"], found["good_candidates"]) == (3, 0.01, 1)
    assert found["trials_to_within_5pct"] < 40 and found["curve"][-1]["best_value"] == 3
    assert replay(path, objective="max:energy", repeats=1, trials=8).best_value == 25
    with pytest.raises(InputError, match="Did you mean 'energy'"):
        replay(path, objective="enrgy")


def test_warm_starts_may_be_repeated_and_come_from_another_tool(log, tmp_path):
    alike = cache(tmp_path / "alike.json", lambda x, y: 3.0 + abs(x - 9) + abs(y - 4))
    unlike = cache(tmp_path / "unlike.json", lambda x, y: 30.0 - abs(x - 9) - abs(y - 4))
    found = cli_json(
        "replay", log, "--warm-start", unlike, "--warm-start", alike, "--repeats", 3, "--trials", 16
    )
    assert found["trials_to_within_5pct"] <= 8


def test_an_unknown_workload_lists_the_known(log):
    with pytest.raises(InputError, match="small"):
        replay(log, workload="medium")


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public tuning logs are not beside this checkout")
@pytest.mark.parametrize(
    "name",
    [
        "autotvm/v01_alexnet_cuda.log",
        "autotvm/v02_matmul_cuda.log",
        "auto_scheduler/v06_matmul_a100.log",
        "auto_scheduler/v06_matmul_x86.json",
        "kernel_tuner/convolution_rtx2080ti.json",
    ],
)
def test_foreign_logs_replay(name):
    first, second = (replay(PUBLIC / name, repeats=1, trials=24) for _ in range(2))
    assert first == second
    assert first.pairwise_accuracy > 0.7
