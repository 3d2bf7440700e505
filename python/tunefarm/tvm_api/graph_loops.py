"""The graph's operators that need loops of their own. TVM's sort would call into its runtime."""

from typing import Any

from tunefarm.tvm_api.graph_scalars import extreme
from tunefarm.tvm_api.modules import tvm

# isort: split
from tvm import te  # After our own import of TVM, which is the quick one.
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as script

tirx = tvm.tirx


def _index(value: int) -> Any:
    return tirx.IntImm("int64", value)


def _extern(shapes: list[Any], dtypes: list[str], inputs: list[Any], write: Any, name: str) -> Any:
    def body(given: list[Any], results: list[Any]) -> Any:
        with IRBuilder() as builder:
            with script.serial(0, 1):  # The builder takes only one statement at its top.
                write(*given, *results)
            return builder.get()

    def buffer(shape: Any, dtype: Any) -> Any:
        return tirx.decl_buffer(shape, dtype, name, layout=None)

    given, results = [buffer(each.shape, each.dtype) for each in inputs], list(map(buffer, shapes, dtypes))
    return te.extern(shapes, inputs, body, name=name, dtype=dtypes, in_buffers=given, out_buffers=results)


def scatter(table: Any, rows: Any, updates: Any, reduction: str) -> Any:
    height, width = table.shape

    def joined(old: Any, new: Any) -> Any:
        if reduction in ("maximum", "minimum"):
            return extreme(reduction, old, new)
        return old + new if reduction == "add" else old * new if reduction else new

    def write(table: Any, rows: Any, updates: Any, result: Any) -> None:
        with script.grid(height, width) as (row, column):
            script.buffer_store(result, table[row, column], [row, column])
        with script.grid(updates.shape[0], width) as (n, column):
            row = tirx.max(tirx.min(rows[n], height - 1), _index(0))
            script.buffer_store(result, joined(result[row, column], updates[n, column]), [row, column])

    return _extern([table.shape], [str(table.dtype)], [table, rows, updates], write, "scatter")


def sort(keys: Any, count: Any) -> Any:
    """A stable merge sort from the bottom up, in which a run keeps only its first `count` places."""
    height, length = keys.shape
    passes = max(int(length) - 1, 1).bit_length() if isinstance(length, tirx.IntImm) else 32
    store, zero, one = script.buffer_store, _index(0), _index(1)

    def merge(keys: Any, row: Any, runs: Any, taken: Any, level: Any) -> None:
        width, source = one << level, level % 2
        with script.serial(zero, (length + 2 * width - 1) // (2 * width)) as pair:
            start = pair * 2 * width
            counts = [tirx.max(tirx.min(length - start - n * width, width), zero) for n in (0, 1)]
            store(taken, zero, [zero])
            with script.serial(zero, tirx.min(counts[0] + counts[1], count)) as n:
                used = taken[zero], n - taken[zero]
                left, right = (
                    runs[source, tirx.min(start + s * width + used[s], length - 1)] for s in (0, 1)
                )
                is_ahead = tirx.if_then_else(used[1] < counts[1], keys[row, left] >= keys[row, right], True)
                is_left = tirx.if_then_else(used[0] < counts[0], is_ahead, False)
                store(runs, tirx.Select(is_left, left, right), [1 - source, start + n])
                store(taken, taken[zero] + is_left.astype("int64"), [zero])

    def write(keys: Any, places: Any, runs: Any, taken: Any) -> None:
        with script.serial(zero, height) as row:
            with script.grid(_index(2), length) as (side, n):
                store(runs, n, [side, n])
            with script.serial(zero, _index(passes)) as level:
                merge(keys, row, runs, taken, level)
            with script.serial(zero, count) as n:
                store(places, runs[_index(passes % 2), n], [row, n])

    return _extern([[height, count], [_index(2), length], [one]], ["int64"] * 3, [keys], write, "sort")[0]
