"""The entry point: the knobs and the code for any program."""

import math
from dataclasses import replace

from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.indices import linear, stride
from tunefarm.codegen.loop_nests.choices import KNOBS, Choices
from tunefarm.codegen.loop_nests.groups import Group, find_groups
from tunefarm.codegen.loop_nests.nests import Nest, in_block, nest_of, power_of_two_below
from tunefarm.codegen.loop_nests.rewriting import is_costly, rewritten, work_of
from tunefarm.codegen.loop_nests.scans import emit_scan
from tunefarm.codegen.loop_nests.strategies import emit_nest, emit_shared_nest
from tunefarm.codegen.parts import Config, Part
from tunefarm.codegen.vectorize import reads
from tunefarm.ir.dataflow import Program
from tunefarm.ir.expressions import Buffer, Expr, Read, Var, size_of
from tunefarm.ir.statements import Body

_LEAST_SHARED_WORK = 2**15  # Waking the other threads takes as long as this many cheap elements.
_COSTLY = 4  # An element with a division or a function in it, in cheap ones.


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
    work = sum(work_of(stage) * (_COSTLY if is_costly(*stage.values) else 1) for stage in group.stages)
    may_share = cpu.threads > 1 and work * 8 >= _LEAST_SHARED_WORK
    is_shared = may_share and choices.switch("parallel", work >= _LEAST_SHARED_WORK)
    if (stage := next(iter(group.stages))).running is not None:
        emit_scan(body, stage, cpu, choices, cpu.threads if is_shared else 1)
        return
    if len(group.stages) == 1:
        nest = nest_of(*group.stages)
        (emit_shared_nest if is_shared else emit_nest)(body, nest, cpu, choices)
        return
    sizes = _block_sizes(group, cpu, choices, cpu.threads if is_shared else 1)
    with body.loops([-(-row.extent // sizes[row]) for row in group.rows], parallel=is_shared) as blocks:

        def emit(starts: dict[Var, Expr], counts: dict[Var, int]) -> None:
            if len(starts) < len(group.rows):
                row, block = group.rows[len(starts)], blocks[len(starts)]
                in_block(
                    body,
                    block,
                    row.extent,
                    sizes[row],
                    lambda at, n: emit(starts | {row: at}, counts | {row: n}),
                )
                return
            scratch, nests = group.block(starts, counts)
            for buffer in scratch:
                body.allocate(buffer)
            if choices.switch("prefetch", work * 4 > cpu.l2_bytes):
                nests = _prefetching(nests, scratch)
            for nest in nests:
                emit_nest(body, nest, cpu, choices)

        emit({}, {})


def _block_sizes(group: Group, cpu: Cpu, choices: Choices, threads: int) -> dict[Var, int]:
    """Whole axes from the innermost, then part of one. A block fills about a quarter of the first cache."""
    heaviest = max(group.stages, key=work_of)
    element = max(size_of(each.dtype) for each in (*heaviest.inputs, *heaviest.outputs))
    rows = power_of_two_below(cpu.l1_bytes / 4 / element / group.row_work)
    along = heaviest.axes[group.stages[heaviest][group.rows[-1]]]
    if any(stride(read.args[0], along) in (1, 2) for read in reads(*nest_of(heaviest).values)):
        rows = max(rows, 4 * cpu.vector_bytes // element)  # Vectors will run across the rows.
    every_row = math.prod(row.extent for row in group.rows)
    rows = min(choices.scaled("block_scale", rows), -(-every_row // threads))
    sizes = {}
    for row in reversed(group.rows):
        is_whole = rows * 3 >= row.extent * 2 and (threads == 1 or rows >= row.extent)
        sizes[row] = row.extent if is_whole else rows
        rows = max(rows // row.extent, 1)
    return sizes


def _prefetching(nests: list[Nest], scratch: list[Buffer]) -> list[Nest]:
    """The pass with most arithmetic prefetches the next block's input and this block's output.

    Otherwise memory would be idle in that pass, and arithmetic in the first and the last.
    """
    work = max(nest.points * nest.steps for nest in nests)
    passes = [nest for nest in nests if nest.points * nest.steps == work]
    busiest = max(passes[1:-1] + passes[:1] + passes[-1:], key=lambda nest: is_costly(*nest.values))
    position: Expr | int = 0
    for axis in (*busiest.axes, *busiest.reduced):
        position = position * axis.extent + axis
    upcoming: dict[Buffer, Expr] = {}
    for nest in passes:
        own = (*nest.axes, *nest.reduced)
        for read in (*reads(*nest.values), Read(nest.outputs[0], nest.offset)):
            form = linear(read.args[0])
            inner = replace(
                form, terms={term: n for term, n in form.terms.items() if term in own}, constant=0
            )
            is_dense = (
                form.is_affine and inner.bounds() == (0, work - 1) and len(inner.terms) < len(form.terms)
            )
            if is_dense and read.buffer not in scratch:
                is_ahead = read.buffer not in nest.outputs or nest is busiest
                start = form.plus(inner, -1).expression() + (work if is_ahead else 0)
                upcoming.setdefault(read.buffer, Read(read.buffer, start + position))
    return [replace(nest, upcoming=tuple(upcoming.values())) if nest is busiest else nest for nest in nests]
