"""Wall time to a fast kernel, beside stock tune_tir; and what a warm start saves."""

import os
import statistics
import subprocess
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import stock
from benchkit import TUNEFARM, Report, arguments
from truth import true_seconds
from tunefarm import LocalBuilder, Log, MeasureInput, load_task

OPERATORS = ("matmul", "conv2d", "dense_bias_relu")
NEIGHBOURS = {"matmul": "n=384", "conv2d": "size=32"}
AS_FAST = 1.02
WARM_TRIALS, COLD_TRIALS = 32, 128


def our_run(name, log, *options):
    """From launch, with an empty cache. Gives the trials, the launch time and the seconds to exit."""
    environment = os.environ | {"TUNEFARM_CACHE_DIR": str(log.with_suffix(".cache"))}
    began = time.time()
    subprocess.run(
        [*TUNEFARM, "tune", name, "--log", log, *map(str, options)],
        check=True,
        capture_output=True,
        env=environment,
    )
    return list(Log(log).trials()), began, time.time() - began


def improvements(trials):
    """The positions at which the run's own best changed."""
    found, best = [], float("inf")
    for position, trial in enumerate(trials):
        if trial.result.ok and not trial.result.lower_bound and trial.result.seconds < best:
            found.append(position)
            best = trial.result.seconds
    return found


class Referee:
    def __init__(self, name, builder):
        self.task, self._builder = load_task(name), builder

    def seconds(self, configs, others=()):
        builds = self._builder.build([MeasureInput(self.task, config) for config in configs])
        return true_seconds([*(each.filename for each in builds), *others], self.task.problem.arguments, 2, 4)


def against_stock(name, seed, referee, folder, options):
    database, stock_wall = stock.tuning_run(name, seed, options.trials, options.reuse_stock)
    library = folder / f"stock-{name}-{seed}.so"
    best = min(stock.candidates(database), key=lambda candidate: candidate[1])[0]
    stock.tvm.tirx.build(best, stock.tvm.target.Target(stock.TARGET)).export_library(str(library))
    log = folder / f"{name}-{seed}.jsonl"
    # Start-up and confirmation come out of the same wall time.
    trials, began, wall = our_run(name, log, "--seed", seed, "--time", max(stock_wall - 12, 1))
    steps = improvements(trials)
    *ours, final, theirs = referee.seconds(
        [*(trials[step].config for step in steps), Log(log).best().trial.config], [library]
    )
    reached = (
        trials[step].result.timestamp - began
        for step, own in zip(steps, ours, strict=True)
        if own <= theirs * AS_FAST
    )
    arrival = next(reached, wall if final <= theirs * AS_FAST else float("inf"))
    print(
        f"  {name} seed {seed}: stock {theirs * 1e6:.0f} us in {stock_wall:.0f} s; "
        f"ours matched it in {arrival:.1f} s, "
        f"and gave {final * 1e6:.0f} us in {wall:.0f} s ({len(trials)} trials)",
        flush=True,
    )
    closing = began + wall - trials[-1].result.timestamp
    return (
        arrival / stock_wall,
        min(arrival + closing, wall) / stock_wall,
        theirs / final,
        final,
        wall / stock_wall,
    )


def warm_start(name, seeds, referee, folder, options):
    """Trials to come within 2% of the best of a cold run's first 128: that run's, over a warm run's."""
    earlier = folder / f"{name}-neighbour.jsonl"
    our_run(name, earlier, "--size", NEIGHBOURS[name], "--trials", min(COLD_TRIALS, options.trials))
    needed = []
    for seed in seeds:
        cold = list(Log(folder / f"{name}-{seed}.jsonl").trials())[:COLD_TRIALS]
        warm = our_run(
            name,
            folder / f"{name}-warm-{seed}.jsonl",
            "--seed",
            seed,
            "--warm-start",
            earlier,
            "--trials",
            WARM_TRIALS,
        )[0]
        steps = [(run, step) for run in (cold, warm) for step in improvements(run)]
        times = referee.seconds([run[step].config for run, step in steps])
        goal = min(own for (run, _), own in zip(steps, times, strict=True) if run is cold) * AS_FAST
        arrivals = [(run, step + 1) for (run, step), own in zip(steps, times, strict=True) if own <= goal]
        needed.append(
            [next((count for run, count in arrivals if run is side), float("inf")) for side in (cold, warm)]
        )
    return statistics.median(cold / warm for cold, warm in needed), needed


def numpy_matmul_seconds():
    a, b, c = (np.random.default_rng(0).random((512, 512), "float32") for _ in range(3))
    with threadpool_limits(1):
        return statistics.median(timeit.repeat(lambda: np.matmul(a, b, out=c), number=5, repeat=40)) / 5


def main():
    parser = arguments(__doc__)
    parser.add_argument("--reuse-stock", action="store_true", help="keep the stock runs in bench-results/")
    options = parser.parse_args()
    options.trials, seeds, names = (
        (stock.QUICK_TRIALS, range(1), OPERATORS[1:2])
        if options.quick
        else (stock.TRIALS, range(3), OPERATORS)
    )
    report, shares = Report("search"), []
    with tempfile.TemporaryDirectory() as name, LocalBuilder(cache_dir=name) as builder:
        folder = Path(name)
        for operator in names:
            referee = Referee(operator, builder)
            runs = [against_stock(operator, seed, referee, folder, options) for seed in seeds]
            share, with_closing, ratio, seconds, _ = map(statistics.median, zip(*runs, strict=True))
            shares.append(share)
            report.figure(
                f"{operator}: share of stock's time to match its kernel",
                share,
                detail=f"{with_closing:.3f} with confirmation and exit",
            )
            report.figure(
                f"{operator}: our longest run over stock's", max(run[-1] for run in runs), at_most=1
            )
            detail = f"{referee.task.info.flops / seconds / 1e9:.0f} GFLOP/s"
            if operator == "matmul":
                detail += f"; NumPy {referee.task.info.flops / numpy_matmul_seconds() / 1e9:.0f} GFLOP/s"
            report.figure(
                f"{operator}: our kernel in stock's time", ratio, "times as fast", at_least=1, detail=detail
            )
            if operator in NEIGHBOURS and not options.quick:
                saving, needed = warm_start(operator, seeds, referee, folder, options)
                report.figure(
                    f"{operator}: warm start",
                    saving,
                    "times fewer trials",
                    at_least=2,
                    detail=f"cold, warm: {needed}",
                )
    report.figure(
        "share of stock's time to match its kernel", statistics.geometric_mean(shares), at_most=1 / 3
    )


if __name__ == "__main__":
    main()
