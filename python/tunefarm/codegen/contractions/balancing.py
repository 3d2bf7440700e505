"""Makes it safe to add a product's factors to one another, as the fast schemes do.

They err in proportion to the largest thing added. So rows and columns are first scaled to one size, by powers
of two, which is exact. An output's error is then a few times that of the plain sum, provided that many terms
make it up. Weights and rows for which that may not hold are found here, and get plain sums.
"""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunefarm.codegen.loops import unrolled_chunks
from tunefarm.codegen.vectors import fold_lanes
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Buffer, Expr, Read
from tunefarm.ir.sizes import ceiling
from tunefarm.ir.statements import Body

_TELLING = 1 / 16  # Of a row's root mean square. A smaller value counts in proportion.
_MOST_PEAKED = 10  # A column's root mean square, over its mean magnitude.
_NEGLIGIBLE = 2.0**-12  # Of a column's usual weight. Drawn weights have one such in thousands.
_WIDEST_SCALE = 2.0**30  # Beyond, a square or a product of scales might overflow or vanish.


@dataclass(frozen=True)
class Balanced:
    """The weights are exactly `values * columns * steps[:, None]`. Unless `is_dense`, every scale is 1."""

    values: Any
    steps: Any
    columns: Any
    is_dense: bool


def balanced(weights: Any) -> Balanced:
    """Of a float32 matrix.

    The steps' scales also have mixed signs, so that inputs of one sign do not add up.
    """
    depth, width = weights.shape
    with np.errstate(all="ignore"):
        sizes = np.abs(weights)
        steps = sizes @ _inverse(sizes.mean(0))
        steps = _power_of_two(steps / steps.max())
        sizes *= _inverse(steps)[:, None]
        means = sizes.mean(0)
        sizes *= _inverse(means)
        peaked = np.sqrt(np.einsum("kj,kj->j", sizes, sizes) / depth)
        columns = _power_of_two(means * peaked)
        negligible = np.count_nonzero(sizes < _NEGLIGIBLE, 0) - np.count_nonzero(steps == 0)
        is_even = (negligible <= _most_negligible(depth)) & (peaked <= _MOST_PEAKED)
        if np.all(is_even | (means == 0)) and columns.max() <= _WIDEST_SCALE:
            steps *= _signs(depth)
            values = np.multiply(weights, _inverse(steps)[:, None], out=sizes)
            values *= _inverse(columns)
            if np.array_equal(values * columns * steps[:, None], weights):
                return Balanced(values, steps, columns, True)
    return Balanced(weights, np.ones(depth, "float32"), np.ones(width, "float32"), False)


def row_scale(body: Body, row: Buffer, depth: int, squares: Expr) -> Expr:
    """The power of two nearest to the row's root mean square, or 0 if it needs plain sums.

    `row` ends in a vector of zeros, and `squares` is a vector of partial sums.
    """
    # TVM's simplifier takes no account of NaN, so the range is tested on the exponent's bits.
    mean = fold_lanes(body, squares, operator.add) * (1 / depth)
    exponent = body.let((ir.reinterpret(mean, "int32") >> 23 & 0xFF) - 127)
    scale = body.let(ir.reinterpret((exponent + 1 >> 1) + 127 << 23, "float32"))
    lanes, level = squares.lanes, body.let(scale * _TELLING)
    # Two sums hide each other's latency.
    clipped = [body.register(ir.Const(0, "float32", lanes)) for _ in range(2)]
    for start, count in unrolled_chunks(body, ceiling(depth, lanes), len(clipped)):
        for n, total in enumerate(clipped[:count]):
            body.assign(
                total, total + ir.minimum(ir.call_math("fabs", Read(row, (start + n) * lanes, lanes)), level)
            )
    is_even = fold_lanes(body, clipped[0] + clipped[1], operator.add) >= level * (4 * _most_negligible(depth))
    widest = 2 * int(np.log2(_WIDEST_SCALE))
    return body.let(ir.select((exponent > -widest) & (exponent < widest) & is_even, scale, 0))


def _most_negligible(depth: int) -> float:
    """The weights of a column that may be. A row must have four times as many values that tell."""
    return 4 + depth / 512


def _inverse(scales: Any) -> Any:
    return np.where(scales == 0, 0, 1 / scales)


def _power_of_two(values: Any) -> Any:
    return np.exp2(np.round(np.log2(values)))


def _signs(count: int) -> Any:
    """The same on every machine, and with no short period."""
    return np.where(np.arange(count) ** 2 * (5**0.5 - 1) / 2 % 1 < 0.5, 1, -1).astype("float32")
