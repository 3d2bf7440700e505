"""Did anything regress? A file of benchmarks, run side by side on exclusive cores."""

import contextlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from tunefarm.checking.check import Array, numpy_dtype
from tunefarm.device.meters import METERS
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.lines import WorkloadInfo, fingerprint
from tunefarm.records.results import MeasureResult
from tunefarm.records.status import Cause, MeasureErrorNo, Stage
from tunefarm.runner.base import Runner
from tunefarm.studies import gate
from tunefarm.studies.candidates import StudyCandidate
from tunefarm.studies.cases import CaseLoader
from tunefarm.studies.gate import Gate, Tolerances
from tunefarm.studies.study import DEFAULT_TIMEOUT_SECONDS, Listener, Study, StudyLog, StudyTimeout
from tunefarm.studies.suite_file import Case, is_selected, read_suite
from tunefarm.support.errors import InputError, SetupError, unknown_name
from tunefarm.support.options import Flag, path_flag

_TRANSIENT = (Cause.SIGNAL, Cause.EXIT, Cause.TIMEOUT, Cause.OUT_OF_MEMORY, Cause.EXCEPTION)
_RETIMINGS = 2  # For a case that looks slower than the stored one: noise only ever adds time.


class CaseResult(msgspec.Struct, frozen=True, kw_only=True):
    """`speedup` and `relative_error` are against the baseline implementation, on the same work."""

    case: str
    benchmark: str
    implementation: str
    sizes: dict[str, Any]
    threads: int | None
    mode: str | None
    direction: str | None
    status: str  # ok, or the failure's cause.
    attempts: int
    seconds: float | None = None
    interval: tuple[float, float] | None = None
    speedup: float | None = None
    relative_error: float | None = None
    checked: bool = False
    gflops: float | None = None
    gigabytes_per_second: float | None = None
    peak_memory_bytes: float | None = None
    compile_seconds: float | None = None
    instructions: float | None = None
    message: str = ""
    output: str = ""


class SuiteResult(msgspec.Struct, frozen=True, kw_only=True):
    """`passed` is false if no case succeeded, or the gate failed."""

    cases: tuple[CaseResult, ...]
    gate: Gate | None
    passed: bool
    run: str = ""


@dataclass
class _Outcome:
    case: Case
    result: MeasureResult
    candidate: StudyCandidate | None = None
    outputs: list[Array] | None = None
    attempts: int = 1


_TOLERANCE = Flag("The growth that the gate allows, as a fraction.")
_METERS = Flag(
    "Any of time, memory, compile, instructions. Default: time,memory.",
    typed=str | None,
    parse=lambda text: [meter.strip() for meter in text.split(",")],
)


