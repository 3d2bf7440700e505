"""A converter for each of PyTorch's core operators, and for a few that their decomposition would slow down.

A converter takes the operator's arguments. It is also given those of `faults`, `dtype` and `shape` (of the
result) and `source` (the operator's node) that it names as keywords.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from tunefarm.ir.graph import (
    Node,
    Shape,
    Unsupported,
    arange,
    broadcast,
    cast,
    common_shape,
    constant,
    elementwise,
    made,
    number,
    reshape,
    transpose,
    where,
)
from tunefarm.ir.operators import arithmetic as a
from tunefarm.ir.operators import layers, resampling
from tunefarm.ir.operators import moving as m
from tunefarm.ir.operators import windows as w
from tunefarm.ir.operators.faults import Faults
from tunefarm.ir.operators.layers import matmul, plus, swapped
from tunefarm.ir.sizes import Extent, larger, most

Table = dict[str, Callable[..., Any]]
Numbers = Sequence[int]


def _quotient(x: Node, y: Node, *, faults: Faults, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor" and x.is_float:  # As Python has it, so that x = y * quotient + remainder.
        exact = elementwise("round", (x - a.with_sign_of_divisor(elementwise("fmod", x, y), y)) / y)
        return where(a.equal(y, 0), x / y, exact)
    quotient = faults.divided("floor_divide" if rounding_mode == "floor" else "divide", x, y)
    return elementwise("trunc", quotient) if rounding_mode == "trunc" else quotient


def _power(x: Node, y: Node) -> Node:
    return a.sqrt(x) if number(y) == 0.5 else 1 / a.sqrt(x) if number(y) == -0.5 else a.power(x, y)


def _atan2(y: Node, x: Node) -> Node:
    ratio = where(
        a.equal(y, 0) & ~a.isnan(x), y, where(a.isinf(x) & a.isinf(y), a.sign(y) * a.sign(x), y / x)
    )
    turn = where((y < 0) | (1 / y < 0), constant(-math.pi, x.dtype), math.pi)
    return elementwise("atan", ratio) + where((x < 0) | (1 / x < 0), turn, 0)


def _round(x: Node, *, decimals: int = 0) -> Node:
    return elementwise("round", x * 10**decimals) / 10**decimals


def _softplus(x: Node, beta: Any = 1, threshold: Any = 20) -> Node:
    return where(x * beta > threshold, x, a.softplus(x * beta) / beta)


_AS_NAMED = (
    "abs sqrt exp log log1p erf sigmoid tanh sin cos tan sinh cosh asin acos atan asinh acosh atanh floor"
)
_AS_NAMED += " ceil trunc maximum minimum bitwise_and bitwise_or bitwise_xor bitwise_not"
COMPARISONS: Table = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": a.equal,
    "ne": lambda x, y: ~a.equal(x, y),
}
POINTWISE: Table = {
    **COMPARISONS,
    **{name: partial(elementwise, name) for name in _AS_NAMED.split()},
    **{f"logical_{name}": partial(elementwise, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), partial(elementwise, "left_shift")),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), partial(elementwise, "right_shift")),
    **dict.fromkeys(("clamp", "hardtanh"), lambda x, low=None, high=None: a.clip(x, low, high)),
    "hardtanh": lambda x, low=-1, high=1: a.clip(x, low, high),
    "add": lambda x, y, *, alpha=1: x + y * alpha,
    "sub": lambda x, y, *, alpha=1: x - y * alpha,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _quotient,
    "fmod": lambda x, y, *, faults: faults.divided("fmod", x, y),
    "remainder": lambda x, y, *, faults: a.with_sign_of_divisor(faults.divided("fmod", x, y), y),
    "pow": _power,
    "atan2": _atan2,
    "round": _round,
    "where": where,
    "sign": lambda x: cast(x > 0, x.dtype) - cast(x < 0, x.dtype),
    "rsqrt": lambda x: 1 / a.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "expm1": a.expm1,
    "exp2": lambda x: a.power(constant(2, x.dtype), x),
    "log2": lambda x: a.log(x) / math.log(2),
    "log10": lambda x: a.log(x) / math.log(10),
    "erfc": lambda x: 1 - a.erf(x),
    "relu": a.relu,
    "leaky_relu": lambda x, slope=0.01: a.leaky_relu(x, slope),
    "elu": a.elu,
    "gelu": a.gelu,
    "silu": lambda x: x * a.sigmoid(x),
    "softplus": _softplus,
}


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
    return plus(matmul(x, y) * alpha, cast(bias, bias.dtype) * beta if beta else None)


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
    is_aligned, factors = (False, rest) if "nearest" in mode else (rest[0], rest[1:])
    factors = factors[0] if factors and isinstance(factors[0], Sequence) else [*factors, None, None, None]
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
        x = resampling.resampled(cast(x, kind), axis, resampling.taps_at(places, mode)) if old != new else x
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
    "_native_batch_norm_legit_no_training": lambda x, *given: [layers.batch_norm(x, *given[:4], given[5])],
    "_native_batch_norm_legit": _batch_statistics,
    "_cdist_forward": _distances,
}


def _slice(
    x: Node, axis: int = 0, start: Extent | None = None, end: Extent | None = None, step: int = 1
) -> Node:
    return m.sliced(x, axis, 0 if start is None else start, x.shape[axis] if end is None else end, step)


def _slice_scatter(
    x: Node, new: Node, axis: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Node:
    extent = x.shape[axis]
    first, count = m.slice_bounds(extent, 0 if start is None else start, extent if end is None else end, step)
    new = cast(new, x.dtype)
    if step == 1:
        return m.concat(
            [m.narrowed(x, axis, 0, first), new, m.narrowed(x, axis, first + count, extent - first - count)],
            axis,
        )
    return m.move_axis(
        m.scatter(m.move_axis(x, axis, 0), [arange(count) * step + first], m.move_axis(new, axis, 0)), 0, axis
    )


def _from_start(x: Node, axis: int, index: Extent) -> Extent:
    return index + x.shape[axis] if most(index) < 0 else index


def _advanced(x: Node, indices: Sequence[Node | None], faults: Faults) -> tuple[list[int], list[Node], int]:
    """An order of the axes that has the indexed ones first, their indices, and where PyTorch puts those."""
    given: list[Node | None] = []
    for each in indices:
        if each and each.dtype in ("bool", "uint8"):
            if not each.is_constant:
                raise Unsupported("it selects by a mask, so the shape of its result depends on data")
            given += map(constant, each.data.nonzero())
        else:
            given.append(each)
    axes = [axis for axis, each in enumerate(given) if each]
    checked = [faults.index(each, x.shape[axis]) for axis, each in enumerate(given) if each]
    is_adjacent = axes[-1] - axes[0] + 1 == len(axes)
    return [*axes, *(axis for axis in range(x.rank) if axis not in axes)], checked, axes[0] * is_adjacent


def _index(x: Node, indices: Sequence[Node | None], *, faults: Faults) -> Node:
    order, checked, place = _advanced(x, indices, faults)
    if len(checked) == 1:
        return m.take(x, checked[0], order[0])
    y, count = m.gather(transpose(x, order), *checked), max(each.rank for each in checked)
    return transpose(y, [*range(count, count + place), *range(count), *range(count + place, y.rank)])


def _index_put(
    x: Node, indices: Sequence[Node | None], new: Node, accumulate: bool = False, *, faults: Faults
) -> Node:
    new, (*before, mask) = cast(new, x.dtype), indices
    if mask and mask.dtype == "bool" and not any(before) and new.size == 1:
        chosen = reshape(mask, mask.shape + (1,) * (x.rank - len(before) - mask.rank))
        return where(chosen, x + reshape(new, ()) if accumulate else reshape(new, ()), x)
    order, checked, place = _advanced(x, indices, faults)
    table, rows = transpose(x, order), common_shape(*(each.shape for each in checked))
    rest, count = table.shape[len(checked) :], len(rows)
    new = broadcast(
        reshape(new, new.shape[max(new.rank - count - len(rest), 0) :]), (*rest[:place], *rows, *rest[place:])
    )
    new = transpose(new, [*range(place, place + count), *range(place), *range(place + count, new.rank)])
    return transpose(
        m.scatter(table, checked, new, "add" * accumulate), [order.index(n) for n in range(x.rank)]
    )


def _scatter(
    x: Node,
    axis: int,
    index: Node,
    new: Any,
    how: str = "",
    *,
    faults: Faults,
    reduce: str = "",
    include_self: bool = True,
) -> Node:
    """Its forms are scatter, scatter_add and scatter_reduce."""
    places = m.places_along(faults.index(index, x.shape[axis], from_end=False), axis)
    for n, extent in enumerate(index.shape if isinstance(new, Node) else ()):
        new = m.narrowed(new, n, 0, extent)
    new, how = m.full(index.shape, new, x.dtype), how or reduce
    op = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}.get(how, how)
    if not include_self:
        x = m.scatter(x, places, new if op.endswith("imum") else constant(op == "multiply", x.dtype))
    joined = m.scatter(x, places, new, op)
    if how != "mean":
        return joined
    counts = m.scatter(m.full(x.shape, include_self, x.dtype), places, constant(1, x.dtype), "add")
    return elementwise("divide" if x.is_float else "floor_divide", joined, a.maximum(counts, 1))


def _select_rows(x: Node, axis: int, index: Node, *, faults: Faults, shape: Shape) -> Node:
    return reshape(m.take(x, faults.index(index, x.shape[axis], from_end=False), axis), shape)


def _masked_scatter(x: Node, mask: Node, values: Node, *, faults: Faults) -> Node:
    is_taken = m.reshaped(broadcast(mask, x.shape), -1)
    places = where(is_taken, a.scanned("cumsum", cast(is_taken, "int64"), 0) - 1, 0)
    taken = m.take(m.reshaped(values, -1), faults.index(places, values.size, from_end=False), 0)
    return where(mask, reshape(taken, x.shape), x)


def _pad(mode: str, x: Node, sides: Sequence[Extent], value: Any = 0) -> Node:
    widths = list(zip(sides[::2], sides[1::2], strict=True))[::-1]
    return m.padded(x, [*[(0, 0)] * (x.rank - len(widths)), *widths], mode, value)


def _diagonal(x: Node, offset: int = 0, first: int = 0, second: int = 1, *, shape: Shape) -> Node:
    order = [m.axis_of(first, x.rank), m.axis_of(second, x.rank)]
    places, table = arange(shape[-1]), transpose(x, order + [n for n in range(x.rank) if n not in order])
    return m.move_axis(m.gather(table, places + max(-offset, 0), places + max(offset, 0)), 0, -1)


def _as_strided(x: Node, shape: Shape, strides: Shape, offset: Any = None, *, source: Any) -> Node:
    stored = source.args[0].meta["val"]
    order = sorted(range(x.rank), key=lambda axis: -stored.stride(axis))
    if not stored.permute(order).is_contiguous() or stored.storage_offset():
        raise Unsupported("it reads the memory of a tensor that is not dense")
    terms = (arange(extent, len(shape) - 1 - n) * strides[n] for n, extent in enumerate(shape))
    return m.take(
        m.reshaped(transpose(x, order), -1), reduce(operator.add, terms, constant(offset or 0, "int64")), 0
    )


def _view(x: Node, _: Any = None, *, shape: Shape, dtype: str) -> Node:
    if x.dtype != dtype and x.shape != shape:
        raise Unsupported("it reads its input as a type of another size")
    return reshape(x, shape) if x.dtype == dtype else made("reinterpret", (x,), shape, dtype, dtype=dtype)


def _arange(*given: Any, shape: Shape, dtype: str) -> Node:
    start, _, step, *_ = (0, *given, 1) if len(given) == 1 else (*given, 1)
    kind = "float64" if "float" in dtype or isinstance(start, float) or isinstance(step, float) else "int64"
    return cast(arange(shape[0]), kind) * step + start


def _filled(place: int | None, *given: Any, shape: Shape, dtype: str) -> Node:
    return m.full(shape, 0 if place is None else given[place], dtype)


MOVING: Table = {
    **dict.fromkeys(
        ("alias", "clone", "detach", "lift_fresh_copy", "_to_copy", "convert_element_type"), lambda x, *_: x
    ),
    **dict.fromkeys(("view", "_unsafe_view", "squeeze", "unsqueeze"), _view),
    **dict.fromkeys(("empty", "empty_strided", "empty_permuted"), partial(_filled, None)),
    **dict.fromkeys(("full", "full_like", "fill"), partial(_filled, 1)),
    **dict.fromkeys(("scatter", "scatter_reduce"), _scatter),
    **{f"reflection_pad{n}d": partial(_pad, "reflect") for n in (1, 2, 3)},
    **{f"replication_pad{n}d": partial(_pad, "edge") for n in (1, 2, 3)},
    "constant_pad_nd": partial(_pad, "constant"),
    "scalar_tensor": partial(_filled, 0),
    "arange": _arange,
    "expand": lambda x, _, *, shape: broadcast(x, shape),
    "copy": lambda x, new, *_: broadcast(reshape(new, new.shape[max(new.rank - x.rank, 0) :]), x.shape),
    "permute": lambda x, axes: transpose(x, [m.axis_of(each, x.rank) for each in axes]),
    "flip": lambda x, axes: reduce(m.flipped, axes, x),
    "repeat": m.tiled,
    "cat": lambda parts, axis=0, *, dtype: m.concat([cast(each, dtype) for each in parts], axis),
    "split_with_sizes": lambda x, sizes, axis=0: m.split(x, axis, sizes),
    "slice": _slice,
    "slice_scatter": _slice_scatter,
    "select": lambda x, axis, at: m.squeeze(m.narrowed(x, axis, _from_start(x, axis, at), 1), axis),
    "select_scatter": lambda x, new, axis, at: _slice_scatter(
        x, m.unsqueeze(new, axis), axis, at, _from_start(x, axis, at) + 1
    ),
    "diagonal": _diagonal,
    "as_strided": _as_strided,
    "index": _index,
    "index_put": _index_put,
    "index_select": _select_rows,
    "embedding": lambda x, index, *_, faults, shape: _select_rows(x, 0, index, faults=faults, shape=shape),
    "gather": lambda x, axis, index, *, faults: m.gather(
        x, *m.places_along(faults.index(index, x.shape[axis], from_end=False), axis)
    ),
    "scatter_add": lambda *given, faults: _scatter(*given, "sum", faults=faults),
    "masked_scatter": _masked_scatter,
}
