"""How large a batch fits? Sweep one size, fit time and memory, recommend a size and run it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from tunefarm.kernels.spec import WorkloadLike
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.results import Config
from tunefarm.records.status import Stage
from tunefarm.runner.base import Runner
from tunefarm.studies.candidates import CodeCandidate, StudyCandidate
from tunefarm.studies.fit import MIN_POINTS, Fit, fit, largest_under
from tunefarm.studies.loading import EnvironmentLike, load_workload
from tunefarm.studies.operators import Operator, is_skyline, operators_of
from tunefarm.studies.study import DEFAULT_TIMEOUT_SECONDS, Listener, Study, StudyLog, StudyTimeout
from tunefarm.studies.sweep import Point, Sweep, is_too_large
from tunefarm.support.errors import InputError, TunefarmError, require_positive, unknown_name
from tunefarm.support.options import PYTHON, Flag, Sizes, Threads, knobs_flag, scaled_flag

TIME_TOLERANCE, MEMORY_TOLERANCE = 0.12, 0.07
MAX_EXTRAPOLATION = 16  # Times the largest size that ran.
MAX_STEPS = 40
_MEMORY_FLOOR_BYTES = 16 << 20
_VERIFICATIONS = 4
_RETIMINGS = 2
_HEADROOM = 0.98
_INTERPRETER_BYTES = 1 << 30  # What a process may hold besides the workload: libraries and their heaps.


class Prediction(msgspec.Struct, frozen=True, kw_only=True):
    """A figure is None where its fit is withheld. `measured` is a run made after the fit."""

    size: int
    seconds: float | None
    peak_memory_bytes: float | None
    throughput: float | None
    extrapolated: bool
    measured: Point | None = None


class ScaleResult(msgspec.Struct, frozen=True, kw_only=True):
    """`recommended` has been run, and was within the limits. `rejected` were run and were not."""

    workload: str
    parameter: str
    points: tuple[Point, ...]
    time: Fit
    memory: Fit
    throughput_ceiling: float | None
    memory_limit_bytes: int | None
    latency_limit_seconds: float | None
    recommended: Prediction | None
    rejected: tuple[Point, ...]
    predictions: tuple[Prediction, ...]
    operators: tuple[Operator, ...]  # Of a Skyline entry file, at the first size that ran.
    run: str = ""


@dataclass(frozen=True)
class _Limits:
    memory_bytes: int | None
    seconds: float | None
    multiple: int

    def use(self, point: Point) -> float:
        """The share of the tighter limit that a run took."""
        if point.seconds is None:
            return math.inf
        memory = (point.peak_memory_bytes or 0) / (self.memory_bytes or math.inf)
        return max(memory, point.seconds / (self.seconds or math.inf))

    def rounded(self, size: float) -> int:
        return int(size) // self.multiple * self.multiple


def scale(
    workload: WorkloadLike,
    *,
    parameter: Annotated[str | None, Flag("The size to sweep; by default the batch, or the first.")] = None,
    values: Annotated[
        Sequence[int], Flag("A size to run; may be repeated.", name="value", typed=list[int] | None)
    ] = (),
    steps: Annotated[int, Flag("How many sizes to run, doubling, if no --value is given.")] = 6,
    multiple_of: Annotated[int, Flag("Choose only multiples of this.")] = 1,
    memory_limit_bytes: Annotated[
        int | None, scaled_flag("Find the largest size within this.", "memory-limit-mib", 1 << 20)
    ] = None,
    latency_limit_seconds: Annotated[
        float | None, scaled_flag("Find the largest size within this.", "latency-limit-ms", 0.001)
    ] = None,
    predict: Annotated[
        Sequence[int], Flag("A size to predict; may be repeated.", typed=list[int] | None)
    ] = (),
    verify: Annotated[bool, Flag("Run each predicted size as well.")] = False,
    sizes: Sizes = None,
    knobs: Annotated[Config | None, knobs_flag("Set a knob.", "knob")] = None,
    threads: Threads = None,
    python: Annotated[EnvironmentLike, PYTHON] = None,
    timeout: StudyTimeout = DEFAULT_TIMEOUT_SECONDS,
    cores: Sequence[int] | None = None,
    log: StudyLog = None,
    on_event: Listener | None = None,
    runner: Runner | None = None,
) -> ScaleResult:
    """Runs `parameter` at `values`, or else at `steps` doublings from its default or its entry in `sizes`."""
    require_positive(memory_limit_bytes=memory_limit_bytes, latency_limit_seconds=latency_limit_seconds)
    for size in (*values, *predict, multiple_of):
        if type(size) is not int or not 0 < size < 1 << 62:
            raise InputError(f"A size must be a whole number above zero, not {size!r}.")
    if not MIN_POINTS <= steps <= MAX_STEPS:
        raise InputError(f"steps must be from {MIN_POINTS}, which a fit needs, to {MAX_STEPS}, not {steps}.")
    limits, sizes = _Limits(memory_limit_bytes, latency_limit_seconds, multiple_of), sizes or {}
    # A size past the limit is still worth measuring. One far past it is stopped.
    guard = 2 * (memory_limit_bytes or 1 << 60) + _INTERPRETER_BYTES
    with Study("scale", runner, log, on_event, timeout, cores, guard) as study:
        default = _described(study, load_workload(study, workload, sizes, knobs, threads, python))
        name = _parameter(parameter, default.info.sizes)

        def make(size: int) -> StudyCandidate:
            return load_workload(study, workload, {**sizes, name: size}, knobs, default.threads, python)

        first = max(limits.rounded(default.info.sizes[name]), multiple_of)
        planned = sorted(set(values)) or [first << step for step in range(steps)]
        study.begin(
            parameter=name,
            values=planned,
            memory_limit_bytes=memory_limit_bytes,
            latency_limit_seconds=latency_limit_seconds,
        )
        sweep = Sweep(study, make)
        _explore(sweep, planned, limits)
        _retime_outliers(sweep)
        points = sweep.points
        ran = [point for point in points if point.seconds]
        if not ran:
            raise TunefarmError(f"No size could be run. At {name}={points[0].size}: {points[0].message}")
        sweep.settle()
        curves = _Curves(ran)
        recommended, rejected = _recommend(sweep, curves, limits)
        checks = {size: sweep.measure(size) for size in predict if verify}
        curves.check_against(
            [point for point in sweep.points if point.size not in {each.size for each in points}]
        )
        return ScaleResult(
            workload=default.info.name,
            parameter=name,
            points=tuple(points),
            time=curves.time,
            memory=curves.memory,
            throughput_ceiling=curves.ceiling,
            memory_limit_bytes=memory_limit_bytes,
            latency_limit_seconds=latency_limit_seconds,
            recommended=curves.predict(recommended.size, recommended) if recommended else None,
            rejected=tuple(rejected),
            predictions=tuple(curves.predict(size, checks.get(size)) for size in predict),
            operators=operators_of(study, make(ran[0].size)) if is_skyline(default) else (),
            run=study.id,
        )


class _Curves:
    def __init__(self, ran: list[Point]) -> None:
        sizes = [point.size for point in ran]
        self.smallest, self.largest = min(sizes), max(sizes)
        self.time = fit(sizes, [point.seconds or 0 for point in ran], TIME_TOLERANCE)
        peaks = [point.peak_memory_bytes or 0 for point in ran]
        self.memory = fit(sizes, peaks, MEMORY_TOLERANCE, _MEMORY_FLOOR_BYTES)

    @property
    def ceiling(self) -> float | None:
        """What throughput tends to. Time that grows faster than the size has no such limit."""
        linear = self.time.growth == "n" and not self.time.withheld
        # Where the fixed cost still dominates, the slope is mostly noise.
        seen = self.time.slope * self.largest > self.time.constant / 2
        return 1 / self.time.slope if linear and seen else None

    def predict(self, size: int, measured: Point | None) -> Prediction:
        seconds = self.time.at(size)
        return Prediction(
            size=size,
            seconds=seconds,
            peak_memory_bytes=self.memory.at(size),
            throughput=size / seconds if seconds else None,
            extrapolated=not self.smallest <= size <= self.largest,
            measured=measured,
        )

    def check_against(self, later: list[Point]) -> None:
        """Withholds a fit that a later run has shown to be wrong by twice its tolerance."""
        for point in later:
            self.time = _checked(self.time, point.size, point.seconds, TIME_TOLERANCE, 0)
            self.memory = _checked(
                self.memory, point.size, point.peak_memory_bytes, MEMORY_TOLERANCE, _MEMORY_FLOOR_BYTES
            )


def _checked(curve: Fit, size: int, measured: float | None, tolerance: float, floor: float) -> Fit:
    predicted = curve.at(size)
    if predicted is None or measured is None:
        return curve
    error = abs(predicted - measured) / max(measured, floor)
    reason = f"it missed a later run at size {size} by {error:.0%}"
    return msgspec.structs.replace(curve, withheld=reason) if error > 2 * tolerance else curve


def _described(study: Study, candidate: StudyCandidate) -> StudyCandidate:
    """The candidate, once its sizes are known."""
    if isinstance(candidate, CodeCandidate):
        try:
            candidate.learn(study.read(candidate, "description"))
        except CandidateFailure as failure:
            raise (InputError if failure.stage is Stage.LOAD else TunefarmError)(str(failure)) from None
    return candidate


def _parameter(given: str | None, sizes: dict[str, Any]) -> str:
    whole = [name for name, value in sizes.items() if type(value) is int]
    if not whole:
        raise InputError("The workload has no size to sweep. Give it one, as in: def inputs(rng, n=1024).")
    if given is not None and given not in whole:
        raise unknown_name("size", given, whole)
    return given or next((name for name in whole if "batch" in name), whole[0])


def _explore(sweep: Sweep, planned: list[int], limits: _Limits) -> None:
    """Climbs until a size fails or passes a limit. Then it backs off, and fills in what a fit still needs."""
    for size in planned:
        point = sweep.measure(size)
        if limits.use(point) > 1:
            break
    else:
        return
    if point.seconds is None and not is_too_large(point):
        return
    for attempt in range(MAX_STEPS):
        points = sweep.points
        ran = [each.size for each in points if each.seconds]
        failed = [each.size for each in points if not each.seconds]
        if not ran and not is_too_large(points[0]):
            return
        if ran and failed and attempt == 0:
            options = [(ran[-1] + failed[0]) / 2]
        elif len(ran) > MIN_POINTS or (ran and attempt > 3 * MIN_POINTS):
            return
        else:
            gaps = sorted(itertools.pairwise(ran), key=lambda gap: gap[0] / gap[1])
            below, between = [points[0].size / 2], [math.sqrt(low * high) for low, high in gaps]
            options = between + below if ran and ran[-1] >= 4 * ran[0] else below + between
        untried = [size for size in map(limits.rounded, options) if size and size not in (*ran, *failed)]
        if untried:
            sweep.measure(untried[0])
        elif attempt:
            return


def _retime_outliers(sweep: Sweep) -> None:
    """Times again the size that spoils the fit. Noise will not come back, and a real jump in time will."""
    for _ in range(_RETIMINGS):
        ran = [point for point in sweep.points if point.seconds]
        curve = _Curves(ran).time if ran else None
        if curve and curve.withheld and curve.worst_size:
            sweep.measure(curve.worst_size, again=True)


def _recommend(sweep: Sweep, curves: _Curves, limits: _Limits) -> tuple[Point | None, list[Point]]:
    """The largest size found within the limits, and those that were proposed and turned out too large."""
    bounds = [(curves.memory, limits.memory_bytes), (curves.time, limits.seconds)]
    limited = [(curve, limit) for curve, limit in bounds if limit]
    if not limited:
        return None, []
    beyond = min((point.size for point in sweep.points if limits.use(point) > 1), default=math.inf)
    within = [point for point in sweep.points if limits.use(point) <= 1 and point.size < beyond]
    best = within[-1] if within else None
    rejected: list[Point] = []
    if any(curve.withheld for curve, _ in limited):
        return best, []
    highest = int(min(beyond - 1, MAX_EXTRAPOLATION * curves.largest))
    size = limits.rounded(min(largest_under(curve, limit * _HEADROOM, highest) for curve, limit in limited))
    for _ in range(_VERIFICATIONS):
        known = best.size if best else 0
        if size <= known:
            break
        point = sweep.measure(size)
        use = limits.use(point)
        if use <= 1:
            return point, rejected
        rejected.append(point)
        size = limits.rounded(max(size * _HEADROOM**2 / use, (known + size) / 2))
    return best, rejected
