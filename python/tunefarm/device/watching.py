"""Calling a kernel for the deep check, with an eye on what else its process does."""

import mmap
import os
import resource
import time

import numpy as np

from tunefarm.checking.check import wrong_answer
from tunefarm.device.arena import Arena
from tunefarm.device.callers import Caller, MovableCaller
from tunefarm.device.fences import FencedBuffer
from tunefarm.device.forked import ForkedSubject
from tunefarm.pool.children import children
from tunefarm.records.status import Cause

_LINGER_SECONDS = 0.002
_LINGERING_CALLS = 8  # A thread pool is always there, and waiting on it after every call would be slow.
_OTHER_THREADS_SECONDS = 2e-5  # More than reading two clocks takes.


class Observations:
    """Flags that the candidate's process sets and the supervisor reads."""

    THREADS, LATE_WRITE = 0, 1

    def __init__(self) -> None:
        self.flags = mmap.mmap(-1, 2, mmap.MAP_SHARED)


class WatchingCaller:
    """Runs in the candidate's process."""

    def __init__(self, caller: Caller, arena: Arena, seen: Observations) -> None:
        self.flush = caller.flush
        self._caller, self._arena, self._flags = caller, arena, seen.flags
        self._written = [each for each in arena.buffers.values() if each.argument.role != "input"]
        self._lingered = 0

    def first_call(self) -> float:
        self._follow()
        others, look = _seconds_elsewhere(), self._lingered < _LINGERING_CALLS
        seconds = self._caller.first_call()
        # Before any system call, at which the scheduler might let the straggler finish.
        at_return = [each.data.copy() for each in self._written] if look else []
        company = len(os.listdir("/proc/self/task")) > 1 or children(os.getpid())
        if company and look:
            self._lingered += 1
            time.sleep(_LINGER_SECONDS)
            if not all(map(np.array_equal, at_return, (each.data for each in self._written))):
                self._flags[Observations.LATE_WRITE] = 1
        elif not company:
            self._lingered += 4
        if _seconds_elsewhere() - others > _OTHER_THREADS_SECONDS:
            self._flags[Observations.THREADS] = 1
        return seconds

    def time_calls(self, calls: int) -> float:
        self._follow()
        return self._caller.time_calls(calls)

    def _follow(self) -> None:
        moved = [each.follow() for each in self._arena.buffers.values() if isinstance(each, FencedBuffer)]
        if any(moved):
            assert isinstance(self._caller, MovableCaller)
            self._caller.bind()


def _seconds_elsewhere() -> float:
    """Processor time of this process's other threads, ended ones included, and of its ended children."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() - time.thread_time() + ended.ru_utime + ended.ru_stime


class ForkedProbe:
    """The supervisor's end of a WatchingCaller."""

    def __init__(self, subject: ForkedSubject, seen: Observations) -> None:
        self._subject, self._flags = subject, seen.flags

    @property
    def uses_threads(self) -> bool:
        return bool(self._flags[Observations.THREADS])

    def call(self) -> float:
        seconds = self._subject.call()
        if self._flags[Observations.LATE_WRITE]:
            raise wrong_answer(
                Cause.LATE_WRITE,
                "An output changed after the kernel had returned. It must wait for its threads.",
            )
        return seconds

    def repeat(self, calls: int) -> None:
        self._subject.sample(calls, warm_up=False)

    def close(self) -> None:
        self._subject.close()
