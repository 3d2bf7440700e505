"""Python code under any interpreter. It makes its own arguments, in a process that shares no memory."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import psutil

from tunefarm.checking import check
from tunefarm.checking.arguments import Blobs
from tunefarm.checking.layout import as_arguments
from tunefarm.checking.problem import Checking, describe_arguments
from tunefarm.device.arena import Arena
from tunefarm.device.backends.base import Backend
from tunefarm.device.meters.process import MeteredProcess, Order
from tunefarm.pool import Environment, ForkServer
from tunefarm.protocol.requests import Problem, Program
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.status import Cause
from tunefarm.timing.subject import Subject, Timing

_WARM_UP_BELOW_SECONDS = 0.02  # A rival's turn leaves the caches cold, which only a long call shrugs off.


class InterpreterBackend(Backend):
    """Runs programs of the format "code". An order's `python` and `env` say where."""

    def __init__(self) -> None:
        self._server: ForkServer | None = None
        self._descriptions: dict[str, dict[str, Any]] = {}

    def subject(self, arena: Arena, program: Program, timing: Timing, blobs: Blobs) -> Subject:
        order = msgspec.msgpack.decode(blobs[program.blob])
        description = self._descriptions[program.blob] = {}
        return CodeSubject(self.process(order, arena.problem.threads, timing), order, description)

    def environment(self, order: Order, threads: int, variables: Mapping[str, str] = {}) -> Environment:
        """On the cores that this process has leased."""
        self._server = self._server or ForkServer.shared()  # Held, or it would end with each process.
        cores = sorted(os.sched_getaffinity(0))
        return Environment(order.get("python"), {**variables, **order.get("env", {})}, threads, cores)

    def process(
        self, order: Order, threads: int, timing: Timing, variables: Mapping[str, str] = {}
    ) -> MeteredProcess:
        available = psutil.virtual_memory().available
        limit = min(timing.memory_limit_bytes or available // 2, available * 3 // 4)
        return MeteredProcess(order, self.environment(order, threads, variables), timing.timeout, limit)

    def take_descriptions(self, programs: Sequence[Program]) -> dict[int, dict[str, Any]]:
        """What those of `programs` that have just started said of themselves, by index."""
        found, self._descriptions = self._descriptions, {}
        return {index: found[each.blob] for index, each in enumerate(programs) if found.get(each.blob)}

    def close(self) -> None:
        if self._server is not None:
            self._server.close()


class CodeSubject:
    """With `check` in its order, its first call is checked. With `outputs`, its description holds them."""

    flush: str | None = None
    predictable = checked = False
    interpreted = True

    def __init__(self, process: MeteredProcess, order: Order, description: dict[str, Any]) -> None:
        self._process, self._order, self._description = process, order, description
        self._seconds = 0.0
        self._checking: Arena | None = None

    def start(self, cutoff_seconds: float | None) -> float:
        process = self._process
        self._description.update(process.read("describe"))
        process.read("set_up")
        self._description.update(process.read("describe"))
        arena = self._checking = self._arena() if self._order.get("check") else None
        self._seconds = float(process.read("first_call"))
        if arena is not None:
            self._verify(arena)
        if self._order.get("outputs"):
            self._description["outputs"] = process.outputs()
        return self._seconds

    def sample(self, calls: int, warm_up: bool) -> float:
        warm_up = warm_up or self._seconds < _WARM_UP_BELOW_SECONDS
        self._seconds = float(self._process.read("sample", calls, warm_up))
        return self._seconds

    def check_again(self) -> None:
        if (arena := self._checking) is None or not arena.problem.has_answers:
            return
        self._reset(arena, "output", "inout")
        self._process.read("first_call")
        try:
            self._verify(arena)
        except CandidateFailure as failure:
            raise check.wrong_after_timing(failure) from None

    def close(self) -> None:
        self._process.close()

    def _arena(self) -> Arena | None:
        """A copy of the code's arguments, as the checker wants them. The code's own are made the same."""
        process = self._process
        if (settings := process.read("checking")) is None:
            return None

        def reference(*values: Any) -> list[Any]:
            return process.arrays("reference", process.exported(values))

        checking = Checking(**{**settings, "reference": reference if settings["reference"] else None})
        values = [
            0 if each is None else np.array(each, order="C") for each in process.arrays("array_arguments")
        ]
        arguments, blobs = describe_arguments(as_arguments(values, None), checking)
        arena = Arena.allocate(Problem(key="", arguments=arguments), blobs)
        self._reset(arena, "output")
        return arena

    def _reset(self, arena: Arena, *roles: str) -> None:
        arena.reset()
        buffers = [each for role in roles for each in arena.with_role(role)]
        arrays = self._process.exported([each.array for each in buffers])
        self._process.read("overwrite", [each.index for each in buffers], arrays)

    def _verify(self, arena: Arena) -> None:
        found = self._process.arrays("array_arguments")
        if wanted := [each.array.shape for each in arena.with_role("returned")]:
            returned = self._process.arrays("returned_values")
            if (shapes := [getattr(each, "shape", None) for each in returned]) != wanted:
                raise check.wrong_answer(
                    Cause.MISMATCH,
                    f"The kernel gave shapes {shapes}, and the reference {wanted}. "
                    "If it writes into its arguments, list those in outputs=.",
                )
            found += returned
        for index, buffer in arena.buffers.items():
            np.copyto(buffer.array, found[index], casting="unsafe")
        arena.verify()
        self.checked = arena.problem.checked
