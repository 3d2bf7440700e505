"""One library for a range of sizes, against tuning each size alone: its speed, and the time to tune it.

In the quick form both sides get the same number of trials for a run.
The long form has twenty sizes and the default budgets.
"""

import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchkit import Report, arguments
from tunefarm import load_best, tune

RANGES = {
    "matmul": ("n", range(1, 513)),
    "softmax": ("n", range(1, 2049)),
    "conv2d": ("size", range(4, 65)),
}
SIZES = 20
ROUNDS, SAMPLE_SECONDS = 21, 0.002


def tuned(name, sizes, trials):
    """The winner, its workload, and the seconds that it took from an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNEFARM_CACHE_DIR"] = folder
        began = time.perf_counter()
        result = tune(name, sizes=sizes, trials=trials, log=(log := Path(folder, "log")))
        seconds = time.perf_counter() - began
        return load_best(log), result.workload, seconds


def aligned(shape, dtype, rng):
    memory = rng.random(int(np.prod(shape)) + 16).astype(dtype)
    start = -memory.ctypes.data % 64 // memory.itemsize
    return memory[start : start + memory.size - 16].reshape(shape)


def time_ratio(ranged, alone, values):
    def sample(kernel, calls):
        began = time.perf_counter()
        for _ in range(calls):
            kernel(*values)
        return time.perf_counter() - began

    alone(*values)
    expected = values[-1].copy()
    ranged(*values)
    np.testing.assert_allclose(values[-1], expected, rtol=1e-3)
    calls = max(int(SAMPLE_SECONDS / sample(alone, 1)), 1)
    return statistics.median(sample(ranged, calls) / sample(alone, calls) for _ in range(ROUNDS))


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=RANGES)
    given = parser.parse_args()
    count, trials = (SIZES, None) if given.full else (3, 12)
    report, rng = Report("dispatch"), np.random.default_rng(0)
    for name in given.only or (RANGES if given.full else ["matmul"]):
        size, span = RANGES[name]
        ranged, _, ranged_seconds = tuned(name, {size: span}, trials)
        ratios, seconds = {}, []
        for value in sorted(random.Random(1).sample(span, count)):
            alone, info, took = tuned(name, {size: value}, trials)
            ratios[value] = time_ratio(ranged, alone, [aligned(*each[::-1], rng) for each in info.arguments])
            seconds.append(took)
        detail = ", ".join(f"{ratio:.2f} at {value}" for value, ratio in ratios.items())
        mean = statistics.fmean(ratios.values())
        report.figure(f"{name}: time over that of each size alone", mean, at_most=1.05, detail=detail)
        report.figure(f"{name}: at its worst size", max(ratios.values()), at_most=1.2)
        share = ranged_seconds / (SIZES * statistics.fmean(seconds))
        report.figure(f"{name}: tuning time over that of {SIZES} sizes", share, at_most=0.1)


if __name__ == "__main__":
    main()
