"""A log's best records, built and timed again."""

import msgspec

from tunefarm.apply.rebuild import Logged, Rebuilder
from tunefarm.builder.base import Builder
from tunefarm.kernels.spec import WorkloadLike
from tunefarm.records.leaderboard import Place
from tunefarm.records.log import Best
from tunefarm.records.naming import Target, label, target_text
from tunefarm.records.results import Config, MeasureResult
from tunefarm.runner.base import Runner
from tunefarm.session.journal import LogLike, as_log
from tunefarm.session.pipeline import Pipeline
from tunefarm.session.session import Session
from tunefarm.support.errors import InputError, TunefarmError
from tunefarm.timing.subject import NEVER_CUT_OFF

MAX_PAIRED = 16  # Each is a live process on the device.


class Remeasured(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    line: int
    config: Config
    recorded_seconds: float
    present_seconds: float | None  # None if it failed this time.
    ratio: float | None  # Present over recorded.
    interval: tuple[float, float] | None
    winner: bool  # The fastest now.
    tied: bool
    checked: bool
    error_no: int
    error_msg: str
    name: str = ""


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    """One workload's records, in their recorded order."""

    workload: str
    key: str
    target: str
    device: str
    records: list[Remeasured]


def choose(
    log: LogLike, top: int, workload: str | None = None, target: Target | None = None
) -> list[list[Best]]:
    """The best `top` records of each workload that matches."""
    log = as_log(log)
    log.check_choice(workload, target)
    groups: dict[str, list[Best]] = {}
    for best in log.winners(workload, target, top):
        groups.setdefault(best.workload.key, []).append(best)
    if not groups:
        raise TunefarmError(f"No trial in {log.path} succeeded. `tunefarm log failures` says why.")
    return list(groups.values())


def remeasure(
    records: list[Best],
    builder: Builder,
    runner: Runner,
    workload_file: WorkloadLike | None = None,
    trust: bool = False,
) -> Comparison:
    """Builds one workload's `records`, checks their answers, and times them in paired rounds."""
    info = records[0].workload
    if runner.timing.cold != info.cold:
        raise InputError(f"{label(info)!r} needs a runner with enable_cpu_cache_flush={info.cold}.")
    rebuilder = Rebuilder(info, workload_file, trust, max(each.trial.result.timestamp for each in records))
    timing = msgspec.structs.replace(runner.timing, cutoff=NEVER_CUT_OFF)
    with Pipeline("remeasure", None, builder, runner, trust=True) as pipeline:
        rebuilder.answer_on(pipeline)
        session = Session.on(pipeline, info)
        futures = [session.measuring.submit(Logged(rebuilder, best.trial), timing=timing) for best in records]
        trials = [future.result() for future in futures]
        session.confirm([place.trial for place in session.board.ranking(MAX_PAIRED)])
    trials = [session.trials.get(trial.id, trial) for trial in trials]
    places = {place.trial.id: place for place in session.board.ranking(len(records))}
    winner = [trial.id for trial in trials].index(next(iter(places))) if places else None
    return Comparison(
        workload=label(info),
        key=info.key,
        target=target_text(info.target),
        device="" if winner is None else trials[winner].result.device,
        records=[
            _compared(best, trial.result, places.get(trial.id), index == winner)
            for index, (best, trial) in enumerate(zip(records, trials, strict=True))
        ],
    )


def _compared(best: Best, result: MeasureResult, place: Place | None, winner: bool) -> Remeasured:
    seconds = (place or result).seconds
    return Remeasured(
        id=best.trial.id,
        line=best.line,
        config=best.trial.config,
        recorded_seconds=best.seconds,
        present_seconds=seconds,
        ratio=seconds / best.seconds if seconds and best.seconds else None,
        interval=(place or result).interval,
        winner=winner,
        tied=bool(place and place.tied),
        checked=result.checked,
        error_no=int(result.error_no),
        error_msg=result.error_msg,
        name=best.trial.name,
    )
