"""Runs candidates over a local farm while its devices and tracker are killed, frozen and restarted."""

import argparse
import contextlib
import os
import random
import signal
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from drill_kit import Tally, build_jobs, leftovers, measure_all
from tunefarm import RPCRunner
from tunefarm.cli.local_farm import LocalFarm


def signal_family(pid: int, number: int) -> list[psutil.Process]:
    family = []
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    send(family, number)
    return family


def send(family: list[psutil.Process], number: int) -> None:
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def make_trouble(farm: LocalFarm, rng: random.Random, done: threading.Event) -> Counter[str]:
    """Goes through every kind of fault in a random order, again and again."""
    kinds = ["kill device", "kill board", "drain device", "freeze device", "kill tracker", "freeze tracker"]
    made: Counter[str] = Counter()
    while True:
        for kind in rng.sample(kinds, len(kinds)):
            if done.wait(rng.uniform(0.1, 0.6)):
                return made
            made[kind] += 1
            device = rng.choice([each for each in farm.devices if each.poll() is None])
            if kind.startswith("freeze"):
                frozen = signal_family((device if "device" in kind else farm.tracker).pid, signal.SIGSTOP)
                done.wait(rng.choice([1, 2, 3, 10]))
                send(frozen, signal.SIGCONT)
            elif kind == "kill tracker":
                farm.start_tracker()
            else:
                if kind == "kill board":
                    signal_family(device.pid, signal.SIGKILL)
                device.send_signal(signal.SIGTERM if kind == "drain device" else signal.SIGKILL)
                device.wait()
                farm.add_device()


def drill(candidates: int, devices: int, clients: int, seed: int) -> list[str]:
    """What went wrong; nothing if the farm held."""
    rng, done = random.Random(seed), threading.Event()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(clients + 1) as threads:
        jobs = build_jobs(Path(folder))
        with leftovers() as left, LocalFarm(devices) as farm, contextlib.ExitStack() as stack:
            runners = [
                stack.enter_context(RPCRunner(farm.key, farm.host, farm.port, timeout=2))
                for _ in range(clients)
            ]
            for runner in runners:
                list(runner.measure(jobs[:1]))  # A farm that is down from the start is a set-up error.
            work = [
                threads.submit(
                    measure_all, runner, jobs, len(range(index, candidates, clients)), seed + index
                )
                for index, runner in enumerate(runners)
            ]
            trouble = threads.submit(make_trouble, farm, rng, done)
            try:
                tally = sum((each.result() for each in work), Tally())
            finally:
                done.set()
                print("faults made:", dict(trouble.result()))
    print(tally)
    return [*tally.problems, *left, *([] if tally.records == candidates else ["records are missing"])]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"candidates": 1000, "devices": 4, "clients": 2, "seed": os.getpid()}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = vars(parser.parse_args())
    print(options)
    sys.exit("\n".join(drill(**options)) or print("The farm held."))
