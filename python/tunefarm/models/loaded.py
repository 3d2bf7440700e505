"""A compiled model as a callable on arrays. This runs on the device, and needs only TVM's runtime."""

import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from tunefarm.checking.check import Array
from tunefarm.tvm_api import runtime


def arrays_of(returned: Any) -> list[Array]:
    """A model's outputs in order, out of any tuples."""
    if hasattr(returned, "__dlpack__"):
        return [np.from_dlpack(returned)]
    if isinstance(returned, int | float):
        return [np.asarray(returned)]
    return [array for each in returned for array in arrays_of(each)]


def timed_callable(library: bytes) -> Callable[..., list[Array]]:
    """For the measuring routine, which passes the same arrays to every call."""
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(library)
        file.flush()
        main = runtime.load_model(file.name)
    device = runtime.cpu()
    tensors: list[Any] = []

    def call(*arrays: Array) -> list[Array]:
        if not tensors:
            tensors.extend(runtime.tensor_at(a.ctypes.data, a.dtype.name, a.shape, device) for a in arrays)
        return arrays_of(main(*tensors))

    return call