def suite(
    path: str | os.PathLike[str],
    *,
    only: Annotated[Sequence[str], Flag("Run only such cases.", "GLOB", typed=list[str] | None)] = (),
    skip: Annotated[Sequence[str], Flag("Leave out such cases.", "GLOB", typed=list[str] | None)] = (),
    meters: Annotated[Sequence[str], _METERS] = ("memory",),
    against: Annotated[str | os.PathLike[str] | None, path_flag("Gate against its latest suite.")] = None,
    time_tolerance: Annotated[float, _TOLERANCE] = Tolerances.time,
    instructions_tolerance: Annotated[float, _TOLERANCE] = Tolerances.instructions,
    memory_tolerance: Annotated[float, _TOLERANCE] = Tolerances.memory,
    allow_missing: Annotated[bool, Flag("Pass the gate though a stored case is gone.")] = False,
    retries: Annotated[int, Flag("Further attempts at a case that fails to run.", least=0)] = 1,
    timeout: StudyTimeout = DEFAULT_TIMEOUT_SECONDS,
    cores: Sequence[int] | None = None,
    log: StudyLog = None,
    on_event: Listener | None = None,
    runner: Runner | None = None,
) -> SuiteResult:
    """Runs the cases that `only` and `skip` select. Time is always measured, and `meters` as well."""
    only, skip, meters = (
        [given] if isinstance(given, str) else list(given) for given in (only, skip, meters)
    )
    meters = [meter for meter in dict.fromkeys(meters) if meter != "time"]
    if unknown := set(meters).difference(METERS):
        raise unknown_name("meter", min(unknown), ["time", *METERS])
    if retries < 0:
        raise InputError(f"retries must be 0 or more, not {retries}.")
    tolerances = Tolerances(time_tolerance, instructions_tolerance, memory_tolerance)
    every = read_suite(path)
    cases = [case for case in every if is_selected(case.id, only, skip)]
    if not cases:
        listed = ", ".join(case.id for case in every[:10]) or "none that is enabled"
        raise InputError(f"No case of {path} is selected. It has: {listed}.")
    stored_id, stored = ("", {}) if against is None else gate.stored_run(against)
    stored = {case: result for case, result in stored.items() if is_selected(case, only, skip)}

    rows: dict[str, CaseResult] = {}
    results: dict[str, MeasureResult] = {}
    with Study("suite", runner, log, on_event, timeout, cores) as study:
        # A device that cannot serve the suite is an error, and no failure of each case.
        study.probe({}, 1, "valgrind" if "instructions" in meters else "environment")
        study.begin(suite=str(Path(path).absolute()), cases=[case.id for case in cases], meters=meters)
        plan = _Plan(study, meters, retries, stored, tolerances)
        baselines = _Baselines(cases)
        outcomes = plan.run(cases, CaseLoader(study, Path(path).absolute().parent))
        for outcome in study.enter_context(contextlib.closing(outcomes)):
            case, candidate = outcome.case, outcome.candidate
            info = candidate.info if candidate else _unloaded(case)
            if candidate:
                study.record(candidate, outcome.result, case=case.id)
            else:
                study.log_trial(info, {}, outcome.result, case=case.id)
            results[case.id], rows[case.id] = outcome.result, _row(outcome, info)
            for compared, changes in baselines.add(outcome):
                rows[compared] = msgspec.structs.replace(rows[compared], **changes)
            study.emit("case", **msgspec.structs.asdict(rows[case.id]))
    results = {case.id: results[case.id] for case in cases}
    verdict = None if against is None else gate.judge(stored_id, stored, results, tolerances, allow_missing)
    passed = any(result.ok for result in results.values()) and (verdict is None or verdict.passed)
    return SuiteResult(
        cases=tuple(rows[case.id] for case in cases), gate=verdict, passed=passed, run=study.id
    )


@dataclass
class _Plan:
    study: Study
    meters: Sequence[str]
    retries: int
    stored: dict[str, MeasureResult]
    tolerances: Tolerances

    def run(self, cases: list[Case], loader: CaseLoader) -> Generator[_Outcome, None, None]:
        """Everything is built before anything is timed, so that no case is timed beside a compiler."""
        ready = []
        for case in cases:
            try:
                ready.append((case, loader.load(case)))
            except (CandidateFailure, InputError, SetupError) as error:
                yield _Outcome(case, _failed(error))
        groups = {group: rank for rank, group in enumerate(dict.fromkeys(case.group for case in cases))}
        ready.sort(key=lambda entry: groups[entry[0].group])  # Rivals run close in time.
        with self.study.side_by_side([partial(self._attempts, *entry) for entry in ready]) as futures:
            for future in as_completed(futures):
                yield future.result()

    def _attempts(self, case: Case, candidate: StudyCandidate) -> _Outcome:
        for attempt in range(1, self.retries + 2):
            try:
                result, outputs = self._measure(case, candidate)
            except (CandidateFailure, InputError, SetupError) as error:
                result, outputs = _failed(error), None
            outcome = _Outcome(case, result, candidate, outputs, attempt)
            if result.stage != Stage.RUN or result.cause not in _TRANSIENT:
                break
        return outcome

    def _measure(self, case: Case, candidate: StudyCandidate) -> tuple[MeasureResult, list[Array] | None]:
        study = self.study
        result = study.meet([candidate], outputs=True)[0]
        outputs = candidate.description.pop("outputs", [])
        if not result.ok:
            return result, None
        if any(each.role in ("output", "inout") for each in candidate.job().problem.arguments):
            with contextlib.suppress(SetupError):  # A stock server gives none, and the error stays unknown.
                outputs = study.read(candidate, "outputs")
        readers: dict[str, Callable[[], float]] = {
            "memory": lambda: study.read(candidate, "memory"),
            "compile": lambda: study.compile_seconds(candidate),
            "instructions": lambda: sum(study.instructions(candidate).values()),
        }
        meters = {METERS[meter]: (float(readers[meter]()),) for meter in self.meters}
        result = msgspec.structs.replace(result, meters=meters)
        for _ in range(_RETIMINGS if case.id in self.stored else 0):
            suspicions = gate.regressions(case.id, self.stored[case.id], result, self.tolerances)
            if all(each.meter != "time" for each in suspicions):
                break
            again = msgspec.structs.replace(study.meet([candidate])[0], meters=meters)
            result = min(result, again, key=lambda each: each.seconds or math.inf)
        return result, [np.frombuffer(data, dtype) for dtype, data in outputs]


