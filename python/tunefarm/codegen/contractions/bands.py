"""Cuts a convolution over a large image into bands, so that the padded copy of each stays in the cache.

A GEMM of constant weights and many rows is cut likewise, so that its rows are not read and written in long,
narrow strips.

for each band (some images, or some rows of one):        # threads share these
    stage the band with its padding
    GEMM over the band

A plain GEMM over a long range of rows is cut in the same way.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from tunefarm.codegen.contractions.methods import Method, Settings
from tunefarm.codegen.contractions.operands import Operand, sole_constant
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.staging import staged_extents
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.loops import Blocking, even_size, exact_size, volume
from tunefarm.ir.expressions import Buffer, Const, Expr, Point, Var, reads, size_of, variables
from tunefarm.ir.ranges import at, linear
from tunefarm.ir.sizes import Extent, Size, ceiling, larger, least, most, product, typical
from tunefarm.ir.statements import Body

Methods = Callable[[Contraction, Cpu, Collection[Buffer]], Iterable[Method]]

FEWEST_POSITIONS = 256  # Each band packs the weights, or reads them, again.


def in_bands(
    problem: Contraction, cpu: Cpu, constants: Collection[Buffer], methods: Methods
) -> Iterator[Method]:
    """The same methods, each run band by band if the image is large."""
    weights, image = sorted(
        problem.operands, key=lambda each: (len(each.windows), not sole_constant(each, constants))
    )
    positions = [axis for axis in problem.axes if axis not in weights.axes]
    cuts = _cuts(positions, image, cpu) if image.windows or sole_constant(weights, constants) else {}
    if not cuts:
        yield from methods(problem, cpu, constants)
        return
    packable = set(constants) - {each.buffer for each in reads(image.value)}
    count = typical(product(cut.count for cut in cuts.values()))
    is_parallel = cpu.threads > 1 and (count % cpu.threads == 0 or count >= 8 * cpu.threads)
    inner = replace(cpu, threads=1) if is_parallel else cpu

    def in_each_band(body: Body) -> Iterator[Method]:
        with body.loops([cut.count for cut in cuts.values()], parallel=is_parallel) as indices:
            starts, extents = {}, {}
            for (axis, cut), index in zip(cuts.items(), indices, strict=True):
                start, extents[axis] = cut.block(body, index)
                starts[axis] = body.let(start, extent=axis.extent - least(extents[axis]) + 1)
            yield from methods(band(problem, extents, starts), inner, packable)

    def emit(name: str, body: Body, settings: Settings) -> None:
        for method in in_each_band(body):
            if method.name == name:
                method.emit(body, settings)

    banded = [replace(m, cost=m.cost * count, emit=partial(emit, m.name)) for m in in_each_band(Body())]
    if image.windows or isinstance(volume(positions), Size):
        yield from banded
        return
    # Stored knobs name the whole GEMM of a fixed shape, so its bands are a further method, ranked just above.
    for whole in methods(problem, cpu, constants):
        twins = (each for each in banded if each.name == whole.name and each.packs)
        yield from (replace(each, name=f"{each.name}_banded", cost=whole.cost) for each in twins)
        yield whole


def _cuts(positions: list[Var], image: Operand, cpu: Cpu) -> dict[Var, Blocking]:
    """For the outer axes of the image that are cut. Where it has run-time sizes, so do the bands."""
    cuts: dict[Var, Blocking] = {}

    def staged_bytes(changed: Mapping[Var, Extent]) -> Extent:
        return product(staged_extents(image, {**dict.fromkeys(cuts, 1), **changed})) * size_of(
            image.value.dtype
        )

    if most(staged_bytes({})) <= cpu.l2_bytes:
        return {}
    for n, axis in enumerate(positions):
        extent, whole = axis.extent, staged_bytes({})
        size = ceiling(FEWEST_POSITIONS, larger(volume(positions[n + 1 :]), 1))
        if isinstance(extent, int) and isinstance(whole, int) and isinstance(size, int):
            size = even_size(extent, max(extent * cpu.l2_bytes / 3 / whole, size))
            cut = Blocking(extent, exact_size(extent, size))
        else:
            size = larger(
                size, cpu.l2_bytes // 2 // larger(staged_bytes({axis: 2}) - staged_bytes({axis: 1}), 1)
            )
            cut = Blocking(
                extent, even_size(extent, size) if isinstance(extent, int) and isinstance(size, int) else size
            )
        if cut.count != 1:
            cuts[axis] = cut
        if least(size) > 1:
            break
    return cuts


def _row_cuts(positions: list[Var], rows: Operand, cpu: Cpu) -> dict[Var, Blocking]:
    """A GEMM reads all its rows for each block of columns, and a range may have far more than is typical."""
    row_bytes = most(volume([each for each in rows.axes if each not in positions])) * size_of(
        rows.value.dtype
    )
    count, total = max(cpu.l2_bytes // 2 // max(row_bytes, 1), FEWEST_POSITIONS), volume(positions)
    if isinstance(total, int) or most(total) < 4 * count or len(positions) > 2:
        return {}
    return {positions[0]: Blocking(positions[0].extent, ceiling(count, larger(volume(positions[1:]), 1)))}


def band(problem: Contraction, extents: Mapping[Var, Extent], starts: Mapping[Var, Expr]) -> Contraction:
    """The part of the problem in which some axes have these starts and extents."""
    renamed = {axis: Var(axis.name, extent) for axis, extent in extents.items()}
    local: Point = {axis: new if new.extent != 1 else Const(0) for axis, new in renamed.items()}
    moved: Point = {axis: starts[axis] + local[axis] for axis in extents}

    def cut(operand: Operand) -> Operand:
        point, coordinates = dict(moved), []
        windows: Point = {}
        for old, extent in zip(operand.coordinates, staged_extents(operand, extents), strict=True):
            new = renamed.get(old, old)
            if old in operand.windows:
                index, new = at(operand.index(old), local), Var(old.name, extent)
                windows[new] = index - linear(index).span()[0]
                point[old] = at(operand.index(old), moved) - windows[new] + new
            coordinates += [new] if variables(local.get(old, old)) else []
        return Operand(at(operand.value, point), tuple(coordinates), windows)

    a, b = map(cut, problem.operands)
    axes = tuple(new for axis in problem.axes if (new := renamed.get(axis, axis)).extent != 1)
    return replace(
        problem, axes=axes, operands=(a, b), result=at(problem.result, moved), place=at(problem.place, moved)
    )
