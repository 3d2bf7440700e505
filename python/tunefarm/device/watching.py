"""Calling a kernel for the deep check, with an eye on what else its process does."""

import gc
import os
import resource
import sys
import time
from collections.abc import Callable

import numpy as np

from tunefarm.checking.check import wrong_answer
from tunefarm.device.arena import Arena
from tunefarm.device.callers import Caller
from tunefarm.device.fences import FencedBuffer
from tunefarm.pool.processes import children
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.status import Cause
from tunefarm.support.allocator import allocated_bytes

LINGER_SECONDS = 0.002
LINGERING_CALLS = 8  # A thread pool is always there, and waiting on it after every call would be slow.
OTHER_THREADS_SECONDS = 2e-5  # More than reading two clocks takes.
_GROWING_BURSTS = 8  # Caches and pools fill up. What grows in this many bursts running is a leak.
# The interpreter's own caches take in a few objects with each burst, however many calls that has.
_LEAST_GROWTH, _LEAST_PER_CALL = {"Python objects": 128, "bytes of memory": 128}, 0.25


class WatchingCaller(Caller):
    """Runs in the candidate's process."""

    def __init__(self, caller: Caller, arena: Arena) -> None:
        self.flush = caller.flush
        self._caller, self._arena = caller, arena
        self._written = [each for each in arena.buffers.values() if each.argument.role != "input"]
        self._lingered, self._has_threads = 0, False

    def first_call(self) -> float:
        self._follow()
        others, look = _seconds_elsewhere(), self._lingered < LINGERING_CALLS
        seconds = self._caller.first_call()
        # Before any system call, at which the scheduler might let the straggler finish.
        at_return = [each.data.copy() for each in self._written] if look else []
        company = len(os.listdir("/proc/self/task")) > 1 or children(os.getpid())
        if company and look:
            self._lingered += 1
            time.sleep(LINGER_SECONDS)
            if not all(map(np.array_equal, at_return, (each.data for each in self._written))):
                raise late_write()
        elif not company:
            self._lingered += 4
        self._has_threads |= _seconds_elsewhere() - others > OTHER_THREADS_SECONDS
        return seconds

    def time_calls(self, calls: int) -> float:
        self._follow()
        return self._caller.time_calls(calls)

    def returned(self) -> list[tuple[str, tuple[int, ...], bytes]]:
        return self._caller.returned()

    def uses_threads(self) -> bool:
        """Whether other threads have been seen at work in its calls."""
        return self._has_threads

    def seek_leak(self, calls: int) -> None:
        seek_leak(self.time_calls, _holdings, calls)

    def _follow(self) -> None:
        moved = [each.follow() for each in self._arena.buffers.values() if isinstance(each, FencedBuffer)]
        if any(moved):
            self._caller.bind()


def late_write() -> CandidateFailure:
    return wrong_answer(
        Cause.LATE_WRITE, "An output changed after the kernel had returned. It must wait for its threads."
    )


def seek_leak(
    make_calls: Callable[[int], object], holdings: Callable[[], dict[str, int]], calls: int
) -> None:
    """Raises CandidateFailure if burst after burst of `calls` calls leaves the process holding more."""
    make_calls(calls)
    first = latest = holdings()
    growing = set(first)
    for _ in range(_GROWING_BURSTS):
        make_calls(calls)
        before, latest = latest, holdings()
        if not (growing := {name for name in growing if latest[name] > before[name]}):
            return
    for name in (each for each in first if each in growing):
        grown, least = latest[name] - first[name], _LEAST_GROWTH.get(name, 0)
        if (each_call := grown / (calls * _GROWING_BURSTS)) >= _LEAST_PER_CALL * bool(
            least
        ) and grown >= least:
            raise wrong_answer(
                Cause.LEAK, f"It keeps about {each_call:,.6g} more {name} with every call. Free them."
            )


def _holdings() -> dict[str, int]:
    gc.collect()
    sys._clear_type_cache()  # It keeps the names of the last 4096 attributes that were looked up.
    with open("/proc/self/statm", "rb", 0) as sizes:
        mapped = int(sizes.read().split()[0]) * resource.getpagesize()
    return {
        "bytes of memory": allocated_bytes(),
        "bytes of mapped memory": mapped,
        "Python objects": sys.getallocatedblocks(),
        "open files": len(os.listdir("/proc/self/fd")),
    }


def _seconds_elsewhere() -> float:
    """Processor time of this process's other threads, ended ones included, and of its ended children."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() - time.thread_time() + ended.ru_utime + ended.ru_stime
