"""Convolutions and pools, on tensors of [batch, channels, *places]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from tunefarm.ir.graph import Node, Unsupported, arange, cast, made, require_equal, reshape, transpose, where
from tunefarm.ir.operators.arithmetic import arg_extreme, reduced, through_keys
from tunefarm.ir.operators.moving import (
    concat,
    flipped,
    full,
    gather,
    move_axis,
    narrowed,
    padded,
    replaced,
    squeeze,
    take,
    unsqueeze,
)
from tunefarm.ir.sizes import Extent, ceiling, larger, most

_WHOLE = [(0, 0)] * 2  # The batch and the channels are never padded.


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: Extent = 0
    after: Extent = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def count(self, extent: Extent, ceil_mode: bool = False) -> Extent:
        """With `ceil_mode`, the last window may overhang, if it starts before the padding at the end."""
        room = extent + self.before + self.after - self.span
        if ceil_mode:
            room += min(self.stride - 1, self.span - 1 - most(self.after))
        if most(room) < 0:
            raise Unsupported(f"its window of {self.span} is larger than the padded extent of {extent}")
        return room // self.stride + 1

    def places(self, count: Extent) -> Node:
        """For each window and tap, the index that it reads, which may lie in the padding."""
        return arange(count, 1) * self.stride + (arange(self.taps) * self.dilation - self.before)


def convolution(x: Node, weights: Node, windows: Sequence[Window], groups: int) -> Node:
    """The weights are [filters, channels of a group, *taps]."""
    if not 1 <= len(windows) <= 3:
        raise Unsupported(f"it convolves along {len(windows)} axes, and the most is 3")
    require_equal(x.shape[1], weights.shape[1] * groups)
    shape = (x.shape[0], weights.shape[0], *map(Window.count, windows, x.shape[2:]))
    widths = [(each.before, each.after) for each in windows]
    if not all(isinstance(n, int) and n >= 0 for pair in widths for n in pair):
        x, widths = padded(x, _WHOLE + widths), [(0, 0)] * len(windows)
    return made(
        f"nn.conv{len(windows)}d",
        (x, weights),
        shape,
        strides=tuple(each.stride for each in windows),
        dilation=tuple(each.dilation for each in windows),
        padding=tuple(widths),
        groups=groups,
        channels_last=False,
    )


def transposed_convolution(x: Node, weights: Node, windows: Sequence[Window], groups: int) -> Node:
    """The weights are [channels, filters of a group, *taps]. A window's padding is cropped from the result.

    The outputs that lie a stride apart form a phase, which is a dense convolution with every stride-th tap.
    Phases with as many taps share one convolution. No weight is padded with zeros, which would spread a NaN.
    """
    spatial = len(windows)
    counts = [
        (n - 1) * w.stride + w.span - w.before - w.after for n, w in zip(x.shape[2:], windows, strict=True)
    ]
    windows = list(windows)
    for n, each in enumerate(windows):
        if each.dilation > 1 and each.stride > 1:
            x = _spread(x, 2 + n, each.stride)
            windows[n] = Window(each.taps, 1, each.dilation, each.before)
    firsts = [each.before // each.stride for each in windows]
    ends = [ceiling(each.before + count, each.stride) for each, count in zip(windows, counts, strict=True)]
    depth, filters = weights.shape[0] // groups, weights.shape[1]

    def phases(taps: Node, dense: list[Window]) -> Node:
        """Gives [batch, *steps, groups, *phases, filters], from taps of [groups, *phases, filters, depth,
        *taps].
        """
        n = len(dense)
        if n == spatial:
            outer = taps.shape[: spatial + 2]
            if taps.size == 0:
                return full(
                    (x.shape[0], *(b - a for a, b in zip(firsts, ends, strict=True)), *outer), 0, x.dtype
                )
            bank = reshape(taps, (math.prod(outer), *taps.shape[spatial + 2 :]))
            sums = move_axis(convolution(x, bank, dense, groups), 1, -1)
            return reshape(sums, (*sums.shape[:-1], *outer))
        window, axis, parts = windows[n], 3 + 2 * n, []
        short, long_phases = divmod(window.taps, window.stride)
        for first, count, length in (
            (0, long_phases, short + 1),
            (long_phases, window.stride - long_phases, short),
        ):
            if count:
                chosen = arange(count, 1) + first + flipped(arange(length), 0) * window.stride
                before, after = (length - 1) * window.dilation - firsts[n], ends[n] - x.shape[2 + n]
                own = move_axis(_taken(taps, chosen, axis), axis, 1 + n)
                parts.append(phases(own, [*dense, Window(length, 1, window.dilation, before, after)]))
        return concat(parts, spatial + 2 + n)

    grouped = move_axis(reshape(weights, (groups, depth, *weights.shape[1:])), 2, 1)
    order = [
        0,
        *(axis for n in range(spatial) for axis in (1 + n, spatial + 2 + n)),
        spatial + 1,
        2 * spatial + 2,
    ]
    lengths = [(end - first) * w.stride for first, end, w in zip(firsts, ends, windows, strict=True)]
    y = reshape(transpose(phases(grouped, []), order), (x.shape[0], *lengths, groups * filters))
    for n, (each, count) in enumerate(zip(windows, counts, strict=True)):
        y = narrowed(y, 1 + n, each.before % each.stride, count)
    return move_axis(y, -1, 1)


def _taken(weights: Node, index: Node, axis: int) -> Node:
    """Constant weights stay constant, and so can be packed."""
    is_narrow = weights.op == "widen"
    return take(cast(weights.inputs[0], weights.dtype) if is_narrow else weights, index, axis)


def _spread(x: Node, axis: int, step: int) -> Node:
    """With `step - 1` zeros after each element."""
    widths = replaced([(0, 0)] * (x.rank + 1), axis + 1, (0, step - 1))
    return reshape(padded(unsqueeze(x, axis + 1), widths), replaced(x.shape, axis, x.shape[axis] * step))


def pool(op: str, x: Node, windows: Sequence[Window], ceil_mode: bool = False) -> Node:
    """The "sum" or the "max" of each window, over the last axes."""
    every = [*[Window(1)] * (x.rank - len(windows)), *windows]
    shape = [each.count(extent, ceil_mode) for each, extent in zip(every, x.shape, strict=True)]
    widths = [
        (each.before, larger((count - 1) * each.stride + each.span - each.before - extent, 0))
        for each, extent, count in zip(every, x.shape, shape, strict=True)
    ]

    def plain(x: Node) -> Node:
        whole = padded(x, widths, value=int(np.iinfo(x.dtype).min) if op == "max" else 0)
        slides = tuple((each.taps, each.stride, each.dilation) for each in every)
        return made("pool", (whole,), shape, reduction=op, slides=slides)

    return through_keys(x, plain) if op == "max" else plain(x)


def average_pool(x: Node, windows: Sequence[Window], ceil_mode: bool, counts_padding: bool) -> Node:
    sums, counts = pool("sum", x, windows, ceil_mode), []
    for axis, each in enumerate(windows, x.rank - len(windows)):
        low, high = (-each.before, each.after) if counts_padding else (0, 0)
        places = each.places(sums.shape[axis])
        inside = cast((places >= low) & (places < x.shape[axis] + high), x.dtype)
        counts.append(reshape(reduced("sum", inside, [1]), (sums.shape[axis], *[1] * (x.rank - 1 - axis))))
    return sums / reduce(Node.__mul__, counts)


def max_pool_places(x: Node, windows: Sequence[Window], ceil_mode: bool) -> list[Node]:
    """For each pooled axis, the index of each window's first greatest element."""
    spatial, patches = len(windows), x
    first = x.rank - spatial
    tables = [w.places(w.count(n, ceil_mode)) for w, n in zip(windows, x.shape[first:], strict=True)]
    for n, each in enumerate(windows):  # A tap in the padding reads the nearest one that is not.
        beyond = (
            where(tables[n] < 0, -tables[n], 0),
            where(tables[n] >= x.shape[first + n], tables[n] + 1 - x.shape[first + n], 0),
        )
        steps = [(part + (each.dilation - 1)) / each.dilation * each.dilation for part in beyond]
        tables[n] = tables[n] + steps[0] - steps[1]
        patches = move_axis(take(patches, tables[n], first + n), first + n + 1, -1)
    best = squeeze(
        arg_extreme(
            reshape(patches, (*patches.shape[: x.rank], math.prod(patches.shape[x.rank :]))), -1, largest=True
        ),
        -1,
    )
    places = []
    for n, each in enumerate(windows):
        later = best / math.prod(window.taps for window in windows[n + 1 :])
        tap = later - later / each.taps * each.taps
        places.append(gather(tables[n], arange(best.shape[first + n], spatial - 1 - n), tap))
    return places


def adaptive_average_pool(x: Node, counts: Sequence[Extent]) -> Node:
    """Over the last axes, to these extents."""
    pairs = list(enumerate(counts, x.rank - len(counts)))
    x = reduced("mean", x, [axis for axis, count in pairs if count == 1])
    for axis, count in pairs:
        extent = x.shape[axis]
        if extent != count:
            start, end = (
                arange(count, 1) * extent / count,
                ((arange(count, 1) + 1) * extent + (count - 1)) / count,
            )
            places = start + arange(extent // count + (0 if extent % count == 0 else 2))
            trailing = [1] * (x.rank - 1 - axis)
            terms = where(reshape(places < end, (*places.shape, *trailing)), take(x, places, axis), 0)
            x = reduced("sum", terms, [axis + 1], False) / cast(
                reshape(end - start, (count, *trailing)), x.dtype
            )
    return x
