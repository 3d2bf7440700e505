"""A digest of a weight's values that costs little for as long as nothing has written to it.

A tensor's version counter misses writes through `.data`, so its memory is watched. PyTorch's own memory is
marked copy-on-write, a mark which any access for writing clears. A checkpoint is often a private mapping of
its file, where Linux shows which pages have been written. Any other memory is compared with a copy
each time, as is memory that something else refers to: a DLPack view writes without clearing the mark.
"""

import contextlib
import ctypes
import hashlib
import mmap
import os
import threading
import weakref
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

Watch = Callable[[Any], bool]  # Whether a tensor's storage is as it was.
_known: weakref.WeakKeyDictionary[Any, tuple[Watch, dict[Any, str]]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()
_memcmp = ctypes.CDLL(None).memcmp
# By the top byte of a page's entry in /proc/self/pagemap: it is present or swapped, and not the file's own.
_UNWRITTEN = bytes(each for each in range(256) if each & 0x20 or not each & 0xC0)


def digest_of(tensor: Any) -> str:
    storage = tensor.untyped_storage()
    layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    with _lock:
        if (known := _known.get(storage)) is None or not known[0](tensor):
            known = _known[storage] = _watch(tensor), {}
        if layout not in known[1]:
            # Reading it in place would clear the mark.
            copy = tensor.detach().clone(memory_format=torch.contiguous_format)
            known[1][layout] = hashlib.sha256(
                np.from_dlpack(copy.view(-1).view(torch.uint8)).data
            ).hexdigest()
        return known[1][layout]


def _watch(tensor: Any) -> Watch:
    storage, is_alone = tensor.untyped_storage(), _is_alone(tensor)
    if storage.resizable() and is_alone:  # NumPy's own views make it unresizable.
        with contextlib.suppress(RuntimeError):
            torch._lazy_clone(tensor.detach())
            return torch._C._is_cow_tensor  # type: ignore[no-any-return]
    start = storage.data_ptr()
    if not storage.resizable() and _is_private_file(start, start + storage.nbytes()):
        return partial(_is_unwritten, start)
    return partial(_is_equal, bytes((ctypes.c_char * storage.nbytes()).from_address(start)), is_alone)


def _is_alone(tensor: Any) -> bool:
    """Whether only this tensor and its storage's Python object refer to the memory."""
    storage = tensor.untyped_storage()
    return bool(tensor._use_count() == 1 and torch._C._storage_Use_Count(storage._cdata) == 2)


def _is_equal(copy: bytes, was_alone: bool, tensor: Any) -> bool:
    """It is false too once the other references are gone, so that a cheaper watch takes over."""
    storage = tensor.untyped_storage()
    if storage.nbytes() != len(copy) or _is_alone(tensor) > was_alone:
        return False
    return not _memcmp(ctypes.c_void_p(storage.data_ptr()), copy, ctypes.c_size_t(len(copy)))


def _is_private_file(start: int, end: int) -> bool:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _, _, inode = line.split()[:5]
        first, last = (int(each, 16) for each in span.split(b"-"))
        if first <= start and end <= last:
            return permissions.endswith(b"p") and inode != b"0"
    return False


def _is_unwritten(start: int, tensor: Any) -> bool:
    storage = tensor.untyped_storage()
    first, last = start // mmap.PAGESIZE, (start + storage.nbytes() - 1) // mmap.PAGESIZE
    try:
        entries = os.pread(_page_map(os.getpid()), 8 * (last + 1 - first), 8 * first)
    except OSError:
        return False
    return bool(entries and storage.data_ptr() == start and not entries[7::8].translate(None, _UNWRITTEN))


@cache
def _page_map(process: int) -> int:
    return os.open(f"/proc/{process}/pagemap", os.O_RDONLY)
