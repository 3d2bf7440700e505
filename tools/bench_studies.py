"""The studies against their targets: verdicts, repeatable instruction counts, and predictions."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchkit import Report, arguments
from tunefarm.pool import Scratch
from tunefarm.report.comparison import comparison_text
from tunefarm.studies.compare import compare
from tunefarm.studies.scale import scale
from tunefarm.studies.suite import suite as run_suite

EXAMPLES = Path(__file__).resolve().parents[1] / "configs" / "studies"
NUMPY_RELEASES = ("1.26.4", "2.2.6") if sys.version_info < (3, 13) else ("2.3.2", "2.3.5")
QUICK_PARTS = ("verdicts", "gate", "cliff")  # Those that need no PyTorch and no second NumPy.

PLANTED = """
import numpy as np
from tunefarm import PythonKernel, Space, Workload

def make(passes):
    def run(x, y):
        for _ in range(passes):
            np.exp(x, out=y)
    return run

workload = Workload("passes", PythonKernel(make), Space({"passes": [20, 22]}),
                    inputs=lambda rng: [rng.random(2048), np.empty(2048)])
"""

CLIFF = """
import numpy as np
from tunefarm import PythonKernel, Workload

def run(x):
    for _ in range(3 if len(x) > 100 else 1):
        np.exp(x, out=x)
        x.fill(0.5)

workload = Workload("cliff", PythonKernel(lambda: run),
                    inputs=lambda rng, batch=8: [rng.random((batch, 1024))])
"""

COUNTED = """
[[benchmark]]
label = "c"
language = "c"
declarations = "float x[20000], y[20000];"
statement = "for (int i = 0; i < {work}; i++) y[i] = sinf(x[i] + 0.5f);"

