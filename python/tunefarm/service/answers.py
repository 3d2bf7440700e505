"""Trials and winners as plain data, for other programs."""

from dataclasses import dataclass
from typing import Any

from tunefarm.records.leaderboard import Place, reading_of
from tunefarm.records.lines import Trial
from tunefarm.session.session import Session


@dataclass(frozen=True)
class TrialAnswer:
    """One candidate's trial. Times are in seconds. `error_no` is 0 on success."""

    id: str
    name: str
    config: dict[str, Any]
    error_no: int
    error: str
    stage: str | None
    cause: str | None
    message: str
    output: str
    signal: int | None
    checked: bool
    caveats: tuple[str, ...]
    seconds: float | None
    interval: tuple[float, float] | None
    lower_bound: bool
    confirmed: bool
    tied: bool
    metrics: dict[str, float]


@dataclass(frozen=True)
class BestAnswer:
    """The winner. `baseline_seconds` is the time of the workload's own kernel."""

    id: str
    name: str
    config: dict[str, Any]
    source: str | None
    seconds: float
    interval: tuple[float, float]
    checked: bool
    caveats: tuple[str, ...]
    confirmed: bool
    tied: list[str]
    baseline_seconds: float | None
    metrics: dict[str, float]


def trial_answer(trial: Trial, name: str | None = None, place: Place | None = None) -> TrialAnswer:
    """`name` is the caller's, which may differ from the one that the same candidate was first logged by."""
    result = trial.result
    return TrialAnswer(
        id=trial.id,
        name=name or trial.name,
        config=trial.config,
        error_no=int(result.error_no),
        error=result.error_no.name,
        stage=result.stage,
        cause=result.cause,
        message=result.error_msg,
        output=result.output,
        signal=result.signal,
        checked=result.checked,
        caveats=result.caveats,
        seconds=(place or result).seconds,
        interval=(place or result).interval,
        lower_bound=result.lower_bound,
        confirmed=bool(place and place.confirmed),
        tied=bool(place and place.tied),
        metrics=place.metrics if place else dict(reading_of(result).values),
    )


def best_answer(session: Session) -> BestAnswer | None:
    """Confirms the winner first, if trials have come since it last was."""
    if (winner := session.confirm()) is None:
        return None
    standing = session.board.confirmation
    return BestAnswer(
        id=winner.id,
        name=winner.name,
        config=winner.config,
        source=winner.source,
        seconds=winner.seconds,
        interval=winner.interval,
        checked=winner.checked,
        caveats=winner.caveats,
        confirmed=winner.confirmed,
        tied=[each.trial.name or each.trial.id for each in session.ranking()[1:] if each.tied],
        metrics=winner.metrics,
        baseline_seconds=standing.baseline_seconds if standing else None,
    )
