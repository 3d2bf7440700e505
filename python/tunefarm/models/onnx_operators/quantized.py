"""Quantized operators, as float ones between a dequantization and a quantization.

The passes turn a contraction of dequantized operands back into one of integers.
"""

from functools import partial
from typing import Any

import numpy as np
import onnx

from tunefarm.ir.graph import Node, Unsupported, broadcast, cast, constant, reshape, where, widen
from tunefarm.ir.operators.faults import Faults
from tunefarm.ir.operators.layers import matmul, per_channel, plus, swapped
from tunefarm.ir.operators.moving import along, axis_of, concat, move_axis, narrowed, repeated, reshaped, take
from tunefarm.ir.operators.quantizing import dequantize, dynamic_range, quantize
from tunefarm.ir.sizes import Extent, ceiling
from tunefarm.models.onnx_operators.table import CONVERTERS, MICROSOFT, converts, filled, type_name
from tunefarm.models.onnx_operators.windows import convolution

_LIMITS = {"int4": (-8, 7), "uint4": (0, 15), "int2": (-2, 1), "uint2": (0, 3)}


def _spread(values: Node, x: Node, axis: int, block: int = 0) -> Node:
    """Scales or zero points, one for each index of an axis or for each block of it, made to broadcast."""
    if not block or values.size == 1:
        return along(values, axis, x.rank) if values.rank < 2 else values
    return narrowed(repeated(values, axis, block), axis, 0, x.shape[axis])


@converts("QuantizeLinear", f"{MICROSOFT}QuantizeLinear")
def _quantize(
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = onnx.TensorProto.UINT8,
    saturate: int = 1,
    precision: int = 0,
) -> Node:
    code = output_dtype or onnx.TensorProto.UINT8
    kind = (
        zero.attrs.get("source_type", zero.dtype) if zero else onnx.helper.tensor_dtype_to_np_dtype(code).name
    )
    if "int" not in kind:
        raise Unsupported(f"it has the type {kind}")
    zero = zero or constant(0, f"{kind[:-1]}8" if kind in _LIMITS else kind)
    return quantize(
        x, _spread(scale, x, axis, block_size), _spread(zero, x, axis, block_size), _LIMITS.get(kind)
    )