[[benchmark]]
label = "python"
setup = "words = [str(i) for i in range(20000)][:{work}]"
statement = "[word.upper() + '!' for word in words]"
"""


def make_venv(folder: Path, release: str) -> Path:
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    subprocess.run([*pip, "install", "--quiet", "--only-binary", ":all:", f"numpy=={release}"], check=True)
    return folder


def across_environments(report: Report, old: Path, new: Path) -> None:
    found = compare(EXAMPLES / "softmax.py", python_a=old, python_b=new, instructions=True, max_pairs=8)
    assert "tunefarm" not in {**found.a.packages, **found.b.packages}
    print(comparison_text(found, 6))
    releases = f"NumPy {found.b.packages['numpy']} over {found.a.packages['numpy']}"
    report.figure(f"softmax time, {releases}", found.ratio, "x", detail=found.verdict)
    report.figure("functions whose instructions differ", len(found.functions), at_least=1)


def verdicts(report: Report, folder: Path, python: Path, runs: int) -> None:
    (path := folder / "passes.py").write_text(PLANTED)
    run = partial(compare, path, python_a=python, python_b=python)
    # Two at a time, each on its own core: the chance of a false verdict does not depend on the noise.
    with ThreadPoolExecutor(2) as pool:
        alike = list(pool.map(lambda _: run(), range(runs)))
        planted = list(pool.map(lambda _: run(knobs_b={"passes": 22}), range(runs)))
    said = [each.verdict for each in alike]
    report.figure(
        f"a workload called different from itself, of {runs}",
        said.count("faster") + said.count("slower"),
        at_most=runs // 10,
        detail=f"{said.count('same')} same, {said.count('inconclusive')} inconclusive, "
        f"{statistics.mean(len(each.pair_ratios) for each in alike):.1f} pairs a run",
    )
    report.figure(
        f"a planted 10% slowdown found, of {runs}",
        sum(each.verdict == "slower" for each in planted),
        at_least=runs - runs // 10,
        detail=f"median ratio {statistics.median(each.ratio for each in planted):.3f}",
    )


@contextlib.contextmanager
def busy(core: int):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            os.sched_setaffinity(spinner.pid, [core])
            yield
        finally:
            spinner.kill()


def instruction_gate(report: Report, folder: Path) -> None:
    suite, log = folder / "counted.toml", folder / "counted.jsonl"
    first, *others = sorted(os.sched_getaffinity(0))
    loaded = {"meters": ["instructions"], "against": log, "cores": others[-1:] or [first]}
    suite.write_text(COUNTED.format(work=10000))
    runs = [run_suite(suite, meters=["instructions"], log=log)]
    with busy(first):
        runs.append(run_suite(suite, **loaded))
        suite.write_text(COUNTED.format(work=10300))
        planted = run_suite(suite, **loaded)
    for index, (name, target) in enumerate([("a C kernel", 0.1), ("a Python statement", 1)]):
        counts = [run.cases[index].instructions for run in runs]
        detail = f"{len(counts)} runs of about {counts[0]:,.0f}"
        report.figure(
            f"spread of {name}'s count",
            100 * (max(counts) / min(counts) - 1),
            "%",
            at_most=target,
            detail=detail,
        )
    report.figure(
        "unchanged cases that fail the gate, other core busy", len(runs[-1].gate.regressions), at_most=0
    )
    caught = planted.gate.regressions
    detail = ", ".join(f"{each.case} {each.ratio - 1:+.2%}" for each in caught if each.ratio)
    found = sum(each.meter == "instructions" for each in caught)
    report.figure("cases with 3% more work that fail it, of 2", found, at_least=2, detail=detail)


def predictions(report: Report) -> None:
    values, size = [256, 512, 1024, 2048], 1500
    found = scale(EXAMPLES / "mlp.py", values=values, predict=[size], verify=True)
    (prediction,) = found.predictions
    measured, fixed = prediction.measured, found.memory.constant

    def error(
        label: str, predicted: float | None, real: float, withheld: str | None, **target: float
    ) -> None:
        value = float("inf") if predicted is None else 100 * abs(predicted / real - 1)
        report.figure(f"{label} at unsampled batch {size}", value, "%", detail=withheld or "", **target)

    error("time error", prediction.seconds, measured.seconds, found.time.withheld, at_most=15)
    predicted, real = prediction.peak_memory_bytes, measured.peak_memory_bytes
    error("peak memory error", predicted, real, found.memory.withheld, at_most=10)
    error("the same without the fixed part", predicted and predicted - fixed, real - fixed, None)


def cliff(report: Report, folder: Path, python: Path) -> None:
    for name, text in (("with", CLIFF), ("without", CLIFF.replace("range(3 if", "range(1 if"))):
        (path := folder / "cliff.py").write_text(text)
        found = scale(path, predict=[100], python=python)
        target = {"at_least": 1} if name == "with" else {"at_most": 0}
        withheld = found.predictions[0].seconds is None
        report.figure(
            f"prediction withheld {name} a planted cliff",
            withheld,
            detail=found.time.withheld or "",
            **target,
        )


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument(
        "--only", choices=["environments", "verdicts", "gate", "predictions", "cliff"], nargs="+"
    )
    parser.add_argument("--runs", type=int, help="comparisons of each kind (2, or 20 with --full)")
    options, report, began = parser.parse_args(), Report("studies"), time.monotonic()
    with Scratch() as scratch:
        folder = scratch.path
        with ThreadPoolExecutor() as pool:
            old, new = pool.map(make_venv, [folder / "old", folder / "new"], NUMPY_RELEASES)
        parts = {
            "environments": lambda: across_environments(report, old, new),
            "verdicts": lambda: verdicts(report, folder, new, options.runs or (20 if options.full else 2)),
            "gate": lambda: instruction_gate(report, folder),
            "predictions": lambda: predictions(report),
            "cliff": lambda: cliff(report, folder, new),
        }
        for name in options.only or (QUICK_PARTS if options.quick else parts):
            parts[name]()
            print(f"[{time.monotonic() - began:.0f} s so far]", flush=True)


if __name__ == "__main__":
    main()
