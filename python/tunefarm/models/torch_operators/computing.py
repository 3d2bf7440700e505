"""Reductions and layers. They are given float32 in place of 16-bit floats."""

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from tunefarm.ir.graph import (
    Node,
    Shape,
    Unsupported,
    arange,
    cast,
    constant,
    elementwise,
    number,
    reshape,
    where,
)
from tunefarm.ir.operators import arithmetic as a
from tunefarm.ir.operators import layers, resampling
from tunefarm.ir.operators import moving as m
from tunefarm.ir.operators import windows as w
from tunefarm.ir.operators.layers import matmul, plus, swapped
from tunefarm.ir.sizes import larger
from tunefarm.models.torch_operators.pointwise import Table

Numbers = Sequence[int]


def _reduction(op: str, x: Node, axes: Any = None, keepdim: bool = False, *, dtype: str) -> Node:
    return a.reduced(op, cast(x, dtype), [axes] if isinstance(axes, int) else axes or None, keepdim)


def _arg(largest: bool, x: Node, axis: int | None = None, keepdim: bool = False, *, shape: Shape) -> Node:
    flat = m.reshaped(x, -1) if axis is None else x
    return reshape(a.arg_extreme(flat, axis or 0, largest=largest), shape)


def _extreme(
    op: str, x: Node, axis: Any = None, keepdim: bool = False, *, shape: Shape, dtype: str
) -> list[Node]:
    if isinstance(axis, Node):
        return [elementwise(f"{op}imum", cast(x, dtype), cast(axis, dtype))]
    return [
        _reduction(op, x, axis, keepdim, dtype=dtype),
        *([] if axis is None else [_arg(op == "max", x, axis, shape=shape)]),
    ]


