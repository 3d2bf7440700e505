"""Joins chains of arithmetic with constants, such as batch norms, and folds their factors into weights."""

from dataclasses import replace

import numpy as np

from tunefarm.checking.check import Array
from tunefarm.ir.graph import CONVOLUTIONS, Graph, Node, constant, elementwise
from tunefarm.models.passes.simplifying import simplified

Affine = tuple[Node, Array, Array]  # x * factor + shift


def with_folded_factors(graph: Graph) -> Graph:
    users = graph.users()
    done: dict[Node, Node] = {}
    chains: dict[Node, tuple[Affine, int]] = {}  # With the number of its steps.
    for node in graph.nodes():
        done[node] = node.on(*(done[each] for each in node.inputs)) if node.inputs else node
        if (step := _step(node)) is None:
            continue
        (x, factor, shift), length = step, 1
        if x in chains and len(users[x]) == 1:
            (x, first_factor, first_shift), before = chains[x]
            factor, shift, length = first_factor * factor, first_shift * factor + shift, before + 1
        if not (np.isfinite(factor).all() and np.isfinite(shift).all()):
            continue
        chains[node] = (x, factor, shift), length
        if any(user is None or len(users[node]) > 1 or _step(user) is None for user in users[node]):
            if len(users[x]) == 1 and (scaled := _scaled(done[x], factor)):
                done[node] = _applied("add", scaled, shift)
            elif length > 2:  # A shorter one gains nothing, and (x - mean) / spread would lose precision.
                done[node] = _applied("add", _applied("multiply", done[x], factor), shift)
    return replace(graph, outputs=tuple(done[each] for each in graph.outputs))


def _applied(op: str, x: Node, values: Array) -> Node:
    return simplified(elementwise(op, x, constant(values, x.dtype)))


def _step(node: Node) -> Affine | None:
    if node.op not in ("add", "subtract", "multiply", "divide") or node.dtype != "float32" or node.template:
        return None
    x, other = node.inputs[::-1] if node.inputs[0].is_constant else node.inputs
    # Only a value for each index of one axis: a mask's huge numbers must not be scaled.
    if not other.is_constant or x.shape != node.shape or other.size != max(other.shape, default=1):
        return None
    values, one, zero = other.data.astype("float64"), np.ones(()), np.zeros(())
    if np.abs(values).max() > 1e15:
        return None
    is_first = x is node.inputs[0]
    if node.op == "divide":
        return (x, 1 / values, zero) if is_first and values.all() else None
    if node.op == "subtract":
        return (x, one, -values) if is_first else (x, -one, values)
    return (x, one, values) if node.op == "add" else (x, values, zero)


def _scaled(node: Node, factor: Array) -> Node | None:
    """A contraction with constant weights, times a factor for each output channel."""
    if node.op not in CONVOLUTIONS | {"matmul"} or node.template or not node.inputs[1].is_constant:
        return None
    x, weights = node.inputs
    if weights.dtype != "float32" or weights.rank < 2:
        return None
    channel, axis = node.rank - 1, weights.rank - 1
    if node.op in CONVOLUTIONS:
        channel, axis = node.attrs["out_layout"].index("C"), node.attrs["kernel_layout"].index("O")
    extents = (1,) * (node.rank - factor.ndim) + factor.shape
    if factor.size != extents[channel]:
        return None
    if np.all(factor == 1):
        return node
    factors = factor.astype("float32").reshape([-1 if n == axis else 1 for n in range(weights.rank)])
    return node.on(x, constant(weights.data * factors))
