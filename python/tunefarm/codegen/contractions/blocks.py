"""Cuts a contraction into blocks, which threads share and whose operands are staged within the cache."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tunefarm.codegen import costs
from tunefarm.codegen.contractions.methods import Settings
from tunefarm.codegen.contractions.operands import Operand
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.staging import Span, plain_read, stage, staged_extents
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.loops import Blocking, even_size, exact_size, work
from tunefarm.ir.expressions import Point, Var, size_of, variables
from tunefarm.ir.ranges import at
from tunefarm.ir.sizes import ceiling, fixed, most, product, smaller, typical
from tunefarm.ir.statements import Body

LEAST_REUSE_TO_STAGE = 16


def is_worth_staging(problem: Contraction, operand: Operand) -> bool:
    if plain_read(operand.inlined, operand.value.dtype) is not None:
        return False
    return bool(operand.windows) or problem.products >= LEAST_REUSE_TO_STAGE * work(operand.coordinates)


def blocks(
    body: Body,
    cpu: Cpu,
    problem: Contraction,
    staged: Sequence[bool],
    tile: Mapping[Var, int],
    settings: Settings,
    limits: Mapping[Var, int] | None = None,
) -> Iterator[Contraction]:
    """One block, inside the loops over all. Its axes correspond to the problem's, and may have extent 1."""
    copied = [operand for operand, is_staged in zip(problem.operands, staged, strict=True) if is_staged]
    cuts = {axis: Blocking(axis.extent, axis.extent, tile.get(axis, 1)) for axis in problem.axes}
    cuts |= {axis: replace(cuts[axis], size=smaller(axis.extent, n)) for axis, n in (limits or {}).items()}
    windowed = variables(*(index for operand in copied for index in operand.windows.values()))

    def staged_bytes(axis: Var) -> int:
        extents = {each: cut.typical_size for each, cut in cuts.items()}
        return sum(
            typical(product(staged_extents(o, extents))) * size_of(o.value.dtype)
            for o in copied
            if axis in o.axes
        )

    def shrink(axis: Var, wanted: float) -> None:
        cut = cuts[axis]
        if isinstance(axis.extent, int):
            size = min(even_size(axis.extent, wanted, cut.step), fixed(cut.size))
            cuts[axis] = replace(cut, size=exact_size(axis.extent, size, cut.step))
        else:
            cuts[axis] = replace(cut, size=min(max(int(wanted) // cut.step, 1) * cut.step, most(cut.size)))

    for axis in problem.axes:
        # Blocks of a window overlap, and a tile's axes reuse the other operand, so those are kept large.
        budget = (
            cpu.l2_bytes // 4 if axis in windowed or axis in tile else cpu.l1_bytes // 2
        ) * settings.height
        if (size := staged_bytes(axis) * 100) > (budget if cuts[axis].is_fixed else 0):
            shrink(axis, cuts[axis].typical_size * budget / size)
    is_parallel = cpu.threads > 1 and problem.products >= costs.PARALLEL_PRODUCTS
    for axis in sorted(problem.axes, key=lambda axis: axis in tile) if is_parallel else ():
        count = typical(product(cut.count for cut in cuts.values()))
        if count % cpu.threads and count < 4 * cpu.threads:
            if cuts[axis].is_fixed:
                shrink(axis, ceiling(cuts[axis].typical_size, cpu.threads))
            else:
                cuts[axis] = replace(cuts[axis], tasks=cpu.threads)

    with body.loops([cut.count for cut in cuts.values()], parallel=is_parallel) as indices:
        parts = {
            axis: cut.block(body, index) for (axis, cut), index in zip(cuts.items(), indices, strict=True)
        }
        spans = {axis: Span(start, Var(axis.name, extent)) for axis, (start, extent) in parts.items()}
        point: Point = {axis: span.start + span.inner for axis, span in spans.items()}
        values = [
            stage(body, cpu, operand, spans) if is_staged else at(operand.inlined, point)
            for operand, is_staged in zip(problem.operands, staged, strict=True)
        ]
        a, b = (Operand(value, tuple(variables(value)), {}) for value in values)
        axes = tuple(span.inner for span in spans.values())
        result, place = at(problem.result, point), at(problem.place, point)
        yield replace(problem, axes=axes, operands=(a, b), result=result, place=place)
