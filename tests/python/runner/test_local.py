import os
import runpy
import shutil
import time

import numpy as np
import psutil
import pytest

from rig import EXAMPLES, FAULTY, Rig, write
from tunefarm import (
    CKernel,
    InputError,
    LocalBuilder,
    LocalRunner,
    MeasureInput,
    PythonKernel,
    Space,
    Workload,
    load_task,
)
from tunefarm.device import cores

TABLE = runpy.run_path(str(FAULTY))


@pytest.fixture(scope="module")
def rig():
    with Rig() as rig:
        yield rig


def c_workload(folder, source, values, reference, flags=(), **options):
    kernel = CKernel(write(folder / "kernel.c", source), flags=flags)
    return Workload("c", kernel, inputs=lambda rng: values, reference=reference, **options)


def python_workload(function, **options):
    options.setdefault("reference", lambda x: [2 * x])
    return Workload("python", PythonKernel(lambda: function), inputs=lambda rng: [rng.random(8)], **options)


def beneath(runner):
    return psutil.Process(runner._lanes[0]._worker.pid).children(recursive=True)


def test_every_fault_is_classified_and_spares_the_others(rig):
    task = load_task(FAULTY)
    names = [config["FAULT"] for config in task.space]
    inputs = [MeasureInput(task, config) for config in task.space]
    rig.builder.build([each for each in inputs if each.config["FAULT"] != "compiler_hang"])
    with (
        LocalBuilder(timeout=3) as builder,
        LocalRunner(timeout=5, memory_limit_bytes=TABLE["MEMORY_LIMIT_BYTES"]) as runner,
    ):
        builds = builder.build(inputs)
        results = dict(zip(names, runner.run(inputs, builds), strict=True))
        assert len(beneath(runner)) <= 2  # The incumbent, and at most the one that it replaced.
        finalists = [name for name in names if results[name].ok]
        standings = runner.confirm(
            [inputs[names.index(name)].job(builds[names.index(name)]) for name in finalists]
        ).standings
        assert not beneath(runner)
    found = {name: (result.error_no, result.cause) for name, result in results.items()}
    # Its orphan spoils the arguments after half a second, and a check that comes later sees that.
    assert found.pop("background_child")[0] in (0, 5)
    assert found == {name: each for name, each in TABLE["EXPECTED"].items() if name != "background_child"}
    assert finalists[standings[0].index] == TABLE["WINNER"]
    assert set(finalists) - {finalists[each.index] for each in standings} <= {"background_child"}
    assert "SIGSEGV" in results["segfault"].error_msg and "--run-timeout" in results["endless_loop"].error_msg
    assert results["segfault"].output == ""  # No handler held it up to print a backtrace.
    assert "code 3" in results["exit"].error_msg and "giving up" in results["exit"].output
    assert (
        "past the end" in results["write_after"].error_msg and "before" in results["write_before"].error_msg
    )


def test_an_incumbents_daemon_is_frozen_with_it(rig):
    workload = runpy.run_path(str(FAULTY))["workload"]
    workload.reference = None  # Or a later check would refuse it.
    inputs = [MeasureInput(load_task(workload), {"FAULT": "background_child"})]
    builds = rig.builder.build(inputs)
    with LocalRunner() as runner:
        assert runner.run(inputs, builds)[0].ok
        time.sleep(0.2)
        assert {process.status() for process in beneath(runner)} <= {"stopped", "zombie"}
        assert len(beneath(runner)) >= 2


def test_what_a_crashed_candidate_leaves_is_ended(rig):
    def abandon(x):
        if not os.fork():
            os.setsid()
            time.sleep(60)
        time.sleep(0.05)
        os.abort()

    assert rig.causes(python_workload(abandon)) == ["signal"]
    assert not beneath(rig.runner)


def test_a_fork_that_returns_twice_answers_once(rig):
    in_child = []  # A child that forked too would double the processes with every call of a batch.

    def twice(x):
        if not in_child and (pid := os.fork()):
            os.waitpid(pid, 0)
        else:
            in_child.append(True)
        return 2 * x

    assert rig.causes(python_workload(twice), number=1, repeat=2, timeout=5) == ["right"]


def test_a_slow_leak_meets_the_memory_limit(rig):
    hoard = []
    leak = python_workload(lambda x: hoard.append(b"x" * (2 << 20)) or 2 * x)
    assert rig.causes(leak, number=1, repeat=300, memory_limit_bytes=200 << 20) == ["out_of_memory"]


def test_a_cutoff_makes_a_lower_bound_of_endless_c(rig):
    configs = [{"FAULT": "fast"}, {"FAULT": "endless_loop"}, {"FAULT": "fast"}]
    first, cut, _ = rig.measure(FAULTY, configs, cutoff=5)
    assert (cut.ok, cut.depth, cut.lower_bound, cut.checked) == (True, "cut", True, False)
    assert cut.seconds > first.seconds


def test_scalars_of_every_kind_and_a_zero_dimensional_output(rig, tmp_path):
    source = """
        void run(signed char a, unsigned b, long c, float d, double e, _Bool f, const int *g, double *y) {
          *y = a + (double)b + c + d + e + f + *g;
        }"""
    values = [
        np.int8(-3),
        np.uint32(4e9),
        1 << 40,
        np.float32(0.5),
        0.25,
        True,
        np.array(7, "int32"),
        np.array(0.0),
    ]
    workload = c_workload(
        tmp_path, source, values, lambda *given: [sum(map(float, given[:-1]))], rtol=0, atol=0
    )
    assert rig.causes(workload) == ["right"]


