"""The fused operators that onnxruntime's optimizers write."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tunefarm.ir.graph import Node, Unsupported, arange, broadcast, cast, constant, reshape, where
from tunefarm.ir.operators import layers
from tunefarm.ir.operators.arithmetic import clip, equal, gelu, minimum, reduced, sqrt, tanh
from tunefarm.ir.operators.faults import Faults
from tunefarm.ir.operators.layers import heads_of, matmul, per_head, plus, softmax, swapped, without_heads
from tunefarm.ir.operators.moving import (
    concat,
    gather,
    move_axis,
    narrowed,
    places_along,
    reshaped,
    split,
    squeeze,
    stack,
    take,
    unsqueeze,
)
from tunefarm.ir.sizes import Extent, larger
from tunefarm.models.onnx_operators.arithmetic import UNARY
from tunefarm.models.onnx_operators.layers import gemm
from tunefarm.models.onnx_operators.quantized import real
from tunefarm.models.onnx_operators.table import MICROSOFT, F, converts, extents, filled
from tunefarm.models.onnx_operators.windows import convolution


def _fuses(*names: str) -> Callable[[F], F]:
    return converts(*(MICROSOFT + each for each in names))


_fuses("BiasGelu")(lambda x, bias: gelu(x + bias))
_fuses("FastGelu")(lambda x, bias=None: gelu(plus(x, bias), "tanh"))


def _activated(x: Node, name: str, parameters: Sequence[float]) -> Node:
    if name == "Clip":
        return clip(x, *parameters)
    if name and name not in UNARY:
        raise Unsupported(f"it has the activation {name!r}")
    return UNARY[name](x, **dict(zip(("alpha", "beta"), parameters, strict=False))) if name else x


@_fuses("FusedConv")
def _convolution(
    *given: Any, activation: str = "", activation_params: Sequence[float] = (), **window: Any
) -> Node:
    x, weights, bias, residual = filled(given, 4)
    return _activated(plus(convolution(x, weights, bias, **window), residual), activation, activation_params)


@_fuses("FusedGemm")
def _gemm(*given: Any, activation: str = "", **options: Any) -> Node:
    names = [each for each in ("activation_alpha", "activation_beta") if each in options]
    parameters = [options.pop(each) for each in names]
    return _activated(gemm(*given, **options), activation, parameters)


@_fuses("FusedMatMul", "TransposeMatMul")
def _matmul(
    a: Node,
    b: Node,
    *,
    alpha: float = 1.0,
    transa: int = 0,
    transb: int = 0,
    transbatcha: int = 0,
    transbatchb: int = 0,
) -> Node:
    a, b = move_axis(a, 0, -2) if transbatcha else a, move_axis(b, 0, -2) if transbatchb else b
    return (
        matmul(swapped(a) if transa and a.rank > 1 else a, swapped(b) if transb and b.rank > 1 else b) * alpha
    )


@_fuses("SkipLayerNormalization")
def _skip_norm(
    x: Node,
    skip: Node,
    scale: Node,
    shift: Node | None = None,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Node]:
    total = plus(x, bias) + skip
    return [*layers.layer_norm(total, -1, scale, shift, epsilon), total]


@_fuses("SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    x: Node, skip: Node, scale: Node, bias: Node | None = None, *, epsilon: float = 1e-12
) -> list[Node]:
    y, inverse = layers.rms_norm(total := plus(x, bias) + skip, -1, scale, epsilon)
    return [y, broadcast(constant(0, x.dtype), inverse.shape), inverse, total]


@_fuses("EmbedLayerNormalization")
def _embedding(*given: Any, faults: Faults, epsilon: float = 1e-12, mask_index_type: int = 1) -> list[Node]:
    def rows(table: Node, index: Node) -> Node:
        return take(table, faults.index(index, table.shape[0], from_end=False), 0)

    tokens, kinds, words, places, segments, scale, shift, mask, positions = filled(given, 9)
    total = rows(words, tokens) + rows(places, positions or arange(tokens.shape[1]))
    total = plus(total, kinds and rows(segments, kinds))
    live = cast(equal(mask, 1), "int32") if mask else broadcast(constant(0, "int32"), tokens.shape)
    return [layers.layer_norm(total, -1, scale, shift, epsilon)[0], reduced("sum", live, [1], False), total]


def _is_live(mask: Node, batch: Extent, keys: Extent) -> Node:
    """[batch, 1, queries or 1, keys], from a length for each row, from ends and starts, or from 0s and 1s."""
    if mask.rank > 1:
        return (unsqueeze(mask, *range(1, 5 - mask.rank)) if mask.rank < 4 else mask) > 0
    places, bounds = arange(keys), reshaped(cast(mask, "int64"), -1, 1, 1, 1)
    if mask.shape[0] == batch:
        return places < bounds
    ends, starts = split(bounds, 0, [batch, batch])
    return (places < ends) & (places >= starts)


def _attended(
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    bias: Node | None,
    *,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
) -> Node:
    """From [batch, heads, tokens, depth] to [batch, tokens, heads * depth]."""
    queries, keys = query.shape[2], key.shape[2]
    scores = plus(matmul(query, swapped(key)) * _scale(scale, query), bias)
    if mask:
        scores += where(_is_live(mask, query.shape[0], keys), constant(0, query.dtype), mask_filter_value)
    if unidirectional:
        scores = where(arange(keys) <= arange(queries, 1) + (keys - queries), scores, -math.inf)
    return without_heads(matmul(softmax(scores, -1), value))


def _scale(given: float, query: Node) -> Node | float:
    return given or 1 / sqrt(constant(query.shape[-1], query.dtype))


def _self_attention(
    x: Node,
    matrices: Sequence[Node],
    bias: Node | None,
    mask: Node | None,
    past: Node | None,
    extra: Node | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **options: Any,
) -> list[Node]:
    if do_rotary or past_present_share_buffer:
        raise Unsupported("it has do_rotary or past_present_share_buffer")
    biases = split(bias, 0, [each.shape[1] for each in matrices]) if bias else [None] * 3
    query, *pair = (heads_of(plus(matmul(x, w), b), num_heads) for w, b in zip(matrices, biases, strict=True))
    if past:
        pair = [
            concat([squeeze(old, 0), new], 2) for old, new in zip(split(past, 0, [1, 1]), pair, strict=True)
        ]
    present = [stack(pair, 0)] if pair[0].shape == pair[1].shape else []
    return [_attended(query, pair[0], pair[1], mask, extra, **options), *present]


@_fuses("Attention")
def _attention(*given: Any, qkv_hidden_sizes: Sequence[int] = (), **options: Any) -> list[Node]:
    x, weights, bias, mask, past, extra = filled(given[:6], 6)
    matrices = split(weights, 1, qkv_hidden_sizes or [weights.shape[1] // 3] * 3)
    return _self_attention(x, matrices, bias, mask, past, extra, **options)


@_fuses("QAttention")
def _quantized_attention(*given: Any, **options: Any) -> list[Node]:
    def thirds(x: Node | None) -> Sequence[Any]:
        return split(x, -1, [x.shape[-1] // 3] * 3) if x and x.size != 1 else [x] * 3

    x, weights, bias, scale, scales, mask, zero, zeros, past = filled(given, 9)
    matrices = list(map(real, thirds(weights), thirds(scales), thirds(zeros)))
    return _self_attention(real(x, scale, zero), matrices, bias, mask, past, None, **options)


@_fuses("MultiHeadAttention")
def _multi_head_attention(*given: Any, num_heads: int, **options: Any) -> list[Node]:
    query, key, value, bias, mask, extra, past_key, past_value, shared = filled(given[:9], 9)
    if value is None or shared:
        raise Unsupported("its inputs are packed, or its cache is shared with its results")
    widths = [query.shape[2], *(x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in (key, value))]
    biases = split(bias, 0, widths) if bias else [None] * 3
    query, key, value = (
        x if x.rank == 4 else heads_of(plus(x, b), num_heads)
        for x, b in zip((query, key, value), biases, strict=True)
    )
    if past_key:
        key, value = concat([past_key, key], 2), concat([past_value, value], 2)
    return [_attended(query, key, value, mask, extra, **options), key, value]


def _rotated(x: Node, positions: Node, cosines: Node, sines: Node, interleaved: int, faults: Faults) -> Node:
    """`x` is [batch, heads, tokens, depth], and `positions` [batch, tokens]."""
    rows, half = faults.index(positions, cosines.shape[0], from_end=False), cosines.shape[1]
    cosine, sine = (unsqueeze(take(each, rows, 0), 1) for each in (cosines, sines))
    a, b = (narrowed(x, -1, n if interleaved else n * half, half, 1 + interleaved) for n in (0, 1))
    turned = stack([a * cosine - b * sine, b * cosine + a * sine], -1 if interleaved else -2)
    return concat(
        [reshape(turned, (*x.shape[:-1], 2 * half)), narrowed(x, -1, 2 * half, x.shape[-1] - 2 * half)], -1
    )


@_fuses("RotaryEmbedding")
def _rotary(
    x: Node,
    positions: Node,
    cosines: Node,
    sines: Node,
    *,
    faults: Faults,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Node:
    heads = x if x.rank == 4 else heads_of(x, num_heads or x.shape[2] // (2 * cosines.shape[1]))
    if positions.rank < 2:
        positions = reshape(positions, (1, 1)) + arange(heads.shape[2])
    turned = _rotated(heads, positions, cosines, sines, interleaved, faults)
    return turned if x.rank == 4 else without_heads(turned)


@_fuses("GroupQueryAttention")
def _grouped_attention(
    *given: Any,
    faults: Faults,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
) -> list[Node]:
    query, key, value, *pasts, lasts, total, cosines, sines, positions, bias = filled(given[:11], 11)
    if given[11:] or smooth_softmax > 0:
        raise Unsupported("it has attention sinks, a quantized cache or norms of its own")
    counts, tokens = [num_heads, kv_num_heads, kv_num_heads], query.shape[1]
    parts = (
        [query, key, value] if key else split(query, 2, [query.shape[2] // sum(counts) * n for n in counts])
    )
    query, key, value = map(heads_of, parts, counts)
    held = pasts[0].shape[2] if pasts[0] else 0
    length = held + tokens if total.data is None else larger(extents(total)[0], held)
    faults.forbid(cast(total, "int64") > length, f"a total length above {length}")
    # Each row's new tokens follow its own earlier ones. A first prompt has none, and is padded at its end.
    last = cast(reshaped(lasts, -1, 1), "int64")
    earlier = where(equal(cast(total, "int64"), tokens), 0, last + 1 - tokens)
    own = earlier + arange(tokens)
    faults.forbid((earlier < 0) | (last < 0) | (last >= length), "lengths that do not fit its cache")
    if do_rotary:
        query, key = (
            _rotated(x, positions or own, cosines, sines, rotary_interleaved, faults) for x in (query, key)
        )
    places, before = arange(length), unsqueeze(earlier, 1)
    source = broadcast(where(places < before, places, places - before + held), (*key.shape[:2], length))
    key, value = (
        where(
            unsqueeze(places < before + tokens, -1),
            gather(concat([old, new] if old else [new], 2), *places_along(source, 2)),
            0,
        )
        for old, new in zip(pasts, (key, value), strict=True)
    )
    scores = per_head(query, swapped(key)) * _scale(scale, query)
    scores = plus(tanh(scores / softcap) * softcap if softcap else scores, bias)
    age = unsqueeze(minimum(own, last), 1, 3) - places
    is_seen = (age >= 0) & (age < local_window_size) if local_window_size >= 0 else age >= 0
    return [without_heads(per_head(softmax(where(is_seen, scores, -math.inf), -1), value)), key, value]
