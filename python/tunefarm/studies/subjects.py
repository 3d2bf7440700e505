"""What a study measures: a compiled candidate, or Python code under an environment."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import psutil

from tunefarm.builder.local import LocalBuilder
from tunefarm.checking import check
from tunefarm.checking.check import Array
from tunefarm.checking.problem import Checking, describe_arguments
from tunefarm.device.meters.callgrind import Counts
from tunefarm.device.meters.instructions import count_instructions, countable_cpu
from tunefarm.device.meters.process import (
    COMPILER_CACHES,
    MEMORY_VARIABLES,
    MeteredProcess,
    Order,
    as_array,
)
from tunefarm.kernels.task import Job, MeasureInput, Task, load_task
from tunefarm.kernels.workload import Workload
from tunefarm.pool import Environment, Scratch
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.lines import WorkloadInfo, fingerprint
from tunefarm.records.results import BuildResult, Config, MeasureResult
from tunefarm.records.status import Cause, Stage
from tunefarm.runner.local import LocalRunner
from tunefarm.studies.session import Session
from tunefarm.timing.routine import Routine
from tunefarm.timing.settings import Timing


def as_failure(result: MeasureResult | BuildResult) -> CandidateFailure:
    stage, cause = Stage(result.stage or Stage.RUN), Cause(result.cause or Cause.EXCEPTION)
    return CandidateFailure(result.error_no, stage, cause, result.error_msg, result.output)


class Subject(ABC):
    """Each meter reads it in a process of its own, and may raise CandidateFailure."""

    environment: Environment
    knobs: Config
    threads: int
    checked = False  # Whether its answer has been found to match its reference.

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    @abstractmethod
    def info(self) -> WorkloadInfo: ...

    @abstractmethod
    def time(self, cores: Sequence[int]) -> tuple[MeasureResult, list[Array] | None]:
        """Leases `cores`, checks the answer and times it alone. Also gives its outputs."""

    @abstractmethod
    def compile_seconds(self, cores: Sequence[int]) -> float: ...

    @abstractmethod
    def _order(self, counting_on: Sequence[int] = ()) -> contextlib.AbstractContextManager[Order]:
        """What a metered process loads. `counting_on` names the cores, if it is to run under valgrind."""

    @property
    def fingerprint(self) -> str:
        return replace(self.environment, threads=self.threads).probe().fingerprint

    def peak_memory_bytes(self, cores: Sequence[int]) -> int:
        with (
            self._order() as order,
            contextlib.closing(self._process(order, cores, MEMORY_VARIABLES)) as held,
        ):
            return int(held.read("peak_memory_bytes"))

    def instructions(self, cores: Sequence[int]) -> Counts:
        def launch(*arguments: Any, **options: Any) -> MeteredProcess:
            return self._session.own(MeteredProcess(*arguments, **options))

        with self._order(counting_on=cores) as order:
            return count_instructions(
                order, replace(self.environment, cores=cores), self._session.timeout, launch
            )

    def _process(
        self, order: Order, cores: Sequence[int], variables: dict[str, str] | None = None
    ) -> MeteredProcess:
        variables = {**(variables or {}), **self.environment.env}
        environment = replace(self.environment, threads=self.threads, cores=cores, env=variables)
        limit = self._session.memory_limit_bytes or psutil.virtual_memory().available // 2
        return self._session.own(MeteredProcess(order, environment, self._session.timeout, limit))


class PythonSubject(Subject):
    """Its description grows once a process has loaded it, since the caller never imports its framework."""

    def __init__(self, session: Session, order: Order, environment: Environment, threads: int | None) -> None:
        super().__init__(session)
        self.order, self.environment = order, environment
        self.knobs, self.threads = order.get("knobs", {}), threads or environment.threads or 1
        self._description: dict[str, Any] = {}

    @property
    def info(self) -> WorkloadInfo:
        order, found = self.order, self._description
        identity = {
            key: order[key] for key in order if key not in ("path", "folder", "script", "knobs", "sizes")
        }
        sizes = {**found.get("sizes", {}), **order["sizes"]}
        return WorkloadInfo(
            key=fingerprint("python", identity, sizes, self.threads, self.fingerprint),
            name=found.get("name") or order["name"],
            kind="python",
            target={"kind": "python", "num-cores": self.threads},
            sizes=sizes,
            arguments=found.get("arguments", []),
            flops=found.get("flops"),
            source=order.get("path"),
        )

    def loaded(self, cores: Sequence[int]) -> MeteredProcess:
        """A fresh process that has run its file or its imports."""
        process = self._process(self.order, cores)
        try:
            process.load()
        except BaseException:
            process.close()
            raise
        self._description = self._description or process.description
        self.knobs = process.description["knobs"]
        return process

    def adopt_own_threads(self) -> None:
        """Takes the workload's `threads=`, which must be known before the process that is timed starts."""
        with (
            contextlib.suppress(CandidateFailure),
            contextlib.closing(self.loaded(self._session.cores)) as held,
        ):
            self.threads = held.description["threads"] or 1

    @contextlib.contextmanager
    def running(self, cores: Sequence[int], with_check: bool = False) -> Iterator[MeteredProcess]:
        """A fresh process that has made its first call."""
        with contextlib.closing(self.loaded(cores)) as process:
            expected = process.prepare(with_check)
            self._description = process.description
            if expected:
                _check(process.outputs() or [], expected)
                self.checked = True
            yield process

    def time(self, cores: Sequence[int]) -> tuple[MeasureResult, list[Array] | None]:
        with self._session.lease(cores) as lease, self.running(cores, with_check=True) as process:
            outputs = process.outputs()
            timing = Timing(timeout=self._session.timeout)
            with contextlib.closing(Routine[None](lambda *_: process)) as routine:
                result = routine.measure(None, timing)
        noisy = result.noisy or not lease.granted or len(cores) < self.threads
        return msgspec.structs.replace(result, checked=self.checked and result.ok, noisy=noisy), outputs

    def compile_seconds(self, cores: Sequence[int]) -> float:
        with Scratch() as empty, self._session.lease(cores):
            caches = {name: str(empty.path / name) for name in COMPILER_CACHES}
            with contextlib.closing(self._process({**self.order, "script": None}, cores, caches)) as process:
                return float(process.read("compile_seconds"))

    def _order(self, counting_on: Sequence[int] = ()) -> contextlib.AbstractContextManager[Order]:
        return contextlib.nullcontext(self.order)