IN_PLACE = """
    #include <stdlib.h>
    void run(const float *x, float *y) {
      if (y[0] != 1 && y[0] != ALSO) abort();
      for (int i = 0; i < 8; i++) y[i] += x[i];
      y[SPILL] += 0.5f * (SPILL == 8), *(char *)(y + SPILL) ^= SPILL;
    }"""


def in_place(folder):
    return c_workload(folder, IN_PLACE, [np.ones(8, "f"), np.ones(8, "f")], lambda x, y: [x + y])


def test_an_in_place_argument_is_restored_before_every_call(rig, tmp_path):
    assert rig.causes(in_place(tmp_path), [{"ALSO": 1, "SPILL": 0}], number=5, repeat=2) == ["right"]


def test_with_no_compiler_the_evaluator_times_checks_and_sweeps(rig, tmp_path, monkeypatch):
    # TVM's evaluator makes one untimed call of its own, on whatever the last call left.
    task = load_task(in_place(tmp_path))
    inputs = [MeasureInput(task, {"ALSO": 2, "SPILL": spill}) for spill in (0, 8)]
    inputs.append(MeasureInput(load_task(EXAMPLES / "double.py"), {"TILE": 16}))
    builds = rig.builder.build(inputs)
    monkeypatch.setenv("CC", "no-such-cc")
    monkeypatch.setenv("TUNEFARM_CACHE_DIR", str(tmp_path / "no timer here"))
    with LocalRunner() as runner:
        right, spilt, batched = runner.run(inputs, builds)
    assert right.ok and spilt.cause == "out_of_bounds" and batched.ok and batched.calls > 1
    assert not right.checked and "compiler" in right.doubt
    with LocalRunner(enable_cpu_cache_flush=True, number=2) as runner:
        (cold,) = runner.run(inputs[:1], builds[:1])
    assert cold.ok and cold.flush.startswith("sweep of") and cold.seconds > 0


@pytest.mark.parametrize("options", [{}, {"number": 10, "min_repeat_ms": 5}])
def test_cold_timing_records_its_method(rig, options):
    task = load_task(EXAMPLES / "double.py")
    (cold,) = rig.measure(task, [task.baseline], enable_cpu_cache_flush=True, **options)
    assert cold.checked and cold.flush.startswith(("clflush", "dc civac", "sweep"))
    assert rig.measure(task, [task.baseline])[0].flush is None


def test_number_and_repeat_make_exactly_that_many_calls_between_two_to_check(rig, tmp_path):
    tally = tmp_path / "calls"

    def counted(x):
        with open(tally, "a") as file:
            print(os.getpid(), file=file)
        return 2 * x

    (result,) = rig.measure(python_workload(counted), number=np.int64(4), repeat=3)
    callers = tally.read_text().split()  # The deep check has processes of its own.
    assert (callers.count(callers[0]), len(result.costs), result.depth) == (14, 3, "fixed")


@pytest.mark.parametrize("threads", [1, 2])
def test_a_kernel_is_pinned_and_gets_its_threads(rig, tmp_path, threads):
    if len(cores.usable_cores()) < threads or not shutil.which("gcc"):
        pytest.skip("needs gcc's OpenMP and two cores")
    source = """
        #define _GNU_SOURCE
        #include <omp.h>
        #include <sched.h>
        void run(long *y) {
          cpu_set_t cores;
          sched_getaffinity(0, sizeof cores, &cores);
          if (CPU_COUNT(&cores) != *y || omp_get_max_threads() != *y) __builtin_trap();
        }"""
    workload = c_workload(tmp_path, source, [np.array([threads])], None, ["-fopenmp"], threads=threads)
    (result,) = rig.measure(workload)
    assert result.ok, result.error_msg
    assert len(result.device.rpartition(":")[2].split(",")) == threads


def test_python_kernels_that_return_their_answer(rig):
    def make(way):
        return {
            "right": lambda x: 2 * x,
            "mismatch": lambda x: 3 * x,
            "altered_input": lambda x: np.multiply(x, 2, out=x),
            "exception": lambda x: x[99],
            "out_of_memory": lambda x: np.ones(1 << 50),
            "exit": lambda x: exit(2),
        }[way]

    ways = ["right", "mismatch", "altered_input", "exception", "out_of_memory", "exit"]
    workload = Workload(
        "p", PythonKernel(make), Space({"way": ways}), lambda rng: [rng.random(8)], reference=lambda x: 2 * x
    )
    assert rig.causes(workload) == ways


def test_a_closures_key_follows_what_it_captured(rig):
    def scaled_by(factors):
        return Workload("p", PythonKernel(lambda: lambda x: x * factors), inputs=lambda rng: [rng.random(2)])

    first, same, other = (load_task(scaled_by(np.array([1, last]))) for last in (2, 2, 3))
    assert first.info.key == same.info.key != other.info.key
    assert rig.causes(first) == ["unchecked"]


def test_the_runner_outlives_its_supervisor(rig):
    task = load_task(EXAMPLES / "double.py")
    assert rig.causes(task) == ["right", "right"]
    psutil.Process(rig.runner._lanes[0]._worker.pid).kill()
    assert rig.causes(task, [{"TILE": np.int64(16)}]) == ["right"]
    assert rig.runner.confirm([]).standings == ()


@pytest.mark.parametrize(
    "options", [{"timeout": 0}, {"number": 2.5}, {"repeat": 0}, {"cutoff": 1}, {"cores": [9999]}]
)
def test_bad_options(options):
    with pytest.raises(InputError):
        LocalRunner(**options)
