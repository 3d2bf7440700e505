"""What tuning reports: while it runs, and when it ends."""

from dataclasses import dataclass, field

from tunefarm.records.dispatch import SizeTime
from tunefarm.records.lines import WorkloadInfo
from tunefarm.records.pareto import FrontPoint
from tunefarm.records.results import Config
from tunefarm.records.roofline import Bound, bound_of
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
class Serving:
    config: Config
    sizes: str  # Such as "n=1..20, n=300..512".


@dataclass(frozen=True)
class Compromise:
    """The one configuration that loses least on all kinds of device, with its time over the best on each."""

    config: Config
    losses: list[float]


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
    serving: list[Serving] = field(default_factory=list)  # Of a range: the kernels that were kept.
    times: list[SizeTime] = field(default_factory=list)  # Of a range: at each size that was timed.
    results: "list[TuneResult]" = field(default_factory=list)  # Of several kinds of device: one for each.
    compromise: Compromise | None = None

    @property
    def roofline(self) -> Bound | None:
        return bound_of(self.workload, self.best.seconds) if self.best else None

    @property
    def speedup(self) -> float | None:
        return self.baseline_seconds / self.best.seconds if self.best and self.baseline_seconds else None
