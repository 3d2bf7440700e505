"""Turns assignments inside loops into stages that each define whole buffers.

Each assignment makes a new version of its buffer, and gets loops of its own. That is right only if no
iteration reads what another wrote, but for the running total of a reduction.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tunefarm.ir.dataflow import Program, Stage
from tunefarm.ir.expressions import Buffer, Const, Expr, Load, Op, Var, loads, rewrite, substitute, variables

Loops = tuple[Var, ...]  # Those that are open, the outermost first. None has just one iteration.


class NotUnderstood(Exception):
    pass


def require(condition: object) -> None:
    if not condition:
        raise NotUnderstood


@dataclass(frozen=True)
class _Version:
    """A buffer that is reused by the `repeated` loops gains a leading dimension for each."""

    buffer: Buffer
    stage: Stage
    loops: Loops
    repeated: Loops
    indices: tuple[Expr, ...]

    def require_same_iteration(self, indices: Sequence[Expr], loops: Loops) -> None:
        for loop in set(loops).intersection(self.loops).difference(self.repeated):
            require(loop in self.indices and indices[self.indices.index(loop)] is loop)


class Assignments:
    """Is told the assignments in the order in which they are written, with loads of declared buffers."""

    def __init__(self) -> None:
        self._stages: list[Stage] = []
        self._latest: dict[Buffer, _Version] = {}
        self._read_unwritten: set[Buffer] = set()
        # Loops that have read a value from before they began. A write would reach their next iteration.
        self._reading: dict[Buffer, set[Var]] = defaultdict(set)

    def current(self, value: Expr, loops: Loops) -> Expr:
        """The value as it is at this point, whatever is assigned later."""

        def latest(node: Load) -> Expr | None:
            if (version := self._latest.get(node.buffer)) is None:
                self._read_unwritten.add(node.buffer)
                return None
            self._reading[node.buffer].update(set(loops).difference(version.loops))
            return self._element(node, loops)

        return rewrite(value, {Op.LOAD: latest})

    def assign(self, place: Load, value: Expr, loops: Loops) -> None:
        """A value that reads its own place is a reduction over the loops that do not move the place."""
        if place not in loads(value):
            self._add([place], [value], loops)
            return
        require(place.buffer in self._latest)
        before, start = self._latest[place.buffer], self._element(place, loops)
        reduced = tuple(loop for loop in loops if loop not in (*place.args, *before.repeated))
        if not reduced:
            self._add([place], [value], loops, known={place: start})
            return
        total = Var("total", dtype=place.dtype)
        is_plain = not before.stage.is_reduction
        first = before.stage.at(start.args) if is_plain else start
        self._add([place], [value], loops, reduced, {place: total}, [first])
        self._reading[place.buffer].update(reduced)

    def reduce(
        self, updates: Mapping[Load, Expr], initial: Mapping[Load, Expr], loops: Loops, reduced: Loops
    ) -> None:
        """The places start afresh when the reduced loops begin, and are updated all at once."""
        require(set(initial) == set(updates) and set(reduced).isdisjoint(variables(*initial.values())))
        totals = {place: Var("total", dtype=place.dtype) for place in updates}
        starts = [self.current(initial[place], loops) for place in updates]
        self._add(list(updates), list(updates.values()), loops, reduced, totals, starts)

    def scan(self, stage: Stage, loops: Loops) -> None:
        """A stage that was made elsewhere from everything inside `loops`."""
        (declared,) = stage.outputs
        require(declared not in self._latest)
        values, initial = (
            tuple(self.current(v, loops) for v in each) for each in (stage.values, stage.initial)
        )
        require(declared not in self._read_unwritten)
        stage = replace(stage, outputs=(replace(declared),), values=values, initial=initial)
        self._stages.append(stage)
        self._latest[declared] = _Version(stage.outputs[0], stage, loops, (), ())

    def program(self, parameters: tuple[Buffer, ...]) -> Program:
        last = {self._latest[each].buffer: each for each in parameters if each in self._latest}
        require(last and all(version.shape == each.shape for version, each in last.items()))
        program = Program(
            parameters, tuple(_with_own_axes(each, last) for each in self._stages)
        ).without_unread()
        require(all(b in parameters or program.writer(b) for stage in program.stages for b in stage.inputs))
        return program

    def _element(self, place: Load, loops: Loops) -> Load:
        version = self._latest[place.buffer]
        require(set(version.repeated) <= set(loops))
        version.require_same_iteration(place.args, loops)
        return Load(version.buffer, (*version.repeated, *place.args))

    def _add(
        self,
        places: Sequence[Load],
        values: Sequence[Expr],
        loops: Loops,
        reduced: Loops = (),
        known: Mapping[Load, Expr] | None = None,
        initial: Sequence[Expr] = (),
    ) -> None:
        values = [self.current(substitute(value, known or {}), loops) for value in values]
        indices, shape = places[0].args, places[0].buffer.shape
        require(all(place.args == indices and place.buffer.shape == shape for place in places))
        require(all((index in loops and index not in reduced) or index == Const(0) for index in indices))
        own = tuple(index if isinstance(index, Var) else Var("unit", 1) for index in indices)
        require(tuple(axis.extent for axis in own) == shape and len(set(own)) == len(own))
        repeated = tuple(loop for loop in loops if loop not in (*own, *reduced))
        axes = (*repeated, *own)
        outputs = tuple(replace(place.buffer, shape=tuple(axis.extent for axis in axes)) for place in places)
        totals = tuple(variables(*known.values())) if known and initial else ()
        self._stages.append(stage := Stage(outputs, axes, tuple(values), reduced, totals, tuple(initial)))
        for place, output in zip(places, outputs, strict=True):
            require(
                place.buffer not in self._read_unwritten and self._reading[place.buffer].isdisjoint(loops)
            )
            if before := self._latest.get(place.buffer):
                before.require_same_iteration(indices, loops)
                require(set(before.repeated).intersection(loops) <= set(repeated))
            self._latest[place.buffer] = _Version(output, stage, loops, repeated, indices)


def _with_own_axes(stage: Stage, buffers: Mapping[Buffer, Buffer]) -> Stage:
    """Also with some buffers replaced."""
    axes = {axis: Var(axis.name, axis.extent) for axis in (*stage.axes, *stage.reduced)}
    rules = {Op.LOAD: lambda load: Load(buffers.get(load.buffer, load.buffer), load.args)}
    return replace(
        stage.rewritten(rules, axes),
        outputs=tuple(buffers.get(each, each) for each in stage.outputs),
        axes=tuple(map(axes.__getitem__, stage.axes)),
        reduced=tuple(map(axes.__getitem__, stage.reduced)),
        running=None if stage.running is None else axes[stage.running],
    )
