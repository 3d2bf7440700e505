"""Exact sums of bytes with x86's quick instruction, which saturates where two products pass 16 bits.

Inputs are at most 255, so two neighbouring weights are safe if their sum is from -128 to 128. Otherwise the
second moves to a list of further steps for that vector of columns. Trained weights have few such.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tunefarm.codegen.contractions.panels import Panels
from tunefarm.codegen.contractions.products import WORD, Product
from tunefarm.codegen.vectors import fold_lanes
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Buffer, Const, Expr, Read
from tunefarm.ir.sizes import fixed
from tunefarm.ir.statements import Body

_SAFE_SUM = 128


@dataclass(frozen=True)
class SplitWeights:
    """The panels, of `size` words.

    Then the further steps in the same layout, their numbers, and their counts.
    """

    buffer: Buffer
    panels: Panels
    size: int
    lanes: int

    @classmethod
    def around(cls, whole: Buffer, panels: Panels, lanes: int) -> "SplitWeights":
        size = fixed(whole.size)
        words = 2 * size + size // lanes + size // lanes // fixed(panels.steps)
        return cls(Buffer(whole.name, WORD, (words,)), panels, size, lanes)

    def _further(self, start: Expr, n: Expr) -> tuple[Expr, Expr]:
        """The places of the weights and of the number of step n, for the vector that begins at `start`."""
        place = start + n * self.panels.nr
        return place + self.size, place // self.lanes + 2 * self.size

    def _count(self, start: Expr) -> Expr:
        vector = (start // self.panels.panel_size * self.panels.nr + start % self.panels.nr) // self.lanes
        return vector + (2 * self.size + self.size // self.lanes)

    def pack(self, pack_panels: Callable[[Body], None], body: Body) -> None:
        panels, lanes, buffer = self.panels, self.lanes, self.buffer
        pack_panels(body)
        with body.loop(buffer.size - self.size) as place:
            body.store(buffer, place + self.size, Const(0, WORD))
        with body.loops([self.size // panels.panel_size, panels.nr // lanes]) as (panel, vector):
            start = panel * panels.panel_size + vector * lanes
            with body.loop(panels.steps) as step:
                words = body.let(Read(buffer, start + step * panels.nr, lanes))
                b0, b1, b2, b3 = (words << 24 - 8 * n >> 24 for n in range(4))
                first, second = (ir.maximum(total, -total) > _SAFE_SUM for total in (b0 + b1, b2 + b3))
                moved = body.let(
                    ir.select(first, words & 0xFF00, 0) | ir.select(second, words & -(1 << 24), 0)
                )
                with body.when(~ir.equal(fold_lanes(body, moved, operator.or_), 0)):
                    count = body.let(Read(buffer, self._count(start)))
                    weights, number = self._further(start, ir.cast(count, ir.INDEX))
                    body.store(buffer, start + step * panels.nr, words ^ moved)
                    body.store(buffer, weights, moved)
                    body.store(buffer, number, ir.cast(step, WORD))
                    body.store(buffer, self._count(start), count + 1)

    def add_further_steps(
        self,
        body: Body,
        product: Product,
        scalars: Sequence[Read | None],
        offset_at: Callable[[Expr], Expr],
        vectors: Sequence[Read],
        totals: list[list[Read]],
    ) -> None:
        """To a tile's sums. `offset_at` gives the distance of a step's scalars from the first step's."""
        for column, vector in enumerate(vectors):
            with body.loop(ir.cast(Read(self.buffer, self._count(vector.offset)), ir.INDEX)) as n:
                place, number = self._further(vector.offset, n)
                weights = body.let(Read(self.buffer, place, self.lanes))
                offset = body.let(offset_at(ir.cast(Read(self.buffer, number), ir.INDEX)))
                for row, sums in zip(scalars, totals, strict=True):
                    value = product.ones(0, self.lanes)
                    if row is not None:
                        word = ir.reinterpret(Read(row.buffer, row.offset + offset, product.group), WORD)
                        value = body.let(ir.broadcast(word, self.lanes))
                    body.assign(sums[column], product.step(sums[column], value, weights))
