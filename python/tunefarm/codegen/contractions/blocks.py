"""Cuts a contraction into blocks, which threads share and whose operands are staged within the cache."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tunefarm.codegen.contractions.axes import Point, at, block_start, ceiling, even_size, volume
from tunefarm.codegen.contractions.methods import SMALLEST_PARALLEL_WORK, Settings
from tunefarm.codegen.contractions.operands import Operand
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.staging import Span, plain_read, stage, staged_extents
from tunefarm.codegen.cpu import Cpu
from tunefarm.ir.expressions import Var, size_of, variables
from tunefarm.ir.statements import Body

LEAST_REUSE_TO_STAGE = 16


def is_worth_staging(problem: Contraction, operand: Operand) -> bool:
    if plain_read(operand.inlined, operand.value.dtype) is not None:
        return False
    return bool(operand.windows) or problem.products >= LEAST_REUSE_TO_STAGE * volume(operand.coordinates)


def blocks(
    body: Body,
    cpu: Cpu,
    problem: Contraction,
    staged: Sequence[bool],
    tile: Mapping[Var, int],
    settings: Settings,
    most: Mapping[Var, int] | None = None,
) -> Iterator[Contraction]:
    """One block, inside the loops over all. Its axes correspond to the problem's, and may have extent 1."""
    copied = [operand for operand, is_staged in zip(problem.operands, staged, strict=True) if is_staged]
    extents = {axis: min(axis.extent, (most or {}).get(axis, axis.extent)) for axis in problem.axes}
    windowed = variables(*(index for operand in copied for index in operand.windows.values()))

    def staged_bytes(axis: Var) -> int:
        sizes = (
            math.prod(staged_extents(o, extents)) * size_of(o.value.dtype) for o in copied if axis in o.axes
        )
        return sum(sizes)

    def shrink(axis: Var, wanted: float) -> None:
        size = min(even_size(axis.extent, wanted, tile.get(axis, 1)), extents[axis])
        exact = (n for n in range(size, size // 2, -tile.get(axis, 1)) if axis.extent % n == 0)
        extents[axis] = next(exact, size)

    for axis in problem.axes:
        # Blocks of a window overlap, and a tile's axes reuse the other operand, so those are kept large.
        budget = cpu.l2_bytes // 4 if axis in windowed or axis in tile else cpu.l1_bytes // 2
        if (size := staged_bytes(axis) * 100) > budget * settings.height:
            shrink(axis, extents[axis] * budget * settings.height / size)
    is_parallel = cpu.threads > 1 and problem.products >= SMALLEST_PARALLEL_WORK
    for axis in sorted(problem.axes, key=lambda axis: axis in tile) if is_parallel else ():
        count = math.prod(ceiling(each.extent, extents[each]) for each in problem.axes)
        if count % cpu.threads and count < 4 * cpu.threads:
            shrink(axis, ceiling(extents[axis], cpu.threads))

    counts = [ceiling(axis.extent, extents[axis]) for axis in problem.axes]
    with body.loops(counts, parallel=is_parallel) as indices:
        spans = {
            axis: Span(block_start(index, extents[axis], axis.extent), Var(axis.name, extents[axis]))
            for axis, index in zip(problem.axes, indices, strict=True)
        }
        point: Point = {axis: span.start + span.inner for axis, span in spans.items()}
        values = [
            stage(body, cpu, operand, spans) if is_staged else at(operand.inlined, point)
            for operand, is_staged in zip(problem.operands, staged, strict=True)
        ]
        a, b = (Operand(value, tuple(variables(value)), {}) for value in values)
        axes = tuple(span.inner for span in spans.values())
        yield replace(
            problem,
            axes=axes,
            operands=(a, b),
            result=at(problem.result, point),
            place=at(problem.place, point),
        )


def points(body: Body, axes: Sequence[Var]) -> Iterator[Point]:
    """One point, inside the loops over all."""
    with body.loops([axis.extent for axis in axes]) as indices:
        yield dict(zip(axes, indices, strict=True))
