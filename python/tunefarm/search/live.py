"""The live pipeline: builder, runner and log, for one task."""

import concurrent.futures
import contextlib
import math
import os
import statistics
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

import msgspec

from tunefarm.builder.base import Builder
from tunefarm.checking.arguments import blob_name
from tunefarm.device.cores import CoreLease, split_cores
from tunefarm.kernels.space import config_key
from tunefarm.kernels.task import Job, MeasureInput, Task
from tunefarm.records.lines import fingerprint
from tunefarm.records.results import BuildResult, Config, MeasureResult
from tunefarm.runner.base import Runner
from tunefarm.search.loop import Outcome
from tunefarm.search.model import CostModel
from tunefarm.session.journal import Journal
from tunefarm.timing.settings import Timing

# A build this much slower than the usual one costs more than several other candidates would.
SLOW_BUILD_FACTOR = 8.0
SLOW_BUILD_FLOOR_SECONDS = 1.5
_BUILDS_TO_JUDGE_BY = 6
_REMEMBERED_PROGRAMS = 4096


class LivePipeline:
    def __init__(
        self,
        task: Task,
        builder: Builder,
        runner: Runner,
        journal: Journal,
        model: CostModel,
        impatient: bool,
    ) -> None:
        self._task, self._builder, self._runner, self._journal, self._model = (
            task,
            builder,
            runner,
            journal,
            model,
        )
        self._impatient = impatient
        self.overlaps = runner.overlaps_builds(task.problem)
        self._cores = split_cores(task.problem.threads)[0]
        self._build_seconds: deque[float] = deque(maxlen=64)
        self._by_program: OrderedDict[str, MeasureResult] = OrderedDict()
        self._building: set[Future[BuildResult]] = set()

    @property
    def width(self) -> int:
        # Read afresh, since a runner learns the size of its farm only while it measures.
        return max(self._builder.n_parallel, self._runner.n_parallel)

    def now(self) -> float:
        return time.monotonic()

    def recalled(self) -> list[Outcome]:
        trials = self._journal.unseen_trials(self._task.info.key)
        return [
            self._remember(Outcome(each.config, each.result, each.recipe.get("program", "")))
            for each in trials
        ]

    @contextlib.contextmanager
    def thinking(self) -> Iterator[None]:
        home = os.sched_getaffinity(0)
        with CoreLease(self._cores, shared=True):
            os.sched_setaffinity(0, self._cores)
            try:
                yield
            finally:
                os.sched_setaffinity(0, home)

    def submit(self, configs: Sequence[Config]) -> Callable[[float], Iterator[Outcome]]:
        inputs = [MeasureInput(self._task, config) for config in configs]
        futures = [self._builder.submit(candidate.order, self._worthwhile_seconds()) for candidate in inputs]
        self._building.update(futures)
        return lambda deadline: self._collect(inputs, futures, deadline)

    def abandon(self) -> None:
        for future in self._building:
            future.cancel()
        self._building.clear()

    def jobs(self, configs: Sequence[Config]) -> dict[int, Job]:
        """Those that still build, by position; from the cache as a rule."""
        inputs = [MeasureInput(self._task, config) for config in configs]
        builds = self._builder.build(inputs)
        return {index: inputs[index].job(build) for index, build in enumerate(builds) if not build.error_no}

    def time_once(self, config: Config) -> float | None:
        """A rough time, outside the log, for a kernel that may be very slow."""
        timing: Timing = msgspec.structs.replace(self._runner.timing, number=1, repeat=1, min_repeat_ms=10.0)
        results = self._runner.measure(list(self.jobs([config]).values()), timing)
        return next((result.seconds for _, result in results), None)

    def _worthwhile_seconds(self) -> float | None:
        if not self._impatient or len(self._build_seconds) < _BUILDS_TO_JUDGE_BY:
            return None
        return max(SLOW_BUILD_FACTOR * statistics.median(self._build_seconds), SLOW_BUILD_FLOOR_SECONDS)

    def _collect(
        self, inputs: list[MeasureInput], futures: list[Future[BuildResult]], deadline: float
    ) -> Iterator[Outcome]:
        wait_seconds = None if math.isinf(deadline) else max(deadline - self.now(), 0)
        if concurrent.futures.wait(futures, wait_seconds).not_done:
            return
        self._building.difference_update(futures)
        built = [
            (candidate, self._named(candidate, future.result()))
            for candidate, future in zip(inputs, futures, strict=True)
        ]
        self._build_seconds.extend(
            build.time_cost for _, build in built if build.filename and not build.cached
        )
        # Each program is timed once; the configurations that share it share its result.
        firsts: dict[object, tuple[MeasureInput, BuildResult]] = {}
        for entry in built:
            if (program := entry[1].recipe.get("program")) not in self._by_program:
                firsts.setdefault(program or config_key(entry[0].config), entry)
        timed = list(firsts.values())
        for index, result in self._runner.stream([each for each, _ in timed], [build for _, build in timed]):
            yield self._record(*timed[index], result)
            # With several devices, stopping here would throw away measurements that are under way.
            if self.now() >= deadline and self._runner.n_parallel == 1:
                return
        for candidate, build in built:
            if (candidate, build) not in timed:
                yield self._record(candidate, build, self._shared_result(candidate, build))

    def _shared_result(self, candidate: MeasureInput, build: BuildResult) -> MeasureResult:
        twin = self._by_program.get(build.recipe["program"]) or self._runner.run([candidate], [build])[0]
        return msgspec.structs.replace(
            twin, all_cost=build.time_cost, build_seconds=build.time_cost, timestamp=time.time()
        )

    def _named(self, candidate: MeasureInput, build: BuildResult) -> BuildResult:
        """The build, with its program's name in the recipe."""
        try:
            program = blob_name(Path(build.filename or "").read_bytes())
        except OSError:
            return build
        knobs = candidate.config if self._task.info.kind == "python" else None
        return msgspec.structs.replace(build, recipe={**build.recipe, "program": fingerprint(program, knobs)})

    def _record(self, candidate: MeasureInput, build: BuildResult, result: MeasureResult) -> Outcome:
        self._journal.append(candidate, result, build, self._model.score_when_chosen(candidate.config))
        if build.cached:  # The model would learn that this candidate is free to build.
            result = msgspec.structs.replace(result, build_seconds=0.0)
        return self._remember(Outcome(candidate.config, result, build.recipe.get("program", "")))

    def _remember(self, outcome: Outcome) -> Outcome:
        if outcome.program and not outcome.result.farm_fault:
            self._by_program[outcome.program] = outcome.result
            if len(self._by_program) > _REMEMBERED_PROGRAMS:
                self._by_program.popitem(last=False)
        return outcome
