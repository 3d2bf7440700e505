"""Did the change help? Two workloads, or one in two environments, with the process as the replicate."""

import contextlib
import os
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from tunefarm.device.meters.callgrind import Counts
from tunefarm.device.meters.instructions import find_valgrind
from tunefarm.kernels.spec import WorkloadLike
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.naming import label
from tunefarm.records.results import Config, MeasureResult
from tunefarm.records.status import Stage
from tunefarm.session.journal import LogLike
from tunefarm.studies import pairing
from tunefarm.studies.loading import EnvironmentLike, Loader
from tunefarm.studies.pairing import Ring, SideFailed
from tunefarm.studies.session import DEFAULT_TIMEOUT_SECONDS, Listener, Session
from tunefarm.studies.subjects import CompiledSubject, Subject
from tunefarm.support.errors import InputError, TunefarmError, require_positive
from tunefarm.timing import rules
from tunefarm.timing.statistics import Estimate, paired_ratio

Verdict = Literal["faster", "slower", "same", "inconclusive"]

MIN_PAIRS = rules.FRESH_MIN_ROUNDS
DEFAULT_MAX_PAIRS = 21
_MIN_STAGE_SECONDS = 0.06
_MIN_STAGE_ROUNDS = 5


class ComparedSide(msgspec.Struct, frozen=True, kw_only=True):
    workload: str
    knobs: Config
    seconds: float
    checked: bool
    python: str
    python_version: str
    packages: dict[str, str]
    environment: str
    instructions: float | None = None


class FunctionDifference(msgspec.Struct, frozen=True, kw_only=True):
    """Instructions per call inside one function."""

    function: str
    a: float
    b: float
    difference: float


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    """`ratio` is B's time over A's, the median over pairs of processes, with its 99% `interval`."""

    ratio: float
    interval: tuple[float, float]
    verdict: Verdict
    margin: float
    pair_ratios: tuple[float, ...]
    a: ComparedSide
    b: ComparedSide
    functions: tuple[FunctionDifference, ...] = ()  # Those that differ, by most first.
    run: str = ""


def verdict_of(ratio: Estimate, margin: float) -> Verdict:
    if 1 - margin <= ratio.low and ratio.high <= 1 + margin:
        return "same"
    return "slower" if ratio.low > 1 else "faster" if ratio.high < 1 else "inconclusive"


def compare(
    a: WorkloadLike,
    b: WorkloadLike | None = None,
    *,
    python_a: EnvironmentLike = None,
    python_b: EnvironmentLike = None,
    knobs_a: Config | None = None,
    knobs_b: Config | None = None,
    tuned_b: str | os.PathLike[str] | None = None,
    sizes: dict[str, Any] | None = None,
    threads: int | None = None,
    instructions: bool = False,
    margin: float = 0.02,
    max_pairs: int = DEFAULT_MAX_PAIRS,
    seed: int | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    cores: Sequence[int] | None = None,
    log: LogLike | None = None,
    on_event: Listener | None = None,
) -> Comparison:
    """Times `b` (by default `a` again) against `a`. Raises TunefarmError if either cannot be measured."""
    require_positive(margin=margin)
    if margin >= 1:
        raise InputError(f"margin is a fraction, such as 0.02 for 2%, not {margin:g}.")
    if max_pairs < MIN_PAIRS:
        raise InputError(f"A 99% interval needs at least {MIN_PAIRS} pairs, not {max_pairs}.")
    if instructions:
        find_valgrind()
    with Session("compare", log, on_event, timeout, cores) as session:
        loader = Loader(session)
        subjects = [
            loader.subject(a, sizes or {}, knobs_a, threads, python_a),
            loader.subject(a if b is None else b, sizes or {}, knobs_b, threads, python_b, tuned_b),
        ]
        probes = [msgspec.to_builtins(subject.environment.probe()) for subject in subjects]
        session.begin(environments=probes, margin=margin, max_pairs=max_pairs, seed=seed)
        try:
            times = _time_pairs(session, subjects, margin, max_pairs, random.Random(seed))
            counts = _count(session, subjects, times) if instructions else [None, None]
        except SideFailed as failed:
            subject, failure, name = failed.subject, failed.failure, "ab"[subjects.index(failed.subject)]
            result = msgspec.structs.replace(failure.result(), environment=subject.fingerprint)
            session.record(subject.info, subject.knobs, result, side=name)
            error = InputError if failure.stage is Stage.LOAD else TunefarmError
            raise error(f"Side {name.upper()} ({subject.info.name}) failed: {failure}") from None
        ratio = paired_ratio(times[1], times[0])
        return Comparison(
            ratio=ratio.value,
            interval=ratio.interval,
            verdict=verdict_of(ratio, margin),
            margin=margin,
            pair_ratios=tuple(second / first for first, second in zip(*times, strict=True)),
            a=_side(subjects[0], statistics.median(times[0]), counts[0]),
            b=_side(subjects[1], statistics.median(times[0]) * ratio.value, counts[1]),
            functions=differences(counts[0] or {}, counts[1] or {}),
            run=session.id,
        )


