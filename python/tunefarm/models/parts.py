"""A model as the tuner holds it: plain data."""

from dataclasses import dataclass, field

from tunefarm.checking.arguments import Blobs
from tunefarm.kernels.workload import Workload
from tunefarm.models.kernel import ModelKernel
from tunefarm.protocol.requests import Problem
from tunefarm.shipping.interface import Interface
from tunefarm.tvm_api.targets import Target


@dataclass(frozen=True)
class Part:
    """One distinct function of a model."""

    name: str
    weight: int
    constants: tuple[int, ...]  # The positions of its arguments that never change.
    flops: float
    function: bytes = field(repr=False)
    left_out: tuple[str, ...] = ()  # Methods whose packed weights would be too large.

    def workload(self, *, with_rivals: bool = False) -> Workload:
        return Workload(
            self.name, ModelKernel(self.function, self.constants, self.left_out, with_rivals=with_rivals)
        )


@dataclass(frozen=True)
class Case:
    """Inputs, and the outputs that they must give."""

    problem: Problem
    blobs: Blobs = field(repr=False)
    sizes: dict[str, int] = field(default_factory=dict)  # Of those that are ranges.


@dataclass(frozen=True)
class Network:
    """A model after the passes. `reference` names what gave the answers that it is checked on."""

    target: Target
    parts: list[Part]
    reference: str
    runs_here: bool
    timed: list[Case]  # One for each size that is profiled and timed. The typical size is first.
    levels: list[str]  # The CPUs that a portable library has code for, the target's own first.
    interface: Interface
