"""The search, replayed on any logs: beside random search, or beside another checkout's pace and regret."""

import json
import os
import statistics
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

from benchkit import TUNEFARM, Report, arguments
from tunefarm.search.guided import GuidedSearch
from tunefarm.search.model import CostModel
from tunefarm.search.replay import Recording

REGRET_TRIALS = (16, 32, 64, 128)
recorded = cache(Recording)


def trials_needed(path, seed):
    recording = recorded(path)
    return recording.arrival(recording.replay(GuidedSearch, CostModel(), seed, at_least=0))[0]


def against_random(report, logs, seeds):
    ratios = []
    with ProcessPoolExecutor() as pool:
        for path in logs:
            random = (len(recorded(path).trials) + 1) / (recorded(path).good + 1)
            ours = statistics.fmean(pool.map(trials_needed, [path] * len(seeds), seeds))
            ratios.append(random / ours)
            detail = f"{ours:.1f} against {random:.1f}"
            report.figure(path.name, ratios[-1], "times fewer trials", at_least=0.8, detail=detail)
    report.figure("geometric mean", statistics.geometric_mean(ratios), "times fewer trials", at_least=1.5)


def command(checkout, path, repeats):
    """Seconds from launch to exit, and the regret: how much of the optimum's speed the best so far lacks."""
    words = [
        *TUNEFARM,
        "replay",
        path,
        "--trials",
        str(max(REGRET_TRIALS)),
        "--repeats",
        str(repeats),
        "--json",
    ]
    began = time.monotonic()
    result = json.loads(
        subprocess.check_output(words, env=os.environ | {"PYTHONPATH": str(checkout / "python")})
    )
    bests = [point["best_seconds"] for point in result["curve"] if point["trials"] in REGRET_TRIALS]
    return time.monotonic() - began, 1 - statistics.fmean(
        result["best_seconds"] / (each or float("inf")) for each in bests
    )


def against_checkout(report, logs, other, repeats):
    regrets = []
    for path in logs:
        ours, theirs = (command(each, path, repeats) for each in (Path(__file__).resolve().parents[1], other))
        regrets.append((ours[1], theirs[1]))
        detail = f"{ours[0]:.1f} s against {theirs[0]:.1f} s; regret {ours[1]:.3f} against {theirs[1]:.3f}"
        report.figure(path.name, theirs[0] / ours[0], "times as fast", at_least=5, detail=detail)
    ours, theirs = map(statistics.fmean, zip(*regrets, strict=True))
    report.figure("mean regret", ours, at_most=round(theirs, 3), detail="the other checkout's")


def main():
    parser = arguments(__doc__)
    parser.add_argument("logs", nargs="*", type=Path)
    parser.add_argument(
        "--against", type=Path, metavar="CHECKOUT", help="time the command beside this checkout's"
    )
    options = parser.parse_args()
    if not options.logs:
        print("== replay\nSkipped: give it logs, as in make bench LOGS='a.log b.json'.")
    elif options.against:
        against_checkout(Report("replay_pace"), options.logs, options.against.resolve(), 11)
    else:
        against_random(Report("replay"), options.logs, range(10 if options.quick else 100))


if __name__ == "__main__":
    main()