def differences(a: Counts, b: Counts) -> tuple[FunctionDifference, ...]:
    rows = [
        FunctionDifference(function=name, a=a.get(name, 0), b=b.get(name, 0), difference=change)
        for name in {**a, **b}
        if (change := b.get(name, 0) - a.get(name, 0))
    ]
    return tuple(sorted(rows, key=lambda row: -abs(row.difference)))


def _time_pairs(
    session: Session, subjects: list[Subject], margin: float, max_pairs: int, rng: random.Random
) -> list[list[float]]:
    """Each side's time in each pair of processes. Pairs are added until there is a verdict."""
    times: list[list[float]] = [[], []]
    compiled = [subject for subject in subjects if isinstance(subject, CompiledSubject)]
    runner = compiled[0].runner(session.cores) if pairing.share_a_problem(subjects) else None
    for pair in range(1, max_pairs + 1):
        order = rng.sample(range(2), 2)  # Whatever comes of starting first falls on either side alike.
        results = runner and pairing.meet_in_runner(runner, [compiled[index] for index in order])
        results = results or _fresh_pair(session, [subjects[index] for index in order], pair == 1)
        for index, result in sorted(zip(order, results, strict=True), key=lambda entry: entry[0]):
            times[index].append(result.seconds or 0.0)
            session.record(subjects[index].info, subjects[index].knobs, result, side="ab"[index], pair=pair)
        first, second = times[0][-1], times[1][-1]
        session.emit("pair", pair=pair, a_seconds=first, b_seconds=second, ratio=second / first)
        if pair >= MIN_PAIRS and verdict_of(paired_ratio(times[1], times[0]), margin) != "inconclusive":
            break
    return times


def _fresh_pair(session: Session, subjects: list[Subject], with_check: bool) -> list[MeasureResult]:
    with Ring.open(session, subjects) as ring, contextlib.ExitStack() as stack:
        began = time.monotonic()
        sides = [stack.enter_context(ring.side(subject, with_check)) for subject in subjects]
        # Where processes are slow to start, more rounds in each are cheaper than more pairs.
        worthwhile = min((time.monotonic() - began) / 4, rules.SELECTION_SECONDS)
        rounds = min(_MIN_STAGE_ROUNDS * sum(side.call_seconds for side in sides), session.timeout)
        return pairing.meet(sides, max(_MIN_STAGE_SECONDS, worthwhile, rounds))


def _count(session: Session, subjects: list[Subject], times: list[list[float]]) -> list[Counts | None]:
    def count(subject: Subject) -> Counts:
        with session.reserve(1) as cores:
            try:
                return subject.instructions(cores)
            except CandidateFailure as failure:
                raise SideFailed(subject, failure) from None

    found: list[Counts | None] = []
    with session.threads() as pool:
        for name, subject, own, counts in zip("ab", subjects, times, pool.map(count, subjects), strict=True):
            total = sum(counts.values())
            result = MeasureResult(
                costs=tuple(own),
                seconds=statistics.median(own),
                checked=subject.checked,
                meters={"instructions": (total,)},
                environment=subject.fingerprint,
            )
            session.record(subject.info, subject.knobs, result, side=name, functions=counts)
            session.emit("instructions", side=name, instructions=total)
            found.append(counts)
    return found


def _side(subject: Subject, seconds: float, counts: Counts | None) -> ComparedSide:
    probe = subject.environment.probe()
    return ComparedSide(
        workload=label(subject.info),
        knobs=subject.knobs,
        seconds=seconds,
        checked=subject.checked,
        python=probe.executable,
        python_version=probe.python_version,
        packages=probe.packages,
        environment=subject.fingerprint,
        instructions=None if counts is None else sum(counts.values()),
    )
