"""tune(): the whole job in one call."""

from pathlib import Path

from tunefarm.kernels.spec import WorkloadLike
from tunefarm.kernels.workload import Workload
from tunefarm.search.loop import Budget
from tunefarm.search.options import SearchOptions
from tunefarm.search.planner import SearchPlanner
from tunefarm.search.results import Progress, TuneResult
from tunefarm.support.options import taking

DEFAULT_TRIALS = 128


@taking(SearchOptions)
def tune(workload: WorkloadLike, options: SearchOptions) -> TuneResult:
    """Tunes a Workload, a workload file, a T1 problem or a built-in. It resumes from the trials in `log`.

    It stops at `trials` (those in the log count), after `time` seconds of searching, or after `plateau`
    trials with no gain; with none of these, at 128 trials. Then the finalists meet in fresh paired rounds.
    With `retry_failed`, the log's failed trials are measured again first. Code in the log that this user has
    not measured is run only with `trust`.
    """
    limits = (options.trials, options.time, options.plateau)
    budget = Budget(DEFAULT_TRIALS) if limits == (None, None, None) else Budget(*limits)
    planner = SearchPlanner(options)
    with planner.pipeline as pipeline:
        name = workload.name if isinstance(workload, Workload) else Path(str(workload)).stem
        planner.progress(Progress(name, "loading"))
        task = pipeline.load(workload, options.sizes, options.target, options.threads)
        if (source := task.spec.source).is_t1 and not any(limits):
            from tunefarm.kernels.t1 import budget_of

            stated = budget_of(str(source.name), str(source.text), task.space.at_most)
            budget = Budget(*stated) if any(stated) else budget
        (tuner,) = planner.tuners([task], planner.progress)
        tuner.search(budget)
        return tuner.finish()
