"""A host-wide lease on an accelerator, which is a flock as a core's is."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunefarm.device.cores import open_lock

_PCI_ROOT = Path("/sys/bus/pci/devices")
_RETRY_SECONDS = 0.002


@contextmanager
def device_lease(address: str, wait_seconds: float) -> Iterator[bool]:
    """Gives whether it was granted. After `wait_seconds` the block runs regardless."""
    lock = open_lock(_PCI_ROOT / address, f"device-{address}")
    try:
        deadline = time.monotonic() + wait_seconds
        while not (granted := _try(lock)) and time.monotonic() < deadline:
            time.sleep(_RETRY_SECONDS)
        yield granted
    finally:
        fcntl.flock(lock, fcntl.LOCK_UN)
        os.close(lock)


def _try(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
