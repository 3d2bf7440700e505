"""A model as its reader gives it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tunefarm.checking.check import Array
from tunefarm.ir.graph import Graph, Node

Run = Callable[..., list[Array]]


@dataclass(frozen=True)
class Reference:
    """The model in its own framework, which owes nothing to our import of it."""

    name: str
    run: Run
    exposing: Callable[[Sequence[str]], Run] | None = None  # Gives the named tensors after the outputs.
    checks_indices: bool = True  # Whether it raises for an index that it does not take.
    release: Callable[[], None] = lambda: None  # Frees the weights' memory until they are next needed.


@dataclass(frozen=True)
class Imported:
    """`named` has the source's tensors in order, each with a description of the operator that gives it."""

    graph: Graph
    output_names: Sequence[str]
    reference: Reference
    examples: list[list[Array]] = field(default_factory=list)  # Those that the model's file holds.
    named: Mapping[str, tuple[str, Node]] = field(default_factory=dict)
