"""What tuning reports: while it runs, and when it ends."""

from dataclasses import dataclass, field

from tunefarm.records.lines import WorkloadInfo
from tunefarm.records.pareto import FrontPoint
from tunefarm.search.tally import FailureKind
from tunefarm.session.session import Winner


@dataclass(frozen=True)
class Progress:
    name: str
    stage: str  # loading, searching or confirming
    trials: int = 0
    total: int | None = None
    statuses: dict[str, int] | None = None
    best_seconds: float | None = None
    seconds_left: float | None = None


@dataclass(frozen=True)
class TuneResult:
    workload: WorkloadInfo
    trials: int  # In the log, earlier runs' included.
    statuses: dict[str, int]
    errors: dict[int, int]
    best: Winner | None
    baseline_seconds: float | None  # The untuned kernel, or a space's first configuration.
    failures: list[FailureKind]
    farm_faults: int
    stopped: str  # trials, time, plateau, exhausted, none_found or failing
    diagnosis: str  # What went wrong, when everything was failing or nothing was measured.
    log: str | None
    pareto: list[FrontPoint] = field(default_factory=list)  # The best by the objective first.

    @property
    def speedup(self) -> float | None:
        return self.baseline_seconds / self.best.seconds if self.best and self.baseline_seconds else None
