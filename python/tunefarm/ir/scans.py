"""Recognises a scan, such as a cumulative sum, by where it writes."""

import numpy as np

from tunefarm.ir.assignments import Loops, require
from tunefarm.ir.dataflow import Stage
from tunefarm.ir.expressions import Buffer, Expr, Load, Var, dot, loads, row_major, substitute, variables
from tunefarm.ir.interpreter import can_evaluate, evaluate
from tunefarm.ir.sizes import most

_LARGEST_SIZE = 2**24  # Every offset is computed, which beyond this takes too much memory.


def scan_stage(first: tuple[Load, Expr], later: tuple[Load, Expr], rows: Loops, step: Var) -> Stage:
    """For each of `rows`, `first` is assigned, and then `later` for each `step`, from the one before."""
    (start, initial), (place, value) = first, later
    output, length = place.buffer, step.extent + 1
    earlier = [load for load in loads(value) if load.buffer is output]
    offsets = [each.offset for each in (start, place, *earlier)]
    require(start.buffer is output and len(earlier) == 1 and all(map(can_evaluate, offsets)))
    require(all(isinstance(n, int) for n in (*output.shape, length, *(row.extent for row in rows))))
    space = Buffer("rows", "", tuple(row.extent for row in rows))
    require(space.size * length == output.size and most(output.size) <= _LARGEST_SIZE)
    require(set(variables(*offsets)) <= {*rows, step})

    row, position = np.ogrid[: space.size, : step.extent]
    loops = list(zip(rows, space.strides, strict=True))
    grid = {step: position} | {loop: row // apart % loop.extent for loop, apart in loops}
    origins, written, read = (evaluate(each, grid) for each in offsets)
    apart = int(np.min(written - read))
    dimensions = list(zip(output.shape, output.strides, strict=True))
    require((length, apart) in dimensions and np.all(origins == row // apart * apart * length + row % apart))
    require(np.all(read == origins + position * apart) and np.all(written == read + apart))

    axes = tuple(Var("i", extent) for extent in output.shape)
    running = axes[dimensions.index((length, apart))]
    others = [axis for axis in axes if axis is not running and axis.extent != 1]
    number = dot(others, row_major([axis.extent for axis in others]))
    total = Var("total", dtype=output.dtype)
    known = {earlier[0]: total, step: running - 1} | {loop: number // n % loop.extent for loop, n in loops}
    return Stage(
        (output,), axes, (substitute(value, known),), (), (total,), (substitute(initial, known),), running
    )
