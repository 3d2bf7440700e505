"""What a run's searches have in common: the pipeline, the strategy and the earlier logs."""

import importlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tunefarm.builder.base import Builder
from tunefarm.kernels.task import Task
from tunefarm.records.log import Log
from tunefarm.runner.base import Runner
from tunefarm.search.catalogue import strategy_factory
from tunefarm.search.live import LiveMeasurer
from tunefarm.search.model import CostModel
from tunefarm.search.results import Progress
from tunefarm.search.strategies import StrategyFactory
from tunefarm.search.tuner import Tuner
from tunefarm.search.warm_start import EarlierLogs
from tunefarm.session.journal import LogLike
from tunefarm.session.pipeline import Pipeline
from tunefarm.session.session import Session

_AMPLE_SPACE = 1000  # In a smaller space, no candidate is given up for its slow build.


class SearchPlanner:
    """Use `pipeline` in a `with` block."""

    def __init__(
        self,
        *,
        log: LogLike | None = None,
        seed: int = 0,
        strategy: str | StrategyFactory = "model",
        builder: Builder | None = None,
        runner: Runner | None = None,
        build_timeout: float | None = None,
        run_timeout: float | None = None,
        cold: bool = False,
        warm_start: Sequence[LogLike] | LogLike = (),
        progress: Callable[[Progress], None] | None = None,
        retry_failed: bool = False,
    ) -> None:
        self._retry_failed = retry_failed
        self._factory, self._seed = strategy_factory(strategy), seed
        self._impatient = strategy in ("model", "metaschedule") and build_timeout is None
        logs = [warm_start] if isinstance(warm_start, Log | str | os.PathLike) else warm_start
        self._earlier = EarlierLogs(logs) if logs else None
        self.progress = progress or (lambda _: None)
        name = strategy if isinstance(strategy, str) else getattr(strategy, "__name__", "custom")
        self.pipeline = Pipeline(
            *("tune", log, builder, runner),
            cold=cold,
            build_timeout=build_timeout,
            run_timeout=run_timeout,
            settings={"strategy": name, "seed": seed, "build_timeout": build_timeout},
        )
        self._importing = ThreadPoolExecutor(1)
        if strategy in ("model", "metaschedule"):  # A slow import, best done while the workers do theirs.
            self._importing.submit(importlib.import_module, "xgboost")

    def tuners(self, tasks: Sequence[Task], progress: Callable[[Progress], None]) -> list[Tuner]:
        self._importing.shutdown()
        if self._earlier:
            self._earlier.require_any([task.info for task in tasks])
        return [self._tuner(task, progress) for task in tasks]

    def _tuner(self, task: Task, progress: Callable[[Progress], None]) -> Tuner:
        session = Session.on(self.pipeline, task)
        if self._retry_failed:
            progress(Progress(task.info.name, "retrying failures"))
            session.measuring.retry_failed()
        model = CostModel(task, build_pool=self.pipeline.build_pool)
        if self._earlier and (earlier := self._earlier.results_for(task.info)):
            model.warm_start(earlier)
        if task.info.kind != "tir" and task.baseline is not None:
            # It meets the finalists anyway, and a win without a record would add a trial beyond the budget.
            model.favourites.append(task.baseline)
        measurer = LiveMeasurer(session, task, model, self._impatient and task.space.size > _AMPLE_SPACE)
        return Tuner(task, session, self._factory(task.space, model, self._seed), measurer, progress)
