"""Arguments for the deep check: between pages that cannot be touched, and movable within them."""

import ctypes
import mmap
import os
from typing import Literal

import numpy as np

from tunefarm.checking.arguments import Argument, Blobs
from tunefarm.device.arena import ALIGNMENT, Buffer

_FENCE_BYTES = 16 << 20  # Only address space. A read that is a whole row out must still land in it.

# end: as near the upper fence as alignment allows. flush: touching it. odd: aligned for one element only.
Placement = Literal["end", "start", "odd", "flush"]

_libc = ctypes.CDLL(None, use_errno=True)


class FencedBuffer(Buffer):
    """Its place is kept in shared memory, where the candidate's process reads it before each call."""

    def __init__(self, index: int, argument: Argument, blobs: Blobs) -> None:
        self._shared_offset = np.frombuffer(mmap.mmap(-1, 8, mmap.MAP_SHARED), np.int64)
        super().__init__(index, argument, blobs)

    def _allocate(self) -> None:
        room = (self.size // mmap.PAGESIZE + 2) * mmap.PAGESIZE
        self._memory = mmap.mmap(-1, room + 2 * _FENCE_BYTES, mmap.MAP_SHARED)
        whole = np.frombuffer(self._memory, np.uint8)
        for fence in (whole[:_FENCE_BYTES], whole[-_FENCE_BYTES:]):
            if _libc.mprotect(ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(_FENCE_BYTES), 0):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.guarded = whole[_FENCE_BYTES:-_FENCE_BYTES]
        self._view(0)
        self.move("end")

    def prefault(self) -> None:
        """The deep check times no first call."""

    def move(self, placement: Placement) -> None:
        spare = len(self.guarded) - self.size
        offsets = {
            "end": spare - spare % ALIGNMENT,
            "start": 0,
            "odd": 2 * ALIGNMENT + self.array.itemsize * (2 * (self.index % 8) + 1),
            "flush": spare,
        }
        self._shared_offset[0] = offsets[placement]
        self.follow()

    def follow(self) -> bool:
        """Goes where another process has moved it. True if that is a new place."""
        if moved := int(self._shared_offset[0]) != self.offset:
            self._view(int(self._shared_offset[0]))
        return moved
