"""Replaces operators, as exporters spell them, with cheaper ones that the later passes know."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from tunefarm.ir.graph import (
    ARITHMETIC,
    ELEMENTWISE,
    Node,
    block,
    cast,
    constant,
    elementwise,
    reshape,
)
from tunefarm.models.passes.folding import folded


def simplified(node: Node) -> Node:
    if node.op not in ("quantize", "dequantize"):  # Their steps fold in NumPy, which is quicker.
        node = folded(node)
    if node.template is not None and node.op in ARITHMETIC:
        return node
    return _RULES.get(node.op, _without_broadcasts)(node)


def number(node: Node) -> float | None:
    """The value of a constant with one element."""
    return float(node.data.item()) if node.is_constant and node.size == 1 else None


def along(node: Node, axis: int, rank: int) -> Node:
    """A vector of one value for each index of an axis, shaped to broadcast. A single value is a scalar."""
    if node.size == 1:
        return reshape(node, ())
    return reshape(node, (node.size, *[1] * (rank - 1 - axis % rank))) if node.rank == 1 else node


def _without_broadcasts(node: Node) -> Node:
    """An element-wise operator broadcasts by itself."""
    if node.op not in ELEMENTWISE:
        return node
    inputs = [each.inputs[0] if _is_broadcast(each) else each for each in node.inputs]
    inputs = [reshape(each, ()) if number(each) is not None else each for each in inputs]
    return node.on(*inputs) if np.broadcast_shapes(*(each.shape for each in inputs)) == node.shape else node


def _is_broadcast(node: Node) -> bool:
    return node.op in ("broadcast_to", "full") and node.inputs[0].dtype == node.dtype


def _with_neutral(neutral: float) -> Callable[[Node], Node]:
    def rule(node: Node) -> Node:
        for kept, other in (node.inputs, node.inputs[::-1])[: 1 + (node.op in ("add", "multiply"))]:
            if other.is_constant and kept.shape == node.shape and np.all(other.data == neutral):
                return kept
        return _without_broadcasts(node)

    return rule


def _power(node: Node) -> Node:
    x, exponent = node.inputs
    if "float" not in node.dtype or x.shape != node.shape:
        return node
    square, root = elementwise("multiply", x, x), elementwise("sqrt", x)
    forms = {
        1.0: x,
        2.0: square,
        3.0: elementwise("multiply", square, x),
        0.5: root,
        0.75: elementwise("multiply", root, elementwise("sqrt", root)),
        -0.5: elementwise("divide", 1, root),
        -1.0: elementwise("divide", 1, x),
    }
    return forms.get(number(exponent) or 0, node)


def _sum(node: Node) -> Node:
    """TVM imports a sum of tensors as a reduction of their stack."""
    stack, pairwise = node.inputs[0], {"sum": "add", "max": "maximum", "min": "minimum"}[node.op]
    if stack.op != "stack" or node.attrs["axis"] != [stack.attrs["axis"] or 0]:
        return node
    return reshape(reduce(lambda a, b: simplified(elementwise(pairwise, a, b)), stack.inputs), node.shape)


def _concat(node: Node) -> Node:
    inputs = [each for each in node.inputs if each.size]
    return inputs[0] if len(inputs) == 1 else node.on(*inputs)


def _item(node: Node) -> Node:
    split = node.inputs[0]
    if split.op == "nn.dropout" and node.attrs["index"] == 0:
        return split.inputs[0]
    if split.op != "split":
        return node
    axis = split.attrs["axis"] % node.rank
    start = sum(shape[axis] for shape in split.attrs["shapes"][: node.attrs["index"]])
    return folded(block(split.inputs[0], [start * (n == axis) for n in range(node.rank)], node.shape))


def _take(node: Node) -> Node:
    """An index that is out of range must not read outside the table."""
    if node.template is not None:
        return node
    table, index = node.inputs
    if (
        (position := number(index)) is not None
        and node.attrs["axis"] is not None
        and node.attrs["mode"] == "fast"
    ):
        axis = node.attrs["axis"] % table.rank
        starts = [int(position) % table.shape[axis] * (n == axis) for n in range(table.rank)]
        return reshape(
            block(table, starts, [1 if n == axis else e for n, e in enumerate(table.shape)]), node.shape
        )
    return node.on(table, index, mode="clip") if node.attrs["mode"] == "fast" else node


def _dequantize(node: Node) -> Node:
    x, (scale, zero) = node.inputs[0], _scale_and_zero(node)
    centred = simplified(elementwise("subtract", cast(x, "int32"), cast(zero, "int32")))
    real = simplified(elementwise("multiply", cast(centred, scale.dtype), scale))
    return cast(real, node.dtype) if "int" in x.dtype else node


def _quantize(node: Node) -> Node:
    if node.dtype not in ("int8", "uint8", "int16", "uint16") or node.inputs[0].dtype != "float32":
        return node
    (scale, zero), limits = _scale_and_zero(node), np.iinfo(node.dtype)
    steps = folded(elementwise("round", folded(elementwise("divide", node.inputs[0], scale))))
    moved = simplified(elementwise("add", steps, cast(zero, "float32")))
    inside = folded(elementwise("minimum", folded(elementwise("maximum", moved, limits.min)), limits.max))
    return cast(cast(inside, "int32"), node.dtype)


def _scale_and_zero(node: Node) -> list[Node]:
    return [along(each, node.attrs["axis"], node.rank) for each in node.inputs[1:]]


def _matmul(node: Node) -> Node:
    """PyTorch repeats a weight for each matrix of a batch, which the product does by itself."""

    def once(operand: Node) -> Node:
        if operand.op == "broadcast_to" and operand.inputs[0].shape[-2:] == operand.shape[-2:]:
            return operand.inputs[0]
        if operand.is_constant and operand.rank > 2 and not any(operand.data.strides[:-2]):
            return constant(operand.data[(0,) * (operand.rank - 2)])
        return operand

    a, b = map(once, node.inputs)
    is_same = min(a.rank, b.rank) > 1 and np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) == node.shape[:-2]
    return node.on(a, b) if is_same else node


def _filled(node: Node, value: Node) -> Node:
    return Node("broadcast_to", (cast(value, node.dtype),), node.shape, node.dtype, {"shape": node.shape})


def _prelu(node: Node) -> Node:
    x, slope = node.inputs[0], along(node.inputs[1], node.attrs["axis"], node.rank)
    below = elementwise("multiply", elementwise("minimum", x, 0), slope)
    return elementwise("add", elementwise("maximum", x, 0), below)


_RULES: dict[str, Callable[[Node], Node]] = {
    **dict.fromkeys(("add", "subtract"), _with_neutral(0)),
    **dict.fromkeys(("multiply", "divide"), _with_neutral(1)),
    **dict.fromkeys(("sum", "max", "min"), _sum),
    "broadcast_to": lambda node: (
        reshape(node.inputs[0], node.shape) if node.inputs[0].size == node.size else node
    ),
    "full_like": lambda node: _filled(node, node.inputs[1]),
    "zeros_like": lambda node: _filled(node, constant(0)),
    "ones_like": lambda node: _filled(node, constant(1)),
    "power": _power,
    "matmul": _matmul,
    "concat": _concat,
    "item": _item,
    "take": _take,
    "dequantize": _dequantize,
    "quantize": _quantize,
    "nn.prelu": _prelu,
}
