"""The log: an append-only file of typed lines, and the same view of other tools' logs."""

import itertools
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol, TypedDict, Unpack

import msgspec

from tunefarm.records import codec, naming, queries
from tunefarm.records.appender import Appender
from tunefarm.records.code import has_code
from tunefarm.records.failures import stress_failure
from tunefarm.records.lines import Confirmation, FarmFault, Line, Revision, Trial, WorkloadInfo, trial_id
from tunefarm.records.naming import Target
from tunefarm.records.objective import FASTEST, Objective
from tunefarm.records.pareto import unmet_limits
from tunefarm.records.queries import Best, FailureGroup, Summary
from tunefarm.records.reader import Reader
from tunefarm.records.results import BuildResult, Config, MeasureResult
from tunefarm.records.source import Damage, Source
from tunefarm.support.closing import Closable
from tunefarm.support.errors import InputError

__all__ = ["Best", "FailureGroup", "Log", "Summary"]

_open_logs: "weakref.WeakSet[Log]" = weakref.WeakSet()


class Choice(TypedDict, total=False):
    """Which of a log's winners is meant. By default, the best by the objective of the latest run."""

    key: str | None  # The farm key of the devices that measured it.
    objective: str | None
    limits: Sequence[str]


class Loggable(Protocol):
    """What the log needs of a MeasureInput."""

    @property
    def info(self) -> WorkloadInfo: ...

    @property
    def config(self) -> Config: ...


def as_trial(
    key: str,
    candidate: Loggable,
    result: MeasureResult,
    build: BuildResult | None,
    run: str,
    predicted: float | None,
) -> Trial:
    config = codec.as_stored(candidate.config)
    if result.ok and result.costs and result.seconds is None:  # From a runner of the user's own.
        result = msgspec.structs.replace(result, seconds=sum(result.costs) / len(result.costs))
    return Trial(
        version=2 if has_code(config) else 1,
        id=trial_id(key, config),
        workload=key,
        config=config,
        result=result,
        run=run,
        recipe={**(build.recipe if build else {}), **getattr(candidate, "recipe", {})},
        predicted=predicted,
    )


def line_for(trial: Trial) -> Trial | FarmFault:
    """An attempt that says nothing about its candidate is not logged as a trial."""
    result = trial.result
    if not result.farm_fault:
        return trial
    return FarmFault(
        workload=trial.workload,
        config=trial.config,
        message=result.error_msg,
        cause=result.cause,
        device=result.device,
        devices_lost=result.devices_lost,
        run=trial.run,
    )


def revision_for(trial: Trial) -> Revision:
    """For a candidate that has been measured again."""
    return Revision(
        workload=trial.workload, trial=trial.id, result=trial.result, run=trial.run, recipe=trial.recipe
    )


