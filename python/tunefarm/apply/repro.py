"""One record built and run again in the foreground, with nothing cached and nothing hidden."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tunefarm.apply.rebuild import Rebuilder
from tunefarm.builder import worker
from tunefarm.builder.base import DEFAULT_TIMEOUT_SECONDS
from tunefarm.builder.local import unfinished_build
from tunefarm.builder.worker import ArtifactCache
from tunefarm.checking.arguments import Blobs
from tunefarm.device.supervisor import Supervisor
from tunefarm.kernels.spec import WORKER_ENVIRONMENT, WorkloadLike
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import Plan
from tunefarm.pool import Scratch, TaskTimeout, Worker, WorkerDied
from tunefarm.protocol.client import DeviceClient
from tunefarm.protocol.requests import Description, Reply, Work
from tunefarm.records import naming
from tunefarm.records.lines import Trial, WorkloadInfo
from tunefarm.records.log import Log
from tunefarm.records.results import BuildResult, MeasureResult
from tunefarm.runner.base import Runner
from tunefarm.session.examiner import Examiner
from tunefarm.support.errors import InputError, TunefarmError, require_positive
from tunefarm.support.options import WORKLOAD_FILE, BuildTimeout, RunTimeout, Trust
from tunefarm.support.text import printable
from tunefarm.support.tools import CompileError
from tunefarm.timing.subject import Timing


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
            infos[line.key] = line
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
    workload_file: Annotated[WorkloadLike | None, WORKLOAD_FILE] = None,
    trust: Trust = False,
    build_timeout: BuildTimeout = None,
    run_timeout: RunTimeout = None,
) -> MeasureResult:
    """The compiler's and the kernel's output go to standard error. It forks, so the caller has no threads."""
    require_positive(build_timeout=build_timeout, run_timeout=run_timeout)
    rebuilder = Rebuilder(record.info, workload_file, trust, record.trial.result.timestamp)
    with Scratch() as scratch:
        order = _VerboseOrder(rebuilder.order(record.trial))
        with Worker(preload=order.preload, env=WORKER_ENVIRONMENT, stdout=2, stderr=2) as compiler:
            build = _build(compiler, order, scratch.path, build_timeout or DEFAULT_TIMEOUT_SECONDS)
            if build.error_no:
                return MeasureResult.of_failed_build(build)
            job = rebuilder.job(record.trial, build)
    with _ForegroundRunner(
        timeout=run_timeout or Timing().timeout, enable_cpu_cache_flush=record.info.cold
    ) as runner:
        result = runner.measure(job)
        with contextlib.closing(Examiner(runner)) as examiner:
            return examiner.check(job).applied_to(result) if result.ok else result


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
        return replace(plan, make=_errors_shown()(plan.make))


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

    def device(self, device_type: str) -> Description:
        return self._supervisor.describe(device_type)

    def deliver(self, request: Work, blobs: Blobs, devices_lost: int = 0) -> Reply:
        return self._device.ask(request, blobs)
