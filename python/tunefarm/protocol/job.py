"""What a runner sends for one candidate."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from tunefarm.checking.arguments import Blobs
from tunefarm.checking.check import Array
from tunefarm.protocol.requests import Problem, Program, Repacking
from tunefarm.records.lines import digest, fingerprint


class Repacker(Protocol):
    @property
    def index(self) -> int: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def repack(self, array: Array) -> Array: ...


CHECK_VERSION = 2  # A kernel that passed a weaker deep check goes through the present one.


def seal_of(program: Program) -> str:
    return f"{CHECK_VERSION}:{program.seal}"


@dataclass(frozen=True)
class Job:
    """A built candidate with all the bytes that a device may ask for."""

    problem: Problem
    program: Program
    blobs: Blobs = field(repr=False)
    build_seconds: float = 0.0
    layouts: tuple[Repacker, ...] = ()  # How the program's repackings were made, for other inputs.
    given_module: bool = False  # TIR from the user, which need not compute what the workload's does.

    @property
    def seal(self) -> str:
        """Names these very bytes, judged on this basis."""
        basis = self.problem.basis or fingerprint(self.problem.arguments)
        return f"{basis}:{seal_of(self.program)}"

    @classmethod
    def of(
        cls,
        problem: Problem,
        blobs: Blobs,
        artifact: str | Path,
        build_seconds: float = 0.0,
        repackings: tuple[Repacking, ...] = (),
        **program: Any,
    ) -> "Job":
        data = Path(artifact).read_bytes()
        name = digest(data)
        built = Program(blob=name, format=Path(artifact).suffix[1:], repackings=repackings, **program)
        return cls(problem, built, {**blobs, name: data}, build_seconds)
