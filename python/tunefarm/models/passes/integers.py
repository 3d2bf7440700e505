"""Puts quantized contractions into the form that runs on the integer kernels: 8-bit operands, exact sums."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tunefarm.ir.graph import CONTRACTIONS, Node, cast, constant, number, reshape, transpose, widen
from tunefarm.ir.operators.moving import along, padded
from tunefarm.ir.sizes import least, most
from tunefarm.models.passes.simplifying import simplified

_BYTES = ("int8", "uint8")
_LEAST_DEPTH = 3  # A depthwise convolution has no neighbours to multiply at once, and is faster in floats.


@dataclass(frozen=True)
class _Quantized:
    """(values - zero) * scale. The last two broadcast against the first."""

    values: Node
    zero: Node
    scale: Node | None = None

    @property
    def largest(self) -> int:
        """Of the magnitudes of values - zero."""
        if not self.zero.is_constant:
            return 255
        limits = np.iinfo(self.values.dtype)
        ends = (
            (self.values.data.min(), self.values.data.max())
            if self.values.is_constant
            else (limits.min, limits.max)
        )
        return int(max(int(ends[1]) - self.zero.data.min(), self.zero.data.max() - int(ends[0])))


def with_integer_contractions(node: Node) -> Node:
    if node.op not in CONTRACTIONS or node.template is not None:
        return node
    a, b = map(_quantized, node.inputs)
    if not (a and b) or (a.scale and b.scale and not _fits_integers(node, a, b)):
        return node
    return (_matmul if node.op == "matmul" else _convolution)(node, a, b) or node


def _fits_integers(node: Node, a: _Quantized, b: _Quantized) -> bool:
    """Whether no sum can leave int32, and no product of scales float32, where the sum of floats would not."""
    terms = b.values.shape[-2] if node.op == "matmul" else math.prod(b.values.shape[1:])
    scales = [np.abs(each.data) for each in (a.scale, b.scale) if each and each.is_constant]
    is_ordinary = all(np.all((each < 1e15) & ((each > 1e-15) | (each == 0))) for each in scales)
    return is_ordinary and most(terms) * a.largest * b.largest < 2**31


def _quantized(node: Node) -> _Quantized | None:
    if node.op == "permute_dims" and (inner := _quantized(node.inputs[0])) and inner.scale:
        full = (
            reshape(n, (1,) * (node.rank - n.rank) + n.shape) for n in (inner.values, inner.zero, inner.scale)
        )
        return _Quantized(*(transpose(each, node.attrs["axes"]) for each in full))
    if node.op == "dequantize" and node.inputs[0].dtype in _BYTES:
        return _Quantized(node.inputs[0], node.inputs[2], node.inputs[1])
    wide, zero = node.inputs if node.op == "subtract" else (node, constant(0, "int32"))
    if wide.op in ("widen", "astype") and wide.dtype == "int32" and wide.inputs[0].dtype in _BYTES:
        return _Quantized(wide.inputs[0], zero) if wide.shape == node.shape else None
    return None


def _varies(operand: _Quantized, axis: int) -> bool:
    """`axis` counts from the end."""
    return any(
        each and each.rank >= -axis and each.shape[axis] != 1 for each in (operand.zero, operand.scale)
    )


def _widened(operand: _Quantized, *, centred: bool = True) -> Node:
    values, zero = operand.values, operand.zero
    if centred and values.is_constant and zero.is_constant and (values.dtype != "int8" or zero.data.any()):
        exact = values.data.astype("int16") - zero.data.astype("int16")
        if exact.min() >= -128 and exact.max() <= 127:
            values, centred = constant(exact, "int8"), False
    return simplified(widen(values, "int32") - zero) if centred else widen(values, "int32")


def _finished(sums: Node, scales: list[Node | None]) -> Node:
    return cast(sums, "float32") * (scales[0] * scales[1]) if scales[0] and scales[1] else sums


def _totals(b: _Quantized, axes: tuple[int, ...]) -> Node:
    """The sum of (a - zero) b is that of ab, less zero times that of b, which is known in advance."""
    count = math.prod(b.values.data.shape[axis] for axis in axes)
    return constant(b.values.data.sum(axes, "int64", keepdims=True) - b.zero.data * count, "int32")


def _matmul(node: Node, a: _Quantized, b: _Quantized) -> Node | None:
    if _varies(a, -1) or _varies(b, -2):
        return None
    is_known = b.values.is_constant and b.zero.is_constant
    sums = replace(node, inputs=(_widened(a, centred=not is_known), _widened(b)), dtype="int32")
    return _finished(simplified(sums - a.zero * _totals(b, (-2,))) if is_known else sums, [a.scale, b.scale])


def _convolution(node: Node, a: _Quantized, b: _Quantized) -> Node | None:
    zero = number(a.zero)
    if any(_varies(a, -n) or _varies(b, -n) for n in range(1, node.rank)):
        return None
    if a.scale and least(b.values.shape[1]) < _LEAST_DEPTH:
        return None
    scales = [a.scale, b.scale and along(b.scale, 1, node.rank)]
    if zero is None or not (b.values.is_constant and b.zero.is_constant):
        return _finished(replace(node.on(_widened(a), _widened(b)), dtype="int32"), scales)
    values, padding = a.values, node.attrs["padding"]
    if zero:  # What stands for 0.0 is the zero point.
        values, padding = padded(values, [(0, 0), (0, 0), *padding], value=zero), ((0, 0),) * len(padding)
    image = _widened(replace(a, values=values), centred=False)
    sums = replace(node.on(image, _widened(b), padding=padding), dtype="int32")
    totals = along(_totals(b, tuple(range(1, node.rank))), 1, node.rank)
    return _finished(simplified(sums - a.zero * totals), scales)
