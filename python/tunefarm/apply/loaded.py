"""A compiled kernel that is called on NumPy arrays."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tunefarm.checking.arguments import Argument
from tunefarm.checking.check import Array, numpy_dtype
from tunefarm.support.errors import InputError
from tunefarm.tvm_api import runtime

ALIGNMENT = 64  # TVM's kernels assume it, and NumPy does not promise it.


class LoadedKernel:
    """Checks each call's arguments, since the kernel would trust them. Awkward arrays go through a copy."""

    def __init__(self, library: Path, arguments: Sequence[Argument], device_type: str) -> None:
        self._arguments = arguments
        self._gpu = None if device_type == "cpu" else runtime.open_gpu(0)
        self._module = runtime.load_module(library)
        self._function = self._module["main"]

    def __repr__(self) -> str:
        return f"<kernel({', '.join(map(_spelt, self._arguments))})>"

    def __call__(self, *values: Any) -> None:
        if len(values) != len(self._arguments):
            raise InputError(
                f"{self!r} takes {len(self._arguments)} arguments, outputs too, not {len(values)}."
            )
        passed = [self._accepted(index, value) for index, value in enumerate(values)]
        arrays = {index: each for index, each in enumerate(passed) if isinstance(each, np.ndarray)}
        written = [index for index in arrays if self._arguments[index].role != "input"]
        on_host = tensors = {index: self._tensor(index, array) for index, array in arrays.items()}
        if self._gpu is not None:
            tensors = {index: runtime.allocate_like(each, self._gpu) for index, each in on_host.items()}
            for index in arrays:
                runtime.copy(on_host[index], tensors[index])
        self._function(*(tensors.get(index, value) for index, value in enumerate(passed)))
        for index in written:
            if self._gpu is not None:
                runtime.copy(tensors[index], on_host[index])
            if arrays[index] is not values[index]:
                values[index][...] = arrays[index]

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
