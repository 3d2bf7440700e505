"""One record built and run again in the foreground, with nothing cached and nothing hidden."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tunefarm.apply.rebuild import Rebuilder
from tunefarm.builder import worker
from tunefarm.builder.cache import ArtifactCache
from tunefarm.builder.local import unfinished_build
from tunefarm.checking.arguments import Blobs
from tunefarm.device.supervisor import Supervisor
from tunefarm.kernels.spec import WORKER_ENVIRONMENT, WorkloadLike
from tunefarm.kernels.toolchain import CompileError, Toolchain
from tunefarm.kernels.workload import Plan
from tunefarm.pool import Scratch, TaskTimeout, Worker, WorkerDied
from tunefarm.protocol.client import DeviceClient
from tunefarm.protocol.requests import Reply, Work
from tunefarm.records import naming
from tunefarm.records.lines import Trial, WorkloadInfo
from tunefarm.records.log import Log
from tunefarm.records.results import BuildResult, MeasureResult
from tunefarm.runner.base import Runner
from tunefarm.support.errors import InputError, TunefarmError, require_positive
from tunefarm.support.text import printable


class Record(msgspec.Struct, frozen=True):
    line: int
    trial: Trial
    info: WorkloadInfo


def find_record(
    log: Log, which: str | None = None, workload: str | None = None, target: naming.Target | None = None
) -> Record:
    """`which` is a line's number, or an id or its start. By default: the first failure, else the winner."""
    log.check_choice(workload, target)
    infos: dict[str, WorkloadInfo] = {}
    found: dict[str, Record] = {}
    for number, line in log.numbered_lines():
        if isinstance(line, WorkloadInfo):
            infos.setdefault(line.key, line)
        elif isinstance(line, Trial):
            record = Record(number, line, infos.get(line.workload) or naming.unknown_workload(line.workload))
            if which == str(number) or not (which or line.result.ok):
                if naming.matches(record.info, workload, target):
                    return record
            # A few digits are a line's number, never the start of an id.
            elif which and line.id.startswith(which) and not (which.isdecimal() and len(which) < 8):
                found.setdefault(line.id, record)
    if len(found) == 1:
        return next(iter(found.values()))
    if found:
        raise InputError(f"{len(found)} records' ids start with {which!r}. Give more of the id.")
    if which:
        raise InputError(
            f"{log.path} has no record with the line number or id {which!r}. "
            "`tunefarm log best --json` shows both."
        )
    if (best := log.best(workload, target)) is None:
        raise TunefarmError(f"{log.path} has no record to run again.")
    return Record(best.line, best.trial, best.workload)


def reproduce(
    record: Record,
    *,
    workload_file: WorkloadLike | None = None,
    build_timeout: float = 30.0,
    run_timeout: float = 10.0,
) -> MeasureResult:
    """The compiler's and the kernel's output go to standard error. It forks, so the caller has no threads."""
    require_positive(build_timeout=build_timeout, run_timeout=run_timeout)
    rebuilder = Rebuilder(record.info, workload_file)
    with Scratch() as scratch:
        order = _VerboseOrder(rebuilder.order(record.trial))
        with Worker(preload=order.preload, env=WORKER_ENVIRONMENT, stdout=2, stderr=2) as compiler:
            build = _build(compiler, order, scratch.path, build_timeout)
            if build.error_no:
                return MeasureResult.of_failed_build(build)
            job = rebuilder.job(record.trial, build)
    with _ForegroundRunner(timeout=run_timeout, enable_cpu_cache_flush=record.info.cold) as runner:
        return next(runner.measure([job]))[1]


def _build(compiler: Worker, order: worker.Order, folder: Path, timeout: float) -> BuildResult:
    try:
        return compiler.call(worker.build, order, Toolchain(), ArtifactCache.at(folder), timeout=timeout)
    except (TaskTimeout, WorkerDied) as error:
        return unfinished_build(error, error.output, compiler.seconds, timeout)


@dataclass(frozen=True)
class _VerboseOrder:
    """Prints how it is built, and the whole of any error, of which a record keeps only the tail."""

    order: worker.Order

    @property
    def preload(self) -> tuple[str, ...]:
        return self.order.preload

    def plan(self, toolchain: Toolchain) -> Plan:
        with _errors_shown():
            plan = self.order.plan(toolchain)
        steps = plan.recipe.get("schedule") or [" ".join(plan.recipe.get("flags", ()))]
        print(printable("\n".join(steps)), file=sys.stderr, flush=True)
        return Plan(plan.key, _errors_shown()(plan.make), plan.recipe)


@contextmanager
def _errors_shown() -> Iterator[None]:
    try:
        yield
    except TunefarmError:
        raise
    except Exception as error:
        text = (
            error.output
            if isinstance(error, CompileError)
            else "".join(traceback.format_exception_only(error))
        )
        print(printable(text), file=sys.stderr, flush=True)
        raise


class _ForegroundRunner(Runner):
    def __init__(self, **timing: Any) -> None:
        super().__init__(**timing)
        self._supervisor = Supervisor(echo=True)
        self._device = DeviceClient(lambda message, _: self._supervisor.handle(message))

    def close(self) -> None:
        self._supervisor.close()

    def _deliver(self, request: Work, blobs: Blobs) -> Reply:
        return self._device.ask(request, blobs)
