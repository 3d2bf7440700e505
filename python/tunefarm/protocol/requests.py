"""All that a device is told and all that it answers: plain, versioned data.

Arrays and artifacts are blobs, named by the hash of their bytes so that each is sent once.
"""

import math
from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from tunefarm.checking.arguments import Argument, InputSet
from tunefarm.protocol.command import Command
from tunefarm.records.lines import fingerprint
from tunefarm.records.results import MeasureResult
from tunefarm.timing.standings import Standing
from tunefarm.timing.subject import Timing

REQUEST_VERSION = 3  # Host and device must agree on it.
LEASE_WAIT_SECONDS = 30.0
COUNTING_SLOWDOWN = 50  # Callgrind's, by which time limits grow.
_SLOWEST_CHECKING = 20e6  # Elements a second that a small board fills, copies and compares.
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
    architecture: str = ""  # The GPU that they are built for, such as sm_90.
    strict: bool = True  # Failing on a stress input is a wrong answer.
    basis: str = ""  # Changes with the inputs, the reference and the tolerances.
    recipe: str | None = None  # A blob that stays on the host, from which it makes further inputs.
    command: Command | None = None  # For a whole program, which has no arguments.

    @property
    def has_answers(self) -> bool:
        if self.command:
            return self.command.has_answers
        return any(part.expected for argument in self.arguments for part in argument.parts)

    @property
    def doubts(self) -> list[str]:
        """Why a wrong answer could pass."""
        return [
            f"Answers are not called checked: for argument {index}, {part.doubt}."
            for index, argument in enumerate(self.arguments)
            for part in argument.parts
            if part.doubt
        ]

    @property
    def checked(self) -> bool:
        return self.has_answers and not self.doubts

    @property
    def blobs(self) -> set[str]:
        named = {name for argument in self.arguments for name in argument.blobs}
        return named | self.command.blobs if self.command else named


class Repacking(_Data, frozen=True, kw_only=True):
    """An input in the layout that one program expects in place of the problem's."""

    index: int
    shape: tuple[int, ...]
    blob: str
    dtype: str = ""  # If that differs too.

    def applied_to(self, argument: Argument) -> Argument:
        dtype = self.dtype or argument.dtype
        return msgspec.structs.replace(argument, shape=self.shape, initial=self.blob, dtype=dtype)


class Program(_Data, frozen=True, kw_only=True):
    blob: str
    # so, o, tar, opencl or command; py for a workload file, pickle for a Python kernel that has no file;
    # code for an encoded order that any interpreter can load (see tunefarm.guest).
    format: str
    entry: str = "main"
    generated: bool = False  # Made by the compiler from a schedule: sure to end, and with no lazy set-up.
    repackings: tuple[Repacking, ...] = ()
    # Its constants' packed forms. It takes them after the problem's arguments, and then 1 to fill them or 0
    # to run.
    packed: tuple[Argument, ...] = ()
    knobs: dict[str, Any] = {}  # For a Python kernel or a command.
    origin: str = ""  # A workload file's path on the host, for its tracebacks and sibling imports.
    preload: tuple[str, ...] = ()  # Modules worth importing once for all candidates.

    @property
    def is_python(self) -> bool:
        return self.format in ("py", "pickle")

    @property
    def takes_knobs(self) -> bool:
        """As it runs, so that one artifact serves many candidates."""
        return self.is_python or self.format == "command"

    @property
    def blobs(self) -> set[str]:
        return {self.blob, *(repacking.blob for repacking in self.repackings)}

    @property
    def seal(self) -> str:
        return fingerprint(self.blob, self.knobs)

    def repacked(self, arguments: tuple[Argument, ...]) -> tuple[Argument, ...]:
        changed = {each.index: each.applied_to(arguments[each.index]) for each in self.repackings}
        return (*(changed.get(index, argument) for index, argument in enumerate(arguments)), *self.packed)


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


class Compare(_Data, frozen=True, kw_only=True, tag=True):
    """Time programs in paired rounds, each on its own problem and in a fresh process."""

    problems: tuple[Problem, ...]
    programs: tuple[Program, ...]
    timing: Timing
    seconds: float  # The least to spend on the rounds.
    keep_first: bool = False  # The first program stays loaded from one such meeting to the next.

    @property
    def problem(self) -> Problem:
        """What a device must offer to run them all."""
        return Problem(
            key="",
            arguments=tuple(argument for each in self.problems for argument in each.arguments),
            threads=max(each.threads for each in self.problems),
            machine=max(each.machine for each in self.problems),
            cpu_features=tuple({name for each in self.problems for name in each.cpu_features}),
        )


Meter = Literal[
    "environment",
    "valgrind",
    "description",
    "outputs",
    "memory",
    "compile",
    "instructions",
    "operators",
    "script",
]


class Read(_Data, frozen=True, kw_only=True, tag=True):
    """Find out something other than a program's time, in a fresh process."""

    problem: Problem
    program: Program
    timing: Timing
    meter: Meter

    @property
    def programs(self) -> tuple[Program, ...]:
        return (self.program,)


class Check(_Data, frozen=True, kw_only=True, tag=True):
    """The deep check. The answer is Checked, or Measured with the failure."""

    problem: Problem
    program: Program
    timing: Timing
    input_sets: tuple[InputSet, ...] = ()  # Repacked already, if the program wants that.
    seconds: float | None = None  # After this long, the steps that are left are skipped.

    @property
    def programs(self) -> tuple[Program, ...]:
        return (self.program,)

    @property
    def first_arguments(self) -> tuple[Argument, ...]:
        return self.program.repacked(self.problem.arguments)

    @property
    def set_blobs(self) -> set[str]:
        return {name for each in self.input_sets for argument in each.arguments for name in argument.blobs}


