"""Candidates a minute on one OpenCL space, beside Kernel Tuner, and the two winners timed side by side."""

import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

from benchkit import Report, arguments

WORKLOAD = Path(__file__).resolve().parents[1] / "configs/workloads/matmul_opencl.py"
SOURCE = WORKLOAD.with_suffix(".cl").read_text()
N = 1024  # The workload's own size.


def our_winner(configs):
    from tunefarm import Session

    with Session(WORKLOAD, threads=len(os.sched_getaffinity(0))) as session:  # The peer has every core too.
        trials = [future.result() for future in [session.submit(config) for config in configs]]
        assert all(trial.result.ok for trial in trials), [trial.result.error_msg for trial in trials]
        winner = session.confirm()
    assert winner.checked
    return winner.config


def their_winner(configs):
    from kernel_tuner import tune_kernel

    warnings.simplefilter("ignore")
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, N, N)).astype("float32")
    knobs = {name: sorted({config[name] for config in configs}) for name in configs[0]}
    listed = " or ".join(" and ".join(f"{k} == {v}" for k, v in config.items()) for config in configs)
    results, _ = tune_kernel(
        *("run", SOURCE, (N, N), [a, b, np.zeros_like(a), np.int32(N)], knobs),
        restrictions=[listed],
        block_size_names=["ITEMS_J", "ITEMS_I"],
        grid_div_x=["ITEMS_J", "WIDTH"],
        grid_div_y=["ITEMS_I", "ROWS"],
        answer=[None, None, a @ b, None],
        atol=1e-3,
        lang="OpenCL",
        quiet=True,
    )
    assert len(results) == len(configs)
    best = min(results, key=lambda each: each["time"])
    return {name: int(best[name]) for name in knobs}


def run(tuner, configs):
    """The winner and the seconds from launch to exit, with the driver's cache and ours empty."""
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(("POCL_CACHE_DIR", "TUNEFARM_CACHE_DIR", "XDG_CACHE_HOME"), folder)
        began = time.monotonic()
        output = subprocess.check_output(
            [sys.executable, __file__, tuner, json.dumps(configs)], cwd=folder, env=os.environ | caches
        )
        return json.loads(output.splitlines()[-1]), time.monotonic() - began


def paired_ratio(ours, theirs, rounds):
    """By a plain loop of launches, which shares no code with either tuner."""
    import pyopencl as cl

    context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    flags, data = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, np.ones((N, N), "float32")
    buffers = [cl.Buffer(context, flags, hostbuf=data) for _ in range(3)]

    def timer(c):
        kernel = cl.Program(context, SOURCE).build([f"-D{name}={value}" for name, value in c.items()]).run
        sizes = (N // c["WIDTH"], N // c["ROWS"]), (c["ITEMS_J"], c["ITEMS_I"])

        def once():
            (event := kernel(queue, *sizes, *buffers, np.int32(N))).wait()
            return event.profile.end - event.profile.start

        once()
        return once

    mine, other = timer(ours), timer(theirs)
    return statistics.median(
        (mine() / other()) if each % 2 else 1 / (other() / mine()) for each in range(rounds)
    )


def main():
    from tunefarm import SetupError
    from tunefarm.device.accelerator_worker import list_devices

    count = 64 if arguments(__doc__).parse_args().full else 20
    report = Report("opencl")
    try:
        print(f"On {list_devices('opencl')[0]}")
    except SetupError as error:
        print(f"Skipped. {error}")
        return
    configs = runpy.run_path(str(WORKLOAD))["space"](N).sample(count, seed=0)
    (ours, our_seconds), (theirs, their_seconds) = (run(tuner, configs) for tuner in TUNERS)
    report.figure("tunefarm", 60 * count / our_seconds, "candidates a minute", detail=str(ours))
    report.figure("Kernel Tuner", 60 * count / their_seconds, "candidates a minute", detail=str(theirs))
    report.figure("ours over Kernel Tuner's", their_seconds / our_seconds, at_least=2)
    same = ours == theirs
    report.figure(
        "our winner's time over Kernel Tuner's",
        1.0 if same else paired_ratio(ours, theirs, rounds=count),
        at_most=1,
        detail="both chose the same" if same else "",
    )


TUNERS = {"tunefarm": our_winner, "kernel_tuner": their_winner}

if __name__ == "__main__":
    if sys.argv[1:2] and sys.argv[1] in TUNERS:
        print(json.dumps(TUNERS[sys.argv[1]](json.loads(sys.argv[2]))))
    else:
        main()
