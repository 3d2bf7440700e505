"""A problem's arguments, in memory that the supervisor shares with its candidates.

Rivals use the very same pages, so the luck of physical placement is no part of their difference.
The pristine contents stay in the supervisor's private memory, out of any candidate's reach.
"""

import contextlib
import math
import mmap
from collections.abc import Iterable, Sequence

import numpy as np

from tunefarm.checking import check
from tunefarm.checking.arguments import Argument, Blobs
from tunefarm.protocol.requests import Problem, Program
from tunefarm.records.status import Cause

GUARD_BYTES = mmap.PAGESIZE
ALIGNMENT = 64  # What TVM's tensors have, and its kernels assume.
_HEAP_GAP_BYTES = 2 * ALIGNMENT  # The allocator's header and padding between two tensors.
# No two neighbours alike, so that a stray copy or a constant is unlikely to match it.
_GUARD = (np.arange(2 * GUARD_BYTES) * 37 % 251 + 1).astype(np.uint8)
_MADV_POPULATE_WRITE = 23  # Linux 5.14 and later.


class Buffer:
    """One tensor between two guard bands. It begins `shift` bytes into a page."""

    def __init__(self, index: int, argument: Argument, blobs: Blobs, shift: int = 0) -> None:
        self.index, self._shift = index, shift
        self.size = math.prod(argument.shape) * check.numpy_dtype(argument.dtype).itemsize
        self.hold(argument, blobs)
        self._allocate()

    def hold(self, argument: Argument, blobs: Blobs) -> None:
        """Takes other contents of the same shape, for `reset` to put in."""
        self.argument = argument
        self.initial = blobs[argument.initial] if argument.initial else None
        self._answer = check.Answer.of(argument, blobs) if argument.expected else None

    def _allocate(self) -> None:
        self._memory = mmap.mmap(-1, self._shift + self.size + 2 * GUARD_BYTES, mmap.MAP_SHARED)
        self.guarded = np.frombuffer(self._memory, np.uint8)[self._shift :]
        self._view(GUARD_BYTES)

    def _view(self, offset: int) -> None:
        self.offset = offset
        self.data = self.guarded[offset : offset + self.size]
        self.array = check.as_array(self.data, self.argument)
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
        if self.argument.role == "input" and self.initial is not None:
            check.check_input(self.index, self.array, check.as_array(self.initial, self.argument))
        elif self._answer is not None:
            inputs = (
                (each.index, check.as_array(each.initial, each.argument)) for each in others if each.initial
            )
            check.check_output(self.index, self.array, self._answer, inputs)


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
            if argument.role != "scalar":
                buffers[index] = Buffer(index, argument, blobs, shift if as_on_heap else 0)
                shift = (
                    (shift + buffers[index].size + _HEAP_GAP_BYTES) // ALIGNMENT * ALIGNMENT % mmap.PAGESIZE
                )
        return cls(problem, buffers)

    @classmethod
    def holding(
        cls, problem: Problem, arguments: Sequence[Argument], blobs: Blobs, kind: type[Buffer] | None = None
    ) -> "Arena":
        tensors = ((index, each) for index, each in enumerate(arguments) if each.role != "scalar")
        return cls(problem, {index: (kind or Buffer)(index, argument, blobs) for index, argument in tensors})

    def for_program(self, program: Program, blobs: Blobs) -> "Arena":
        """The same buffers, but for the inputs that `program` wants in a layout of its own."""
        buffers, arguments = dict(self.buffers), program.repacked(self.problem.arguments)
        for each in program.repackings:
            buffers[each.index] = Buffer(each.index, arguments[each.index], blobs)
        return Arena(self.problem, buffers)

    @property
    def size(self) -> int:
        return sum(buffer.size for buffer in self.buffers.values())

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
