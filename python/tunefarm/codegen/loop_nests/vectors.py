"""What the kinds of nest share: the width of a vector, and moving one to and from memory."""

from collections.abc import Mapping, Sequence

from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.indices import simplify, stride
from tunefarm.codegen.loop_nests.choices import Choices
from tunefarm.codegen.loop_nests.nests import Nest
from tunefarm.codegen.vectorize import reads, vectorize_all
from tunefarm.ir.expressions import Buffer, Expr, Var, shuffle, size_of, substitute
from tunefarm.ir.statements import Body

_LINE_BYTES = 64


def vector_lanes(nest: Nest, cpu: Cpu, choices: Choices) -> int:
    lanes = cpu.lanes(nest.widest_type)
    return choices.scaled("width_scale", lanes) if cpu.vector_bytes > 32 else lanes


def store_lanes(body: Body, buffer: Buffer, offset: Expr, lane: Var, vector: Expr) -> None:
    # TVM would let a direct copy share its source's memory, which overlapping tiles cannot bear.
    vector = body.let(vector)
    if lane.extent == 1 or stride(offset, lane) == 1:
        body.store(buffer, simplify(substitute(offset, {lane: 0})), vector)
        return
    for each in range(lane.extent):
        body.store(buffer, simplify(substitute(offset, {lane: each})), shuffle([vector], [each]))


def vector_step(
    body: Body,
    nest: Nest,
    values: Sequence[Expr],
    place: Mapping[Var, Expr],
    lane: Var,
    cpu: Cpu,
    known: Mapping[Expr, Expr] | None = None,
) -> list[Expr]:
    """The values at one vector of the nest's points. It also prefetches and keeps what the nest asks."""
    _prefetch_upcoming(body, nest, place, lane)
    made = vectorize_all(body, [substitute(each, place) for each in (*values, *nest.kept)], lane, cpu, known)
    made = [body.let(each) for each in made]
    for read, vector in zip(reads(*nest.kept_at), made[len(values) :], strict=True):
        store_lanes(body, read.buffer, simplify(substitute(read.args[0], place)), lane, vector)
    return made[: len(values)]


def _prefetch_upcoming(body: Body, nest: Nest, place: Mapping[Var, Expr], lane: Var) -> None:
    for read in reads(*nest.upcoming):
        offset = substitute(read.args[0], place)
        for each in range(0, lane.extent, _LINE_BYTES // size_of(read.dtype)):
            body.prefetch(read.buffer, simplify(substitute(offset, {lane: each})))
