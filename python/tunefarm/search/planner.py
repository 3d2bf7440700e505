"""What a run's searches have in common: the pipeline, the strategy and the earlier logs."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from tunefarm.kernels.task import Task
from tunefarm.records.lines import Trial
from tunefarm.records.results import Config
from tunefarm.search.catalogue import strategy_factory
from tunefarm.search.live import LiveMeasurer
from tunefarm.search.model import CostModel
from tunefarm.search.options import SearchOptions
from tunefarm.search.results import Progress
from tunefarm.search.store import Store
from tunefarm.search.strategies import random_search
from tunefarm.search.transfer import Column, History, columns_in, samples_of
from tunefarm.search.tuner import Tuner
from tunefarm.session.pipeline import Pipeline
from tunefarm.session.session import Session

_LEADERS_CHECK_SECONDS = (
    0.05  # Most leaders of a search are soon overtaken, and its winner gets the whole check.
)
_FEW = 16  # Up to so many configurations, the model costs nothing to speak of.
_AMPLE_SPACE = 1000  # In a smaller space, no candidate is given up for its slow build.


class SearchPlanner:
    """Use `pipeline` in a `with` block."""

    def __init__(self, options: SearchOptions) -> None:
        self.options, strategy = options, options.strategy
        self._factory = strategy_factory(strategy)
        self._impatient = strategy in ("model", "metaschedule") and options.build_timeout is None
        self._history, self.store = History(options.warm_start), Store.chosen(options.store)
        self._has_read_log = False
        self.progress = options.progress or (lambda _: None)
        name = strategy if isinstance(strategy, str) else getattr(strategy, "__name__", "custom")
        self.pipeline = Pipeline(
            *("tune", options.log, options.builder, options.runners[0]),
            cold=options.cold,
            build_timeout=options.build_timeout,
            run_timeout=options.run_timeout,
            trust=options.trust,
            objective=options.objective,
            limits=options.limits,
            settings={"strategy": name, "seed": options.seed, "build_timeout": options.build_timeout},
        )

    def tuners(
        self, tasks: Sequence[Task], progress: Callable[[Progress], None], pipeline: Pipeline | None = None
    ) -> list[Tuner]:
        """Each learns from the related results of all the others that this planner makes, as they come."""
        self._history.require_any([(task.info, task.space) for task in tasks])
        return [self._tuner(task, progress, pipeline or self.pipeline) for task in tasks]

    def _tuner(self, task: Task, progress: Callable[[Progress], None], pipeline: Pipeline) -> Tuner:
        session = Session.on(pipeline, task)
        task, session.measuring.check_seconds = session.task or task, _LEADERS_CHECK_SECONDS
        if self.options.retry_failed:
            progress(Progress(task.info.name, "retrying failures"))
            session.measuring.retry_failed()
        model = CostModel(task, build_pool=pipeline.build_pool)
        journal, stored = self.pipeline.journal, self.store.columns_like(task.info) if self.store else []
        if journal.log and not self._has_read_log and journal.has_other_devices(task.info):
            self._has_read_log = True
            self._history.add(*(each for each in columns_in(journal.log) if each.info.key != task.info.key))
        self._history.add(*stored)
        earlier_trials = self._history.trials_of(task.info)
        self._history.add(model.learn_from(self._history, task.info, task.space))
        if task.info.kind != "tir" and task.baseline is not None:
            # It meets the finalists anyway, and a win without a record would add a trial beyond the budget.
            model.favourites.append(task.baseline)
        measurer = LiveMeasurer(session, task, model, self._impatient and task.space.at_most > _AMPLE_SPACE)
        options, factory = self.options, self._factory
        is_whole = (
            task.info.kind != "tir"
            and (options.trials or 0) >= task.space.at_most > _FEW
            and not task.info.ranges
        )
        if options.strategy == "model" and is_whole and not (options.time or options.plateau):
            factory = random_search  # Every configuration will be tried, so there is nothing to choose.
        strategy = factory(task.space, model, options.seed)
        return Tuner(task, session, strategy, measurer, progress, partial(self._keep, task), earlier_trials)

    def _keep(self, task: Task, trials: Iterable[Trial], winner: Config | None) -> None:
        if self.store and (samples := samples_of(trials)):
            winner = winner if any(each.config == winner for each in samples) else None
            self.store.write(Column(task.info, samples, len(samples), winner))
