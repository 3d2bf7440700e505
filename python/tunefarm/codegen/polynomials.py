"""What the vector functions of both precisions are made of."""

from collections.abc import Sequence

from tunefarm.ir.expressions import Const, Expr, fma, select
from tunefarm.ir.statements import Body


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total: Expr = Const(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


# These keep a NaN, which TVM's min and max do or do not by the order of their operands.
def at_least(body: Body, x: Expr, limit: float) -> Expr:
    x = body.let(x)
    return body.let(select(x < limit, limit, x))


def at_most(body: Body, x: Expr, limit: float) -> Expr:
    x = body.let(x)
    return body.let(select(x > limit, limit, x))
