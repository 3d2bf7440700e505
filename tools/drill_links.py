"""Cuts and restores the links between a host and its boards while candidates run, under mutual TLS.

The host and the boards are network namespaces made for the drill and joined only to each other, so no
packet reaches a real network. It needs `unshare`, `nsenter`, `ip`, and user namespaces.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bare_jobs import measure_jobs
from drill_kit import build_jobs, leftovers, measure_all
from tunefarm import RPCRunner
from tunefarm.farm.certs import make_certificates
from tunefarm.farm.client import TrackerClient

TUNEFARM = [sys.executable, "-m", "tunefarm"]
TRACKER, PORT, BOARDS = "10.99.0.1", 9190, 2


def ip(words: str, prefix: list[str] | None = None) -> None:
    subprocess.run([*(prefix or []), "ip", *words.split()], check=True)


def start(stack: contextlib.ExitStack, command: list[object]) -> subprocess.Popen[bytes]:
    """Starts a process that prints a line when it is ready."""
    process = stack.enter_context(subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE))
    stack.callback(process.terminate)
    assert process.stdout.readline(), f"{command} did not start"
    return process


def add_board(stack: contextlib.ExitStack, number: int, tls: Path) -> None:
    holder = start(stack, ["unshare", "--net", "sh", "-c", "echo ready; exec sleep 3600"])
    inside, address = ["nsenter", "--target", str(holder.pid), "--net"], f"10.99.0.{number + 2}"
    ip(f"link add board{number} type veth peer name eth0 netns {holder.pid}")
    ip(f"link set board{number} master switch up")
    ip(f"address add {address}/24 dev eth0", inside)
    ip("link set eth0 up", inside)
    flags = ["--tracker", f"{TRACKER}:{PORT}", "--key", "board", "--host", address, "--tls", tls, "--json"]
    start(stack, [*inside, *TUNEFARM, "device", *flags, "--drain-timeout", 1, "--silent"])


def cut_links(rng: random.Random, done: threading.Event) -> list[int]:
    """Unplugging a port from the switch drops packets with no error at either end."""
    cuts: list[int] = []
    while not done.wait(rng.uniform(1, 2)):
        board = f"board{rng.randrange(BOARDS)}"
        cuts.append(13 if len(cuts) % 3 == 1 else rng.choice([1, 3]))
        ip(f"link set {board} nomaster")
        done.wait(cuts[-1])
        ip(f"link set {board} master switch")
    return cuts


def drill(candidates: int, seed: int) -> list[str]:
    links = json.loads(subprocess.check_output(["ip", "-json", "link"]))
    assert not any("UP" in link["flags"] for link in links), "this is not a fresh network namespace"
    for words in ("link set lo up", "link add switch type bridge", f"address add {TRACKER}/24 dev switch"):
        ip(words)
    ip("link set switch address 02:00:00:00:00:01 up")  # Or it would borrow one from a port that we unplug.
    done = threading.Event()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as threads:
        jobs = build_jobs(Path(folder))
        tracker_tls, device_tls, client_tls = make_certificates(Path(folder, "certs"))
        with leftovers() as left, contextlib.ExitStack() as stack:
            start(
                stack, [*TUNEFARM, "tracker", "--host", TRACKER, "--tls", tracker_tls, "--silent", "--json"]
            )
            for number in range(BOARDS):
                add_board(stack, number, device_tls)
            with RPCRunner("board", TRACKER, PORT, tls=client_tls, timeout=2) as runner:
                measure_jobs(runner, jobs[:1])
                cutting = threads.submit(cut_links, random.Random(seed), done)
                try:
                    tally = measure_all(runner, jobs, candidates, seed)
                finally:
                    done.set()
                    print("cuts, in seconds:", cutting.result())
            with TrackerClient(TRACKER, PORT, tls=client_tls) as tracker:
                deadline = time.monotonic() + 90
                while (states := [each.state for each in tracker.status().devices]) != ["free"] * BOARDS:
                    if time.monotonic() > deadline:
                        left.append(f"the boards did not all return: {states}")
                        break
                    time.sleep(0.5)
    print(tally)
    return [*tally.problems, *left, *([] if tally.records == candidates else ["records are missing"])]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=os.getpid())
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv, "--inside"])
    print("seed", options.seed)
    sys.exit("\n".join(drill(options.candidates, options.seed)) or print("The farm held."))
