"""Operators that only move elements. A negative axis counts from the end."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

from tunefarm.ir.graph import (
    HALF_FLOATS,
    Node,
    Operand,
    Unsupported,
    arange,
    block,
    broadcast,
    cast,
    common_shape,
    constant,
    elementwise,
    made,
    require_equal,
    reshape,
    transpose,
    where,
)
from tunefarm.ir.sizes import Extent, ceiling, larger, least, most, smaller

T = TypeVar("T")
_MOST_JOINED = 16  # Each is a parameter of the kernel, and a branch in it.


def axis_of(axis: int, rank: int) -> int:
    if not -max(rank, 1) <= axis < max(rank, 1):
        raise Unsupported(f"it names axis {axis} of a tensor that has {rank}")
    return axis % max(rank, 1)


def replaced(values: Sequence[T], axis: int, *new: T) -> tuple[T, ...]:
    return (*values[:axis], *new, *values[axis + 1 :])


def full(shape: Sequence[Extent], value: Operand, dtype: str) -> Node:
    return broadcast(cast(value, dtype) if isinstance(value, Node) else constant(value, dtype), shape)


def reshaped(x: Node, *shape: Extent) -> Node:
    """One extent may be -1."""
    rest = math.prod(each for each in shape if each != -1)
    return reshape(x, [x.size // rest if each == -1 else each for each in shape])


def flattened(x: Node, axis: int) -> Node:
    """A matrix, whose rows are the axes before `axis`."""
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def along(x: Node, axis: int, rank: int) -> Node:
    """A vector of one value for each index of an axis, shaped to broadcast. A single value is a scalar."""
    return reshape(x, () if x.size == 1 else (x.size, *[1] * (rank - 1 - axis_of(axis, rank))))


def unsqueeze(x: Node, *axes: int) -> Node:
    rank, extents = x.rank + len(axes), iter(x.shape)
    added = {axis_of(each, rank) for each in axes}
    return reshape(x, [1 if axis in added else next(extents) for axis in range(rank)])


def squeeze(x: Node, *axes: int) -> Node:
    dropped = {axis_of(each, x.rank) for each in axes}
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in dropped])


def move_axis(x: Node, source: int, place: int) -> Node:
    order = [axis for axis in range(x.rank) if axis != axis_of(source, x.rank)]
    order.insert(axis_of(place, x.rank), axis_of(source, x.rank))
    return transpose(x, order) if x.rank else x


def narrowed(x: Node, axis: int, start: Extent, count: Extent, step: int = 1) -> Node:
    axis = axis_of(axis, x.rank)
    starts, steps = replaced([0] * x.rank, axis, start), replaced([1] * x.rank, axis, step)
    return block(x, starts, replaced(x.shape, axis, count), steps)


def slice_bounds(extent: Extent, start: Extent, stop: Extent, step: int) -> tuple[Extent, Extent]:
    """The first index and the count, by Python's rules."""

    def clamped(place: Extent) -> Extent:
        if least(place) < 0 < most(place):
            raise Unsupported(f"it slices at {place}, whose sign depends on the sizes")
        place = place + extent if least(place) < 0 else place
        return smaller(larger(place, -(step < 0)), extent - (step < 0))

    first, end = clamped(start), clamped(stop)
    return first, larger(ceiling(end - first if step > 0 else first - end, abs(step)), 0)


def sliced(x: Node, axis: int, start: Extent, stop: Extent, step: int = 1) -> Node:
    return narrowed(x, axis, *slice_bounds(x.shape[axis], start, stop, step), step)


def flipped(x: Node, axis: int) -> Node:
    return narrowed(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def split(x: Node, axis: int, counts: Sequence[Extent]) -> list[Node]:
    require_equal(sum(counts), x.shape[axis])
    starts = itertools.accumulate(counts, initial=0)
    return [narrowed(x, axis, start, count) for start, count in zip(starts, counts, strict=False)]


def concat(parts: Sequence[Node], axis: int) -> Node:
    """Empty parts are left out, whatever their shapes."""
    axis = axis_of(axis, max(each.rank for each in parts))
    if not (filled := [each for each in parts if each.size != 0]):
        alike = [each for each in parts if each.rank == max(n.rank for n in parts)]
        return full(replaced(alike[0].shape, axis, sum(n.shape[axis] for n in alike)), 0, alike[0].dtype)
    if len(filled) > _MOST_JOINED:
        runs = [filled[n : n + _MOST_JOINED] for n in range(0, len(filled), _MOST_JOINED)]
        return concat([concat(each, axis) for each in runs], axis)
    first = filled[0]
    for each in filled:
        for one, other in zip(replaced(first.shape, axis), replaced(each.shape, axis), strict=True):
            require_equal(one, other)
    shape = replaced(first.shape, axis, sum(each.shape[axis] for each in filled))
    return made("concat", filled, shape, axis=axis) if filled[1:] else first


def stack(parts: Iterable[Node], axis: int) -> Node:
    return concat([unsqueeze(each, axis) for each in parts], axis)


def tiled(x: Node, repeats: Sequence[Extent]) -> Node:
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.rank) + x.shape, strict=True))
    spread = reshape(x, [n for _, extent in pairs for n in (1, extent)])
    return reshape(broadcast(spread, [n for pair in pairs for n in pair]), [a * b for a, b in pairs])


