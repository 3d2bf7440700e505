"""Transfer between devices: each log is replayed with the others as its warm start, and with none."""

import random
import statistics
from pathlib import Path

import msgspec
import numpy as np

from benchkit import Report, arguments
from tunefarm.kernels.space import config_key
from tunefarm.search.guided import GuidedSearch
from tunefarm.search.model import CostModel
from tunefarm.search.replay import Recording
from tunefarm.search.transfer import Column, History, samples_of

EARLY, LATER = 16, (32, 64)


def shares(recording, others, seeds):
    """A row for each seed: the best so far after each trial, as a share of the optimum's speed."""
    history = History()
    history.add(*others)
    runs = (recording.replay(GuidedSearch, CostModel(), seed, max(LATER), history=history) for seed in seeds)
    return np.array(
        [recording.best.seconds / np.minimum.accumulate([cost for cost, _ in run]) for run in runs]
    )


def simple_order(recording, others):
    """The share after EARLY trials in the order of mean speed on the other devices."""
    speeds = [
        {config_key(trial.config): each.best.seconds / each.cost(trial.result) for trial in each.trials}
        for each in others
    ]
    ordered = sorted(
        recording.trials, key=lambda trial: -sum(each.get(config_key(trial.config), 0) for each in speeds)
    )
    return recording.best.seconds / min(recording.cost(trial.result) for trial in ordered[:EARLY])


def column(recording, rng=None):
    """With `rng`, the times are dealt out at random."""
    samples = samples_of(recording.trials)
    if rng:
        configs = rng.sample([sample.config for sample in samples], len(samples))
        samples = [
            msgspec.structs.replace(each, config=to) for each, to in zip(samples, configs, strict=True)
        ]
    return Column(recording.info, samples, len(samples), is_named=True)


def main():
    parser = arguments(__doc__)
    parser.add_argument("logs", nargs="*", type=Path, help="one search space on several devices")
    options = parser.parse_args()
    if len(options.logs) < 2:
        print("== transfer\nSkipped: give it logs, as in make bench DEVICE_LOGS='a100.json w7800.json'.")
        return
    report, seeds, rng = Report("transfer"), range(10 if options.quick else 30), random.Random(0)
    recordings = [Recording(path) for path in options.logs]
    early, simple, misled = [], [], []
    for path, recording in zip(options.logs, recordings, strict=True):
        others = [each for each in recordings if each is not recording]
        cold, warm = shares(recording, [], seeds), shares(recording, map(column, others), seeds)
        shuffled = shares(recording, [column(each, rng) for each in others], seeds)
        early.append(warm[:, EARLY - 1].mean())
        simple.append(simple_order(recording, others))
        misled.append((shuffled[:, -1].mean(), cold[:, -1].mean()))
        detail = f"cold {cold[:, EARLY - 1].mean():.3f}, simple order {simple[-1]:.3f}"
        report.figure(f"{path.name}: warm at {EARLY}", early[-1], "of the optimum", detail=detail)
        for trials in LATER:
            ours, theirs = warm[:, trials - 1], cold[:, trials - 1]
            noise = 2 * np.sqrt((ours.var(ddof=1) + theirs.var(ddof=1)) / len(seeds))
            detail = f"cold {theirs.mean():.3f}, less two standard errors"
            floor = round(theirs.mean() - noise, 3)
            report.figure(
                f"{path.name}: warm at {trials}", ours.mean(), "of the optimum", at_least=floor, detail=detail
            )
    floor = round(statistics.fmean(simple), 3)
    report.figure(
        f"mean at {EARLY}",
        statistics.fmean(early),
        "of the optimum",
        at_least=floor,
        detail="the simple order's",
    )
    shuffled, cold = np.mean(misled, axis=0)
    report.figure(f"shuffled times over cold, at {max(LATER)}", shuffled / cold, at_least=0.98)


if __name__ == "__main__":
    main()
