"""The values that an integer expression can take."""

import itertools

from tunefarm.ir.expressions import (
    BITS,
    Const,
    Expr,
    Op,
    is_float,
)


def type_range(dtype: str) -> tuple[int, int]:
    bits = 1 if dtype == "bool" else BITS[dtype]
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if dtype.startswith("int") else (0, 2**bits - 1)


def value_range(value: Expr) -> tuple[int, int]:
    """The least and greatest values of an integer expression."""
    return range_if_exact(value) or type_range(value.dtype)


def range_if_exact(value: Expr) -> tuple[int, int] | None:
    """None where the operation may wrap around, or is not understood."""
    if isinstance(value, Const):
        return value.value, value.value
    if not isinstance(value, Op) or is_float(value.args[-1].dtype):
        return None
    if value.name == "cast":
        ends = list(value_range(value.args[0]))
    elif value.name in ("select", "if"):
        ends = [end for each in value.args[1:] for end in value_range(each)]
    elif value.name in ("add", "sub", "mul", "min", "max"):
        pairs = itertools.product(*map(value_range, value.args))
        ends = [
            {"add": a + b, "sub": a - b, "mul": a * b, "min": min(a, b), "max": max(a, b)}[value.name]
            for a, b in pairs
        ]
    else:
        return None
    least, greatest = type_range(value.dtype)
    return (min(ends), max(ends)) if least <= min(ends) and max(ends) <= greatest else None
