"""The whole job, with real compilers, processes and farms."""

import json
import os
import random
import runpy
import signal
import subprocess
import time
from collections import Counter

import msgspec
import psutil
import pytest

from rig import EXAMPLES, FAULTY, Rig, write
from support import TUNEFARM, cli_json, run_cli
from tunefarm import InputError, LocalBuilder, LocalFarm, LocalRunner, Log, Space, tune
from tunefarm.protocol.requests import Confirmed, Measured
from tunefarm.records.failures import farm_fault
from tunefarm.records.lines import Confirmation
from tunefarm.records.status import Cause
from tunefarm.search.live import LiveMeasurer
from tunefarm.search.strategies import grid_search
from tunefarm.session.confirming import Confirming


@pytest.fixture(scope="module")
def warm_servers():
    with Rig(with_tvm=True):
        yield


def counting_workload(folder, count, code="x[0] = STEP;"):
    write(folder / "count.c", f"void run(float *x) {{ {code} }}")
    text = f"""
        import numpy as np
        from tunefarm import CKernel, Space, Workload
        space = Space({{"STEP": range({count})}})
        workload = Workload("count", CKernel("count.c"), space, lambda rng: [np.zeros(4, "f4")])
    """
    return write(folder / "count.py", text)


def recorded(log):
    return (
        [
            line
            for line in log.read_bytes().splitlines(True)
            if line.endswith(b"\n") and b'"trial",' in line[:30]
        ]
        if log.exists()
        else []
    )


def wait_for_trials(log, count, process):
    while len(recorded(log)) < count and process.poll() is None:
        time.sleep(0.005)


def test_a_built_in_is_tuned_checked_confirmed_and_resumed(tmp_path, warm_servers):
    log, seen = tmp_path / "log.jsonl", []
    first = tune("matmul", sizes={"n": 64}, trials=12, log=log, progress=seen.append)
    assert (first.trials, first.best.checked, first.best.confirmed) == (12, True, True)
    assert first.best.interval[0] <= first.best.seconds <= first.best.interval[1]
    assert first.speedup > 2
    assert list(dict.fromkeys(each.stage for each in seen)) == ["loading", "searching", "confirming"]
    assert Log(log).best().trial.config == first.best.config

    before = log.read_bytes()
    assert tune("matmul", sizes={"n": 64}, trials=12, log=log).best == first.best
    assert log.read_bytes() == before

    assert tune("matmul", sizes={"n": 64}, trials=16, log=log).trials == 16
    resumed = list(Log(log).trials())[12:]
    assert len(resumed) == 4
    assert all(trial.predicted is not None for trial in resumed if "generator" in trial.config)
    # Only the first trial is timed alone, and those that compile to its code share its result.
    assert len({trial.recipe["program"] for trial in Log(log).trials() if trial.result.depth == "full"}) == 1

    tune("matmul", sizes={"n": 128}, trials=4, log=tmp_path / "warm.jsonl", warm_start=log)
    earlier = [each.config for each in Log(log).trials() if each.result.ok]
    warm = [each.config for each in Log(tmp_path / "warm.jsonl").trials()]
    # The analytic choice is one of them, and the other was suggested.
    assert len(warm) == 4 and sum(config in earlier for config in warm) >= 2
    with pytest.raises(InputError, match="no successful trial of 'softmax'"):
        tune("softmax", warm_start=log)


def test_every_fault_gets_one_right_record(tmp_path, warm_servers):
    faulty = runpy.run_path(str(FAULTY))
    with LocalRunner(timeout=5, memory_limit_bytes=faulty["MEMORY_LIMIT_BYTES"]) as runner:
        result = tune(FAULTY, log=tmp_path / "log.jsonl", build_timeout=5, runner=runner)
    trials = list(Log(tmp_path / "log.jsonl").trials())
    assert len(trials) == len(faulty["EXPECTED"])
    assert {each.config["FAULT"]: (each.result.error_no, each.result.cause) for each in trials} == faulty[
        "EXPECTED"
    ]
    assert (result.best.config, result.stopped) == ({"FAULT": faulty["WINNER"]}, "exhausted")
    assert result.errors == Counter(error for error, _ in faulty["EXPECTED"].values())


def test_one_program_is_timed_once(tmp_path, warm_servers):
    tune(counting_workload(tmp_path, 6, "x[0] = STEP % 2 + 1;"), log=tmp_path / "log.jsonl")
    trials = list(Log(tmp_path / "log.jsonl").trials())
    assert len(trials) == 6
    assert len({trial.result.costs for trial in trials}) == 2


def test_a_strategy_of_ones_own(tmp_path, warm_servers):
    class Stubborn:
        def __init__(self, space, model, seed):
            assert isinstance(space, Space)

        def ask(self, count):
            return [{"STEP": 0}] * count

        def tell(self, config, result):
            assert result.ok

    result = tune(counting_workload(tmp_path, 6), strategy=Stubborn)
    assert (result.trials, result.best.config, result.stopped) == (1, {"STEP": 0}, "exhausted")


def test_time_ends_a_round_while_builds_overlap(tmp_path, warm_servers, monkeypatch):
    now = [0]
    monkeypatch.setattr(LiveMeasurer, "now", lambda self: now[0])
    monkeypatch.setattr(LocalRunner, "timing_cores", lambda self, threads: ())

    def use_up_the_time(progress):
        now[0] = 1000 * progress.trials

    result = tune(counting_workload(tmp_path, 20), time=500, strategy="grid", progress=use_up_the_time)
    assert result.stopped == "time" and 1 <= result.trials <= 8


