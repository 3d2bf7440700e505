"""The builder, runner and log that a run's tasks share."""

import importlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import msgspec

from tunefarm.builder.base import DEFAULT_TIMEOUT_SECONDS, Builder
from tunefarm.builder.local import LocalBuilder
from tunefarm.builder.pool import BuildPool
from tunefarm.device.cores import split_cores
from tunefarm.kernels.spec import WORKER_ENVIRONMENT, Source, WorkloadLike
from tunefarm.kernels.task import Task, load_task
from tunefarm.pool import ForkServer
from tunefarm.records.log import Log
from tunefarm.runner.base import Runner
from tunefarm.runner.local import LocalRunner
from tunefarm.search.catalogue import strategy_factory
from tunefarm.search.live import LivePipeline
from tunefarm.search.model import CostModel
from tunefarm.search.results import Progress
from tunefarm.search.strategies import StrategyFactory
from tunefarm.search.tuner import Tuner
from tunefarm.search.warm_start import EarlierLogs
from tunefarm.session.former_target import as_logged
from tunefarm.session.journal import Journal, LogLike
from tunefarm.support.errors import InputError, require_positive
from tunefarm.tvm_api.targets import Target

_AMPLE_SPACE = 1000  # In a smaller space, no candidate is given up for its slow build.


class Session:
    """Closes what it opens; a builder or runner that it is given stays the caller's."""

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
    ) -> None:
        require_positive(build_timeout=build_timeout, run_timeout=run_timeout)
        if runner and (run_timeout or (cold and not runner.timing.cold)):
            raise InputError("With runner=, give it timeout= and enable_cpu_cache_flush= instead.")
        self._factory = strategy_factory(strategy)
        self._impatient = strategy == "model" and build_timeout is None
        self._seed, self._builder, self._build_timeout = seed, builder, build_timeout
        logs = [warm_start] if isinstance(warm_start, Log | str | os.PathLike) else warm_start
        self._earlier = EarlierLogs(logs) if logs else None
        self.progress = progress or (lambda _: None)
        self._build_pool: BuildPool | None = None
        with ExitStack() as stack:
            timeout: dict[str, Any] = {"timeout": run_timeout} if run_timeout else {}
            self.runner = runner or stack.enter_context(LocalRunner(enable_cpu_cache_flush=cold, **timeout))
            name = strategy if isinstance(strategy, str) else getattr(strategy, "__name__", "custom")
            timing = msgspec.structs.asdict(self.runner.timing)
            self.journal = Journal(
                log, {"strategy": name, "seed": seed, "build_timeout": build_timeout, **timing}
            )
            stack.callback(self.journal.close)
            self._stack = stack.pop_all()
        self._learns = strategy == "model"

    def load(
        self,
        workload: WorkloadLike,
        sizes: dict[str, Any] | None = None,
        target: str | Target | None = None,
        threads: int | None = None,
    ) -> Task:
        # Held open, so that the builders fork from the server that has already imported TVM.
        self._stack.enter_context(ForkServer.shared(Source.of(workload).preload, WORKER_ENVIRONMENT))
        self.runner.start()
        with ThreadPoolExecutor(1) as beside:
            if self._learns:  # A slow import, best done while the workers do theirs.
                beside.submit(importlib.import_module, "xgboost")
            cold = self.runner.timing.cold
            load = partial(load_task, workload, sizes=sizes, threads=threads, cold=cold)
            return as_logged(load(target=target), self.journal.log, load)

    def tuners(self, tasks: Sequence[Task], progress: Callable[[Progress], None]) -> list[Tuner]:
        if self._earlier:
            self._earlier.require_any([task.info for task in tasks])
        return [self._tuner(task, progress) for task in tasks]

    def _tuner(self, task: Task, progress: Callable[[Progress], None]) -> Tuner:
        self.journal.open()
        builder = self.builder_for(task)
        model = CostModel(task, build_pool=self._build_pool)
        if self._earlier and (earlier := self._earlier.results_for(task.info)):
            model.warm_start(earlier)
        impatient = self._impatient and task.space.size > _AMPLE_SPACE
        pipeline = LivePipeline(task, builder, self.runner, self.journal, model, impatient)
        strategy = self._factory(task.space, model, self._seed)
        return Tuner(task, strategy, pipeline, self.runner, self.journal, progress)

    def builder_for(self, task: Task) -> Builder:
        if self._builder is None:
            cores = split_cores(task.problem.threads)[0]
            timeout = self._build_timeout or DEFAULT_TIMEOUT_SECONDS
            self._builder = self._stack.enter_context(LocalBuilder(timeout, cores=cores))
        if self._build_pool is None and isinstance(self._builder, LocalBuilder):
            self._build_pool = self._builder.build_pool
        elif self._build_pool is None:
            self._build_pool = BuildPool()
            self._stack.callback(self._build_pool.close)
        return self._builder

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
