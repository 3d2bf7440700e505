"""A study's use of the pipeline: it hands over candidates, logs the results and tells its listener."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Annotated, Any, TypeVar

import msgspec

from tunefarm.builder.base import DEFAULT_TIMEOUT_SECONDS as BUILD_TIMEOUT_SECONDS
from tunefarm.builder.local import LocalBuilder
from tunefarm.device.cores import physical_cores, usable_cores
from tunefarm.device.meters.callgrind import Counts
from tunefarm.device.meters.instructions import countable_cpu
from tunefarm.kernels.task import Job, MeasureInput
from tunefarm.pool import Scratch
from tunefarm.pool.stateful import EnvironmentInfo
from tunefarm.protocol.description import describe
from tunefarm.protocol.requests import Meter
from tunefarm.records import codec
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.lines import Trial, WorkloadInfo, fingerprint
from tunefarm.records.results import Config, MeasureResult
from tunefarm.runner.base import Runner
from tunefarm.runner.local import LocalTransport
from tunefarm.session.journal import LogLike
from tunefarm.session.pipeline import Pipeline
from tunefarm.studies.candidates import CompiledCandidate, StudyCandidate, code_job, successful
from tunefarm.support.errors import InputError, SetupError, require_positive
from tunefarm.support.options import Flag, path_flag
from tunefarm.timing import rules
from tunefarm.timing.subject import Timing

Listener = Callable[[dict[str, Any]], None]
DEFAULT_TIMEOUT_SECONDS = 60.0
T = TypeVar("T")
StudyTimeout = Annotated[float, Flag("Seconds allowed for a set-up or a sample.")]
StudyLog = Annotated[LogLike | None, path_flag("Append every measurement to this log.")]


class Study(contextlib.ExitStack):
    def __init__(
        self,
        command: str,
        runner: Runner | None,
        log: LogLike | None,
        on_event: Listener | None,
        timeout: float,
        cores: Sequence[int] | None = None,
        memory_limit_bytes: int | None = None,
    ) -> None:
        super().__init__()
        require_positive(timeout=timeout)
        if runner and cores:
            raise InputError("cores= is for the default runner. Give the cores to your own runner instead.")
        self._on_event, self._cores = on_event, cores
        self._timing = Timing(timeout=float(timeout), memory_limit_bytes=memory_limit_bytes)
        self._trials = itertools.count()
        self._probes: dict[str, Any] = {}
        lanes = len(physical_cores(cores or usable_cores()))
        self.runner = runner or self.enter_context(LocalTransport(cores=cores, n_parallel=lanes))
        self._build_timeout = max(timeout, BUILD_TIMEOUT_SECONDS)
        builder = self.enter_context(LocalBuilder(self._build_timeout, cores=cores)) if cores else None
        self.pipeline = self.enter_context(
            Pipeline(command, log, builder, self.runner, build_timeout=self._build_timeout)
        )
        self.id = self.pipeline.journal.run.id

    def begin(self, **settings: Any) -> None:
        journal, settings = (
            self.pipeline.journal,
            codec.as_stored({**settings, "timeout": self._timing.timeout}),
        )
        here = {**journal.run.environment, **msgspec.to_builtins(describe(self._cores or usable_cores()))}
        journal.run = msgspec.structs.replace(journal.run, settings=settings, environment=here)
        journal.open()
        self.emit("start", command=journal.run.command, run=self.id, settings=settings)

    def emit(self, kind: str, **fields: Any) -> None:
        if self._on_event:
            self._on_event({"event": kind, **msgspec.to_builtins(fields)})

    def record(self, candidate: StudyCandidate, result: MeasureResult, **recipe: Any) -> None:
        result = msgspec.structs.replace(result, environment=candidate.environment.fingerprint)
        self.log_trial(candidate.info, candidate.knobs, result, **recipe)

    def log_trial(self, info: WorkloadInfo, knobs: Config, result: MeasureResult, **recipe: Any) -> None:
        """Its id is its own, since a study measures one candidate many times."""
        identity, config = fingerprint(self.id, next(self._trials)), codec.as_stored(knobs)
        trial = Trial(
            id=identity, workload=info.key, config=config, result=result, run=self.id, recipe=recipe
        )
        self.pipeline.journal.write(info, trial)

    def probe(self, place: dict[str, Any], threads: int, meter: Meter = "environment") -> Any:
        """Asks the device about the interpreter that `place` names, or for its valgrind."""
        if (key := fingerprint(place, threads, meter)) not in self._probes:
            try:
                self._probes[key] = self.runner.read(code_job(place, threads), meter, self._timing)
            except CandidateFailure as failure:
                raise SetupError(str(failure)) from None
        return self._probes[key]

    def environment(self, place: dict[str, Any], threads: int) -> EnvironmentInfo:
        return msgspec.convert(self.probe(place, threads), EnvironmentInfo)

    def meet(
        self,
        candidates: Sequence[StudyCandidate],
        seconds: float = rules.MEETING_SECONDS,
        anchored: bool = False,
        **extras: Any,
    ) -> dict[int, MeasureResult]:
        """Results by index, or only that of one that failed. Python code is checked until it has passed.

        If `anchored`, the first stays loaded for the next meeting, and only its answer is checked.
        """
        jobs = []
        for index, candidate in enumerate(candidates):
            try:
                jobs.append(candidate.job(check=index == 0 if anchored else not candidate.checked, **extras))
            except CandidateFailure as failure:
                return {index: failure.result()}
        met = self.runner.compare(jobs, self._timing, seconds, keep_first=anchored)
        for index, description in met.descriptions.items():
            candidates[index].learn(description)
        for index, result in met.results.items():
            candidates[index].checked |= result.checked
            if result.checked and not anchored and (wrong := self._deep_check(candidates[index])):
                return {index: wrong}
        return {
            index: msgspec.structs.replace(
                result, checked=result.ok and candidates[index].checked, caveats=candidates[index].caveats
            )
            for index, result in met.results.items()
        }

    def _deep_check(self, candidate: StudyCandidate) -> MeasureResult | None:
        """Once for each candidate. Gives its failure, if any."""
        if candidate.to_examine is None or (job := candidate.to_examine()) is None:
            return None
        verdict = self.pipeline.examiner.check(job, self._timing)
        if verdict.failure is None:
            candidate.to_examine, candidate.caveats = None, verdict.caveats
        return verdict.failure

    def read(self, candidate: StudyCandidate, meter: Meter) -> Any:
        """Raises CandidateFailure if the candidate fails."""
        return self.runner.read(candidate.job(), meter, self._timing)

    def compile_seconds(self, candidate: StudyCandidate) -> float:
        """With empty caches."""
        if not isinstance(candidate, CompiledCandidate):
            return float(self.runner.read(candidate.job(script=None), "compile", self._timing))
        with (
            Scratch() as empty,
            LocalBuilder(self._build_timeout, 1, cores=self._cores, cache_dir=empty.path) as cold,
        ):
            return successful(cold.build([candidate.input])[0]).time_cost

    def instructions(self, candidate: StudyCandidate) -> Counts:
        """A compiled kernel is counted on one thread, and built for a CPU that valgrind can run."""
        return dict(self.runner.read(self._countable(candidate), "instructions", self._timing))

    def _countable(self, candidate: StudyCandidate) -> Job:
        if not isinstance(candidate, CompiledCandidate):
            return candidate.job()
        target, cpu = candidate.info.target, countable_cpu(candidate.input.task.problem.cpu_features)
        if not cpu and candidate.threads == 1:
            return candidate.job()
        if cpu:
            target = {**{key: target[key] for key in target if key != "mattr"}, "mcpu": cpu}
        task = self.pipeline.load(candidate.source, candidate.info.sizes, target, threads=1)
        countable = MeasureInput(task, candidate.knobs)
        return countable.job(successful(self.pipeline.builder.build([countable])[0]))

    @contextlib.contextmanager
    def side_by_side(self, calls: Sequence[Callable[[], T]]) -> Iterator[list[Future[T]]]:
        """Runs as many at once as the runner can serve. Leaving the block stops those that remain."""
        with ThreadPoolExecutor(self.runner.n_parallel) as threads:
            futures = [threads.submit(call) for call in calls]
            try:
                yield futures
            finally:
                started = [future for future in futures if not future.cancel()]
                while wait(started, 0.05).not_done:  # A late request starts a closed runner again.
                    self.runner.close()
