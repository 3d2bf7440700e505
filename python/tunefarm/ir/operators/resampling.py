"""Reading a tensor between its elements: nearest, linear and cubic interpolation."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce

from tunefarm.ir.graph import Node, Unsupported, arange, cast, elementwise, reshape, where
from tunefarm.ir.operators.arithmetic import absolute, clip, floor, relu
from tunefarm.ir.operators.moving import along, gather, move_axis, take, unsqueeze
from tunefarm.ir.sizes import Extent

Tap = tuple[Node, Node]  # Whole coordinates, as floats, and their weights.


def taps_at(places: Node, mode: str, cubic: float = -0.75, stretch: float = 1.0) -> list[Tap]:
    """A `stretch` above 1 widens the filter, against aliasing. The weights then do not sum to 1."""
    if mode not in ("linear", "cubic"):
        raise Unsupported(f"it has the mode {mode!r}")
    reach, base, taps = math.ceil((1 if mode == "linear" else 2) * stretch), floor(places), []
    for offset in range(1 - reach, reach + 1):
        t = absolute(places - base - offset) / stretch
        if mode == "linear":
            weight = relu(1 - t)
        else:
            outer = where(t < 2, (((t - 5) * t + 8) * t - 4) * cubic, 0)
            weight = where(t <= 1, (t * (cubic + 2) - (cubic + 3)) * t * t + 1, outer)
        taps.append((base + offset, weight))
    return taps


def is_inside(places: Node, extent: Extent) -> Node:
    return (places >= 0) & (places <= extent - 1)


def normalised(taps: Sequence[Tap]) -> list[Tap]:
    total = reduce(Node.__add__, (weight for _, weight in taps))
    return [(place, weight / total) for place, weight in taps]


def resampled(x: Node, axis: int, taps: Sequence[Tap]) -> Node:
    """Along one axis. A tap beyond an end reads that end."""
    terms = (
        take(x, cast(place, "int64"), axis) * along(cast(weight, x.dtype), axis, x.rank)
        for place, weight in taps
    )
    return reduce(Node.__add__, terms)


def sampled(x: Node, images: Node, taps: Sequence[Sequence[Tap]], *, zero_outside: bool) -> Node:
    """[*points, channels] of [batch, channels, *places], from each point's image and its taps."""
    pixels, terms = move_axis(x, 1, -1), []
    for corner in itertools.product(*taps):
        pairs = [(place, extent) for (place, _), extent in zip(corner, x.shape[2:], strict=True)]
        # NaN and huge coordinates have no integer.
        whole = [cast(where(place > 0, clip(place, None, extent), 0), "int64") for place, extent in pairs]
        value = gather(pixels, images, *whole)
        if zero_outside:
            value = where(unsqueeze(reduce(Node.__and__, itertools.starmap(is_inside, pairs)), -1), value, 0)
        terms.append(value * unsqueeze(reduce(Node.__mul__, (weight for _, weight in corner)), -1))
    return reduce(Node.__add__, terms)


def grid_sample(x: Node, grid: Node, mode: str, padding: str, align_corners: bool) -> Node:
    """`grid` is [batch, *points, axes], from -1 to 1, with the last axis first."""

    def brought_inside(places: Node, extent: Extent) -> Node:
        if padding == "reflection":
            low, span = (0.0, extent - 1) if align_corners else (-0.5, extent)
            turned = elementwise("fmod", absolute(places - low), 2 * span)
            places = where(turned > span, 2 * span - turned, turned) + low if span != 0 else places
        return places if padding == "zeros" else clip(places, 0, extent - 1)

    taps = []
    for n, extent in enumerate(x.shape[2:]):
        share = reshape(take(grid, arange(1) + (x.rank - 3 - n), -1), grid.shape[:-1]) + 1
        places = share / 2 * (extent - 1) if align_corners else (share * extent - 1) / 2
        if mode == "nearest":
            nearest = elementwise("round", brought_inside(places, extent))
            taps.append([(nearest, cast(arange(1) + 1, x.dtype))])
        elif mode == "linear":
            taps.append(taps_at(brought_inside(places, extent), mode))
        else:
            taps.append([(brought_inside(place, extent), weight) for place, weight in taps_at(places, mode)])
    images = arange(x.shape[0], grid.rank - 2)
    return move_axis(sampled(x, images, taps, zero_outside=padding == "zeros"), -1, 1)
