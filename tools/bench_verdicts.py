"""Whether verdicts can be trusted: ties, cold timing, and the answer check."""

import contextlib
import copy
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from bare_jobs import deep_check
from benchkit import Report, arguments
from tunefarm import (
    CKernel,
    LocalBuilder,
    LocalFarm,
    LocalRunner,
    MeasureErrorNo,
    MeasureInput,
    RPCRunner,
    Workload,
    load_task,
    tune,
)
from tunefarm.kernels.spec import BUILT_INS

KERNELS = Path(__file__).with_name("kernels")
LABELLED = [Path(__file__).with_name("labelled") / name for name in ("kernels.py", "blind.py", "unseen.py")]
STOCK_SERVER = """
import os, sys
import tvm.rpc
tracker = ("127.0.0.1", int(sys.argv[1]))
server = tvm.rpc.Server("127.0.0.1", 19090, 19190, tracker_addr=tracker, key="stock", silent=True)
sys.stdin.read()
os.killpg(0, 9)
"""


def ties(builder, comparisons, report):
    chain = Workload("chain", CKernel(KERNELS / "chain.c"), inputs=lambda rng: [np.ones(2, "float32")])
    inputs = [MeasureInput(chain, {"STEPS": steps}) for steps in (100_000, 105_000)]
    base, slower = (each.job(build) for each, build in zip(inputs, builder.build(inputs), strict=True))
    with LocalRunner() as runner:
        alarms = sum(not runner.confirm([base, base]).standings[1].tied for _ in range(comparisons))
        pairs = (runner.confirm([slower, base]).standings for _ in range(comparisons))
        found = sum(first.index == 1 and not second.tied for first, second in pairs)
    report.figure(
        "a kernel called different from itself", alarms, f"of {comparisons}", at_most=0.03 * comparisons
    )
    report.figure("a 5% difference found", found, f"of {comparisons}", at_least=0.9 * comparisons)


def cold(builder, report):
    stream = Workload(
        "stream",
        CKernel(KERNELS / "stream.c"),
        inputs=lambda rng: [rng.random(128 * 1024, "float32"), np.empty(1, "float32")],
        reference=lambda x, _: [x[::16].sum(keepdims=True)],
    )
    inputs = [MeasureInput(stream)]
    builds = builder.build(inputs)
    with LocalFarm(devices=1) as farm:
        runners = {
            "local": LocalRunner,
            "RPC": lambda **timing: RPCRunner(farm.key, farm.host, farm.port, **timing),
        }
        for place, make in runners.items():
            for label, timing in {
                "default": {},
                "number=10, min_repeat_ms=100": {"number": 10, "min_repeat_ms": 100},
            }.items():
                seconds = []
                for flush in (False, True):
                    with make(enable_cpu_cache_flush=flush, **timing) as runner:
                        seconds.append(runner.run(inputs, builds)[0].seconds)
                detail = f"{seconds[1] * 1e6:.1f} us against {seconds[0] * 1e6:.1f} us"
                report.figure(
                    f"cold over warm, {place}, {label}", seconds[1] / seconds[0], at_least=2, detail=detail
                )


def answers(trials, report):
    small = {"matmul": {"n": 128}, "batch_matmul": {"n": 64}, "dense_bias_relu": {"batch": 32, "n": 256}}
    for name in BUILT_INS:
        # Random schedules are the most varied, and a huge cut-off lets every one reach its check.
        with LocalRunner(cutoff=1e6) as runner:
            result = tune(name, trials=trials, strategy="random", sizes=small.get(name), runner=runner)
        wrong = result.errors.get(MeasureErrorNo.WRONG_ANSWER, 0)
        report.figure(
            f"called wrong, {name}",
            wrong,
            f"of {result.trials}",
            at_most=0,
            detail=f"by error number: {result.errors}",
        )


def reseeded(workload, seed):
    """The same workload on other draws of its inputs."""
    inputs, workload = workload.inputs, copy.copy(workload)
    if seed and inputs:
        workload.inputs = lambda rng: inputs(np.random.default_rng([seed, rng.integers(1 << 32)]))
    return workload


