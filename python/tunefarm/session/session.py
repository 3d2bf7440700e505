"""The Session: candidates of one workload go in, and trials and a winner come out."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from tunefarm.builder.base import Builder
from tunefarm.kernels.candidates import given
from tunefarm.kernels.spec import WorkloadLike
from tunefarm.kernels.task import Task
from tunefarm.records.code import code_in
from tunefarm.records.leaderboard import Place
from tunefarm.records.lines import Trial, WorkloadInfo
from tunefarm.records.results import Config
from tunefarm.runner.base import Runner
from tunefarm.session.confirming import Confirming
from tunefarm.session.first_reference import with_first_as_reference
from tunefarm.session.journal import LogLike
from tunefarm.session.ledger import Ledger
from tunefarm.session.measuring import Measuring
from tunefarm.session.pipeline import Pipeline
from tunefarm.session.private import keep_workload
from tunefarm.support.errors import InputError
from tunefarm.support.options import (
    BuildTimeout,
    Cold,
    Limits,
    ObjectiveName,
    RunTimeout,
    Sizes,
    Target,
    Threads,
    Trust,
    path_flag,
)


@dataclass(frozen=True)
class Winner:
    config: Config
    seconds: float
    interval: tuple[float, float]
    checked: bool  # It passed the deep check against a reference.
    confirmed: bool  # Its time comes from fresh paired rounds.
    tied: list[Config]  # Finalists that could not be told apart from it.
    caveats: tuple[str, ...] = ()  # Limits that the deep check found, or why it is not called checked.
    id: str = ""  # Its trial's.
    name: str = ""
    source: str | None = field(default=None, repr=False)  # If it brought its own.
    metrics: dict[str, float] = field(default_factory=dict)  # The workload's own, and "seconds".


class Session:
    """Builds, checks, races and logs one workload's candidates. Any thread may use it.

    It resumes from `log`. The workload's own kernel takes part in every confirmation.
    A builder or runner that it is given stays the caller's to close. Code in the log that this user has not
    measured is run only with `trust`.
    """

    def __init__(
        self,
        workload: WorkloadLike | Task,
        log: Annotated[LogLike | None, path_flag("Keep the trials here; resumed if it exists.")] = None,
        sizes: Sizes = None,
        target: Target = None,
        threads: Threads = None,
        cold: Cold = False,
        builder: Builder | None = None,
        runner: Runner | None = None,
        *,
        build_timeout: BuildTimeout = None,
        run_timeout: RunTimeout = None,
        trust: Trust = False,
        objective: ObjectiveName = None,
        limits: Limits = (),
    ) -> None:
        if isinstance(workload, Task) and (sizes or target or threads):
            raise InputError("A Task has its sizes, target and threads already. Give them to load_task.")
        cold = cold or (isinstance(workload, Task) and workload.info.cold)
        with contextlib.ExitStack() as stack:
            pipeline = Pipeline(
                "session",
                log,
                builder,
                runner,
                cold=cold,
                build_timeout=build_timeout,
                run_timeout=run_timeout,
                trust=trust,
                objective=objective,
                limits=limits,
            )
            stack.enter_context(pipeline)
            task = workload if isinstance(workload, Task) else pipeline.load(workload, sizes, target, threads)
            self._join(pipeline, task, True)
            self.measuring.resume()
            self._owned = stack.pop_all()

    @classmethod
    def on(cls, pipeline: Pipeline, workload: Task | WorkloadInfo, takes_sources: bool = False) -> Self:
        """For tunefarm's own planners, whose sessions share a pipeline that they close themselves.

        Given only a WorkloadInfo, it knows just the candidates that `measuring` is handed.
        """
        session = cls.__new__(cls)
        session._join(pipeline, workload, takes_sources)
        return session

    def _join(self, pipeline: Pipeline, workload: Task | WorkloadInfo, takes_sources: bool) -> None:
        self.pipeline = pipeline
        self.task: Task | None = None
        pipeline.objective.require_known(workload.metrics if isinstance(workload, Task) else ())
        pipeline.journal.open()
        if isinstance(workload, Task):
            pipeline.threads = max(pipeline.threads, workload.problem.threads)
            self.info = pipeline.place(workload.info, workload.former_key)
            self.task = dataclasses.replace(workload, info=self.info)
            keep_workload(self.task)
            if takes_sources or workload.space.size > 1 or workload.problem.command:
                self.task = with_first_as_reference(self.task, pipeline)
        else:
            self.info = pipeline.place(workload)
        self._ledger = Ledger(pipeline.journal, self.info, resumes=self.task is not None)
        self.board, self.trials = self._ledger.board, self._ledger.trials
        self.measuring = Measuring(pipeline, self._ledger, self.task)
        self.measuring.vet_leaders()
        self._confirming = Confirming(self.measuring)
        self._owned = contextlib.ExitStack()

    def __repr__(self) -> str:
        return f"<Session of {self.info.name!r}, trials: {len(self.trials)}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Finishes what was submitted, unless an exception ends the block."""
        with contextlib.closing(self):
            if kind is None:
                self.measuring.wait()

    def close(self) -> None:
        """Gives up what is under way, and ends its processes. It may be repeated."""
        self._owned.close()

    def submit(
        self,
        config: Config | None = None,
        *,
        source: str | os.PathLike[str] | None = None,
        module: Any = None,
        name: str | None = None,
    ) -> "Future[Trial]":
        """Starts on knob values, a source (its text, or a Path) or a scheduled module.

        A candidate's failure is in its trial. One that has been measured before is answered from the log.
        """
        assert self.task is not None
        candidate = given(self.task, config, source, module, name)
        self._ledger.recall()
        return self.measuring.submit(candidate)

    def measure(
        self,
        config: Config | None = None,
        *,
        source: str | os.PathLike[str] | None = None,
        module: Any = None,
        name: str | None = None,
    ) -> Trial:
        """Submits, and waits for the trial."""
        return self.submit(config, source=source, module=module, name=name).result()

    def confirm(self, finalists: Sequence[Trial] | None = None) -> Winner | None:
        """Waits for what was submitted, then has the finalists meet in fresh paired rounds if need be."""
        self._confirming.confirm(finalists)
        return self.winner

    def untuned_seconds(self) -> float | None:
        """The time of the workload's own kernel; None if that fails."""
        return self._confirming.untuned_seconds()

    def ranking(self) -> list[Place]:
        """The leaders as they stand, the winner first. Trials that built the same program share a time."""
        with self._ledger.lock:
            self.measuring.vet_leaders()
            places = self.board.ranking(len(self.trials))
        by_program: dict[str, list[Place]] = {}
        for place in places:
            twins = by_program.setdefault(place.trial.recipe.get("program") or place.trial.id, [])
            tied = bool(twins) and (twins[0].tied or twins[0] is places[0])
            twins.append(dataclasses.replace(twins[0], trial=place.trial, tied=tied) if twins else place)
        return [place for twins in by_program.values() for place in twins]

    @property
    def winner(self) -> Winner | None:
        """The leader as it stands, with no further timing."""
        with self._ledger.lock:
            self.measuring.vet_leaders()
            places = self.board.ranking(len(self.trials))
        if not places:
            return None
        first, tied = places[0], [each.trial.config for each in places[1:] if each.tied]
        result, problem = first.trial.result, self.task.problem if self.task else None
        sealed = result.seal.startswith(f"{problem.basis}:") if problem else bool(result.seal)
        code = code_in(self._ledger.with_code(first.trial).recipe)
        return Winner(
            config=first.trial.config,
            seconds=first.seconds,
            interval=first.interval or (first.seconds, first.seconds),
            checked=result.checked and sealed,
            confirmed=first.confirmed,
            tied=tied * first.confirmed,
            caveats=(*result.caveats, *filter(None, [result.doubt]), *(problem.doubts if problem else ())),
            id=first.trial.id,
            name=first.trial.name,
            metrics=first.metrics,
            source=code.text if code and not code.is_module else None,
        )