@converts("DequantizeLinear", f"{MICROSOFT}DequantizeLinear")
def _dequantize(
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    real = dequantize(x, _spread(scale, x, axis, block_size), zero and _spread(zero, x, axis, block_size))
    return cast(real, type_name(output_dtype)) if output_dtype else real


@converts("DynamicQuantizeLinear")
def _dynamic(x: Node) -> tuple[Node, Node, Node]:
    scale, zero = dynamic_range(x)
    return quantize(x, scale, zero), scale, zero


def real(x: Node, scale: Node, zero: Node | None, axis: int = -1) -> Node:
    return dequantize(x, _spread(scale, x, axis), zero and _spread(zero, x, axis))


def _rounded(y: Node, scale: Node, zero: Node | None, like: Node) -> Node:
    return quantize(y, reshape(scale, ()), reshape(zero, ()) if zero else constant(0, like.dtype))


def _centred(x: Node, zero: Node | None, axis: int) -> Node:
    return widen(x, "int32") - cast(_spread(zero, x, axis), "int32") if zero else widen(x, "int32")


@converts("MatMulInteger")
def _integer_matmul(a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None) -> Node:
    return matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


@converts("ConvInteger")
def _integer_convolution(
    x: Node, w: Node, zero: Node | None = None, w_zero: Node | None = None, **window: Any
) -> Node:
    return convolution(_centred(x, zero, 1), _centred(w, w_zero, 0), **window)


@converts("QLinearMatMul")
def _linear_matmul(*q: Node) -> Node:
    return _rounded(matmul(real(q[0], q[1], q[2], -2), real(q[3], q[4], q[5])), q[6], q[7], q[0])


@converts("QLinearConv", f"{MICROSOFT}QLinearConv")
def _linear_convolution(*q: Any, channels_last: int = 0, **window: Any) -> Node:
    x = move_axis(q[0], -1, 1) if channels_last else q[0]
    sums = convolution(real(x, q[1], q[2]), real(q[3], q[4], q[5], 0), **window)
    bias = per_channel(cast(q[8], "float32") * (q[1] * q[4]), x) if q[8:] else None
    y = _rounded(plus(sums, bias), q[6], q[7], x)
    return move_axis(y, 1, -1) if channels_last else y


@converts(f"{MICROSOFT}QGemm")
def _gemm(*given: Any, alpha: float = 1.0, transa: int = 0, transb: int = 0) -> Node:
    a, a_scale, a_zero, b, b_scale, b_zero, c, scale, zero = filled(given, 9)
    product = matmul(
        real(swapped(a) if transa else a, a_scale, a_zero), real(swapped(b) if transb else b, b_scale, b_zero)
    )
    y = plus(product, c and cast(c, "float32") * (a_scale * b_scale)) * alpha
    return _rounded(y, scale, zero, a) if scale else y


@converts(f"{MICROSOFT}MatMulIntegerToFloat")
def _matmul_to_float(*given: Any) -> Node:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = filled(given, 7)
    return plus(matmul(real(a, a_scale, a_zero, -2), real(b, b_scale, b_zero)), bias)


@converts(f"{MICROSOFT}DynamicQuantizeMatMul")
def _dynamic_matmul(a: Node, b: Node, b_scale: Node, *others: Node | None) -> Node:
    values, scale, zero = _dynamic(a)
    return _matmul_to_float(values, b, scale, b_scale, zero, *others)


def _through_floats(name: str, count: int, *q: Any, channels_last: int = 0, **attributes: Any) -> Node:
    """Each of `count` operands is followed by its scale and its zero point, and then come the result's."""
    q = (*q, None)
    operands = [real(*q[3 * n : 3 * n + 3]) for n in range(count)]
    y = CONVERTERS[name].function(
        *(move_axis(x, -1, 1) if channels_last else x for x in operands), **attributes
    )
    return _rounded(move_axis(y, 1, -1) if channels_last else y, q[3 * count], q[3 * count + 1], q[0])


for name in ("Add", "Mul", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool", "ReduceMean"):
    converts(f"{MICROSOFT}QLinear{name}")(partial(_through_floats, name, 1 + (name in ("Add", "Mul"))))


@converts(f"{MICROSOFT}QLinearSoftmax")
def _softmax(*q: Any, opset: int, axis: int = -1) -> Node:
    return _through_floats("Softmax", 1, *q, opset=opset, axis=axis)


@converts(f"{MICROSOFT}QLinearConcat")
def _concat(scale: Node, zero: Node, *q: Any, axis: int) -> Node:
    return concat([_rounded(real(*q[n : n + 3]), scale, zero, zero) for n in range(0, len(q), 3)], axis)


@converts(f"{MICROSOFT}QLinearWhere")
def _where(condition: Node, *q: Any) -> Node:
    return _rounded(where(condition, real(*q[:3]), real(*q[3:6])), q[6], q[7], q[0])


def _unpacked(packed: Node, bits: int, count: Extent) -> Node:
    """The first `count` values of each row of bytes, which hold the earlier ones in their lower bits."""
    if packed.data is None:
        raise Unsupported("its packed weights are not constants")
    values = packed.data[..., None] >> np.arange(0, 8, bits, dtype="uint8") & (1 << bits) - 1
    return narrowed(constant(values.reshape(*packed.shape[:-1], -1)), -1, 0, count)


@converts(f"{MICROSOFT}MatMulNBits")
def _matmul_bits(
    a: Node,
    packed: Node,
    scales: Node,
    zeros: Node | None = None,
    groups: Node | None = None,
    bias: Node | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Node:
    blocks = ceiling(k, block_size)
    if zeros is None:
        zeros = broadcast(constant(1 << (bits - 1), "uint8"), (n, blocks))
    zeros = reshaped(zeros, n, -1)
    zeros = zeros if zeros.is_float or zeros.data.strides == (0, 0) else _unpacked(zeros, bits, blocks)
    block = groups or constant(np.arange(k) // block_size)
    values, zeros = cast(_unpacked(reshaped(packed, n, -1), bits, k), "float32"), cast(zeros, "float32")
    weights = (values - take(zeros, block, 1)) * take(reshape(scales, (n, blocks)), block, 1)
    return plus(matmul(a, swapped(weights)), bias)


@converts(f"{MICROSOFT}GatherBlockQuantized")
def _gather_blocks(
    table: Node,
    indices: Node,
    scales: Node,
    zeros: Node | None = None,
    *,
    faults: Faults,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Node:
    is_packed = table.dtype == "uint8" and "source_type" not in table.attrs
    if is_packed:
        table = _unpacked(table, bits, table.shape[-1] * 8 // bits)
        zeros = _unpacked(zeros, bits, scales.shape[-1]) if zeros else constant(1 << (bits - 1), "uint8")
    if axis_of(gather_axis, table.rank) == axis_of(quantize_axis, table.rank):
        raise Unsupported("it gathers along the axis of its blocks")
    rows, axis = faults.index(indices, table.shape[gather_axis]), axis_of(quantize_axis, table.rank)
    values = take(table, rows, gather_axis)
    axis += (rows.rank - 1) * (axis > axis_of(gather_axis, table.rank))

    def chosen(x: Node) -> Node:
        return _spread(take(x, rows, gather_axis), values, axis, block_size) if x.rank else x

    return dequantize(values, chosen(scales), zeros and chosen(zeros))
