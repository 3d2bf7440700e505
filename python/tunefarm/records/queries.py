"""Questions put to a log. Each streams it, and keeps no more than its answer."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import msgspec

from tunefarm.records import naming
from tunefarm.records.leaderboard import FINALISTS, Leaderboard
from tunefarm.records.lines import Confirmation, FarmFault, Line, Revision, Run, Trial, WorkloadInfo
from tunefarm.records.objective import FASTEST, Objective
from tunefarm.records.reader import BriefTrial, Reader
from tunefarm.records.results import MeasureResult
from tunefarm.records.status import MeasureErrorNo


class Best(msgspec.Struct, frozen=True, kw_only=True):
    """A ranked trial. If `confirmed`, the time is from its paired rounds and not from its first timing."""

    trial: Trial
    workload: WorkloadInfo
    seconds: float
    interval: tuple[float, float] | None
    confirmed: bool
    tied: bool = False  # Could not be told apart from the winner.
    metrics: dict[str, float] = {}  # The workload's own, and "seconds".
    line: int = 0  # Where the trial is in its file, from 1.


class WorkloadSummary(msgspec.Struct, frozen=True, kw_only=True):
    key: str
    name: str
    sizes: dict[str, object]
    target: str
    records: int
    failures: int
    best_seconds: float | None
    confirmed: bool
    device: str = ""


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    format: str  # Several are joined by "+".
    records: int
    skipped: int  # Damaged lines.
    errors: dict[int, int]  # Records by error number; 0 is success.
    farm_faults: int
    workloads: list[WorkloadSummary]


class FailureGroup(msgspec.Struct, kw_only=True):
    """Failures with one error number, stage and cause, and the first of them as an example."""

    error_no: int
    error: str
    stage: str | None
    cause: str | None
    count: int = 0
    seconds_spent: float = 0.0
    example: Trial


class _Tally:
    __slots__ = ("board", "counts", "to_beat")

    def __init__(self) -> None:
        self.counts = [0] * len(MeasureErrorNo)
        self.board = Leaderboard(1)
        self.to_beat = math.inf  # No slower trial can change who leads, so the board is spared those.

    def enter(self, trial: BriefTrial | Trial) -> None:
        if isinstance(trial, BriefTrial):
            result = msgspec.convert(trial.result, MeasureResult, from_attributes=True)
            trial = Trial(id=trial.id, workload=trial.workload, config={}, result=result)
        self.board.tell(trial)
        self.to_beat = (self.board.incumbent and self.board.incumbent.result.seconds) or math.inf

    def best(self) -> tuple[float | None, bool]:
        """The winner's seconds, and whether they are confirmed. Its trial may have been passed over."""
        board = self.board
        if board.confirmation and not board.challenger:
            return board.confirmation.finalists[0].seconds, True
        return board.winner.seconds if board.winner else None, False


def summarise(reader: Reader) -> Summary:
    tallies: defaultdict[str, _Tally] = defaultdict(_Tally)
    infos: dict[str, WorkloadInfo] = {}
    farm_faults = 0
    for batch in reader.brief_batches():
        for line in batch:
            if isinstance(line, (BriefTrial, Trial)):
                result, tally = line.result, tallies[line.workload]
                tally.counts[result.error_no] += 1
                if result.seconds is not None and result.seconds < tally.to_beat:
                    tally.enter(line)
            elif isinstance(line, WorkloadInfo):
                infos[line.key] = line
                tallies.setdefault(line.key, _Tally())
            elif isinstance(line, FarmFault):
                farm_faults += 1
            elif isinstance(line, Confirmation | Revision):
                tallies[line.workload].board.tell(line)

    workloads = []
    for key, tally in tallies.items():
        info = infos.get(key) or naming.unknown_workload(key)
        best_seconds, confirmed = tally.best()
        workloads.append(
            WorkloadSummary(
                key=key,
                name=info.name,
                sizes=info.sizes,
                target=naming.target_text(info.target),
                records=sum(tally.counts),
                failures=sum(tally.counts[1:]),
                best_seconds=best_seconds,
                confirmed=confirmed,
                device=str(info.device or ""),
            )
        )
    totals = [sum(counts) for counts in zip(*(tally.counts for tally in tallies.values()), strict=True)]
    return Summary(
        format="+".join(reader.formats) or "tunefarm",
        records=sum(totals),
        skipped=reader.damage.skipped,
        errors={number: count for number, count in enumerate(totals) if count},
        farm_faults=farm_faults,
        workloads=workloads,
    )


