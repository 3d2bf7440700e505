"""Evaluates expressions with NumPy."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tunefarm.ir.expressions import Const, Expr, Op, Read, Var, nodes

_FUNCTIONS: dict[Op, Callable[..., Any]] = {Op.ADD: np.add, Op.SUB: np.subtract, Op.MUL: np.multiply}
_FUNCTIONS |= {Op.FLOORDIV: np.floor_divide, Op.FLOORMOD: np.mod, Op.MIN: np.minimum, Op.MAX: np.maximum}
_FUNCTIONS |= {Op.LT: np.less, Op.LE: np.less_equal, Op.GT: np.greater, Op.GE: np.greater_equal}
_FUNCTIONS |= {Op.EQ: np.equal, Op.NE: np.not_equal, Op.SELECT: np.where, Op.IF: np.where}
_FUNCTIONS |= {Op.AND: np.bitwise_and, Op.OR: np.bitwise_or, Op.NOT: np.invert, Op.CAST: np.asarray}


def can_evaluate(value: Expr) -> bool:
    return all(node.op in (*_FUNCTIONS, Op.CONST, Op.VAR, Op.READ) for node in nodes(value))


def evaluate(value: Expr, given: Mapping[Any, Any]) -> Any:
    """`given` has an array for each variable and buffer. Those of variables broadcast against one another."""
    if isinstance(value, Const):
        return np.array(value.value, value.dtype)
    if isinstance(value, Var):
        return given[value]
    args = [evaluate(each, given) for each in value.args]
    if isinstance(value, Read):
        return np.take(
            given[value.buffer], args[0], mode="clip"
        )  # Only a side that is not chosen is outside.
    return np.asarray(_FUNCTIONS[value.op](*args)).astype(value.dtype, copy=False)
