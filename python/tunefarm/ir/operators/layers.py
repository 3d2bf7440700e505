"""Matrix products, normalizations and attention."""

import math
import string
from collections import Counter
from collections.abc import Sequence

from tunefarm.ir.graph import (
    Node,
    Unsupported,
    arange,
    broadcast,
    common_shape,
    made,
    require_equal,
    reshape,
    transpose,
)
from tunefarm.ir.operators.arithmetic import exp, log, reduced, sqrt
from tunefarm.ir.operators.moving import along, axis_of, full, gather, move_axis, replaced, squeeze, unsqueeze
from tunefarm.ir.sizes import Extent


def matmul(a: Node, b: Node) -> Node:
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, 0), b), -2)
    require_equal(a.shape[-1], b.shape[-2])
    shape = (*common_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return full(shape, 0, a.dtype) if a.shape[-1] == 0 else made("matmul", (a, b), shape)


def swapped(x: Node) -> Node:
    """Each matrix transposed."""
    return move_axis(x, -1, -2)


def plus(x: Node, bias: Node | None) -> Node:
    return x if bias is None else x + bias


def scaled_and_shifted(x: Node, scale: Node | None, bias: Node | None) -> Node:
    return plus(x if scale is None else x * scale, bias)


def per_channel(values: Node | None, x: Node) -> Node | None:
    return values and along(values, 1, x.rank)


def softmax(x: Node, axis: int) -> Node:
    if not x.rank:
        return reshape(softmax(reshape(x, (1,)), 0), ())
    return made("nn.softmax", (x,), x.shape, axis=axis_of(axis, x.rank))


def log_softmax(x: Node, axis: int) -> Node:
    shifted = x - reduced("max", x, [axis])
    return shifted - log(reduced("sum", exp(shifted), [axis]))


def moments(x: Node, axes: Sequence[int] | None) -> tuple[Node, Node, Node]:
    """The mean, the deviations from it, and the variance."""
    mean = reduced("mean", x, axes)
    centred = x - mean
    return mean, centred, reduced("mean", centred * centred, axes)


def layer_norm(x: Node, axis: int, scale: Node | None, bias: Node | None, epsilon: float) -> list[Node]:
    """Over the axes from `axis` on. Also gives the mean and the inverse of the standard deviation."""
    mean, centred, variance = moments(x, range(axis_of(axis, x.rank), x.rank))
    spread = sqrt(variance + epsilon)
    return [scaled_and_shifted(centred / spread, scale, bias), mean, 1 / spread]


def rms_norm(x: Node, axis: int, scale: Node | None, epsilon: float) -> list[Node]:
    spread = sqrt(reduced("mean", x * x, range(axis_of(axis, x.rank), x.rank)) + epsilon)
    return [scaled_and_shifted(x / spread, scale, None), 1 / spread]


def group_norm(x: Node, groups: Extent, scale: Node | None, bias: Node | None, epsilon: float) -> Node:
    grouped = reshape(x, replaced(x.shape, 1, groups, x.shape[1] // groups))
    normal = reshape(layer_norm(grouped, 2, None, None, epsilon)[0], x.shape)
    return scaled_and_shifted(normal, per_channel(scale, x), per_channel(bias, x))


def batch_norm(
    x: Node, scale: Node | None, bias: Node | None, mean: Node, variance: Node, epsilon: float
) -> Node:
    factor = scaled_and_shifted(1 / sqrt(variance + epsilon), scale and reshape(scale, variance.shape), None)
    centred = x - along(mean, 1, x.rank)
    return scaled_and_shifted(centred, per_channel(factor, x), per_channel(bias, x))


def heads_of(x: Node, count: Extent) -> Node:
    """From [batch, tokens, heads * depth] to [batch, heads, tokens, depth]."""
    return transpose(reshape(x, (*x.shape[:2], count, x.shape[2] // count)), (0, 2, 1, 3))


def without_heads(x: Node) -> Node:
    return reshape(transpose(x, (0, 2, 1, 3)), (x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


def per_head(a: Node, b: Node) -> Node:
    """A product in which several heads of `a` share each head of `b`, as in grouped-query attention."""
    if min(a.rank, b.rank) < 3 or b.shape[-3] in (1, a.shape[-3]):
        return matmul(a, b)
    heads, rows, shared = a.shape[-3], a.shape[-2], b.shape[-3]
    product = matmul(reshape(a, (*a.shape[:-3], shared, heads // shared * rows, a.shape[-1])), b)
    return reshape(product, (*product.shape[:-3], heads, rows, b.shape[-1]))


def einsum(equation: str, operands: Sequence[Node]) -> Node:
    """From left to right, as matrix products."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    hidden = [x.rank - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    dots = string.digits[: max(hidden)]
    terms = [term.replace("...", dots[len(dots) - n :]) for term, n in zip(terms, hidden, strict=True)]
    counts = Counter("".join(terms))
    once = "".join(sorted(each for each in counts if counts[each] == 1 and each not in dots))
    wanted = wanted.replace("...", dots) if arrow else dots + once
    x, own = _diagonal(operands[0], terms[0])
    for n in range(1, len(terms)):
        x, own = _contracted(x, own, *_diagonal(operands[n], terms[n]), wanted + "".join(terms[n + 1 :]))
    x, own = _summed(x, own, wanted)
    return transpose(x, [own.index(each) for each in wanted])


def _diagonal(x: Node, labels: str) -> tuple[Node, str]:
    if len(labels) != x.rank:
        raise Unsupported(f"its equation has the term {labels!r} for a tensor of {x.rank} axes")
    distinct = "".join(dict.fromkeys(labels))
    if distinct == labels:
        return x, labels
    trailing = [len(distinct) - 1 - distinct.index(each) for each in labels]
    return gather(x, *map(arange, x.shape, trailing)), distinct


def _summed(x: Node, labels: str, kept: str) -> tuple[Node, str]:
    axes = [axis for axis, each in enumerate(labels) if each not in kept]
    return reduced("sum", x, axes, keepdims=False), "".join(each for each in labels if each in kept)


def _contracted(a: Node, left: str, b: Node, right: str, kept: str) -> tuple[Node, str]:
    (a, left), (b, right) = _summed(a, left, kept + right), _summed(b, right, kept + left)
    extents = dict(zip(right, b.shape, strict=True))
    extents |= {n: common_shape([own], [extents.get(n, 1)])[0] for n, own in zip(left, a.shape, strict=True)}
    batch, inner = ([n for n in left if n in right and (n in kept) == is_kept] for is_kept in (True, False))
    rows, columns = [n for n in left if n not in right], [n for n in right if n not in left]

    def matrices(x: Node, labels: str, *sides: list[str]) -> Node:
        order = [*batch, *sides[0], *sides[1]]
        moved = broadcast(transpose(x, [labels.index(n) for n in order]), [extents[n] for n in order])
        return reshape(
            moved, [*moved.shape[: len(batch)], *(math.prod(extents[n] for n in s) for s in sides)]
        )

    product = matmul(matrices(a, left, rows, inner), matrices(b, right, inner, columns))
    return reshape(product, [extents[n] for n in batch + rows + columns]), "".join(batch + rows + columns)
