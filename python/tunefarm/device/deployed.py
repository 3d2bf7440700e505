"""Calling a kernel as a user's program will: on arrays from the allocator, and not on the shared arena."""

import ctypes
import mmap

import numpy as np

from tunefarm.checking.check import Array
from tunefarm.device.arena import Arena
from tunefarm.device.callers import Caller

_libc = ctypes.CDLL(None)


class DeployedCaller(Caller):
    """Runs in the candidate's process. Only a checked call's arguments are copied from and to the arena."""

    def __init__(self, caller: Caller, arena: Arena, is_python: bool) -> None:
        self._pairs: list[tuple[Array, Array]] = []
        for buffer in arena.buffers.values():
            # NumPy aligns less than TVM does, and asks for huge pages.
            own = (
                np.empty(buffer.size, np.uint8) if is_python else _like_a_tensor(buffer.size, buffer.address)
            )
            self._pairs.append((buffer.data, own))
            buffer.move_into(own)
        caller.bind()
        self._caller, self.flush = caller, caller.flush

    def first_call(self) -> float:
        for shared, own in self._pairs:
            own[:] = shared
        seconds = self._caller.first_call()
        for shared, own in self._pairs:
            shared[:] = own
        return seconds

    def time_calls(self, calls: int) -> float:
        return self._caller.time_calls(calls)


def _like_a_tensor(size: int, like: int) -> Array:
    """From the allocator that TVM's runtime uses, for as long as the process lasts.

    It begins where the address `like` does in its page, since what a forked heap gives is arbitrary.
    """
    address, shift = ctypes.c_void_p(), like % mmap.PAGESIZE
    if _libc.posix_memalign(ctypes.byref(address), *map(ctypes.c_size_t, (mmap.PAGESIZE, shift + size + 1))):
        raise MemoryError(f"Cannot allocate an argument of {size} bytes.")
    memory = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), (shift + size,))
    return memory[shift:]
