"""Linear quantization. Scales and zero points broadcast against the values."""

import numpy as np

from tunefarm.ir.graph import Node, cast, common_shape, constant, elementwise, made, reshape, where
from tunefarm.ir.operators.arithmetic import equal, maximum, minimum
from tunefarm.ir.operators.moving import split


def quantize(x: Node, scale: Node, zero: Node, limits: tuple[int, int] | None = None) -> Node:
    """To the type of the zero point, and by default to all of its range. NaN gives the least value."""
    limits = limits or (int(np.iinfo(zero.dtype).min), int(np.iinfo(zero.dtype).max))
    inputs = [cast(each, "float32") for each in (x, scale, zero)]
    return made("quantize", inputs, common_shape(*(each.shape for each in inputs)), zero.dtype, limits=limits)


def dequantize(x: Node, scale: Node, zero: Node | None = None) -> Node:
    """Constants are not folded here, so that the passes can still multiply them as integers."""
    zero, scale = zero or constant(0, x.dtype), cast(scale, "float32")
    if x.is_float:
        return (cast(x, "float32") - cast(zero, "float32")) * scale
    shape = common_shape(x.shape, scale.shape, zero.shape)
    return Node("dequantize", (x, scale, cast(zero, "int32")), shape, "float32")


def dynamic_range(x: Node) -> tuple[Node, Node]:
    """The scale and the uint8 zero point that cover `x` and 0."""
    low, high = (reshape(each, ()) for each in split(made("extremes", (x,), (2,)), 0, [1, 1]))
    low, high = minimum(low, 0), maximum(high, 0)
    scale = where(equal(low, high), 1, (high - low) / 255)
    return scale, quantize(elementwise("negative", low), scale, constant(0, "uint8"))
