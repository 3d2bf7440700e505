"""Takes TVM's batches through a session for each task, and gives TVM the times to keep."""

import logging
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tunefarm.checking.arguments import Blobs
from tunefarm.kernels.task import Job
from tunefarm.metaschedule import scale
from tunefarm.metaschedule.artifact import Note
from tunefarm.metaschedule.candidates import Batch, config_and_recipe
from tunefarm.metaschedule.references import References
from tunefarm.protocol.requests import Problem
from tunefarm.records.leaderboard import FINALISTS, Place
from tunefarm.records.lines import Trial, WorkloadInfo
from tunefarm.records.results import BuildResult, Config, MeasureResult
from tunefarm.session.pipeline import Pipeline
from tunefarm.session.session import Session

_FAILURES_WORTH_A_WARNING = 4

Report = Callable[[int, list[float] | MeasureResult], None]  # A position, then its times or its failure.
_logger = logging.getLogger("tunefarm")


@dataclass
class _Built:
    """A candidate that TVM has had built."""

    info: WorkloadInfo
    config: Config
    order: BuildResult
    case: tuple[Problem, Blobs] | None = None
    note: Note | None = None
    kept: Job | None = None  # TVM removes a batch's artifacts, and a champion must outlast them.

    def job(self, build: BuildResult) -> Job:
        assert self.case and self.note
        return self.kept or self.note.interface.job(*self.case, Path(build.filename or ""), build.time_cost)


@dataclass
class _Task:
    session: Session
    problem: tuple[Problem, Blobs] | None = None
    champion: Trial | None = None  # The winner of the earlier batches.
    reported: dict[str, float] = field(default_factory=dict)  # Times as TVM was told them, by trial.


class BatchMeasurer:
    def __init__(self, pipeline: Pipeline, references: References) -> None:
        self.pipeline, self._references = pipeline, references
        self._tasks: dict[str, _Task] = {}
        pipeline.journal.open()

    def measure(self, batch: Batch, tasks: int, report: Report) -> None:
        """Reports a failure at once, and an adaptive time once the batch's finalists have met."""
        info = batch.info
        task = self._tasks[info.key] = self._tasks.get(info.key) or _Task(Session.on(self.pipeline, info))
        for trace, build in batch.failed_builds:
            config, recipe = config_and_recipe(trace)
            task.session.measuring.submit(
                _Built(info, config, msgspec.structs.replace(build, recipe=recipe))
            ).result()
        if not batch.candidates:
            return
        task.problem = task.problem or self._references.problem(batch, tasks)
        positions: dict[Future[Trial], list[int]] = defaultdict(list)  # TVM may send one candidate twice.
        built: dict[Future[Trial], _Built] = {}
        for each in batch.candidates:
            config, recipe = config_and_recipe(each.trace, each.artifact)
            build = BuildResult(filename=str(each.artifact), time_cost=each.note.build_seconds, recipe=recipe)
            candidate = _Built(info, config, build, task.problem, each.note)
            built.setdefault(future := task.session.measuring.submit(candidate), candidate)
            positions[future].append(each.position)
        timed: dict[int, Trial] = {}
        failures = []
        for future, shared in positions.items():
            result = (trial := future.result()).result
            for position in shared:
                if result.seconds is None or not result.ok:
                    failures.append(result)
                    report(position, result)
                elif self.pipeline.runner.timing.adaptive:
                    timed[position] = trial
                else:
                    report(position, list(result.costs))
        if timed:
            _confirm(task, {trial.id: trial for trial in timed.values()})
        for future, candidate in built.items():
            if task.champion and future.result().id == task.champion.id:
                candidate.kept = candidate.job(candidate.order)
        for position, trial in timed.items():
            result = task.session.trials[trial.id].result  # It may have failed in the paired rounds.
            report(position, [task.reported[trial.id]] if result.ok else result)
        # TVM would only put these in a file, and go on.
        if len(failures) == len(batch.candidates) >= _FAILURES_WORTH_A_WARNING:
            example = failures[0].error_msg
            _logger.warning(
                "All %d candidates of %r failed. The first: %s", len(failures), info.name, example
            )


def _confirm(task: _Task, batch: dict[str, Trial]) -> None:
    """Only this batch and the champion meet, since TVM cannot be told anew of an earlier candidate."""
    session, champion = task.session, task.champion
    new = {identity: trial for identity, trial in batch.items() if identity not in task.reported}
    met: dict[str, Place] = {}
    if finalists := [each for each in session.board.finalists if each.id in new]:
        session.confirm([*finalists, *filter(None, [champion])])
        met = {each.trial.id: each for each in session.board.ranking(2 * FINALISTS) if each.confirmed}
    if (winner := session.board.winner) is None:
        return
    first = {identity: trial.result.seconds or 0.0 for identity, trial in new.items()}
    fresh = {identity: place.seconds for identity, place in met.items()}
    earlier = (champion.id, task.reported[champion.id]) if champion else None
    tied = bool(champion and champion.id in met and met[champion.id].tied)
    task.reported |= scale.on_one_scale(first, fresh, winner.trial.id, earlier, champion_tied=tied)
    task.champion = winner.trial
    session.measuring.race_against(winner.trial, task.reported[winner.trial.id])
