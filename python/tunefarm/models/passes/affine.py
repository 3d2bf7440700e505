"""Folds the arithmetic with constants after a contraction, such as a batch norm, into its weights."""

from dataclasses import replace

import numpy as np

from tunefarm.checking.check import Array
from tunefarm.ir.graph import CONTRACTIONS, Graph, Node, constant
from tunefarm.models.passes.simplifying import simplified

Affine = tuple[Array, Array]  # x * factor + shift
_LARGEST_FACTOR = 2.0**16  # Or its inverse. Beyond, products could overflow or vanish that did not before.
# A shift this many times the sum of a filter's weights is there to cancel an offset in the inputs. Scaling
# the two apart would round away the digits that the subtraction leaves.
_LARGEST_SHIFT = 64.0


def with_folded_factors(graph: Graph) -> Graph:
    users = graph.users()
    done: dict[Node, Node] = {}
    chains: dict[Node, tuple[Node, list[Affine]]] = {}  # A contraction, and what it has become at each step.
    for node in graph.nodes():
        done[node] = node.on(*(done[each] for each in node.inputs)) if node.inputs else node
        if node.op in CONTRACTIONS and node.dtype == "float32" and node.inputs[1].is_constant:
            chains[node] = done[node], [(np.ones(()), np.zeros(()))]
        elif (step := _step(node)) and step[0] in chains and len(users[step[0]]) == 1:
            (contraction, steps), (factor, shift) = chains[step[0]], step[1]
            chains[node] = contraction, [*steps, (steps[-1][0] * factor, steps[-1][1] * factor + shift)]
            is_last = any(user is None or len(users[node]) > 1 or not _step(user) for user in users[node])
            if is_last and (joined := _joined(*chains[node])):
                done[node] = joined
    return replace(graph, outputs=tuple(done[each] for each in graph.outputs))


def _step(node: Node) -> tuple[Node, Affine] | None:
    if node.op not in ("add", "subtract", "multiply", "divide") or node.dtype != "float32" or node.template:
        return None
    x, other = node.inputs[::-1] if node.inputs[0].is_constant else node.inputs
    if not other.is_constant or x.shape != node.shape or other.size != max(other.data.shape, default=1):
        return None
    values, one, zero = other.data.astype("float64"), np.ones(()), np.zeros(())
    is_first = x is node.inputs[0]
    if not np.isfinite(values).all():
        return None
    if node.op == "divide":
        return (x, (1 / values, zero)) if is_first and values.all() else None
    if node.op == "subtract":
        return x, ((one, -values) if is_first else (-one, values))
    return x, ((one, values) if node.op == "add" else (values, zero))


def _joined(node: Node, steps: list[Affine]) -> Node | None:
    """Possible where each factor and shift is one for each filter."""
    x, weights = node.inputs
    channel, axis = (node.rank - 1, weights.rank - 1) if node.op == "matmul" else (1, 0)
    factor, shift = steps[-1]
    if np.all(factor == 1) or any(
        each.size != ((1,) * (node.rank - each.ndim) + each.shape)[channel] for each in (factor, shift)
    ):
        return None
    reach = np.abs(weights.data).sum(tuple(n for n in range(weights.rank) if n != axis))
    for scale, offset in ((np.abs(a).ravel(), np.abs(b).ravel()) for a, b in steps):
        if not np.all((scale < _LARGEST_FACTOR) & (scale > 1 / _LARGEST_FACTOR)):
            return None
        if np.any(offset > _LARGEST_SHIFT * np.maximum(scale * reach, 1)):
            return None
    factors = factor.astype("float32").reshape([-1 if n == axis else 1 for n in range(weights.rank)])
    return simplified(node.on(x, constant(weights.data * factors)) + constant(shift, "float32"))
