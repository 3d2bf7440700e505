"""A model as the tuner holds it: plain data."""

from dataclasses import dataclass, field

from tunefarm.checking.arguments import Blobs
from tunefarm.kernels.workload import Workload
from tunefarm.models.kernel import ModelKernel
from tunefarm.protocol.requests import Problem
from tunefarm.tvm_api.targets import Target


@dataclass(frozen=True)
class Part:
    """One distinct function of a model."""

    name: str
    weight: int
    constants: tuple[int, ...]  # The positions of its arguments that never change.
    flops: float
    function: bytes = field(repr=False)

    @property
    def symbol(self) -> str:
        return f"tunefarm_{self.name}"

    def workload(self, *, with_rivals: bool = False) -> Workload:
        return Workload(self.name, ModelKernel(self.function, self.constants, with_rivals=with_rivals))


@dataclass(frozen=True)
class Case:
    """Inputs, and the outputs that they must give."""

    problem: Problem
    blobs: Blobs = field(repr=False)


@dataclass(frozen=True)
class Network:
    """A model after the passes. `reference` names what gave the answers of its cases."""

    target: Target
    parts: list[Part]
    cases: list[Case]
    reference: str
    runs_here: bool
