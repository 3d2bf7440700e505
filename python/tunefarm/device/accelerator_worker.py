"""The supervisor's end of an accelerator's worker: its life, and what it is known to hold."""

import contextlib
import itertools
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import psutil

from tunefarm.device.arena import Arena, Buffer
from tunefarm.device.drivers import context
from tunefarm.device.drivers.base import DeviceError, Identity
from tunefarm.device.drivers.context import Context, Slot, Transfer
from tunefarm.pool import TaskTimeout, Worker, WorkerDied
from tunefarm.protocol.requests import LOAD_SECONDS, Program
from tunefarm.support.errors import SetupError

PRELOAD = (context.__name__,)
ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"}


class AcceleratorWorker:
    """One process at a time holds the context. Its methods raise what the driver raises, or the pool does."""

    def __init__(self, kind: str, index: int, echo: bool) -> None:
        self._kind, self._index = kind, index
        stream = sys.stderr if echo else None
        self._worker = Worker(preload=PRELOAD, env=ENVIRONMENT, stdout=stream, stderr=stream)
        self._staging = os.memfd_create("tunefarm-staging")
        self._mapped = np.empty(0, np.uint8)
        self._counter = itertools.count()
        self._numbers: weakref.WeakKeyDictionary[Buffer, int] = weakref.WeakKeyDictionary()
        self._unwanted: list[int] = []
        self._identity: Identity | None = None
        self.threads, self._is_open = 0, False
        self.loads = 0  # In this process.
        self.kernels: set[int] = set()
        self.intact: set[int] = set()  # The buffers whose device copies can be timed on.

    def identify(self, threads: int) -> Identity:
        """Starts the process, if need be, but makes no context."""
        if self._identity is None or threads != self.threads or not self._worker.alive:
            self.end()
            self.threads = threads
            staging = f"/proc/{os.getpid()}/fd/{self._staging}"
            self._identity = self._set_up(context.install, self._kind, self._index, threads, staging)
        assert self._identity is not None
        return self._identity

    def ready(self) -> None:
        """Gives it a context, and the cores that this process has leased."""
        self.identify(self.threads)
        with contextlib.suppress(OSError, psutil.Error):  # A thread may end meanwhile.
            for thread in psutil.Process(self._worker.pid).threads():
                os.sched_setaffinity(thread.id, os.sched_getaffinity(0))
        if not self._is_open:
            self._set_up(context.perform, Context.open)
            self._is_open = True
        if self._unwanted:
            self.call(Context.forget, [self._unwanted.pop() for _ in range(len(self._unwanted))])

    @property
    def is_open(self) -> bool:
        return self._is_open and self._worker.alive

    def call(self, method: Callable[..., Any], *arguments: Any, timeout: float = LOAD_SECONDS) -> Any:
        answer = self._worker.call(context.perform, method, *arguments, timeout=timeout)
        if answer is context.ContextLost:
            raise DeviceError("The process that held the device ended between two calls.")
        return answer

    def upload(self, arena: Arena) -> None:
        transfers = self._transfers(arena)
        for buffer, each in zip(arena.buffers.values(), transfers, strict=True):
            self._mapped[each.start : each.start + each.size] = buffer.guarded
        try:
            self.call(Context.upload, transfers)
        except MemoryError as error:
            self.end()
            raise SetupError(
                f"The device cannot hold the kernel's arguments ({error}). Use smaller sizes."
            ) from None
        self.intact.update(each.buffer for each in transfers)

    def download(self, arena: Arena) -> None:
        self.call(Context.download, transfers := self._transfers(arena))
        for buffer, each in zip(arena.buffers.values(), transfers, strict=True):
            buffer.guarded[:] = self._mapped[each.start : each.start + each.size]

    def holds(self, arena: Arena) -> bool:
        return self.intact.issuperset(map(self._number, arena.buffers.values()))

    def load(self, arena: Arena, program: Program, artifact: bytes, timeout: float) -> int:
        problem, buffers = arena.problem, arena.buffers
        slots = [
            Slot(buffer.argument, self._number(buffer), buffer.offset, buffer.size)
            if (buffer := buffers.get(argument.same_as if argument.role == "alias" else index))
            else Slot(argument)
            for index, argument in enumerate(problem.arguments)
        ]
        number = next(self._counter)
        self.loads += 1
        self.call(Context.load, number, artifact, program, problem, slots, timeout=timeout)
        self.kernels.add(number)
        return number

    def unload(self, number: int) -> None:
        self.kernels.discard(number)
        self._unwanted.append(number)

    def end(self) -> None:
        """Returns once the process is gone, and its context with it."""
        self._worker.kill()
        self._identity, self._is_open, self.loads = None, False, 0
        for known in (self.kernels, self.intact, self._unwanted):
            known.clear()

    def close(self) -> None:
        self._worker.close()
        os.close(self._staging)

    def _set_up(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._worker.call(function, *arguments, timeout=LOAD_SECONDS)
        except SetupError:
            self.end()
            raise
        except (TaskTimeout, WorkerDied, DeviceError, MemoryError) as error:
            self.end()
            raise SetupError(
                f"The {self._kind} driver failed to start: {error} Run `tunefarm doctor` on that machine."
            ) from None

    def _number(self, buffer: Buffer) -> int:
        if buffer not in self._numbers:
            self._numbers[buffer] = number = next(self._counter)
            weakref.finalize(buffer, self._unwanted.append, number)
        return self._numbers[buffer]

    def _transfers(self, arena: Arena) -> Sequence[Transfer]:
        transfers, end = [], 0
        for buffer in arena.buffers.values():
            size = len(buffer.guarded)
            transfers.append(Transfer(self._number(buffer), end, size, buffer.argument.role == "inout"))
            end += size
        if end > self._mapped.size:
            os.ftruncate(self._staging, end)
            self._mapped = np.frombuffer(mmap.mmap(self._staging, end), np.uint8)
        return transfers


def list_devices(kind: str) -> list[Identity]:
    """Those that a driver shows. Raises SetupError if there are none."""
    with Worker(preload=PRELOAD, env=ENVIRONMENT) as worker:
        try:
            return worker.call(context.identities, kind, timeout=LOAD_SECONDS)
        except (TaskTimeout, WorkerDied, DeviceError) as error:
            raise SetupError(f"The {kind} driver failed to start: {error} Install it again.") from None
