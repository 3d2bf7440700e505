"""NVIDIA GPUs: kernels run on copies of the arena in the GPU's memory, timed by its events."""

from typing import Any

from tunefarm.device.arena import Arena
from tunefarm.device.backends.base import ForkingBackend
from tunefarm.device.callers import Caller, EvaluatorCaller
from tunefarm.tvm_api import runtime


class CudaBackend(ForkingBackend):
    def open(self) -> Any:
        return runtime.open_gpu(self.index)

    def caller(self, library: Any, entry: str, arena: Arena, cold: bool, device: Any) -> Caller:
        return EvaluatorCaller(
            library, entry, arena, device, flush_bytes=runtime.l2_bytes(device) if cold else 0
        )
