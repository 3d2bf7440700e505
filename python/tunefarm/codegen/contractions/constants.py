"""Evaluates an operand with NumPy, so that a constant can be packed once."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from tunefarm.codegen.vectorize import reads
from tunefarm.ir.expressions import Buffer, Const, Expr, Op, Read, Var, nodes

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "floordiv": np.floor_divide,
    "floormod": np.mod,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "select": np.where,
    "if": np.where,
    "cast": np.asarray,
}


def sole_constant(value: Expr, constants: Collection[Buffer]) -> Buffer | None:
    """The one array that the value reads, if that is constant and `evaluate` knows every operation."""
    sources = {each.buffer for each in reads(value)}
    if len(sources) != 1 or any(isinstance(n, Op) and n.name not in _FUNCTIONS for n in nodes(value)):
        return None
    return next((each for each in sources if each in constants), None)


def evaluate(value: Expr, array: Any, indices: Mapping[Expr, Any]) -> Any:
    """`indices` gives each variable as an array. They broadcast against one another."""
    if isinstance(value, Const):
        return np.array(value.value, value.dtype)
    if isinstance(value, Var):
        return indices[value]
    args = [evaluate(each, array, indices) for each in value.args]
    if isinstance(value, Read):
        return np.take(array, args[0], mode="clip")  # Only a side that is not chosen is out of range.
    assert isinstance(value, Op)
    return np.asarray(_FUNCTIONS[value.name](*args)).astype(value.dtype, copy=False)
