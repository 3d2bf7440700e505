"""Tunes candidates with known verdicts on a farm of good, slow, sick, unlike and dying devices.

Meanwhile devices, helpers, the tracker and the run itself are killed, frozen and limited. Every fault is
made in the drill's own processes. At the end the log must hold each candidate once, with its verdict.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from drill_candidates import BEST, KILLER, plan
from drill_kit import leftovers
from drill_trouble import Trouble
from tunefarm import Log
from tunefarm.cli.local_farm import LocalFarm
from tunefarm.records.lines import FarmFault, Trial

TUNER = Path(__file__).with_name("drill_candidates.py")
MOST_RUNS = 5  # The first is under faults; the others resume it, to measure what the farm lost.


def judge(log: Log, verdicts: list[str]) -> tuple[list[str], list[str]]:
    """The candidates that have no record yet, and what is wrong with those that have."""
    records = Counter(line.config["ID"] for line in log.lines() if isinstance(line, Trial))
    wanted = (number for number, verdict in enumerate(verdicts) if verdict != KILLER)
    lost = [f"{number} ({verdicts[number]}) has no record" for number in wanted if not records[number]]
    wrong = [f"{number} has {count} records" for number, count in records.items() if count > 1]
    for trial in log.trials():
        verdict, result = verdicts[number := trial.config["ID"]], trial.result
        if (result.cause or "good") != ("good" if verdict == BEST else verdict):
            wrong.append(f"{number} ({verdict}) is recorded as {result.cause}: {result.error_msg}")
    best = log.best()
    if best is None or verdicts[best.trial.config["ID"]] != BEST:
        wrong.append(f"the winner is {best and best.trial.config}, not {verdicts.index(BEST)}")
    killers = {line.config["ID"] for line in log.lines() if isinstance(line, FarmFault) and line.devices_lost}
    wrong += [
        f"{number} took devices down, and the log does not say so"
        for number, verdict in enumerate(verdicts)
        if verdict == KILLER and number not in killers
    ]
    return lost, wrong


def drill(candidates: int, devices: int, seed: int) -> list[str]:
    """What went wrong; nothing if the farm held. `devices` are good ones, beside three that are not."""
    verdicts, began = plan(candidates, seed), time.monotonic()
    with tempfile.TemporaryDirectory() as name, leftovers() as left, LocalFarm(0) as farm:
        folder = Path(name)
        log, trouble = Log(folder / "drill.jsonl"), Trouble(farm, folder, devices, random.Random(seed))
        command = [sys.executable, str(TUNER), name, str(candidates), str(seed), farm.address, farm.key]
        environment = {**os.environ, "TUNEFARM_CACHE_DIR": str(folder / "cache")}
        for run in range(1, MOST_RUNS + 1):
            with subprocess.Popen(command, env=environment) as tuner:
                try:
                    trouble.attend(tuner, log.path, calm=run > 1)
                finally:
                    tuner.kill()
            if tuner.returncode:
                return [f"run {run} ended with {tuner.returncode}"]
            lost, wrong = judge(log, verdicts)
            if not lost:
                break
        wrong += [] if trouble.sick_was_set_aside else ["the sick device was never shown as set aside"]
    print(f"faults made: {dict(trouble.made)}\nverdicts: {dict(Counter(verdicts))}")
    print(f"{run} run(s) in {time.monotonic() - began:.0f} s")
    return [*lost, *wrong, *left]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in {"candidates": 10_000, "devices": 3, "seed": os.getpid()}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    options = vars(parser.parse_args())
    print(options, flush=True)
    sys.exit("\n".join(drill(**options)) or print("The farm held."))
