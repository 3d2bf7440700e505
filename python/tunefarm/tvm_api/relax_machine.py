"""Runs a library on TVM's virtual machine. This needs only TVM's runtime."""

import ctypes
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tunefarm.checking.check import Array, numpy_dtype
from tunefarm.tvm_api import runtime
from tunefarm.tvm_api.libraries import ffi, function

_NAIVE_ALLOCATOR = 1  # The pooled one keeps its memory for good, and has a lock that a fork may find taken.


class Machine:
    """Arguments and results are on the CPU. Any thread may call it."""

    def __init__(self, path: str) -> None:
        self._library = ffi().load_module(path, keep_module_alive=False)
        self._copy_in, self._copy_out = (function(f"runtime.TVMTensorCopy{n}Bytes") for n in ("From", "To"))
        self._idle = [self._started()]

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """Inputs are copied, for TVM's alignment."""
        tensors = [_empty(each.shape, each.dtype.name) for each in arrays]
        for tensor, given in zip(tensors, arrays, strict=True):
            array = np.asarray(given, order="C")
            self._copy_in(tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
        try:
            machine = self._idle.pop()
        except IndexError:
            machine = self._started()
        outputs = self._arrays(machine["main"](*tensors))
        self._idle.append(machine)
        return outputs

    def note(self, name: str) -> bytes | None:
        """What the function of that name returns, if there is one."""
        if not self._idle[0].implements_function(name):
            return None
        return self._arrays(self._idle[0][name]())[0].tobytes()

    def _started(self) -> Any:
        machine = self._library["vm_load_executable"]()
        machine["vm_initialization"](runtime.DEVICE_TYPES["cpu"], 0, _NAIVE_ALLOCATOR)
        return machine

    def _arrays(self, returned: Any) -> list[Array]:
        if isinstance(returned, int | float):
            return [np.asarray(returned)]
        if not hasattr(returned, "__dlpack__"):
            return [array for each in returned for array in self._arrays(each)]
        array = np.empty(returned.shape, numpy_dtype(str(returned.dtype)))
        self._copy_out(returned, ctypes.c_void_p(array.ctypes.data), array.nbytes)
        return [array]


def use_threads(count: int) -> None:
    """Sizes the pool before it starts, unless the environment does. TVM would take half of the cores."""
    if count > 1 and "TVM_NUM_THREADS" not in os.environ:
        os.environ.setdefault("TVM_BIND_THREADS", "0")
        os.environ["TVM_NUM_THREADS"] = str(min(count, len(os.sched_getaffinity(0))))


def _empty(shape: Sequence[int], dtype: str) -> Any:
    return function("runtime.TVMTensorAllocWithScope")(
        ffi().Shape(shape), ffi().dtype(dtype), runtime.cpu(), None
    )
