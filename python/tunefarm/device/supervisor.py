"""The device side of a measurement: it leases cores, and gives each candidate to its backend."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec

from tunefarm.device.arena import Arena
from tunefarm.device.backends.base import Backend
from tunefarm.device.backends.command import CommandBackend
from tunefarm.device.backends.interpreter import InterpreterBackend
from tunefarm.device.backends.kinds import make_backends
from tunefarm.device.control import try_process
from tunefarm.device.cores import CoreLease, usable_cores
from tunefarm.device.handler import RequestHandler
from tunefarm.device.readings import take_reading
from tunefarm.device.timer import native_timer
from tunefarm.pool import Scratch
from tunefarm.pool.child import Child
from tunefarm.protocol.description import describe
from tunefarm.protocol.requests import (
    LEASE_WAIT_SECONDS,
    Check,
    Compare,
    Compared,
    Confirmed,
    Control,
    Description,
    Measured,
    Problem,
    Program,
    Read,
    Reading,
    Reply,
    Work,
    mismatch,
)
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.lines import fingerprint
from tunefarm.records.results import MeasureResult
from tunefarm.support.errors import SetupError
from tunefarm.tvm_api import runtime

_TIMINGS = 3  # The most, for a request that is suspended again and again.


class Supervisor(RequestHandler):
    """It forks, so it needs a process with no other threads at work.

    `cores` are those it may lease. With `echo`, candidates print to this process's standard error.
    """

    def __init__(self, cores: Sequence[int] | None = None, gpu: int = 0, echo: bool = False) -> None:
        runtime.load()
        native_timer()
        self.description = describe(cores or usable_cores())
        super().__init__(self.description.host, moves_arguments=True)
        self._scratch = Scratch()
        self._backends = make_backends(self._scratch.path, gpu, echo)
        self._interpreter = InterpreterBackend()
        self._commands = CommandBackend(self._scratch.path, echo)
        self._leased: list[int] = []
        self._in_use: set[str] = set()

    def describe(self, device_type: str) -> Description:
        backend = self._backends.get(device_type)
        return msgspec.structs.replace(self.description, accelerator=backend.model() if backend else "")

    def backend(self, problem: Problem, program: Program) -> Backend:
        if program.format == "code":
            return self._interpreter
        if problem.command:
            return self._commands
        if problem.device_type not in self._backends:
            raise SetupError(
                f"{self.name} runs {', '.join(self._backends)} kernels, not {problem.device_type}."
            )
        return self._backends[problem.device_type]

    def read(self, request: Read) -> Reply:
        try:
            return Reading(value=take_reading(request, self.blobs, self._interpreter))
        except CandidateFailure as failure:
            return Measured(result=failure.result())

    def try_surroundings(self, request: Control, arena: Arena) -> None:
        try_process(request, arena, self._scratch.path)

    def perform(self, request: Work) -> Reply:
        here, threads = self.description, request.problem.threads
        if reason := mismatch(request.problem, here.host, here.machine, here.cpu_features):
            raise SetupError(reason)
        home = os.sched_getaffinity(0)
        with CoreLease(here.cores, threads, wait_seconds=LEASE_WAIT_SECONDS) as lease:
            if lease.cores != self._leased:
                self.routine.close()  # The incumbent's threads are pinned to the old cores.
                self._leased = lease.cores
            # Threads on one core take turns, and then a race hardly ever shows.
            may_race = isinstance(request, Check) and not request.program.generated and threads == 1
            os.sched_setaffinity(0, {*lease.cores, *here.cores[-2:]} if may_race else lease.cores)
            try:
                with ExitStack() as stack:
                    uses = [stack.enter_context(each.lease(threads)) for each in self._backends_for(request)]
                    reply = self._perform_undisturbed(request)
            finally:
                os.sched_setaffinity(0, home)
                self._remove_spent_artifacts()
        time.sleep(request.timing.cooldown_interval)
        disturbed = not lease.granted or len(lease.cores) < threads or any(use.disturbed for use in uses)
        names = [use.name for use in uses if use.name]

        def placed(result: MeasureResult) -> MeasureResult:
            return msgspec.structs.replace(
                result,
                noisy=result.noisy or (result.ok and disturbed),
                device=" ".join([f"{here.host}:{','.join(map(str, lease.cores))}", *names]),
                environment=fingerprint(here.fingerprint, names) if names else here.fingerprint,
            )

        if isinstance(reply, Compared):
            return Compared(
                results={index: placed(result) for index, result in reply.results.items()},
                descriptions=self._interpreter.take_descriptions(request.programs),
            )
        return Measured(result=placed(reply.result)) if isinstance(reply, Measured) else reply

    def close(self) -> None:
        self.routine.close()
        self._interpreter.close()
        for backend in self._backends.values():
            backend.close()
        self._scratch.close()

    def _backends_for(self, request: Work) -> list[Backend]:
        """Any others let go of their devices, so that a GPU has one context at a time."""
        problems = request.problems if isinstance(request, Compare) else (request.problem,)
        kinds = {each.device_type for each in problems if not isinstance(request, Read)}
        kinds.intersection_update(self._backends)
        for kind in self._in_use - kinds:
            self._backends[kind].release()
        self._in_use = kinds
        return [self._backends[kind] for kind in sorted(kinds)]

    def _perform_undisturbed(self, request: Work) -> Reply:
        """Times that include a suspension of this process are taken again."""
        for _ in range(_TIMINGS - 1):
            before = Child.suspensions
            reply = super().perform(request)
            if Child.suspensions == before or not _holds_only_times(reply):
                return reply
            self.routine.close()
        return super().perform(request)

    def _remove_spent_artifacts(self) -> None:
        for path in self._scratch.path.glob("[0-9]*.*"):
            if not Path("/proc", path.name.split(".")[0]).exists():
                path.unlink(missing_ok=True)


def _holds_only_times(reply: Reply) -> bool:
    if isinstance(reply, Compared):
        return all(each.ok for each in reply.results.values())
    if isinstance(reply, Confirmed):
        return not reply.failures
    return isinstance(reply, Measured) and reply.result.ok
