"""What the kinds of measured code have in common."""

from __future__ import annotations

import gc
import itertools
import linecache
import os
import sys
import time
import types
from typing import Any


class UsersMistake(Exception):
    """Wrong input, as opposed to a failure of the measured code. The host knows it by its name."""


def mistake(function: Any, message: str) -> UsersMistake:
    code = getattr(function, "__code__", None)
    return UsersMistake(f"{code.co_filename}:{code.co_firstlineno}: {message}" if code else message)


def new_module(text: str, path: str, folder: str, name: str = "tunefarm_workload") -> types.ModuleType:
    """An empty module whose source, for tracebacks, TorchScript and Triton, is `text` and not the file's."""
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = path
    sys.path[:] = [folder, *(each for each in sys.path if each != folder)]
    linecache.cache[path] = (len(text), None, text.splitlines(True), path)
    return module


def run_file(text: str, path: str, name: str = "tunefarm_workload") -> types.ModuleType:
    module = new_module(text, path, os.path.dirname(path), name)
    exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    return module


def wait_for_gpu() -> None:
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    several = isinstance(value, (list, tuple)) and all(hasattr(item, "shape") for item in value)
    return list(value) if several else [value]


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":  # PyTorch's, or CuPy's.
        return True
    # PyTorch's CPU allocator has no class of its own, and names itself in a RuntimeError.
    return type(error) is RuntimeError and "torch" in sys.modules and "DefaultCPUAllocator: " in str(error)


def nothing(*_: Any) -> None:
    pass


class Code:
    """Making one loads it, with its imports. `set_up` then makes its inputs and the callable."""

    function: Any = None
    arguments: Any = ()
    restore: Any = None  # Called before each call, untimed, where a call changes its own inputs.
    returned: Any = None
    size_defaults: Any = None
    knobs: Any = None
    name = ""

    def set_up(self) -> None:
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """What is known of it so far: the arguments only after `set_up`."""
        return {
            "name": self.name,
            "sizes": self.size_defaults or {},
            "knobs": self.knobs or {},
            "arguments": [
                (str(each.dtype).replace("torch.", ""), list(each.shape))
                for each in self.arguments
                if hasattr(each, "dtype")
            ],
        }

    def first_call(self) -> float:
        began = time.perf_counter()
        self.returned = self.function(*self.arguments)
        wait_for_gpu()
        return time.perf_counter() - began

    def time_calls(self, calls: int, function: Any = None) -> float:
        """Total seconds inside `calls` calls."""
        function, arguments, self.returned = function or self.function, self.arguments, None
        batch = 1 if self.restore else calls
        total = 0.0
        gc.disable()
        try:
            for _ in range(calls // batch):
                if self.restore:
                    self.restore()
                began = time.perf_counter()
                for _ in itertools.repeat(None, batch):
                    function(*arguments)
                wait_for_gpu()
                total += time.perf_counter() - began
        finally:
            gc.enable()
        return total

    def outputs(self) -> list[Any]:
        """What the first call gave."""
        return as_list(self.returned)

    def checking(self) -> dict[str, Any] | None:
        """How its answer is to be checked, if anything is known of that."""
        return None