def verdict(runner, candidate, build):
    """What a run with this one candidate would make of it, and the message that says why."""
    assert not build.error_no, build.error_msg + build.output
    job = candidate.job(build)
    if (result := runner.measure(job)).ok:
        result = deep_check(runner, job).applied_to(result)
    assert not result.farm_fault, result.error_msg
    if not result.ok:
        return "wrong", result.error_msg
    if not (result.checked and result.seal):
        return "unchecked", " ".join([*job.problem.doubts, result.doubt])
    return "limited" if result.caveats else "right", " ".join(result.caveats)


@contextlib.contextmanager
def on_this_machine():
    with LocalRunner() as runner:
        yield lambda candidate, build: verdict(runner, candidate, build)


@contextlib.contextmanager
def on_a_stock_server():
    """TVM's own Python server, started again whenever a kernel has crashed it."""
    with LocalFarm(0, "stock") as farm, RPCRunner(farm.key, farm.host, farm.port) as runner:

        def start():
            command = [sys.executable, "-c", STOCK_SERVER, str(farm.port)]
            server = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
            stack.callback(server.communicate)
            while not any(each.state in ("free", "busy") for each in farm.status().devices):
                assert server.poll() is None
                time.sleep(0.1)

        def judge(candidate, build):
            found = verdict(runner, candidate, build)
            if "must now be restarted" in found[1]:
                stack.close()
                start()
            return found

        with contextlib.ExitStack() as stack:
            start()
            yield judge


def labelled(paths, seeds, verbose, report, stock=False):
    by_workload, counts = defaultdict(list), Counter()
    for path in paths:
        for workload, *rest in runpy.run_path(str(path.resolve()))["KERNELS"]:
            if not (stock and workload.kernel.kind in ("python", "opencl")):  # It refuses those.
                by_workload[workload].append(rest)
    with LocalBuilder() as builder, on_a_stock_server() if stock else on_this_machine() as judge:
        for seed in range(seeds):
            for workload, kernels in by_workload.items():
                task = load_task(reseeded(workload, seed))
                inputs = [MeasureInput(task, config) for config, _, _ in kernels]
                for candidate, build, (config, label, why) in zip(
                    inputs, builder.build(inputs), kernels, strict=True
                ):
                    found, message = judge(candidate, build)
                    counts.update([label, (label, found)])
                    if verbose or found != label.replace("limited", "wrong"):
                        print(f"  seed {seed}, {workload.name} {config}: {label} ({why}), called {found}.")
                        print(f"    {message}", flush=True)
    for name, label, missed in (
        ("wrong kernels not refused", "wrong", ("right", "limited", "unchecked")),
        ("of those, called checked with no caveat", "wrong", ("right",)),
        ("right kernels refused", "right", ("wrong",)),
        ("right kernels with a caveat, or unchecked", "right", ("limited", "unchecked")),
        ("limited kernels not refused", "limited", ("right", "limited", "unchecked")),
    ):
        total = f"of {counts[label] // seeds} kernels times {seeds} seed(s)"
        report.figure(name, sum(counts[label, found] for found in missed), total, at_most=0)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--only", choices=["timing", "answers", "labelled"])
    parser.add_argument("--kernels", type=Path, help="only this file of kernels, like labelled/kernels.py")
    parser.add_argument("--verbose", action="store_true", help="print every labelled kernel's verdict")
    parser.add_argument("--stock", action="store_true", help="the labelled kernels, on a stock TVM server")
    options = parser.parse_args()
    only = "labelled" if options.kernels or options.stock else options.only
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNEFARM_CACHE_DIR"] = folder
        if only in (None, "labelled"):
            paths = [options.kernels] if options.kernels else LABELLED
            report = Report("labelled-stock" if options.stock else "labelled")
            labelled(paths, 1 if options.quick else 5, options.verbose, report, options.stock)
        if only in (None, "timing"):
            report = Report("verdicts")
            with LocalBuilder() as builder:
                ties(builder, 5 if options.quick else 200, report)
                cold(builder, report)
        if only in (None, "answers"):
            answers(4 if options.quick else 200, Report("answers"))


if __name__ == "__main__":
    main()
