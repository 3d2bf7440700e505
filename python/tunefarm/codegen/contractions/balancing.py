"""Makes it safe to add a product's factors to one another, as the fast schemes do.

They err in proportion to the largest thing added. So rows and columns are first scaled to one size, by powers
of two, which is exact. An output's error is then a few times that of the plain sum, provided that many terms
make it up. Weights and rows for which that may not hold are found here, and get plain sums.
"""

import math
import operator
from collections.abc import Callable

from tunefarm.codegen.loops import unrolled_chunks
from tunefarm.codegen.vectors import fold_lanes
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Buffer, Const, Expr, Read
from tunefarm.ir.sizes import ceiling, fixed
from tunefarm.ir.statements import Body

FLOAT = "float32"
_TELLING = 1 / 16  # Of a row's root mean square. A smaller value counts in proportion.
_MOST_PEAKED = 10  # A column's root mean square, over its mean magnitude.
_NEGLIGIBLE = 2.0**-12  # Of a column's mean magnitude. Drawn weights have one such in thousands.
_WIDEST_POWER = 30  # Beyond, a square or a product of scales might overflow or vanish.
_EXPONENT = 0x7F800000  # TVM's simplifier takes no account of NaN, so ranges are tested on these bits.


def balance_weights(
    body: Body,
    weights: Buffer,
    depth: int,
    lanes: int,
    target: Buffer,
    is_dense: int,
    steps: int,
    columns: int,
) -> None:
    """Divides the first `depth` rows in place by a scale for each step and one for each column.

    Those go to `target` from these places. For weights that need plain sums they are 1, and `is_dense` stays
    0. The steps' scales have mixed signs, so that inputs of one sign do not add up in a row's own products.
    """
    width = fixed(weights.shape[1])

    def weight(k: Expr, n: Expr) -> Read:
        return Read(weights, k * width + n * lanes, lanes)

    def step(k: Expr) -> Read:
        return Read(target, k + steps)

    def column(n: Expr) -> Read:
        return Read(target, n * lanes + columns, lanes)

    def means(term: Callable[[Expr, Expr], Expr]) -> Callable[[Expr], Expr]:
        totals = body.scratch(FLOAT, width, name="totals")
        with body.loop(width // lanes) as n:
            body.store(totals, n * lanes, Const(0, FLOAT, lanes))
        with body.loops([depth, width // lanes]) as (k, n):
            body.store(totals, n * lanes, Read(totals, n * lanes, lanes) + term(k, n))
        return lambda n: Read(totals, n * lanes, lanes) * (1 / depth)

    rough, largest = means(lambda k, n: _size(weight(k, n))), body.register(Const(0, FLOAT))
    with body.loop(depth) as k:
        total = body.register(Const(0, FLOAT, lanes))
        with body.loop(width // lanes) as n:
            body.assign(total, total + _over(_size(weight(k, n)), rough(n)))
        body.store(target, k + steps, fold_lanes(body, total, operator.add))
        body.assign(largest, ir.maximum(largest, step(k)))
    with body.loop(depth) as k:
        sign = (
            ir.cast(k * k, "uint32") * 2654435769
        ) & 1 << 31  # By the golden ratio, so with no short period.
        size = ir.reinterpret(_power_of_two(_over(step(k), largest)), "uint32")
        body.store(target, k + steps, ir.reinterpret(size | sign, FLOAT))

    usual = means(lambda k, n: _size(_over(weight(k, n), step(k))))

    def relative(k: Expr, n: Expr) -> Expr:
        return body.let(_size(_over(_over(weight(k, n), step(k)), usual(n))))

    squares = means(lambda k, n: (size := relative(k, n)) * size)
    negligible = means(lambda k, n: ir.cast((relative(k, n) < _NEGLIGIBLE) & (_size(step(k)) > 0), FLOAT))
    faults = body.register(Const(0, "int32", lanes))
    with body.loop(width // lanes) as n:
        body.store(target, column(n).offset, _power_of_two(usual(n) * ir.call_math("sqrt", squares(n))))
        is_uneven = (squares(n) > _MOST_PEAKED**2) | (negligible(n) > _most_negligible(depth) / depth)
        is_huge = ir.reinterpret(column(n), "int32") > 127 + _WIDEST_POWER << 23
        body.assign(faults, faults | ir.cast((is_uneven & (usual(n) > 0)) | is_huge, "int32"))

    def divided(k: Expr, n: Expr) -> Expr:
        return body.let(_over(_over(weight(k, n), step(k)), column(n)))

    with body.loops([depth, width // lanes]) as (k, n):  # The plain sums need the very same weights back.
        restored = body.let(divided(k, n) * column(n)) * step(k)
        body.assign(
            faults, faults | (ir.reinterpret(restored, "int32") ^ ir.reinterpret(weight(k, n), "int32")) << 1
        )
    with body.when(ir.equal(fold_lanes(body, faults, operator.or_), 0)):
        body.store(target, is_dense, Const(1, FLOAT))
        with body.loops([depth, width // lanes]) as (k, n):
            body.store(weights, weight(k, n).offset, divided(k, n))
    with body.otherwise():
        for start, count in ((steps, depth), (columns, width)):
            with body.loop(count) as place:
                body.store(target, place + start, Const(1, FLOAT))


def row_scale(body: Body, row: Buffer, depth: int, squares: Expr) -> Expr:
    """The power of two nearest to the row's root mean square, or 0 if it needs plain sums.

    `row` ends in a vector of zeros, and `squares` is a vector of partial sums.
    """
    mean = fold_lanes(body, squares, operator.add) * (1 / depth)
    exponent = body.let(((ir.reinterpret(mean, "int32") & _EXPONENT) >> 23) - 127)
    scale = body.let(ir.reinterpret((exponent + 1 >> 1) + 127 << 23, FLOAT))
    lanes, level = squares.lanes, body.let(scale * _TELLING)
    # Two sums hide each other's latency.
    clipped = [body.register(Const(0, FLOAT, lanes)) for _ in range(2)]
    for start, count in unrolled_chunks(body, ceiling(depth, lanes), len(clipped)):
        for n, total in enumerate(clipped[:count]):
            body.assign(
                total, total + ir.minimum(ir.call_math("fabs", Read(row, (start + n) * lanes, lanes)), level)
            )
    is_even = fold_lanes(body, clipped[0] + clipped[1], operator.add) >= level * (4 * _most_negligible(depth))
    widest = 2 * _WIDEST_POWER
    return body.let(ir.select((exponent > -widest) & (exponent < widest) & is_even, scale, 0))


def _most_negligible(depth: int) -> float:
    """The weights of a column that may be. A row must have four times as many values that tell."""
    return 4 + depth / 512


def _size(value: Expr) -> Expr:
    return ir.call_math("fabs", value)


def _over(value: Expr, scale: Expr) -> Expr:
    """A scale of 0 belongs to a line of zeros."""
    return value / ir.select(ir.equal(scale, 0), 1, scale)


def _power_of_two(value: Expr) -> Expr:
    """The nearest. It is 0 for a denormal, and infinite for a NaN."""
    return ir.reinterpret(ir.reinterpret(value * math.sqrt(2), "int32") & _EXPONENT, FLOAT)
