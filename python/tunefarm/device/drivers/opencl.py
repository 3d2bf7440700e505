"""OpenCL, through pyopencl."""

import math
import os
import re
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tunefarm.device.drivers.base import (
    Bytes,
    DeviceError,
    DeviceKernel,
    Driver,
    Identity,
    KernelRefused,
    Placed,
)
from tunefarm.protocol.opencl_program import FORMAT, Launch, OpenCLProgram, Operand
from tunefarm.protocol.requests import Problem, Program
from tunefarm.records.status import Cause
from tunefarm.support.errors import SetupError

DEVICE_VARIABLE = "TUNEFARM_OPENCL_DEVICE"
_POCL = "Portable Computing Language"
_LEAST_CACHE_BYTES = 64 << 20  # GPU drivers report the size of an inner cache, not that of the last.
_POLL_SECONDS = 0.0005
_COMPLAINT = re.compile(r"^.*\berror\b.*$", re.MULTILINE | re.IGNORECASE)


def _pyopencl() -> Any:
    try:
        import pyopencl
    except ImportError:
        raise SetupError("OpenCL kernels need pyopencl. Install it: pip install 'tunefarm[opencl]'") from None
    return pyopencl


def _devices() -> list[Any]:
    """Those of every platform, GPUs first."""
    cl, found = _pyopencl(), []
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    for platform in platforms:
        try:
            found += platform.get_devices()
        except cl.Error:  # A driver that is installed for hardware that is not.
            continue
    if not found:
        raise SetupError(
            "No OpenCL device was found. Install the device's OpenCL driver, or conda-forge's pocl-cpu with "
            "OCL_ICD_VENDORS naming its etc/OpenCL/vendors folder, or time on a device through --tracker."
        )
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


def _identity(device: Any, index: int) -> Identity:
    cl, extensions = _pyopencl(), device.extensions.split()
    address = "" if device.type & cl.device_type.CPU else f"opencl-{index}"
    if "cl_nv_device_attribute_query" in extensions:
        slot = device.pci_slot_id_nv
        address = f"{device.pci_domain_id_nv:04x}:{device.pci_bus_id_nv:02x}:{slot >> 3:02x}.{slot & 7}"
    elif "cl_amd_device_attribute_query" in extensions and address:
        place = device.topology_amd
        address = f"0000:{place.bus & 255:02x}:{place.device:02x}.{place.function}"
    return Identity(device.name.strip(), f"{device.platform.name} {device.driver_version}", address)