class Log(Closable):
    """A tuning log in any known format; only ours can be added to. "-" is standard input.

    Reading never creates the file. A damaged line is skipped and reported to the "tunefarm" logger, or with
    `strict` raises InputError. A `workload` argument is a key or a name; a `target` is a kind such as
    "cuda", an option string or a dict, and matches a target that has all the options given.
    """

    def __init__(self, path: str | os.PathLike[str], *, strict: bool = False) -> None:
        self.path = Path(path)
        self._strict = strict
        self._source = Source(self.path)
        self._appender = Appender(self.path)
        _open_logs.add(self)
        self._warned: set[str] = set()

    def __repr__(self) -> str:
        return f"Log({str(self.path)!r})"

    def close(self) -> None:
        """Flushes what was written to the disk itself. Other processes see each line as it is written."""
        self._appender.sync()
        _open_logs.discard(self)

    def open_for_writing(self) -> None:
        """Creates the file, or checks that it can be added to, before any work is spent."""
        self._appender.open()

    def write(self, line: Line) -> bool:
        """Appends one line. False if the file already holds that trial or workload."""
        return self._appender.write(line)

    def append(
        self,
        measure_input: Loggable,
        result: MeasureResult,
        *,
        build: BuildResult | None = None,
        run: str = "",
        predicted: float | None = None,
    ) -> bool:
        """Records a measurement. False if the candidate already has its record."""
        measure_input = getattr(measure_input, "entered_as", {}).get(result.device, measure_input)
        if not self._appender.has_workload(key := measure_input.info.key):
            self.write(measure_input.info)
        return self.write(line_for(as_trial(key, measure_input, result, build, run, predicted)))

    def new_lines(self) -> list[Line]:
        """Every line at the first call; after that, what other writers have added since the last."""
        return list(self._appender.new_lines())

    def stream_new_lines(self) -> Iterator[Line]:
        """As `new_lines`, one at a time. Read it to its end, or the rest is lost."""
        return self._appender.new_lines()

    def lines(self) -> Iterator[Line]:
        return (line for _, line in self.numbered_lines())

    def numbered_lines(self) -> Iterator[tuple[int, Line]]:
        """Each line with the place in the file, counted from 1, that it came from."""
        return self._reader().lines()

    def trials(self, workload: str | None = None, target: Target | None = None) -> Iterator[Trial]:
        return (line for line in queries.select(self.lines(), workload, target) if isinstance(line, Trial))

    def workloads(self) -> list[WorkloadInfo]:
        infos: dict[str, WorkloadInfo] = {}
        for batch in self._reader().brief_batches():
            for line in batch:
                if isinstance(line, WorkloadInfo):
                    infos[line.key] = line
        return list(infos.values())

    def check_choice(
        self, workload: str | None = None, target: Target | None = None, key: str | None = None
    ) -> None:
        """Raises InputError, with what the log does hold, if no workload matches."""
        if workload is None and target is None and key is None:
            return
        infos = self.workloads()
        if not any(naming.matches(info, workload, target, key) for info in infos):
            asked = ("" if workload is None else f" {workload!r}") + (f" for {target!r}" if target else "")
            asked += f" under the farm key {key!r}" if key else ""
            raise InputError(
                f"{self._source.name} has no workload{asked}. Choose by key, name or target from:"
                f"{naming.listing(infos)}"
            )

    def confirmation(self, workload_key: str) -> Confirmation | None:
        """The workload's confirmation that stands."""
        lines = itertools.chain.from_iterable(self._reader().brief_batches())
        return queries.standing_confirmations(lines).get(workload_key)

    def best(
        self, workload: str | None = None, target: Target | None = None, **choice: Unpack[Choice]
    ) -> Best | None:
        """The confirmed winner, else the fastest trial. None if nothing that matches has succeeded."""
        return next(iter(self.top(1, workload, target, **choice)), None)

    def top(
        self, k: int, workload: str | None = None, target: Target | None = None, **choice: Unpack[Choice]
    ) -> list[Best]:
        """The best `k` of one workload: confirmed finalists in their order, then the fastest others."""
        ranking = self._rank(k, workload, target, **choice)
        if len(ranking := naming.for_this_machine(ranking, lambda each: each[0])) > 1:
            raise InputError(
                f"{self._source.name} has {len(ranking)} workloads that match. Choose one by its key, "
                f"name, target or farm key:{naming.listing(info for info, _ in ranking)}"
            )
        return ranking[0][1] if ranking else []

    def winners(
        self, workload: str | None = None, target: Target | None = None, k: int = 1, **choice: Unpack[Choice]
    ) -> list[Best]:
        """The best `k` of every workload that matches."""
        return [best for _, top in self._rank(k, workload, target, **choice) for best in top]

    def why_no_winner(
        self, workload: str | None = None, target: Target | None = None, **choice: Unpack[Choice]
    ) -> str:
        infos = [
            each for each in self.workloads() if naming.matches(each, workload, target, choice.get("key"))
        ]
        asked = Objective.parse(choice.get("objective"), choice.get("limits", ()))
        objective = infos[0].objective if infos and asked == FASTEST else asked
        return (
            stress_failure(self.trials(workload, target))
            or unmet_limits(self.trials(workload, target), objective)
            or "The range has no choice of kernels yet. Run the same tune command again."
            * any(each.ranges for each in infos)
            or f"No trial in {self.path} succeeded with a time. `tunefarm log failures` says why."
        )

    def summary(self) -> Summary:
        return queries.summarise(self._reader())

    def failures(self, workload: str | None = None, target: Target | None = None) -> list[FailureGroup]:
        """Failed trials grouped by cause, the commonest first."""
        return queries.group_failures(self.trials(workload, target))

    def _reader(self) -> Reader:
        return Reader(self._source, Damage(self._strict, self._warned), may_be_empty=self._appender.opened)

    def _rank(
        self,
        k: int,
        workload: str | None,
        target: Target | None,
        key: str | None = None,
        objective: str | None = None,
        limits: Sequence[str] = (),
    ) -> list[tuple[WorkloadInfo, list[Best]]]:
        if k < 1:
            raise InputError(f"Cannot list the top {k}. Ask for 1 or more.")
        asked = Objective.parse(objective, limits) if objective or limits else None
        ranking = queries.rank(
            self.numbered_lines, k, lambda info: naming.matches(info, workload, target, key), asked
        )
        exact = [entry for entry in ranking if workload in (entry[0].key, entry[0].name)]
        named = [entry for entry in ranking if workload in (entry[0].key, naming.label(entry[0]))]
        return named or [entry for entry in exact or ranking if not entry[0].is_part_of_range]


def open_logs() -> list[Path]:
    """The files of the logs that this process has open.

    A user's own loop gives its runner and its log no link, yet a resumed loop must race the earlier best.
    """
    return sorted({log.path for log in list(_open_logs) if log.path.is_file()})
