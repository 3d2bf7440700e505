"""Operators that make tensors, or move their elements."""

import math
from typing import Any

import numpy as np

from tunefarm.ir.graph import (
    Node,
    Unsupported,
    arange,
    broadcast,
    cast,
    common_shape,
    constant,
    elementwise,
    reshape,
    transpose,
    where,
)
from tunefarm.ir.operators import moving as m
from tunefarm.ir.operators.arithmetic import equal
from tunefarm.ir.operators.faults import Faults
from tunefarm.ir.sizes import Size, ceiling, larger, least, most, smaller
from tunefarm.models.onnx_operators.table import (
    MICROSOFT,
    extents,
    integer,
    integers,
    known,
    moves,
    type_name,
)

_REDUCTIONS = {"none": "", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@moves("Identity")
def _identity(x: Any) -> tuple[Any]:
    return (x,)


@moves("Constant")
def _constant(**given: Any) -> Node:
    ((name, value),) = given.items()
    if name == "value":
        return value  # type: ignore[no-any-return]
    if not name.startswith(("value_int", "value_float")):
        raise Unsupported(f"it holds a {name}")
    return constant(value, "int64" if "int" in name else "float32")


@moves("ConstantOfShape")
def _constant_of_shape(shape: Node, *, value: Node | None = None) -> Node:
    return broadcast(reshape(value or constant(0, "float32"), ()), extents(shape))


@moves("Shape")
def _shape(x: Node, *, start: int = 0, end: int | None = None) -> Node:
    return constant(x.shape[start:end], "int64")


@moves("Size")
def _size(x: Node) -> Node:
    return constant(x.size, "int64")


@moves("Range", f"{MICROSOFT}Range")
def _range(start: Node, limit: Node, delta: Node | None = None, *, stash_type: int = 1) -> Node:
    delta = delta or constant(1, start.dtype)
    first, last, step = (known(each, "bounds")[0] for each in (start, limit, delta))
    if isinstance(first, Size) or isinstance(last, Size) or not start.is_float:
        (first,), (last,), step = extents(start), extents(limit), integer(delta, "step")
        count = ceiling(last - first if step > 0 else first - last, abs(step))
    else:
        count = math.ceil((last - first) / step)
    kind = "float64" if start.is_float else "int64"
    steps = cast(arange(larger(count, 0)), kind) * reshape(cast(delta, kind), ())
    return cast(steps + reshape(cast(start, kind), ()), start.dtype)


@moves("EyeLike")
def _eye(x: Node, *, dtype: int = 0, k: int = 0) -> Node:
    return cast(equal(arange(x.shape[0], 1) + k, arange(x.shape[1])), type_name(dtype) if dtype else x.dtype)


@moves("Reshape")
def _reshape(x: Node, shape: Any, *, allowzero: int = 0) -> Node:
    wanted = [x.shape[n] if each == 0 and not allowzero else each for n, each in enumerate(extents(shape))]
    return m.reshaped(x, *wanted)


@moves("Flatten")
def _flatten(x: Node, *, axis: int = 1) -> Node:
    return m.flattened(x, axis)


@moves("Squeeze")
def _squeeze(x: Node, axes: Any = None) -> Node:
    if axes is not None:
        return m.squeeze(x, *integers(axes, "axes"))
    if any(least(each) <= 1 < most(each) for each in x.shape):
        raise Unsupported("it names no axes, and which of them have extent 1 depends on the sizes")
    return reshape(x, [each for each in x.shape if each != 1])


@moves("Unsqueeze", f"{MICROSOFT}ExpandDims")
def _unsqueeze(x: Node, axes: Any) -> Node:
    return m.unsqueeze(x, *integers(axes, "axes"))


@moves("Transpose")
def _transpose(x: Node, *, perm: list[int] | None = None) -> Node:
    return transpose(x, perm or range(x.rank)[::-1])


@moves("Expand")
def _expand(x: Node, shape: Node) -> Node:
    return broadcast(x, common_shape(x.shape, extents(shape)))


@moves("Tile")
def _tile(x: Node, repeats: Node) -> Node:
    return m.tiled(x, extents(repeats, "repeats"))


@moves("Concat")
def _concat(*parts: Node, axis: int = 1) -> Node:
    return m.concat(parts, axis)


@moves("Split")
def _split(x: Node, split: Any = None, *, outputs: int, axis: int = 0, num_outputs: int = 0) -> list[Node]:
    if split is not None:
        return m.split(x, axis, extents(split, "sizes"))
    each = ceiling(extent := x.shape[axis], outputs)
    return m.split(x, axis, [smaller(each, larger(extent - n * each, 0)) for n in range(outputs)])


@moves("Slice")
def _slice(x: Node, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Node:
    bounds = list(zip(extents(starts, "bounds"), extents(ends, "bounds"), strict=True))
    places = range(len(bounds)) if axes is None else integers(axes, "axes")
    strides = [1] * len(bounds) if steps is None else integers(steps, "steps")
    for axis, (start, end), step in zip(places, bounds, strides, strict=True):
        # Unlike Python, ONNX starts a backward slice at the first element at the earliest.
        x = m.sliced(x, axis, 0 if most(start + x.shape[axis]) < 0 else start, end, step)
    return x


@moves("Pad")
def _pad(
    x: Node,
    pads: Any = None,
    value: Any = None,
    axes: Any = None,
    *,
    mode: str = "constant",
    paddings: Any = None,
) -> Node:
    sides = extents(paddings or pads, "widths")
    places = range(x.rank) if axes is None else [m.axis_of(each, x.rank) for each in integers(axes, "axes")]
    widths = dict(zip(places, zip(sides[: len(places)], sides[len(places) :], strict=True), strict=True))
    return m.padded(x, [widths.get(axis, (0, 0)) for axis in range(x.rank)], mode, value or 0)


@moves("DepthToSpace")
def _depth_to_space(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        moved = transpose(reshape(x, (n, b, b, c // b**2, h, w)), (0, 4, 1, 5, 2, 3))
    else:
        moved = transpose(reshape(x, (n, c // b**2, b, b, h, w)), (0, 4, 2, 5, 3, 1))
    return m.move_axis(reshape(moved, (n, h * b, w * b, c // b**2)), -1, 1)


@moves("SpaceToDepth")
def _space_to_depth(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return reshape(transpose(reshape(x, (n, c, h // b, b, w // b, b)), order), (n, c * b * b, h // b, w // b))


@moves("Trilu", f"{MICROSOFT}Trilu")
def _triangle(x: Node, k: Node | None = None, *, upper: int = 1) -> Node:
    columns, diagonal = arange(x.shape[-1]), arange(x.shape[-2], 1) + (reshape(k, ()) if k else 0)
    return where(columns >= diagonal if upper else columns <= diagonal, x, 0)


@moves("OneHot")
def _one_hot(indices: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    (count,), places = extents(depth, "depth"), m.unsqueeze(cast(indices, "int64"), axis)
    is_on = equal(where(places < 0, places + count, places), m.along(arange(count), axis, places.rank))
    off, on = m.split(values, 0, [1, 1])
    return where(is_on, on, off)


@moves("Gather")
def _gather(x: Node, indices: Node, *, faults: Faults, axis: int = 0) -> Node:
    return m.take(x, faults.index(indices, x.shape[axis]), axis)


@moves("ai.onnx.ml.ArrayFeatureExtractor")
def _features(x: Node, indices: Node, *, faults: Faults) -> Node:
    chosen = faults.index(m.reshaped(indices, -1), x.shape[-1], from_end=False)
    return m.take(x if x.rank > 1 else m.unsqueeze(x, 0), chosen, -1)


@moves("GatherElements")
def _gather_elements(x: Node, indices: Node, *, faults: Faults, axis: int = 0) -> Node:
    return m.gather(x, *m.places_along(faults.index(indices, x.shape[axis]), axis))


def _coordinates(x: Node, indices: Node, faults: Faults, batch: int = 0) -> list[Node]:
    columns = m.split(indices, -1, [1] * integer(indices.shape[-1], "number of coordinates"))
    own = [arange(x.shape[axis], indices.rank - 2 - axis) for axis in range(batch)]
    return own + [faults.index(m.squeeze(each, -1), x.shape[n]) for n, each in enumerate(columns, batch)]


@moves("GatherND", f"{MICROSOFT}GatherND")
def _gather_nd(x: Node, indices: Node, *, faults: Faults, batch_dims: int = 0) -> Node:
    return m.gather(x, *_coordinates(x, indices, faults, batch_dims))


@moves("ScatterND")
def _scatter_nd(x: Node, indices: Node, updates: Node, *, faults: Faults, reduction: str = "none") -> Node:
    return m.scatter(x, _coordinates(x, indices, faults), updates, _REDUCTIONS[reduction])


@moves("ScatterElements", "Scatter")
def _scatter_elements(
    x: Node, indices: Node, updates: Node, *, faults: Faults, axis: int = 0, reduction: str = "none"
) -> Node:
    places = m.places_along(faults.index(indices, x.shape[axis]), axis)
    return m.scatter(x, places, updates, _REDUCTIONS[reduction])


@moves("TensorScatter")
def _tensor_scatter(
    cache: Node,
    update: Node,
    starts: Node | None = None,
    *,
    faults: Faults,
    axis: int = -2,
    mode: str = "linear",
) -> Node:
    axis = m.axis_of(axis, cache.rank)
    room, count = cache.shape[axis], update.shape[axis]
    first = m.along(starts, 0, axis + 1) if starts else constant(0, "int64")
    offsets = arange(room) - first
    if mode == "circular":
        offsets = offsets - elementwise("floor_divide", offsets, room) * room
    else:
        faults.index(first, room - count + 1, from_end=False)
    offsets = broadcast(offsets, cache.shape[: axis + 1])
    is_new = reshape((offsets >= 0) & (offsets < count), offsets.shape + (1,) * (cache.rank - 1 - axis))
    return where(is_new, m.gather(update, *m.places_along(offsets, axis)), cache)


@moves("ReverseSequence")
def _reverse_sequence(
    x: Node, lengths: Node, *, faults: Faults, batch_axis: int = 1, time_axis: int = 0
) -> Node:
    steps = arange(x.shape[time_axis], batch_axis)
    ends = m.along(faults.index(lengths, x.shape[time_axis] + 1, from_end=False), batch_axis, 2)
    places = broadcast(where(steps < ends, ends - 1 - steps, steps), x.shape[:2])
    return m.gather(x, *m.places_along(places, time_axis))


@moves("Compress")
def _compress(x: Node, condition: Node, *, axis: int | None = None) -> Node:
    kept = constant(np.flatnonzero(known(condition, "result's shape")))
    return m.take(m.reshaped(x, -1), kept, 0) if axis is None else m.take(x, kept, axis)
