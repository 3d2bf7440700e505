"""Loads TVM's runtime libraries. Only this package may import it."""

import contextlib
import ctypes
import importlib.util
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from tunefarm.support.errors import SetupError


@contextlib.contextmanager
def torch_hidden() -> Iterator[None]:
    """tvm_ffi imports PyTorch wherever it is installed, which takes seconds and which we do not need."""
    hide = "torch" not in sys.modules
    if hide:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hide:
            del sys.modules["torch"]


def load_library(name: str) -> ctypes.CDLL:
    """Loads one of the TVM wheel's libraries, such as "tvm_runtime", which registers its functions."""
    spec = importlib.util.find_spec("tvm")
    if spec is None or spec.origin is None:
        raise SetupError("TVM is not installed here. Install it with: pip install 'apache-tvm==0.27.*'")
    return ctypes.CDLL(str(Path(spec.origin).parent / "lib" / f"lib{name}.so"), ctypes.RTLD_GLOBAL)


@cache
def ffi() -> Any:
    """The tvm_ffi module, with TVM's runtime loaded."""
    with torch_hidden():
        import tvm_ffi
    load_library("tvm_runtime")
    load_library("tvm_runtime_extra")  # Functions that kernels call, such as sorting, and the random fill.
    return tvm_ffi


def function(name: str) -> Any:
    return ffi().get_global_func(name)
