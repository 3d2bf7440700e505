"""Measuring one workload at size after size, on one time scale."""

import statistics
from collections.abc import Callable

import msgspec

from tunefarm.device.meters import METERS
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.results import MeasureResult
from tunefarm.records.status import Cause
from tunefarm.studies.candidates import StudyCandidate
from tunefarm.studies.study import Study

_MEETING_SECONDS = 0.4  # Each size meets the anchor once, so that meeting is a long one.


class Point(msgspec.Struct, frozen=True, kw_only=True):
    """One size as it was run. `status` is ok, or the failure's cause."""

    size: int
    status: str
    seconds: float | None = None
    peak_memory_bytes: int | None = None
    throughput: float | None = None  # Size per second.
    message: str = ""


class Sweep:
    """The first size that runs stays loaded as the anchor, and every other is timed in rounds against it.

    The machine drifts by more than a fit may miss. So a size's time is its paired ratio to the anchor,
    times the anchor's median over the whole sweep.
    """

    def __init__(self, study: Study, make: Callable[[int], StudyCandidate]) -> None:
        self._study, self._make = study, make
        self._anchor: StudyCandidate | None = None
        self._anchor_seconds: list[float] = []
        self._scale: float | None = None
        self._ratios: dict[int, float] = {}
        self._points: dict[int, Point] = {}

    @property
    def points(self) -> list[Point]:
        return [self.point(size) for size in sorted(self._points)]

    def point(self, size: int) -> Point:
        if size not in self._ratios:
            return self._points[size]
        seconds = self._ratios[size] * (self._scale or statistics.median(self._anchor_seconds))
        return msgspec.structs.replace(self._points[size], seconds=seconds, throughput=size / seconds)

    def settle(self) -> None:
        """Fixes the time scale, so that later runs can be held to predictions."""
        self._scale = statistics.median(self._anchor_seconds)

    def measure(self, size: int, again: bool = False) -> Point:
        """Runs `size`, unless it has been run. With `again`, times it anew in another process."""
        if size in self._points and not again:
            return self.point(size)
        self._ratios.pop(size, None)
        known = self._points[size].peak_memory_bytes if again else None
        candidate = self._make(size)
        try:
            peak = self._study.read(candidate, "memory") if known is None else known
            result = self._time(candidate, size)
            self._points[size] = Point(size=size, status="ok", peak_memory_bytes=peak)
            seconds, meters = self.point(size).seconds, {METERS["memory"]: (float(peak),)}
            result = msgspec.structs.replace(result, seconds=seconds, interval=None, meters=meters)
        except CandidateFailure as failure:
            result = failure.result()
            self._points[size] = Point(size=size, status=failure.cause.value, message=str(failure))
        self._study.record(candidate, result, size=size)
        self._study.emit("point", **msgspec.structs.asdict(self.point(size)))
        return self.point(size)

    def _time(self, candidate: StudyCandidate, size: int) -> MeasureResult:
        rivals = [self._anchor, candidate] if self._anchor else [candidate]
        results = list(self._study.meet(rivals, _MEETING_SECONDS, anchored=True).values())
        base, own = results[0], results[-1]
        if base.seconds is None or own.seconds is None:
            raise CandidateFailure.of(own)
        self._anchor = rivals[0]
        self._anchor_seconds.append(base.seconds)
        self._ratios[size] = own.seconds / base.seconds
        return msgspec.structs.replace(own, incumbent_costs=() if own is base else base.costs)


def is_too_large(point: Point) -> bool:
    """Whether a smaller size may succeed where this one failed."""
    return point.status in (Cause.OUT_OF_MEMORY, Cause.TIMEOUT)
