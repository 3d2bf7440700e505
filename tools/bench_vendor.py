"""Tunes each operator, exports it, and races the export against onnxruntime and OpenVINO."""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tvm
from tvm import te

from benchkit import TUNEFARM, Report, arguments
from tunefarm import Session
from tunefarm.codegen.spaces import match
from tunefarm.kernels.tir import building, generated
from tunefarm.kernels.toolchain import Toolchain
from vendor_breadth import BREADTH
from vendor_operators import DEVELOPED, HELD_OUT
from vendor_race import least_times

SETS = {"developed": DEVELOPED, "held-out": HELD_OUT, "sixteen": DEVELOPED | HELD_OUT, "breadth": BREADTH}
OPERATORS = DEVELOPED | HELD_OUT | BREADTH
PEERS = ("onnxruntime", "OpenVINO")
WORKLOAD_FILE = """\
from pathlib import Path

import tvm
from tunefarm import TirKernel, Workload

path = Path(__file__)
function = tvm.ir.load_json(path.with_suffix(".json").read_text())
workload = Workload(path.stem, TirKernel(function, constants={constants}))
"""


@dataclass(frozen=True)
class Round:
    threads: int
    budget: tuple[str, ...]  # Options of `tunefarm tune`. With none, only the first trial is built and raced.
    race_seconds: float
    turns: int = 0  # Of a fresh confirmation and a timing of the export.


FULL = (Round(1, ("--trials", "24"), 1.5, 3), Round(2, ("--trials", "8"), 3))
QUICK = (Round(1, ("--trials", "2"), 0.5, 1), Round(2, (), 1))
FIRST_TRIALS = (Round(1, (), 0.3), Round(2, (), 1))


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def libraries_of(name: str, each: Round, folder: Path) -> dict[str, Path]:
    """The analytic choice, which is a run's first trial, and the exported winner if there is a budget."""
    function = te.create_prim_func(OPERATORS[name].tensors())
    target = building.complete_target({"kind": "llvm", "num-cores": each.threads})
    module = generated.generate(
        match(function, target, constants := OPERATORS[name].constants), {}, packs_itself=True
    )
    found = {"first": (plan := building.plan(module, target, Toolchain(), {})).make(folder)}
    found["first"].with_name("packs.json").write_text(json.dumps(plan.recipe.get(generated.PACKS, [])))
    if each.budget:
        source, log, found["export"] = (folder / f"{name}{suffix}" for suffix in (".py", ".jsonl", ".so"))
        source.write_text(WORKLOAD_FILE.format(constants=constants))
        source.with_suffix(".json").write_text(tvm.ir.save_json(function))
        run(*TUNEFARM, "tune", source, *each.budget, "--threads", each.threads, "--log", log)
        run(*TUNEFARM, "export", log, "--output", found["export"])
    return found


def raced(name: str, libraries: dict[str, Path], each: Round) -> dict[str, float]:
    os.environ["TVM_NUM_THREADS"] = str(each.threads)
    return least_times(OPERATORS[name], libraries, each.threads, each.race_seconds)


def export_notes(library: Path) -> list[str]:
    exported = json.loads(Path(f"{library}.json").read_text())
    return [
        "checked" if exported["checked"] else "NOT CHECKED",
        f"CAVEATS: {' '.join(exported['caveats'])}" if exported.get("caveats") else "no caveat",
    ]


def deployed_over_reported(library: Path, each: Round) -> float:
    """The two are taken in turns, so that the machine's drift cancels."""
    timer, ratios = Path(__file__).with_name("time_export.py"), []
    with Session(library.with_suffix(".py"), library.with_suffix(".jsonl"), threads=each.threads) as session:
        for _ in range(each.turns):
            reported = session.confirm([session.ranking()[0].trial]).seconds
            ratios.append(float(run(sys.executable, timer, library)) / reported)
    return statistics.median(ratios)


def speed_notes(times: dict[str, float], ours: float) -> list[str]:
    notes = [
        f"{ours * 1e6:.1f} us against " + " and ".join(f"{peer}'s {times[peer] * 1e6:.1f}" for peer in PEERS)
    ]
    if "memory" in times:
        limit = max(("memory", "arithmetic"), key=times.__getitem__)
        notes.append(f"{times[limit] / ours:.0%} of the {limit} peak")
    if "export" in times:
        notes.append(f"first trial {min(map(times.get, PEERS)) / times['first']:.2f} x")
    if "blas" in times:
        notes.append(f"{times['blas'] / ours:.2f} x NumPy's BLAS")
    return notes


def report_round(report: Report, names: list[str], each: Round, folder: Path) -> None:
    is_single = each.threads == 1
    suffix = ("" if is_single else f", {each.threads} threads") + ("" if each.budget else ", first trial")
    ratios, net_ratios = [], []
    # TVM's threads bind their process to cores, which the next tuning run would inherit.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as racer:
        for name in names:
            (own := folder / f"{name}-{each.threads}").mkdir()
            libraries = libraries_of(name, each, own)
            times = racer.submit(raced, name, libraries, each).result()
            ours = times.get("export", times["first"])
            ratios.append(min(map(times.get, PEERS)) / ours)
            net_ratios.append(min(times[peer] - times.get(f"{peer}'s call", 0) for peer in PEERS) / ours)
            notes = speed_notes(times, ours)
            notes += export_notes(libraries["export"]) if each.budget else []
            floor = 1.0 if is_single else None
            report.figure(
                name + suffix, ratios[-1], "x the better peer", at_least=floor, detail="; ".join(notes)
            )
            if each.turns:
                ratio = deployed_over_reported(libraries["export"], each)
                report.figure(
                    f"{name}: deployed time off the reported",
                    abs(ratio - 1),
                    at_most=0.1,
                    detail=f"{ratio:.2f} x",
                )
    net = f"{statistics.geometric_mean(net_ratios):.3g} less the time of a peer's call on one element"
    report.figure(
        f"geometric mean{suffix}",
        statistics.geometric_mean(ratios),
        "x the better peer",
        at_least=1.1 if is_single else None,
        detail=net if is_single else "",
    )


def main() -> None:
    parser = arguments(__doc__ + " The quick form is the default.")
    parser.add_argument("--set", choices=SETS, default="developed", help="held-out is for a last look only")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="just these operators of the set")
    parser.add_argument("--threads", type=int, choices=(1, 2), help="just this number of threads")
    parser.add_argument("--first-trials", action="store_true", help="race the analytic choices; tune nothing")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder for the logs and exports")
    options = parser.parse_args()
    operators = SETS[options.set]
    if unknown := set(options.only or ()) - set(operators):
        parser.error(f"There is no operator {min(unknown)!r}. Choose from: {', '.join(operators)}.")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists, and tuning would resume from its logs. Name a new folder.")
    rounds = FIRST_TRIALS if options.first_trials else FULL if options.full else QUICK
    form = "-first-trials" if options.first_trials else "" if options.full or options.quick else "-quick"
    report = Report(f"vendor-{options.set}{form}")
    with tempfile.TemporaryDirectory() as temporary:
        (folder := (options.keep or Path(temporary)).resolve()).mkdir(parents=True, exist_ok=True)
        os.environ["TUNEFARM_CACHE_DIR"] = str(Path(temporary) / "cache")  # No build comes from another run.
        for each in rounds:
            if options.threads in (None, each.threads):
                report_round(report, list(dict.fromkeys(options.only or operators)), each, folder)


if __name__ == "__main__":
    main()