def repeated(x: Node, axis: int, count: Extent) -> Node:
    """Each element along the axis, `count` times in a row."""
    axis = axis_of(axis, x.rank)
    spread = broadcast(unsqueeze(x, axis + 1), replaced(x.shape, axis, x.shape[axis], count))
    return reshape(spread, replaced(x.shape, axis, x.shape[axis] * count))


def take(x: Node, index: Node, axis: int) -> Node:
    """The indices of this and of `gather` are valid ones: see `Faults.index`."""
    axis = axis_of(axis, x.rank)
    shape = replaced(x.shape, axis, *index.shape)
    if x.size == 0:
        return full(shape, 0, x.dtype)
    if index.data is not None and index.size == 1:
        place = smaller(larger(index.data.item(), 0), x.shape[axis] - 1)
        return reshape(narrowed(x, axis, place, 1), shape)
    return made("take", (x, index), shape, axis=axis)


def gather(x: Node, *indices: Node) -> Node:
    """`x[indices]`, as in NumPy."""
    shape = (*common_shape(*(each.shape for each in indices)), *x.shape[len(indices) :])
    if x.size == 0:
        return full(shape, 0, x.dtype)
    return made("gather", (x, *indices), shape) if indices[1:] else take(x, indices[0], 0)


def places_along(index: Node, axis: int) -> list[Node]:
    """An index for every axis: `index` for one, and an element's own place for the others."""
    own = [arange(extent, index.rank - 1 - n) for n, extent in enumerate(index.shape)]
    return list(replaced(own, axis_of(axis, index.rank), index))


def scatter(x: Node, indices: Sequence[Node], updates: Node, reduction: str = "") -> Node:
    """`x` after `x[indices] = updates`, in order. A `reduction` names an operator that joins old and new."""
    if reduction and x.dtype in HALF_FLOATS:
        return cast(scatter(cast(x, "float32"), indices, cast(updates, "float32"), reduction), x.dtype)
    rows, count = indices[0], len(indices)
    for index, extent in zip(indices[1:], x.shape[1:], strict=False):
        rows = rows * extent + index
    updates = flattened(broadcast(updates, (*rows.shape, *x.shape[count:])), rows.rank)
    if updates.size == 0:
        return x
    table, rows = flattened(x, count), reshape(rows, (rows.size,))
    return reshape(made("scatter", (table, rows, updates), table.shape, reduction=reduction), x.shape)


def padded(
    x: Node, widths: Sequence[tuple[Extent, Extent]], mode: str = "constant", value: Operand = 0
) -> Node:
    """A width before and after each axis; a negative one crops.

    The other modes are edge, reflect and wrap.
    """
    shape = [n + a + b for n, (a, b) in zip(x.shape, widths, strict=True)]
    cut = [(larger(-before, 0), larger(-after, 0)) for before, after in widths]
    x = block(x, [a for a, _ in cut], [larger(n - a - b, 0) for n, (a, b) in zip(x.shape, cut, strict=True)])
    added = tuple((larger(before, 0), larger(after, 0)) for before, after in widths)
    if tuple(shape) == x.shape:
        return x
    if mode == "constant":
        fill = reshape(value, ()) if isinstance(value, Node) else constant(value, x.dtype)
        return made("nn.pad", (x, fill), shape, widths=added) if x.size != 0 else broadcast(fill, shape)
    for axis, (extent, (before, _)) in enumerate(zip(x.shape, added, strict=True)):
        if shape[axis] != extent:
            x = take(x, _inside(arange(shape[axis]) - before, extent, mode), axis)
    return x


def _inside(place: Node, extent: Extent, mode: str) -> Node:
    if mode == "edge":
        return place  # `take` clamps it.
    if mode not in ("reflect", "wrap"):
        raise Unsupported(f"it has the mode {mode!r}")
    period = extent if mode == "wrap" else larger(2 * extent - 2, 1)
    place = place - elementwise("floor_divide", place, period) * period
    return where(place < extent, place, period - place)


def row(x: Node, step: int) -> Node:
    """`x[step]` in an unrolled loop. The step is an operand, so that all steps share one kernel."""
    return reshape(made("take", (x, constant([step], "int64")), (1, *x.shape[1:]), axis=0), x.shape[1:])
