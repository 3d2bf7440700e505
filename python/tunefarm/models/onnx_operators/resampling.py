"""Operators that interpolate."""

import math
from typing import Any

import numpy as np

from tunefarm.ir.graph import Node, Unsupported, arange, cast, constant, reshape, where
from tunefarm.ir.operators import resampling as r
from tunefarm.ir.operators.arithmetic import clip, floor, maximum, reduced
from tunefarm.ir.operators.faults import Faults
from tunefarm.ir.operators.layers import matmul, per_channel, plus
from tunefarm.ir.operators.moving import along, axis_of, move_axis, reshaped, split, squeeze, take, unsqueeze
from tunefarm.ir.sizes import Extent, larger
from tunefarm.models.onnx_operators.table import MICROSOFT, converts, extents, filled, integers, known
from tunefarm.models.onnx_operators.windows import windows_of


def _real(value: Any) -> Node:
    """Coordinates are float32, as in onnxruntime, so that ties between neighbours fall the same way."""
    return constant(value, "float32")


def _source_places(
    mode: str, extent: Extent, count: Extent, scale: Node, region: tuple[float, float]
) -> Node:
    at, last = cast(arange(count), "float32"), _real(larger(count - 1, 1))
    match mode:
        case "asymmetric":
            return at / scale
        case "align_corners":
            return at * (extent - 1) / last
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "tf_crop_and_resize":
            share = where(_real(count) > 1, at * (region[1] - region[0]) / last + region[0], sum(region) / 2)
            return share * (extent - 1)
        case "pytorch_half_pixel":
            return where(_real(count) > 1, (at + 0.5) / scale - 0.5, at * 0)
        case "half_pixel_symmetric":
            return (1 - _real(count) / (scale * extent)) * extent / 2 + (at + 0.5) / scale - 0.5
        case "half_pixel":
            return (at + 0.5) / scale - 0.5
    raise Unsupported(f"it has the coordinate mode {mode!r}")


def _scaled(extent: Extent, scale: float) -> Extent:
    if isinstance(extent, int):
        return int(np.float32(extent) * np.float32(scale))
    top, bottom = float(scale).as_integer_ratio()
    return extent * top // bottom


def _targets(given: list[Extent], scales: Any, sizes: Node | None, policy: str) -> list[tuple[Extent, Node]]:
    """For each axis, its new extent and its scale."""
    if sizes is None or sizes.size == 0:
        return [
            (_scaled(n, each), _real(each)) for n, each in zip(given, known(scales, "scales"), strict=True)
        ]
    if policy == "stretch":
        return [(new, _real(new) / old) for new, old in zip(extents(sizes), given, strict=True)]
    ratios = np.divide(integers(sizes, "sizes"), fixed := integers(given, "input's shape"))
    scale = ratios.min() if policy == "not_larger" else ratios.max()
    return [(int(scale * each + 0.5), _real(scale)) for each in fixed]


@converts("Resize", "Upsample")
def _resize(
    x: Node,
    *given: Node | None,
    opset: int,
    scales: Any = None,
    mode: str = "nearest",
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
) -> Node:
    is_old, (roi, factors, sizes) = opset < 11 or len(given) < 2, filled(given, 3)
    coordinates = "asymmetric" if is_old else coordinate_transformation_mode
    named = [axis_of(each, x.rank) for each in axes or range(x.rank)]
    bounds = [0.0] * len(named) + [1.0] * len(named)
    bounds = known(roi, "region") if coordinates == "tf_crop_and_resize" and roi else bounds
    old = [x.shape[axis] for axis in named]
    targets = _targets(old, scales or roi if is_old else factors, sizes, keep_aspect_ratio_policy)
    y, outside = x if x.is_float or mode == "nearest" else cast(x, "float32"), constant(False)
    for n, (axis, extent, (count, scale)) in enumerate(zip(named, old, targets, strict=True)):
        region = bounds[n], bounds[len(named) + n]
        ratio = scale.data.item() if scale.is_constant else None
        if count == extent and region == (0, 1) and ratio in (1, None):
            continue
        places = _source_places(coordinates, extent, count, scale, region)
        if coordinates == "tf_crop_and_resize":
            outside |= along(~r.is_inside(places, extent), axis, x.rank)
        if mode == "nearest":
            rule = ("ceil" if (ratio or 1) < 1 else "floor") if is_old else nearest_mode
            y = take(y, cast(_nearest(places, rule), "int64"), axis)
            continue
        stretch = max(1 / known(scale, "scale")[0], 1) if antialias else 1
        taps = r.taps_at(places, mode.removeprefix("bi"), cubic_coeff_a, stretch)
        if exclude_outside:
            taps = [(place, where(r.is_inside(place, extent), weight, 0)) for place, weight in taps]
        y = r.resampled(y, axis, r.normalised(taps) if exclude_outside or antialias else taps)
    return cast(where(outside, extrapolation_value, y), x.dtype)


