"""Puts quantized contractions into the form that runs on the integer kernels: 8-bit operands, exact sums."""

from dataclasses import dataclass, replace

import numpy as np

from tunefarm.ir.graph import (
    CONVOLUTIONS,
    Graph,
    Node,
    block,
    cast,
    constant,
    elementwise,
    reshape,
    transpose,
)
from tunefarm.models.passes.folding import folded
from tunefarm.models.passes.simplifying import along, number, simplified

_BYTES = ("int8", "uint8")
_LEAST_DEPTH = 3  # A depthwise convolution has no neighbours to multiply at once, and is faster in floats.


@dataclass(frozen=True)
class _Quantized:
    """(values - zero) * scale. The last two broadcast against the first."""

    values: Node
    zero: Node
    scale: Node | None = None


def with_integer_contractions(node: Node) -> Node:
    """Also folds constants, except those that would hide a weight's 8-bit type."""
    if node.op == "dequantize" or (node.op == "astype" and node.inputs[0].dtype in _BYTES and node.size > 1):
        return node
    if node.op in CONVOLUTIONS | {"matmul"} and node.template is None:
        a, b = map(_quantized, node.inputs)
        if a and b and (found := (_matmul if node.op == "matmul" else _convolution)(node, a, b)):
            return found
    return folded(node)


def with_extremes_in_one_pass(graph: Graph) -> Graph:
    """Dynamic quantization takes both the least and the greatest element of a tensor."""
    whole = {(n.op, n.inputs[0].shape) for n in graph.nodes() if n.op in ("min", "max") and n.size == 1}
    found: dict[Node, Node] = {}

    def rule(node: Node) -> Node:
        if node.op not in ("min", "max") or node.size != 1 or node.dtype != "float32":
            return node
        (x,) = node.inputs
        if x.size == 1 or not {("min", x.shape), ("max", x.shape)} <= whole:
            return node
        both = found.setdefault(x, Node("extremes", (x,), (2,), x.dtype))
        return reshape(block(both, [int(node.op == "max")], [1]), node.shape)

    return graph.rewritten(rule)


def _quantized(node: Node) -> _Quantized | None:
    if node.op == "permute_dims" and (inner := _quantized(node.inputs[0])) and inner.scale:
        full = (
            reshape(n, (1,) * (node.rank - n.rank) + n.shape) for n in (inner.values, inner.zero, inner.scale)
        )
        return _Quantized(*(transpose(each, node.attrs["axes"]) for each in full))
    if node.op == "dequantize" and node.inputs[0].dtype in _BYTES:
        scale, zero = (along(each, node.attrs["axis"], node.rank) for each in node.inputs[1:])
        return _Quantized(node.inputs[0], cast(zero, "int32"), scale)
    wide, zero = (
        node.inputs if node.op == "subtract" and node.template is None else (node, constant(0, "int32"))
    )
    if wide.op == "astype" and wide.dtype == "int32" and wide.inputs[0].dtype in _BYTES:
        return _Quantized(wide.inputs[0], _evaluated(zero)) if wide.shape == node.shape else None
    return None


def _evaluated(node: Node) -> Node:
    return folded(node.on(*map(_evaluated, node.inputs))) if node.op in ("reshape", "astype") else node


def _varies(operand: _Quantized, axis: int) -> bool:
    """`axis` counts from the end."""
    return any(each and each.rank >= -axis and each.shape[axis] > 1 for each in (operand.zero, operand.scale))


def _widened(operand: _Quantized, *, centred: bool = True) -> Node:
    values, zero = operand.values, operand.zero
    if centred and values.is_constant and zero.is_constant:
        exact = values.data.astype("int16") - zero.data.astype("int16")
        if exact.min() >= -128 and exact.max() <= 127:
            values, centred = constant(exact, "int8"), False
    wide = Node("widen", (values,), values.shape, "int32")
    return simplified(elementwise("subtract", wide, zero)) if centred else wide


def _finished(node: Node, sums: Node, scales: list[Node | None]) -> Node:
    if not (scales[0] and scales[1]):
        return sums
    scale = folded(elementwise("multiply", cast(scales[0], "float32"), cast(scales[1], "float32")))
    return cast(elementwise("multiply", cast(sums, "float32"), scale), node.dtype)


def _less_zero(sums: Node, zero: Node, totals: Node) -> Node:
    """The sum of (a - zero) b is that of ab, less zero times that of b, which is known in advance."""
    return simplified(elementwise("subtract", sums, folded(elementwise("multiply", zero, totals))))


def _matmul(node: Node, a: _Quantized, b: _Quantized) -> Node | None:
    if min(a.values.rank, b.values.rank) < 2 or _varies(a, -1) or _varies(b, -2):
        return None
    if not (b.values.is_constant and b.zero.is_constant):
        sums = replace(node, inputs=(_widened(a), _widened(b)), dtype="int32")
        return _finished(node, sums, [a.scale, b.scale])
    sums = replace(node, inputs=(_widened(a, centred=False), _widened(b)), dtype="int32")
    totals = constant((b.values.data - b.zero.data).sum(-2, keepdims=True), "int32")
    return _finished(node, _less_zero(sums, a.zero, totals), [a.scale, b.scale])


def _convolution(node: Node, a: _Quantized, b: _Quantized) -> Node | None:
    spatial, zero = node.rank - 2, number(a.zero)
    is_usual = node.attrs["data_layout"][:2] == "NC" and node.attrs["kernel_layout"][:2] == "OI"
    if not is_usual or any(_varies(a, -n) or _varies(b, -n) for n in range(1, node.rank)):
        return None
    if a.scale and b.values.shape[1] < _LEAST_DEPTH:
        return None
    scales = [a.scale, b.scale and along(reshape(b.scale, (b.scale.size,)), 1, node.rank)]
    if zero is None or not (b.values.is_constant and b.zero.is_constant):
        return _finished(node, replace(node.on(_widened(a), _widened(b)), dtype="int32"), scales)
    values, padding = a.values, node.attrs["padding"]
    if zero and any(padding):  # What stands for 0.0 is the zero point.
        widths = [0] * 4 + [padding[side * spatial + axis] for axis in range(spatial) for side in (0, 1)]
        shape = tuple(extent + sum(widths[2 * n : 2 * n + 2]) for n, extent in enumerate(values.shape))
        attrs = {"pad_width": widths, "pad_mode": "constant", "pad_value": zero}
        values, padding = Node("nn.pad", (values,), shape, values.dtype, attrs), [0] * 2 * spatial
    image = _widened(replace(a, values=values), centred=False)
    sums = replace(node.on(image, _widened(b), padding=padding), dtype="int32")
    totals = constant(np.reshape(b.values.data - b.zero.data, (node.shape[1], -1)).sum(1), "int32")
    return _finished(node, _less_zero(sums, a.zero, along(totals, 1, node.rank)), scales)
