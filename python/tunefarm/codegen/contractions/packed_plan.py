"""The roles of a GEMM's axes, its estimated cost, and the sizes of its blocks."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tunefarm.codegen import costs, loops
from tunefarm.codegen.contractions.filling import source_step
from tunefarm.codegen.contractions.methods import Settings
from tunefarm.codegen.contractions.operands import Operand, sole_constant
from tunefarm.codegen.contractions.panels import Panels
from tunefarm.codegen.contractions.products import Product, choose_product
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.staging import plain_read, staged_offset
from tunefarm.codegen.contractions.tiles import MOST_ROWS, Tile, is_short, store_cost, tile_shapes
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.loops import Blocking
from tunefarm.ir.expressions import Buffer, Point, Read, Var, reads, size_of, variables
from tunefarm.ir.ranges import at, linear, stride
from tunefarm.ir.sizes import Extent, Size, ceiling, most, round_up, smaller, typical

MOST_SCATTERED_ROWS = 9  # Each needs an address register.
FEWEST_COLUMNS_TO_TRANSPOSE = 128  # To repay a transposed copy of the scalars.


@dataclass(frozen=True)
class Gemm:
    """`row` joins the axes that only the scalars have, as `rows` says, except `repeats`.

    `problem` is in terms of `row`. With `is_transposed`, the output is contiguous along it.
    """

    cpu: Cpu
    problem: Contraction
    product: Product
    batch: list[Var]
    repeats: list[Var]
    row: Var
    rows: Point
    column: Var
    reduced: list[Var]
    is_transposed: bool
    scalars: Read | None
    constant: Buffer | None
    tiles: list[Tile]


def as_gemm(
    problem: Contraction,
    cpu: Cpu,
    a: Operand,
    b: Operand,
    constants: Collection[Buffer],
    product: Product | None = None,
) -> Gemm | None:
    columns = [axis for axis in problem.axes if axis not in a.axes and axis in b.axes]
    if not columns:
        return None
    lanes = cpu.lanes(problem.dtype)
    unit = next((axis for axis in problem.axes if loops.first_step(problem.place, axis) == 1), None)
    column = max(
        columns,
        key=lambda axis: (min(loops.planned(axis.extent), lanes), axis is unit, loops.planned(axis.extent)),
    )
    batch = [axis for axis in problem.axes if axis in b.axes and axis is not column]
    across = [axis for axis in problem.axes if axis not in b.axes]
    values = [problem.result, problem.place]
    product = product or choose_product(cpu, a, b, problem.reduced)

    row, repeats = Var("row", loops.volume(across)), []
    rows = loops.unflatten(row, across)
    if is_transposed := unit in across:
        merged, _, rows = loops.merge_axes(across, values)
        (row,) = variables(rows[unit]) if unit is not None else ()
        repeats = [axis for axis in merged if axis is not row]
    problem = replace(problem, result=at(problem.result, rows), place=at(problem.place, rows))

    product, reduced, scalars = _scalar_layout(product, problem.reduced)
    if (
        scalars is not None
        and typical(column.extent) >= FEWEST_COLUMNS_TO_TRANSPOSE
        and _is_strided(cpu, scalars, reduced)
    ):
        narrowed = product.operands[0]
        order = sorted(narrowed.coordinates, key=lambda each: each in reduced)
        product = replace(
            product, operands=(replace(narrowed, coordinates=tuple(order)), product.operands[1])
        )
        scalars = None
    offset = staged_offset(product.operands[0]) if scalars is None else scalars.offset
    pitch = stride(at(offset, rows), row)
    most_rows = MOST_ROWS if pitch is not None else MOST_SCATTERED_ROWS
    if (
        scalars is not None
        and pitch is not None
        and pitch != 0
        and pitch * size_of(scalars.dtype) % costs.WAY_BYTES == 0
    ):
        most_rows = costs.WAYS
    tiles = tile_shapes(
        cpu, row.extent, ceiling(loops.planned(column.extent), lanes), product.spare_registers, most_rows
    )
    others = {
        each.buffer for each in reads(a.value, problem.result, *(o for o in product.offsets if o is not None))
    }
    constant = sole_constant(
        product.operands[1], set(constants) - others if isinstance(loops.volume(reduced), int) else ()
    )
    return Gemm(
        cpu,
        problem,
        product,
        batch,
        repeats,
        row,
        rows,
        column,
        reduced,
        is_transposed,
        scalars,
        constant,
        tiles,
    )


def _scalar_layout(product: Product, axes: Sequence[Var]) -> tuple[Product, list[Var], Read | None]:
    """The order of the reduction, and the scalars if they can be read where they are."""
    a, b = product.operands
    scalars = plain_read(a.inlined, a.value.dtype)
    offset = staged_offset(a) if scalars is None else scalars.offset
    reduced = sorted(axes, key=lambda axis: -abs(loops.first_step(offset, axis) or 0))
    if product.group == 1:
        return product, reduced, scalars
    # Groups are neighbours in memory, along the axis that wastes least on padding.
    usable = [
        axis for axis in reduced if any(linear(a.index(each)).terms.get(axis) == 1 for each in a.coordinates)
    ]
    last = min(
        usable or reduced,
        key=lambda axis: (
            round_up(loops.planned(axis.extent), product.group) / loops.planned(axis.extent),
            stride(offset, axis) != 1,
        ),
    )
    if not usable:
        a = Operand(a.inlined, tuple(dict.fromkeys([*a.axes, last])), {})
    if scalars is None or stride(offset, last) != 1 or last.extent % product.group != 0:
        order = sorted(a.coordinates, key=lambda each: last in variables(a.index(each)))
        a, scalars = replace(a, coordinates=tuple(order)), None
    return replace(product, operands=(a, b)), [*(n for n in reduced if n is not last), last], scalars


def _is_strided(cpu: Cpu, scalars: Read, reduced: Sequence[Var]) -> bool:
    """Whether each step of the reduction would miss the caches and defeat their prefetchers."""
    step = abs(typical(linear(scalars.offset).terms.get(reduced[-1], 0))) * size_of(scalars.dtype)
    return (
        len(reduced) == 1 and step >= costs.ALIASING_BYTES and step * loops.work(reduced) > cpu.l2_bytes // 2
    )


def _steps(gemm: Gemm) -> Extent:
    return loops.volume(gemm.reduced[:-1]) * ceiling(gemm.reduced[-1].extent, gemm.product.group)


def estimate(gemm: Gemm) -> float:
    lanes, group = gemm.cpu.lanes(gemm.problem.dtype), gemm.product.group
    vectors, steps = ceiling(loops.planned(gemm.column.extent), lanes), typical(_steps(gemm))
    a, b = gemm.product.operands
    value = b.inlined
    if gemm.constant is not None:
        packing = 0.0
    elif abs(source_step(value, gemm.column) or 0) in (1, 2):
        packing = costs.COPY + group * (group > 1) + costs.COPY * bool(b.windows)
    else:
        is_across = any(source_step(value, axis) in (1, -1) for axis in gemm.reduced)
        packing = costs.TRANSPOSED_COPY if is_across else costs.LANE_MOVE * lanes * group
    writing = costs.TRANSPOSED_STORE if gemm.is_transposed else store_cost(gemm.problem, gemm.column, lanes)
    each = loops.work(gemm.repeats) * (
        gemm.tiles[0].cost * (costs.SPLIT_STEP if gemm.product.saturates else 1) * steps
        + typical(gemm.row.extent) * (vectors * writing + costs.TILE_ROW)
    )
    is_across = abs(source_step(a.value, a.coordinates[-1]) or 0) > 2
    copy = 0 if gemm.scalars is not None else costs.COPY + costs.TRANSPOSED_COPY * group * is_across
    return (
        loops.work(gemm.batch) * (each + packing * steps * vectors)
        + copy * loops.work(a.coordinates) / lanes / group
    )


@dataclass(frozen=True)
class GemmBlocks:
    """MR is the tile's, and NR, NC and KC are the panels'."""

    tile: Tile
    panels: Panels
    mc: Blocking
    row_tasks: int  # Among how many tasks the blocks of rows are shared.
    is_buffered: bool  # Whether sums go through memory on their way to the output.
    is_parallel: bool


def choose_blocks(gemm: Gemm, settings: Settings) -> GemmBlocks:
    """Blocks fit the caches at the largest sizes, and are shared among threads for the typical ones."""
    cpu, problem, tile = gemm.cpu, gemm.problem, settings.ranked(gemm.tiles)
    size, rows, k = size_of(problem.dtype), gemm.row.extent, gemm.reduced[0].extent
    nr = tile.vectors * cpu.lanes(problem.dtype)
    panel_count, panel_bytes = ceiling(gemm.column.extent, nr), most(_steps(gemm)) * nr * size

    kc = k
    if gemm.product.group == 1 and panel_bytes * 100 > cpu.l2_bytes * settings.depth * 0.3:
        wanted = most(k) * (cpu.l2_bytes / 8 * settings.depth / 100) / panel_bytes
        if (limit := loops.even_size(most(k), wanted, 16 if most(k) > 256 else 1)) < most(k):
            kc = limit if isinstance(k, int) else smaller(ceiling(k, ceiling(k, limit)), limit)
    panel_bytes = panel_bytes * most(kc) // most(k)

    batch = max(loops.work(gemm.batch), 1)
    is_near = (
        loops.work(gemm.product.operands[0].coordinates) // batch * size // gemm.product.group
        <= cpu.l2_bytes // 2
    )
    block_bytes = (
        cpu.l1_bytes if is_near and gemm.constant else cpu.l2_bytes / (4 if is_near or gemm.constant else 3)
    )
    count = loops.even_size(most(panel_count), block_bytes * settings.width / 100 / panel_bytes)

    threads, row_tasks = cpu.threads if problem.products >= costs.PARALLEL_PRODUCTS else 1, 1
    if threads > 1 and batch % threads and batch < 4 * threads:
        all_rows, all_panels = (
            max(typical(rows * loops.volume(gemm.repeats)), 1),
            max(typical(panel_count), 1),
        )

        # Tasks that share rows repeat the packing, and tasks that share columns each read all the scalars.
        def time(option: tuple[int, int]) -> float:
            panels, parts = option
            rounds = ceiling(batch * ceiling(all_panels, panels) * parts, threads)
            return rounds * (
                panels * (all_rows / parts + (2 if gemm.constant else 8)) + 0.02 * all_rows / parts
            )

        options = itertools.product(
            range(min(count, all_panels), 0, -1), range(1, min(threads, all_rows) + 1)
        )
        count, row_tasks = min(options, key=time)

    is_buffered = gemm.is_transposed or kc != k or not is_short(problem.result)
    budget = cpu.l2_bytes if kc != k else cpu.l2_bytes / 16
    highest = int(max(budget * settings.height / 100 / (count * nr * size), 4 * tile.mr))
    tasks = row_tasks if loops.volume(gemm.repeats) % row_tasks != 0 else 1
    if isinstance(rows, Size):
        mc = Blocking(rows, highest if is_buffered else rows, tile.mr, tasks)
    else:
        height = loops.exact_size(rows, loops.even_size(rows, highest), shrink=2 / 3) if is_buffered else rows
        mc = Blocking(rows, height if tasks == 1 else ceiling(rows, round_up(ceiling(rows, height), tasks)))
    value = gemm.product.operands[1].inlined
    panels = Panels(value, gemm.column, gemm.reduced, problem.dtype, gemm.product.group, nr, count, kc)
    return GemmBlocks(tile, panels, mc, row_tasks, is_buffered, threads > 1)
