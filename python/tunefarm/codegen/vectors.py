"""Whole vectors: their lanes, their stores, and their transposes and folds in registers.

A count of lanes may be a run-time size. The vector is then the power of two that holds the most, and its
further lanes hold anything and are never stored.
"""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from tunefarm.codegen.loops import power_of_two_above
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Buffer, Const, Expr, Read, Var, ramp, select, shuffle, size_of
from tunefarm.ir.ranges import at, simplify, stride
from tunefarm.ir.sizes import Extent, most
from tunefarm.ir.statements import Body


def lanes_of(count: Extent) -> int:
    return count if isinstance(count, int) else power_of_two_above(most(count))


def lane_mask(count: Extent) -> Expr | None:
    """The lanes that count, unless all do."""
    return None if isinstance(count, int) else ramp(lanes_of(count), "int32") < count


def leading_lanes(vector: Expr, count: Extent) -> Expr:
    return shuffle([vector], range(lanes_of(count)))


def padded_lanes(vector: Expr, lanes: int, count: Extent = 0) -> Expr:
    """With zeros after its end, or after `count` if that is a run-time size."""
    if (mask := lane_mask(count)) is not None:
        vector = select(mask, vector, 0)
    if vector.lanes == lanes:
        return vector
    return shuffle(
        [vector, Const(0, vector.dtype, vector.lanes)], [min(n, vector.lanes) for n in range(lanes)]
    )


def store_lanes(
    body: Body, target: Buffer, place: Expr, lane: Var, vector: Expr, *, unroll: bool = False
) -> None:
    """Stores each lane at `place`, which is in terms of `lane`."""
    place = simplify(place)
    if stride(place, lane) == 1 or vector.lanes == 1:
        body.store(target, at(place, {lane: 0}), vector, lane_mask(lane.extent))
    elif unroll and isinstance(lane.extent, int):
        for each in range(lane.extent):
            body.store(target, at(place, {lane: each}), shuffle([vector], [each]))
    else:  # A loop over a copy in memory is as quick as extracting lanes, and far less code.
        copy = body.scratch(vector.dtype, vector.lanes)
        body.store(copy, 0, vector)
        with body.loop(lane.extent) as index:
            body.store(target, at(place, {lane: index}), Read(copy, index))


def fold_lanes(body: Body, vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """One value from all the lanes, in any order."""
    vector = body.let(vector)
    lanes = range(vector.lanes)
    if len(lanes) == 1:
        return vector
    if len(lanes) % 2:
        return combine(shuffle([vector], [0]), fold_lanes(body, shuffle([vector], lanes[1:]), combine))
    half = len(lanes) // 2
    return fold_lanes(
        body, combine(shuffle([vector], lanes[:half]), shuffle([vector], lanes[half:])), combine
    )


def zips(lanes: int, part: int) -> list[list[int]]:
    """The two shuffles that interleave a pair of vectors within each run of `part` lanes."""
    return [
        [n // part * part + (side * part + n % part) // 2 + n % 2 * lanes for n in range(lanes)]
        for side in (0, 1)
    ]


def transpose(body: Body, rows: Sequence[Expr]) -> list[Expr]:
    """Of a square whose size is a power of two. Shuffles within 16 bytes are cheap, so most are such."""
    size = len(rows)
    part = min(16 // size_of(rows[0].dtype), size)
    half, parts = part // 2, size // part
    groups = [[body.let(row) for row in rows[first : first + part]] for first in range(0, size, part)]
    for _ in range(part.bit_length() - 1):
        groups = [
            [body.let(shuffle([g[n], g[n + half]], z)) for n in range(half) for z in zips(size, part)]
            for g in groups
        ]
    columns = [list(each) for each in zip(*groups, strict=True)]
    unzips = [[(n // part * 2 + side) * part + n % part for n in range(size)] for side in (0, 1)]
    for _ in range(parts.bit_length() - 1):
        columns = [
            [body.let(shuffle(c[n : n + 2], z)) for z in unzips for n in range(0, parts, 2)] for c in columns
        ]
    return [columns[n % part][n // part] for n in range(size)]


def sum_is_not_finite(body: Body, vector: Expr) -> Expr:
    """TVM's simplifier takes no account of NaN, so the test is on the exponent's bits."""
    limits = np.finfo(vector.dtype)
    bits = ir.reinterpret(fold_lanes(body, vector, operator.add), f"uint{limits.bits}")
    return ir.equal((bits >> limits.nmant) & (2**limits.nexp - 1), 2**limits.nexp - 1)
