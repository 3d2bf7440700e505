"""A stage as a nest of loops over flat buffers, whose axes can be merged, split and sliced."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tunefarm.codegen import costs
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.loop_nests.choices import Choices
from tunefarm.codegen.loops import flat_index, split_axis, unflatten, work
from tunefarm.codegen.vectorize import vectorize_all
from tunefarm.codegen.vectors import store_lanes
from tunefarm.ir import expressions as ir
from tunefarm.ir.dataflow import Stage, element
from tunefarm.ir.expressions import Buffer, Expr, Point, Read, Var
from tunefarm.ir.ranges import at
from tunefarm.ir.sizes import Extent, most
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
        """At the typical sizes, as `steps` is."""
        return max(work(self.axes), 1)

    @property
    def steps(self) -> int:
        return max(work(self.reduced), 1)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.offset, *self.values, *self.initial, *self.kept_at)

    @property
    def widest_type(self) -> str:
        """Of the types that are computed in."""
        data = [
            node.dtype for node in ir.nodes(*self.values) if node.dtype != ir.INDEX or isinstance(node, Read)
        ]
        types = ["float32" if each in ir.HALF_FLOATS else each for each in (self.outputs[0].dtype, *data)]
        return max(types, key=ir.size_of)

    def with_indices(self, indices: Mapping[Any, Expr], axes: Mapping[Var, tuple[Var, ...]]) -> "Nest":
        """With `indices` substituted, and each key of `axes` replaced by its loops."""
        units = {new: 0 for each in axes.values() for new in each if new.extent == 1}

        def changed(*values: Expr) -> tuple[Expr, ...]:
            return tuple(at(ir.substitute(each, indices), units) for each in values)

        def loops(old: tuple[Var, ...]) -> tuple[Var, ...]:
            return tuple(new for axis in old for new in axes.get(axis, (axis,)) if new.extent != 1)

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

    def sliced(self, axis: Var, start: Expr, count: Extent) -> "Nest":
        part = Var(axis.name, count)
        return self.with_indices({axis: start + part}, {axis: (part,)})


def nest_of(stage: Stage) -> Nest:
    place = element(stage.outputs[0], stage.axes)
    values, initial = (tuple(map(ir.flatten, each)) for each in (stage.values, stage.initial))
    nest = Nest(stage.outputs, place.offset, stage.axes, values, stage.reduced, stage.accumulators, initial)
    return nest.with_indices({}, {})


def with_simplest_axes(nest: Nest) -> Nest:
    """Axes that always step together become one, and an axis that is divided becomes two."""
    nest = _merged(nest)
    while (split := _split_once(nest)) is not None:
        nest = split
    return _merged(nest)


def _divisions(nest: Nest) -> list[Expr]:
    return [
        node for node in ir.nodes(*nest.expressions) if node.op in ir.DIVISIONS and node.dtype == ir.INDEX
    ]


def _merged(nest: Nest) -> Nest:
    for outer, inner in (*itertools.pairwise(nest.axes), *itertools.pairwise(nest.reduced)):
        both = Var(inner.name, outer.extent * inner.extent)
        merged = nest.with_indices(unflatten(both, [outer, inner]), {outer: (), inner: (both,)})
        if len(_divisions(merged)) <= len(_divisions(nest)):
            return _merged(merged)
    return nest


def _split_once(nest: Nest) -> Nest | None:
    for division in _divisions(nest):
        axis, size = division.args[0], ir.as_extent(division.args[1])
        is_own = axis in (*nest.axes, *nest.reduced)
        if isinstance(axis, Var) and is_own and size is not None and (pair := split_axis(axis, size)):
            return nest.with_indices({axis: flat_index(pair)}, {axis: pair})
    return None


def vector_lanes(nest: Nest, cpu: Cpu, choices: Choices) -> int:
    lanes = cpu.lanes(nest.widest_type)
    return choices.scaled("width_scale", lanes) if cpu.vector_bytes > 32 else lanes


def store_result(body: Body, buffer: Buffer, offset: Expr, lane: Var, vector: Expr) -> None:
    # TVM would let a direct copy share its source's memory, which overlapping tiles cannot bear.
    store_lanes(body, buffer, offset, lane, body.let(vector), unroll=True)


def vector_step(
    body: Body,
    nest: Nest,
    values: Sequence[Expr],
    place: Point,
    lane: Var,
    cpu: Cpu,
    known: Point | None = None,
) -> list[Expr]:
    """The values at one vector of the nest's points. It also prefetches and keeps what the nest asks."""
    for read in ir.reads(*nest.upcoming):
        for each in range(0, most(lane.extent), costs.LINE_BYTES // ir.size_of(read.dtype)):
            body.prefetch(read.buffer, at(ir.substitute(read.offset, place), {lane: each}))
    made = vectorize_all(
        body, [ir.substitute(each, place) for each in (*values, *nest.kept)], lane, cpu, known
    )
    made = [body.let(each) for each in made]
    for read, vector in zip(ir.reads(*nest.kept_at), made[len(values) :], strict=True):
        store_result(body, read.buffer, at(read.offset, place), lane, vector)
    return made[: len(values)]
