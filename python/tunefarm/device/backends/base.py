"""The interface of a kind of device, and the isolation that those with a fork for each candidate share."""

import contextlib
import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import psutil

from tunefarm.checking.arguments import Blobs
from tunefarm.device.arena import Arena
from tunefarm.device.callers import Caller, PythonCaller
from tunefarm.device.deployed import DeployedCaller
from tunefarm.device.forked import ForkedSubject
from tunefarm.device.linking import link_here
from tunefarm.device.watching import ForkedProbe, Observations, WatchingCaller
from tunefarm.protocol.requests import Program
from tunefarm.support.allocator import soil_fresh_memory
from tunefarm.support.errors import SetupError
from tunefarm.timing.settings import Timing
from tunefarm.timing.subject import Subject
from tunefarm.tvm_api import runtime

FORMATS = ("so", "o", "tar", "py", "pickle")
PRELOADABLE = ("numpy", "scipy", "torch")  # Known to survive a fork once imported.
THREAD_VARIABLES = ("TVM_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class Probe(Protocol):
    """A program in a process of its own, for the deep check. Any method may raise CandidateFailure."""

    @property
    def uses_threads(self) -> bool:
        """Whether other threads have been seen at work in its calls."""

    def call(self) -> float:
        """Calls once on what the arena holds, leaves the results there, and gives the seconds."""

    def repeat(self, calls: int) -> None:
        """Calls as timing does."""

    def close(self) -> None: ...


@dataclass
class DeviceUse:
    """What a backend has to say of one request. On a CPU, the leased cores say it all."""

    name: str = ""  # The device and its driver.
    disturbed: bool = False


class Backend(ABC):
    @abstractmethod
    def subject(self, arena: Arena, program: Program, timing: Timing, blobs: Blobs) -> Subject:
        """The program on these arguments, isolated so that its failure harms nothing else."""

    def probe(self, arena: Arena, program: Program, timing: Timing, blobs: Blobs) -> Probe:
        raise SetupError(f"{type(self).__name__} has no deep check.")

    def deployed(self, arena: Arena, program: Program, timing: Timing, blobs: Blobs) -> Subject | None:
        """The program on ordinarily allocated arguments. None if `subject` has it so already."""
        return None

    def moves_arguments(self, program: Program) -> bool:
        """Whether a probe's calls work on the arena itself, wherever its buffers are moved to."""
        return False

    def lease(self, threads: int) -> contextlib.AbstractContextManager[DeviceUse]:
        """Holds the device for one request, once its cores are leased."""
        return contextlib.nullcontext(DeviceUse())

    def load(self, path: Path, program: Program, arena: Arena, cold: bool) -> Caller:
        """For a process that serves this one program."""
        raise SetupError(f"{type(self).__name__} loads no artifacts.")

    def release(self) -> None:  # noqa: B027
        """Lets go of the device until its next use."""

    def close(self) -> None:
        self.release()


@dataclass(frozen=True)
class ForkingBackend(Backend):
    """`folder` takes the artifacts. With `echo`, candidates print to this process's standard error."""

    folder: Path
    echo: bool = False

    def subject(self, arena: Arena, program: Program, timing: Timing, blobs: Blobs) -> Subject:
        return self._forked(arena, program, timing, blobs, lambda load: load())

    def probe(self, arena: Arena, program: Program, timing: Timing, blobs: Blobs) -> Probe:
        seen = Observations()

        def watched(load: Callable[[], Caller]) -> Caller:
            if not program.generated:
                # OpenMP takes every core once deployed, whatever the count that it was timed with.
                os.environ["OMP_NUM_THREADS"] = str(max(arena.problem.threads, 2))
                soil_fresh_memory()
            return WatchingCaller(load(), arena, seen)

        return ForkedProbe(self._forked(arena, program, timing, blobs, watched), seen)

    def deployed(self, arena: Arena, program: Program, timing: Timing, blobs: Blobs) -> Subject | None:
        if not self.moves_arguments(program):
            return None
        return self._forked(
            arena, program, timing, blobs, lambda load: DeployedCaller(load(), arena, program.is_python)
        )

    def moves_arguments(self, program: Program) -> bool:
        return program.is_python

    def _forked(
        self,
        arena: Arena,
        program: Program,
        timing: Timing,
        blobs: Blobs,
        in_child: Callable[[Callable[[], Caller]], Caller],
    ) -> ForkedSubject:
        if program.format not in FORMATS:
            raise SetupError(f"The device loads {', '.join(FORMATS)} artifacts, not {program.format!r}.")
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(arena.problem.threads)))
        os.environ["TVM_BIND_THREADS"] = "0"  # Its pool would bind to absolute cores, ignoring the lease.
        for module in set(program.preload).intersection(PRELOADABLE):
            with contextlib.suppress(ImportError):  # The candidate will report it.
                importlib.import_module(module)
        artifact = blobs[program.blob]

        def load() -> Caller:
            path = self.folder / f"{os.getpid()}.{program.format}"
            path.write_bytes(artifact)
            return self.load(path, program, arena, timing.cold)

        limit = timing.memory_limit_bytes or self.memory_limit_bytes(program, arena)
        return ForkedSubject(
            lambda: in_child(load), arena, timing, limit, self.echo, self.is_predictable(program)
        )

    def load(self, path: Path, program: Program, arena: Arena, cold: bool) -> Caller:
        """Runs in the candidate's process."""
        if program.is_python:
            return PythonCaller(path, program, arena, cold)
        device = self.open()
        library = runtime.load_module(path if program.format == "so" else link_here(path))
        return self.caller(library, program.entry, arena, cold, device)

    def is_predictable(self, program: Program) -> bool:
        """Whether the program always returns, and loads in about the time of a fork."""
        return False

    def memory_limit_bytes(self, program: Program, arena: Arena) -> int:
        return psutil.virtual_memory().available // 2 + arena.size

    @abstractmethod
    def open(self) -> Any:
        """The device, in the candidate's process. Raises SetupError if it is absent."""

    @abstractmethod
    def caller(self, library: Any, entry: str, arena: Arena, cold: bool, device: Any) -> Caller:
        """Places the arguments, and knows how to call, time and flush."""
