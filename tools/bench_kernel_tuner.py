"""Wall time to within 5% of the best known C matmul, beside three of Kernel Tuner's strategies."""

import datetime
import json
import math
import random
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

from benchkit import Report, arguments

WORKLOAD = Path(__file__).resolve().parents[1] / "configs/workloads/matmul_c.py"
STRATEGIES = ("genetic_algorithm", "dual_annealing", "greedy_ils")  # The quick form runs the last.
# Kernel Tuner's C backend takes a function that times itself, in milliseconds.
TIMED = """
#include <time.h>
extern "C" float timed(float *a, float *b, float *c, int n) {
  struct timespec began, ended;
  clock_gettime(CLOCK_MONOTONIC, &began);
  run(a, b, c, n);
  clock_gettime(CLOCK_MONOTONIC, &ended);
  return (ended.tv_sec - began.tv_sec) * 1e3 + (ended.tv_nsec - began.tv_nsec) * 1e-6;
}
"""


def kernel_tuner_main(strategy, seed, limit):
    from kernel_tuner import tune_kernel

    warnings.simplefilter("ignore")  # About thread blocks, which C has none of.
    random.seed(seed)
    np.random.seed(seed)
    workload = runpy.run_path(str(WORKLOAD))["workload"]
    knobs = {name: list(values) for name, values in workload.space.knobs.items()}
    results, _ = tune_kernel(
        "timed",
        "#define restrict __restrict__\n" + WORKLOAD.with_suffix(".c").read_text() + TIMED,
        1,
        workload.inputs(np.random.default_rng(0)),
        knobs,
        restrictions=list(workload.space.where),
        lang="C",
        compiler_options=["-O3", "-march=native", "-fopenmp-simd"],
        strategy=strategy,
        strategy_options={"time_limit": limit, "max_fevals": 10**4},
        quiet=True,
    )
    timed = [each for each in results if isinstance(each.get("time"), float)]
    stamps = [datetime.datetime.fromisoformat(each["timestamp"]).timestamp() for each in timed]
    print(
        json.dumps(
            [
                (stamp, each["time"], {name: int(each[name]) for name in knobs})
                for stamp, each in zip(stamps, timed, strict=True)
            ]
        )
    )


def their_leaders(strategy, seed, limit, folder):
    """Each configuration that became the run's best, with the seconds since launch."""
    began = time.time()
    output = subprocess.check_output(
        [sys.executable, __file__, strategy, str(seed), str(limit)], cwd=folder, text=True
    )
    leaders, best = [], math.inf
    for stamp, milliseconds, config in sorted(json.loads(output.splitlines()[-1]), key=lambda row: row[0]):
        if milliseconds < best:
            leaders.append((stamp - began, config))
            best = milliseconds
    return leaders


def main():
    from bench_search import Referee, improvements, our_run
    from tunefarm import LocalBuilder

    parser = arguments(__doc__)
    parser.add_argument("--seconds", type=float, help="of each run; fewer favour a peer that has not arrived")
    given = parser.parse_args()
    limit, seeds, strategies = (10, range(2), STRATEGIES[-1:]) if given.quick else (24, range(15), STRATEGIES)
    limit = given.seconds or limit
    report, runs = Report("kernel_tuner"), {}
    with tempfile.TemporaryDirectory() as name, LocalBuilder(cache_dir=name) as builder:
        for seed in seeds:
            trials, began, _ = our_run(WORKLOAD, Path(name, f"{seed}.jsonl"), "--seed", seed, "--time", limit)
            runs["tunefarm", seed] = [
                (trials[i].result.timestamp - began, trials[i].config) for i in improvements(trials)
            ]
            for strategy in strategies:
                runs[strategy, seed] = their_leaders(strategy, seed, limit, name)
        long_run = Path(name, "long.jsonl")  # Only to make the best known better.
        trials = our_run(WORKLOAD, long_run, "--seed", len(seeds), "--time", 2 * limit)[0]
        runs["long", 0] = [(math.inf, trials[i].config) for i in improvements(trials)[-3:]]
        configs = list({str(config): config for leaders in runs.values() for _, config in leaders}.values())
        truth = dict(zip(map(str, configs), Referee(WORKLOAD, builder).seconds(configs), strict=True))
    goal, medians = min(truth.values()) * 1.05, {}
    for tuner in ("tunefarm", *strategies):
        arrivals = [
            next((at for at, config in runs[tuner, seed] if truth[str(config)] <= goal), math.inf)
            for seed in seeds
        ]
        # A peer that never arrives is given the limit, which flatters it; we are given nothing.
        medians[tuner] = statistics.median(
            arrivals if tuner == "tunefarm" else [limit if math.isinf(at) else at for at in arrivals]
        )
        report.figure(f"{tuner}, median", medians[tuner], "s", detail=f"by seed: {np.round(arrivals, 1)}")
    share = medians.pop("tunefarm") / min(medians.values())
    report.figure(
        "share of Kernel Tuner's best strategy's time",
        share,
        at_most=1,
        detail=f"best known {min(truth.values()) * 1e6:.0f} us",
    )


if __name__ == "__main__":
    if sys.argv[1:2] and sys.argv[1] in STRATEGIES:
        kernel_tuner_main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
    else:
        main()