class Call(_Data, frozen=True, kw_only=True, tag=True):
    """Call a program once, in a fresh process, and check nothing. The answer is Called, or Measured."""

    problem: Problem
    program: Program
    timing: Timing

    @property
    def programs(self) -> tuple[Program, ...]:
        return (self.program,)


class Control(_Data, frozen=True, kw_only=True, tag=True):
    """Do, with code that is known to be good, what a failed candidate needed done."""

    problem: Problem
    timing: Timing
    format: str  # Of the candidate's artifact.
    artifact_bytes: int
    needs_memory: bool = False  # It may have been ended for lack of memory.
    programs: tuple[Program, ...] = ()  # Ones that have passed, here or elsewhere. One must pass now.


class Store(_Data, frozen=True, kw_only=True, tag=True):
    """A piece of a blob of `size` bytes. The pieces come in order, and before the request that needs it."""

    name: str
    size: int
    offset: int
    data: memoryview


class Describe(_Data, frozen=True, kw_only=True, tag=True):
    device_type: str = "cpu"


Work = Measure | Confirm | Compare | Read | Check | Call | Control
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


class Compared(_Data, frozen=True, kw_only=True, tag=True):
    results: dict[int, MeasureResult]  # By index. If a program failed, only its own.
    descriptions: dict[int, dict[str, Any]] = {}  # What each piece of code said of itself.


class Reading(_Data, frozen=True, kw_only=True, tag=True):
    value: Any


class Checked(_Data, frozen=True, kw_only=True, tag=True):
    """The program passed: every step if `complete`, and else those that there was time for."""

    caveats: tuple[str, ...]
    complete: bool
    doubt: str = ""  # What this device could not try, without which the program is not called checked.


class Called(_Data, frozen=True, kw_only=True, tag=True):
    changed: dict[int, bytes]  # The arrays that it changed, dense, by their positions.
    returned: list[tuple[str, tuple[int, ...], bytes]] = []  # Type, shape and contents.


class Controlled(_Data, frozen=True, kw_only=True, tag=True):
    """The device can run our own code. With a `failure`, none of the known-good programs passed."""

    failure: MeasureResult | None = None


class Stored(_Data, frozen=True, kw_only=True, tag=True):
    pass


class Description(_Data, frozen=True, kw_only=True, tag=True):
    host: str
    machine: str
    cpu: str
    cpu_features: tuple[str, ...]
    cores: tuple[int, ...]
    tvm: str
    fingerprint: str
    accelerator: str = ""  # The model of the one that was asked for.

    @property
    def model(self) -> str:
        return self.accelerator or self.cpu


class Missing(_Data, frozen=True, kw_only=True, tag=True):
    """Send the request again with these blobs."""

    blobs: tuple[str, ...]


class Refused(_Data, frozen=True, kw_only=True, tag=True):
    """The device cannot serve this request, whatever the candidate."""

    message: str
    mistake: bool = False  # The user's input is at fault, and not the device's set-up.
    surroundings: bool = False  # The machine is at fault, and may recover: a full disk, a limit.


Reply = (
    Measured
    | Confirmed
    | Compared
    | Reading
    | Checked
    | Called
    | Controlled
    | Stored
    | Description
    | Missing
    | Refused
)


def mismatch(problem: Problem, host: str, machine: str, features: Iterable[str]) -> str | None:
    """Why a device cannot run what is built for `problem`, if it cannot."""
    if problem.machine and problem.machine != machine:
        return (
            f"Candidates are built for {problem.machine}, but {host} is {machine}. Give the device's "
            "triple in the target, such as "
            f"""--target '{{"kind": "llvm", "mtriple": "{machine}-linux-gnu"}}'."""
        )
    if missing := sorted(set(problem.cpu_features).difference(features)):
        return (
            f"Candidates are built for a CPU with {', '.join(missing)}, which {host} lacks. "
            """Name the device's CPU in the target, such as --target '{"kind": "llvm", "mcpu": "haswell"}'."""
        )
    return None


def blobs_of(request: Request) -> set[str]:
    if isinstance(request, Describe):
        return set()
    further = request.set_blobs if isinstance(request, Check) else set()
    problems = request.problems if isinstance(request, Compare) else (request.problem,)
    return further.union(*(each.blobs for each in problems), *(each.blobs for each in request.programs))


def elements_of(problem: Problem) -> int:
    return sum(math.prod(argument.shape) for argument in problem.arguments)


def patience_seconds(request: Request | Store) -> float:
    """How long a healthy device can take to answer. Past this, the device is at fault."""
    if isinstance(request, Describe | Store):
        return LEASE_WAIT_SECONDS
    slow_loads = sum(program.format != "so" for program in request.programs)
    steps = 4 * len(request.programs) + 2  # A first call, a calibration, and a round of each of two stages.
    if isinstance(request, Compare | Read):  # Code is also set up and checked, each step under the limit.
        steps *= 3 * (
            COUNTING_SLOWDOWN if isinstance(request, Read) and request.meter == "instructions" else 1
        )
    if isinstance(request, Confirm):  # The winner is then loaded and timed once more, as deployed.
        steps, slow_loads = steps + 8, slow_loads + bool(slow_loads)
    if isinstance(request, Check):
        steps += 3 * len(request.input_sets) + 12 if request.seconds is None else 2
    problems = request.problems if isinstance(request, Compare) else (request.problem,)
    if any(each.device_type != "cpu" for each in problems):  # Its lease, its driver, and loading anew.
        slow_loads += 2 + 2 * len(request.programs)
    timing = request.timing
    step_seconds = timing.timeout + elements_of(request.problem) / _SLOWEST_CHECKING
    return LEASE_WAIT_SECONDS + slow_loads * LOAD_SECONDS + steps * step_seconds + timing.cooldown_interval
