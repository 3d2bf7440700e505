"""CUDA: its runtime library for memory and events, and TVM's runtime for the kernels.

All work is queued on the legacy default stream, which is where TVM and our entry point launch.
"""

import ctypes
import os
import re
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

from tunefarm.device.arena import as_tensor
from tunefarm.device.drivers.base import (
    Bytes,
    DeviceError,
    DeviceKernel,
    Driver,
    Identity,
    KernelRefused,
    Placed,
)
from tunefarm.device.linking import link_here
from tunefarm.pool import Scratch
from tunefarm.protocol.requests import Problem, Program
from tunefarm.support.errors import SetupError
from tunefarm.tvm_api import runtime

# The numbers of driver_types.h. A test compares them with that header.
NUMBERS = {
    "cudaErrorMemoryAllocation": 2,
    "cudaErrorInsufficientDriver": 35,
    "cudaErrorDevicesUnavailable": 46,
    "cudaErrorSystemDriverMismatch": 803,
    "cudaMemcpyHostToDevice": 1,
    "cudaMemcpyDeviceToHost": 2,
    "cudaMemcpyDeviceToDevice": 3,
    "cudaDevAttrMaxThreadsPerBlock": 1,
    "cudaDevAttrMaxSharedMemoryPerBlock": 8,
    "cudaDevAttrMaxRegistersPerBlock": 12,
    "cudaDevAttrL2CacheSize": 38,
    "cudaDevAttrComputeCapabilityMajor": 75,
    "cudaDevAttrComputeCapabilityMinor": 76,
    "cudaDevAttrMaxSharedMemoryPerBlockOptin": 97,
}
_FIXES = {
    NUMBERS["cudaErrorInsufficientDriver"]: "TVM's runtime needs a driver for CUDA 13. Install 580 or later.",
    NUMBERS["cudaErrorSystemDriverMismatch"]: "The driver's library and kernel module differ. Reboot.",
    NUMBERS["cudaErrorDevicesUnavailable"]: (
        "Another process holds it in exclusive-process mode. End that, or choose another GPU with --gpu."
    ),
}
_BUSY_SECONDS = 2.0
_LEFT_OVER_SECONDS = 1e-4  # Well above what a wait on an idle GPU takes.


@cache
def _library() -> ctypes.CDLL:
    return runtime.cuda_runtime()


def _reason(code: int) -> str:
    describe = _library().cudaGetErrorString
    describe.restype = ctypes.c_char_p
    return f"{describe(code).decode()} (CUDA error {code})"


def _call(name: str, *arguments: Any) -> None:
    if code := getattr(_library(), name)(*arguments):
        kind = MemoryError if code == NUMBERS["cudaErrorMemoryAllocation"] else DeviceError
        raise kind(f"{name} reports: {_reason(code)}")


def _set_up(name: str, *arguments: Any) -> None:
    if code := getattr(_library(), name)(*arguments):
        raise SetupError(f"No GPU can be used: {_reason(code)}. {_FIXES.get(code, runtime.NO_GPU_ADVICE)}")


def _optional(name: str, *arguments: Any) -> None:
    """For calls that TVM itself never makes, and that a runtime made only to serve TVM may lack."""
    if hasattr(_library(), name):
        _call(name, *arguments)


def _attribute(name: str, index: int) -> int:
    _call("cudaDeviceGetAttribute", byref(value := c_int()), NUMBERS[f"cudaDevAttr{name}"], index)
    return value.value


def _capability(index: int) -> tuple[int, int]:
    return _attribute("ComputeCapabilityMajor", index), _attribute("ComputeCapabilityMinor", index)


def _count() -> int:
    _set_up("cudaGetDeviceCount", byref(count := c_int()))
    return count.value


def _identity(index: int) -> Identity:
    """None of these calls makes a context."""
    name, address = ctypes.create_string_buffer(256), ctypes.create_string_buffer(32)
    _library().cuDeviceGetName(name, len(name), index)
    _optional("cudaDeviceGetPCIBusId", address, len(address), index)
    _optional("cudaDriverGetVersion", byref(version := c_int()))
    major, minor = _capability(index)
    shown = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[index : index + 1]
    return Identity(
        f"{name.value.decode() or 'GPU'} (sm_{major}{minor})",
        f"driver for CUDA {version.value // 1000}.{version.value % 1000 // 10}",
        address.value.decode().lower() or f"cuda-{''.join(shown) or index}",
    )


def runs_on(architecture: str, capability: tuple[int, int], has_ptx: bool) -> bool:
    """Machine code runs on later GPUs of its major version, and PTX on any later one.

    A suffix narrows both: `a` to that very GPU, and `f` to its major version.
    """
    if not (parts := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture)):
        return True
    built, suffix = (int(parts[2]), int(parts[3])), parts[4]
    if suffix == "a":
        return capability == built
    return capability >= built and (capability[0] == built[0] or (has_ptx and not suffix))


class _Memory:
    def __init__(self, size: int) -> None:
        self.address = c_void_p()
        _call("cudaMalloc", byref(self.address), c_size_t(size))
        weakref.finalize(self, _library().cudaFree, self.address)


