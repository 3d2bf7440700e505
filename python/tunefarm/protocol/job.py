"""What a runner sends for one candidate."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefarm.checking.arguments import Blobs, blob_name
from tunefarm.protocol.requests import Problem, Program, Repacking


@dataclass(frozen=True)
class Job:
    """A built candidate with all the bytes that a device may ask for."""

    problem: Problem
    program: Program
    blobs: Blobs = field(repr=False)
    build_seconds: float = 0.0
    devices_lost: int = 0  # How many went down under it in earlier runs.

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
        name = blob_name(data)
        built = Program(blob=name, format=Path(artifact).suffix[1:], repackings=repackings, **program)
        return cls(problem, built, {**blobs, name: data}, build_seconds)
