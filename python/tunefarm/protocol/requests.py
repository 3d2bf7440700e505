"""All that a device is told and all that it answers: plain, versioned data.

Arrays and artifacts are blobs, named by the hash of their bytes so that each is sent once.
"""

from typing import Any

import msgspec

from tunefarm.checking.arguments import Argument
from tunefarm.records.results import MeasureResult
from tunefarm.timing.routine import Standing
from tunefarm.timing.settings import Timing

REQUEST_VERSION = 1
LEASE_WAIT_SECONDS = 30.0
LOAD_SECONDS = 60.0  # For a Python kernel's imports, or for linking on the device.


class _Data(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    pass


class Problem(_Data, frozen=True, kw_only=True):
    """What every candidate of a workload is called with, and what it must produce."""

    key: str
    arguments: tuple[Argument, ...]
    device_type: str = "cpu"
    threads: int = 1
    machine: str = ""  # The architecture that artifacts are built for, as `uname -m` spells it.
    cpu_features: tuple[str, ...] = ()  # Those that artifacts may use, as /proc/cpuinfo spells them.

    @property
    def checked(self) -> bool:
        return any(argument.expected for argument in self.arguments)

    @property
    def blobs(self) -> set[str]:
        return {name for argument in self.arguments for name in (argument.initial, argument.expected) if name}


class Repacking(_Data, frozen=True, kw_only=True):
    """An input in the layout that one program expects in place of the problem's."""

    index: int
    shape: tuple[int, ...]
    blob: str


class Program(_Data, frozen=True, kw_only=True):
    blob: str
    format: str  # so, o or tar; py for a workload file, pickle for a Python kernel that has no file.
    entry: str = "main"
    generated: bool = False  # Made by the compiler from a schedule: sure to end, and with no lazy set-up.
    repackings: tuple[Repacking, ...] = ()
    knobs: dict[str, Any] = {}  # For a Python kernel.
    origin: str = ""  # A workload file's path on the host, for its tracebacks and sibling imports.
    preload: tuple[str, ...] = ()  # Modules worth importing once for all candidates.

    @property
    def is_python(self) -> bool:
        return self.format in ("py", "pickle")

    @property
    def blobs(self) -> set[str]:
        return {self.blob, *(repacking.blob for repacking in self.repackings)}


class Incumbent(_Data, frozen=True, kw_only=True):
    """The last clear winner. Its `seconds` set the scale on which the next results are given."""

    program: Program
    seconds: float


class Measure(_Data, frozen=True, kw_only=True, tag=True):
    problem: Problem
    program: Program
    timing: Timing
    incumbent: Incumbent | None = None

    @property
    def programs(self) -> tuple[Program, ...]:
        return (self.program, self.incumbent.program) if self.incumbent else (self.program,)


class Confirm(_Data, frozen=True, kw_only=True, tag=True):
    problem: Problem
    programs: tuple[Program, ...]
    timing: Timing


class Describe(_Data, frozen=True, kw_only=True, tag=True):
    pass


Work = Measure | Confirm
Request = Work | Describe


class Envelope(_Data, frozen=True, kw_only=True):
    version: int
    request: msgspec.Raw  # Decoded only once the version is known to match.
    blobs: dict[str, bytes] = {}


class Measured(_Data, frozen=True, kw_only=True, tag=True):
    result: MeasureResult


class Confirmed(_Data, frozen=True, kw_only=True, tag=True):
    standings: tuple[Standing, ...]  # The winner first.
    failures: dict[int, MeasureResult] = {}  # Of the programs that failed this time, by index.


class Description(_Data, frozen=True, kw_only=True, tag=True):
    host: str
    machine: str
    cpu: str
    cpu_features: tuple[str, ...]
    cores: tuple[int, ...]
    tvm: str
    fingerprint: str


class Missing(_Data, frozen=True, kw_only=True, tag=True):
    """Send the request again with these blobs."""

    blobs: tuple[str, ...]


class Refused(_Data, frozen=True, kw_only=True, tag=True):
    """The device cannot serve this request, whatever the candidate."""

    message: str


Reply = Measured | Confirmed | Description | Missing | Refused


def blobs_of(request: Request) -> set[str]:
    if isinstance(request, Describe):
        return set()
    return request.problem.blobs.union(*(program.blobs for program in request.programs))


def patience_seconds(request: Request) -> float:
    """How long a healthy device can take to answer. Past this, the device is at fault."""
    if isinstance(request, Describe):
        return LEASE_WAIT_SECONDS
    slow_loads = sum(program.format != "so" for program in request.programs)
    steps = 4 * len(request.programs) + 2  # A first call, a calibration, and a round of each of two stages.
    timing = request.timing
    return LEASE_WAIT_SECONDS + slow_loads * LOAD_SECONDS + steps * timing.timeout + timing.cooldown_interval
