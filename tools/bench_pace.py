"""A whole space of a short C kernel, from launch to exit, beside Kernel Tuner and the compiler alone."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchkit import TUNEFARM, Report, arguments

SOURCE = Path(__file__).with_name("kernels") / "blur.c"
N = 512
KNOBS = {
    "ROWS": [1, 2, 4, 8, 16, 32, 64, 128],
    "COLUMNS": [32, 64, 96, 128, 256, 512],
    "STEP": [2, 4, 8, 16, 32],
}
FLAGS = ["-O3", "-march=native"]
# Kernel Tuner's C backend takes a function that times itself, in milliseconds.
TIMED = """
#include <time.h>
extern "C" float timed(float *x, float *y, int n) {
  struct timespec began, ended;
  clock_gettime(CLOCK_MONOTONIC, &began);
  run(x, y, n);
  clock_gettime(CLOCK_MONOTONIC, &ended);
  return (ended.tv_sec - began.tv_sec) * 1e3 + (ended.tv_nsec - began.tv_nsec) * 1e-6;
}
"""
WORKLOAD = """
import numpy as np
from tunefarm import CKernel, Space, Workload
N = {n}
inputs = lambda rng: [rng.random((N + 2, N + 2), "float32"), np.empty((N, N), "float32"), np.int32(N)]
blurred = lambda x, y, n: [sum(x[i : i + N, j : j + N] for i in range(3) for j in range(3)) / 9]
workload = Workload("blur", CKernel({source!r}), Space({knobs}), inputs, reference=blurred)
"""


def kernel_tuner_main():
    from kernel_tuner import tune_kernel

    warnings.simplefilter("ignore")  # About thread blocks, which C has none of.
    x = np.random.default_rng(0).random((N + 2, N + 2), "float32")
    expected = sum(x[i : i + N, j : j + N] for i in range(3) for j in range(3)) / 9
    source = "#define restrict __restrict__\n" + SOURCE.read_text() + TIMED
    given, answer = [x, np.zeros((N, N), "float32"), np.int32(N)], [None, expected, None]
    results, _ = tune_kernel(
        "timed",
        source,
        1,
        given,
        KNOBS,
        answer=answer,
        atol=1e-5,
        lang="C",
        compiler_options=FLAGS,
        quiet=True,
    )
    assert all(isinstance(each["time"], float) for each in results)


def seconds_of(command, folder):
    with tempfile.TemporaryDirectory() as cache:
        began = time.monotonic()
        done = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | {"TUNEFARM_CACHE_DIR": cache},
            check=True,
            capture_output=True,
            text=True,
        )
        return time.monotonic() - began, done.stdout


def compiler_seconds(configs, folder):
    def build(number):
        macros = [f"-D{name}={value}" for name, value in zip(KNOBS, configs[number], strict=True)]
        subprocess.run(
            ["cc", *FLAGS, *macros, "-shared", "-fPIC", "-o", f"{number}.so", SOURCE], cwd=folder, check=True
        )

    began = time.monotonic()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        list(threads.map(build, range(len(configs))))
    return time.monotonic() - began


def main():
    repeats = 3 if arguments(__doc__).parse_args().full else 1
    report, configs, runs = Report("pace"), list(itertools.product(*KNOBS.values())), []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "blur.py").write_text(WORKLOAD.format(n=N, source=str(SOURCE), knobs=KNOBS))
            ours, summary = seconds_of([*TUNEFARM, "tune", "blur.py", "--trials", str(len(configs))], folder)
            assert f"{len(configs)} complete." in summary and "answer checked, confirmed" in summary, summary
            theirs, _ = seconds_of([sys.executable, __file__, "kernel_tuner"], folder)
            one, _ = seconds_of([*TUNEFARM, "tune", "blur.py", "--trials", "1", "--log", "one.jsonl"], folder)
            runs.append((ours, theirs, compiler_seconds(configs, folder), one))
    ours, theirs, compiler, one = np.median(runs, axis=0)
    report.figure(f"tunefarm, {len(configs)} configurations", ours, "s", detail=summary.splitlines()[2])
    report.figure("Kernel Tuner", theirs, "s")
    report.figure("the compiler alone, on every core", compiler, "s")
    report.figure("a run of one trial", one, "s")
    report.figure("share of Kernel Tuner's time", ours / theirs, at_most=0.5)


if __name__ == "__main__":
    kernel_tuner_main() if sys.argv[1:] == ["kernel_tuner"] else main()
