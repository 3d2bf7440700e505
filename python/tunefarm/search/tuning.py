"""tune(): the whole job in one call."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tunefarm.builder.base import Builder
from tunefarm.kernels.spec import WorkloadLike
from tunefarm.kernels.workload import Workload
from tunefarm.runner.base import Runner
from tunefarm.search.loop import Budget
from tunefarm.search.planner import SearchPlanner
from tunefarm.search.results import Progress, TuneResult
from tunefarm.search.strategies import StrategyFactory
from tunefarm.session.journal import LogLike
from tunefarm.tvm_api.targets import Target

DEFAULT_TRIALS = 128


def tune(
    workload: WorkloadLike,
    *,
    trials: int | None = None,
    time: float | None = None,
    plateau: int | None = None,
    sizes: dict[str, Any] | None = None,
    target: str | Target | None = None,
    threads: int | None = None,
    log: LogLike | None = None,
    warm_start: Sequence[LogLike] | LogLike = (),
    strategy: str | StrategyFactory = "model",
    seed: int = 0,
    cold: bool = False,
    build_timeout: float | None = None,
    run_timeout: float | None = None,
    builder: Builder | None = None,
    runner: Runner | None = None,
    progress: Callable[[Progress], None] | None = None,
    retry_failed: bool = False,
) -> TuneResult:
    """Tunes a Workload, a workload file or a built-in, resuming from `log` if that holds trials of it.

    It stops at `trials` (those in the log count), after `time` seconds of searching, or after `plateau`
    trials with no gain; with none of these, at 128 trials. Then the finalists meet in fresh paired rounds.
    With `retry_failed`, the log's failed trials are measured again first.
    """
    unbounded = trials is None and time is None and plateau is None
    budget = Budget(DEFAULT_TRIALS if unbounded else trials, time, plateau)
    planner = SearchPlanner(
        log=log,
        seed=seed,
        strategy=strategy,
        builder=builder,
        runner=runner,
        build_timeout=build_timeout,
        run_timeout=run_timeout,
        cold=cold,
        warm_start=warm_start,
        progress=progress,
        retry_failed=retry_failed,
    )
    with planner.pipeline as pipeline:
        name = workload.name if isinstance(workload, Workload) else Path(str(workload)).stem
        planner.progress(Progress(name, "loading"))
        (tuner,) = planner.tuners([pipeline.load(workload, sizes, target, threads)], planner.progress)
        tuner.search(budget)
        return tuner.finish()
