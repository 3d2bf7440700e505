"""Faults of this machine, made in the runner's own processes, are never recorded against a candidate."""

import resource
import shutil

import numpy as np
import psutil
import pytest

from rig import Rig, write
from tunefarm import CKernel, LocalRunner, MeasureInput, MeasureResult, SetupError, Space, Workload, load_task
from tunefarm.protocol.client import PIECE_BYTES
from tunefarm.protocol.requests import Control, Controlled, Measure, Measured, Problem, Program
from tunefarm.runner.blame import NoControl, RunJudge
from tunefarm.support import surroundings
from tunefarm.support.surroundings import MachineFault
from tunefarm.timing.subject import Timing

GOOD, CRASH, KILLED_ONCE, SUPERVISOR_KILLED_ONCE, SUSPENDED_ONCE, STOPPED_ONCE, KILLED_ALWAYS = range(7)
SOURCE = """
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>
void run(float* x, float* y) {
  char name[4096];
  sprintf(name, "FOLDER/%d", MODE);
  int first = MODE > 1 && open(name, O_CREAT | O_EXCL, 0600) >= 0, supervisor = getppid();
  if (MODE == 1) *(volatile int*)0 = 1;
  if ((MODE == 2 && first) || MODE == 6) raise(SIGKILL);
  if (MODE == 3 && first) kill(supervisor, SIGKILL), pause();
  if (MODE == 4 && first)
    kill(supervisor, SIGSTOP), usleep(1300000), kill(supervisor, SIGCONT), usleep(50000);
  if (MODE == 5 && first) raise(SIGSTOP);
  for (int i = 0; i < COUNT; i++) y[i] = 2 * x[i];
}
"""


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Their arguments travel in several pieces."""
    folder, count = tmp_path_factory.mktemp("faults"), PIECE_BYTES // 2 + 3
    source = write(folder / "k.c", SOURCE.replace("FOLDER", str(folder)).replace("COUNT", str(count)))
    workload = Workload(
        "k",
        CKernel(source),
        Space({"MODE": range(7)}),
        inputs=lambda rng: [rng.random(count, dtype="float32"), np.empty(count, "float32")],
        outputs=[1],
        inplace=[],
    )
    with Rig() as rig:
        task = load_task(workload)
        inputs = [MeasureInput(task, config) for config in task.space]
        yield [each.job(build) for each, build in zip(inputs, rig.builder.build(inputs), strict=True)]


@pytest.fixture
def runner(jobs):
    with LocalRunner(timeout=1, number=1) as runner:
        assert measure(runner, jobs[GOOD]).ok
        yield runner


def measure(runner, job):
    return runner.measure(job)


def supervisor_of(runner):
    return psutil.Process(runner._lanes[0]._worker.pid)


def test_kills_and_suspensions_from_outside_are_measured_again(runner, jobs):
    for mode in (KILLED_ONCE, SUPERVISOR_KILLED_ONCE, SUSPENDED_ONCE, STOPPED_ONCE):
        result = measure(runner, jobs[mode])
        assert result.ok and result.seconds < 1, (mode, result)
    assert [measure(runner, jobs[mode]).signal for mode in (CRASH, KILLED_ALWAYS)] == [11, 9]


@pytest.mark.parametrize("limit", [resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE, resource.RLIMIT_AS])
def test_a_limit_on_the_supervisor_blames_nobody(runner, jobs, limit):
    supervisor_of(runner).rlimit(limit, (3, resource.getrlimit(limit)[1]))
    assert measure(runner, jobs[GOOD]).ok


def test_a_folder_that_was_cleaned_away_blames_nobody(runner, jobs):
    shutil.rmtree(runner._lanes[0]._worker.call(lambda: __import__("tempfile").gettempdir()))
    assert measure(runner, jobs[GOOD]).ok


def test_a_lasting_fault_is_raised_with_its_cause_and_fix(runner, jobs, monkeypatch):
    monkeypatch.setattr(surroundings, "LASTING_SECONDS", 0)
    lane = runner._lanes[0]

    def limited(message, timeout):
        lane.started_worker().call(resource.setrlimit, resource.RLIMIT_FSIZE, (100, 100))
        return lane._exchange(message, timeout)

    monkeypatch.setattr(lane._device, "_exchange", limited)
    with pytest.raises(SetupError, match=r"File too large.*raise `ulimit -f`.*No candidate was blamed"):
        measure(runner, jobs[GOOD])


def test_memory_is_taken_within_a_cgroup(tmp_path):
    membership = write(tmp_path / "membership", "0::/a/b\n")
    write(tmp_path / "a/b/memory.max", "max\n")
    write(tmp_path / "a/memory.max", "1000\n")
    for anonymous, left in [(100, 890), (900, 90)]:
        write(tmp_path / "a/memory.stat", f"anon {anonymous}\nfile 900\nshmem 10\n")
        assert surroundings._cgroup_budgets(tmp_path, membership) == [(1000, left)]
    assert surroundings.memory_is_taken(tmp_path, membership)


class Device:
    """Answers for a device on which each program ends as its name says, or all as `sickness` says."""

    def __init__(self):
        self.judge, self.sickness, self.asked = RunJudge(), None, []

    def measure(self, name, **options):
        program = Program(blob=name, format="so")
        request = Measure(problem=Problem(key="k", arguments=()), program=program, timing=Timing())
        self.asked.clear()
        return self.judge.deliver(self._ask, request, {name: b""}, **options).result

    def _ask(self, request, blobs):
        self.asked.append(type(request))
        if isinstance(request, Control):
            return Controlled(
                failure=self._end(self.sickness) if self.sickness and request.programs else None
            )
        cause = self.sickness or request.program.blob
        return Measured(result=MeasureResult(seconds=1.0) if cause.startswith("good") else self._end(cause))

    def _end(self, cause):
        return MeasureResult(error_no=4, stage="run", cause=cause)


def test_success_costs_no_control_and_a_plain_failure_costs_one():
    device = Device()
    assert device.measure("good").ok and device.asked == [Measure]
    for cause in ("mismatch", "timeout", "signal"):
        assert device.measure(cause).cause == cause and device.asked == [Measure, Control]


def test_what_a_known_good_kernel_fails_too_is_the_machines():
    device = Device()
    device.sickness = "mismatch"
    with pytest.raises(NoControl):
        device.measure("good 1", needs_control=True)
    device.sickness = None
    device.measure("good 1")
    device.sickness = "mismatch"
    with pytest.raises(MachineFault, match="has passed before"):
        device.measure("good 2")
