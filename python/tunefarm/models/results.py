"""What tuning a model reports."""

from dataclasses import dataclass, field

from tunefarm.records.results import Config
from tunefarm.search.results import TuneResult
from tunefarm.tvm_api.targets import Target


@dataclass(frozen=True)
class Latency:
    """One call of the whole model, measured."""

    seconds: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class Latencies:
    """At one value of each ranged size, from the same rounds."""

    sizes: dict[str, int]
    baseline: Latency
    best: Latency
    onnxruntime: Latency | None


@dataclass(frozen=True)
class TaskResult:
    name: str
    weight: int  # How many calls the model makes to it, or to its equals.
    baseline_seconds: float | None
    tuning: TuneResult | None  # None if it was not loaded.
    applied: bool  # Its tuned schedule is in the compiled model.
    reason: str  # Why not, otherwise.
    profiled_seconds: float | None = None  # One call inside the final model, if that can run on this machine.
    flops: float = 0.0  # Of one call, as it is written. A faster method may do fewer.
    config: Config | None = None  # The applied one, which may have beaten `tuning.best` inside the model.


@dataclass(frozen=True)
class ModelResult:
    model: str
    target: Target
    trials: int  # Over all tasks, earlier runs' included.
    statuses: dict[str, int]
    errors: dict[int, int]
    baseline: Latency  # With every task at its analytic choice.
    best: Latency  # With the tuned schedules.
    tasks: list[TaskResult]
    stopped: str  # trials, time, plateau, little_left, exhausted or failing
    log: str | None
    output: str | None
    reference: str = ""  # What gave the outputs that the model's matched.
    onnxruntime: Latency | None = None  # In the same rounds, where it is installed.
    sizes: dict[str, list[int]] = field(default_factory=dict)  # Each range's least, most and step.
    by_size: list[Latencies] = field(
        default_factory=list
    )  # Over ranges. The times above are at the typical size.

    @property
    def speedup(self) -> float:
        return self.baseline.seconds / self.best.seconds
