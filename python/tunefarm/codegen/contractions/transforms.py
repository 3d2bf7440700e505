"""Winograd's transforms, by which a short correlation takes fewer multiplications.

outputs = A ((G weights) * (B inputs)). Each row of G evaluates a polynomial at a point, the last at infinity.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tunefarm.ir.expressions import Expr, Read, dot, fma, row_major
from tunefarm.ir.sizes import Extent
from tunefarm.ir.statements import Body

Matrix = list[list[float]]

# Points come in pairs of opposite sign, which share their sums. Points near 1 keep the error low.
_POINTS: dict[int, list[float]] = {4: [0, 1, -1], 6: [0, 0.625, -0.625, 1.5, -1.5]}
SIZES = tuple(_POINTS)


def input_matrix(size: int) -> Matrix:
    points = _POINTS[size]
    roots = [[q for q in points if q != p] for p in points] + [points]
    return [[*map(float, np.poly(each)[::-1]), 0.0][:size] for each in roots]


def weight_matrix(size: int, taps: int) -> Matrix:
    points = _POINTS[size]
    rows = [[p**n / math.prod(p - q for q in points if q != p) for n in range(taps)] for p in points]
    return [*rows, [float(n == taps - 1) for n in range(taps)]]


def _combination(terms: Sequence[tuple[float, Expr]]) -> Expr:
    (scale, total), *rest = sorted(((n, x) for n, x in terms if n), key=lambda term: term[0] != 1)
    total = total if scale == 1 else total * scale
    for scale, value in rest:
        total = total + value if scale == 1 else total - value if scale == -1 else fma(value, scale, total)
    return total


def spread(body: Body, matrix: Matrix, values: Sequence[Expr]) -> list[Expr]:
    """The product with B or G, where the rows for opposite points differ in the sign of their odd terms."""
    terms = [list(zip(row, values, strict=True)) for row in matrix]
    results = [_combination(terms[0])]
    for row in terms[1:-1:2]:
        even, odd = (body.let(_combination(row[parity::2])) for parity in (0, 1))
        results += [even + odd, even - odd]
    return [*results, _combination(terms[-1])]


def contract(body: Body, count: int, values: Sequence[Expr]) -> list[Expr]:
    """The product with A, which has `count` rows."""
    pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
    parts = [[body.let(a + b) for a, b in pairs], [body.let(a - b) for a, b in pairs]]
    results = []
    for n in range(count):
        terms = [(p**n, part) for p, part in zip(_POINTS[len(values)][1::2], parts[n % 2], strict=True)]
        results.append(_combination([(n == 0, values[0]), *terms, (n == count - 1, values[-1])]))
    return results


def recover(taps: int, values: Sequence[Expr]) -> list[Expr]:
    """The weights, from their product with G."""
    # Rounded, since the last bits of LAPACK's answer differ between machines.
    inverse = np.linalg.pinv(weight_matrix(len(values), taps)).round(13)
    return [_combination(list(zip(map(float, row), values, strict=True))) for row in inverse]


def transform(
    body: Body,
    step: Callable[[int, Sequence[Expr]], list[Expr]],
    source: tuple[Read, Sequence[int], Sequence[Extent]],
    target: tuple[Read, Sequence[int], Sequence[Extent]],
) -> None:
    """Applies `step(dimension, line)` along each dimension of a box of vectors.

    A box is given as its first vector, its extents and its strides.
    """
    corner, extents, strides = source
    for dimension in range(len(extents)):
        made = [*target[1][: dimension + 1], *extents[dimension + 1 :]]
        result, _, steps = target
        if dimension < len(extents) - 1:
            steps = row_major(made, corner.lanes)
            result = Read(body.scratch(corner.dtype, math.prod(made) * corner.lanes), 0, corner.lanes)
        with body.loops([1 if n == dimension else extent for n, extent in enumerate(made)]) as indices:
            first, place = (
                body.let(dot(indices, by, read.offset)) for read, by in ((corner, strides), (result, steps))
            )
            offsets = [first + n * strides[dimension] for n in range(extents[dimension])]
            line = [body.let(Read(corner.buffer, offset, corner.lanes)) for offset in offsets]
            for n, value in enumerate(step(dimension, line)):
                body.store(result.buffer, place + n * steps[dimension], value)
        corner, extents, strides = result, made, steps
