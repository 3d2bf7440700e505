"""A suite's results against a stored run: what regressed, what is new and what is gone."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from tunefarm.device.meters import METERS
from tunefarm.records.lines import Run, Trial
from tunefarm.records.log import Log
from tunefarm.records.results import MeasureResult
from tunefarm.support.errors import InputError, require_positive

_MEMORY_SLACK_BYTES = 1 << 20  # The interpreter's own arenas come and go by this much.


@dataclass(frozen=True)
class Tolerances:
    """How much each meter may grow, as a fraction."""

    time: float = 0.25
    instructions: float = 0.01
    memory: float = 0.10

    def __post_init__(self) -> None:
        require_positive(**{f"The {name} tolerance": value for name, value in vars(self).items()})


class Regression(msgspec.Struct, frozen=True, kw_only=True):
    case: str
    meter: str  # time, instructions, memory, or status for a case that now fails.
    before: float | None = None
    after: float | None = None
    ratio: float | None = None


class Gate(msgspec.Struct, frozen=True, kw_only=True):
    run: str  # The stored one.
    passed: bool
    regressions: tuple[Regression, ...]
    added: tuple[str, ...]
    missing: tuple[str, ...]


def stored_run(path: str | os.PathLike[str]) -> tuple[str, dict[str, MeasureResult]]:
    """The id and results, by case, of the log's latest suite that ran to its end."""
    planned: dict[str, set[str]] = {}
    results: dict[str, dict[str, MeasureResult]] = {}
    for line in Log(path).lines():
        if isinstance(line, Run) and line.command == "suite":
            planned[line.id], results[line.id] = set(line.settings.get("cases", ())), {}
        elif isinstance(line, Trial) and line.run in results and "case" in line.recipe:
            results[line.run][line.recipe["case"]] = line.result
    for run in reversed(planned):
        if planned[run] and planned[run] <= results[run].keys():
            return run, results[run]
    raise InputError(f"{path} holds no finished suite. Store one with: tunefarm suite FILE --log {path}")


def reading(result: MeasureResult, meter: str) -> float | None:
    return result.seconds if meter == "time" else next(iter(result.meters.get(METERS[meter], ())), None)


def regressions(
    case: str, before: MeasureResult, after: MeasureResult, tolerances: Tolerances
) -> list[Regression]:
    """Where both runs counted instructions, those stand in for the time, which a busy machine distorts."""
    if not (before.ok and after.ok):
        return [Regression(case=case, meter="status")] if before.ok else []
    counted = reading(before, "instructions") and reading(after, "instructions")
    found = []
    for meter in ("instructions" if counted else "time", "memory"):
        old, new = reading(before, meter), reading(after, meter)
        slack = _MEMORY_SLACK_BYTES if meter == "memory" else 0
        if old is not None and new is not None and new > old * (1 + getattr(tolerances, meter)) + slack:
            found.append(
                Regression(case=case, meter=meter, before=old, after=new, ratio=new / old if old else None)
            )
    return found


def judge(
    run: str,
    before: Mapping[str, MeasureResult],
    after: Mapping[str, MeasureResult],
    tolerances: Tolerances,
    allow_missing: bool,
) -> Gate:
    shared = [case for case in after if case in before]
    worse = [each for case in shared for each in regressions(case, before[case], after[case], tolerances)]
    missing = tuple(case for case in before if case not in after)
    return Gate(
        run=run,
        passed=not worse and (allow_missing or not missing),
        regressions=tuple(worse),
        added=tuple(case for case in after if case not in before),
        missing=missing,
    )