def _nearest(places: Node, rule: str) -> Node:
    shift = 0.5 if rule.startswith("round") else 0.0
    return floor(places + shift) if rule in ("floor", "round_prefer_ceil") else -floor(shift - places)


@converts("GridSample", f"{MICROSOFT}GridSample")
def _grid_sample(
    x: Node, grid: Node, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Node:
    return r.grid_sample(x, grid, mode.removeprefix("bi"), padding_mode, bool(align_corners))


@converts("RoiAlign")
def _roi_align(
    x: Node,
    regions: Node,
    images: Node,
    *,
    opset: int,
    faults: Faults,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
) -> Node:
    if not sampling_ratio or mode != "avg":
        raise Unsupported("only the mode 'avg' with a fixed sampling_ratio is supported")
    is_centred = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    corners = split(reshape(regions * spatial_scale - 0.5 * is_centred, (regions.shape[0], 4, 1)), 1, [1] * 4)
    taps = []
    for n, (bins, extent) in enumerate(zip((output_height, output_width), x.shape[2:], strict=True)):
        start, length = corners[1 - n], corners[3 - n] - corners[1 - n]
        shares = (cast(arange(bins * sampling_ratio, 1 - n), x.dtype) + 0.5) / (bins * sampling_ratio)
        places = start + shares * (length if is_centred else maximum(length, 1))
        is_near = (places >= -1) & (places <= extent)
        taps.append(
            [(at, where(is_near, w, 0)) for at, w in r.taps_at(clip(places, 0, extent - 1), "linear")]
        )
    chosen = unsqueeze(faults.index(images, x.shape[0], from_end=False), 1, 2)
    samples = r.sampled(x, chosen, taps, zero_outside=False)
    grid = reshaped(
        samples, regions.shape[0], output_height, sampling_ratio, output_width, sampling_ratio, -1
    )
    return move_axis(reduced("mean", grid, [2, 4], keepdims=False), -1, 1)


@converts("DeformConv")
def _deformable(
    x: Node,
    weights: Node,
    offsets: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **window: Any,
) -> Node:
    windows, counts = windows_of(x.shape[2:], weights.shape[2:], **window), offsets.shape[2:]
    images, spatial, sides = x.shape[0] * offset_group, len(windows), weights.shape[2:]
    shifts = split(reshape(offsets, (images, *sides, spatial, *counts)), 1 + spatial, [1] * spatial)
    taps = []
    for n, each in enumerate(windows):
        grid = (
            arange(each.taps, 2 * spatial - 1 - n) * each.dilation
            + arange(counts[n], spatial - 1 - n) * each.stride
        )
        taps.append(r.taps_at(squeeze(shifts[n], 1 + spatial) + cast(grid - each.before, x.dtype), "linear"))
    samples = r.sampled(
        reshaped(x, images, -1, *x.shape[2:]), arange(images, 2 * spatial), taps, zero_outside=True
    )
    samples = samples * reshape(mask, (*samples.shape[:-1], 1)) if mask else samples
    columns = reshaped(move_axis(samples, -1, 1), x.shape[0], group, -1, math.prod(counts))
    sums = matmul(reshaped(weights, group, weights.shape[0] // group, -1), columns)
    return plus(reshape(sums, (x.shape[0], weights.shape[0], *counts)), per_channel(bias, x))