class CompiledSubject(Subject):
    """A C, TIR or CUDA candidate. Making one builds it."""

    def __init__(
        self, session: Session, builder: LocalBuilder, source: Workload | str, task: Task, knobs: Config
    ) -> None:
        super().__init__(session)
        self.environment, self.knobs, self.threads = Environment(), knobs, task.problem.threads
        self._source, self._task = source, task
        self._candidate = MeasureInput(task, knobs)
        self._build = builder.build([self._candidate])[0]
        self.built = not self._build.error_no

    @property
    def info(self) -> WorkloadInfo:
        return self._task.info

    @property
    def job(self) -> Job:
        if not self.built:
            raise as_failure(self._build)
        return self._candidate.job(self._build)

    def runner(self, cores: Sequence[int]) -> LocalRunner:
        timeout, limit = self._session.timeout, self._session.memory_limit_bytes
        return self._session.own(LocalRunner(cores=cores, timeout=timeout, memory_limit_bytes=limit))

    def time(self, cores: Sequence[int]) -> tuple[MeasureResult, list[Array] | None]:
        with self.runner(cores) as runner:
            ((_, result),) = runner.measure([self.job])
        self.checked = result.checked
        if not (result.ok and any(each.role in ("output", "inout") for each in self._task.problem.arguments)):
            return result, None
        with self._order() as order, contextlib.closing(self._process(order, cores)) as process:
            process.prepare()
            return result, process.outputs()

    def compile_seconds(self, cores: Sequence[int]) -> float:
        with Scratch() as empty:
            return self._built(self._candidate, cores, empty.path).time_cost

    def _built(self, candidate: MeasureInput, cores: Sequence[int], cache: Path | None = None) -> BuildResult:
        timeout = max(self._session.timeout, 30)
        with self._session.own(LocalBuilder(timeout, 1, cores=cores, cache_dir=cache)) as builder:
            build = builder.build([candidate])[0]
        if build.error_no:
            raise as_failure(build)
        return build

    def _counted_job(self, cores: Sequence[int]) -> Job:
        """The candidate on one thread, for a CPU that valgrind can run."""
        target, cpu = self.info.target, countable_cpu(self._task.problem.cpu_features)
        if cpu is None and self.threads == 1:
            return self.job
        if cpu is not None:
            target = {**{key: target[key] for key in target if key != "mattr"}, "mcpu": cpu}
        task = load_task(self._source, sizes=self.info.sizes, target=target, threads=1)
        candidate = MeasureInput(task, self.knobs)
        return candidate.job(self._built(candidate, cores))

    @contextlib.contextmanager
    def _order(self, counting_on: Sequence[int] = ()) -> Iterator[Order]:
        job = self._counted_job(counting_on) if counting_on else self.job
        with Scratch() as scratch:
            blobs = dict(job.blobs)
            (scratch.path / f"kernel.{job.program.format}").write_bytes(blobs.pop(job.program.blob))
            (scratch.path / "job.msgpack").write_bytes(
                msgspec.msgpack.encode((job.problem, job.program, blobs))
            )
            yield {"kind": "compiled", "folder": str(scratch.path)}


def _check(outputs: list[Array], expected: dict[str, Any]) -> None:
    """Holds a Python kernel's outputs to the tolerances that any other kernel gets."""
    answers = [as_array(each) for each in expected["arrays"]]
    if [each.size for each in outputs] != [each.size for each in answers]:
        raise check.wrong_answer(
            Cause.MISMATCH,
            f"The kernel gave shapes {[each.shape for each in outputs]}, and the reference "
            f"{[each.shape for each in answers]}. If it writes into its arguments, list those in outputs=.",
        )
    for index, (got, answer) in enumerate(zip(outputs, answers, strict=True)):
        wanted = answer.reshape(got.shape).astype(
            got.dtype if check.is_inexact(got.dtype.name) else answer.dtype
        )
        largest = expected["largest_input"]
        checking = Checking(
            reference=lambda wanted=wanted: [wanted],
            rtol=expected["rtol"],
            atol=expected["atol"],
            reduction_length=max(largest // max(got.size, 1), math.isqrt(largest), 1),
            may_return=True,
        )
        (argument,), _ = describe_arguments([], checking)
        check.check_output(index, argument, np.atleast_1d(got), np.atleast_1d(wanted))
