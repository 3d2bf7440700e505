"""Settings of glibc's allocator, for a process that is ours alone. Other C libraries have none."""

import ctypes

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _PERTURB = -1, -3, -6


def soil_fresh_memory() -> None:
    """A new process's heap is all zeros, which hides a scratch array that is read before it is written."""
    _set(_PERTURB, 0x84)


def keep_freed_memory() -> None:
    """Fresh pages for each of NumPy's temporary arrays can cost as much as the arithmetic."""
    _set(_MMAP_THRESHOLD, 32 << 20)
    _set(_TRIM_THRESHOLD, 512 << 20)


def reuse_blocks(size: int) -> None:
    """Has freed blocks of up to `size` bytes reused, and not faulted in anew.

    glibc raises its thresholds to the largest block that it has seen freed. Unlike setting them, this leaves
    them free to rise further, as they are in a user's program.
    """
    bytes(size)


class _Statistics(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def allocated_bytes() -> int:
    """On the heap, and in blocks that are mapped apart. Zero where the C library does not tell."""
    if not (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        return 0
    mallinfo.restype = _Statistics
    counts = mallinfo().counts
    return int(counts[4] + counts[7])


def _set(option: int, value: int) -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(option, value)
