"""A model as the tuner holds it: plain data, and calls that load TVM only once they are in a worker."""

import os
import pickle
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tunefarm.checking.arguments import Blobs
from tunefarm.kernels.spec import COMPILER_PRELOAD, WORKER_ENVIRONMENT, BuildSpec
from tunefarm.kernels.targets import Target
from tunefarm.kernels.tir.kernel import TirKernel
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import Workload
from tunefarm.pool import TaskTimeout, Worker, WorkerDied
from tunefarm.protocol.requests import Problem
from tunefarm.records.results import Config
from tunefarm.support.errors import InputError, TunefarmError

COMPILE_TIMEOUT_SECONDS = 1800.0


@dataclass(frozen=True)
class Part:
    """One distinct function of a model."""

    names: tuple[str, ...]  # Of the functions that are equal to it.
    weight: int
    function: bytes = field(repr=False)

    @property
    def workload(self) -> Workload:
        return Workload(self.names[0], TirKernel(partial(_unpickled, self.function)))


@dataclass(frozen=True)
class Choice:
    """The configuration that is to replace some of a model's functions."""

    names: tuple[str, ...]
    spec: BuildSpec
    config: Config


@dataclass(frozen=True)
class Network:
    """A model after fusion, compiled untuned, with seeded inputs and the outputs that they must give."""

    target: Target
    parts: list[Part]
    problem: Problem
    blobs: Blobs = field(repr=False)
    module: bytes = field(repr=False)
    library: bytes = field(repr=False)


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


def _unpickled(data: bytes) -> Any:
    from tunefarm.kernels.tir import compiler  # noqa: F401  Loads TVM the quick way, before pickle does.

    return pickle.loads(data)
