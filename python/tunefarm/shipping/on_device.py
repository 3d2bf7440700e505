"""A kernel for an accelerator that is called on NumPy arrays, through the driver that timed it."""

import ctypes
import os
import threading
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tunefarm.checking.check import Array
from tunefarm.device.arena import memory_bytes
from tunefarm.device.drivers.base import Bytes, DeviceError, KernelRefused, Placed
from tunefarm.device.drivers.context import DRIVERS
from tunefarm.protocol.requests import Problem, Program
from tunefarm.support.errors import SetupError, TunefarmError


class DeviceCall:
    """Copies the arrays to device 0, calls, and copies back what may have been written."""

    def __init__(self, artifact: bytes, program: Program, problem: Problem) -> None:
        self._driver = driver = DRIVERS[problem.device_type](0, 0)
        driver.open()
        self._turn, self._pid = threading.Lock(), os.getpid()  # Calls share the device's buffers.
        self._placed: list[Placed] = []
        for each in problem.arguments:
            size = memory_bytes(each)
            own = Placed(each, driver.allocate(size or 1) if each.has_memory else None, 0, size)
            self._placed.append(
                replace(self._placed[each.same_as], argument=each) if each.role == "alias" else own
            )
        try:
            self._kernel = driver.load(artifact, program, problem, self._placed)
        except KernelRefused as refusal:
            raise SetupError(f"{driver.identity} cannot run the winner: {refusal} Tune it there.") from None

    def __call__(self, values: Sequence[Array]) -> None:
        if os.getpid() != self._pid:
            raise TunefarmError("A device's context does not survive a fork. Start the process with spawn.")
        pairs = list(zip(self._placed, values, strict=True))
        arrays = [
            (placed, _memory_of(value, placed.size))
            for placed, value in pairs
            if placed.argument.has_memory and placed.size
        ]
        try:
            with self._turn:
                for index, (placed, value) in enumerate(pairs):
                    if placed.memory is None:
                        self._kernel.set_scalar(index, value.item())
                for placed, data in arrays:
                    self._driver.upload(placed.memory, data)
                self._kernel.time_calls(1, None)
                for placed, data in arrays:
                    if placed.argument.role != "input":
                        self._driver.download(placed.memory, data)
        except DeviceError as error:
            raise TunefarmError(f"The kernel failed on {self._driver.identity}. {error}") from None


def _memory_of(array: Array, size: int) -> Bytes:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(array.ctypes.data))