def select(lines: Iterable[Line], workload: str | None, target: naming.Target | None) -> Iterator[Line]:
    """The lines of the workloads that match, and every run."""
    wanted: dict[str, bool] = {}
    for line in lines:
        key = line.key if isinstance(line, WorkloadInfo) else getattr(line, "workload", "")
        if isinstance(line, WorkloadInfo):
            wanted[key] = naming.matches(line, workload, target)
        elif key not in wanted:
            wanted[key] = naming.matches(naming.unknown_workload(key), workload, target)
        if wanted[key] or isinstance(line, Run):
            yield line


def standing_confirmations(lines: Iterable[object]) -> dict[str, Confirmation]:
    """By workload."""
    boards: defaultdict[str, Leaderboard] = defaultdict(Leaderboard)
    for line in lines:
        if isinstance(line, Confirmation | Revision):
            boards[line.workload].tell(line)
    return {key: board.confirmation for key, board in boards.items() if board.confirmation}


def group_failures(trials: Iterable[Trial]) -> list[FailureGroup]:
    groups: dict[object, FailureGroup] = {}
    for trial in trials:
        result = trial.result
        if result.ok:
            continue
        kind = (result.error_no, result.stage, result.cause)
        if kind not in groups:
            groups[kind] = FailureGroup(
                error_no=int(result.error_no),
                error=result.error_no.name,
                stage=result.stage,
                cause=result.cause,
                example=trial,
            )
        groups[kind].count += 1
        groups[kind].seconds_spent += result.all_cost
    return sorted(groups.values(), key=lambda group: -group.count)


def rank(
    read: Callable[[], Iterator[tuple[int, Line]]],
    k: int,
    wanted: Callable[[WorkloadInfo], bool],
    asked: Objective | None = None,
    objectives: Mapping[str, Objective] = {},
) -> list[tuple[WorkloadInfo, list[Best]]]:
    """The top `k` of each wanted workload that has trials, by the objective `asked` or else its own."""
    infos: dict[str, WorkloadInfo] = {}
    boards: dict[str, Leaderboard] = {}
    tried: dict[str, set[str]] = {}  # With the names of its metrics.
    numbers: dict[str, int] = {}
    for number, line in read():
        if isinstance(line, WorkloadInfo):
            infos[line.key] = line
        elif not isinstance(line, Run):
            if (board := boards.get(key := line.workload)) is None:
                objective = (
                    asked or objectives.get(key) or (infos[key].objective if key in infos else FASTEST)
                )
                board = boards[key] = Leaderboard(k + FINALISTS * (objective != FASTEST), objective)
            board.tell(line)
            if isinstance(line, Trial):
                tried.setdefault(key, set()).update(line.result.metrics)
                if line.id in board or board.incumbent is line:
                    numbers.setdefault(line.id, number)
    chosen = list(filter(wanted, (infos.get(key) or naming.unknown_workload(key) for key in tried)))
    if asked and chosen:
        asked.require_known(name for info in chosen for name in tried[info.key])
    elif any(boards[info.key].objective != info.objective for info in chosen):  # A later run had another.
        return rank(read, k, wanted, objectives={info.key: info.objective for info in chosen})
    if missing := {each for info in chosen for each in boards[info.key].missing}:
        for number, line in read():
            if isinstance(line, Trial) and line.id in missing:
                boards[line.workload].restore(line)
                numbers.setdefault(line.id, number)
    return [
        (
            info,
            [
                Best(workload=info, line=numbers[each.trial.id], **vars(each))
                for each in boards[info.key].ranking(k)
            ],
        )
        for info in chosen
    ]
