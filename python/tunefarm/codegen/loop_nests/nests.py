"""A stage as a nest of loops over flat buffers, whose axes can be merged, split and sliced."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from tunefarm.codegen.indices import simplify
from tunefarm.codegen.vectorize import DIVISIONS, HALF_FLOATS, flatten
from tunefarm.ir.dataflow import Stage
from tunefarm.ir.expressions import (
    INDEX,
    Buffer,
    Const,
    Expr,
    Load,
    Read,
    Var,
    is_op,
    nodes,
    size_of,
    substitute,
)
from tunefarm.ir.statements import Body


@dataclass(frozen=True)
class Nest:
    """As a `Stage`, but written at `offset`. Expressions may use the indices of enclosing loops.

    `upcoming` are elements that a later nest needs, which this one can prefetch as it goes. A reduction also
    stores each of `kept` at the same position of `kept_at`, for every term.
    """

    outputs: tuple[Buffer, ...]
    offset: Expr
    axes: tuple[Var, ...]
    values: tuple[Expr, ...]
    reduced: tuple[Var, ...] = ()
    accumulators: tuple[Var, ...] = ()
    initial: tuple[Expr, ...] = ()
    upcoming: tuple[Expr, ...] = ()
    kept: tuple[Expr, ...] = ()
    kept_at: tuple[Expr, ...] = ()

    @property
    def points(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    @property
    def steps(self) -> int:
        return math.prod(axis.extent for axis in self.reduced)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.offset, *self.values, *self.initial, *self.kept_at)

    @property
    def widest_type(self) -> str:
        """Of the types that are computed in."""
        data = [node.dtype for node in nodes(*self.values) if node.dtype != INDEX or isinstance(node, Read)]
        types = ["float32" if each in HALF_FLOATS else each for each in (self.outputs[0].dtype, *data)]
        return max(types, key=size_of)

    def with_indices(self, indices: Mapping[Var, Expr], axes: Mapping[Var, tuple[Var, ...]]) -> "Nest":
        """With `indices` substituted, and each key of `axes` replaced by its loops."""
        units = {new: 0 for each in axes.values() for new in each if new.extent == 1}

        def changed(*values: Expr) -> tuple[Expr, ...]:
            return tuple(simplify(substitute(substitute(each, indices), units)) for each in values)

        def loops(old: tuple[Var, ...]) -> tuple[Var, ...]:
            return tuple(new for axis in old for new in axes.get(axis, (axis,)) if new.extent > 1)

        return replace(
            self,
            offset=changed(self.offset)[0],
            axes=loops(self.axes),
            reduced=loops(self.reduced),
            values=changed(*self.values),
            initial=changed(*self.initial),
            upcoming=changed(*self.upcoming),
            kept=changed(*self.kept),
            kept_at=changed(*self.kept_at),
        )

    def sliced(self, axis: Var, start: Expr, count: int) -> "Nest":
        part = Var(axis.name, count)
        return self.with_indices({axis: start + part}, {axis: (part,)})


def nest_of(stage: Stage) -> Nest:
    place = Load(stage.outputs[0], [axis if axis.extent > 1 else 0 for axis in stage.axes])
    values, initial = (tuple(map(flatten, each)) for each in (stage.values, stage.initial))
    nest = Nest(stage.outputs, place.offset, stage.axes, values, stage.reduced, stage.accumulators, initial)
    return nest.with_indices({}, {})


def with_simplest_axes(nest: Nest) -> Nest:
    """Axes that always step together become one, and an axis that is divided becomes two."""
    nest = _merged(nest)
    while (split := _split_once(nest)) is not None:
        nest = split
    return _merged(nest)


def _divisions(nest: Nest) -> list[Expr]:
    return [node for node in nodes(*nest.expressions) if is_op(node, *DIVISIONS) and node.dtype == INDEX]


def _merged(nest: Nest) -> Nest:
    for outer, inner in (*itertools.pairwise(nest.axes), *itertools.pairwise(nest.reduced)):
        both = Var(inner.name, outer.extent * inner.extent)
        indices = {outer: both // inner.extent, inner: both % inner.extent}
        merged = nest.with_indices(indices, {outer: (), inner: (both,)})
        if len(_divisions(merged)) <= len(_divisions(nest)):
            return _merged(merged)
    return nest


def _split_once(nest: Nest) -> Nest | None:
    for division in _divisions(nest):
        axis, divisor = division.args
        if isinstance(axis, Var) and axis in (*nest.axes, *nest.reduced) and isinstance(divisor, Const):
            size = divisor.value
            if 1 < size < axis.extent and axis.extent % size == 0:
                outer, inner = Var(axis.name, axis.extent // size), Var(axis.name, size)
                return nest.with_indices({axis: outer * size + inner}, {axis: (outer, inner)})
    return None


def power_of_two_below(number: float) -> int:
    """The greatest that is at most `number`, and at least 1."""
    return 1 << max(int(number), 1).bit_length() - 1


def for_blocks(body: Body, extent: int, size: int, emit: Callable[[Expr, int], None]) -> None:
    """Calls `emit(start, count)` in a loop for the whole blocks, and again for what is left."""
    if extent >= size:
        with body.loop(extent // size) as block:
            emit(block * size, size)
    if rest := extent % size:
        emit(Const(extent - rest), rest)


def in_block(body: Body, block: Expr, extent: int, size: int, emit: Callable[[Expr, int], None]) -> None:
    """As `for_blocks`, for one block of a loop that is already open."""
    whole, rest = divmod(extent, size)
    if not (whole and rest):
        emit(block * size, rest or size)
        return
    with body.when(block < whole):
        emit(block * size if whole > 1 else Const(0), size)
    with body.otherwise():
        emit(Const(whole * size), rest)
