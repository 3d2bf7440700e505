"""Arrays between unreadable pages, so that an access out of bounds ends the process."""

import ctypes
import mmap

import numpy as np

_ALIGNMENT = 64  # TVM refuses less.
_CANARY = 0xA5


class Guarded:
    def __init__(self, array, at_start):
        pages = -(-array.nbytes // mmap.PAGESIZE)
        self.memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), "uint8")
        self.usable = self.memory[mmap.PAGESIZE : -mmap.PAGESIZE]
        self.usable[:] = _CANARY
        self.start = 0 if at_start else (self.usable.size - array.nbytes) // _ALIGNMENT * _ALIGNMENT
        self.array = (
            self.usable[self.start : self.start + array.nbytes].view(array.dtype).reshape(array.shape)
        )
        self.array[...] = array
        for page in (0, pages + 1):
            address = ctypes.c_void_p(self.memory.ctypes.data + page * mmap.PAGESIZE)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0

    @property
    def margins_are_untouched(self):
        margins = self.usable[: self.start], self.usable[self.start + self.array.nbytes :]
        return all((each == _CANARY).all() for each in margins)
