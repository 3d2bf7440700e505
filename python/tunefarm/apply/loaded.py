"""A compiled kernel that is called on NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tunefarm.apply.loaded_on_device import DeviceCall
from tunefarm.checking.arguments import Argument
from tunefarm.checking.check import Array, numpy_dtype
from tunefarm.pool import Scratch
from tunefarm.protocol.requests import Problem, Program
from tunefarm.support.errors import InputError
from tunefarm.tvm_api import runtime

ALIGNMENT = 64  # TVM's kernels assume it, and NumPy does not promise it.


class LoadedKernel:
    """Checks each call's arguments, since the kernel would trust them. Awkward arrays go through a copy."""

    def __init__(self, artifact: bytes, program: Program, problem: Problem) -> None:
        self._arguments = problem.arguments
        self._call: Callable[[Sequence[Any]], None] = self._call_on_cpu
        if problem.device_type != "cpu":
            self._call = DeviceCall(artifact, program, problem)
            return
        with Scratch() as scratch:
            (path := scratch.path / f"{program.blob}.so").write_bytes(artifact)
            self._module = runtime.load_module(path)
        self._function = self._module["main"]

    def __repr__(self) -> str:
        return f"<kernel({', '.join(map(_spelt, self._arguments))})>"

    def __call__(self, *values: Any) -> None:
        if len(values) != len(self._arguments):
            raise InputError(
                f"{self!r} takes {len(self._arguments)} arguments, outputs too, not {len(values)}."
            )
        passed = [self._accepted(index, value) for index, value in enumerate(values)]
        self._call(passed)
        for wanted, given, used in zip(self._arguments, values, passed, strict=True):
            if wanted.role not in ("input", "scalar") and used is not given:
                given[...] = used

    def _call_on_cpu(self, values: Sequence[Any]) -> None:
        self._function(
            *(
                self._tensor(index, each) if isinstance(each, np.ndarray) else each
                for index, each in enumerate(values)
            )
        )

    def _accepted(self, index: int, value: Any) -> Any:
        wanted = self._arguments[index]
        dtype = numpy_dtype(wanted.dtype)
        if wanted.role == "scalar":
            number = value.item() if isinstance(value, np.generic) else value
            if not isinstance(number, int | float if dtype.kind == "f" else int):
                raise InputError(f"Argument {index} must be a number of type {wanted.dtype}, not {value!r}.")
            return dtype.type(number).item()
        if not isinstance(value, np.ndarray) or (value.dtype, value.shape) != (dtype, wanted.shape):
            given = (
                f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else type(value).__name__
            )
            raise InputError(f"Argument {index} must be a NumPy array, {_spelt(wanted)}, not {given}.")
        if wanted.role != "input" and not value.flags.writeable:
            raise InputError(f"The kernel may write to argument {index}, which is read-only. Pass a copy.")
        if value.flags.c_contiguous and value.flags.writeable and value.ctypes.data % ALIGNMENT == 0:
            return value
        return _aligned_copy(value)

    def _tensor(self, index: int, array: Array) -> Any:
        if array.dtype.isbuiltin == 1:
            return runtime.as_tensor(array)
        wanted = self._arguments[index]  # NumPy cannot export bfloat16 and its like.
        return runtime.tensor_at(array.ctypes.data, wanted.dtype, wanted.shape, runtime.cpu())


def _aligned_copy(array: Array) -> Array:
    memory = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _spelt(argument: Argument) -> str:
    return argument.dtype + ("" if argument.role == "scalar" else str(list(argument.shape)))
