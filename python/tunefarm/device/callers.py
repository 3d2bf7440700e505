"""Calling a loaded kernel and reading the clock. All of this runs in the candidate's own process."""

import time
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from tunefarm.device.arena import GUARD_BYTES, Arena, Buffer, as_tensor
from tunefarm.device.timer import native_timer
from tunefarm.support import cpu, machine
from tunefarm.tvm_api import runtime

LINE_FLUSHES = {"x86_64": "clflush", "aarch64": "dc civac"}
_EVICT_LINES, _EVICT_BY_SWEEP = 1, 2


class Caller(ABC):
    """The supervisor calls these methods by name."""

    flush: str | None = None

    @abstractmethod
    def first_call(self) -> float:
        """Calls once, leaves the results in the arena, and gives the seconds."""

    @abstractmethod
    def time_calls(self, calls: int) -> float:
        """Total seconds inside `calls` calls."""

    def sample(self, calls: int, warm_up: bool) -> float:
        if warm_up:
            self.time_calls(1)
        return self.time_calls(calls) / calls

    def bind(self) -> None:
        """Takes the arena's buffers where they now are."""
        raise NotImplementedError

    def returned(self) -> list[tuple[str, tuple[int, ...], bytes]]:
        """The arrays and numbers that the latest `first_call` gave back."""
        return []


def _view(buffer: Buffer, address: int, device: Any) -> Any:
    return runtime.tensor_at(address, *as_tensor(buffer.argument), device)


class CallPreparation:
    """The untimed work before each call on a CPU: restoring in-place arguments, and evicting the caches."""

    def __init__(self, arena: Arena, cold: bool, sweep: bool = False) -> None:
        self._timer = native_timer()
        self._inout = arena.with_role("inout")
        self._sweep = np.empty(0, np.uint8)
        self.flush = None
        line_flush = LINE_FLUSHES.get(cpu.this_machine()) if self._timer else None
        rows = [
            (buffer.address, buffer.size, np.frombuffer(buffer.initial, np.uint8).ctypes.data, 0)
            for buffer in self._inout
            if buffer.initial
        ]
        if cold and line_flush and not sweep:
            self.flush = line_flush
            rows += [(buffer.address, buffer.size, 0, _EVICT_LINES) for buffer in arena.buffers.values()]
        elif cold:
            self._sweep = np.ones(2 * machine.last_level_cache_bytes(), np.uint8)
            self.flush = f"sweep of {self._sweep.size >> 20} MiB"
            rows.append((self._sweep.ctypes.data, self._sweep.size, 0, _EVICT_BY_SWEEP))
        self._rows = np.array(rows, np.uint64)
        self.table = (int(self._rows.ctypes.data), len(rows))
        self.needed = bool(rows)

    def do(self) -> None:
        if self._timer:
            self._timer["prepare_buffers"](*self.table)
            return
        for buffer in self._inout:
            buffer.restore()
        self._sweep += 1


class NativeCaller(Caller):
    """A compiled kernel on the CPU, in our native loop."""

    def __init__(self, function: Any, arena: Arena, cold: bool, device: Any) -> None:
        timer = native_timer()
        assert timer is not None
        self._time_calls = timer["time_calls"]
        self._function, self._arena, self._cold, self._device = function, arena, cold, device
        self.bind()

    def bind(self) -> None:
        arena = self._arena
        self._preparation = CallPreparation(arena, self._cold)
        tensors = {index: _view(each, each.address, self._device) for index, each in arena.buffers.items()}
        self._call = [self._function, *arena.passed(tensors)]
        self._packing = arena.passed(tensors, is_packing=True)
        self.flush = self._preparation.flush

    def first_call(self) -> float:
        if self._arena.packed:
            self._function(*self._packing)
        return float(self._time_calls(0, 0, 1, *self._call))  # The supervisor has filled the arena.

    def time_calls(self, calls: int) -> float:
        return float(self._time_calls(*self._preparation.table, calls, *self._call))


class EvaluatorCaller(Caller):
    """A compiled kernel timed by TVM's evaluator, on a CPU that has no compiler for our own timer."""

    def __init__(
        self,
        library: Any,
        entry: str,
        arena: Arena,
        device: Any,
        *,
        sweep: bool = False,
    ) -> None:
        self._library, self._entry, self._arena, self._device = library, entry, arena, device
        # The guard bands travel too, so that stray writes on the device show up in the arena.
        self._host = {index: runtime.as_tensor(buffer.guarded) for index, buffer in arena.buffers.items()}
        try:
            self._mirrors = {
                index: runtime.allocate(host.shape[0], device) for index, host in self._host.items()
            }
        except RuntimeError as error:  # TVM has no class for a device that is full.
            raise MemoryError(f"The device cannot hold the arguments: {error}") from None
        views = {
            index: _view(buffer, self._mirrors[index].data_ptr() + GUARD_BYTES, device)
            for index, buffer in arena.buffers.items()
        }
        self._arguments, self._packing = arena.passed(views), arena.passed(views, is_packing=True)
        # A line flush would reach the arena, not its mirrors; only a sweep evicts those.
        self._preparation = CallPreparation(arena, sweep, sweep=True)
        self.flush = self._preparation.flush

    def first_call(self) -> float:
        for index, host in self._host.items():
            runtime.copy(host, self._mirrors[index])
        if self._arena.packed:
            self._library[self._entry](*self._packing)
        runtime.synchronize(self._device)
        began = time.perf_counter()
        self._library[self._entry](*self._arguments)
        runtime.synchronize(self._device)  # Raises the kernel's errors.
        seconds = time.perf_counter() - began
        for index, host in self._host.items():
            runtime.copy(self._mirrors[index], host)
        runtime.synchronize(self._device)
        return seconds

    def time_calls(self, calls: int) -> float:
        return calls * runtime.mean_seconds(
            *(self._library, self._entry, self._device, self._arguments, calls),
            before_call=self._before_call if self._preparation.needed else "",
        )

    def _before_call(self, *_: Any) -> None:
        for buffer in self._arena.with_role("inout"):
            buffer.restore()
            runtime.copy(self._host[buffer.index], self._mirrors[buffer.index])
        self._preparation.do()
