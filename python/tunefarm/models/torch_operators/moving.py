"""Operators that make tensors, or move their elements."""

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
    broadcast,
    cast,
    common_shape,
    constant,
    elementwise,
    made,
    reshape,
    transpose,
    where,
)
from tunefarm.ir.operators import arithmetic as a
from tunefarm.ir.operators import moving as m
from tunefarm.ir.operators.faults import Faults
from tunefarm.ir.sizes import Extent, most
from tunefarm.models.torch_operators.pointwise import Table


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


def _select(x: Node, axis: int, at: Extent | Node, *, faults: Faults) -> Node:
    if isinstance(at, Node):
        return m.take(x, faults.index(at, x.shape[axis]), axis)
    return m.squeeze(m.narrowed(x, axis, _from_start(x, axis, at), 1), axis)


def _select_scatter(x: Node, new: Node, axis: int, at: Extent | Node, *, faults: Faults) -> Node:
    if isinstance(at, Node):
        return _index_put(x, [*[None] * m.axis_of(axis, x.rank), at], new, faults=faults)
    return _slice_scatter(x, m.unsqueeze(new, axis), axis, at, _from_start(x, axis, at) + 1)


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


def _one_hot(index: Node, count: Extent = -1, *, faults: Faults) -> Node:
    if count == -1:
        raise Unsupported("its number of classes depends on data")
    return a.equal(m.unsqueeze(faults.index(index, count, from_end=False), -1), arange(count))


def _bags(
    table: Node,
    index: Node,
    starts: Node,
    _: bool = False,
    mode: int = 0,
    __: bool = False,
    weights: Node | None = None,
    has_end: bool = False,
    padding: int = -1,
    *,
    faults: Faults,
    shape: Shape,
) -> Node:
    """The sum, mean or maximum of each run of a table's rows. What belongs to none goes to a further bag."""
    rows = m.take(table, index := faults.index(index, table.shape[0], from_end=False), 0)
    rows = cast(
        rows * m.unsqueeze(weights, 1) if weights else rows,
        "float64" if table.dtype == "float64" else "float32",
    )
    marks = faults.index(starts, index.size + 1, from_end=False)
    begun = m.scatter(m.full([index.size + 1], 0, "int64"), [marks], constant(1), "add")
    bags = m.narrowed(a.scanned("cumsum", begun, 0), 0, 0, index.size) - 1
    places, room = [where(a.equal(index, padding), shape[0], bags)], shape[0] + 1
    counts = m.scatter(m.full([room, 1], 0, rows.dtype), places, constant(1, rows.dtype), "add")
    start, how = (-math.inf, "maximum") if mode == 2 else (0, "add")
    joined = m.scatter(m.full([room, shape[1]], start, rows.dtype), places, rows, how)
    return m.narrowed(where(counts > 0, joined / counts if mode == 1 else joined, 0), 0, 0, shape[0])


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
    "select": _select,
    "select_scatter": _select_scatter,
    "diagonal": _diagonal,
    "as_strided": _as_strided,
    "index": _index,
    "index_put": _index_put,
    "index_select": _select_rows,
    "embedding": lambda x, index, *_, faults, shape: _select_rows(x, 0, index, faults=faults, shape=shape),
    "gather": lambda x, axis, index, *, faults: m.gather(
        x, *m.places_along(faults.index(index, x.shape[axis], from_end=False), axis)
    ),
    "scatter_add": lambda x, axis, index, new, *, faults: _scatter(x, axis, index, new, "sum", faults=faults),
    "one_hot": _one_hot,
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), _bags),
    "masked_scatter": _masked_scatter,
}
