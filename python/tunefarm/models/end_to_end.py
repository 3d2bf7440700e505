"""Checking and timing whole models, as Python kernels on the runner that timed their tasks."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import msgspec

from tunefarm.kernels.task import Job
from tunefarm.models.loaded import timed_callable
from tunefarm.models.parts import Case
from tunefarm.models.results import Latency
from tunefarm.protocol.requests import Program
from tunefarm.records.lines import digest
from tunefarm.runner.base import Runner
from tunefarm.runner.local import LocalTransport
from tunefarm.support.errors import TunefarmError
from tunefarm.timing.subject import Timing

Maker = Callable[[], Callable[..., Any]]
LEAST_TIMEOUT_SECONDS = 120.0  # A runner's own limit suits one kernel, and this covers loading the weights.


class ModelFailure(TunefarmError):
    """One of the models that met did not run, or gave other outputs."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"The {name} model failed its end-to-end check. {reason}")
        self.name = name


def maker_of(library: Path, runner: Runner) -> Maker:
    return partial(
        timed_callable, str(library) if isinstance(runner, LocalTransport) else library.read_bytes()
    )


def latencies(runner: Runner, case: Case, makers: dict[str, Maker], seconds: float) -> dict[str, Latency]:
    """Each one's time in paired rounds. Raises unless each gives the case's outputs."""
    names, timed = list(makers), {}
    met = runner.compare([_job(case, maker) for maker in makers.values()], _timing(runner), seconds)
    for index, result in sorted(met.results.items()):
        if not result.ok or result.seconds is None:
            raise ModelFailure(names[index], result.error_msg or "")
        timed[names[index]] = Latency(result.seconds, result.interval or (result.seconds, result.seconds))
    return timed


def require_working(runner: Runner, cases: Sequence[Case], name: str, maker: Maker) -> None:
    once = msgspec.structs.replace(_timing(runner), number=1, repeat=1, min_repeat_ms=None)
    for case in cases:
        if not (result := runner.measure(_job(case, maker), once)).ok:
            raise ModelFailure(name, result.error_msg or "")


def _timing(runner: Runner) -> Timing:
    return msgspec.structs.replace(runner.timing, timeout=max(runner.timing.timeout, LEAST_TIMEOUT_SECONDS))


def _job(case: Case, maker: Maker) -> Job:
    blob = digest(data := cloudpickle.dumps(maker))
    return Job(case.problem, Program(blob=blob, format="pickle"), {**case.blobs, blob: data})
