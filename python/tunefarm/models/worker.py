"""Runs the steps that load TVM's compiler in a worker."""

import os
from typing import Any

from tunefarm.kernels.spec import COMPILER_PRELOAD, WORKER_ENVIRONMENT
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.models.parts import Choice, Network
from tunefarm.pool import TaskTimeout, Worker, WorkerDied
from tunefarm.support.errors import InputError, TunefarmError
from tunefarm.tvm_api.targets import Target

COMPILE_TIMEOUT_SECONDS = 1800.0


def load_network(model: str | bytes, sizes: dict[str, Any], target: Target, toolchain: Toolchain) -> Network:
    """`model` is an ONNX file's path, or a pickled Relax module."""
    given = os.path.abspath(model) if isinstance(model, str) else model
    network: Network = _in_worker("load_network", given, sizes, target, toolchain)
    return network


def tuned_library(network: Network, choices: list[Choice], toolchain: Toolchain) -> bytes:
    library: bytes = _in_worker("tuned_library", network.module, choices, network.target, toolchain)
    return library


def _in_worker(step: str, *arguments: Any) -> Any:
    with Worker(preload=COMPILER_PRELOAD, env=WORKER_ENVIRONMENT) as worker:
        try:
            return worker.call(_compiler_step, step, *arguments, timeout=COMPILE_TIMEOUT_SECONDS)
        except TaskTimeout:
            raise InputError(
                f"The model was still compiling after {COMPILE_TIMEOUT_SECONDS:g} s. Tune it in pieces."
            ) from None
        except WorkerDied as error:
            raise TunefarmError(f"The model ended the process that was compiling it. {error}") from None


def _compiler_step(step: str, *arguments: Any) -> Any:
    from tunefarm.models import compiling

    return getattr(compiling, step)(*arguments)
