"""A model as the tuner holds it: plain data."""

import pickle
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tunefarm.checking.arguments import Blobs
from tunefarm.kernels.spec import BuildSpec
from tunefarm.kernels.tir.kernel import TirKernel
from tunefarm.kernels.workload import Workload
from tunefarm.protocol.requests import Problem
from tunefarm.records.results import Config
from tunefarm.tvm_api.targets import Target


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


def _unpickled(data: bytes) -> Any:
    from tunefarm.tvm_api import compiler  # noqa: F401  Loads TVM the quick way, before pickle does.

    return pickle.loads(data)
