"""What the host calls: loading code, and taking each meter's reading of it."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import sys
import time
from typing import Any

from . import arrays
from .code import Code, is_out_of_memory, nothing

_KINDS = {
    "workload": (".workloads", "WorkloadCode"),
    "snippet": (".snippets", "SnippetCode"),
    "model": (".snippets", "ModelCode"),
    "skyline": (".skyline", "SkylineCode"),
}


@contextlib.contextmanager
def _typed_failures() -> Any:
    """The device sees only an exception's name, so every lack of memory gets the same one."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryError(str(error)).with_traceback(error.__traceback__) from None
        raise


def load(order: dict[str, Any]) -> Any:
    module, name = order.get("class") or _KINDS[order["kind"]]
    with _typed_failures():
        return getattr(importlib.import_module(module, __package__), name)(order)


def read(code: Code, name: str, *arguments: Any) -> Any:
    """Calls this module's function `name` on the code, or else the code's method."""
    with _typed_failures():
        return globals()[name](code, *arguments) if name in globals() else getattr(code, name)(*arguments)


def sample(code: Code, calls: int, warm_up: bool) -> float:
    if warm_up:
        code.time_calls(1)
    return code.time_calls(calls) / calls


def exported(code: Code, folder: str, method: str, *arguments: Any) -> list[str | None]:
    return arrays.export(getattr(code, method)(*arguments), folder)


def _memory_status() -> dict[str, int]:
    with open("/proc/self/status") as status:
        fields = [line.split() for line in status if line.startswith(("Vm", "Rss"))]
    return {words[0].rstrip(":"): int(words[1]) << 10 for words in fields}


def _release_free_memory() -> None:
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", nothing)(0)


def peak_memory_bytes(code: Code) -> int:
    """The most that the set-up and a warm call hold at once, beyond the loaded file and mapped libraries."""
    _release_free_memory()
    empty = _memory_status()
    code.set_up()
    code.time_calls(1)
    _release_free_memory()
    torch: Any = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        code.time_calls(1)
        return int(torch.cuda.max_memory_allocated())
    with open("/proc/self/clear_refs", "w") as control:
        control.write("5")  # Lowers the high-water mark to the present size.
    code.time_calls(1)
    full = _memory_status()
    return max(full["VmHWM"] - full["RssFile"] - (empty["VmRSS"] - empty["RssFile"]), 0)


def compile_seconds(code: Code) -> float:
    """The set-up and the first three calls, less three warm calls. Some compilers wait for a second call."""
    began = time.perf_counter()
    code.set_up()
    code.time_calls(3)
    cold = time.perf_counter() - began
    return max(cold - code.time_calls(3), 0.0)


def start_counting(code: Code, hooks_path: str) -> bool:
    """Sets up and warms up at valgrind's best speed, then turns counting on. False if it is not watching."""
    hooks = ctypes.PyDLL(hooks_path)
    if not hooks.tunefarm_under_valgrind():
        return False
    code.set_up()
    code.time_calls(2)
    hooks.tunefarm_instrument()
    return True


def count(code: Code, hooks_path: str, calls: int, idle: bool) -> None:
    """Has callgrind dump the counts of `calls` calls; if `idle`, those of the same loop around nothing."""
    function = nothing if idle else None
    hooks = ctypes.PyDLL(hooks_path)
    zero, dump = hooks.tunefarm_zero, hooks.tunefarm_dump
    if calls > 1 or idle:
        code.time_calls(calls, function)  # The interpreter specialises what it has run a few times.
    zero()
    code.time_calls(calls, function)
    dump()