def _variance(
    x: Node,
    axes: Any = None,
    unbiased: bool = True,
    keep: bool = False,
    *,
    shape: Shape,
    correction: Any = None,
    keepdim: bool = False,
) -> Node:
    mean, _, variance = layers.moments(x, axes or None)
    count = constant(x.size // mean.size, x.dtype)
    return reshape(
        variance * (count / a.relu(count - (unbiased if correction is None else correction))), shape
    )


def _sort(
    x: Node, axis: int = -1, descending: bool = False, *, dim: int | None = None, stable: Any = None
) -> Any:
    axis = axis if dim is None else dim
    return a.top(x, axis, x.shape[axis], largest=descending)


def _addmm(bias: Node, x: Node, y: Node, *, beta: float = 1, alpha: float = 1) -> Node:
    return plus(matmul(x, y) * alpha, bias * beta if beta else None)


def _attention(
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Node:
    if dropout:
        raise Unsupported("its results are random, so they could not be checked")
    factor = 1 / a.sqrt(constant(query.shape[-1], query.dtype)) if scale is None else scale
    scores = layers.per_head(query, swapped(key)) * factor
    if is_causal:
        scores = where(arange(key.shape[-2]) <= arange(query.shape[-2], 1), scores, -math.inf)
    if mask is None:
        return layers.per_head(layers.softmax(scores, -1), value)
    bias = (
        where(mask, constant(0, scores.dtype), -math.inf)
        if mask.dtype == "bool"
        else cast(mask, scores.dtype)
    )
    is_blind = a.equal(a.reduced("max", bias, [-1]), -math.inf)  # Such a row gives zeros.
    return where(is_blind, 0, layers.per_head(layers.softmax(scores + bias, -1), value))


def _each(values: Numbers | int, count: int) -> list[int]:
    given = [values] if isinstance(values, int) else list(values)
    return given * count if len(given) == 1 else given


def _windows(count: int, taps: Any, strides: Any = (), padding: Any = 0, dilation: Any = 1) -> list[w.Window]:
    columns = (_each(each, count) for each in (taps, strides or taps, dilation, padding, padding))
    return list(map(w.Window, *columns))


def _convolution(
    x: Node,
    weights: Node,
    bias: Node | None,
    strides: Numbers,
    padding: Numbers,
    dilation: Numbers,
    is_transposed: bool,
    extra: Numbers,
    groups: int,
) -> Node:
    windows = _windows(x.rank - 2, weights.shape[2:], strides, padding, dilation)
    if is_transposed:
        pairs = zip(windows, _each(extra, len(windows)), strict=True)
        windows = [w.Window(n.taps, n.stride, n.dilation, n.before, n.after - more) for n, more in pairs]
    sums = (w.transposed_convolution if is_transposed else w.convolution)(x, weights, windows, groups)
    return plus(sums, layers.per_channel(bias, x))


def _max_pool(count: int, x: Node, *given: Any) -> list[Node]:
    windows, ceil_mode = _windows(count, *given[:4]), any(given[4:])
    pairs = zip(w.max_pool_places(x, windows, ceil_mode), range(x.rank - count, x.rank), strict=True)
    flat = reduce(operator.add, (each * math.prod(x.shape[axis + 1 :]) for each, axis in pairs))
    return [w.pool("max", x, windows, ceil_mode), flat]


def _average_pool(
    count: int,
    x: Node,
    taps: Any,
    strides: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: Any = None,
) -> Node:
    windows = _windows(count, taps, strides, padding)
    return (
        w.pool("sum", x, windows, ceil_mode) / divisor
        if divisor
        else w.average_pool(x, windows, ceil_mode, counts_padding)
    )


def _batch_statistics(x: Node, scale: Node | None, bias: Node | None, *rest: Any) -> list[Node]:
    """Without running statistics, the batch's own serve."""
    if isinstance(rest[0], Node) and not rest[2]:
        return [layers.batch_norm(x, scale, bias, rest[0], rest[1], rest[-1])]
    mean, _, variance = layers.moments(x, [0, *range(2, x.rank)])
    return [layers.batch_norm(x, scale, bias, mean, variance, rest[-1])]


def _upsample(mode: str, x: Node, _: Any, *rest: Any, shape: Shape) -> Node:
    """`rest` is align_corners, unless the mode is a nearest one, and then the scale factors in any form."""
    is_aligned, given = (False, rest) if "nearest" in mode else (rest[0], rest[1:])
    factors = given[0] if given and isinstance(given[0], Sequence) else [*given, None, None, None]
    for axis, (old, new, factor) in enumerate(zip(x.shape[2:], shape[2:], factors, strict=False), 2):
        kind = x.dtype if x.is_float else "float32"
        at, step = (
            cast(arange(new), kind),
            constant(1 / factor, kind) if factor else constant(old, kind) / new,
        )
        if "nearest" in mode:
            x = m.take(x, cast((at + 0.5 * ("exact" in mode)) * step, "int64"), axis) if old != new else x
            continue
        places = (
            at * (constant(old - 1, kind) / larger(new - 1, 1)) if is_aligned else (at + 0.5) * step - 0.5
        )
        if mode.endswith("smooth"):
            ratio = number(step)
            if ratio is None or is_aligned:
                raise Unsupported("its antialiasing needs fixed sizes, and corners that are not aligned")
            taps = resampling.taps_at(places, mode.split()[0], -0.5, max(ratio, 1))
            taps = resampling.normalised(
                [(n, where(resampling.is_inside(n, old), weight, 0)) for n, weight in taps]
            )
        else:
            taps = resampling.taps_at(places, mode)
        x = resampling.resampled(cast(x, kind), axis, taps) if old != new else x
    return x


def _grid_sample(x: Node, grid: Node, mode: int, padding: int, is_aligned: bool) -> Node:
    names = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return resampling.grid_sample(x, grid, *names, is_aligned)


def _distances(x: Node, y: Node, p: float, _: Any = None) -> Node:
    gaps = a.absolute(m.unsqueeze(x, -2) - m.unsqueeze(y, -3))
    if p in (0, math.inf):
        return a.reduced("max" if p else "sum", gaps if p else cast(gaps > 0, x.dtype), [-1], keepdims=False)
    return a.power(
        a.reduced("sum", a.power(gaps, constant(p, x.dtype)), [-1], keepdims=False), constant(1 / p, x.dtype)
    )


CONTRACTIONS: Table = {
    **dict.fromkeys(("mm", "bmm", "matmul"), matmul),
    "addmm": _addmm,
    "linear": lambda x, weights, bias=None: plus(
        matmul(x, swapped(weights) if weights.rank > 1 else weights), bias
    ),
    "convolution": _convolution,
    "scaled_dot_product_attention": _attention,
}
COMPUTING: Table = {
    **CONTRACTIONS,
    **{name: partial(_reduction, name) for name in ("sum", "mean", "prod")},
    **{f"a{name}": partial(_reduction, name) for name in ("max", "min")},
    **{name: partial(_extreme, name) for name in ("max", "min")},
    **{
        f"cum{n}": lambda x, axis, *, dtype, op=f"cum{n}": a.scanned(op, cast(x, dtype), axis)
        for n in ("sum", "prod")
    },
    **{f"max_pool{n}d_with_indices": partial(_max_pool, n) for n in (2, 3)},
    **{f"avg_pool{n}d": partial(_average_pool, n) for n in (1, 2, 3)},
    **dict.fromkeys(
        ("adaptive_avg_pool1d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d"), w.adaptive_average_pool
    ),
    **{f"upsample_nearest{n}d": partial(_upsample, "nearest") for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": partial(_upsample, "nearest exact") for n in (1, 2, 3)},
    **{f"upsample_{n}": partial(_upsample, "linear") for n in ("linear1d", "bilinear2d", "trilinear3d")},
    **dict.fromkeys(("grid_sampler_2d", "grid_sampler_3d"), _grid_sample),
    **{f"_upsample_bi{n}2d_aa": partial(_upsample, f"{n} smooth") for n in ("linear", "cubic")},
    "upsample_bicubic2d": partial(_upsample, "cubic"),
    "any": lambda x, axes=None, keepdim=False: _reduction("max", x, axes, keepdim, dtype="bool"),
    "argmax": partial(_arg, True),
    "argmin": partial(_arg, False),
    "var": _variance,
    "sort": _sort,
    "topk": lambda x, k, axis=-1, largest=True, _=True: a.top(x, axis, k, largest=largest),
    "isnan": lambda x: a.isnan(x) if x.is_float else a.isinf(x),
    "isinf": a.isinf,
    "_softmax": lambda x, axis, _: layers.softmax(x, axis),
    "_log_softmax": lambda x, axis, _: layers.log_softmax(x, axis),
    "native_layer_norm": lambda x, last, *given: layers.layer_norm(x, -len(last), *given),
    "native_group_norm": lambda x, scale, bias, *rest: [layers.group_norm(x, rest[3], scale, bias, rest[4])],
    "_native_batch_norm_legit_no_training": lambda x, *given: _batch_statistics(
        x, *given[:4], False, given[5]
    ),
    "_native_batch_norm_legit": _batch_statistics,
    "_cdist_forward": _distances,
}