class CudaDriver(Driver):
    flush = "L2 overwrite"
    loads_per_process = 100  # A library is never unloaded, and a hand-written one holds its own runtime.
    first_call_is_timed = False

    def __init__(self, index: int, threads: int) -> None:
        if not 0 <= index < (count := _count()):
            raise SetupError(
                f"No GPU {index}: CUDA shows {count}, counted from 0. Check --gpu and CUDA_VISIBLE_DEVICES."
            )
        self.index, self.identity = index, _identity(index)
        self._events: list[c_void_p] = []

    @classmethod
    def identities(cls) -> list[Identity]:
        return [_identity(index) for index in range(_count())]

    def open(self) -> None:
        """Since CUDA 12, cudaSetDevice makes the context. A killed worker's may take a moment to go."""
        deadline, busy = time.monotonic() + _BUSY_SECONDS, NUMBERS["cudaErrorDevicesUnavailable"]
        while _library().cudaSetDevice(self.index) == busy and time.monotonic() < deadline:
            time.sleep(0.1)
        _set_up("cudaSetDevice", self.index)

    def cache_bytes(self) -> int:
        return _attribute("L2CacheSize", self.index)

    def allocate(self, size: int) -> _Memory:
        return _Memory(size)

    def upload(self, memory: _Memory, data: Bytes) -> None:
        _copy(c_void_p(data.ctypes.data), memory.address, data.size, "HostToDevice")
        _call("cudaStreamSynchronize", None)

    def download(self, memory: _Memory, data: Bytes) -> None:
        _copy(memory.address, c_void_p(data.ctypes.data), data.size, "DeviceToHost")
        _call("cudaStreamSynchronize", None)

    def copy(self, source: _Memory, destination: _Memory, size: int) -> None:
        _copy(source.address, destination.address, size, "DeviceToDevice")

    def load(
        self, artifact: bytes, program: Program, problem: Problem, placed: Sequence[Placed]
    ) -> DeviceKernel:
        major, minor = _capability(self.index)
        # nvcc's -arch keeps PTX beside the machine code, and TVM's -gencode does not.
        if not runs_on(problem.architecture, (major, minor), has_ptx=not program.generated):
            raise SetupError(
                f"Candidates are built for {problem.architecture}, which {self.identity.name} cannot run. "
                f'Give --target "cuda -arch=sm_{major}{minor}".'
            )
        with Scratch() as scratch:  # A new name each time, or the loader would give the last library again.
            (path := scratch.path / f"kernel.{program.format}").write_bytes(artifact)
            try:
                function = runtime.load_module(path if program.format == "so" else link_here(path))[
                    program.entry
                ]
            except (RuntimeError, AttributeError) as error:
                raise KernelRefused(f"The library cannot be loaded: {error}") from None
        device = runtime.gpu(self.index)
        arguments = [
            each.argument.value
            if each.memory is None
            else runtime.tensor_at(each.memory.address.value + each.offset, *as_tensor(each.argument), device)
            for each in placed
        ]
        return _Kernel(self, function, arguments)

    def events(self, count: int) -> list[c_void_p]:
        while len(self._events) < count:
            _call("cudaEventCreate", byref(event := c_void_p()))
            self._events.append(event)
        return self._events[:count]


class _Kernel(DeviceKernel):
    def __init__(self, driver: CudaDriver, function: Callable[..., None], arguments: list[Any]) -> None:
        self._driver, self._function, self._arguments = driver, function, arguments

    def watched_call(self) -> Iterator[float | None]:
        spans = self._queue(1, None)  # A module is loaded, and its PTX compiled, before its launch returns.
        yield None
        yield self._finish(spans)

    def time_calls(self, calls: int, prepare: Callable[[], None] | None) -> float:
        return self._finish(self._queue(calls, prepare))

    def set_scalar(self, index: int, value: float) -> None:
        self._arguments[index] = value

    def _queue(self, calls: int, prepare: Callable[[], None] | None) -> list[c_void_p]:
        """Gives events in pairs: one round each call if they need preparing, else one round them all."""
        batches, batch = (calls, 1) if prepare else (1, calls)
        events, function, arguments = (
            self._driver.events(2 + 2 * batches)[2:],
            self._function,
            self._arguments,
        )
        for start, stop in zip(events[::2], events[1::2], strict=True):
            if prepare:
                prepare()
            _call("cudaEventRecord", start, None)
            try:
                for _ in range(batch):
                    function(*arguments)
            except Exception as error:  # TVM's classes for CUDA's errors have no common base.
                raise DeviceError(f"{' '.join(str(error).split())[:400]} {self._limits()}") from None
            _call("cudaEventRecord", stop, None)
        return events

    def _finish(self, events: list[c_void_p]) -> float:
        """The default stream does not wait for non-blocking ones, so what they still have to do is added."""
        before, after = self._driver.events(2)
        _call("cudaEventSynchronize", events[-1])
        _call("cudaEventRecord", before, None)
        _optional("cudaDeviceSynchronize")
        _call("cudaEventRecord", after, None)
        _call("cudaEventSynchronize", after)
        left_over = _seconds(events[-1], after) if _seconds(before, after) > _LEFT_OVER_SECONDS else 0.0
        return sum(map(_seconds, events[::2], events[1::2])) + left_over

    def _limits(self) -> str:
        names = ("ThreadsPerBlock", "RegistersPerBlock", "SharedMemoryPerBlock", "SharedMemoryPerBlockOptin")
        limits = [_attribute(f"Max{name}", self._driver.index) for name in names]
        return (
            "A block's limits on this GPU are {} threads, {} registers, and {} bytes of shared memory, "
            "or {} if it is dynamic.".format(*limits)
        )


def _copy(source: c_void_p, destination: c_void_p, size: int, kind: str) -> None:
    _call("cudaMemcpyAsync", destination, source, c_size_t(size), NUMBERS[f"cudaMemcpy{kind}"], None)


def _seconds(start: c_void_p, stop: c_void_p) -> float:
    _call("cudaEventElapsedTime", byref(milliseconds := c_float()), start, stop)
    return milliseconds.value / 1000
