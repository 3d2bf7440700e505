"""A session with real compilers and processes."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rig import Rig, write
from tunefarm import CKernel, LocalBuilder, LocalRunner, Log, MeasureInput, Space, Workload, load_task, tune
from tunefarm.session.session import Session

SPIN = 'for (int i = 0; i < %s; i++) __asm__ volatile("" ::: "memory");'


@pytest.fixture(scope="module", autouse=True)
def warm_servers():
    with Rig():
        yield


def workload_of(folder, body, values, head=""):
    source = write(folder / "kernel.c", f"{head}\nvoid run(int *x) {{ {body} }}")
    inputs, reference = (lambda rng: [np.zeros(1, "int32")]), (lambda x: [[1]])
    return Workload("w", CKernel(source), Space({"N": values}), inputs, [0], reference)


def test_a_slow_build_holds_up_nothing_else(tmp_path, monkeypatch):
    gate = tmp_path / "gate"
    compiler = write(
        tmp_path / "cc",
        f"""#!{sys.executable}
import os, sys, time
while "-DN=0" in sys.argv and not os.path.exists({str(gate)!r}):
    time.sleep(0.01)
os.execvp("cc", ["cc", *sys.argv[1:]])
""",
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    task = load_task(workload_of(tmp_path, SPIN % "N" + "*x = 1;", [0, 100, 200]))
    with LocalBuilder(120, 2, cache_dir=tmp_path) as builder, Session(task, builder=builder) as session:
        slow, *others = (session.submit(config) for config in task.space)
        assert all(future.result().result.ok for future in others)
        assert not slow.done()
        gate.touch()
        assert slow.result().result.ok


def test_a_pause_does_not_count_against_a_build():
    with LocalBuilder() as builder:
        pool = builder.build_pool
        pool.submit((), time.sleep, (0,), 60).result()
        future = pool.submit((), time.sleep, (0.3,), 1.0)
        pool.clear(pool.cores)
        time.sleep(1.2)
        pool.clear(())
        assert future.exception() is None


def test_many_threads_submitting_one_candidate_get_one_trial(tmp_path):
    task = load_task(workload_of(tmp_path, "*x = N;", [1, 2]))
    with Session(task, tmp_path / "log.jsonl") as session, ThreadPoolExecutor(6) as threads:
        trials = list(threads.map(lambda n: session.measure({"N": n}), [1, 2] * 3))
    assert [trial.result.ok for trial in trials] == [True, False] * 3
    assert len(list(Log(tmp_path / "log.jsonl").trials())) == 2


def test_a_finalist_that_fails_in_confirmation_gives_way_to_the_next_best(tmp_path):
    spoilt = tmp_path / "spoilt"
    body = f'static int bad = -1; if (bad < 0) bad = N == 1 && !access("{spoilt}", F_OK); *x = 1 + bad;'
    task = load_task(workload_of(tmp_path, body + SPIN % "N", [9000, 1], "#include <unistd.h>"))
    with Session(task, tmp_path / "log.jsonl") as session:
        assert all(session.measure(each).result.ok for each in task.space)
        spoilt.touch()
        winner = session.confirm()
    assert (winner.config, winner.confirmed) == ({"N": 9000}, True)
    log = Log(tmp_path / "log.jsonl")
    assert log.best().trial.config == {"N": 9000}
    assert [(each.cause, each.example.config) for each in log.failures()] == [("mismatch", {"N": 1})]


def test_the_untuned_kernel_wins_if_nothing_beats_it(tmp_path):
    class OnlyTheSlow:
        def __init__(self, *_):
            pass

        def ask(self, count):
            return [{"N": 50000}]

        def tell(self, config, result):
            pass

    workload = workload_of(tmp_path, SPIN % "N" + "*x = 1;", [1000, 50000])
    result = tune(workload, strategy=OnlyTheSlow, log=tmp_path / "log.jsonl")
    assert result.best.config == Log(tmp_path / "log.jsonl").best().trial.config == {"N": 1000}


def test_a_resumed_loop_of_ones_own_races_the_logs_incumbent(tmp_path):
    task = load_task(workload_of(tmp_path, SPIN % "N" + "*x = 1;", [1000, 1100]))
    for config, raced in zip(task.space, (False, True), strict=True):
        with LocalBuilder() as builder, LocalRunner() as runner, Log(tmp_path / "log.jsonl") as log:
            batch = [MeasureInput(task, config)]
            (result,) = runner.run(batch, builder.build(batch))
            log.append(batch[0], result)
        assert bool(result.incumbent_costs) == raced
