"""From a workload, a workload file or a Skyline entry file to the candidate that suits it."""

import contextlib
import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

from tunefarm.kernels.spec import Source, WorkloadLike
from tunefarm.kernels.task import Job, MeasureInput
from tunefarm.kernels.workload import Workload
from tunefarm.pool import Environment
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.log import Log
from tunefarm.records.results import Config
from tunefarm.studies.candidates import CodeCandidate, CompiledCandidate, StudyCandidate
from tunefarm.studies.study import Study
from tunefarm.support.errors import InputError, require_positive, unknown_name

EnvironmentLike = Environment | str | os.PathLike[str] | None
Place = dict[str, Any]  # The interpreter and its variables, where they are not the device's own.
_KERNEL_CLASS = re.compile(r"\b(Python|C|Cuda|OpenCL|Tir)Kernel\(")
_SKYLINE_PROVIDER = re.compile(r"\bskyline_(model|input|iteration)_provider\b")


def place_of(given: EnvironmentLike, env: dict[str, str] | None = None) -> Place:
    """The device looks the interpreter up, since on a farm it need not exist here."""
    if isinstance(given, Environment):
        return place_of(None if given.executable == sys.executable else given.executable, dict(given.env))
    python = None if given is None else os.path.abspath(given) if os.path.exists(given) else os.fspath(given)
    return ({} if python is None else {"python": python}) | ({"env": env} if env else {})


def load_code(study: Study, order: dict[str, Any], place: Place, threads: int | None) -> CodeCandidate:
    environment = study.environment(place, threads or 1)
    return CodeCandidate(threads or 1, environment, order.get("knobs", {}), {**order, **place})


def load_workload(
    study: Study,
    workload: WorkloadLike,
    sizes: dict[str, Any],
    knobs: Config | None = None,
    threads: int | None = None,
    python: EnvironmentLike | Place = None,
    tuned: str | os.PathLike[str] | None = None,
) -> StudyCandidate:
    """`knobs` override the untuned configuration, or the winner in the log `tuned`. A kernel is built."""
    require_positive(threads=threads)
    threads = threads or (python.threads if isinstance(python, Environment) else None)
    source, knobs = Source.of(workload), knobs or {}
    place, text = python if isinstance(python, dict) else place_of(python), source.text or ""
    name = workload.name if isinstance(workload, Workload) else Path(source.name or "").stem
    order = {"name": name, "path": source.name, "text": text, "pickled": source.pickled, "sizes": sizes}
    if _SKYLINE_PROVIDER.search(text):
        return load_code(study, {**order, "kind": "skyline"}, place, threads)
    # Told from the text where that is plain, since its imports may exist only in its own environment.
    is_python = set(_KERNEL_CLASS.findall(text)) == {"Python"}
    if tuned or not is_python:
        task = study.pipeline.load(workload, sizes, threads=threads)
        base = _winner(tuned, task.info.key, name) if tuned else task.baseline or {}
        threads = task.problem.threads
        if task.info.kind != "python":
            if place:
                raise InputError(f"{name} is compiled, so no interpreter runs it. Drop its environment.")
            if task.info.kind != "tir" and (unknown := set(knobs).difference(base)):
                raise unknown_name("knob", min(unknown), base)
            config = knobs if knobs and not tuned and task.info.kind == "tir" else {**base, **knobs}
            candidate = MeasureInput(task, config)
            (build,) = study.pipeline.builder.build([candidate])
            compiled = CompiledCandidate(
                threads, study.environment({}, threads), config, workload, candidate, build
            )
            compiled.to_examine = compiled.job
            return compiled
        knobs = {**base, **knobs}
    order |= {"kind": "workload", "knobs": knobs}
    if not threads and "threads" in text:  # They must be known before the process that is timed starts.
        with contextlib.suppress(CandidateFailure):
            threads = study.read(load_code(study, order, place, 1), "description")["threads"]
    code = load_code(study, order, place, threads)
    if not place:  # The deep check runs in the device's own interpreter.
        code.to_examine = partial(_as_tuned, study, workload, sizes, code)
    return code


def _as_tuned(study: Study, workload: WorkloadLike, sizes: dict[str, Any], code: CodeCandidate) -> Job | None:
    """None if `tune` could not take the workload, as when its arguments are a framework's own tensors."""
    try:
        candidate = MeasureInput(study.pipeline.load(workload, sizes, threads=code.threads), code.knobs)
    except InputError:
        code.to_examine = None
        return None
    (build,) = study.pipeline.builder.build([candidate])
    return None if build.error_no else candidate.job(build)


def _winner(log: str | os.PathLike[str], key: str, name: str) -> Config:
    best = Log(log).best(key)
    if best is None:
        raise InputError(f"{log} has no successful trial of {name} at these sizes. Tune it into that log.")
    return best.trial.config
