"""TVM's compiler, imported the quick way. Only this package may import it."""

import contextlib

from tunefarm.support.errors import SetupError
from tunefarm.tvm_api.libraries import torch_hidden
from tunefarm.tvm_api.versions import ffi_problem

if _problem := ffi_problem():
    raise SetupError(_problem)
with contextlib.suppress(ImportError):
    import ml_dtypes  # noqa: F401  Loads faster before TVM's libraries fill the global symbol table.
with torch_hidden():
    import tvm
    import tvm_ffi
    from tvm.s_tir import meta_schedule as ms

__all__ = ["ms", "tvm", "tvm_ffi"]
