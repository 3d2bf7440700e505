"""Our native timer, and what it does before each call: restore in-place arguments, evict the caches."""

import contextlib
import platform
import subprocess
from functools import cache
from typing import Any

import numpy as np

from tunefarm.device.arena import Arena
from tunefarm.pool import Scratch
from tunefarm.records.lines import fingerprint
from tunefarm.support import machine
from tunefarm.support.errors import TunefarmError
from tunefarm.support.files import whole_file
from tunefarm.tvm_api import runtime

LINE_FLUSHES = {"x86_64": "clflush", "aarch64": "dc civac"}
_EVICT_LINES, _EVICT_BY_SWEEP = 1, 2


@cache
def native_timer() -> Any | None:
    """The compiled timer, built on first use; None on a device that cannot build or load it."""
    try:
        return _built_timer()
    except (OSError, RuntimeError, TunefarmError):  # A candidate's control will name what is wrong.
        return None


def _built_timer() -> Any | None:
    sources = [runtime.NATIVE / "timer.c", runtime.NATIVE / "tunefarm_abi.h"]
    name = f"timer-{fingerprint(platform.machine(), *(source.read_text() for source in sources))}.so"
    kept = machine.cache_folder() / name
    with contextlib.suppress(RuntimeError):  # Not built yet, or built for another system's C library.
        return runtime.load_module(kept)
    compiler = machine.c_compiler()
    if compiler is None:
        return None
    with Scratch() as scratch:
        built = scratch.path / name
        command = [compiler, "-O2", "-shared", "-fPIC", "-o", str(built), str(sources[0])]
        if subprocess.run(command, capture_output=True).returncode:
            return None
        # A read-only cache only costs a compile next time.
        with contextlib.suppress(TunefarmError), whole_file(kept) as file:
            file.write(built.read_bytes())
        return runtime.load_module(built)


class CallPreparation:
    """The untimed work before each call on a CPU."""

    def __init__(self, arena: Arena, cold: bool, sweep: bool = False) -> None:
        self._timer = native_timer()
        self._inout = arena.with_role("inout")
        self._sweep = np.empty(0, np.uint8)
        self.flush = None
        line_flush = LINE_FLUSHES.get(machine.architecture(platform.machine())) if self._timer else None
        rows = [
            (buffer.address, buffer.size, np.frombuffer(buffer.initial, np.uint8).ctypes.data, 0)
            for buffer in self._inout
            if buffer.initial
        ]
        if cold and line_flush and not sweep:
            self.flush = line_flush
            rows += [(buffer.address, buffer.size, 0, _EVICT_LINES) for buffer in arena.buffers.values()]
        elif cold:
            self._sweep = np.ones(2 * machine.last_level_cache_bytes(), np.uint8)
            self.flush = f"sweep of {self._sweep.size >> 20} MiB"
            rows.append((self._sweep.ctypes.data, self._sweep.size, 0, _EVICT_BY_SWEEP))
        self._rows = np.array(rows, np.uint64)
        self.table = (int(self._rows.ctypes.data), len(rows))
        self.needed = bool(rows)

    def do(self) -> None:
        if self._timer:
            self._timer["prepare_buffers"](*self.table)
            return
        for buffer in self._inout:
            buffer.restore()
        self._sweep += 1
