"""What a run's searches have in common: the pipeline, the strategy and the earlier logs."""

import importlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tunefarm.kernels.task import Task
from tunefarm.records.log import Log
from tunefarm.search.catalogue import strategy_factory
from tunefarm.search.live import LiveMeasurer
from tunefarm.search.model import CostModel
from tunefarm.search.options import SearchOptions
from tunefarm.search.results import Progress
from tunefarm.search.tuner import Tuner
from tunefarm.search.warm_start import EarlierLogs
from tunefarm.session.pipeline import Pipeline
from tunefarm.session.session import Session

_LEADERS_CHECK_SECONDS = (
    0.05  # Most leaders of a search are soon overtaken, and its winner gets the whole check.
)
_AMPLE_SPACE = 1000  # In a smaller space, no candidate is given up for its slow build.


class SearchPlanner:
    """Use `pipeline` in a `with` block."""

    def __init__(self, options: SearchOptions) -> None:
        self.options, strategy, warm_start = options, options.strategy, options.warm_start
        self._factory = strategy_factory(strategy)
        self._impatient = strategy in ("model", "metaschedule") and options.build_timeout is None
        logs = [warm_start] if isinstance(warm_start, Log | str | os.PathLike) else warm_start
        self._earlier = EarlierLogs(logs) if logs else None
        self.progress = options.progress or (lambda _: None)
        name = strategy if isinstance(strategy, str) else getattr(strategy, "__name__", "custom")
        self.pipeline = Pipeline(
            *("tune", options.log, options.builder, options.runner),
            cold=options.cold,
            build_timeout=options.build_timeout,
            run_timeout=options.run_timeout,
            trust=options.trust,
            settings={"strategy": name, "seed": options.seed, "build_timeout": options.build_timeout},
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
        task, session.measuring.check_seconds = session.task or task, _LEADERS_CHECK_SECONDS
        if self.options.retry_failed:
            progress(Progress(task.info.name, "retrying failures"))
            session.measuring.retry_failed()
        model = CostModel(task, build_pool=self.pipeline.build_pool)
        if self._earlier and (earlier := self._earlier.results_for(task.info)):
            model.warm_start(earlier)
        elif (log := self.pipeline.journal.log) and self.pipeline.journal.has_other_devices(task.info):
            model.warm_start(EarlierLogs([log]).results_for(task.info))
        if task.info.kind != "tir" and task.baseline is not None:
            # It meets the finalists anyway, and a win without a record would add a trial beyond the budget.
            model.favourites.append(task.baseline)
        measurer = LiveMeasurer(session, task, model, self._impatient and task.space.size > _AMPLE_SPACE)
        return Tuner(task, session, self._factory(task.space, model, self.options.seed), measurer, progress)
