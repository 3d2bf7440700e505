"""How a search is going: its outcomes counted, its last gain, and whether it is hopeless."""

import re
from collections import Counter
from dataclasses import dataclass, field

from tunefarm.records.leaderboard import reading_of
from tunefarm.records.objective import FASTEST, Objective
from tunefarm.records.results import MeasureResult
from tunefarm.records.status import Cause, MeasureErrorNo, StatusKind
from tunefarm.timing.rules import RESOLUTION

# How many alike failures, with no success, mean that the set-up is at fault. Some spaces are mostly
# invalid and those failures are cheap; each timeout is dear.
_HOPELESS_STREAKS = {Cause.INVALID_CONFIG.value: 200, Cause.TIMEOUT.value: 8}
_HOPELESS_STREAK = 16
_FARM_FAULT_STREAK = 8


@dataclass
class FailureKind:
    """Failures with one error number and cause; `message` is the first one's."""

    error_no: MeasureErrorNo
    cause: str
    message: str
    count: int = 0


@dataclass
class Tally:
    objective: Objective = FASTEST
    errors: Counter[MeasureErrorNo] = field(default_factory=Counter)
    failures: dict[tuple[MeasureErrorNo, str], FailureKind] = field(default_factory=dict)
    best_seconds: float | None = None
    farm_faults: int = 0
    last_farm_fault: str = ""
    improved_at: int = 0  # The trial count at the last gain worth the name.
    _improved_to: float = float("inf")
    _streak: list[MeasureResult] = field(default_factory=list)

    @property
    def trials(self) -> int:
        return self.errors.total()

    @property
    def statuses(self) -> dict[str, int]:
        kinds = (StatusKind.COMPLETE, StatusKind.TIMEOUT, StatusKind.EXCEPTION)
        return {
            kind.name: sum(n for error, n in self.errors.items() if error.status is kind) for kind in kinds
        }

    def add(self, result: MeasureResult) -> None:
        if result.farm_fault:
            self.farm_faults += 1
            self.last_farm_fault = result.error_msg
            return
        self.errors[result.error_no] += 1
        if not result.ok:
            kind = FailureKind(result.error_no, result.cause or "unknown", result.error_msg)
            self.failures.setdefault((kind.error_no, kind.cause), kind).count += 1
        elif not result.lower_bound:
            if result.seconds is not None:
                self.best_seconds = min(result.seconds, self.best_seconds or result.seconds)
            cost = self.objective.cost(reading := reading_of(result))
            # A metric with no interval has no noise, so any gain in it counts.
            noise = RESOLUTION * abs(cost) if self.objective.name in reading.intervals else 0
            if self.objective.admits(reading) and cost + noise < self._improved_to:
                self.improved_at, self._improved_to = self.trials, cost

    def hopeless_after(self, result: MeasureResult) -> str | None:
        """Given each fresh result in turn: why going on is pointless, once it is."""
        if result.ok or (self._streak and _signature(self._streak[0]) != _signature(result)):
            self._streak.clear()
        if result.ok or (self.best_seconds and not result.farm_fault):
            return None
        self._streak.append(result)
        limit = (
            _FARM_FAULT_STREAK
            if result.farm_fault
            else _HOPELESS_STREAKS.get(result.cause or "", _HOPELESS_STREAK)
        )
        if len(self._streak) < limit:
            return None
        subject = "attempts were lost by the farm" if result.farm_fault else "candidates failed for one cause"
        return f"{len(self._streak)} {subject}, so the set-up is the likely fault: {result.error_msg}"


def _signature(result: MeasureResult) -> tuple[object, ...]:
    """What stays the same when failures share a cause: not their numbers, nor their files."""
    wording = "" if result.farm_fault else re.sub(r"\S*/\S*|[-+\d.e]*\d", "", result.error_msg)[:80]
    return result.error_no, result.stage, result.cause, wording
