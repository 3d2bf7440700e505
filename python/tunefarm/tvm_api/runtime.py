"""TVM's runtime without its compiler: a tenth of the start-up time, and a cheaper process to fork."""

import ctypes
import os
import statistics
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tunefarm.support.errors import SetupError
from tunefarm.tvm_api.libraries import ffi, function, load_library

NATIVE = Path(__file__).with_name("native")
DEVICE_TYPES = {"cpu": 1, "cuda": 2}  # DLPack's numbers.
NO_GPU_ADVICE = "Use a machine with an NVIDIA GPU and driver, or time on one through --tracker."
L2_SIZE_ATTRIBUTE = 13  # TVM's kL2CacheSizeBytes.


def load() -> None:
    """Loads the runtime now, so that forked children need not. It starts neither CUDA nor a thread pool."""
    ffi()


def load_module(path: str | os.PathLike[str]) -> Any:
    """A shared library, whose functions are found by `library[name]`."""
    if os.fspath(path).isprintable():
        return ffi().load_module(os.fspath(path))
    # TVM takes only UTF-8 paths. The folder stays open, so that its number names no other library later.
    folder = os.open(Path(path).parent, os.O_PATH) if Path(path).exists() else -1
    return ffi().load_module(f"/proc/self/fd/{folder}/{Path(path).name}")


def cpu() -> Any:
    return ffi().device("cpu", 0)


def cuda_runtime() -> ctypes.CDLL:
    """TVM's CUDA runtime, through which the libcudart that it uses is found too. This starts no driver."""
    ffi()
    try:
        return load_library("tvm_runtime_cuda")
    except OSError as error:
        raise SetupError(
            f"No GPU: CUDA cannot be loaded here ({error}). libcuda comes with NVIDIA's driver, and "
            f"libcudart with CUDA 13, whose lib64 must be on LD_LIBRARY_PATH. {NO_GPU_ADVICE}"
        ) from None


def gpu(index: int) -> Any:
    return ffi().device("cuda", index)


def allocate(size: int, device: Any) -> Any:
    """A tensor of `size` bytes in the device's own memory."""
    return function("runtime.TVMTensorAllocWithScope")(
        ffi().Shape((size,)), ffi().dtype("uint8"), device, None
    )


def view(memory: Any, dtype: str, shape: Sequence[int]) -> Any:
    return function("runtime.TVMTensorCreateView")(memory, ffi().Shape(shape), ffi().dtype(dtype), 0)


def as_tensor(array: Any) -> Any:
    return ffi().from_dlpack(array)


def copy(source: Any, destination: Any) -> None:
    """On a GPU, this only queues the copy."""
    function("runtime.TVMTensorCopyFromTo")(source, destination)


def synchronize(device: Any) -> None:
    function("runtime.Device_StreamSync")(device, 0)


def mean_seconds(
    library: Any,
    entry: str,
    device: Any,
    arguments: Sequence[Any],
    calls: int,
    *,
    flush_bytes: int = 0,
    before_call: str | Callable[..., None] = "",
) -> float:
    """A call's mean time by TVM's evaluator, which warms up first. `before_call` may be a TVM name."""
    if callable(before_call):
        ffi().register_global_func("tunefarm.before_call", before_call, override=True)
        before_call = "tunefarm.before_call"
    # It prepares once a repeat, so calls that need preparing are a repeat each.
    number, repeat = (1, calls) if flush_bytes or before_call else (calls, 1)
    no_minimum_and_no_cooldown = (0, 100, 0, 1)
    evaluate = function("runtime.RPCTimeEvaluator")(
        *(library, entry, device.dlpack_device_type(), device.index, number, repeat),
        *(*no_minimum_and_no_cooldown, flush_bytes, before_call),
    )
    return statistics.fmean(struct.unpack(f"<{repeat}d", evaluate(*arguments)))


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


_CAPSULE_NAME = b"dltensor"
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_views: list[_DLTensor] = []  # Tensors point into these for the rest of a child's short life.


def tensor_at(address: int, dtype: str, shape: Sequence[int], device: Any) -> Any:
    """A tensor over memory that we own. NumPy's own export knows neither GPUs nor bfloat16."""
    kind = ffi().dtype(dtype)
    extents = (ctypes.c_int64 * max(len(shape), 1))(*shape)
    place = (device.dlpack_device_type(), device.index)
    _views.append(_DLTensor(address, *place, len(shape), kind.type_code, kind.bits, kind.lanes, extents))
    return ffi().from_dlpack(_new_capsule(ctypes.addressof(_views[-1]), _CAPSULE_NAME, None))
