"""Splitting, merging and walking the axes of a loop nest."""

import math
from collections.abc import Iterable, Iterator, Sequence

from tunefarm.codegen.indices import bounds, linear, simplify, stride
from tunefarm.ir.expressions import Const, Expr, Var, is_op, minimum, nodes, substitute, variables
from tunefarm.ir.statements import Body

Point = dict[Expr, Expr]


def ceiling(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceiling(count, step) * step


def even_size(count: int, most: float, step: int = 1) -> int:
    """The size of the fewest equal blocks of about `most` that cover `count`, in multiples of `step`."""
    units = ceiling(count, step)
    return ceiling(units, ceiling(units, max(int(most) // step, 1))) * step


def volume(axes: Iterable[Var]) -> int:
    return math.prod(axis.extent for axis in axes)


def uses(value: Expr, *axes: Var) -> bool:
    return not set(variables(value)).isdisjoint(axes)


def first_step(index: Expr, axis: Var) -> int | None:
    """The stride, or where that varies the first step along the axis. None if it depends on data."""
    if (known := stride(index, axis)) is not None:
        return known
    origin = dict.fromkeys(variables(index), 0)
    low, high = bounds(substitute(index, {**origin, axis: 1}) - substitute(index, origin))
    return int(low) if low == high and math.isfinite(low) else None


def unflatten(index: Expr, axes: Sequence[Var]) -> Point:
    """The point at a row-major position."""
    point: Point = {}
    for axis in reversed(axes[1:]):
        point[axis], index = index % axis.extent, index // axis.extent
    return {**point, axes[0]: index} if axes else {}


def flat_index(axes: Sequence[Var]) -> Expr:
    return sum((axis * volume(axes[n + 1 :]) for n, axis in enumerate(axes)), Const(0))


def at(value: Expr, point: Point) -> Expr:
    return simplify(substitute(value, point))


def divisions(values: Sequence[Expr]) -> Iterator[Expr]:
    return (node for node in nodes(*values) if is_op(node, "floordiv", "floormod"))


def split_divided(axes: Sequence[Var], values: Sequence[Expr]) -> tuple[Var, Var, Var] | None:
    """An axis that an index divides by one of its factors, and the outer and inner axes to replace it."""
    for node in divisions(values):
        if isinstance(divisor := node.args[1], Const) and divisor.value > 1:
            for axis, step in linear(node.args[0]).terms.items():
                inner = divisor.value // math.gcd(step, divisor.value)
                if not isinstance(axis, Var) or axis not in axes:
                    continue
                if 1 < inner < axis.extent and axis.extent % inner == 0:
                    return axis, Var(axis.name, axis.extent // inner), Var(axis.name, inner)
    return None


def merge_axes(
    axes: Sequence[Var], values: Sequence[Expr], fixed: Sequence[Var] = ()
) -> tuple[list[Var], list[Expr], Point]:
    """Joins neighbours that every index walks as one. Gives the new axes and values, and the old axes."""
    merged, current = list(axes), list(values)
    old: Point = {axis: axis for axis in axes}
    for n in reversed(range(len(axes) - 1)):
        pair = merged[n : n + 2]
        if any(axis in fixed for axis in pair):
            continue
        both = Var(pair[0].name + pair[1].name, volume(pair))
        point = unflatten(both, pair)
        tried = [at(value, point) for value in current]
        if not any(uses(node, both) for node in divisions(tried)):
            merged[n : n + 2], current = [both], tried
            old = {axis: substitute(value, point) for axis, value in old.items()}
    return merged, current, old


def chunks(body: Body, extent: int, width: int) -> Iterator[tuple[Expr, int]]:
    """The start and size of a whole chunk, inside a loop, and then of what is left."""
    if extent >= width:
        with body.loop(extent // width) as index:
            yield index * width, width
    if extent % width:
        yield Const(extent - extent % width), extent % width


def even_chunks(body: Body, extent: int, most: int) -> Iterator[tuple[Expr, Expr, int]]:
    """The number, start and size of chunks that differ in size by one at most, each size in its loop."""
    count = ceiling(extent, most)
    small, larger = divmod(extent, count)
    if larger:
        with body.loop(larger) as index:
            yield index, index * (small + 1), small + 1
    with body.loop(count - larger) as index:
        yield index + larger, index * small + larger * (small + 1), small


def block_start(index: Expr, size: int, extent: int) -> Expr:
    """The last block steps back so as to be whole, and repeats some of the one before."""
    if extent % size == 0:
        return index * size
    return simplify(minimum(index * size, extent - size))
