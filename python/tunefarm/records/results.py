"""What a builder and a runner return. Stages, causes and depths are text, so later values still load."""

import time
from typing import Any

import msgspec

from tunefarm.records.status import MeasureErrorNo, Stage, StatusKind

Config = dict[str, Any]
# Logs hold caveats as text, so these words are part of the format.
STRESS_CAVEAT = "It fails on"
ALIGNMENT_CAVEAT = "It needs arrays aligned to 64 bytes, which NumPy's are not."


class BuildResult(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One build: the artifact's path, or why there is none."""

    filename: str | None = None
    error_no: MeasureErrorNo = MeasureErrorNo.NO_ERROR
    error_msg: str = ""
    time_cost: float = 0.0
    stage: str | None = None
    cause: str | None = None
    output: str = ""
    cached: bool = False
    # What the log needs, besides the config, to describe the program: a trace, or compiler flags.
    recipe: dict[str, Any] = {}

    @property
    def status(self) -> StatusKind:
        return self.error_no.status


class MeasureResult(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One measurement. Times are in seconds; a failure has no costs and no `seconds`."""

    costs: tuple[float, ...] = ()  # Raw samples, each the mean of `calls` calls.
    error_no: MeasureErrorNo = MeasureErrorNo.NO_ERROR
    error_msg: str = ""
    all_cost: float = 0.0  # Build plus run.
    timestamp: float = msgspec.field(default_factory=time.time)
    seconds: float | None = None  # The time to rank by, corrected for drift.
    interval: tuple[float, float] | None = None
    depth: str | None = None
    lower_bound: bool = False
    checked: bool = False  # Its answer matched the reference's, in every call that was looked at.
    basis: str = ""  # Fingerprint of the inputs, reference and tolerances that it was judged by.
    seal: str = ""  # Fingerprint of that basis and the program, once it has passed the whole deep check.
    caveats: tuple[str, ...] = ()  # What the deep check found that does not make it wrong.
    lenient: bool = False  # It was checked with strict=False, which forgives failing under stress.
    doubt: str = ""  # What the device could not try, for want of which it is not called checked.
    noisy: bool = False
    calls: int = 1
    incumbent_costs: tuple[float, ...] = ()  # The incumbent's samples from the same moments.
    flush: str | None = None  # How caches were emptied; None for warm timing.
    meters: dict[str, tuple[float, ...]] = {}  # Raw samples of meters other than wall time.
    metrics: dict[str, float] = {}  # The workload's own, by name.
    metric_intervals: dict[str, tuple[float, float]] = {}  # Of those that depend on the time.
    build_seconds: float = 0.0
    stage: str | None = None
    cause: str | None = None
    signal: int | None = None  # The signal that ended the kernel's process, where the device tells.
    output: str = ""
    device: str = ""
    devices_lost: int = 0  # How many went down under it, in all runs so far. Only in a farm fault.
    environment: str = ""  # Fingerprint of the machine or interpreter that ran it.

    @property
    def status(self) -> StatusKind:
        return self.error_no.status

    @property
    def ok(self) -> bool:
        return self.error_no is MeasureErrorNo.NO_ERROR

    @property
    def fails_under_stress(self) -> bool:
        return any(each.startswith(STRESS_CAVEAT) for each in self.caveats)

    @property
    def is_known_to_fail(self) -> bool:
        """Under stress, and with no leave from the user.

        Logs from before strict was the default hold such.
        """
        return self.fails_under_stress and not self.lenient

    @property
    def farm_fault(self) -> bool:
        """True when the attempt says nothing about the candidate."""
        return self.stage == Stage.FARM

    @classmethod
    def of_failed_build(cls, build: BuildResult) -> "MeasureResult":
        return cls(
            error_no=build.error_no,
            error_msg=build.error_msg,
            all_cost=build.time_cost,
            build_seconds=build.time_cost,
            stage=build.stage,
            cause=build.cause,
            output=build.output,
        )
