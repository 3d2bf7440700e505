"""Measuring one workload at size after size, on one time scale."""

import contextlib
import statistics
from collections.abc import Callable

import msgspec

from tunefarm.device.meters import METERS
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.results import MeasureResult
from tunefarm.records.status import Cause
from tunefarm.studies import pairing
from tunefarm.studies.pairing import Ring, Side, SideFailed
from tunefarm.studies.session import Session
from tunefarm.studies.subjects import Subject
from tunefarm.timing import rules

_MEETINGS = 5
_FEWEST_MEETINGS, _SLOW_CALL_SECONDS = 1, 0.25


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

    def __init__(self, session: Session, make: Callable[[int], Subject], stack: contextlib.ExitStack) -> None:
        self._session, self._make, self._stack = session, make, stack
        self._ring: Ring | None = None
        self._anchor: Side | None = None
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
        subject = self._make(size)
        self._ring = ring = self._ring or self._stack.enter_context(Ring.open(self._session, [subject]))
        try:
            peak = subject.peak_memory_bytes(ring.cores) if known is None else known
            result = self._time(ring, subject, size)
            self._points[size] = Point(size=size, status="ok", peak_memory_bytes=peak)
            seconds, meters = self.point(size).seconds, {METERS["memory"]: (float(peak),)}
            result = msgspec.structs.replace(result, seconds=seconds, interval=None, meters=meters)
        except (CandidateFailure, SideFailed) as error:
            failure = error.failure if isinstance(error, SideFailed) else error
            result = msgspec.structs.replace(failure.result(), environment=subject.fingerprint)
            self._points[size] = Point(size=size, status=failure.cause.value, message=str(failure))
        self._session.record(subject.info, subject.knobs, result, size=size)
        self._session.emit("point", **msgspec.structs.asdict(self.point(size)))
        return self.point(size)

    def _time(self, ring: Ring, subject: Subject, size: int) -> MeasureResult:
        if self._anchor is None:
            anchor = self._stack.enter_context(ring.side(subject, with_check=True))
            (result,) = pairing.meet([anchor], rules.FRESH_SECONDS)
            self._anchor, self._ratios[size] = anchor, 1.0
            self._anchor_seconds.append(result.seconds or 0.0)
            return result
        ratios: list[float] = []
        costs: list[float] = []
        anchor_costs: list[float] = []
        with ring.side(subject) as side:
            for _ in range(_MEETINGS if side.call_seconds < _SLOW_CALL_SECONDS else _FEWEST_MEETINGS):
                rounds_seconds = (
                    2 * rules.SELECTION_MIN_ROUNDS * (side.call_seconds + self._anchor.call_seconds)
                )
                base, own = pairing.meet([self._anchor, side], min(rounds_seconds, self._session.timeout))
                ratios.append((own.seconds or 0.0) / (base.seconds or 1.0))
                self._anchor_seconds.append(base.seconds or 0.0)
                costs += own.costs
                anchor_costs += base.costs
        self._ratios[size] = statistics.median(ratios)
        return msgspec.structs.replace(own, costs=tuple(costs), incumbent_costs=tuple(anchor_costs))


def is_too_large(point: Point) -> bool:
    """Whether a smaller size may succeed where this one failed."""
    return point.status in (Cause.OUT_OF_MEMORY, Cause.TIMEOUT)
