"""TVM's own build and run steps, which call a script's hooks exactly as the script expects. For a worker."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

from tunefarm.tvm_api.modules import ms, tvm

Hook = str | Callable[..., Any] | None  # A string names a function that is registered with TVM.

build = ms.builder.local_builder._worker_func
run_here = ms.runner.local_runner._worker_func
run_remotely = ms.runner.rpc_runner._worker_func


def set_up(temporary_folder: str, initializer: Callable[[], object] | None) -> None:
    # A worker's own temporary folder goes with it, and an exported artifact must stay.
    os.environ["TMPDIR"] = tempfile.tempdir = temporary_folder
    if initializer is not None:
        initializer()


def unregistered(names: list[str]) -> list[str]:
    return [name for name in names if tvm.get_global_func(name, allow_missing=True) is None]


def build_arguments(given: Any) -> tuple[Any, ...]:
    """What `build` takes after its hooks, for a BuilderInput."""
    return (
        given.mod,
        given.target,
        None if given.params is None else tvm.runtime.save_param_dict(given.params),
    )


def run_arguments(given: Any) -> tuple[Any, ...]:
    """What `run_here` and `run_remotely` take last, for a RunnerInput."""
    return str(given.artifact_path), str(given.device_type), tuple(each.as_json() for each in given.args_info)


def is_one_tensor_function(module: Any) -> bool:
    functions = list(module.functions.values())
    return len(functions) == 1 and isinstance(functions[0], tvm.tirx.PrimFunc)
