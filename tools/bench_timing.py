"""Timing: how fast and how true, beside stock, on candidates taken in order from real stock tuning runs."""

import contextlib
import dataclasses
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import msgspec
import numpy as np
from scipy.stats import spearmanr

import stock
from bare_jobs import measure_trials, session_of
from benchkit import Report, arguments
from truth import true_seconds
from tunefarm import LocalFarm, LocalRunner, RPCRunner, load_task, metaschedule
from tunefarm.kernels.task import Job

WORKLOADS = ("matmul", "conv2d", "dense_bias_relu", "depthwise_conv2d")
OVER_RPC = "conv2d"
BATCH = 64  # As MetaSchedule hands them over.
ms = stock.ms


@dataclasses.dataclass
class Case:
    name: str
    task: object
    libraries: list[str]
    archives: list[str]
    our_stages: list[float]  # Seconds building and timing, through the plug-ins.
    stock_stages: list[float]
    truth: np.ndarray

    @property
    def quarter(self):
        return np.argsort(self.truth)[: max(len(self.truth) // 4, 3)]


def build_and_time(builder, runner, name, modules, folder):
    """As MetaSchedule's loop does. Gives copies of the artifacts that ran, and the seconds in each stage."""
    kept, building, timing = {}, 0.0, 0.0
    for start in range(0, len(modules), BATCH):
        began = time.monotonic()
        built = builder.build(stock.build_inputs(modules[start : start + BATCH]))
        building += time.monotonic() - began
        paths = {
            start + place: Path(each.artifact_path) for place, each in enumerate(built) if not each.error_msg
        }
        began = time.monotonic()
        times = stock.run(runner, name, paths.values())
        timing += time.monotonic() - began
        for (index, path), seconds in zip(paths.items(), times, strict=True):
            if seconds < float("inf"):
                kept[index] = str(shutil.copy(path, folder / f"{index}{path.suffix}"))
            shutil.rmtree(path.parent)
    return kept, building, timing


def prepare(name, trials, reuse):
    """Builds and times the candidates through stock's classes and through ours, and finds the truth."""
    run = stock.tuning_run(name, 0, trials, reuse=True)[0]
    saved, task = run / "case.json", load_task(name)
    if not (reuse and saved.exists()):
        modules = [module for module, _ in stock.candidates(run)]
        archives, *theirs = build_and_time(stock.builder(), ms.runner.LocalRunner(), name, modules, run)
        with (
            metaschedule.Builder() as builder,
            metaschedule.Runner(reference=stock.module_of(name)) as runner,
        ):
            libraries, *ours = build_and_time(builder, runner, name, modules, run)
        common = sorted(archives.keys() & libraries.keys())
        libraries, archives = ([paths[index] for index in common] for paths in (libraries, archives))
        saved.write_text(json.dumps([libraries, archives, ours, theirs]))
    fields = json.loads(saved.read_text())
    if not (reuse and (run / "truth.npy").exists()):
        np.save(run / "truth.npy", find_truth(fields[0], task, max(25 * trials / stock.TRIALS, 8)))
    return Case(name, task, *fields, np.load(run / "truth.npy"))


def find_truth(libraries, task, seconds):
    """One pass over all, rounds among the fastest third, then many more among the fastest dozen."""
    truth = true_seconds(libraries, task.problem.arguments, 0, processes=1)
    for count, share, processes in ((max(len(truth) // 3, 3), 0.4, 5), (12, 0.6, 20)):
        close = np.argsort(truth)[:count]
        chosen = [libraries[index] for index in close]
        times = true_seconds(chosen, task.problem.arguments, share * seconds, processes=processes)
        truth[close] = times * np.median(truth[close] / times)  # The machine's speed has moved meanwhile.
    return truth


def our_run(runner, case):
    """Screens, races and confirms from scratch. Gives the winner, every time, and the seconds taken."""
    # A new key, so that it starts with no incumbent.
    problem = msgspec.structs.replace(case.task.problem, key=uuid.uuid4().hex)
    began = time.monotonic()
    jobs = [Job.of(problem, case.task.blobs, path, generated=True) for path in case.libraries]
    trials = measure_trials(runner, jobs)
    assert all(trial.result.ok for trial in trials)
    times = np.array([trial.result.seconds for trial in trials])
    winner = [trial.id for trial in trials].index(session_of(runner, problem).confirm().id)
    return winner, times, time.monotonic() - began


def accuracy(cases, runs, label, report):
    """Stock times only the truly fastest quarter, which can only help its choice."""
    regrets, correlations, taken = {"ours": [], "stock": []}, {"ours": [], "stock": []}, {}
    peer = ms.runner.LocalRunner()
    for case in cases:
        for _ in range(runs):
            with LocalRunner() as runner:  # A used one would remember its input sets and its verdicts.
                winner, times, seconds = our_run(runner, case)
            taken.setdefault(case.name, []).append(seconds)
            theirs = stock.run(peer, case.name, [case.libraries[index] for index in case.quarter])
            for side, chosen, own in (
                ("ours", winner, times[case.quarter]),
                ("stock", case.quarter[np.argmin(theirs)], theirs),
            ):
                regrets[side].append(100 * (case.truth[chosen] / case.truth.min() - 1))
                correlations[side].append(spearmanr(own, case.truth[case.quarter]).statistic)
    ours, theirs = (statistics.fmean(regrets[side]) for side in ("ours", "stock"))
    each = "; ".join(
        f"{side} by workload {np.round(np.reshape(values, (len(cases), -1)).mean(axis=1), 2)}"
        for side, values in regrets.items()
    )
    detail = f"stock {theirs:.2f}%; {runs * len(cases)} runs each; {each}"
    report.figure(
        f"winner above the true best, {label}",
        ours,
        "%",
        at_most=1 if label == "idle" else None,
        detail=detail,
    )
    detail = f"stock {statistics.fmean(correlations['stock']):.2f}"
    report.figure(
        f"rank correlation in the fastest quarter, {label}",
        statistics.fmean(correlations["ours"]),
        detail=detail,
    )
    return {name: statistics.median(seconds) for name, seconds in taken.items()}


@contextlib.contextmanager
def running(*command):
    process = subprocess.Popen(
        [sys.executable, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def over_rpc(case, report):
    from tvm import rpc
    from tvm.rpc.tracker import Tracker

    tracker = Tracker("127.0.0.1", port=19190, port_end=19290, silent=True)
    server = rpc.Server(
        "127.0.0.1",
        port=19300,
        port_end=19400,
        key="bench",
        tracker_addr=("127.0.0.1", tracker.port),
        silent=True,
    )
    try:
        peer = ms.runner.RPCRunner(
            ms.runner.RPCConfig("127.0.0.1", tracker.port, "bench", session_timeout_sec=30), max_workers=1
        )
        began = time.monotonic()
        assert max(stock.run(peer, case.name, case.archives)) < float("inf")
        theirs = time.monotonic() - began
    finally:
        server.terminate()
        tracker.terminate()
    with LocalFarm(devices=1) as farm, RPCRunner(farm.key, farm.host, farm.port) as runner:
        runner.start()
        ours = our_run(runner, case)[2]
    detail = f"{case.name}: ours {ours:.1f} s, stock {theirs:.1f} s"
    report.figure("timing stage over RPC", theirs / ours, "times as fast", at_least=5, detail=detail)


def plug_ins(cases, report):
    ratios = [sum(case.stock_stages) / sum(case.our_stages) for case in cases]
    for case, ratio in zip(cases, ratios, strict=True):
        stages = f"ours {np.round(case.our_stages, 1)}, stock {np.round(case.stock_stages, 1)}"
        detail = f"{len(case.libraries)} candidates; seconds building and timing: {stages}"
        report.figure(f"plug-ins, {case.name}", ratio, "times as fast", detail=detail)
    report.figure("build plus timing", statistics.geometric_mean(ratios), "times as fast", at_least=1.6)


def idle(cases, runs, report):
    taken = accuracy(cases, runs, "idle", report)
    pairs = {case.name: (taken[case.name], case.stock_stages[1]) for case in cases}
    detail = "; ".join(
        f"{name} {ours:.1f} s against {theirs:.1f} s" for name, (ours, theirs) in pairs.items()
    )
    ratio = statistics.geometric_mean(theirs / ours for ours, theirs in pairs.values())
    report.figure("timing stage", ratio, "times as fast", at_least=6, detail=detail)


def beside_a_busy_core(cases, runs, report):
    with running("-c", "while True: pass") as busy:
        os.sched_setaffinity(busy.pid, {min(os.sched_getaffinity(0))})
        accuracy(cases, runs, "other core busy", report)


def main():
    parser = arguments(__doc__)
    parser.add_argument(
        "--reuse", action="store_true", help="keep the builds and the truth in bench-results/"
    )
    parser.add_argument("--only", nargs="*", choices=["idle", "rpc", "busy"], default=["idle", "rpc", "busy"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--runs", type=int, help="of our timing stage, for each workload")
    options = parser.parse_args()
    trials, runs, names = (
        (stock.QUICK_TRIALS, 2, [OVER_RPC]) if options.quick else (stock.TRIALS, 10, WORKLOADS)
    )
    report, runs, names = Report("timing"), options.runs or runs, options.workloads or names
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNEFARM_CACHE_DIR"] = folder
        cases = [prepare(name, trials, options.reuse) for name in names]
        plug_ins(cases, report)
        if "idle" in options.only:
            idle(cases, runs, report)
        if "rpc" in options.only and OVER_RPC in names:
            over_rpc(cases[names.index(OVER_RPC)], report)
        if "busy" in options.only:
            beside_a_busy_core(cases, runs, report)


if __name__ == "__main__":
    main()
