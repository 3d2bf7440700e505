"""Matrix products, normalizations and Fourier transforms."""

from typing import Any

import numpy as np

from tunefarm.ir.graph import Node, Unsupported, arange, cast, constant, reshape, where
from tunefarm.ir.operators import layers
from tunefarm.ir.operators.arithmetic import absolute, equal, power, reduced, sqrt
from tunefarm.ir.operators.layers import matmul, plus, swapped
from tunefarm.ir.operators.moving import move_axis, narrowed, split, squeeze, stack, take
from tunefarm.ir.operators.windows import Window, pool
from tunefarm.models.onnx_operators.table import converts, extents, integer

_LONGEST_TRANSFORM = 4096  # It is a product with a matrix of this side.

converts("MatMul")(matmul)


@converts("Gemm")
def gemm(
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transa: int = 0,
    transb: int = 0,
    broadcast: int = 0,
) -> Node:
    product = matmul(swapped(a) if transa else a, swapped(b) if transb else b) * alpha
    return plus(product, c * beta if c and beta else None)


@converts("Einsum")
def _einsum(*operands: Node, equation: str) -> Node:
    return layers.einsum(equation, operands)


@converts("LayerNormalization")
def _layer_norm(
    x: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Node]:
    return layers.layer_norm(x, axis, scale, bias, epsilon)


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_norm(
    x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Node]:
    return layers.rms_norm(x, axis, cast(scale, x.dtype), epsilon)


@converts("InstanceNormalization")
def _instance_norm(x: Node, scale: Node, bias: Node, *, epsilon: float = 1e-5) -> Node:
    normal = layers.layer_norm(x, 2, None, None, epsilon)[0]
    return layers.scaled_and_shifted(normal, layers.per_channel(scale, x), layers.per_channel(bias, x))


@converts("BatchNormalization")
def _batch_norm(
    x: Node,
    *parameters: Node,
    outputs: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
) -> list[Node]:
    scale, bias, *running = (cast(each, x.dtype) for each in parameters)
    if not spatial and scale.rank > 1:
        return [(x - running[0]) / sqrt(running[1] + epsilon) * scale + bias]
    if not training_mode and outputs == 1:
        return [layers.batch_norm(x, scale, bias, running[0], running[1], epsilon)]
    own = [reshape(each, scale.shape) for each in layers.moments(x, [0, *range(2, x.rank)])[::2]]
    updated = [old * momentum + new * (1 - momentum) for old, new in zip(running, own, strict=True)]
    return [layers.batch_norm(x, scale, bias, own[0], own[1], epsilon), *updated]


@converts("MeanVarianceNormalization")
def _standardise(x: Node, *, axes: Any = (0, 2, 3)) -> Node:
    _, centred, variance = layers.moments(x, axes)
    return centred / (sqrt(variance) + 1e-9)


@converts("ImageScaler")  # Withdrawn from ONNX, but in older vision models.
def _image_scaler(x: Node, *, scale: float = 1.0, bias: Any = 0.0) -> Node:
    return plus(x * scale, layers.per_channel(constant(bias, x.dtype), x))


@converts("LpNormalization")
def _lp_norm(x: Node, *, axis: int = -1, p: int = 2) -> Node:
    norm = reduced("sum", absolute(x), [axis]) if p == 1 else sqrt(reduced("sum", x * x, [axis]))
    return where(equal(norm, 0), 0, x / norm)


@converts("LRN")
def _lrn(x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Node:
    windows = [Window(size, before=(size - 1) // 2, after=size // 2), *[Window(1)] * (x.rank - 2)]
    return x / power(pool("sum", x * x, windows) * (alpha / size) + bias, constant(beta, x.dtype))


def _transformed(parts: list[Node], length: int, kept: int, *, inverse: bool) -> list[Node]:
    """The real and imaginary parts of the first `kept` frequencies, along the last axis."""
    if length > _LONGEST_TRANSFORM:
        raise Unsupported(f"it transforms {length} points, and the most is {_LONGEST_TRANSFORM}")
    count = min(integer(parts[0].shape[-1], "length"), length)
    angles = np.outer(np.arange(count), np.arange(kept)) % length * (2 if inverse else -2) * np.pi / length
    cosine, sine = (
        constant(f(angles) / (length if inverse else 1), parts[0].dtype) for f in (np.cos, np.sin)
    )
    real, *imaginary = (narrowed(each, -1, 0, count) for each in parts)
    if not imaginary:
        return [matmul(real, cosine), matmul(real, sine)]
    (other,) = imaginary
    return [matmul(real, cosine) - matmul(other, sine), matmul(real, sine) + matmul(other, cosine)]


def _complex_parts(x: Node) -> list[Node]:
    return [squeeze(each, -1) for each in split(x, -1, [1] * integer(x.shape[-1], "last extent"))]


@converts("DFT")
def _dft(
    x: Node, length: Node | None = None, axis: Any = None, *, opset: int, inverse: int = 0, onesided: int = 0
) -> Node:
    axis = (-2 if opset >= 20 else 1) if axis is None else integer(axis, "axis")
    axis, is_to_real = axis % x.rank, bool(inverse and onesided)
    given = integer(x.shape[axis], "length")
    count = integer(length, "length") if length else 2 * (given - 1) if is_to_real else given
    parts = [move_axis(each, axis, -1) for each in _complex_parts(x)]
    if is_to_real:  # Each frequency but the ends stands for its mirror image too.
        weights = [(0 if 2 * n > count else 1 if 2 * n in (0, count) else 2) for n in range(given)]
        parts = [each * constant(weights, x.dtype) for each in parts]
    found = _transformed(
        parts, count, count // 2 + 1 if onesided and not inverse else count, inverse=bool(inverse)
    )
    return stack([move_axis(each, -1, axis) for each in found[: 1 if is_to_real else 2]], -1)


@converts("STFT")
def _stft(
    signal: Node, step: Node, window: Node | None = None, length: Node | None = None, *, onesided: int = 1
) -> Node:
    count = integer(length or (window.shape[0] if window else signal.shape[1]), "frame length")
    (hop,) = extents(step, "step")
    places = arange((signal.shape[1] - count) // hop + 1, 1) * hop + arange(count)
    frames = [take(each, places, 1) for each in (_complex_parts(signal) if signal.rank > 2 else [signal])]
    frames = [layers.scaled_and_shifted(each, window, None) for each in frames]
    return stack(_transformed(frames, count, count // 2 + 1 if onesided else count, inverse=False), -1)
