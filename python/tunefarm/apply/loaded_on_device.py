"""A kernel for an accelerator that is called on NumPy arrays, through the driver that timed it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tunefarm.checking.check import Array, numpy_dtype
from tunefarm.device.drivers.base import Bytes, DeviceError, KernelRefused, Placed
from tunefarm.device.drivers.context import DRIVERS
from tunefarm.protocol.requests import Problem, Program
from tunefarm.support.errors import SetupError, TunefarmError


class DeviceCall:
    """Copies the arrays to device 0, calls, and copies back what may have been written."""

    def __init__(self, artifact: bytes, program: Program, problem: Problem) -> None:
        self._driver = driver = DRIVERS[problem.device_type](0, 0)
        driver.open()
        self._placed = []
        for each in problem.arguments:
            size = math.prod(each.shape) * numpy_dtype(each.dtype).itemsize
            self._placed.append(
                Placed(each, None if each.role == "scalar" else driver.allocate(size or 1), 0, size)
            )
        try:
            self._kernel = driver.load(artifact, program, problem, self._placed)
        except KernelRefused as refusal:
            raise SetupError(f"{driver.identity} cannot run the winner: {refusal} Tune it there.") from None

    def __call__(self, values: Sequence[Any]) -> None:
        pairs = list(zip(self._placed, values, strict=True))
        arrays = [
            (placed, _bytes_of(value)) for placed, value in pairs if placed.memory is not None and placed.size
        ]
        try:
            for index, (placed, value) in enumerate(pairs):
                if placed.memory is None:
                    self._kernel.set_scalar(index, value)
            for placed, data in arrays:
                self._driver.upload(placed.memory, data)
            self._kernel.time_calls(1, None)
            for placed, data in arrays:
                if placed.argument.role != "input":
                    self._driver.download(placed.memory, data)
        except DeviceError as error:
            raise TunefarmError(f"The kernel failed on {self._driver.identity}. {error}") from None


def _bytes_of(array: Array) -> Bytes:
    return array.reshape(-1).view(np.uint8)
