"""The entry point: the knobs and the code for any program.

for each group of stages:
    for each block of rows:                      # threads share these; a block fits in L1
        for each stage of the group:
            its nest, for those rows             # in_order.py, any_order.py or transposes.py
"""

from collections.abc import Sequence
from dataclasses import replace

from tunefarm.codegen import costs
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.loop_nests.choices import KNOBS, Choices
from tunefarm.codegen.loop_nests.groups import Group, find_groups
from tunefarm.codegen.loop_nests.nests import Nest, nest_of
from tunefarm.codegen.loop_nests.rewriting import is_costly, rewritten, work_of
from tunefarm.codegen.loop_nests.scans import emit_scan
from tunefarm.codegen.loop_nests.strategies import emit_nest, emit_shared_nest
from tunefarm.codegen.loops import chunk_at, flat_index, power_of_two_below, volume
from tunefarm.codegen.parts import Config, Part
from tunefarm.ir.dataflow import Program
from tunefarm.ir.expressions import Buffer, Expr, Read, Var, reads, size_of
from tunefarm.ir.ranges import Linear, linear, stride
from tunefarm.ir.sizes import Extent, Size, ceiling, larger, most, smaller
from tunefarm.ir.statements import Body


def loop_nest_part(program: Program, cpu: Cpu) -> Part:
    def write(body: Body, choices: Choices) -> None:
        ready = rewritten(program, choices)
        groups = find_groups(ready) if ready.stages else []
        for buffer in ready.temporaries:
            if not any(buffer in group.private for group in groups):
                body.allocate(buffer)
        for group in groups:
            _emit_group(body, group, cpu, choices)

    def emit(body: Body, config: Config) -> None:
        write(body, Choices(config))

    write(Body(), analytic := Choices({}))
    return Part({knob: KNOBS[knob] for knob in analytic.first}, analytic.first, emit)


def _emit_group(body: Body, group: Group, cpu: Cpu, choices: Choices) -> None:
    work = sum(
        work_of(stage) * (costs.COSTLY_ELEMENT if is_costly(*stage.values) else 1) for stage in group.stages
    )
    may_share = cpu.threads > 1 and work * 8 >= costs.PARALLEL_ELEMENTS
    is_shared = may_share and choices.switch("parallel", work >= costs.PARALLEL_ELEMENTS)
    if (stage := next(iter(group.stages))).running is not None:
        emit_scan(body, stage, cpu, choices, cpu.threads if is_shared else 1)
        return
    if len(group.stages) == 1:
        nest = nest_of(*group.stages)
        (emit_shared_nest if is_shared else emit_nest)(body, nest, cpu, choices)
        return
    sizes = _block_sizes(group, cpu, choices, cpu.threads if is_shared else 1)
    counts = [1 if sizes[row] == row.extent else ceiling(row.extent, sizes[row]) for row in group.rows]

    def emit(blocks: Sequence[Expr], starts: dict[Var, Expr], extents: dict[Var, Extent]) -> None:
        if blocks:
            row = group.rows[len(starts)]
            for start, extent in chunk_at(body, blocks[0], row.extent, sizes[row]):
                emit(blocks[1:], starts | {row: start}, extents | {row: extent})
            return
        scratch, nests = group.block(starts, extents)
        for buffer in scratch:
            body.allocate(buffer)
        if choices.switch("prefetch", work * 4 > cpu.l2_bytes):
            nests = _prefetching(nests, scratch)
        for nest in nests:
            emit_nest(body, nest, cpu, choices)

    with body.loops(counts, parallel=is_shared) as indices:
        emit(indices, {}, {})


def _block_sizes(group: Group, cpu: Cpu, choices: Choices, threads: int) -> dict[Var, Extent]:
    """Whole axes from the innermost, then part of one. A block fills about a quarter of the first cache."""
    heaviest = max(group.stages, key=work_of)
    element = max(size_of(each.dtype) for each in (*heaviest.inputs, *heaviest.outputs))
    rows = power_of_two_below(cpu.l1_bytes / 4 / element / group.row_work)
    along = heaviest.axes[group.stages[heaviest][group.rows[-1]]]
    if is_across := any(stride(read.offset, along) in (1, 2) for read in reads(*nest_of(heaviest).values)):
        rows = max(rows, 4 * cpu.vector_bytes // element)  # Vectors will run across the rows.
    rows = min(choices.scaled("block_scale", rows), ceiling(most(volume(group.rows)), threads))
    sizes: dict[Var, Extent] = {}
    if (
        isinstance(length := volume((*heaviest.axes, *heaviest.reduced)) // volume(group.rows), Size)
        and not is_across
    ):
        fitting = larger(rows * group.row_work // larger(length, 1), 1)  # Longer rows make lower blocks.
        fitting = smaller(
            larger(fitting // costs.FMA_CHAINS * costs.FMA_CHAINS, smaller(fitting, 4)), 4 * rows
        )
        return dict.fromkeys(group.rows[:-1], 1) | {group.rows[-1]: fitting}
    for row in reversed(group.rows):
        extent = most(row.extent)
        is_whole = rows * 3 >= extent * 2 and (threads == 1 or rows >= extent)
        sizes[row] = row.extent if is_whole else rows
        rows = max(rows // extent, 1)
    return sizes


def _prefetching(nests: list[Nest], scratch: list[Buffer]) -> list[Nest]:
    """The pass with most arithmetic prefetches the next block's input and this block's output.

    Otherwise memory would be idle in that pass, and arithmetic in the first and the last.
    """
    largest = max(nests, key=lambda nest: nest.points * nest.steps)
    size = volume((*largest.axes, *largest.reduced))
    passes = [nest for nest in nests if volume((*nest.axes, *nest.reduced)) == size]
    busiest = max(passes[1:-1] + passes[:1] + passes[-1:], key=lambda nest: is_costly(*nest.values))
    position = flat_index((*busiest.axes, *busiest.reduced))
    upcoming: dict[Buffer, Expr] = {}
    for nest in passes:
        own = (*nest.axes, *nest.reduced)
        for read in (*reads(*nest.values), Read(nest.outputs[0], nest.offset)):
            form = linear(read.offset)
            inner = Linear({term: n for term, n in form.terms.items() if term in own})
            is_dense = form.is_affine and inner.span() == (0, size - 1) and len(inner.terms) < len(form.terms)
            if is_dense and read.buffer not in scratch:
                is_ahead = read.buffer not in nest.outputs or nest is busiest
                start = form.plus(inner, -1).expression() + (size if is_ahead else 0)
                upcoming.setdefault(read.buffer, Read(read.buffer, start + position))
    return [replace(nest, upcoming=tuple(upcoming.values())) if nest is busiest else nest for nest in nests]
