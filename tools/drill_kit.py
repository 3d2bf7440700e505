"""What the drills and the farm's tests share: a C workload whose MODE knob picks how it behaves."""

import contextlib
import operator
import os
import random
import tempfile
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from bare_jobs import measure_jobs
from tunefarm import CKernel, LocalBuilder, MeasureInput, RPCRunner, Space, Workload, load_task
from tunefarm.kernels.task import Job
from tunefarm.pool.scratch import sweep

GOOD, CRASH, HANG, WRONG, SLEEP = range(5)
SOURCE = """
#include <unistd.h>
void run(float* x, float* y) {
  if (MODE == 1) *(volatile int*)0 = 1;
  while (MODE == 2) pause();
  if (MODE == 4) usleep(MILLISECONDS * 1000);
  for (int i = 0; i < 4096; i++) y[i] = 2 * x[i] + (MODE == 3);
}
"""


def build_jobs(folder: Path, sleep_milliseconds: int = 200) -> list[Job]:
    """One job per mode, in the order of the modes' numbers."""
    (folder / "modes.c").write_text(SOURCE)
    workload = Workload(
        name="modes",
        kernel=CKernel(str(folder / "modes.c"), function="run"),
        space=Space({"MODE": list(range(5)), "MILLISECONDS": [sleep_milliseconds]}),
        inputs=lambda rng: [rng.random(4096, dtype="float32"), np.empty(4096, "float32")],
        outputs=[1],
        reference=lambda x, y: [2 * x],
    )
    task = load_task(workload)
    inputs = [MeasureInput(task, {"MODE": mode, "MILLISECONDS": sleep_milliseconds}) for mode in range(5)]
    with LocalBuilder(n_parallel=2) as builder:
        builds = builder.build(inputs)
        assert not any(build.error_no for build in builds), builds
        return [candidate.job(build) for candidate, build in zip(inputs, builds, strict=True)]


@dataclass
class Tally:
    records: int = 0
    farm_faults: int = 0  # Each was measured again, as a resumed run does.
    problems: tuple[str, ...] = ()

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*map(operator.add, astuple(self), astuple(other)))


def measure_all(runner: RPCRunner, jobs: list[Job], count: int, seed: int) -> Tally:
    """Measures a random mix until each has a record, and checks every record against its mode."""
    expected = {GOOD: None, CRASH: "signal", HANG: "timeout", WRONG: "mismatch"}
    modes = random.Random(seed).choices(list(expected), [92, 3.5, 0.5, 4], k=count)
    tally, pending = Tally(), modes
    for _ in range(10):
        results = list(enumerate(measure_jobs(runner, [jobs[mode] for mode in pending])))
        if sorted(index for index, _ in results) != list(range(len(pending))):
            tally.problems += ("a candidate got no result, or two",)
        for index, result in results:
            tally.farm_faults += result.farm_fault
            tally.records += not result.farm_fault
            if not result.farm_fault and result.cause != expected[pending[index]]:
                tally.problems += (
                    f"mode {pending[index]} was recorded as {result.cause}: {result.error_msg}",
                )
        pending = [pending[index] for index, result in results if result.farm_fault]
    return tally


@contextlib.contextmanager
def leftovers() -> Iterator[list[str]]:
    """Runs a block in a temporary folder of its own, then lists the processes and files that it left."""
    left: list[str] = []
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TMPDIR=folder):
        with mock.patch.object(tempfile, "tempdir", folder):
            yield left

        def ours(process: psutil.Process) -> bool:
            with contextlib.suppress(psutil.Error):
                return process.pid != os.getpid() and process.environ().get("TMPDIR") == folder
            return False

        _, alive = psutil.wait_procs(list(filter(ours, psutil.process_iter())), timeout=10)
        left += [f"process left: {process}" for process in filter(ours, alive)]
        sweep(folder)  # As the next device to start does, for a board that died with all its processes.
        left += [f"file left: {name}" for name in os.listdir(folder)]
