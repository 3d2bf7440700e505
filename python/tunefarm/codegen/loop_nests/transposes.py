"""Element-wise work that reads across the rows it writes. Square tiles are transposed in registers.

for each strip of the output's columns:          # its lines of the input stay in the cache
    for each tile down the strip, and across it:
        load a square, transpose it, and compute and store each row
"""

from tunefarm.codegen import costs
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.loop_nests.choices import Choices
from tunefarm.codegen.loop_nests.nests import Nest, store_result, vector_lanes
from tunefarm.codegen.loop_nests.rewriting import is_costly
from tunefarm.codegen.loops import chunks, first_step, planned, power_of_two_below
from tunefarm.codegen.vectorize import vectorize
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Expr, Point, Read, Var
from tunefarm.ir.ranges import at, may_fault, simplify, stride
from tunefarm.ir.sizes import ceiling, most
from tunefarm.ir.statements import Body

_SMALLEST_SIDE, _LARGEST_SIDE = 4, 16
_SPAN = 256  # So many lines of the input stay in the cache until the next tile uses the rest of them.


def transposed_axis(nest: Nest) -> Var | None:
    """An axis along which an input is contiguous, while it is far from that along the output's last."""
    if nest.accumulators or len(nest.axes) < 2 or most((last := nest.axes[-1]).extent) <= _SMALLEST_SIDE:
        return None
    long_enough = (axis for axis in nest.axes[:-1] if most(axis.extent) >= _SMALLEST_SIDE)
    found = next((axis for axis in long_enough if _crossing_reads(nest, axis, last)), None)
    return found if stride(nest.offset, last) == 1 else None


def _crossing_reads(nest: Nest, across: Var, along: Var) -> list[Read]:
    guarded = ir.reads(
        *(node for node in ir.nodes(*nest.values) if node.op in ir.CHOICES and may_fault(node))
    )
    return [
        read
        for read in ir.reads(*nest.values)
        if stride(read.offset, across) == 1
        and stride(read.offset, along) is not None
        and abs(first_step(read.offset, along) or 0) > costs.LARGEST_SHUFFLED_STRIDE
        and len(ir.reads(read)) == 1
        and read not in guarded
    ]


def _side(nest: Nest, across: Var, cpu: Cpu, choices: Choices) -> int:
    extents = (planned(axis.extent) for axis in (across, nest.axes[-1]))
    return power_of_two_below(min(vector_lanes(nest, cpu, choices), _LARGEST_SIDE, *extents))


def transpose_fits(nest: Nest, across: Var, cpu: Cpu, choices: Choices) -> Expr:
    """Whether the extents hold a whole tile."""
    return ir.minimum(across.extent, nest.axes[-1].extent) >= _side(nest, across, cpu, choices)


def emit_transposed(body: Body, nest: Nest, across: Var, cpu: Cpu, choices: Choices) -> None:
    """A tile that would pass the end moves back, and so redoes some elements."""
    along, side = nest.axes[-1], _side(nest, across, cpu, choices)

    def start_of(tile: Expr, axis: Var) -> Expr:
        last = axis.extent - side
        return (
            tile * side
            if axis.extent % side == 0
            else body.let(ir.minimum(tile * side, last), extent=last + 1)
        )

    with body.over([axis for axis in nest.axes if axis not in (across, along)]) as point:
        for first, count in chunks(
            body, ceiling(along.extent, side), choices.scaled("span_scale", _SPAN // side)
        ):
            with body.loops([ceiling(across.extent, side), count]) as (down, right):
                corner: Point = {across: start_of(down, across), along: start_of(first + right, along)}
                _emit_tile(body, nest, across, {**point, **corner}, side, cpu)


def _emit_tile(body: Body, nest: Nest, across: Var, corner: Point, side: int, cpu: Cpu) -> None:
    along, lane = nest.axes[-1], Var("lane", side)
    columns: dict[Expr, list[Expr]] = {}
    for read in _crossing_reads(nest, across, along):
        starts = [ir.substitute(read.offset, {**corner, along: corner[along] + n}) for n in range(side)]
        columns[read] = _transposed(body, [Read(read.buffer, simplify(each), side) for each in starts])
    names = {read: Var("column", dtype=read.dtype) for read in columns}
    value = ir.substitute(nest.values[0], names)

    def emit_row(row: Expr | int, vectors: list[Expr]) -> None:
        place = {**corner, across: corner[across] + row, along: corner[along] + lane}
        known: dict[Expr, Expr] = dict(zip(names.values(), vectors, strict=True))
        result = vectorize(body, ir.substitute(value, place), lane, cpu, known)
        store_result(body, nest.outputs[0], at(nest.offset, place), lane, result)

    if not is_costly(value):
        for number in range(side):
            emit_row(number, [each[number] for each in columns.values()])
        return
    tiles = [body.scratch(name.dtype, side, side) for name in names.values()]
    for tile, vectors in zip(tiles, columns.values(), strict=True):
        for number, vector in enumerate(vectors):
            body.store(tile, number * side, vector)
    with body.loop(side) as row:
        emit_row(row, [Read(tile, row * side, side) for tile in tiles])


def _transposed(body: Body, square: list[Expr]) -> list[Expr]:
    """Swaps the off-diagonal blocks, at each size of block."""
    side = len(square)
    rows = [body.let(each) for each in square]
    block = side
    while block := block // 2:
        upper = [lane + (side - block if lane & block else 0) for lane in range(side)]
        for top in (row for row in range(side) if not row & block):
            pair = [rows[top], rows[top + block]]
            rows[top] = body.let(ir.shuffle(pair, upper))
            rows[top + block] = body.let(ir.shuffle(pair, [lane + block for lane in upper]))
    return rows
