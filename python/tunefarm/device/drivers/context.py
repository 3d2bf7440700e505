"""What an accelerator's worker holds: the context, the arguments' device copies and the loaded kernels."""

import mmap
import os
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tunefarm.checking.arguments import Argument
from tunefarm.device.drivers.base import Bytes, DeviceKernel, Driver, Identity, Placed
from tunefarm.device.drivers.cuda import CudaDriver
from tunefarm.device.drivers.nvml import Monitor
from tunefarm.device.drivers.opencl import OpenCLDriver
from tunefarm.protocol.requests import Problem, Program

DRIVERS: dict[str, type[Driver]] = {"cuda": CudaDriver, "opencl": OpenCLDriver}


@dataclass(frozen=True)
class Transfer:
    """One buffer, with its guard zones, at `start` in the memory that the supervisor shares."""

    buffer: int
    start: int
    size: int
    restored: bool


@dataclass(frozen=True)
class Slot:
    """An argument, and for a tensor the `size` bytes at `offset` of a buffer that hold it."""

    argument: Argument
    buffer: int | None = None
    offset: int = 0
    size: int = 0


class Context:
    def __init__(self, kind: str, index: int, threads: int, staging: str) -> None:
        self._driver = DRIVERS[kind](index, threads)
        self._monitor = Monitor(self._driver.identity.address)
        self._staging = os.open(staging, os.O_RDWR)
        self._mapped: Bytes = np.empty(0, np.uint8)
        self._buffers: dict[int, Any] = {}
        self._originals: dict[int, tuple[Any, int]] = {}  # Of in-place arguments, with their sizes.
        self._kernels: dict[int, tuple[DeviceKernel, list[int | None]]] = {}
        self._steps: Iterator[float | None] = iter(())

    def identity(self) -> Identity:
        identity, version = self._driver.identity, self._monitor.driver_version
        return replace(identity, driver=f"{identity.driver} ({version})") if version else identity

    def open(self) -> None:
        self._driver.open()

    def forget(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            for held in (self._kernels, self._buffers, self._originals):
                held.pop(number, None)

    def upload(self, transfers: Sequence[Transfer]) -> None:
        driver = self._driver
        for each in transfers:
            if each.buffer not in self._buffers:
                self._buffers[each.buffer] = driver.allocate(each.size)
            driver.upload(self._buffers[each.buffer], self._staged(each))
            if each.restored:
                if each.buffer not in self._originals:
                    self._originals[each.buffer] = (driver.allocate(each.size), each.size)
                driver.copy(self._buffers[each.buffer], *self._originals[each.buffer])

    def download(self, transfers: Sequence[Transfer]) -> None:
        for each in transfers:
            self._driver.download(self._buffers[each.buffer], self._staged(each))

    def load(
        self, number: int, artifact: bytes, program: Program, problem: Problem, slots: list[Slot]
    ) -> None:
        placed = [
            Placed(
                each.argument,
                None if each.buffer is None else self._buffers[each.buffer],
                each.offset,
                each.size,
            )
            for each in slots
        ]
        kernel = self._driver.load(artifact, program, problem, placed)
        self._kernels[number] = (kernel, [each.buffer for each in slots])
        # TVM's and LLVM's handlers take so long over a backtrace that a crash can pass for a timeout.
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)

    def begin_call(self, number: int) -> None:
        self._steps = self._kernels[number][0].watched_call()

    def compile_launch(self) -> bool:
        """Starts the call's next launch. False if it has no more."""
        return next(self._steps, False) is None

    def finish_launch(self) -> float:
        return next(self._steps) or 0.0

    def sample(self, number: int, calls: int, warm_up: bool, cold: bool) -> tuple[float, bool]:
        """The calls' total seconds, and whether the device was throttled."""
        kernel, buffers = self._kernels[number]
        copies = [
            (original, self._buffers[buffer], size)
            for buffer, (original, size) in self._originals.items()
            if buffer in buffers
        ]
        copies += [self._cache_overwrite] if cold else []

        def prepare() -> None:
            for copy in copies:
                self._driver.copy(*copy)

        if warm_up:
            kernel.time_calls(1, prepare if copies else None)
        return kernel.time_calls(calls, prepare if copies else None), self._monitor.is_throttled()

    def has_other_processes(self) -> bool:
        return self._monitor.has_other_processes()

    @cached_property
    def _cache_overwrite(self) -> tuple[Any, Any, int]:
        """A copy that moves twice the cache's size through it."""
        size = self._driver.cache_bytes()
        source = self._driver.allocate(size)
        self._driver.upload(source, np.ones(size, np.uint8))  # Untouched pages may all be one page.
        return source, self._driver.allocate(size), size

    def _staged(self, transfer: Transfer) -> Bytes:
        if (end := transfer.start + transfer.size) > self._mapped.size:
            self._mapped = np.frombuffer(mmap.mmap(self._staging, 0), np.uint8)
        return self._mapped[transfer.start : end]


_installed: list[Context] = []


def install(kind: str, index: int, threads: int, staging: str) -> Identity:
    _installed[:] = [Context(kind, index, threads, staging)]
    return _installed[0].identity()


def perform(method: Any, *arguments: Any) -> Any:
    return method(_installed[0], *arguments) if _installed else ContextLost


def identities(kind: str) -> list[Identity]:
    return DRIVERS[kind].identities()


class ContextLost:
    """The answer of a process that has silently replaced one that died while idle."""
