"""Runs a compiled model on TVM's virtual machine. This needs only TVM's runtime."""

import ctypes
import os
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from tunefarm.checking.check import Array, numpy_dtype
from tunefarm.tvm_api import runtime
from tunefarm.tvm_api.libraries import ffi, function

_POOLED_ALLOCATOR = 2


class Machine:
    """Arguments and results are on the CPU. One thread at a time may use it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._library = runtime.load_module(path)
        self._machine = self._library["vm_load_executable"]()
        self._machine["vm_initialization"](runtime.DEVICE_TYPES["cpu"], 0, _POOLED_ALLOCATOR)
        self._main = self._machine["main"]
        self._copy_in, self._copy_out = (function(f"runtime.TVMTensorCopy{n}Bytes") for n in ("From", "To"))
        self._tensors: list[Any] = []

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """Every call has the shapes and types of the first. Inputs are copied, for TVM's alignment."""
        if not self._tensors:
            self._tensors = [_empty(each.shape, each.dtype.name) for each in arrays]
        for tensor, given in zip(self._tensors, arrays, strict=True):
            array = np.asarray(given, order="C")
            self._copy_in(tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
        return self._arrays(self._main(*self._tensors))

    def note(self, name: str) -> bytes | None:
        """What the function of that name returns, if there is one."""
        if not self._machine.implements_function(name):
            return None
        return self._arrays(self._machine[name]())[0].tobytes()

    def seconds_by_function(self, arrays: Sequence[Array]) -> Counter[str]:
        """One call's time in each function that it calls. The machine is slower ever after."""
        spent: Any = Counter()
        began = 0.0

        def observe(_: Any, name: str, is_before: bool, *__: Any) -> int:
            nonlocal began
            if is_before:
                began = time.perf_counter()
            else:
                spent[name] += time.perf_counter() - began
            return 0

        self._machine["set_instrument"](observe)
        self.run(arrays)
        return Counter({str(name): seconds for name, seconds in spent.items()})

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
