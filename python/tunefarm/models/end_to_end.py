"""Checking and timing whole models, as Python kernels on the runner that timed their tasks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cloudpickle
import msgspec

from tunefarm.checking.arguments import Blobs, blob_name
from tunefarm.kernels.task import Job
from tunefarm.models.loaded import timed_callable
from tunefarm.models.results import Latency
from tunefarm.protocol.requests import Problem, Program
from tunefarm.runner.base import Runner
from tunefarm.support.errors import TunefarmError

Maker = Callable[[], Callable[..., Any]]


def maker_of(library: bytes) -> Maker:
    return partial(timed_callable, library)


def latencies(runner: Runner, problem: Problem, blobs: Blobs, makers: dict[str, Maker]) -> dict[str, Latency]:
    """Each one's time in paired rounds. Raises unless each gives the problem's outputs."""
    standings = runner.confirm([_job(problem, blobs, maker) for maker in makers.values()])
    timed = {list(makers)[each.index]: Latency(each.seconds, each.interval) for each in standings}
    for name, maker in makers.items():
        if name not in timed:  # Paired rounds drop a failure without a word; alone, it tells why.
            require_working(runner, problem, blobs, name, maker)
            raise TunefarmError(f"The {name} model failed once and then worked. Run this again.")
    return timed


def require_working(runner: Runner, problem: Problem, blobs: Blobs, name: str, maker: Maker) -> None:
    once = msgspec.structs.replace(runner.timing, number=1, repeat=1, min_repeat_ms=None)
    ((_, result),) = runner.measure([_job(problem, blobs, maker)], once)
    if not result.ok:
        raise TunefarmError(f"The {name} model failed its end-to-end check. {result.error_msg}")


def _job(problem: Problem, blobs: Blobs, maker: Maker) -> Job:
    blob = blob_name(data := cloudpickle.dumps(maker))
    return Job(problem, Program(blob=blob, format="pickle"), {**blobs, blob: data})
