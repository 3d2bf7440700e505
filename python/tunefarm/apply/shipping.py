"""Whether the bytes that are about to be shipped are the ones that were checked, or pass the check now."""

import os
import platform
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tunefarm.apply.rebuild import Rebuilder
from tunefarm.checking.arguments import blob_name
from tunefarm.protocol.description import mismatch
from tunefarm.protocol.job import program_seal
from tunefarm.protocol.requests import Problem
from tunefarm.records.log import Best
from tunefarm.records.naming import label
from tunefarm.records.results import BuildResult
from tunefarm.runner.local import LocalRunner
from tunefarm.support import machine
from tunefarm.support.errors import InputError

_CALL_SECONDS = 600.0  # It has been timed once, so this only has to catch a hang.


@dataclass(frozen=True)
class Shipment:
    checked: bool
    caveats: tuple[str, ...] = ()


def verdict_on(best: Best, build: BuildResult, rebuilder: Rebuilder) -> Shipment:
    """Raises InputError if the winner's code has changed, or if it is wrong as it has now been built."""
    result, name = best.trial.result, label(best.workload)
    then, now = (each.recipe.get("includes", {}) for each in (best.trial, build))
    if result.basis and sorted(then.values()) != sorted(now.values()):
        changed = ", ".join(sorted(path for path in then | now if then.get(path) != now.get(path)))
        raise InputError(f"{name!r} includes {changed}, which has changed since it was tuned. Tune it again.")
    same_bytes = result.seal.endswith(program_seal(blob_name(Path(build.filename or "").read_bytes()), {}))
    recorded = Shipment(result.checked and same_bytes, result.caveats)
    has_file = rebuilder.was_named or os.path.isfile(best.workload.source or "")
    if not has_file and (same_bytes or not result.checked):  # Then nothing that it rests on can have changed.
        return recorded
    if interface := build.recipe.get("interface"):  # Shipped code repacks its own weights.
        unpacked = msgspec.structs.replace(interface, layouts=())
        build = msgspec.structs.replace(build, recipe={"interface": unpacked})
    job = rebuilder.job(best.trial, build)
    doubts = tuple(job.problem.doubts)
    if job.seal == result.seal:
        return Shipment(job.problem.checked, result.caveats + doubts)
    if not _runs_here(job.problem):
        return Shipment(False, result.caveats)
    with LocalRunner(timeout=_CALL_SECONDS) as runner:
        verdict = runner.deep_check(job)
    if verdict.failure:
        raise InputError(
            f"The winner of {name!r} fails the check as it is now built and judged, so it is not shipped. "
            f"Tune it again. {verdict.failure.error_msg}"
        )
    return Shipment(job.problem.checked and bool(verdict.seal), verdict.caveats + doubts)


def _runs_here(problem: Problem) -> bool:
    here = machine.architecture(platform.machine())
    return not mismatch(problem, platform.node(), here, machine.cpu_features())
