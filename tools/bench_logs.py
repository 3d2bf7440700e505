"""`tunefarm log summary` beside a plain json.loads loop: speed, memory, growth and start-up. And a resume."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from benchkit import TUNEFARM, Report, arguments
from tunefarm import Session
from tunefarm.records.lines import Run, Trial, WorkloadInfo, fingerprint, trial_id
from tunefarm.records.results import MeasureResult
from tunefarm.records.status import MeasureErrorNo

JSON_LOOP = """
import json, sys
def main():
    with open(sys.argv[1]) as file:
        for line in file:
            json.loads(line)
main()
"""

KERNEL = "void run(float* x, float* y) { for (int i = 0; i < 1024; i++) y[i] = 2 * x[i]; }"
WORKLOAD = """
import numpy as np
from tunefarm import CKernel, Space, Workload
workload = Workload("k", CKernel("k.c"), Space({f"TILE_{n}": range(1, 11) for n in range(8)}),
    outputs=[1], reference=lambda x, y: [2 * x],
    inputs=lambda rng: [rng.random(1024, dtype="float32"), np.empty(1024, "float32")])
"""
FURTHER_TRIALS = 40


class Outcome(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    output: bytes


def run(command: list[str]) -> Outcome:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command} ended with {process.returncode}")
    seconds = time.perf_counter() - start
    return Outcome(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, output)


def result_of(rng: random.Random) -> MeasureResult:
    if rng.random() < 0.1:
        return MeasureResult(
            error_no=MeasureErrorNo.COMPILE_HOST,
            error_msg="The compiler ended with status 1.",
            all_cost=rng.random(),
            stage="build",
            cause="compile_error",
            output="kernel.c:12:5: error: size of array is too large",
        )
    seconds = rng.lognormvariate(-7, 1)
    return MeasureResult(
        costs=tuple(seconds * rng.uniform(0.95, 1.1) for _ in range(rng.randint(5, 25))),
        seconds=seconds,
        interval=(seconds * 0.98, seconds * 1.02),
        all_cost=rng.random(),
        build_seconds=rng.random(),
        depth=rng.choice(["screened", "raced"]),
        checked=True,
        calls=rng.randint(1, 50),
        device="local",
        environment="5c1f0e6a9b7d4c32a810",
    )


def write_log(path: Path, records: int) -> None:
    """Trials of four workloads with 5 to 25 samples and 5 to 10 knobs; a tenth of them failed."""
    rng = random.Random(0)
    workloads = [
        WorkloadInfo(key=fingerprint(n), name="matmul", kind="c", target={"kind": "llvm"}, sizes={"n": n})
        for n in (128, 256, 512, 1024)
    ]
    with open(path, "wb") as file:
        file.write(msgspec.json.Encoder().encode_lines([Run(id="run-1", command="tune"), *workloads]))
        for number in range(records):
            trial = Trial(
                id=f"{number:020x}",
                workload=rng.choice(workloads).key,
                config={f"tile_{axis}": 1 << rng.randrange(8) for axis in "ijklmnopqr"[: rng.randint(5, 10)]},
                result=result_of(rng),
                run="run-1",
                predicted=rng.random(),
            )
            file.write(msgspec.json.encode(trial) + b"\n")


def summarise(path: Path, records: int) -> Outcome:
    outcome = run([sys.executable, "-m", "tunefarm", "log", "summary", str(path), "--json"])
    if json.loads(outcome.output)["records"] != records:
        sys.exit(f"The summary of {path} does not count {records} records.")
    return outcome


def resume(folder: Path, records: int) -> Outcome:
    """`tunefarm tune`, with the cost model, adds a few trials to a log of one workload."""
    (folder / "k.c").write_text(KERNEL)
    (folder / "k.py").write_text(WORKLOAD)
    with Session(folder / "k.py") as session:  # Its key names the kind of device.
        rng, task, log = random.Random(0), session.task, folder / "k.jsonl"
    with open(log, "wb") as file:
        file.write(msgspec.json.Encoder().encode_lines([Run(id="run-1", command="tune"), task.info]))
        for number in range(records):
            digits = f"{number * 7919 % 10**8:08}"
            config = {f"TILE_{place}": int(digit) + 1 for place, digit in enumerate(digits)}
            trial = Trial(
                id=trial_id(task.info.key, config),
                workload=task.info.key,
                config=config,
                result=msgspec.structs.replace(result_of(rng), basis=task.problem.basis),
                run="run-1",
                recipe={"flags": ["-O3", "-march=native"], "program": fingerprint(number)},
                predicted=rng.random(),
            )
            file.write(msgspec.json.encode(trial) + b"\n")
    options = ["--log", str(log), "--trials", str(records + FURTHER_TRIALS), "--json"]
    outcome = run([*TUNEFARM, "tune", str(folder / "k.py"), *options])
    if json.loads(outcome.output)["trials"] < records + FURTHER_TRIALS:
        sys.exit("The resumed run did not add its trials.")
    return outcome


def main() -> None:
    quick = arguments(__doc__).parse_args().quick
    large, rounds = (300_000 if quick else 1_000_000), 3
    report = Report("logs")
    with tempfile.TemporaryDirectory(prefix="tunefarm-bench-") as folder:
        paths = {records: Path(folder, f"{records}.jsonl") for records in (10, large // 10, large)}
        for records, path in paths.items():
            write_log(path, records)
        size = paths[large].stat().st_size
        outcomes: dict[object, list[Outcome]] = {key: [] for key in (*paths, "json", "tvm")}
        for _ in range(rounds):  # Interleaved, so that drift touches all alike.
            for records, path in paths.items():
                outcomes[records].append(summarise(path, records))
            outcomes["json"].append(run([sys.executable, "-c", JSON_LOOP, str(paths[large])]))
            outcomes["tvm"].append(run([sys.executable, "-c", "import tvm"]))
        resumed = resume(Path(folder), large // 10 if quick else large)

    wall = {key: statistics.median(each.seconds for each in runs) for key, runs in outcomes.items()}
    cpu = {key: statistics.median(each.cpu_seconds for each in runs) for key, runs in outcomes.items()}
    report.figure(
        f"log summary of {large:,} records, against a json.loads loop",
        wall["json"] / wall[large],
        "times as fast",
        at_least=3,
        detail=f"{wall[large]:.2f} s against {wall['json']:.2f} s; CPU {cpu[large]:.2f} s against "
        f"{cpu['json']:.2f} s; {size / 1e6:.0f} MB",
    )
    report.figure("its peak memory", max(each.megabytes for each in outcomes[large]), "MB", at_most=200)
    report.figure(
        f"its time for {large:,} records over that for {large // 10:,}",
        wall[large] / wall[large // 10],
        at_most=11,
        detail=f"{wall[large // 10]:.2f} s for the smaller; 10 is linear, start-up makes it less",
    )
    report.figure(
        "its time for 10 records, as a share of `import tvm`",
        wall[10] / wall["tvm"],
        at_most=0.25,
        detail=f"{wall[10]:.2f} s against {wall['tvm']:.2f} s",
    )
    report.figure(
        f"peak memory of a tune that resumes {large // 10 if quick else large:,} records",
        resumed.megabytes,
        "MB",
        at_most=500,
        detail=f"{resumed.seconds:.0f} s",
    )


if __name__ == "__main__":
    main()
