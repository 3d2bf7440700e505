"""The typed lines of a tunefarm log. Every line carries the format version under the key `tunefarm`."""

import hashlib
import os
import time
from functools import lru_cache
from typing import Any

import msgspec

from tunefarm.records.objective import FASTEST, Objective
from tunefarm.records.results import Config, MeasureResult
from tunefarm.records.status import Cause

FORMAT_VERSION = 3  # The newest that this release reads. Each line carries the oldest that can hold it.


def digest(data: bytes) -> str:
    """The name of these very bytes."""
    return hashlib.sha256(data).hexdigest()[:32]


def file_digest(name: str) -> str | None:
    """None for a file that cannot be read."""
    try:
        status = os.stat(name)
        # A file system's clock is coarse, so a file that is this new may change again and keep its time.
        is_settled = time.time() - status.st_ctime > 1
        return _file_digest(
            name, (status.st_ino, status.st_size, status.st_ctime_ns) if is_settled else object()
        )
    except OSError:
        return None


@lru_cache(maxsize=4096)
def _file_digest(name: str, _: object) -> str:
    with open(name, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def fingerprint(*parts: object) -> str:
    """A short stable hash of plain data."""
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:20]


def trial_id(workload_key: str, config: Config) -> str:
    return fingerprint(workload_key, config)


class _Line(msgspec.Struct, frozen=True, kw_only=True, tag_field="type"):
    version: int = msgspec.field(default=1, name="tunefarm")


class Run(_Line, frozen=True, kw_only=True, tag="run"):
    """One invocation, with the settings and the software that its trials used."""

    id: str
    command: str  # tune, metaschedule, compare, suite...
    timestamp: float = msgspec.field(default_factory=time.time)
    settings: dict[str, Any] = {}
    environment: dict[str, Any] = {}


class DeviceKind(msgspec.Struct, frozen=True, omit_defaults=True):
    """Devices whose times can be compared."""

    model: str  # Of the CPU or the GPU. Empty if the device does not tell.
    key: str = ""  # On a farm.

    def __str__(self) -> str:
        return " on ".join(filter(None, [self.key, self.model]))


class Peaks(msgspec.Struct, frozen=True):
    """The most that a kind of device was seen to do, on a workload's number of threads."""

    flops_per_second: dict[str, float]  # By the type of the numbers. A multiply-add counts as two.
    bytes_per_second: list[tuple[int, float]]  # By the bytes in use, which decide the cache; fewest first.


class WorkloadInfo(_Line, frozen=True, kw_only=True, tag="workload"):
    """A kernel at given sizes on one kind of device. `key` covers all that affects its time.

    The latest line with a key stands.
    """

    key: str
    name: str
    kind: str  # tir, c, cuda, opencl or python
    target: dict[str, Any]  # As TVM spells targets; "kind" is always present.
    sizes: dict[str, Any] = {}
    arguments: list[tuple[str, list[int]]] = []  # dtype and shape; a scalar's shape is empty.
    flops: float | None = None
    cold: bool = False
    source: str | None = None  # A built-in's name or a workload file's absolute path.
    # For TIR, the unscheduled module as a MetaSchedule database stores it: hash and base64.
    module: tuple[str, str] | None = None
    snapshot: str | None = (
        None  # In version 2, the whole workload. It may hold private data, so none is written.
    )
    device: DeviceKind | None = None
    base: str = ""  # The key that it has before a device is chosen.
    basis: str = ""  # As in its results, for the workload as it last stood.
    files: dict[str, str] = {}  # The digests of the user's files that it was loaded from, by path.
    kernel: dict[str, Any] = {}  # What builds it with no Python file: its sources, flags and arguments.
    objective: Objective = FASTEST  # That of the latest run.
    peaks: Peaks | None = None
    ranges: dict[
        str, tuple[int, int, int]
    ] = {}  # The least, most and step of the sizes that its code takes at run time.

    @property
    def is_part_of_range(self) -> bool:
        """Whether it is one size of a range. The whole has text, such as "1..512", for those sizes."""
        return any(isinstance(self.sizes.get(name), int) for name in self.ranges)

    @property
    def is_whole_range(self) -> bool:
        return bool(self.ranges) and not self.is_part_of_range

    def on(self, device: DeviceKind) -> "WorkloadInfo":
        base = self.base or self.key
        return msgspec.structs.replace(
            self, version=3, base=base, device=device, key=fingerprint(base, device)
        )


class Trial(_Line, frozen=True, kw_only=True, tag="trial"):
    """The one record of a candidate."""

    id: str
    workload: str  # WorkloadInfo.key
    config: Config
    result: MeasureResult
    run: str = ""
    # TIR: {"trace": [instructions, decisions]}, as MetaSchedule stores it. C and CUDA: {"flags": [...]}.
    # Our own TIR: {"generated": its hash}, and in a possible winner "function": TVM's JSON, as xz in base64.
    # Any kind: "name", and "code" for a candidate that brought its own; see code.py.
    recipe: dict[str, Any] = {}
    predicted: float | None = None  # The model's score when it chose this; higher means faster.

    @property
    def name(self) -> str:
        """What its author called it, if anything."""
        return str(self.recipe.get("name", ""))

    @property
    def program(self) -> str:
        """Equal for trials that ran the same code."""
        return str(self.recipe.get("program") or self.id)


class Finalist(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A trial's time in fresh rounds."""

    trial: str
    seconds: float
    interval: tuple[float, float]
    costs: tuple[float, ...] = ()
    tied: bool = False  # Could not be told apart from the winner.
    metrics: dict[str, float] = {}
    metric_intervals: dict[str, tuple[float, float]] = {}


class Confirmation(_Line, frozen=True, kw_only=True, tag="confirmation"):
    """Finalists that met in paired rounds, the winner first."""

    workload: str
    finalists: list[Finalist]
    baseline_seconds: float | None = None  # The untuned kernel.
    objective: Objective = FASTEST  # By which the finalists were chosen.
    run: str = ""
    timestamp: float = msgspec.field(default_factory=time.time)


class FarmFault(_Line, frozen=True, kw_only=True, tag="farm_fault"):
    """An attempt that the farm lost. The candidate is still to be measured."""

    workload: str
    config: Config
    message: str
    cause: str | None = None
    device: str = ""
    devices_lost: int | None = None  # How many have gone down under the candidate, earlier runs included.
    run: str = ""
    timestamp: float = msgspec.field(default_factory=time.time)

    @property
    def devices_down(self) -> int:
        """The earliest logs have no count. Their runs gave up at the second loss."""
        return (
            2 * bool(self.cause == Cause.DEVICE_LOST and self.device)
            if self.devices_lost is None
            else self.devices_lost
        )


class Revision(_Line, frozen=True, kw_only=True, tag="revision"):
    """What a trial later turned out to be, such as wrong in confirmation. It replaces the trial's result."""

    version: int = msgspec.field(default=2, name="tunefarm")
    workload: str
    trial: str
    result: MeasureResult
    run: str = ""
    recipe: dict[str, Any] = {}  # For a trial that was built again.

    def applied_to(self, trial: Trial) -> Trial:
        return msgspec.structs.replace(trial, result=self.result, recipe=self.recipe or trial.recipe)


Line = Run | WorkloadInfo | Trial | Confirmation | FarmFault | Revision