class OpenCLDriver(Driver):
    flush = "cache overwrite"
    loads_per_process = 1000
    first_call_is_timed = True

    def __init__(self, index: int, threads: int) -> None:
        if threads:  # One thread would run work-groups in turn, and hide their races from the deep check.
            os.environ["POCL_CPU_MAX_CU_COUNT"] = str(max(threads, 2))
        self.cl, devices = _pyopencl(), _devices()
        # NVIDIA's OpenCL obeys CUDA_VISIBLE_DEVICES, by which a device server has chosen already.
        if not (devices[0].vendor.startswith("NVIDIA") and "CUDA_VISIBLE_DEVICES" in os.environ):
            index += int(os.environ.get(DEVICE_VARIABLE, 0))
        if not 0 <= index < len(devices):
            raise SetupError(
                f"There is no OpenCL device {index}: this machine has {len(devices)}, counted from 0. "
                "`tunefarm doctor` lists them, and --gpu chooses one."
            )
        self.device = devices[index]
        self.identity = _identity(self.device, index)

    @classmethod
    def identities(cls) -> list[Identity]:
        return [_identity(device, index) for index, device in enumerate(_devices())]

    def open(self) -> None:
        cl = self.cl
        try:
            self.context = cl.Context([self.device])
            self.queue = cl.CommandQueue(
                self.context, properties=cl.command_queue_properties.PROFILING_ENABLE
            )
        except cl.Error as error:
            raise SetupError(
                f"{self.identity.name} cannot be opened ({error}). If another program holds it, end that, "
                "or choose another device with --gpu."
            ) from None

    def cache_bytes(self) -> int:
        wanted = max(self.device.global_mem_cache_size, _LEAST_CACHE_BYTES)
        return int(min(wanted, self.device.max_mem_alloc_size, self.device.global_mem_size // 8))

    def allocate(self, size: int) -> Any:
        try:
            return self.cl.Buffer(self.context, self.cl.mem_flags.READ_WRITE, size)
        except self.cl.Error as error:
            raise MemoryError(str(error)) from None

    def upload(self, memory: Any, data: Bytes) -> None:
        with self.errors():
            self.cl.enqueue_copy(self.queue, memory, data)

    def download(self, memory: Any, data: Bytes) -> None:
        with self.errors():
            self.cl.enqueue_copy(self.queue, data, memory)

    def copy(self, source: Any, destination: Any, size: int) -> None:
        self.cl.enqueue_copy(self.queue, destination, source, byte_count=size)

    def load(
        self, artifact: bytes, program: Program, problem: Problem, placed: Sequence[Placed]
    ) -> DeviceKernel:
        if program.format != FORMAT:
            raise SetupError(f"An OpenCL device loads {FORMAT} artifacts, not {program.format!r}.")
        return _Kernel(self, OpenCLProgram.read(artifact), placed)

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except self.cl.MemoryError as error:  # A driver may find the memory only on its first use.
            raise MemoryError(str(error)) from None
        except self.cl.Error as error:
            raise DeviceError(f"OpenCL reports: {error}") from None


class _Kernel(DeviceKernel):
    def __init__(self, driver: OpenCLDriver, program: OpenCLProgram, placed: Sequence[Placed]) -> None:
        self._driver, self._cl = driver, driver.cl
        built = self._compiled(program)
        # A kernel holds no reference to its arguments, so these do.
        self._scratch = [driver.allocate(size) for size in program.scratch_bytes]
        self._arguments = [_value(each) for each in placed]
        self._launches = [(self._bound(built, launch), launch) for launch in program.launches]

    def watched_call(self) -> Iterator[float | None]:
        driver, running = self._driver, self._cl.command_execution_status.RUNNING
        with driver.errors():
            for kernel, launch in self._launches:
                event = self._enqueue(kernel, launch)
                driver.queue.flush()
                # PoCL compiles for a group's size at the first launch. Other drivers may never say RUNNING.
                while driver.device.platform.name == _POCL and event.command_execution_status > running:
                    time.sleep(_POLL_SECONDS)
                yield None
                event.wait()
                yield _seconds(event, event)

    def time_calls(self, calls: int, prepare: Callable[[], None] | None) -> float:
        spans = []
        with self._driver.errors():
            for _ in range(calls):
                if prepare:
                    prepare()
                events = [self._enqueue(*each) for each in self._launches]
                spans.append((events[0], events[-1]))
            self._driver.queue.finish()
            return sum(_seconds(*span) for span in spans)

    def set_scalar(self, index: int, value: float) -> None:
        self._arguments[index] = type(self._arguments[index])(value)
        for kernel, launch in self._launches:
            for position, operand in enumerate(launch.operands):
                kernel.set_arg(position, self._operand(operand))

    def _enqueue(self, kernel: Any, launch: Launch) -> Any:
        queue = self._driver.queue
        return self._cl.enqueue_nd_range_kernel(queue, kernel, launch.global_size, launch.local_size)

    def _compiled(self, program: OpenCLProgram) -> Any:
        cl, driver = self._cl, self._driver
        # The plain class has no cache of its own to write, and still gives the log after a failure.
        built = cl._cl._Program(driver.context, program.source)
        try:
            with warnings.catch_warnings(action="ignore"):
                built._build(" ".join(program.options).encode(), [driver.device])
        except cl.Error as error:
            log = built.get_build_info(driver.device, cl.program_build_info.LOG).strip() or str(error)
            complaint = _COMPLAINT.search(log)
            raise KernelRefused(complaint[0] if complaint else log, output=log) from None
        return built

    def _bound(self, built: Any, launch: Launch) -> Any:
        cl, name = self._cl, launch.function
        try:
            kernel = cl.Kernel(built, name)
        except cl.Error:
            raise KernelRefused(f"There is no __kernel function {name}. Check function=.") from None
        if kernel.num_args != len(launch.operands):
            raise KernelRefused(
                f"{name} takes {kernel.num_args} arguments, and inputs= gives {len(launch.operands)}."
            )
        for index, operand in enumerate(launch.operands):
            try:
                kernel.set_arg(index, self._operand(operand))
            except cl.Error as error:
                raise KernelRefused(
                    f"Argument {index} of {name} has another type than inputs= gives ({error}). "
                    "Give a scalar its exact type, such as np.int32(n)."
                ) from None
        self._require_limits(kernel, launch)
        return kernel

    def _operand(self, operand: Operand) -> Any:
        if operand.kind == "constant":
            return np.dtype(operand.dtype).type(operand.value)
        return (self._scratch if operand.kind == "scratch" else self._arguments)[int(operand.value)]

    def _require_limits(self, kernel: Any, launch: Launch) -> None:
        device, info, local = self._driver.device, self._cl.kernel_work_group_info, launch.local_size or ()
        own = [
            kernel.get_work_group_info(each, device) for each in (info.WORK_GROUP_SIZE, info.LOCAL_MEM_SIZE)
        ]
        limits = [
            (math.prod(local), own[0], "work-items in a group"),
            (own[1], device.local_mem_size, "bytes of local memory"),
            *(
                (extent, device.max_work_item_sizes[axis], f"work-items along axis {axis} of a group")
                for axis, extent in enumerate(local)
            ),
        ]
        for asked, limit, what in limits:
            if asked > limit:
                message = f"{launch.function} asks for {asked} {what}, and the device's limit is {limit}."
                raise KernelRefused(message, Cause.INVALID_CONFIG)


def _value(placed: Placed) -> Any:
    if placed.memory is None:
        return np.dtype(placed.argument.dtype).type(placed.argument.value)
    return placed.memory.get_sub_region(placed.offset, max(placed.size, 1))


def _seconds(first: Any, last: Any) -> float:
    return float(last.profile.end - first.profile.start) * 1e-9
