"""Which of a log's leaders may be handed out: the best whose bytes were checked, or pass the check now."""

import logging
import platform
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from tunefarm.apply.rebuild import Rebuilder
from tunefarm.protocol.job import seal_of
from tunefarm.protocol.requests import Program, mismatch
from tunefarm.records.lines import digest
from tunefarm.records.log import Best
from tunefarm.records.naming import label
from tunefarm.records.results import BuildResult
from tunefarm.session.pipeline import Pipeline
from tunefarm.support import cpu
from tunefarm.support.errors import InputError, SetupError, TunefarmError
from tunefarm.tvm_api.targets import ACCELERATORS


@dataclass(frozen=True)
class Vetted:
    best: Best
    build: BuildResult
    checked: bool
    caveats: tuple[str, ...]
    is_as_timed: bool = False


def vetted(leaders: Sequence[Best], rebuilder: Rebuilder, pipeline: Pipeline) -> Vetted:
    """Raises InputError if the code has changed, or if all are wrong as they are now built and judged."""
    failures: list[str] = []
    for best in leaders:
        build = pipeline.builder.submit(rebuilder.order(best.trial, as_timed=False)).result()
        if build.filename is None:
            raise TunefarmError(f"The winner no longer builds: {build.error_msg}\n{build.output}".strip())
        if isinstance(verdict := _verdict_on(best, build, rebuilder, pipeline), Vetted):
            if failures:
                logging.getLogger("tunefarm").warning(
                    "A slower kernel is used, since the fastest is wrong. %s", failures[0]
                )
            return verdict
        failures.append(verdict)
    raise InputError(
        f"The winner of {label(rebuilder.info)!r} fails the check as it is now built and judged, "
        "so it is not "
        f"shipped. Tune it again. {failures[0]}"
    )


def _verdict_on(best: Best, build: BuildResult, rebuilder: Rebuilder, pipeline: Pipeline) -> Vetted | str:
    """Or what is wrong with it."""
    info, result = best.workload, best.trial.result
    then, now = (each.recipe.get("includes", {}) for each in (best.trial, build))
    if changed := ", ".join(sorted(path for path in then if then[path] not in now.values())):
        raise InputError(
            f"{label(info)!r} includes {changed}, which has changed since it was tuned. Tune it again."
        )
    knobs = best.trial.config if info.kind in ("python", "command") else {}
    program = Program(blob=digest(Path(build.filename or "").read_bytes()), format="", knobs=knobs)
    is_sealed = result.seal.endswith(f":{seal_of(program)}")
    recorded = Vetted(
        best, build, result.checked and is_sealed, (*result.caveats, *filter(None, [result.doubt])), is_sealed
    )
    task = rebuilder.task
    if task is None and (is_sealed or not (result.checked and info.module and not info.ranges)):
        return recorded
    if (
        task
        and is_sealed
        and result.basis == task.problem.basis
        and not (task.problem.strict and result.fails_under_stress)
    ):
        return replace(recorded, caveats=(*recorded.caveats, *task.problem.doubts))
    if mismatch(rebuilder.case[0], platform.node(), cpu.this_machine(), cpu.here()):
        return replace(recorded, checked=False)
    timed = build
    if interface := build.recipe.get("interface"):  # Shipped code repacks its own weights.
        timed = msgspec.structs.replace(
            build, recipe=build.recipe | {"interface": msgspec.structs.replace(interface, layouts=())}
        )
    try:
        if result.checked:
            rebuilder.answer_on(pipeline)
        verdict = pipeline.examiner.check(job := rebuilder.job(best.trial, timed))
    except SetupError:
        if info.target["kind"] not in ACCELERATORS:
            raise
        return replace(recorded, checked=False)  # This machine has no such device.
    if verdict.failure:
        return verdict.failure.error_msg
    is_checked = job.problem.checked and bool(verdict.seal) and not verdict.doubt
    return Vetted(
        best, build, is_checked, (*verdict.caveats, *filter(None, [verdict.doubt]), *job.problem.doubts)
    )
