"""Convolutions and pools."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from tunefarm.ir.graph import Node, arange, broadcast, constant, reshape, transpose
from tunefarm.ir.operators import windows as w
from tunefarm.ir.operators.arithmetic import absolute, power, reduced
from tunefarm.ir.operators.faults import Faults
from tunefarm.ir.operators.layers import per_channel, plus
from tunefarm.ir.operators.moving import full, move_axis, padded, reshaped, scatter
from tunefarm.ir.operators.windows import Window
from tunefarm.ir.sizes import Extent, ceiling, larger
from tunefarm.models.onnx_operators.table import converts, extents, integers

Numbers = Sequence[int]


def windows_of(
    sizes: Sequence[Extent],
    taps: Sequence[Extent],
    *,
    strides: Numbers = (),
    dilations: Numbers = (),
    pads: Numbers = (),
    auto_pad: str = "NOTSET",
    kernel_shape: Numbers = (),
) -> list[Window]:
    found, count = [], len(sizes)
    for n, (extent, length) in enumerate(zip(sizes, integers(kernel_shape or taps, "window"), strict=True)):
        window = Window(length, strides[n] if strides else 1, dilations[n] if dilations else 1)
        if auto_pad.startswith("SAME"):
            total = (ceiling(extent, window.stride) - 1) * window.stride + window.span - extent
            window = _with_padding(window, larger(total, 0), auto_pad)
        elif pads and auto_pad != "VALID":
            window = replace(window, before=pads[n], after=pads[count + n])
        found.append(window)
    return found


def _with_padding(window: Window, total: Extent, auto_pad: str) -> Window:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return replace(window, before=before, after=total - before)


@converts("Conv")
def convolution(x: Node, weights: Node, bias: Node | None = None, *, group: int = 1, **window: Any) -> Node:
    windows = windows_of(x.shape[2:], weights.shape[2:], **window)
    return plus(w.convolution(x, weights, windows, group), per_channel(bias, x))


@converts("ConvTranspose")
def _transposed(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    group: int = 1,
    auto_pad: str = "NOTSET",
    output_padding: Numbers = (),
    output_shape: Numbers = (),
    **window: Any,
) -> Node:
    windows = windows_of(x.shape[2:], weights.shape[2:], **window)
    for n, (each, extent) in enumerate(zip(windows, x.shape[2:], strict=True)):
        extra = output_padding[n] if output_padding else 0
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[n - len(windows)] if output_shape else extent * each.stride
            total = (extent - 1) * each.stride + extra + each.span - wanted
            each = _with_padding(each, larger(total, 0), auto_pad)
            each = replace(each, after=total - each.before) if output_shape else each
        windows[n] = replace(each, after=each.after - extra)
    return plus(w.transposed_convolution(x, weights, windows, group), per_channel(bias, x))


def _flat(places: Sequence[Node], shape: Sequence[Extent]) -> Node:
    return reduce(Node.__add__, (each * math.prod(shape[n + 1 :]) for n, each in enumerate(places)))


@converts("MaxPool")
def _max_pool(
    x: Node, *, outputs: int, ceil_mode: int = 0, storage_order: int = 0, **window: Any
) -> list[Node]:
    windows = windows_of(x.shape[2:], (), **window)
    greatest = w.pool("max", x, windows, bool(ceil_mode))
    if outputs == 1:
        return [greatest]
    order = -1 if storage_order else 1
    outer = [arange(extent, x.rank - 1 - n) for n, extent in enumerate(x.shape[:2])]
    inner = w.max_pool_places(x, windows, bool(ceil_mode))[::order]
    return [greatest, _flat(outer + inner, x.shape[:2] + x.shape[2:][::order])]


@converts("AveragePool")
def average_pool(x: Node, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any) -> Node:
    return w.average_pool(x, windows_of(x.shape[2:], (), **window), bool(ceil_mode), bool(count_include_pad))


@converts("LpPool", "GlobalLpPool")
def _lp_pool(x: Node, *, p: float = 2, ceil_mode: int = 0, **window: Any) -> Node:
    powers = power(absolute(x), constant(p, x.dtype))
    sums = w.pool("sum", powers, windows_of(x.shape[2:], x.shape[2:], **window), bool(ceil_mode))
    return power(sums, constant(1 / p, x.dtype))


def global_pool(op: str, x: Node) -> Node:
    return reduced(op, x, range(2, x.rank))


converts("GlobalAveragePool")(partial(global_pool, "mean"))
converts("GlobalMaxPool")(partial(global_pool, "max"))


@converts("MaxUnpool")
def _max_unpool(x: Node, indices: Node, shape: Node | None = None, *, faults: Faults, **window: Any) -> Node:
    pairs = zip(windows_of(x.shape[2:], (), **window), x.shape[2:], strict=True)
    own = [*x.shape[:2], *((n - 1) * each.stride + each.span - each.before - each.after for each, n in pairs)]
    wanted = extents(shape) if shape else own
    places = faults.index(indices, size := math.prod(wanted), from_end=False)
    return reshape(scatter(full([size], 0, x.dtype), [places], x), wanted)


@converts("Col2Im")
def _col2im(x: Node, image: Node, block: Node, **window: Any) -> Node:
    sizes = extents(image)
    windows = windows_of(sizes, extents(block), **window)
    whole = [extent + each.before + each.after for each, extent in zip(windows, sizes, strict=True)]
    count, places = len(windows), []
    for n, (each, extent) in enumerate(zip(windows, sizes, strict=True)):
        taps, steps = arange(each.taps, 2 * count - 1 - n), arange(each.count(extent), count - 1 - n)
        places.append(taps * each.dilation + steps * each.stride)
    flat = _flat(places, whole)
    columns = transpose(reshaped(x, x.shape[0], -1, flat.size), (2, 0, 1))
    zeros = broadcast(constant(0, x.dtype), (math.prod(whole), *columns.shape[1:]))
    sums = move_axis(scatter(zeros, [reshaped(flat, -1)], columns, "add"), 0, -1)
    crops = [(0, 0), (0, 0), *((-each.before, -each.after) for each in windows)]
    return padded(reshape(sums, (*sums.shape[:2], *whole)), crops)
