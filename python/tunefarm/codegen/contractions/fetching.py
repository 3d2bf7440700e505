"""What a tile of a matrix product asks for, so that it is in the cache when a later tile needs it."""

from collections.abc import Sequence

from tunefarm.codegen.contractions.packed_plan import Gemm, GemmBlocks
from tunefarm.codegen.contractions.panels import Panels
from tunefarm.codegen.contractions.tiles import Lookahead
from tunefarm.codegen.costs import LINE_BYTES
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.loops import volume
from tunefarm.ir.expressions import Buffer, Const, Expr, Point, Read, reads, size_of
from tunefarm.ir.ranges import at, linear, stride
from tunefarm.ir.sizes import Extent, ceiling, larger, typical
from tunefarm.ir.statements import Body


def next_source(
    cpu: Cpu, panels: Panels, point: Point, block: Expr, depth_block: Expr, tile: Expr, tiles: Extent
) -> list[Lookahead]:
    """A tile's share of the matrix from which the next block will be packed."""
    source = max(reads(panels.value), key=lambda read: typical(read.buffer.size))
    buffer, offset = source.buffer, source.offset
    if _is_near(cpu, buffer) or len(panels.reduced) > 1 or not linear(offset).is_affine:
        return []
    (axis,), columns, following = panels.reduced, panels.nc, depth_block + 1
    down, across = stride(offset, axis), stride(offset, panels.column)
    left = (block + following // panels.depth_blocks) * columns
    start = at(offset, {**point, panels.column: left, axis: following % panels.depth_blocks * panels.kc})
    if (down, across) == (1, panels.kc):
        return [Lookahead.share(buffer, start, panels.steps, columns * panels.kc, tile, tiles)]
    if across != 1 or down is None or down == 0:
        return []
    # Each tile takes a strip of the columns, in one of the rows that make up a group.
    each = ceiling(columns, larger(tiles // panels.group, 1))
    start += tile // panels.group * each + tile % panels.group * down
    return [Lookahead(buffer, start, down * panels.group, each)]


def next_rows(gemm: Gemm, blocks: GemmBlocks, scalars: Read, row: Point, panel: Expr) -> list[Lookahead]:
    """A panel's share of the scalars of the next tile, if those are one run in memory."""
    panels, offset, length = blocks.panels, scalars.offset, volume(gemm.reduced)
    if _is_near(gemm.cpu, scalars.buffer) or panels.depth_blocks != 1 or stride(offset, gemm.row) != length:
        return []
    size = blocks.tile.mr * length
    start = at(offset, {**row, **dict.fromkeys(gemm.reduced, Const(0))}) + size
    return [Lookahead.share(scalars.buffer, start, panels.steps, size, panel, panels.count)]


def fetch_results(body: Body, gemm: Gemm, corners: Sequence[Point], width: int) -> None:
    """The lines that a tile will write, and those of a residual, arrive while it multiplies.

    Its rows lie too far apart for the CPU to foresee them.
    """
    problem = gemm.problem
    for each in dict.fromkeys([Read(problem.output, problem.place), *reads(problem.result)]):
        if _is_near(gemm.cpu, each.buffer) or stride(each.offset, gemm.column) != 1 or reads(each.offset):
            continue
        for start in dict.fromkeys(at(each.offset, corner) for corner in corners):
            for n in range(0, width, LINE_BYTES // size_of(each.buffer.dtype)):
                body.prefetch(each.buffer, start + n, level=2)


def _is_near(cpu: Cpu, buffer: Buffer) -> bool:
    return typical(buffer.size) * size_of(buffer.dtype) <= cpu.l2_bytes // 2
