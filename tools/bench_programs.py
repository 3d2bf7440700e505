"""The smallest output of xz within a time limit: `tunefarm tune` against OpenTuner, at equal wall time.

Both search the space of configs/programs/compress.py. For each seed, OpenTuner's process gets as long as our
whole command took, with its start and its confirmation. The winners are then timed again, by neither tool.
"""

import json
import math
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchkit import TUNEFARM, Report, arguments

ROOT = Path(__file__).resolve().parents[1]
EXAMPLE = ROOT / "configs/programs/compress.py"
LIMIT_SHARE = 0.6  # Of the time of xz's default preset, so that the limit binds on any machine.
SLACK = 1.1  # A winner that is over the limit by less than this may just have met noise.


def xz(options, sample):
    """Seconds and bytes."""
    began = time.perf_counter()
    done = subprocess.run(["xz", "--stdout", "--threads=1", options, sample], capture_output=True)
    return time.perf_counter() - began, math.inf if done.returncode else len(done.stdout)


def opentuner_search(job):
    """In a process of its own. Its default technique, with ordered knobs as integers."""
    import random

    import numpy as np
    import opentuner

    knobs = {name: sorted(values) for name, values in job["knobs"].items()}

    def config_of(data):
        return {
            name: data[name] if isinstance(data[name], str) else knobs[name][data[name]] for name in knobs
        }

    class Tuner(opentuner.MeasurementInterface):
        def manipulator(self):
            return opentuner.ConfigurationManipulator(
                [
                    opentuner.EnumParameter(name, values)
                    if isinstance(values[0], str)
                    else opentuner.IntegerParameter(name, 0, len(values) - 1)
                    for name, values in knobs.items()
                ]
            )

        def run(self, desired_result, input, limit):
            self.count += 1
            seconds, size = xz(
                job["options"].format(**config_of(desired_result.configuration.data)), job["sample"]
            )
            # The penalty grows with the overshoot, which leads the search back within the limit.
            return opentuner.Result(
                time=size * (1 if seconds <= job["limit"] else 2 * seconds / job["limit"])
            )

        def save_final_config(self, configuration):
            print(json.dumps({"config": config_of(configuration.data), "trials": self.count}))

    random.seed(job["seed"])
    np.random.seed(job["seed"])
    Tuner.count = 0
    left = job["deadline"] - time.time()
    Tuner.main(opentuner.default_argparser().parse_args(["--no-dups", "--quiet", f"--stop-after={left}"]))


def main():
    parser = arguments(__doc__)
    parser.add_argument("--time", type=float, default=7, help="our --time, in seconds")
    parser.add_argument("--seeds", type=int)
    options, report = parser.parse_args(), Report("programs")
    example = runpy.run_path(str(EXAMPLE))
    template, space = example["OPTIONS"], example["workload"].space
    with tempfile.TemporaryDirectory() as folder:
        sample = f"{folder}/sample.tar"
        packing = ["tar", "--create", "--sort=name", "--exclude=*.png", f"--file={sample}", "docs"]
        subprocess.run(packing, cwd=ROOT, check=True)
        untuned_bytes = xz(template.format(**next(iter(space))), sample)[1]

        def output_of(*command):
            done = subprocess.run(list(map(str, command)), cwd=place, capture_output=True, text=True)
            return json.loads(done.stdout) if done.stdout else sys.exit(done.stderr)

        rows = {"tunefarm": [], "OpenTuner": []}
        for seed in range(options.seeds or (3 if options.quick else 10)):
            (place := Path(folder, str(seed))).mkdir()
            limit = LIMIT_SHARE * statistics.median(xz("-6", sample)[0] for _ in range(5))
            began = time.time()
            ours = output_of(
                *(*TUNEFARM, "tune", EXAMPLE, "--objective", "bytes", "--limit", f"seconds<={limit}"),
                *("--time", options.time, "--seed", seed, "--json"),
            )
            wall = time.time() - began
            job = {"knobs": {name: list(values) for name, values in space.knobs.items()}, "options": template}
            job |= {"sample": sample, "limit": limit, "seed": seed, "deadline": time.time() + wall}
            theirs = output_of(sys.executable, __file__, "--opentuner", json.dumps(job))
            found = {
                "tunefarm": {**ours, **(ours["best"] or {"config": next(iter(space))})},
                "OpenTuner": theirs,
            }
            rounds = [
                {name: xz(template.format(**each["config"]), sample) for name, each in found.items()}
                for _ in range(5)
            ]
            for name, each in found.items():
                seconds, size = statistics.median(one[name][0] for one in rounds), rounds[0][name][1]
                rows[name].append((size, seconds <= SLACK * limit))
                print(
                    f"  seed {seed}, {wall:.1f} s, {name}: {each['trials']} trials, {size:,} bytes "
                    f"in {seconds / limit:.2f} of the limit",
                    flush=True,
                )
    for name, own in rows.items():
        within = sum(kept for _, kept in own)
        wanted = len(own) if name == "tunefarm" else None
        report.figure(f"{name}: winners within the limit", within, f"of {len(own)}", at_least=wanted)
    ours, theirs = (statistics.mean(size for size, _ in own) for own in rows.values())
    report.figure("Mean size, ours over OpenTuner's, within the limit or not", ours / theirs)
    ours, theirs = (
        statistics.mean(size if kept else untuned_bytes for size, kept in own) for own in rows.values()
    )
    report.figure(
        "Mean size, ours over OpenTuner's",
        ours / theirs,
        at_most=1,
        detail="a winner beyond the limit counts as the untuned size",
    )


if __name__ == "__main__":
    opentuner_search(json.loads(sys.argv[2])) if "--opentuner" in sys.argv else main()
