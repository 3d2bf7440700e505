"""The roles of a matrix product's axes, its estimated cost, and the sizes of its blocks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tunefarm.codegen.contractions.axes import (
    Point,
    at,
    ceiling,
    even_size,
    first_step,
    merge_axes,
    round_up,
    unflatten,
    volume,
)
from tunefarm.codegen.contractions.constants import sole_constant
from tunefarm.codegen.contractions.filling import source_step
from tunefarm.codegen.contractions.methods import SMALLEST_PARALLEL_WORK, Settings
from tunefarm.codegen.contractions.operands import Operand
from tunefarm.codegen.contractions.panels import Panels
from tunefarm.codegen.contractions.products import Product, choose_product
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.staging import (
    ALIASING_BYTES,
    plain_read,
    staged_offset,
)
from tunefarm.codegen.contractions.tiles import (
    MOST_ROWS,
    Tile,
    is_short,
    tile_shapes,
)
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.indices import linear, stride
from tunefarm.codegen.vectorize import reads
from tunefarm.ir.expressions import (
    Buffer,
    Read,
    Var,
    size_of,
    variables,
)

MOST_SCATTERED_ROWS = 9  # Each needs an address register.
FEWEST_COLUMNS_TO_TURN = 128  # To repay a transposed copy of the scalars.
CACHE_WAY_BYTES = 4096
MOST_ALIASED_ROWS = 6  # Rows that lie whole ways apart share one set of the first cache.


@dataclass(frozen=True)
class Plan:
    """`row` joins the axes that only the scalars have, as `rows` says, except `repeats`.

    `problem` is in terms of `row`. With `turn`, the output is contiguous along it.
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
    turn: bool
    scalars: Read | None
    constant: Buffer | None
    tiles: list[Tile]


def plan_product(
    problem: Contraction, cpu: Cpu, a: Operand, b: Operand, constants: Collection[Buffer]
) -> Plan | None:
    columns = [axis for axis in problem.axes if axis not in a.axes and axis in b.axes]
    if not columns:
        return None
    lanes = cpu.lanes(problem.dtype)
    unit = next((axis for axis in problem.axes if first_step(problem.place, axis) == 1), None)
    column = max(columns, key=lambda axis: (min(axis.extent, lanes), axis is unit, axis.extent))
    batch = [axis for axis in problem.axes if axis in b.axes and axis is not column]
    across = [axis for axis in problem.axes if axis not in b.axes]
    values = [problem.result, problem.place]
    product = choose_product(cpu, a, b, problem.reduced)

    row, repeats = Var("row", volume(across)), []
    rows = unflatten(row, across)
    if turn := unit in across:
        merged, _, rows = merge_axes(across, values)
        (row,) = variables(rows[unit]) if unit is not None else ()
        repeats = [axis for axis in merged if axis is not row]
    problem = replace(problem, result=at(problem.result, rows), place=at(problem.place, rows))

    product, reduced, scalars = _scalar_layout(product, problem.reduced)
    if scalars is not None and column.extent >= FEWEST_COLUMNS_TO_TURN and _is_strided(cpu, scalars, reduced):
        narrowed = product.operands[0]
        order = sorted(narrowed.coordinates, key=lambda each: each in reduced)
        product = replace(
            product, operands=(replace(narrowed, coordinates=tuple(order)), product.operands[1])
        )
        scalars = None
    offset = staged_offset(product.operands[0]) if scalars is None else scalars.args[0]
    pitch = stride(at(offset, rows), row)
    most_rows = MOST_ROWS if pitch is not None else MOST_SCATTERED_ROWS
    if scalars is not None and pitch and pitch * size_of(scalars.dtype) % CACHE_WAY_BYTES == 0:
        most_rows = MOST_ALIASED_ROWS
    tiles = tile_shapes(cpu, row.extent, ceiling(column.extent, lanes), product.spare_registers, most_rows)
    others = {
        each.buffer for each in reads(a.value, problem.result, *(o for o in product.offsets if o is not None))
    }
    constant = sole_constant(product.operands[1].value, set(constants) - others)
    return Plan(
        cpu, problem, product, batch, repeats, row, rows, column, reduced, turn, scalars, constant, tiles
    )


def _scalar_layout(product: Product, axes: Sequence[Var]) -> tuple[Product, list[Var], Read | None]:
    """The order of the reduction, and the scalars if they can be read where they are."""
    a, b = product.operands
    scalars = plain_read(a.inlined, a.value.dtype)
    offset = staged_offset(a) if scalars is None else scalars.args[0]
    reduced = sorted(axes, key=lambda axis: -abs(stride(offset, axis) or 0))
    if product.group == 1:
        return product, reduced, scalars
    # Groups are neighbours in memory, along the axis that wastes least on padding.
    usable = [
        axis for axis in reduced if any(linear(a.index(each)).terms.get(axis) == 1 for each in a.coordinates)
    ]
    last = min(
        usable or reduced,
        key=lambda axis: (round_up(axis.extent, product.group) / axis.extent, stride(offset, axis) != 1),
    )
    if not usable:
        a = Operand(a.inlined, tuple(dict.fromkeys([*a.axes, last])), {})
    if scalars is None or stride(offset, last) != 1 or last.extent % product.group:
        order = sorted(a.coordinates, key=lambda each: last in variables(a.index(each)))
        a, scalars = replace(a, coordinates=tuple(order)), None
    return replace(product, operands=(a, b)), [*(n for n in reduced if n is not last), last], scalars


