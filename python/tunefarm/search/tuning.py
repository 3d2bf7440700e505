"""tune(): the whole job in one call."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import msgspec

from tunefarm.kernels.spec import WorkloadLike
from tunefarm.kernels.workload import Workload
from tunefarm.records.dispatch import least_loss
from tunefarm.records.lines import DeviceKind
from tunefarm.records.naming import unknown_workload
from tunefarm.search.loop import Budget, Stop
from tunefarm.search.options import SearchOptions
from tunefarm.search.planner import SearchPlanner
from tunefarm.search.ranged import tune_range
from tunefarm.search.results import Compromise, Progress, TuneResult
from tunefarm.search.tuner import Tuner
from tunefarm.session.columns import LEADERS, Columns
from tunefarm.session.pipeline import Pipeline
from tunefarm.support.errors import SetupError
from tunefarm.support.options import taking

DEFAULT_TRIALS = 128
DEFAULT_RANGE_TRIALS = 96


@taking(SearchOptions)
def tune(workload: WorkloadLike, options: SearchOptions) -> TuneResult:
    """Tunes a Workload, a workload file, a T1 problem or a built-in. It resumes from the trials in `log`.

    It stops at `trials` (those in the log count), after `time` seconds of searching, or after `plateau`
    trials with no gain; with none of these, at 128 trials, or sooner near its roofline. Then the finalists
    meet in fresh paired rounds.
    With `retry_failed`, the log's failed trials are measured again first. Code in the log that this user has
    not measured is run only with `trust`.

    A size may be a range, which a few kernels then serve. With several runners, each a kind of device, the
    result is the first one's, and its `results` has them all.
    """
    sizes = {
        name: each[0] if isinstance(each, range) and len(each) == 1 else each
        for name, each in (options.sizes or {}).items()
    }
    Budget(options.trials, options.time, options.plateau)  # A mistake is named before anything starts.
    planner = SearchPlanner(replace(options, sizes=sizes))
    with planner.pipeline as pipeline:
        name = workload.name if isinstance(workload, Workload) else Path(str(workload)).stem
        planner.progress(Progress(name, "loading"))
        if len(options.runners) == 1:
            found = _searched(workload, planner, pipeline)
            return found.finish() if isinstance(found, Tuner) else found
        return _on_each_kind(workload, name, planner)


def _searched(workload: WorkloadLike, planner: SearchPlanner, pipeline: Pipeline) -> TuneResult | Tuner:
    """A range's result, or else a tuner that is still to be finished."""
    options = planner.options
    limits = (options.trials, options.time, options.plateau)
    if any(isinstance(each, range) for each in (options.sizes or {}).values()):
        return tune_range(
            workload, planner, pipeline, Budget(*limits) if any(limits) else Budget(DEFAULT_RANGE_TRIALS)
        )
    task = pipeline.load(workload, options.sizes, options.target, options.threads)
    if (source := task.spec.source).is_t1 and not any(limits):
        from tunefarm.kernels.t1 import budget_of

        limits = (*budget_of(str(source.name), str(source.text), task.space.at_most), None)
    (tuner,) = planner.tuners([task], planner.progress, pipeline)
    budget = Budget(*limits) if any(limits) else Budget(DEFAULT_TRIALS, bound=tuner.bound)
    if budget.trials and budget.trials < task.space.at_most:  # Some are kept for the other kinds' leaders.
        budget = replace(
            budget, trials=budget.trials - min(LEADERS * (len(options.runners) - 1), budget.trials // 2)
        )
    tuner.search(budget)
    return tuner


def _on_each_kind(workload: WorkloadLike, name: str, planner: SearchPlanner) -> TuneResult:
    """Each kind goes at its own pace, on a thread of its own.

    One that fails has its reason as its diagnosis.
    """
    pipelines = [planner.pipeline.on(each) for each in planner.options.runners if each]

    def tuned(pipeline: Pipeline) -> tuple[TuneResult, Tuner | None]:
        try:
            found = _searched(workload, planner, pipeline)
            return (found.finish(), found) if isinstance(found, Tuner) else (found, None)
        except SetupError as error:
            info = msgspec.structs.replace(unknown_workload(name), device=DeviceKind("", pipeline.runner.key))
            return TuneResult(info, 0, {}, {}, None, None, [], 0, Stop.FAILING.value, str(error), None), None

    threads = ThreadPoolExecutor(len(pipelines))
    try:
        outcomes = list(threads.map(tuned, pipelines))
        tuners = [tuner for result, tuner in outcomes if tuner and result.best and not result.diagnosis]
        compromise = None
        if len(tuners) == len(pipelines) and planner.pipeline.objective.is_time:
            columns = Columns([each.session for each in tuners])
            leaders = columns.leaders(columns.sessions)

            def finished(tuner: Tuner) -> tuple[TuneResult, Tuner | None]:
                options = planner.options
                trials = options.trials or (None if options.time or options.plateau else DEFAULT_TRIALS)
                missing = [each for each in leaders if not columns.trial(tuner.session, each)]
                missing = missing[: trials and max(trials - tuner.tally.trials, 0)]
                columns.measure_everywhere(missing, [tuner.session])
                tuner.learn(filter(None, (columns.trial(tuner.session, each) for each in missing)))
                if tuner.stopped is Stop.TRIALS:
                    tuner.search(Budget(trials))
                return tuner.finish(), tuner

            outcomes = list(threads.map(finished, tuners))
            if found := least_loss(list(map(columns.times, columns.sessions))):
                compromise = Compromise(msgspec.json.decode(found[0]), found[1])
    finally:
        threads.shutdown(wait=False)  # After Ctrl-C, closing the pipelines ends them.
    results = [result for result, _ in outcomes]
    return replace(results[0], results=results, compromise=compromise)
