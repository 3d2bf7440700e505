"""Gives convolutions their channels last, and moves each transpose onwards until it meets its inverse."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tunefarm.ir.graph import (
    CONVOLUTIONS,
    ELEMENTWISE,
    POOLS,
    REDUCTIONS,
    SOFTMAXES,
    Node,
    reshape,
    transpose,
)

Axes = Sequence[int]


def with_channels_last(node: Node) -> Node:
    if node.op == "permute_dims":
        return transpose(node.inputs[0], node.attrs["axes"])
    if node.op in CONVOLUTIONS and node.template is None:
        return _convolution(node)
    moved = [each for each in node.inputs if each.op == "permute_dims"]
    rule = _RULES.get(node.op) if node.template is None or node.op in ELEMENTWISE else None
    if moved and rule and (found := rule(node, max(moved, key=lambda each: each.size).attrs["axes"])):
        return found
    return reshape(node.inputs[0], node.shape) if node.op == "reshape" else node


def _inverse(axes: Axes) -> list[int]:
    return [int(axis) for axis in np.argsort(axes)]


def _before(values: Sequence[int], axes: Axes) -> list[int]:
    """One value for each axis, in the order that the axes had before a transpose."""
    return [values[axis] for axis in _inverse(axes)]


def _undone(node: Node, axes: Axes) -> Node:
    if node.op == "widen" or (node.op == "subtract" and node.inputs[0].op == "widen"):
        inputs = [_undone(each, axes) for each in node.inputs]  # These must stay next to their contraction.
        return node.on(*inputs, shape=_before(node.shape, axes))
    if node.size == 1 and node.rank < len(axes):
        return reshape(node, ())
    return _transposed(reshape(node, (1,) * (len(axes) - node.rank) + node.shape), _inverse(axes))


def _transposed(node: Node, axes: Axes) -> Node:
    """Two transposes are one if all that lies between them joins axes, as in a channel shuffle."""
    if node.op != "reshape" or (source := node.inputs[0]).op != "permute_dims":
        return transpose(node, axes)
    left = [axis for axis in range(source.rank) if source.shape[axis] > 1]
    joined: list[list[int]] = []
    for extent in node.shape:
        joined.append([])
        while (size := math.prod(source.shape[axis] for axis in joined[-1])) < extent:
            joined[-1].append(left.pop(0))
        if size != extent:
            return transpose(node, axes)
    units = [axis for axis in range(source.rank) if source.shape[axis] == 1]
    order = [*units, *(each for axis in axes for each in joined[axis])]
    return reshape(transpose(source, order), [node.shape[axis] for axis in axes])


def _through(node: Node, axes: Axes, **attrs: object) -> Node:
    inner = node.on(*(_undone(each, axes) for each in node.inputs), shape=_before(node.shape, axes), **attrs)
    return transpose(inner, axes)


def _convolution(node: Node) -> Node:
    spatial = "DHW"[5 - node.rank :]
    image, kernel = f"N{spatial}C", f"{spatial}IO"
    given = [node.attrs[name] for name in ("data_layout", "kernel_layout", "out_layout")]
    if any(len(layout) != node.rank for layout in given):
        return node
    x, weights, out = (
        [new.index(axis) for axis in old] for old, new in zip(given, (image, kernel, image), strict=True)
    )
    inputs = _undone(node.inputs[0], x), _undone(node.inputs[1], weights)
    layouts = {"data_layout": image, "kernel_layout": kernel, "out_layout": image}
    return transpose(node.on(*inputs, shape=_before(node.shape, out), **layouts), out)


def _elementwise(node: Node, axes: Axes) -> Node | None:
    is_whole = any(each.op == "permute_dims" and each.shape == node.shape for each in node.inputs)
    return _through(node, axes) if is_whole and len(axes) == node.rank else None


def _pool(node: Node, axes: Axes) -> Node | None:
    if node.attrs["layout"] != node.attrs["out_layout"] or len(node.attrs["layout"]) != node.rank:
        return None
    layout = "".join(node.attrs["layout"][axis] for axis in _inverse(axes))
    return _through(node, axes, layout=layout, out_layout=layout)


def _along_axis(node: Node, axes: Axes) -> Node | None:
    return None if node.attrs["axis"] is None else _through(node, axes, axis=axes[node.attrs["axis"]])


def _pad(node: Node, axes: Axes) -> Node:
    widths = node.attrs["pad_width"]
    return _through(node, axes, pad_width=[widths[2 * n + side] for n in _inverse(axes) for side in (0, 1)])


def _slice(node: Node, axes: Axes) -> Node:
    return _through(node, axes, starts=tuple(_before(node.attrs["starts"], axes)))


def _reduction(node: Node, axes: Axes) -> Node:
    (x,) = node.inputs
    reduced = [axis % x.rank for axis in node.attrs["axis"] or range(x.rank)]
    if node.attrs["axis"] == []:
        return node
    kept = [1 if axis in reduced else extent for axis, extent in enumerate(x.shape)]
    inner = node.on(
        x.inputs[0], shape=_before(kept, axes), axis=sorted(axes[n] for n in reduced), keepdims=True
    )
    return with_channels_last(Node("reshape", (transpose(inner, axes),), node.shape, node.dtype))


def _reshape(node: Node, axes: Axes) -> Node | None:
    """Possible where the reshape only splits axes, and joins those that were neighbours already."""
    source = node.inputs[0].inputs[0]
    order = [axis for axis in range(source.rank) if source.shape[axis] > 1]
    old = [axis for axis in axes if source.shape[axis] > 1]
    new = [axis for axis in range(node.rank) if node.shape[axis] > 1]
    places = dict.fromkeys(range(node.rank), -1)  # Axes of extent 1 go first.
    while old:
        taken, made = [old.pop(0)], [new.pop(0)]
        while excess := math.prod(source.shape[n] for n in taken) - math.prod(node.shape[n] for n in made):
            (made if excess > 0 else taken).append((new if excess > 0 else old).pop(0))
        first = order.index(taken[0])
        if taken != order[first : first + len(taken)]:
            return None
        places.update(dict.fromkeys(made, first))
    inner = sorted(places, key=places.__getitem__)
    return transpose(reshape(source, [node.shape[axis] for axis in inner]), _inverse(inner))


_RULES: dict[str, Callable[[Node, Axes], Node | None]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(POOLS, _pool),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(SOFTMAXES | {"concat"}, _along_axis),
    "nn.pad": _pad,
    "slice": _slice,
    "reshape": _reshape,
}
