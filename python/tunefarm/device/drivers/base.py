"""The few operations that differ between accelerators. All that is built on them is shared."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tunefarm.checking.arguments import Argument
from tunefarm.protocol.requests import Problem, Program
from tunefarm.records.status import Cause

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Identity:
    name: str
    driver: str
    address: str = ""  # The same in every process: the PCI address, if any. Empty where cores are the device.

    def __str__(self) -> str:
        return f"{self.name}{self.address and f' at {self.address}'}, {self.driver}"


class KernelRefused(Exception):
    """The driver would not compile or launch a kernel. Nothing ran, so the context is unharmed."""

    def __init__(self, message: str, cause: Cause = Cause.COMPILE_ERROR, output: str = "") -> None:
        super().__init__(message)
        self.cause, self.output = cause, output


class DeviceError(Exception):
    """After this the context cannot be trusted."""


@dataclass(frozen=True)
class Placed:
    """An argument, and for a tensor its place in the device's memory."""

    argument: Argument
    memory: Any = None
    offset: int = 0
    size: int = 0


class DeviceKernel(ABC):
    """A program bound to its arguments."""

    @abstractmethod
    def watched_call(self) -> Iterator[float | None]:
        """Calls once. For each launch it yields None when that is compiled, then its seconds when it ends."""

    @abstractmethod
    def time_calls(self, calls: int, prepare: Callable[[], None] | None) -> float:
        """Total seconds of `calls` calls, by device events. `prepare` queues untimed work before each."""

    @abstractmethod
    def set_scalar(self, index: int, value: float) -> None: ...


class Driver(ABC):
    """One device. Making this finds it, and `open` makes the context. Both may raise SetupError."""

    flush: ClassVar[str]  # What a record calls its way of emptying the cache.
    loads_per_process: ClassVar[int]  # A driver keeps something of every program, so its process is renewed.
    first_call_is_timed: ClassVar[bool]  # False where the first call's events enclose loading the kernel.
    identity: Identity

    @abstractmethod
    def __init__(self, index: int, threads: int) -> None: ...

    @classmethod
    @abstractmethod
    def identities(cls) -> list[Identity]: ...

    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    def cache_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """Memory that is freed with its last reference. Raises MemoryError."""

    @abstractmethod
    def upload(self, memory: Any, data: Bytes) -> None: ...

    @abstractmethod
    def download(self, memory: Any, data: Bytes) -> None: ...

    @abstractmethod
    def copy(self, source: Any, destination: Any, size: int) -> None:
        """Queues a copy within the device."""

    @abstractmethod
    def load(
        self, artifact: bytes, program: Program, problem: Problem, placed: Sequence[Placed]
    ) -> DeviceKernel:
        """Raises KernelRefused."""
