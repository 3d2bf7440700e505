"""Calling a PythonKernel on the arena, in the candidate's own process."""

import os
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from threadpoolctl import threadpool_limits

from tunefarm.checking.check import Array, dtype_name, wrong_answer
from tunefarm.device.arena import Arena
from tunefarm.device.callers import Caller, CallPreparation
from tunefarm.guest.code import Code, run_file
from tunefarm.protocol.requests import Program
from tunefarm.records.status import Cause


class PythonCaller(Caller):
    def __init__(self, path: Path, program: Program, arena: Arena, cold: bool) -> None:
        threadpool_limits(arena.problem.threads)  # NumPy's BLAS was loaded before the count was known.
        self._code, self._arena, self._cold = Code(), arena, cold
        self._code.function = _maker(path, program)(**program.knobs)
        self._given_back: list[tuple[Array, bytes]] = []  # By the latest checked call, as it was then.
        self.bind()

    def bind(self) -> None:
        preparation = CallPreparation(self._arena, self._cold)
        self._code.restore = preparation.do if preparation.needed else None
        self._code.arguments = self._arena.passed(
            {at: each.array for at, each in self._arena.buffers.items()}
        )
        self.flush = preparation.flush

    def first_call(self) -> float:
        seconds = self._code.first_call()
        if buffers := self._arena.with_role("returned"):
            if any(array.tobytes() != held for array, held in self._given_back):
                raise wrong_answer(
                    Cause.KEEPS_STATE,
                    "An array that it had returned was overwritten by a later call. Return a new one each "
                    "time, or write into an argument that is listed in outputs=.",
                )
            arrays = self._arrays()
            if len(arrays) != len(buffers):
                raise TypeError(
                    f"The reference gives {len(buffers)} array(s), and the kernel did not return as many. "
                    "If it writes into its arguments, list those in outputs=."
                )
            for buffer, array in zip(buffers, arrays, strict=True):
                if array.shape != buffer.array.shape:
                    raise ValueError(f"The kernel returned shape {array.shape}, not {buffer.array.shape}.")
                buffer.array[...] = array
            self._given_back = [(each, each.tobytes()) for each in arrays if not self._is_argument(each)]
        return seconds

    def time_calls(self, calls: int) -> float:
        return self._code.time_calls(calls)

    def returned(self) -> list[tuple[str, tuple[int, ...], bytes]]:
        arrays = self._arrays()
        are_numbers = all(each.dtype.kind not in "OSUMm" and not each.dtype.names for each in arrays)
        return [(dtype_name(each.dtype), each.shape, each.tobytes()) for each in arrays if are_numbers]

    def _arrays(self) -> list[Array]:
        """Each shares the memory of what was returned, where it can."""
        value = self._code.returned
        values = value if isinstance(value, list | tuple) else [value]
        return [
            np.asarray(each.detach().cpu() if hasattr(each, "detach") else each)
            for each in values
            if each is not None
        ]

    def _is_argument(self, array: Array) -> bool:
        return any(np.may_share_memory(array, each.guarded) for each in self._arena.buffers.values())


def _maker(path: Path, program: Program) -> Any:
    if program.format == "pickle":
        return cloudpickle.loads(path.read_bytes())
    text = path.read_text(encoding="utf-8")  # Whatever encoding its first line may still declare.
    return run_file(
        text, program.origin if os.path.isfile(program.origin) else str(path)
    ).workload.kernel.make
