"""The log: an append-only file of typed lines, and the same view of other tools' logs."""

import contextlib
import itertools
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import msgspec

from tunefarm.records import codec, naming, queries
from tunefarm.records.appender import Appender
from tunefarm.records.code import has_code
from tunefarm.records.leaderboard import Leaderboard
from tunefarm.records.lines import Confirmation, FarmFault, Line, Revision, Trial, WorkloadInfo, trial_id
from tunefarm.records.naming import Target
from tunefarm.records.queries import Best, FailureGroup, Summary
from tunefarm.records.reader import Reader
from tunefarm.records.results import BuildResult, Config, MeasureResult
from tunefarm.records.source import Damage, Source
from tunefarm.records.status import Cause
from tunefarm.support.closing import Closable
from tunefarm.support.errors import InputError

__all__ = ["Best", "FailureGroup", "Log", "Summary"]

_open_logs: "weakref.WeakSet[Log]" = weakref.WeakSet()


class Candidate(Protocol):
    """What the log needs of a MeasureInput."""

    @property
    def info(self) -> WorkloadInfo: ...

    @property
    def config(self) -> Config: ...


def as_trial(
    candidate: Candidate, result: MeasureResult, build: BuildResult | None, run: str, predicted: float | None
) -> Trial:
    key, config = candidate.info.key, codec.as_stored(candidate.config)
    if result.ok and result.costs and result.seconds is None:  # From a runner of the user's own.
        result = msgspec.structs.replace(result, seconds=sum(result.costs) / len(result.costs))
    return Trial(
        version=2 if has_code(config) else 1,  # Release 0.1 would take it for the workload's own kernel.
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


def note_devices_lost(fault: FarmFault, by_trial: dict[str, int]) -> None:
    count = fault.devices_lost
    if count is None and fault.cause == Cause.DEVICE_LOST and fault.device:
        count = 2  # Release 0.1 gave no count, and as a rule gave up at the second loss.
    if count:
        identity = trial_id(fault.workload, fault.config)
        by_trial[identity] = max(count, by_trial.get(identity, 0))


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
        measure_input: Candidate,
        result: MeasureResult,
        *,
        build: BuildResult | None = None,
        run: str = "",
        predicted: float | None = None,
    ) -> bool:
        """Records a measurement. False if the candidate already has its record."""
        measure_input = getattr(measure_input, "entered_as", None) or measure_input
        if not self._appender.has_workload(measure_input.info.key):
            self.write(measure_input.info)
        return self.write(line_for(as_trial(measure_input, result, build, run, predicted)))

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
                    infos.setdefault(line.key, line)
        return list(infos.values())

    def check_choice(self, workload: str | None = None, target: Target | None = None) -> None:
        """Raises InputError, with what the log does hold, if no workload matches."""
        if workload is None and target is None:
            return
        infos = self.workloads()
        if not any(naming.matches(info, workload, target) for info in infos):
            asked = ("" if workload is None else f" {workload!r}") + (f" for {target!r}" if target else "")
            raise InputError(
                f"{self._source.name} has no workload{asked}. Choose by key, name or target from:"
                f"{naming.listing(infos)}"
            )

    def confirmation(self, workload_key: str) -> Confirmation | None:
        """The workload's confirmation that stands."""
        lines = itertools.chain.from_iterable(self._reader().brief_batches())
        return queries.standing_confirmations(lines).get(workload_key)

    def best(self, workload: str | None = None, target: Target | None = None) -> Best | None:
        """The confirmed winner, else the fastest trial. None if nothing that matches has succeeded."""
        return next(iter(self.top(1, workload, target)), None)

    def top(self, k: int, workload: str | None = None, target: Target | None = None) -> list[Best]:
        """The best `k` of one workload: confirmed finalists in their order, then the fastest others."""
        ranking = self._rank(k, workload, target)
        if len(ranking) > 1:
            raise InputError(
                f"{self._source.name} has {len(ranking)} workloads that match. Choose one by its key, "
                f"name or target:{naming.listing(info for info, _ in ranking)}"
            )
        return ranking[0][1] if ranking else []

    def winners(self, workload: str | None = None, target: Target | None = None, k: int = 1) -> list[Best]:
        """The best `k` of every workload that matches."""
        return [best for _, top in self._rank(k, workload, target) for best in top]

    def summary(self) -> Summary:
        return queries.summarise(self._reader())

    def failures(self, workload: str | None = None, target: Target | None = None) -> list[FailureGroup]:
        """Failed trials grouped by cause, the commonest first."""
        return queries.group_failures(self.trials(workload, target))

    def _reader(self) -> Reader:
        return Reader(self._source, Damage(self._strict, self._warned), may_be_empty=self._appender.opened)

    def _rank(
        self, k: int, workload: str | None, target: Target | None
    ) -> list[tuple[WorkloadInfo, list[Best]]]:
        if k < 1:
            raise InputError(f"Cannot list the top {k}. Ask for 1 or more.")
        ranking = queries.rank(self.numbered_lines, k, lambda info: naming.matches(info, workload, target))
        exact = [entry for entry in ranking if workload in (entry[0].key, entry[0].name)]
        return exact or ranking


def logged_incumbent(workload_key: str) -> Trial | None:
    """The workload's incumbent in a log that this process has open.

    A user's own loop gives its runner and its log no link, yet a resumed loop must race the earlier best.
    """
    for path in sorted({log.path for log in list(_open_logs) if log.path.is_file()}):
        board = Leaderboard(1)
        with contextlib.suppress(InputError):  # Empty, or not a log: its own reader will say so.
            for trial in Log(path).trials(workload_key):
                board.tell(trial)
        if board.incumbent:
            return board.incumbent
    return None


def logged_devices_lost(workload_key: str) -> dict[str, int]:
    """By trial id, from the logs that this process has open."""
    by_trial: dict[str, int] = {}
    for path in {log.path for log in list(_open_logs) if log.path.is_file()}:
        with contextlib.suppress(InputError):
            for line in itertools.chain.from_iterable(Log(path)._reader().brief_batches()):
                if isinstance(line, FarmFault) and line.workload == workload_key:
                    note_devices_lost(line, by_trial)
    return by_trial
