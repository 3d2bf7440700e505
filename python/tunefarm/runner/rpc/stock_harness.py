"""The host's side of stock_harness.c, which gives a stock server what the deep check needs of a device."""

import math
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from tunefarm.device import watching
from tunefarm.device.arena import Arena, as_tensor
from tunefarm.pool.processes import describe_exit
from tunefarm.records.failures import CandidateFailure, timed_out
from tunefarm.records.status import Cause, MeasureErrorNo, Stage
from tunefarm.tvm_api import runtime

_HOLDINGS = ("bytes of memory", "bytes of mapped memory", "open files")
_FIELDS = ("calls", "limit_ms", "linger_us", "outcome", "signal", "ns", "ns_elsewhere", *_HOLDINGS)
_HEADER = np.dtype([(name, "<i8") for name in _FIELDS])
_ROW = np.dtype([(name, "<i8") for name in ("room_at", "room_bytes", "offset", "twin", "is_inout")])


class _Outcome(IntEnum):
    RETURNED, FAILED, DIED, TIMED_OUT, WROTE_LATE = range(5)


def harness_source() -> bytes:
    return (runtime.NATIVE / "tunefarm_abi.h").read_bytes() + Path(__file__).with_suffix(".c").read_bytes()


class HarnessProbe:
    """A Probe for the function `entry` of the library at `path` on the device.

    `remotely` runs an action that speaks to the server, and sorts its failure.
    """

    def __init__(
        self,
        harness: Any,
        device: Any,
        remotely: Callable[[Callable[[], Any]], Any],
        arena: Arena,
        path: str,
        entry: str,
        timeout: float,
    ) -> None:
        self._harness, self._remotely, self._arena, self._timeout = harness, remotely, arena, timeout
        self._call = harness.get_function("call")
        self._lingered, self._has_threads = 0, False
        passed = arena.passed(arena.buffers)
        names = f"{path}\0__tvm_ffi_{entry}\0".encode()
        end = table_bytes = _HEADER.itemsize + len(passed) * _ROW.itemsize
        rooms = sum(len(each.guarded) for each in arena.buffers.values())
        self._parcel = np.zeros(table_bytes + max(rooms, len(names)), np.uint8)
        self._header = self._parcel[: _HEADER.itemsize].view(_HEADER)[0]
        self._rows = self._parcel[_HEADER.itemsize : table_bytes].view(_ROW)
        self._rooms = {}  # Each buffer with its room in the parcel, by its position.
        for at, each in enumerate(passed):
            if any(each is buffer for buffer in arena.buffers.values()):
                is_first = each.index == at
                is_inout = is_first and each.argument.role == "inout"
                self._rows[at] = (end, len(each.guarded), 0, each.index, is_inout)
                if is_first:
                    self._rooms[at] = each, self._parcel[end : (end := end + len(each.guarded))]
        self._parcel[table_bytes : table_bytes + len(names)] = np.frombuffer(names, np.uint8)
        self._here = runtime.as_tensor(self._parcel)
        self._there = remotely(lambda: runtime.allocate(len(self._parcel), device))
        # These only carry each type and shape. The harness points them at the fenced arrays.
        views = {
            at: runtime.view(self._there, *as_tensor(each.argument)) for at, each in arena.buffers.items()
        }
        threads = max(arena.problem.threads, 2)
        remotely(lambda: runtime.copy(self._here, self._there))
        remotely(lambda: harness.get_function("start")(self._there, threads, *arena.passed(views)))

    def call(self) -> float:
        self._lingered += 1
        return self._make_calls(1, watching.LINGER_SECONDS * (self._lingered <= watching.LINGERING_CALLS))

    def sample(self, calls: int, warm_up: bool = False) -> float:
        for buffer in self._arena.with_role("inout"):
            buffer.restore()
        return self._make_calls(calls, 0.0) / calls

    def ask(self, method: str, *arguments: Any) -> Any:
        return getattr(self, method)(*arguments)

    def uses_threads(self) -> bool:
        return self._has_threads

    def seek_leak(self, calls: int) -> None:
        watching.seek_leak(self.sample, lambda: {name: int(self._header[name]) for name in _HOLDINGS}, calls)

    def close(self) -> None:
        self._remotely(lambda: self._harness.get_function("end")())

    def _make_calls(self, calls: int, linger_seconds: float) -> float:
        header = self._header
        header["calls"], header["linger_us"] = calls, round(linger_seconds * 1e6)
        header["limit_ms"] = min(math.ceil(self._timeout * 1000), 2**31 - 1)
        for at, (buffer, room) in self._rooms.items():
            self._rows["offset"][at], room[:] = buffer.offset, buffer.guarded
        self._remotely(self._exchange)
        for buffer, room in self._rooms.values():
            buffer.guarded[:] = room
        self._raise_failure(_Outcome(header["outcome"]), int(header["signal"]))
        self._has_threads |= bool(header["ns_elsewhere"] * 1e-9 > watching.OTHER_THREADS_SECONDS)
        return int(header["ns"]) * 1e-9

    def _exchange(self) -> None:
        runtime.copy(self._here, self._there)
        self._call(self._there)
        runtime.copy(self._there, self._here)

    def _raise_failure(self, outcome: _Outcome, signal: int) -> None:
        if outcome is _Outcome.TIMED_OUT:
            raise timed_out(self._timeout)
        if outcome is _Outcome.WROTE_LATE:
            raise watching.late_write()
        if outcome is not _Outcome.RETURNED:
            what = "returned an error" if outcome is _Outcome.FAILED else "ended its process"
            text = f"The kernel was {describe_exit(signal, 0)}." if signal else f"The kernel {what}."
            cause = Cause.SIGNAL if signal else Cause.EXCEPTION
            failure = CandidateFailure(MeasureErrorNo.RUNTIME_DEVICE, Stage.RUN, cause, text)
            failure.signal = signal or None
            raise failure
