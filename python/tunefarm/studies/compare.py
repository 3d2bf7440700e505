"""Did the change help? Two workloads, or one in two environments, with the process as the replicate."""

import os
import random
import statistics
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal

import msgspec

from tunefarm.device.meters.callgrind import Counts
from tunefarm.kernels.spec import WorkloadLike
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.naming import label
from tunefarm.records.results import Config, MeasureResult
from tunefarm.records.status import Stage
from tunefarm.runner.base import Runner
from tunefarm.studies.candidates import StudyCandidate
from tunefarm.studies.loading import EnvironmentLike, load_workload
from tunefarm.studies.study import DEFAULT_TIMEOUT_SECONDS, Listener, Study, StudyLog, StudyTimeout
from tunefarm.support.errors import InputError, TunefarmError, require_positive
from tunefarm.support.options import PYTHON, Flag, Sizes, Threads, knobs_flag, path_flag
from tunefarm.timing import rules
from tunefarm.timing.statistics import Estimate, over_looks, paired_ratio

Verdict = Literal["faster", "slower", "same", "inconclusive"]

MIN_PAIRS = rules.FRESH_MIN_ROUNDS
DEFAULT_MAX_PAIRS = 21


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
    caveats: tuple[str, ...] = ()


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


def verdict_of(ratio: Estimate, margin: float, max_pairs: int = DEFAULT_MAX_PAIRS) -> Verdict:
    """It allows for being asked after each pair up to `max_pairs`."""
    ratio = over_looks(ratio, MIN_PAIRS, max_pairs)
    if 1 - margin <= ratio.low and ratio.high <= 1 + margin:
        return "same"
    return "slower" if ratio.low > 1 else "faster" if ratio.high < 1 else "inconclusive"


def compare(
    a: WorkloadLike,
    b: WorkloadLike | None = None,
    *,
    python_a: Annotated[EnvironmentLike, PYTHON] = None,
    python_b: Annotated[EnvironmentLike, PYTHON] = None,
    knobs_a: Annotated[Config | None, knobs_flag("Set a knob of A.", "knob-a")] = None,
    knobs_b: Annotated[Config | None, knobs_flag("Set a knob of B.", "knob-b")] = None,
    tuned_b: Annotated[str | os.PathLike[str] | None, path_flag("Give B this log's winner.")] = None,
    sizes: Sizes = None,
    threads: Threads = None,
    instructions: Annotated[bool, Flag("Count instructions by function too, with valgrind.")] = False,
    margin: Annotated[float, Flag("The fraction within which two times are the same.")] = 0.02,
    max_pairs: Annotated[int, Flag("The most pairs of processes to run.")] = DEFAULT_MAX_PAIRS,
    seed: Annotated[int | None, Flag("Fixes the order in which the sides start.")] = None,
    timeout: StudyTimeout = DEFAULT_TIMEOUT_SECONDS,
    cores: Sequence[int] | None = None,
    log: StudyLog = None,
    on_event: Listener | None = None,
    runner: Runner | None = None,
) -> Comparison:
    """Times `b` (by default `a` again) against `a`. Raises TunefarmError if either cannot be measured."""
    require_positive(margin=margin)
    if margin >= 1:
        raise InputError(f"margin is a fraction, such as 0.02 for 2%, not {margin:g}.")
    if max_pairs < MIN_PAIRS:
        raise InputError(f"A 99% interval needs at least {MIN_PAIRS} pairs, not {max_pairs}.")
    with Study("compare", runner, log, on_event, timeout, cores) as study:
        if instructions:
            study.probe({}, 1, "valgrind")
        sides = [
            load_workload(study, a, sizes or {}, knobs_a, threads, python_a),
            load_workload(study, a if b is None else b, sizes or {}, knobs_b, threads, python_b, tuned_b),
        ]
        probes = [msgspec.to_builtins(side.environment) for side in sides]
        study.begin(environments=probes, margin=margin, max_pairs=max_pairs, seed=seed)
        times = _time_pairs(study, sides, margin, max_pairs, random.Random(seed))
        counts = _count(study, sides, times) if instructions else [None, None]
    ratio = paired_ratio(times[1], times[0])
    return Comparison(
        ratio=ratio.value,
        interval=over_looks(ratio, MIN_PAIRS, max_pairs).interval,
        verdict=verdict_of(ratio, margin, max_pairs),
        margin=margin,
        pair_ratios=tuple(second / first for first, second in zip(*times, strict=True)),
        a=_side(sides[0], statistics.median(times[0]), counts[0]),
        b=_side(sides[1], statistics.median(times[0]) * ratio.value, counts[1]),
        functions=differences(counts[0] or {}, counts[1] or {}),
        run=study.id,
    )


def differences(a: Counts, b: Counts) -> tuple[FunctionDifference, ...]:
    rows = [
        FunctionDifference(function=name, a=a.get(name, 0), b=b.get(name, 0), difference=change)
        for name in {**a, **b}
        if (change := b.get(name, 0) - a.get(name, 0))
    ]
    return tuple(sorted(rows, key=lambda row: -abs(row.difference)))


def _time_pairs(
    study: Study, sides: list[StudyCandidate], margin: float, max_pairs: int, rng: random.Random
) -> list[list[float]]:
    """Each side's time in each pair of processes. Pairs are added until there is a verdict."""
    times: list[list[float]] = [[], []]
    for pair in range(1, max_pairs + 1):
        order = rng.sample(range(2), 2)  # Whatever comes of starting first falls on either side alike.
        met = study.meet([sides[index] for index in order])
        for index, result in sorted((order[position], result) for position, result in met.items()):
            if result.seconds is None:
                raise _failed(study, "ab"[index], sides[index], result)
            times[index].append(result.seconds)
            study.record(sides[index], result, side="ab"[index], pair=pair)
        first, second = times[0][-1], times[1][-1]
        study.emit("pair", pair=pair, a_seconds=first, b_seconds=second, ratio=second / first)
        if verdict_of(paired_ratio(times[1], times[0]), margin, max_pairs) != "inconclusive":
            break
    return times


def _count(study: Study, sides: list[StudyCandidate], times: list[list[float]]) -> list[Counts | None]:
    with study.side_by_side([partial(study.instructions, side) for side in sides]) as futures:
        for name, side, own, future in zip("ab", sides, times, futures, strict=True):
            try:
                total = sum(future.result().values())
            except CandidateFailure as failure:
                raise _failed(study, name, side, failure.result()) from None
            result = MeasureResult(
                costs=tuple(own),
                seconds=statistics.median(own),
                checked=side.checked,
                meters={"instructions": (total,)},
            )
            study.record(side, result, side=name, functions=future.result())
            study.emit("instructions", side=name, instructions=total)
    return [future.result() for future in futures]


def _failed(study: Study, name: str, side: StudyCandidate, result: MeasureResult) -> TunefarmError:
    if result.farm_fault:
        return TunefarmError(f"The farm could not finish the comparison: {result.error_msg}")
    study.record(side, result, side=name)
    error = InputError if result.stage == Stage.LOAD else TunefarmError
    return error(f"Side {name.upper()} ({side.info.name}) failed: {result.error_msg}")


def _side(side: StudyCandidate, seconds: float, counts: Counts | None) -> ComparedSide:
    return ComparedSide(
        workload=label(side.info),
        knobs=side.knobs,
        seconds=seconds,
        checked=side.checked,
        python=side.environment.executable,
        python_version=side.environment.python_version,
        packages=side.environment.packages,
        environment=side.environment.fingerprint,
        instructions=None if counts is None else sum(counts.values()),
        caveats=side.caveats,
    )
