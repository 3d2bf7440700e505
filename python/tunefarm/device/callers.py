"""Calling a loaded kernel and reading the clock. All of this runs in the candidate's own process."""

import gc
import itertools
import os
import time
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import cloudpickle
import numpy as np
from threadpoolctl import threadpool_limits

from tunefarm.device.arena import GUARD_BYTES, Arena, Buffer
from tunefarm.device.meters.guest.code import run_file, wait_for_gpu
from tunefarm.device.timer import CallPreparation, native_timer
from tunefarm.protocol.requests import Program
from tunefarm.tvm_api import runtime


class Caller(Protocol):
    flush: str | None

    def first_call(self) -> float:
        """Calls once, leaves the results in the arena, and gives the seconds."""

    def time_calls(self, calls: int) -> float:
        """Total seconds inside `calls` calls."""


@runtime_checkable
class MovableCaller(Caller, Protocol):
    def bind(self) -> None:
        """Takes the arena's buffers where they now are."""


def _arguments(arena: Arena, tensors: dict[int, Any]) -> list[Any]:
    passed = ((index, each) for index, each in enumerate(arena.problem.arguments) if each.role != "returned")
    return [tensors.get(index, argument.value) for index, argument in passed]


def _view(buffer: Buffer, address: int, device: Any) -> Any:
    return runtime.tensor_at(address, buffer.argument.dtype, buffer.argument.shape, device)


class NativeCaller:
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
        self._call = [self._function, *_arguments(arena, tensors)]
        self.flush = self._preparation.flush

    def first_call(self) -> float:
        return float(self._time_calls(0, 0, 1, *self._call))  # The supervisor has filled the arena.

    def time_calls(self, calls: int) -> float:
        return float(self._time_calls(*self._preparation.table, calls, *self._call))


class EvaluatorCaller:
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
        self._arguments = _arguments(arena, views)
        # A line flush would reach the arena, not its mirrors; only a sweep evicts those.
        self._preparation = CallPreparation(arena, sweep, sweep=True)
        self.flush = self._preparation.flush

    def first_call(self) -> float:
        for index, host in self._host.items():
            runtime.copy(host, self._mirrors[index])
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


class PythonCaller:
    """The callable that a PythonKernel makes, given NumPy arrays."""

    def __init__(self, path: Path, program: Program, arena: Arena, cold: bool) -> None:
        threadpool_limits(arena.problem.threads)  # NumPy's BLAS was loaded before the count was known.
        self._function = _maker(path, program)(**program.knobs)
        self._arena, self._cold = arena, cold
        self.bind()

    def bind(self) -> None:
        arena = self._arena
        self._preparation = CallPreparation(arena, self._cold)
        self._arguments = _arguments(arena, {index: buffer.array for index, buffer in arena.buffers.items()})
        self._returned = arena.with_role("returned")
        self.flush = self._preparation.flush

    def first_call(self) -> float:
        began = time.perf_counter()
        returned = self._function(*self._arguments)
        wait_for_gpu()
        seconds = time.perf_counter() - began
        if self._returned:
            self._keep(list(returned) if isinstance(returned, list | tuple) else [returned])
        return seconds

    def time_calls(self, calls: int) -> float:
        function, arguments = self._function, self._arguments
        batch = 1 if self._preparation.needed else calls
        total = 0.0
        for _ in range(calls // batch):
            self._preparation.do()
            gc.disable()
            began = time.perf_counter()
            for _ in itertools.repeat(None, batch):
                function(*arguments)
            wait_for_gpu()
            total += time.perf_counter() - began
            gc.enable()
        return total

    def _keep(self, values: list[Any]) -> None:
        if len(values) != len(self._returned) or any(value is None for value in values):
            raise TypeError(
                f"The reference gives {len(self._returned)} array(s), and the kernel did not return as many. "
                "If it writes into its arguments, list those in outputs=."
            )
        for buffer, value in zip(self._returned, values, strict=True):
            array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
            if array.shape != buffer.array.shape:
                raise ValueError(f"The kernel returned shape {array.shape}, not {buffer.array.shape}.")
            buffer.array[...] = array


def _maker(path: Path, program: Program) -> Any:
    if program.format == "pickle":
        return cloudpickle.loads(path.read_bytes())
    text = path.read_text(encoding="utf-8")  # Whatever encoding its first line may still declare.
    return run_file(
        text, program.origin if os.path.isfile(program.origin) else str(path)
    ).workload.kernel.make
