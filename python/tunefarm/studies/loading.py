"""From a workload, a workload file or a Skyline entry file to the subject that suits it."""

import os
import re
from pathlib import Path
from typing import Any

from tunefarm.builder.local import LocalBuilder
from tunefarm.kernels.spec import Source, WorkloadLike
from tunefarm.kernels.task import load_task
from tunefarm.kernels.workload import Workload
from tunefarm.pool import Environment
from tunefarm.records.log import Log
from tunefarm.records.results import Config
from tunefarm.studies.session import Session
from tunefarm.studies.subjects import CompiledSubject, PythonSubject, Subject
from tunefarm.support.errors import InputError, require_positive, unknown_name

EnvironmentLike = Environment | str | os.PathLike[str] | None
_KERNEL_CLASS = re.compile(r"\b(Python|C|Cuda|Tir)Kernel\(")
_SKYLINE_PROVIDER = re.compile(r"\bskyline_(model|input|iteration)_provider\b")


def as_environment(given: EnvironmentLike) -> Environment:
    return given if isinstance(given, Environment) else Environment(given)


class Loader:
    """Makes a session's subjects, and builds the compiled ones with one builder."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._builder = session.own(LocalBuilder(max(session.timeout, 30), cores=session.cores))

    def subject(
        self,
        workload: WorkloadLike,
        sizes: dict[str, Any],
        knobs: Config | None = None,
        threads: int | None = None,
        environment: EnvironmentLike = None,
        tuned: str | os.PathLike[str] | None = None,
    ) -> Subject:
        """`knobs` override the untuned configuration, or the winner in the log `tuned`."""
        require_positive(threads=threads)
        source, place, knobs = Source.of(workload), as_environment(environment), knobs or {}
        text = source.text or ""
        name = workload.name if isinstance(workload, Workload) else Path(source.name or "").stem
        order = {"name": name, "path": source.name, "text": text, "pickled": source.pickled, "sizes": sizes}
        if _SKYLINE_PROVIDER.search(text):
            return PythonSubject(self._session, {**order, "kind": "skyline"}, place, threads)
        # Told from the text where that is plain, since its imports may exist only in its own environment.
        is_python = set(_KERNEL_CLASS.findall(text)) == {"Python"}
        if tuned or not is_python:
            task = load_task(workload, sizes=sizes, threads=threads)
            base = _winner(tuned, task.info.key, name) if tuned else task.baseline or {}
            if task.info.kind != "python":
                if place != Environment():
                    raise InputError(f"{name} is compiled, so no interpreter runs it. Drop its environment.")
                if task.info.kind != "tir" and (unknown := set(knobs).difference(base)):
                    raise unknown_name("knob", min(unknown), base)
                config = knobs if knobs and not tuned and task.info.kind == "tir" else {**base, **knobs}
                given = workload if isinstance(workload, Workload) else os.fspath(workload)
                return CompiledSubject(self._session, self._builder, given, task, config)
            knobs, threads = {**base, **knobs}, task.problem.threads
        subject = PythonSubject(self._session, {**order, "kind": "workload", "knobs": knobs}, place, threads)
        if not (threads or place.threads) and "threads" in text:
            subject.adopt_own_threads()
        return subject


def _winner(log: str | os.PathLike[str], key: str, name: str) -> Config:
    best = Log(log).best(key)
    if best is None:
        raise InputError(f"{log} has no successful trial of {name} at these sizes. Tune it into that log.")
    return best.trial.config
