"""Groups the stages that can pass over a few rows together, so that those rows stay in the cache."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tunefarm.codegen.loop_nests.nests import Nest, nest_of
from tunefarm.codegen.loop_nests.rewriting import work_of
from tunefarm.codegen.loop_nests.transposes import transposed_axis
from tunefarm.codegen.loops import work
from tunefarm.ir.dataflow import Program, Stage, element
from tunefarm.ir.expressions import Buffer, Expr, Load, Op, Var, reads, substitute
from tunefarm.ir.ranges import at, linear, stride
from tunefarm.ir.sizes import Extent

Dimensions = dict[Var, int]  # For each row axis, the dimension of a stage that runs along it.


@dataclass(frozen=True)
class Group:
    """`rows` are axes of the last stage. A row of any stage needs only the same row of those before it."""

    stages: dict[Stage, Dimensions]
    rows: tuple[Var, ...]
    private: tuple[Buffer, ...]  # The temporaries that are not read outside the group.

    @property
    def row_work(self) -> int:
        return max(max(map(work_of, self.stages)) // max(work(self.rows), 1), 1)

    def block(
        self, starts: Mapping[Var, Expr], counts: Mapping[Var, Extent]
    ) -> tuple[list[Buffer], list[Nest]]:
        """The scratch buffers and the nests for some rows."""
        scratch: dict[Buffer, tuple[Buffer, dict[int, Var]]] = {}
        for stage, dimensions in self.stages.items():
            along = {dimensions[row]: row for row in self.rows}
            for output in stage.outputs:
                if output in self.private:
                    shape = tuple(counts[along[d]] if d in along else n for d, n in enumerate(output.shape))
                    scratch[output] = replace(output, shape=shape), along

        def moved(node: Load) -> Load | None:
            if node.buffer not in scratch:
                return None
            buffer, along = scratch[node.buffer]
            return Load(buffer, [i - starts[along[d]] if d in along else i for d, i in enumerate(node.args)])

        nests = []
        for stage, dimensions in self.stages.items():
            nest = nest_of(stage.rewritten({Op.LOAD: moved}))
            if (inside := moved(element(stage.outputs[0], stage.axes))) is not None:
                nest = replace(nest, outputs=tuple(scratch[each][0] for each in stage.outputs))
                nest = replace(nest, offset=inside.offset)
            parts = {stage.axes[dimensions[row]]: (row, Var(row.name, counts[row])) for row in self.rows}
            indices = {axis: starts[row] + part for axis, (row, part) in parts.items()}
            nests.append(nest.with_indices(indices, {axis: (part,) for axis, (_, part) in parts.items()}))
        return [buffer for buffer, _ in scratch.values()], _with_terms_kept(nests)


def _with_terms_kept(nests: list[Nest]) -> list[Nest]:
    """A nest whose every element the next one reduces is computed in that one's loop."""
    fused = nests[:1]
    for nest in nests[1:]:
        if (both := _fused(fused[-1], nest)) is None:
            fused.append(nest)
        else:
            fused[-1] = both
    return fused


def _fused(writer: Nest, reader: Nest) -> Nest | None:
    found = [read for read in reads(*reader.values, *reader.initial) if read.buffer in writer.outputs]
    if (
        writer.accumulators
        or len(found) != 1
        or reads(*reader.initial)
        or transposed_axis(writer) is not None
    ):
        return None
    offset, axes = found[0].offset, (*reader.axes, *reader.reduced)
    by_stride = {(stride(offset, axis), axis.extent): axis for axis in axes}
    same = {axis: by_stride.get((stride(writer.offset, axis), axis.extent), 0) for axis in writer.axes}
    if not reader.reduced or set(same.values()) != set(axes) or len(same) != len(axes):
        return None
    if linear(substitute(writer.offset, same)) != linear(offset):
        return None
    value = at(writer.values[0], same)
    values = tuple(substitute(each, {found[0]: value}) for each in reader.values)
    return replace(reader, values=values, kept=(value,), kept_at=(found[0],))


def find_groups(program: Program) -> list[Group]:
    """In the order in which to run them."""
    heaviest = max(map(work_of, program.stages))
    heavy: set[Buffer] = set()  # What is made by much work. The rest is made once, beforehand.
    for stage in program.stages:
        if work_of(stage) * 4 >= heaviest or heavy.intersection(stage.inputs):
            heavy.update(stage.outputs)

    groups, waiting = [], list(program.stages)
    while waiting:
        last = waiting.pop()
        rows = tuple(axis for axis in last.axes if axis.extent != 1 and last.running is None)
        members = {last: {axis: last.axes.index(axis) for axis in rows}}
        for stage in reversed(waiting):
            readers = [reader for output in stage.outputs for reader in program.readers(output)]
            if stage.outputs[0] not in heavy or not readers or not set(readers) <= set(members):
                continue
            if stage.running is not None:
                continue
            if shared := _shared_dimensions(stage, {reader: members[reader] for reader in readers}, rows):
                members[stage], rows = shared, tuple(shared)
        waiting = [stage for stage in waiting if stage not in members]
        private = [
            output
            for stage in members
            if stage is not last and not set(stage.outputs) & set(program.parameters)
            for output in stage.outputs
        ]
        groups.append(Group(dict(reversed(members.items())), rows, tuple(private)))
    return groups[::-1]


def _shared_dimensions(stage: Stage, readers: dict[Stage, Dimensions], rows: tuple[Var, ...]) -> Dimensions:
    shared = {}
    for row in rows:
        possible = {d for d, axis in enumerate(stage.axes) if axis.extent == row.extent}
        for reader, dimensions in readers.items():
            for load in reader.loads:
                if load.buffer in stage.outputs:
                    possible &= {
                        d for d, index in enumerate(load.args) if index is reader.axes[dimensions[row]]
                    }
        if possible:
            shared[row] = min(possible)
    return shared
