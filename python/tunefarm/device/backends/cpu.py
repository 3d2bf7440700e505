"""The CPU: kernels run on the arena itself, in our native timing loop."""

from typing import Any

import psutil

from tunefarm.device.arena import Arena
from tunefarm.device.backends.base import ForkingBackend
from tunefarm.device.callers import Caller, EvaluatorCaller, NativeCaller
from tunefarm.device.timer import native_timer
from tunefarm.protocol.requests import Program
from tunefarm.tvm_api import runtime

COMPILED_KERNEL_HEADROOM_BYTES = 2 << 30


class CpuBackend(ForkingBackend):
    def is_predictable(self, program: Program) -> bool:
        return program.generated

    def moves_arguments(self, program: Program) -> bool:
        return program.is_python or native_timer() is not None

    def memory_limit_bytes(self, program: Program, arena: Arena) -> int:
        if program.is_python:
            return super().memory_limit_bytes(program, arena)
        spare = psutil.virtual_memory().available // 2
        return min(spare, COMPILED_KERNEL_HEADROOM_BYTES + 8 * arena.size) + 4 * arena.size

    def open(self) -> Any:
        return runtime.cpu()

    def caller(self, library: Any, entry: str, arena: Arena, cold: bool, device: Any) -> Caller:
        if native_timer():
            return NativeCaller(library[entry], arena, cold, device)
        return EvaluatorCaller(library, entry, arena, device, sweep=cold)
