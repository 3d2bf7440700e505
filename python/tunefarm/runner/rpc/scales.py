"""Puts times taken with fixed counts on one scale across devices, through a rival timed on each."""

import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from tunefarm.checking.arguments import Blobs
from tunefarm.protocol.requests import Measure, Measured, Program, Reply, Work
from tunefarm.records.results import MeasureResult

_FRESH_SECONDS = 60.0
_RIVAL_REPEATS, _RIVAL_SECONDS = 7, 0.5  # The most samples of the rival, and the time that they may take.


@dataclass
class _Rival:
    program: Program
    blobs: Blobs
    seconds: float
    address: str  # The device whose times are the scale; none for one of an earlier run.
    costs: dict[str, tuple[float, tuple[float, ...]]] = field(default_factory=dict)  # By device, and when.


class Scales:
    """A workload's first success is its rival. Samples stay raw; `seconds` and `interval` are scaled."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rivals: dict[str, _Rival] = {}

    def scaled(
        self,
        result: MeasureResult,
        request: Measure,
        blobs: Blobs,
        address: str,
        ask: Callable[[Work, Blobs], Reply],
        *,
        alone: bool,
    ) -> MeasureResult:
        """`ask` reaches the device at `address`, which is `alone` if the farm has no other."""
        if result.seconds is None:
            return result
        if (rival := self._rivals.get(request.problem.key)) is None:
            program, seconds, home = request.program, result.seconds, address
            if request.incumbent and not alone:
                program, seconds, home = request.incumbent.program, request.incumbent.seconds, ""
            rival = _Rival(program, {name: blobs[name] for name in program.blobs}, seconds, home)
            if home and not alone and (costs := _time(rival, request, blobs, ask)):
                rival.seconds = statistics.median(costs)
            with self._lock:
                rival = self._rivals.setdefault(request.problem.key, rival)
        if address == rival.address:
            return result
        timed_at, costs = rival.costs.get(address, (0.0, ()))
        if not costs or time.monotonic() - timed_at > _FRESH_SECONDS:
            costs = _time(rival, request, blobs, ask)
            rival.costs[address] = (time.monotonic(), costs)
        if not costs:  # The rival has broken, so the next result takes its place.
            self._rivals.pop(request.problem.key, None)
            return msgspec.structs.replace(result, noisy=True)
        factor = rival.seconds / statistics.median(costs)
        interval = result.interval and (result.interval[0] * factor, result.interval[1] * factor)
        return msgspec.structs.replace(
            result, seconds=result.seconds * factor, interval=interval, incumbent_costs=costs
        )


def _time(
    rival: _Rival, like: Measure, blobs: Blobs, ask: Callable[[Work, Blobs], Reply]
) -> tuple[float, ...]:
    sample_seconds = max(rival.seconds * (like.timing.number or 1), (like.timing.min_repeat_ms or 0) / 1000)
    repeat = max(min(int(_RIVAL_SECONDS / sample_seconds), _RIVAL_REPEATS), 1)
    timing = msgspec.structs.replace(like.timing, repeat=repeat)
    reply = ask(Measure(problem=like.problem, program=rival.program, timing=timing), {**blobs, **rival.blobs})
    return reply.result.costs if isinstance(reply, Measured) else ()
