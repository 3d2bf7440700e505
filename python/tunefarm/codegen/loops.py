"""The loop toolkit: splitting, merging and walking axes, whose extents may be known only at run time.

The functions that yield write their loops and branches to `body`, and yield from inside each. So the caller's
`for` runs once for each piece of code, and not for each iteration.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tunefarm.codegen import costs
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Const, Expr, Op, Point, Var
from tunefarm.ir.ranges import at, bounds, linear, simplify, stride
from tunefarm.ir.sizes import (
    Extent,
    Size,
    ceiling,
    common_factor,
    fixed,
    least,
    most,
    product,
    round_up,
    smaller,
    split,
    typical,
)
from tunefarm.ir.statements import Body

_LEAST_PLANNED = 16


def volume(axes: Iterable[Var]) -> Extent:
    return product(axis.extent for axis in axes)


def work(axes: Iterable[Var]) -> int:
    """The number of points at the typical sizes."""
    return typical(volume(axes))


def planned(extent: Extent) -> int:
    """The extent to shape a tile or a vector for. One that is typically small must serve larger ones too."""
    return max(typical(extent), min(most(extent), _LEAST_PLANNED))


def power_of_two_below(number: float) -> int:
    """The greatest that is at most `number`, and at least 1."""
    return 1 << max(int(number), 1).bit_length() - 1


def power_of_two_above(number: int) -> int:
    return 1 << (number - 1).bit_length()


def even_size(count: int, limit: float, step: int = 1) -> int:
    """The size of the fewest equal blocks of about `limit` that cover `count`, in multiples of `step`."""
    units = ceiling(count, step)
    return ceiling(units, ceiling(units, max(int(limit) // step, 1))) * step


def exact_size(count: int, size: int, step: int = 1, shrink: float = 1 / 2) -> int:
    """A size that divides `count`, if there is one a little below `size`."""
    return next((n for n in range(size, int(size * shrink), -step) if count % n == 0), size)


def first_step(index: Expr, axis: Var) -> int | None:
    """The stride, or where that varies the first step along the axis. None if it depends on data.

    It is for estimates. A stride that depends on a size counts as a long one, whatever its typical value.
    """
    if (known := stride(index, axis)) is not None:
        return known if isinstance(known, int) else max(abs(typical(known)), costs.LINE_BYTES)
    usual, origin = (
        ir.rewrite(index, {Op.SIZE: lambda size: Const(typical(size.detail))}),
        dict.fromkeys(ir.variables(index), 0),
    )
    low, high = bounds(ir.substitute(usual, {**origin, axis: 1}) - ir.substitute(usual, origin))
    return int(low) if low == high and math.isfinite(low) else None


def unflatten(index: Expr, axes: Sequence[Var]) -> Point:
    """The point at a row-major position."""
    point: Point = {}
    for axis in reversed(axes[1:]):
        point[axis], index = index % axis.extent, index // axis.extent
    return {**point, axes[0]: index} if axes else {}


def point_at(place: Expr, offset: Expr, size: Extent) -> Point | None:
    """Where `place` is `offset`, if its variables walk each of `size` elements once."""
    form, point = linear(place), dict[Expr, Expr]()
    step: Extent = 1
    while isinstance(
        term := next((t for t, n in form.terms.items() if n == step and t not in point), None), Var
    ):
        point[term], step = offset // step % term.extent, step * term.extent
    return point if form.constant == 0 and step == size and len(point) == len(form.terms) else None


def flat_index(axes: Sequence[Var]) -> Expr:
    return ir.dot(axes, ir.row_major([axis.extent for axis in axes]))


def divisions(values: Sequence[Expr]) -> Iterator[Expr]:
    return (node for node in ir.nodes(*values) if node.op in ir.FLOORED)


def split_axis(axis: Var, inner: Extent) -> tuple[Var, Var] | None:
    """An outer and an inner axis to replace it, if `inner` is a proper factor of its extent."""
    if inner in (1, axis.extent) or most(inner) <= 0 or split(axis.extent, inner)[1] != 0:
        return None
    return Var(axis.name, axis.extent // inner), Var(axis.name, inner)


def split_divided(axes: Sequence[Var], values: Sequence[Expr]) -> tuple[Var, Var, Var] | None:
    """An axis that an index divides by one of its factors, and the outer and inner axes to replace it."""
    for node in divisions(values):
        if (divisor := ir.as_extent(node.args[1])) is not None and least(divisor) > 0:
            for axis, step in linear(node.args[0]).terms.items():
                inner = divisor // common_factor(step, divisor)
                if isinstance(axis, Var) and axis in axes and (pair := split_axis(axis, inner)):
                    return axis, *pair
    return None


def merge_axes(
    axes: Sequence[Var], values: Sequence[Expr], kept: Sequence[Var] = ()
) -> tuple[list[Var], list[Expr], Point]:
    """Joins neighbours that every index walks as one. Gives the new axes and values, and the old axes."""
    merged, current = list(axes), list(values)
    old: Point = {axis: axis for axis in axes}
    for n in reversed(range(len(axes) - 1)):
        pair = merged[n : n + 2]
        if any(axis in kept for axis in pair):
            continue
        both = Var(pair[0].name + pair[1].name, volume(pair))
        point = unflatten(both, pair)
        tried = [at(value, point) for value in current]
        if not any(ir.uses(node, both) for node in divisions(tried)):
            merged[n : n + 2], current = [both], tried
            old = {axis: ir.substitute(value, point) for axis, value in old.items()}
    return merged, current, old


def cases(body: Body, condition: Expr) -> Iterator[bool]:
    """True inside the branch where it holds, and False inside the other. An impossible one is left out."""
    if isinstance(decided := simplify(condition), Const):
        yield bool(decided.value)
        return
    with body.when(decided):
        yield True
    with body.otherwise():
        yield False


def if_any(body: Body, count: Extent) -> Iterator[Extent]:
    """The count, where it is not 0."""
    if least(count) > 0:
        yield count
    elif most(count) > 0:
        with body.when(ir.as_index(count) > 0):
            yield body.size(count, 1, most(count), typical(count))


def remainder(body: Body, extent: Extent, width: int) -> Iterator[tuple[Expr, Extent]]:
    """The start and size of what whole chunks leave, if anything."""
    for rest in if_any(body, extent % width):
        yield ir.as_index(extent // width * width), rest


def chunks(body: Body, extent: Extent, width: int) -> Iterator[tuple[Expr, Extent]]:
    """The start and size of a whole chunk, inside a loop, and then of what is left."""
    if most(extent) >= width:
        with body.loop(extent // width) as index:
            yield index * width, width
    yield from remainder(body, extent, width)


def chunk_at(body: Body, index: Expr, extent: Extent, width: Extent) -> Iterator[tuple[Expr, Extent]]:
    """As `chunks`, for one iteration of a loop that is already open."""
    whole, rest = extent // width, extent % width
    if whole == 0 or rest == 0:
        yield index * width, width if rest == 0 else rest
        return
    if isinstance(width, Size):
        yield (
            index * width,
            body.size(ir.minimum(extent - index * width, width), 1, most(width), typical(width)),
        )
        return
    with body.when(index < whole):
        yield index * width if whole != 1 else Const(0), width
    with body.otherwise():
        yield ir.as_index(whole * width), body.size(rest, max(least(rest), 1), most(rest), typical(rest))


def unrolled_chunks(body: Body, extent: Extent, width: int) -> Iterator[tuple[Expr, int]]:
    """As `chunks`, for sizes that code is unrolled over. A run-time rest is taken in powers of two."""
    for start, count in chunks(body, extent, width):
        if isinstance(count, int):
            yield start, count
            continue
        for size in (1 << n for n in reversed(range(most(count).bit_length()))):
            with body.when(ir.equal(count // size % 2, 1)):
                yield start + count // (2 * size) * (2 * size), size


def even_chunks(body: Body, extent: Extent, limit: int) -> Iterator[tuple[Expr, Expr, int]]:
    """The number, start and size of chunks that differ in size by one at most, with code for each size."""
    count = ceiling(extent, limit)
    small, larger = extent // count, extent % count
    if isinstance(extent, int):
        for first, number, size in ((0, larger, fixed(small) + 1), (larger, count - larger, fixed(small))):
            if number != 0:
                with body.loop(number) as index:
                    yield index + first, index * size + first * (size + 1), size
        return
    low = max(least(extent), 1)
    samples = range(low, min(most(extent), low + limit**2) + 1)
    sizes = {each for n in samples for each in (n // ceiling(n, limit), ceiling(n, ceiling(n, limit)))}
    each, more = body.let(ir.as_index(small)), body.let(ir.as_index(larger))
    with body.loop(count) as index:
        start = body.let(index * each + ir.minimum(index, more), extent=extent)
        rows = body.let(each + ir.cast(index < more, ir.INDEX))
        for size in sorted(sizes, reverse=True):
            with body.when(ir.equal(rows, size)):
                yield index, start, size


def row_tiles(body: Body, extent: Extent, limit: int) -> Iterator[tuple[Expr, int]]:
    """Even chunks, unless code for every size would seldom matter, as with many run-time rows."""
    if isinstance(extent, Size) and most(extent) > 2 * limit:
        return unrolled_chunks(body, extent, limit)
    return ((start, size) for _, start, size in even_chunks(body, extent, limit))


def vector_cases(body: Body, count: Extent, lanes: int) -> Iterator[list[tuple[int, Extent]]]:
    """The start and size of each vector in `count` elements, with code for each number of vectors."""
    numbers = range(ceiling(least(count), lanes), ceiling(most(count), lanes) + 1)
    for number in numbers:
        last = (number - 1) * lanes
        with (
            body.when(ir.equal(ceiling(count, lanes), number))
            if len(numbers) > 1
            else contextlib.nullcontext()
        ):
            rest = body.size(count - last, max(least(count) - last, 1), min(most(count) - last, lanes), lanes)
            yield [*((n, lanes) for n in range(0, last, lanes)), (last, rest)]


def block_start(index: Expr, size: Extent, extent: Extent) -> Expr:
    """The last block steps back so as to be whole, and repeats some of the one before. It must fit."""
    return index * size if extent % size == 0 else simplify(ir.minimum(index * size, extent - size))


@dataclass(frozen=True)
class Blocking:
    """An extent in blocks of `size`. If both are fixed, the last block steps back.

    Otherwise the blocks are exact, even, and at most `size` rounded up to `step`. Where there are enough
    steps, their number is a multiple of `tasks`.
    """

    extent: Extent
    size: Extent
    step: int = 1
    tasks: int = 1

    @property
    def is_fixed(self) -> bool:
        return isinstance(self.extent, int) and isinstance(self.size, int)

    @property
    def count(self) -> Extent:
        if self.is_fixed:
            return ceiling(self.extent, self.size)
        units = ceiling(self.extent, self.step)
        count = 1 if least(self.size - self.extent) >= 0 else ceiling(units, ceiling(self.size, self.step))
        return count if self.tasks == 1 else smaller(round_up(count, self.tasks), units)

    @property
    def limit(self) -> Extent:
        """No block is larger."""
        return self.size if self.is_fixed else smaller(round_up(most(self.size), self.step), self.extent)

    @property
    def typical_size(self) -> int:
        if self.is_fixed:
            return fixed(self.size)
        return max(ceiling(typical(self.extent), max(typical(self.count), 1)), 1)

    def block(self, body: Body, index: Expr) -> tuple[Expr, Extent]:
        """Its start and extent."""
        if self.is_fixed:
            return block_start(index, self.size, self.extent), self.size
        if self.count == 1:
            return Const(0), self.extent
        first, following = (
            n * ceiling(self.extent, self.step) // self.count * self.step for n in (index, index + 1)
        )
        start = body.let(first, extent=self.extent)
        return start, body.size(ir.minimum(following, self.extent) - start, 1, self.limit, self.typical_size)


def shares(
    body: Body, extent: Extent, size: int, threads: int, step: int = 1
) -> Iterator[tuple[Expr, Expr, Extent]]:
    """A task's number, start and extent, inside a parallel loop. A fixed extent is shared in `size`s."""
    blocking = Blocking(extent, size if isinstance(extent, int) else extent, step, threads)
    with body.loop(blocking.count, parallel=True) as task:
        for start, count in (
            chunk_at(body, task, extent, size) if blocking.is_fixed else [blocking.block(body, task)]
        ):
            yield task, start, count
