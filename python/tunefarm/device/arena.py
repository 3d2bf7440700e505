"""A problem's arguments, in memory that the supervisor shares with its candidates.

Rivals use the very same pages, so the luck of physical placement is no part of their difference.
The pristine contents stay in the supervisor's private memory, out of any candidate's reach.
"""

import contextlib
import math
import mmap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tunefarm.checking import check, layout
from tunefarm.checking.arguments import Argument, Blobs
from tunefarm.checking.problem import poisoned
from tunefarm.protocol.requests import Problem, Program
from tunefarm.records.status import Cause

GUARD_BYTES = mmap.PAGESIZE
ALIGNMENT = 64  # What TVM's tensors have, and its kernels assume.
_HEAP_GAP_BYTES = 2 * ALIGNMENT  # The allocator's header and padding between two tensors.
# No two neighbours alike, so that a stray copy or a constant is unlikely to match it.
_GUARD = (np.arange(2 * GUARD_BYTES) * 37 % 251 + 1).astype(np.uint8)
_BETWEEN_ELEMENTS = 0xFF  # A NaN, so that reading it spoils the answer.
_MADV_POPULATE_WRITE = 23  # Linux 5.14 and later.


def memory_bytes(argument: Argument) -> int:
    """From its lowest element to its highest."""
    count = (
        layout.span(argument.shape, argument.strides)[1] if argument.strides else math.prod(argument.shape)
    )
    return count * check.numpy_dtype(argument.dtype).itemsize


def as_tensor(argument: Argument) -> tuple[str, tuple[int, ...]]:
    """The type and shape under which compiled code gets it. What a tensor cannot say goes as bytes."""
    if argument.is_plain and "complex" not in argument.dtype:
        return argument.dtype, argument.shape
    return "uint8", (memory_bytes(argument),)


class Buffer:
    """One tensor between two guard bands. It begins `shift` bytes into a page."""

    def __init__(self, index: int, argument: Argument, blobs: Blobs, shift: int = 0) -> None:
        self.index, self._shift = index, shift
        self._dtype = check.numpy_dtype(argument.dtype)
        self.size = memory_bytes(argument)
        self.hold(argument, blobs)
        self._allocate()

    def hold(self, argument: Argument, blobs: Blobs) -> None:
        """Takes other contents of the same shape, for `reset` to put in."""
        self.argument = argument
        self._parts = [
            (
                each,
                check.as_array(blobs[each.initial], each) if each.initial else None,
                check.Answer.of(each, blobs) if each.expected else None,
            )
            for each in argument.parts
        ]
        self.initial = blobs[argument.initial] if argument.initial else None  # As it lies in memory.
        if not argument.is_plain:
            memory = np.full(self.size, _BETWEEN_ELEMENTS, np.uint8)
            for each, initial, _ in self._parts:
                part = layout.field_of(self._array_in(memory), each.path)
                part[...] = poisoned(part) if initial is None else initial
            self.initial = memory.tobytes()

    def _array_in(self, memory: check.Array) -> check.Array:
        if not self.argument.strides:
            return np.frombuffer(memory, self._dtype).reshape(self.argument.shape)
        return layout.strided(memory, self._dtype, self.argument.shape, self.argument.strides)

    def _allocate(self) -> None:
        self._memory = mmap.mmap(-1, self._shift + self.size + 2 * GUARD_BYTES, mmap.MAP_SHARED)
        self.guarded = np.frombuffer(self._memory, np.uint8)[self._shift :]
        self._view(GUARD_BYTES)

    def _view(self, offset: int) -> None:
        self.offset = offset
        self.data = self.guarded[offset : offset + self.size]
        self.array = self._array_in(self.data)
        self.address = int(self.guarded.ctypes.data) + offset
        self._bands = {
            "past the end": self.guarded[offset + self.size :],
            "before the start": self.guarded[:offset][::-1],
        }

    def move_into(self, memory: check.Array) -> None:
        """For a candidate's process. The supervisor's buffer stays where it was."""
        self.guarded = memory
        self._view(0)

    def reset(self, keep: bool = False) -> None:
        """With `keep`, only the guard bands."""
        for band in self._bands.values():
            band[:] = _GUARD[: len(band)]
        if not keep:
            self.restore()

    def restore(self) -> None:
        if self.initial is None:
            self.data.fill(check.poison_byte(self.argument.dtype))
        else:
            self.data[:] = np.frombuffer(self.initial, np.uint8)

    def prefault(self) -> None:
        """Maps the pages in a new child now, so that its first call is not charged for them."""
        with contextlib.suppress(OSError):
            self._memory.madvise(_MADV_POPULATE_WRITE)

    def check_guards(self) -> None:
        for side, band in self._bands.items():
            if (changed := band != _GUARD[: len(band)]).any():
                distance = int(np.argmax(changed)) // self.array.itemsize + 1
                raise check.wrong_answer(
                    Cause.OUT_OF_BOUNDS,
                    f"The kernel wrote {distance} element(s) {side} of argument {self.index}, "
                    f"whose shape is {list(self.argument.shape)}.",
                )

    def check_contents(self, others: Iterable["Buffer"] = ()) -> None:
        for argument, initial, answer in self._parts:
            got = layout.field_of(self.array, argument.path) if argument.path else self.array
            if argument.role == "input" and initial is not None:
                check.check_input(self.index, argument, got, initial)
            elif answer is not None:
                inputs = (
                    (each.index, held) for each in others for _, held, _ in each._parts if held is not None
                )
                check.check_output(self.index, np.asarray(got, order="C"), answer, inputs)
        if self.argument.strides and self.initial is not None:
            rest, pristine = self.data.copy(), np.frombuffer(self.initial, np.uint8)
            self._array_in(rest)[...] = self._array_in(pristine)
            if not np.array_equal(rest, pristine):
                raise check.wrong_answer(
                    Cause.OUT_OF_BOUNDS,
                    f"The kernel wrote between the elements of argument {self.index}, whose strides are "
                    f"{list(self.argument.strides)}.",
                )


