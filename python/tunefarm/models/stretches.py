"""Cuts a quantized model into stretches, so that a value that rounds the other way spoils nothing later."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tunefarm.checking.check import Array
from tunefarm.ir.graph import Graph, Node

_JOINS = ("concat", "permute_dims", "reshape")


def checkpoint(value: Node, name: str) -> Node:
    """Marks the source's tensor of that name, if it is fresh from a quantization."""
    if not _is_quantized(value):
        return value
    return Node(
        "checkpoint", (value,), value.shape, value.dtype, {"name": name, "axes": tuple(range(value.rank))}
    )


def _is_quantized(value: Node) -> bool:
    if value.op == "quantize":  # onnxruntime gives no tensor of fewer than 8 bits.
        return bool(value.attrs["limits"][1] - value.attrs["limits"][0] >= 255)
    return value.op in _JOINS and any(map(_is_quantized, value.inputs))


def has_hidden_quantization(graph: Graph) -> bool:
    """Whether it rounds inside an operator or a loop, where the reference shows no value."""
    return any(
        each.op == "quantize" for node in graph.nodes() if node.op == "dequantize" for each in node.inputs
    )


@dataclass(frozen=True)
class Stretches:
    """A graph that takes each checkpoint's value as a further input, and gives its own as a further result.

    No kernel reaches across a checkpoint, so it has the very kernels of the whole model.
    """

    graph: Graph
    checkpoints: Sequence[Node]

    @property
    def names(self) -> list[str]:
        return [each.attrs["name"] for each in self.checkpoints]

    def arranged(self, values: Sequence[Array]) -> list[Array]:
        """The reference's values for the checkpoints, in the layouts that the passes chose."""
        pairs = zip(values, self.checkpoints, strict=True)
        return [
            value.reshape(value.shape[: each.rank]).transpose(each.attrs["axes"]).copy()
            for value, each in pairs
        ]


def stretches_of(graph: Graph) -> Stretches | None:
    """None if the model quantizes nothing."""
    cuts: list[Node] = []
    given: list[Node] = []

    def rule(node: Node) -> Node:
        if node.op != "checkpoint":
            return node
        cuts.append(node)
        given.append(Node("input", (), node.shape, node.dtype, {"name": f"checkpoint_{len(given)}"}))
        return given[-1]

    cut = graph.rewritten(rule)
    results = (*cut.results, *(each.inputs[0] for each in cuts))
    outputs, inputs = (*results, *cut.outputs[len(cut.results) :]), (*cut.inputs, *given)
    return (
        Stretches(replace(cut, inputs=inputs, outputs=outputs, nesting=list(range(len(results)))), cuts)
        if cuts
        else None
    )
