"""Whether verdicts can be trusted: ties, cold timing, and the answer check."""

import os
import tempfile
from pathlib import Path

import numpy as np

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
    tune,
)
from tunefarm.kernels.spec import BUILT_INS

KERNELS = Path(__file__).with_name("kernels")


def ties(builder, comparisons, report):
    chain = Workload("chain", CKernel(KERNELS / "chain.c"), inputs=lambda rng: [np.ones(2, "float32")])
    inputs = [MeasureInput(chain, {"STEPS": steps}) for steps in (100_000, 105_000)]
    base, slower = (each.job(build) for each, build in zip(inputs, builder.build(inputs), strict=True))
    with LocalRunner() as runner:
        alarms = sum(not runner.confirm([base, base])[1].tied for _ in range(comparisons))
        pairs = (runner.confirm([slower, base]) for _ in range(comparisons))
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


def main():
    parser = arguments(__doc__)
    parser.add_argument("--only", choices=["timing", "answers"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNEFARM_CACHE_DIR"] = folder
        if options.only != "answers":
            report = Report("verdicts")
            with LocalBuilder() as builder:
                ties(builder, 5 if options.quick else 200, report)
                cold(builder, report)
        if options.only != "timing":
            answers(4 if options.quick else 200, Report("answers"))


if __name__ == "__main__":
    main()
