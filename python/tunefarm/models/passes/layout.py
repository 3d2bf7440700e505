"""Gives convolutions their channels last, and moves each transpose onwards until it meets its inverse."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from tunefarm.ir.graph import CONVOLUTIONS, ELEMENTWISE, REDUCTIONS, Node, reshape, transpose
from tunefarm.ir.sizes import most

T = TypeVar("T")
Axes = Sequence[int]


def with_channels_last(node: Node) -> Node:
    if node.op == "permute_dims":
        return transpose(node.inputs[0], node.attrs["axes"])
    if node.template is not None:
        return node
    if node.op in CONVOLUTIONS:
        return _convolution(node)
    moved = [each for each in node.inputs if each.op == "permute_dims"]
    rule = _RULES.get(node.op)
    if moved and rule and (found := rule(node, max(moved, key=lambda each: most(each.size)).attrs["axes"])):
        return found
    return reshape(node.inputs[0], node.shape) if node.op == "reshape" else node


def _inverse(axes: Axes) -> list[int]:
    return [int(axis) for axis in np.argsort(axes)]


def _before(values: Sequence[T], axes: Axes) -> list[T]:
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
    left = [axis for axis in range(source.rank) if source.shape[axis] != 1]
    joined: list[list[int]] = []
    for extent in node.shape:
        joined.append([])
        while most(size := math.prod(source.shape[axis] for axis in joined[-1])) < most(extent) and left:
            joined[-1].append(left.pop(0))
        if size != extent:
            return transpose(node, axes)
    units = [axis for axis in range(source.rank) if source.shape[axis] == 1]
    order = [*units, *(each for axis in axes for each in joined[axis])]
    return reshape(transpose(source, order), [node.shape[axis] for axis in axes])


def _through(node: Node, axes: Axes, /, **attrs: object) -> Node:
    inner = node.on(*(_undone(each, axes) for each in node.inputs), shape=_before(node.shape, axes), **attrs)
    return transpose(inner, axes)


def _convolution(node: Node) -> Node:
    places = range(1, node.rank - 1)
    image, kernel = [0, node.rank - 1, *places], [node.rank - 1, node.rank - 2, *range(node.rank - 2)]
    inputs = _undone(node.inputs[0], image), _undone(node.inputs[1], kernel)
    return transpose(node.on(*inputs, shape=_before(node.shape, image), channels_last=True), image)


def _elementwise(node: Node, axes: Axes) -> Node | None:
    is_whole = any(each.op == "permute_dims" and each.shape == node.shape for each in node.inputs)
    return _through(node, axes) if is_whole and len(axes) == node.rank else None


def _checkpoint(node: Node, axes: Axes) -> Node:
    """Its `axes` say how the source's value is transposed to give it."""
    return _through(node, axes, axes=tuple(_before(node.attrs["axes"], axes)))


def _pool(node: Node, axes: Axes) -> Node:
    return _through(node, axes, slides=tuple(_before(node.attrs["slides"], axes)))


def _along_axis(node: Node, axes: Axes) -> Node:
    return _through(node, axes, axis=axes[node.attrs["axis"]])


def _concat(node: Node, axes: Axes) -> Node | None:
    """A decoder's cache is not transposed for the sake of the few rows that join it."""
    largest = max(node.inputs, key=lambda each: most(each.size))
    return _along_axis(node, axes) if largest.op == "permute_dims" else None


def _take(node: Node, axes: Axes) -> Node | None:
    table, index = node.inputs
    if index.rank != 1:
        return None
    inner = node.on(table.inputs[0], index, shape=_before(node.shape, axes), axis=axes[node.attrs["axis"]])
    return transpose(inner, axes)


def _pad(node: Node, axes: Axes) -> Node:
    return _through(node, axes, widths=tuple(_before(node.attrs["widths"], axes)))


def _slice(node: Node, axes: Axes) -> Node:
    return _through(node, axes, **{name: tuple(_before(each, axes)) for name, each in node.attrs.items()})


def _reduction(node: Node, axes: Axes) -> Node:
    return _through(node, axes, axes=tuple(sorted(axes[n] for n in node.attrs["axes"])))


def _reshape(node: Node, axes: Axes) -> Node | None:
    """Possible where the reshape only splits axes, and joins those that were neighbours already."""
    source = node.inputs[0].inputs[0]
    order = [axis for axis in range(source.rank) if source.shape[axis] != 1]
    old = [axis for axis in axes if source.shape[axis] != 1]
    new = [axis for axis in range(node.rank) if node.shape[axis] != 1]
    places = dict.fromkeys(range(node.rank), -1)  # Axes of extent 1 go first.
    while old and new:
        taken, made = [old.pop(0)], [new.pop(0)]
        while (given := math.prod(source.shape[n] for n in taken)) != (
            got := math.prod(node.shape[n] for n in made)
        ):
            run, left = (made, new) if most(given) > most(got) else (taken, old)
            if not left:
                return None
            run.append(left.pop(0))
        first = order.index(taken[0])
        if taken != order[first : first + len(taken)]:
            return None
        places.update(dict.fromkeys(made, first))
    inner = sorted(places, key=places.__getitem__)
    return transpose(reshape(source, [node.shape[axis] for axis in inner]), _inverse(inner))


_RULES: dict[str, Callable[[Node, Axes], Node | None]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    "pool": _pool,
    "checkpoint": _checkpoint,
    "take": _take,
    **dict.fromkeys(REDUCTIONS, _reduction),
    "nn.softmax": _along_axis,
    "concat": _concat,
    "nn.pad": _pad,
    "slice": _slice,
    "reshape": _reshape,
}
