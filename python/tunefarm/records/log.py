"""The log: an append-only file of typed lines, and the same view of other tools' logs."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol, Self

import msgspec

from tunefarm.records import codec, naming, queries
from tunefarm.records.appender import Appender
from tunefarm.records.lines import Confirmation, FarmFault, Line, Trial, WorkloadInfo, trial_id
from tunefarm.records.naming import Target
from tunefarm.records.queries import Best, FailureGroup, Summary
from tunefarm.records.reader import Reader
from tunefarm.records.results import BuildResult, Config, MeasureResult
from tunefarm.records.source import Damage, Source
from tunefarm.support.errors import InputError

__all__ = ["Best", "FailureGroup", "Log", "Summary"]


class Candidate(Protocol):
    """What the log needs of a MeasureInput."""

    @property
    def info(self) -> WorkloadInfo: ...

    @property
    def config(self) -> Config: ...


class Log:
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
        self._warned: set[str] = set()

    def __repr__(self) -> str:
        return f"Log({str(self.path)!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Flushes what was written to the disk itself. Other processes see each line as it is written."""
        self._appender.sync()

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
        info, config = measure_input.info, codec.as_stored(measure_input.config)
        if not self._appender.has_workload(info.key):
            self.write(info)
        if result.farm_fault:
            return self.write(
                FarmFault(
                    workload=info.key,
                    config=config,
                    message=result.error_msg,
                    cause=result.cause,
                    device=result.device,
                    run=run,
                )
            )
        if result.ok and result.costs and result.seconds is None:  # From a runner of the user's own.
            result = msgspec.structs.replace(result, seconds=sum(result.costs) / len(result.costs))
        return self.write(
            Trial(
                id=trial_id(info.key, config),
                workload=info.key,
                config=config,
                result=result,
                run=run,
                recipe=build.recipe if build else {},
                predicted=predicted,
            )
        )

    def new_lines(self) -> list[Line]:
        """Every line at the first call; after that, what other writers have added since the last."""
        return self._appender.new_lines()

    def lines(self) -> Iterator[Line]:
        return (line for _, line in self.numbered_lines())

    def numbered_lines(self) -> Iterator[tuple[int, Line]]:
        """Each line with the place in the file, counted from 1, that it came from."""
        return self._reader().lines()

    def trials(self, workload: str | None = None, target: Target | None = None) -> Iterator[Trial]:
        wanted: dict[str, bool] = {}
        for line in self.lines():
            if isinstance(line, WorkloadInfo):
                wanted[line.key] = naming.matches(line, workload, target)
            elif isinstance(line, Trial):
                if line.workload not in wanted:
                    stand_in = naming.unknown_workload(line.workload)
                    wanted[line.workload] = naming.matches(stand_in, workload, target)
                if wanted[line.workload]:
                    yield line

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
        """The workload's latest confirmation."""
        latest = None
        for batch in self._reader().brief_batches():
            for line in batch:
                if isinstance(line, Confirmation) and line.workload == workload_key:
                    latest = line
        return latest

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
