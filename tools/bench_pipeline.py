"""The pipeline's overheads: building, start-up and memory."""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import stock
from benchkit import TUNEFARM, Report, arguments
from tunefarm import LocalBuilder, Log, MeasureInput, load_task
from tunefarm.codegen.spaces import match
from tunefarm.kernels.tir.generated import generate, is_generated

MODULES = []


def compile_bare(index):
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        stock.tvm.tirx.build(MODULES[index], stock.tvm.target.Target(stock.TARGET)).write_to_file(file.name)


def building(count, folder, report):
    """The bare loop gets its modules ready scheduled, and neither links nor stores them."""
    task = load_task("matmul", sizes={"n": 256})
    warm_up, *configs = task.space.sample(count + 1, seed=0)
    scheduler = task.spec.source.load().kernel.scheduler(task.spec)
    generator = match(scheduler.module["main"], scheduler.target)
    MODULES[:] = [
        generate(generator, config) if is_generated(config) else scheduler.apply(config).mod
        for config in configs
    ]
    bare, ours = [], []
    for attempt in range(2):
        with LocalBuilder(cache_dir=folder / f"build{attempt}") as builder:
            builder.build([MeasureInput(task, warm_up)] * builder.n_parallel)
            began = time.monotonic()
            assert not any(
                each.error_no for each in builder.build([MeasureInput(task, each) for each in configs])
            )
            ours.append(time.monotonic() - began)
        with multiprocessing.get_context("fork").Pool(builder.n_parallel) as pool:
            began = time.monotonic()
            pool.map(compile_bare, range(count), chunksize=1)
            bare.append(time.monotonic() - began)
    detail = f"{count} candidates twice: {sum(ours):.1f} s against {sum(bare):.1f} s"
    report.figure("building over a bare compile loop", sum(ours) / sum(bare), at_most=1.1, detail=detail)


def start_up(attempts, folder, report):
    imports, firsts = [], []
    for attempt in range(attempts):
        began = time.time()
        subprocess.run([sys.executable, "-c", "import tvm"], check=True)
        imports.append(time.time() - began)
        log, began = folder / f"first{attempt}.jsonl", time.time()
        environment = os.environ | {"TUNEFARM_CACHE_DIR": str(folder / f"first{attempt}")}
        subprocess.run(
            [*TUNEFARM, "tune", "matmul", "--trials=4", "--log", log],
            check=True,
            capture_output=True,
            env=environment,
        )
        firsts.append(next(Log(log).trials()).result.timestamp - began)
    first, importing = statistics.median(firsts), statistics.median(imports)
    report.figure(
        "launch to first record over import tvm",
        first / importing,
        at_most=4,
        detail=f"{first:.2f} s against {importing:.2f} s",
    )


def main():
    quick = arguments(__doc__).parse_args().quick
    report = Report("pipeline")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["TUNEFARM_CACHE_DIR"] = name
        building(24 if quick else 64, folder, report)
        start_up(2 if quick else 3, folder, report)
        early, late = (30, 100) if quick else (100, 1000)
        # In a process of its own, so that this one's copy of TVM does not flatter the ratio.
        before, after = map(
            float,
            subprocess.check_output(
                [sys.executable, Path(__file__).with_name("memory_probe.py"), str(early), str(late), name]
            ).split(),
        )
        report.figure(
            f"memory after {late} trials over {early}",
            after / before,
            at_most=1.25,
            detail=f"{after:.0f} MiB against {before:.0f} MiB",
        )


if __name__ == "__main__":
    main()
