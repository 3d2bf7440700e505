"""The typed lines of a tunefarm log. Every line carries the format version under the key `tunefarm`."""

import hashlib
import time
from typing import Any

import msgspec

from tunefarm.records.results import Config, MeasureResult

FORMAT_VERSION = 2  # The newest that this release reads. Each line carries the oldest that can hold it.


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


class WorkloadInfo(_Line, frozen=True, kw_only=True, tag="workload"):
    """A kernel at given sizes for one target. `key` covers all that affects its time."""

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
    snapshot: str | None = None  # From a Session: the workload itself, for when its files are gone.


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


class Finalist(msgspec.Struct, frozen=True, kw_only=True):
    """A trial's time in fresh rounds."""

    trial: str
    seconds: float
    interval: tuple[float, float]
    costs: tuple[float, ...] = ()
    tied: bool = False  # Could not be told apart from the winner.


class Confirmation(_Line, frozen=True, kw_only=True, tag="confirmation"):
    """Finalists that met in paired rounds, the winner first."""

    workload: str
    finalists: list[Finalist]
    baseline_seconds: float | None = None  # The untuned kernel.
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