def test_rounds_widen_with_the_farm(tmp_path, warm_servers):
    asked = []

    class Growing(LocalRunner):
        def deliver(self, request, blobs, devices_lost=0):
            self.n_parallel = 50 if asked else 1
            return super().deliver(request, blobs)

    class Counting:
        def __init__(self, *_):
            pass

        def ask(self, count):
            asked.append(count)
            return [{"STEP": len(asked)}] if len(asked) < 3 else []

        def tell(self, config, result):
            pass

    with Growing() as runner, LocalBuilder(n_parallel=1) as builder:
        tune(counting_workload(tmp_path, 6), strategy=Counting, builder=builder, runner=runner)
    assert (asked[0], asked[-1]) == (4, 50)


def test_a_run_that_measures_nothing_says_why(tmp_path, warm_servers):
    class Lost(LocalRunner):
        def deliver(self, request, blobs, devices_lost=0):
            return Measured(result=farm_fault(Cause.NO_DEVICE, "No device has that key."))

    workload = counting_workload(tmp_path, 2)
    with Lost() as runner:
        assert "No device has that key." in tune(workload, strategy="grid", runner=runner).diagnosis
    assert "time ran out" in tune(workload, strategy="grid", time=1e-9).diagnosis


def test_a_small_speed_up_does_not_rest_on_one_sample(tmp_path, warm_servers, monkeypatch):
    class Even(LocalRunner):
        def confirm(self, jobs):
            standings = sorted(super().confirm(jobs).standings, key=lambda each: each.index)
            return Confirmed(standings=[msgspec.structs.replace(each, seconds=1.0) for each in standings])

    def all_but_the_first(space, model, seed):
        strategy = grid_search(space, model, seed)
        strategy.ask(1)
        return strategy

    monkeypatch.setattr(Confirming, "untuned_seconds", lambda self: 3e-9)
    with Even() as runner:
        assert tune(counting_workload(tmp_path, 2), strategy=all_but_the_first, runner=runner).speedup == 1


def test_sigkill_at_random_moments_loses_and_doubles_nothing(tmp_path):
    log, rng = tmp_path / "log.jsonl", random.Random(0)
    command = ["tune", counting_workload(tmp_path, 200), "--trials", 48, "--log", log]
    for count in (1, 9, 20, 33, 48):
        kept = recorded(log)
        process = subprocess.Popen(
            [*TUNEFARM, *map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        wait_for_trials(log, count, process)
        family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        process.wait()
        assert not [
            each for each in psutil.wait_procs(family, timeout=10)[1] if each.status() != psutil.STATUS_ZOMBIE
        ]
        assert recorded(log)[: len(kept)] == kept
    assert cli_json(*command)["trials"] == 48
    assert len({trial.id for trial in Log(log).trials()}) == len(recorded(log)) == 48
    assert isinstance(list(Log(log).lines())[-1], Confirmation)


def test_ctrl_c_says_how_to_resume(tmp_path):
    command = [*TUNEFARM, "tune", counting_workload(tmp_path, 5000), "--trials", "5000", "--strategy", "grid"]
    process = subprocess.Popen(
        command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    wait_for_trials(tmp_path / "count.jsonl", 3, process)
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate()[1]
    assert process.returncode == 130
    assert "the same command resumes" in errors and "Traceback" not in errors


def test_a_broken_set_up_ends_early_with_its_cause(tmp_path):
    workload = counting_workload(tmp_path, 500, "x[0] = misspelt;")
    done = run_cli("tune", workload, "--json", "--strategy", "random", cwd=tmp_path, expect=1)
    summary = json.loads(done.stdout)
    assert (summary["trials"], summary["errors"], summary["best"]) == (16, {"2": 16}, None)
    assert "one cause" in done.stderr and "misspelt" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["matmull"], "Did you mean 'matmul'"),
        (["missing.py"], "Cannot read"),
        (["matmul", "--trials", "0"], "above zero"),
        (["matmul", "--strategy", "gird"], "Did you mean 'grid'"),
        (["matmul", "--tracker", "127.0.0.1:1"], "needs --key"),
        (["matmul", "--tracker", "127.0.0.1:1", "--key", "k", "--cores", "0"], "on this machine"),
        ([EXAMPLES / "double.py", "--warm-start", "missing.jsonl"], "missing.jsonl"),
    ],
)
def test_mistakes_are_named_and_leave_no_log(tmp_path, arguments, hint):
    assert hint in run_cli("tune", *arguments, cwd=tmp_path, expect=2).stderr
    assert not list(tmp_path.iterdir())


def test_the_same_job_runs_on_a_farm(tmp_path):
    with LocalFarm(devices=2) as farm:
        farmed = ["--tracker", f"{farm.host}:{farm.port}", "--key", farm.key]
        summary = cli_json("tune", "matmul", "--size", "n=64", "--trials", 16, *farmed, cwd=tmp_path)
    assert summary["trials"] == sum(summary["statuses"].values()) == 16
    assert summary["best"]["checked"] and summary["best"]["confirmed"] and summary["speedup"] > 2
    assert (
        len({trial.result.device for trial in Log(tmp_path / "matmul.jsonl").trials() if trial.result.ok})
        == 2
    )


def test_the_example_settings_file(tmp_path):
    settings = EXAMPLES.parent / "tune.toml"
    text = run_cli("tune", EXAMPLES / "double.py", "--config", settings, "--trials", 1, cwd=tmp_path).stdout
    assert "1 trial: 1 complete" in text and "answer checked, confirmed" in text
    assert (tmp_path / "tuning.jsonl").exists()
