"""Tuning a range of sizes: a search at each of a few, and then the choice of kernels."""

import math
import time
from collections import Counter
from dataclasses import replace

from tunefarm.kernels.ranges import Ranges
from tunefarm.kernels.spec import WorkloadLike
from tunefarm.records.dispatch import TYPICAL, dispatch_in
from tunefarm.search.loop import Budget, Stop
from tunefarm.search.planner import SearchPlanner
from tunefarm.search.results import Progress, Serving, TuneResult
from tunefarm.search.tally import FailureKind
from tunefarm.session.pipeline import Pipeline
from tunefarm.session.ranged import NoKernel, RangedSession
from tunefarm.session.session import Winner
from tunefarm.support.errors import InputError

_SEARCHING_SHARE = 0.6  # Of a time limit. The rest is for choosing and checking.


def tune_range(
    workload: WorkloadLike, planner: SearchPlanner, pipeline: Pipeline, budget: Budget
) -> TuneResult:
    """The budget is shared out among the searches. Timing their leaders at the other sizes comes on top."""
    options, began = planner.options, time.monotonic()
    if not pipeline.objective.is_time:
        raise InputError(
            "A range is tuned for time. Give the other metrics as limits, or tune a list of sizes."
        )
    ranges = Ranges.of(dict(sorted((options.sizes or {}).items())))
    groups = []
    for points in ranges.searched():
        tasks = [
            pipeline.load(
                workload, (options.sizes or {}) | each, options.target, options.threads, ranges.limits
            )
            for each in points
        ]
        groups.append(planner.tuners(tasks, planner.progress, pipeline))
    whole = RangedSession(ranges, [[each.session for each in group] for group in groups])
    # From the middle outwards, so that each starts from a neighbour.
    middle = len(groups) * 2 // 3
    searches = [groups[at][0] for at in sorted(range(len(groups)), key=lambda at: abs(at - middle))]
    for done, tuner in enumerate(searches):
        left = budget.time and (began + budget.time * _SEARCHING_SHARE - time.monotonic()) / (
            len(searches) - done
        )
        trials = budget.trials and math.ceil(budget.trials / len(searches))
        tuner.search(Budget(1) if left is not None and left <= 0 else Budget(trials, left, budget.plateau))
        if not tuner.tally.trials and tuner.stopped is Stop.TIME:
            tuner.search(Budget(1))
    planner.progress(Progress(whole.info.name, "checking the range"))
    try:
        trial, diagnosis = whole.choose(), ""
    except NoKernel as failure:
        trial, diagnosis = None, str(failure)
    parts = [each.finish(confirm=False) for group in groups for each in group]
    failures: dict[object, FailureKind] = {}
    for kind in (each for part in parts for each in part.failures):
        failures.setdefault((kind.error_no, kind.cause), replace(kind, count=0)).count += kind.count
    result = replace(
        parts[0],
        workload=whole.info,
        trials=sum(each.trials for each in parts),
        statuses={name: sum(each.statuses[name] for each in parts) for name in parts[0].statuses},
        errors=dict(sorted(sum((Counter(each.errors) for each in parts), Counter[int]()).items())),
        best=None,
        baseline_seconds=None,
        failures=sorted(failures.values(), key=lambda kind: -kind.count),
        farm_faults=sum(each.farm_faults for each in parts),
        stopped=next(
            (each.stopped for each in searches if each.stopped is not Stop.EXHAUSTED), Stop.EXHAUSTED
        ).value,
        diagnosis=diagnosis,
        pareto=[],
    )
    if trial is None or (dispatch := dispatch_in(trial.recipe)) is None:
        return result
    configs = [
        {name: value for name, value in each.trial.config.items() if name != TYPICAL}
        for each in dispatch.kernels
    ]
    seconds = trial.result.seconds or 0.0
    winner = Winner(
        config=configs[dispatch.times[-1].kernel],
        seconds=seconds,
        interval=(min(each.seconds for each in dispatch.times), max(each.seconds for each in dispatch.times)),
        checked=trial.result.checked,
        confirmed=True,
        tied=[],
        caveats=trial.result.caveats,
        id=trial.id,
        metrics={"seconds": seconds},
    )
    serving = [Serving(config, dispatch.served_by(number)) for number, config in enumerate(configs)]
    return replace(result, best=winner, serving=serving, times=dispatch.times)
