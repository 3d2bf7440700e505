"""Cuts a convolution over a large image into bands, so that the padded copy of each stays in the cache."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from tunefarm.codegen.contractions.axes import Point, at, block_start, ceiling, even_size, volume
from tunefarm.codegen.contractions.methods import Method, Settings
from tunefarm.codegen.contractions.operands import Operand
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.staging import staged_extents
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.indices import linear
from tunefarm.codegen.vectorize import reads
from tunefarm.ir.expressions import Buffer, Const, Expr, Var, size_of, variables
from tunefarm.ir.statements import Body

Methods = Callable[[Contraction, Cpu, Collection[Buffer]], Iterable[Method]]

FEWEST_POSITIONS = 256  # Each band packs the weights, or reads them, again.


def in_bands(
    problem: Contraction, cpu: Cpu, constants: Collection[Buffer], methods: Methods
) -> Iterator[Method]:
    """The same methods, each run band by band if the image is large."""
    weights, image = sorted(problem.operands, key=lambda operand: len(operand.windows))
    extents = _band_extents([axis for axis in problem.axes if axis not in weights.axes], image, cpu)
    if not extents:
        yield from methods(problem, cpu, constants)
        return
    packable = set(constants) - {each.buffer for each in reads(image.value)}
    counts = [ceiling(axis.extent, extent) for axis, extent in extents.items()]
    count = math.prod(counts)
    is_parallel = cpu.threads > 1 and (count % cpu.threads == 0 or count >= 8 * cpu.threads)
    inner = replace(cpu, threads=1) if is_parallel else cpu

    def emit(name: str, body: Body, settings: Settings) -> None:
        with body.loops(counts, parallel=is_parallel) as indices:
            starts = {
                axis: body.let(block_start(index, extent, axis.extent), extent=axis.extent - extent + 1)
                for (axis, extent), index in zip(extents.items(), indices, strict=True)
            }
            found = {each.name: each for each in methods(_band(problem, extents, starts), inner, packable)}
            found[name].emit(body, settings)

    anywhere = {axis: Var("start", axis.extent - extent + 1) for axis, extent in extents.items()}
    for method in methods(_band(problem, extents, anywhere), inner, packable):
        yield Method(method.name, method.cost * count, partial(emit, method.name))


def _band_extents(positions: list[Var], image: Operand, cpu: Cpu) -> dict[Var, int]:
    """For the outer axes of the image that are cut."""
    extents: dict[Var, int] = {}

    def staged_bytes() -> int:
        return math.prod(staged_extents(image, extents)) * size_of(image.value.dtype)

    if not image.windows or staged_bytes() <= cpu.l2_bytes:
        return {}
    for n, axis in enumerate(positions):
        fitting = axis.extent * cpu.l2_bytes / 3 / staged_bytes()
        wanted = max(fitting, ceiling(FEWEST_POSITIONS, volume(positions[n + 1 :])))
        size = even_size(axis.extent, wanted)
        if size < axis.extent:
            extents[axis] = next((n for n in range(size, size // 2, -1) if axis.extent % n == 0), size)
        if size > 1:
            break
    return extents


def _band(problem: Contraction, extents: Mapping[Var, int], starts: Mapping[Var, Expr]) -> Contraction:
    renamed = {axis: Var(axis.name, extent) for axis, extent in extents.items()}
    local: Point = {axis: new if new.extent > 1 else Const(0) for axis, new in renamed.items()}
    moved: Point = {axis: starts[axis] + local[axis] for axis in extents}

    def cut(operand: Operand) -> Operand:
        point, coordinates = dict(moved), []
        windows: Point = {}
        for old, extent in zip(operand.coordinates, staged_extents(operand, extents), strict=True):
            new = renamed.get(old, old)
            if old in operand.windows:
                index, new = at(operand.index(old), local), Var(old.name, extent)
                windows[new] = index - int(linear(index).bounds()[0])
                point[old] = at(operand.index(old), moved) - windows[new] + new
            coordinates += [new] if variables(local.get(old, old)) else []
        return Operand(at(operand.value, point), tuple(coordinates), windows)

    a, b = map(cut, problem.operands)
    axes = tuple(new for axis in problem.axes if (new := renamed.get(axis, axis)).extent > 1)
    return replace(
        problem, axes=axes, operands=(a, b), result=at(problem.result, moved), place=at(problem.place, moved)
    )
