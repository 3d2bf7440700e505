"""Our native timer, which is built on first use and kept."""

import contextlib
import platform
from functools import cache
from typing import Any

from tunefarm.pool import Scratch
from tunefarm.records.lines import fingerprint
from tunefarm.support import machine
from tunefarm.support.errors import TunefarmError
from tunefarm.support.files import whole_file
from tunefarm.support.tools import CompileError, run_tool
from tunefarm.tvm_api import runtime


@cache
def native_timer() -> Any | None:
    """The compiled timer, built on first use; None on a device that cannot build or load it."""
    try:
        return _built_timer()
    except (
        OSError,
        RuntimeError,
        TunefarmError,
        CompileError,
    ):  # A candidate's control will name what is wrong.
        return None


def _built_timer() -> Any | None:
    sources = [runtime.NATIVE / "timer.c", runtime.NATIVE / "tunefarm_abi.h"]
    name = f"timer-{fingerprint(platform.machine(), *(source.read_text() for source in sources))}.so"
    kept = machine.cache_folder() / name
    with contextlib.suppress(RuntimeError):  # Not built yet, or built for another system's C library.
        return runtime.load_module(kept)
    compiler = machine.c_compiler()
    if not compiler:
        return None
    with Scratch() as scratch:
        built = scratch.path / name
        run_tool(compiler, "-O2", "-shared", "-fPIC", "-o", built, sources[0])
        # A read-only cache only costs a compile next time.
        with contextlib.suppress(TunefarmError), whole_file(kept) as file:
            file.write(built.read_bytes())
        return runtime.load_module(built)