class Arena:
    def __init__(self, problem: Problem, buffers: dict[int, Buffer]) -> None:
        self.problem = problem
        self.buffers = buffers

    @classmethod
    def allocate(cls, problem: Problem, blobs: Blobs, as_on_heap: bool = False) -> "Arena":
        """An allocator gives large arrays pages of their own, or puts one after another on its heap.

        A load stalls behind a store to the same place in another page, so speed can depend on which.
        """
        buffers, shift = {}, 0
        for index, argument in enumerate(problem.arguments):
            if argument.has_memory:
                buffers[index] = Buffer(index, argument, blobs, shift if as_on_heap else 0)
                shift = (
                    (shift + buffers[index].size + _HEAP_GAP_BYTES) // ALIGNMENT * ALIGNMENT % mmap.PAGESIZE
                )
        return cls(problem, buffers)

    @classmethod
    def holding(
        cls, problem: Problem, arguments: Sequence[Argument], blobs: Blobs, kind: type[Buffer] | None = None
    ) -> "Arena":
        tensors = ((index, each) for index, each in enumerate(arguments) if each.has_memory)
        return cls(problem, {index: (kind or Buffer)(index, argument, blobs) for index, argument in tensors})

    def for_program(self, program: Program, blobs: Blobs) -> "Arena":
        """The same buffers, but for the inputs that `program` wants in a layout of its own."""
        buffers, arguments = dict(self.buffers), program.repacked(self.problem.arguments)
        packed = range(len(self.problem.arguments), len(arguments))
        for index in (*(each.index for each in program.repackings), *packed):
            buffers[index] = Buffer(index, arguments[index], blobs)
        return Arena(self.problem, buffers)

    @property
    def size(self) -> int:
        return sum(buffer.size for buffer in self.buffers.values())

    @property
    def packed(self) -> list[int]:
        """The buffers that a program fills itself, from its constants."""
        return [index for index in self.buffers if index >= len(self.problem.arguments)]

    def passed(self, tensors: Mapping[int, Any], *, is_packing: bool = False) -> list[Any]:
        """A call's arguments, given what stands for each buffer."""
        own = [
            each.scalar if each.role == "scalar" else tensors[each.same_as if each.role == "alias" else index]
            for index, each in enumerate(self.problem.arguments)
            if each.role != "returned"
        ]
        return [*own, *(tensors[index] for index in self.packed), int(is_packing)] if self.packed else own

    def with_role(self, role: str) -> list[Buffer]:
        return [buffer for buffer in self.buffers.values() if buffer.argument.role == role]

    def reset(self) -> None:
        for buffer in self.buffers.values():
            buffer.reset()

    def verify(self) -> None:
        """Raises CandidateFailure for a stray write, an altered input or a wrong output, in that order."""
        for buffer in self.buffers.values():
            buffer.check_guards()
        for buffer in sorted(self.buffers.values(), key=lambda each: each.argument.role != "input"):
            buffer.check_contents(self.buffers.values())
