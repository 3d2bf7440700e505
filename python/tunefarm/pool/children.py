"""The processes that a candidate starts. Looking is cheap, since it is done on every turn."""

import contextlib
import os
from pathlib import Path

import psutil

from tunefarm.pool.processes import kill_tree, send_signal

_KERNEL_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()


def children(pid: int) -> set[int]:
    found: set[int] = set()
    with contextlib.suppress(OSError, psutil.Error):
        if not _KERNEL_LISTS_CHILDREN:
            return {child.pid for child in psutil.Process(pid).children()}
        for thread in os.listdir(f"/proc/{pid}/task"):
            with (
                contextlib.suppress(OSError),
                open(f"/proc/{pid}/task/{thread}/children", "rb", 0) as listing,
            ):
                found.update(map(int, listing.read().split()))
    return found


def signal_tree(pid: int, signal: int) -> None:
    """Reaches descendants in any group or session, provided that `pid` adopts its orphans."""
    waiting = [pid]
    while waiting:
        send_signal([member := waiting.pop()], signal)
        waiting += children(member)


def end_adopted(spare: set[int]) -> None:
    """Ends and reaps this process's children, other than `spare`, and all beneath them."""
    while strays := children(os.getpid()) - spare:
        for pid in strays:
            kill_tree(pid)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