class _Baselines:
    """Compares each case with its group's baseline once both are done, and then lets their outputs go."""

    def __init__(self, cases: list[Case]) -> None:
        self._sizes = Counter(case.group for case in cases)
        self._done: defaultdict[tuple[Any, ...], list[_Outcome]] = defaultdict(list)
        self._baseline_of = {
            case.group: case.id for case in reversed(cases) if case.implementation == case.baseline
        }

    def add(self, outcome: _Outcome) -> Iterator[tuple[str, dict[str, float | None]]]:
        group = outcome.case.group
        (done := self._done[group]).append(outcome)
        base = next((each for each in done if each.case.id == self._baseline_of.get(group)), None)
        for each in done if base is outcome else [outcome]:
            if base and base.result.seconds and each.result.seconds:
                speedup = base.result.seconds / each.result.seconds
                error = relative_error(each.outputs, base.outputs)
                yield each.case.id, {"speedup": speedup, "relative_error": error}
        if len(done) == self._sizes[group]:
            for each in self._done.pop(group):
                each.outputs = None


def relative_error(got: Sequence[Array] | None, wanted: Sequence[Array] | None) -> float | None:
    """The largest difference over the largest wanted magnitude. None where the two cannot be compared."""
    if not got or not wanted or [each.size for each in got] != [each.size for each in wanted]:
        return None
    worst = 0.0
    for mine, theirs in zip(got, wanted, strict=True):
        kind = np.result_type(mine, theirs, np.float64)
        a, b = mine.astype(kind), theirs.astype(kind)
        differing = (a != b) & ~(np.isnan(a) & np.isnan(b))
        if differing.any():
            gap = float(np.abs(a[differing] - b[differing]).max())
            scale = float(np.abs(b[np.isfinite(b)]).max(initial=0)) or 1.0
            worst = max(worst, math.inf if math.isnan(gap) else gap / scale)
    return worst


def _failed(error: Exception) -> MeasureResult:
    if isinstance(error, CandidateFailure):
        return error.result()
    stage, cause = Stage.INSTANTIATE, Cause.INVALID_CONFIG
    return CandidateFailure(MeasureErrorNo.INSTANTIATION_ERROR, stage, cause, str(error)).result()


def _unloaded(case: Case) -> WorkloadInfo:
    name = f"{case.benchmark}/{case.implementation}"
    return WorkloadInfo(
        key=fingerprint(case.id), name=name, kind="unknown", target={"kind": "unknown"}, sizes=case.sizes
    )


def _row(outcome: _Outcome, info: WorkloadInfo) -> CaseResult:
    case, result = outcome.case, outcome.result
    moved = 0  # Each argument once: the least that the kernel can have read or written.
    if case.settings.workload is not None:
        moved = sum(
            numpy_dtype(dtype).itemsize * math.prod(shape) for dtype, shape in info.arguments if shape
        )

    def billions_per_second(amount: float | None) -> float | None:
        return amount / result.seconds / 1e9 if amount and result.seconds else None

    return CaseResult(
        case=case.id,
        benchmark=case.benchmark,
        implementation=case.implementation,
        sizes=case.sizes,
        threads=outcome.candidate.threads if outcome.candidate else case.threads,
        mode=case.mode,
        direction=case.direction,
        status="ok" if result.ok else result.cause or "failed",
        attempts=outcome.attempts,
        seconds=result.seconds,
        interval=result.interval,
        checked=result.checked,
        gflops=billions_per_second(info.flops),
        gigabytes_per_second=billions_per_second(moved),
        peak_memory_bytes=gate.reading(result, "memory"),
        compile_seconds=gate.reading(result, "compile"),
        instructions=gate.reading(result, "instructions"),
        message=result.error_msg or " ".join(result.caveats),
        output=result.output,
    )
