"""Drops operators that do nothing, and folds what the earlier passes have made constant."""

from collections.abc import Callable

import numpy as np

from tunefarm.ir.graph import (
    ELEMENTWISE,
    Node,
    cast,
    common_shape,
    constant,
    folded,
    number,
    reshape,
    transpose,
    where,
)
from tunefarm.ir.operators.arithmetic import absolute, isnan

_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}
# TVM would take x == x for true and x - x for 0, which is how models test for NaN and infinities.
_WITH_ITSELF: dict[str, Callable[[Node], Node]] = {
    **dict.fromkeys(("equal", "less_equal"), lambda x: ~isnan(x)),
    "subtract": lambda x: where(absolute(x) < np.inf, constant(0, x.dtype), np.nan),
}


def simplified(node: Node) -> Node:
    if node.template is not None:
        return node
    if node.op == "reshape":
        return reshape(node.inputs[0], node.shape)
    if node.op == "permute_dims":
        return transpose(node.inputs[0], node.attrs["axes"])
    if node.op == "dequantize" and all(each.is_constant for each in node.inputs):
        values, scale, zero = node.inputs
        return cast(cast(values, "int32") - zero, "float32") * scale
    node = folded(node)
    if node.op in _WITH_ITSELF and node.inputs[0] is node.inputs[1] and node.inputs[0].is_float:
        return _WITH_ITSELF[node.op](node.inputs[0])
    if node.op in _NEUTRAL:
        for kept, other in (node.inputs, node.inputs[::-1])[: 1 + (node.op in ("add", "multiply"))]:
            if other.is_constant and kept.shape == node.shape and np.all(other.data == _NEUTRAL[node.op]):
                return kept
    if node.op == "matmul":
        return _matmul(node)
    return _without_broadcasts(node) if node.op in ELEMENTWISE else node


def _without_broadcasts(node: Node) -> Node:
    """An element-wise operator broadcasts by itself."""
    inputs = [each.inputs[0] if each.op == "broadcast_to" else _unrepeated(each) for each in node.inputs]
    inputs = [reshape(each, ()) if number(each) is not None else each for each in inputs]
    return node.on(*inputs) if common_shape(*(each.shape for each in inputs)) == node.shape else node


def _unrepeated(node: Node, kept: int = 0) -> Node:
    """A constant that was broadcast, as it was before. The last `kept` axes stay whole."""
    if not node.is_constant or not node.data.size or all(strides := node.data.strides[: node.rank - kept]):
        return node
    return constant(node.data[tuple(slice(None if each else 1) for each in strides)])


def _matmul(node: Node) -> Node:
    """PyTorch repeats a weight for each matrix of a batch, which the product does by itself."""

    def once(operand: Node) -> Node:
        if operand.op == "broadcast_to" and operand.inputs[0].shape[-2:] == operand.shape[-2:]:
            return operand.inputs[0]
        single = _unrepeated(operand, 2)
        return (
            reshape(single, single.shape[-2:])
            if single.is_constant and set(single.shape[:-2]) == {1}
            else single
        )

    a, b = map(once, node.inputs)
    return node.on(a, b) if common_shape(a.shape[:-2], b.shape[:-2]) == node.shape[:-2] else node
