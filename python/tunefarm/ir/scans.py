"""Recognises a scan, such as a cumulative sum, by where it writes. Nothing here loads TVM."""

import math
import operator
from typing import Any

import numpy as np

from tunefarm.ir.assignments import Loops, require
from tunefarm.ir.dataflow import Stage
from tunefarm.ir.expressions import Buffer, Const, Expr, Load, Op, Var, loads, substitute

_LARGEST_SIZE = 2**24  # Every offset is computed, which beyond this takes too much memory.


def scan_stage(first: tuple[Load, Expr], later: tuple[Load, Expr], rows: Loops, step: Var) -> Stage:
    """In each turn of `rows`, `first` is assigned, and then `later` for each `step`, from the one before."""
    (start, initial), (place, value) = first, later
    output, length = place.buffer, step.extent + 1
    earlier = [load for load in loads(value) if load.buffer is output]
    space = Buffer("rows", "", tuple(row.extent for row in rows))
    require(
        start.buffer is output and len(earlier) == 1 and space.size * length == output.size <= _LARGEST_SIZE
    )

    row, turn = np.ogrid[: space.size, : step.extent]
    loops = list(zip(rows, space.strides, strict=True))
    grid: dict[Expr, Any] = {step: turn} | {loop: row // apart % loop.extent for loop, apart in loops}
    origins, written, read = (_evaluated(each.offset, grid) for each in (start, place, earlier[0]))
    apart = int(np.min(written - read))
    dimensions = list(zip(output.shape, output.strides, strict=True))
    require((length, apart) in dimensions and np.all(origins == row // apart * apart * length + row % apart))
    require(np.all(read == origins + turn * apart) and np.all(written == read + apart))

    axes = tuple(Var("i", extent) for extent in output.shape)
    running = axes[dimensions.index((length, apart))]
    others = [axis for axis in axes if axis is not running and axis.extent > 1]
    number = sum((a * math.prod(b.extent for b in others[n + 1 :]) for n, a in enumerate(others)), Const(0))
    total = Var("total", dtype=output.dtype)
    known = {earlier[0]: total, step: running - 1} | {loop: number // n % loop.extent for loop, n in loops}
    return Stage(
        (output,), axes, (substitute(value, known),), (), (total,), (substitute(initial, known),), running
    )


def _evaluated(index: Expr, grid: dict[Expr, Any]) -> Any:
    if isinstance(index, Const):
        return index.value
    if index not in grid:
        name = index.name.replace("floormod", "mod") if isinstance(index, Op) and index.name != "mod" else ""
        require(name in ("add", "sub", "mul", "floordiv", "mod"))
        grid[index] = getattr(operator, name)(*(_evaluated(each, grid) for each in index.args))
    return grid[index]