def _is_strided(cpu: Cpu, scalars: Read, reduced: Sequence[Var]) -> bool:
    """Whether each step of the reduction would miss the caches and defeat their prefetchers."""
    step = abs(stride(scalars.args[0], reduced[-1]) or 0) * size_of(scalars.dtype)
    return len(reduced) == 1 and step >= ALIASING_BYTES and step * reduced[0].extent > cpu.l2_bytes // 2


def _steps(plan: Plan) -> int:
    return volume(plan.reduced[:-1]) * ceiling(plan.reduced[-1].extent, plan.product.group)


def estimate(plan: Plan) -> float:
    lanes, group = plan.cpu.lanes(plan.problem.dtype), plan.product.group
    vectors, steps = ceiling(plan.column.extent, lanes), _steps(plan)
    a, b = plan.product.operands
    value = b.inlined
    if plan.constant is not None:
        packing = 0.0
    elif abs(source_step(value, plan.column) or 0) in (1, 2):
        packing = 3.0 + group * (group > 1) + 3 * bool(b.windows)
    else:
        is_turned = any(source_step(value, axis) in (1, -1) for axis in plan.reduced)
        packing = 6.0 if is_turned else 2.0 * lanes * group
    writing = 8 if plan.turn else 2 if first_step(plan.problem.place, plan.column) == 1 else 2 * lanes
    each = volume(plan.repeats) * (plan.tiles[0].cost * steps + plan.row.extent * (vectors * writing + 4))
    is_turned = abs(source_step(a.value, a.coordinates[-1]) or 0) > 2
    staging = (
        0 if plan.scalars is not None else (3 + 6 * group * is_turned) * volume(a.coordinates) / lanes / group
    )
    return volume(plan.batch) * (each + packing * steps * vectors) + staging


@dataclass(frozen=True)
class Blocks:
    tile: Tile
    panels: Panels
    height: int  # The rows of a block.
    shares: int  # Among how many tasks the blocks of rows are shared.
    is_buffered: bool  # Whether sums go through memory on their way to the output.
    is_parallel: bool


def choose_blocks(plan: Plan, settings: Settings) -> Blocks:
    cpu, problem, tile = plan.cpu, plan.problem, settings.ranked(plan.tiles)
    size, rows, first = size_of(problem.dtype), plan.row.extent, plan.reduced[0].extent
    width = tile.vectors * cpu.lanes(problem.dtype)
    panel_count, steps = ceiling(plan.column.extent, width), _steps(plan)
    all_rows = rows * volume(plan.repeats)
    panel_bytes = steps * width * size

    depth = first
    if plan.product.group == 1 and panel_bytes * 100 > cpu.l2_bytes * settings.depth * 0.3:
        wanted = cpu.l2_bytes / 8 * settings.depth / 100
        depth = min(even_size(first, first * wanted / panel_bytes, 16 if first > 256 else 1), first)
    panel_bytes = panel_bytes * depth // first

    scalar_bytes = (
        volume(plan.product.operands[0].coordinates) // volume(plan.batch) * size // plan.product.group
    )
    is_near = scalar_bytes <= cpu.l2_bytes // 2
    block_bytes = (
        cpu.l1_bytes if is_near and plan.constant else cpu.l2_bytes / (4 if is_near or plan.constant else 3)
    )
    count = even_size(panel_count, block_bytes * settings.width / 100 / panel_bytes)

    threads = cpu.threads if problem.products >= SMALLEST_PARALLEL_WORK else 1
    batch, shares = volume(plan.batch), 1
    if threads > 1 and batch % threads and batch < 4 * threads:
        # Tasks that share rows repeat the packing, and tasks that share columns each read all the scalars.
        def time(option: tuple[int, int]) -> float:
            panels, parts = option
            rounds = ceiling(batch * ceiling(panel_count, panels) * parts, threads)
            return rounds * (
                panels * (all_rows / parts + (2 if plan.constant else 8)) + 0.02 * all_rows / parts
            )

        options = [(n, parts) for n in range(count, 0, -1) for parts in range(1, min(threads, all_rows) + 1)]
        count, shares = min(options, key=time)

    is_buffered = plan.turn or depth < first or not is_short(problem.result)
    height = rows
    if is_buffered:
        budget = cpu.l2_bytes if depth < first else cpu.l2_bytes / 16
        most = max(budget * settings.height / 100 / (count * width * size), 4 * tile.rows)
        height = ceiling(rows, ceiling(rows, int(most)))
        height = next((n for n in range(height, height * 2 // 3, -1) if rows % n == 0), height)
    if shares > 1 and volume(plan.repeats) % shares:
        height = ceiling(rows, round_up(ceiling(rows, height), shares))
    value = plan.product.operands[1].inlined
    panels = Panels(value, plan.column, plan.reduced, problem.dtype, plan.product.group, width, count, depth)
    return Blocks(tile, panels, height, shares, is_buffered, threads > 1)
