"""The interface of a kind of device."""

import contextlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tunefarm.checking.arguments import Blobs
from tunefarm.device.arena import Arena
from tunefarm.device.callers import Caller
from tunefarm.protocol.requests import Problem, Program
from tunefarm.support.errors import SetupError
from tunefarm.timing.subject import Subject, Timing


class Probe(Protocol):
    """A program in a process of its own, for the deep check. Any method may raise CandidateFailure."""

    def call(self) -> float:
        """Calls once on what the arena holds, leaves the results there, and gives the seconds."""

    def sample(self, calls: int, warm_up: bool) -> float:
        """Calls as timing does."""

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls a method of a WatchingCaller. None on a device that cannot watch the kernel's process."""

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

    def seek_races(self, arena: Arena, program: Program, timing: Timing, blobs: Blobs) -> str:
        """For races that repeated calls cannot show here. Raises CandidateFailure, or may give a doubt."""
        return ""

    def just_returned(self, problem: Problem, program: Program) -> list[tuple[str, tuple[int, ...], bytes]]:
        """What the program gave as it was last measured, if that was kept. It saves another call."""
        return []

    def model(self) -> str:
        """An accelerator's."""
        return ""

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
