"""Copies of an operand with its padding, conversion and other arithmetic already done."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tunefarm.codegen import costs
from tunefarm.codegen.contractions.filling import fill
from tunefarm.codegen.contractions.operands import Operand
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.loops import flat_index, volume
from tunefarm.ir.expressions import Buffer, Const, Expr, Op, Point, Read, Var, size_of, substitute
from tunefarm.ir.ranges import at, linear
from tunefarm.ir.sizes import Extent, fixed
from tunefarm.ir.statements import Body


@dataclass(frozen=True)
class Span:
    """An axis runs over `start + inner`."""

    start: Expr
    inner: Var


def plain_read(value: Expr, dtype: str) -> Read | None:
    """The read, if the value is just an element of that type at an affine offset."""
    while value.op is Op.CAST and size_of(value.args[0].dtype) >= size_of(dtype):
        if ("float" in value.dtype) != ("float" in value.args[0].dtype) or "float" in dtype:
            return None
        value = value.args[0]
    is_same = value.dtype == dtype or ("int" in dtype and value.dtype.lstrip("u") == dtype.lstrip("u"))
    return value if isinstance(value, Read) and is_same and linear(value.offset).is_affine else None


def staged_offset(operand: Operand) -> Expr:
    """Where an element lies in a copy of the whole operand, but for the gaps between rows."""
    return at(flat_index(operand.coordinates), operand.windows)


def staged_extents(operand: Operand, extents: Mapping[Var, Extent]) -> list[Extent]:
    """The extent of each coordinate when axes have these extents."""
    forms = [linear(operand.index(each)) for each in operand.coordinates]
    return [
        1
        + sum(
            abs(fixed(step)) * (extents.get(a, a.extent) - 1)
            for a, step in f.terms.items()
            if isinstance(a, Var)
        )
        for f in forms
    ]


def stage(
    body: Body,
    cpu: Cpu,
    operand: Operand,
    spans: Mapping[Var, Span] | None = None,
    *,
    parallel: bool = False,
) -> Read:
    """Copies what the spans need of the operand. Gives its element, in terms of their inner axes.

    The copy ends in two vectors of zeros, so that a whole vector can be read from any element.
    """
    spans = spans or {}
    extents = staged_extents(operand, {axis: span.inner.extent for axis, span in spans.items()})
    local = [Var(each.name, extent) for each, extent in zip(operand.coordinates, extents, strict=True)]
    moved: Point = {axis: span.start + span.inner for axis, span in spans.items()}
    source: Point = {}
    inside: Point = {}
    for coordinate, position in zip(operand.coordinates, local, strict=True):
        index = operand.index(coordinate)
        lowest: Point = {}
        for axis, step in linear(index).terms.items():
            assert isinstance(axis, Var)
            span = spans.get(axis, Span(Const(0), axis))
            lowest[axis] = span.start + (0 if fixed(step) > 0 else span.inner.extent - 1)
        source[coordinate] = substitute(index, lowest) + position
        inside[position] = substitute(index, moved) - substitute(index, lowest)

    dtype = operand.value.dtype
    place, size = padded_layout(local, dtype)
    slack = 2 * cpu.lanes(dtype)
    copy = body.allocate(Buffer("staged", dtype, (size + slack,)))
    body.store(copy, size, Const(0, dtype, slack))
    if size != volume(local):
        gaps = [axis for n, axis in enumerate(local) if _gap(local[n + 1 :], dtype)]
        with body.over(local[: local.index(gaps[-1]) + 1]) as outer:
            row: Point = dict.fromkeys(local, Const(0)) | outer
            end = volume(local[local.index(gaps[-1]) + 1 :])
            body.store(copy, at(place, row) + end, Const(0, dtype, costs.LINE_BYTES // size_of(dtype)))
    fill(body, cpu, local, substitute(operand.value, source), copy, place, parallel=parallel)
    return Read(copy, at(place, inside))


def _gap(inner: Sequence[Var], dtype: str) -> bool:
    """Whether these are the fewest inner axes whose size makes rows alias."""
    sizes = [volume(inner[n:]) * size_of(dtype) % costs.ALIASING_BYTES for n in (0, 1)]
    return sizes[0] == 0 and sizes[1] != 0


def padded_layout(axes: Sequence[Var], dtype: str) -> tuple[Expr, Extent]:
    """The offset of an element and the size, for a row-major array with a gap after rows that would alias."""
    place: Expr = Const(0)
    size: Extent = 1
    for n, axis in reversed(list(enumerate(axes))):
        if _gap(axes[n + 1 :], dtype):
            size += costs.LINE_BYTES // size_of(dtype)
        place, size = place + axis * size, size * axis.extent
    return place, size
