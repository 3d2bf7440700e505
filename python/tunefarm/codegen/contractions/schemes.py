"""Ways to multiply matrices with fewer multiplications, as tables and as one step of a micro-kernel."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Read
from tunefarm.ir.statements import Body

Table = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Scheme:
    """Matrices are cut into `side` x `side` blocks, which are numbered by rows.

    Term t is the product of the sums `left[t]` and `right[t]`, and block q is the sum `results[q]` of those.
    """

    side: int
    left: Table
    right: Table
    results: Table

    @property
    def terms(self) -> int:
        return len(self.left)

    def term_that_is(self, block: int) -> int | None:
        """The term whose right factor is just this block."""
        alone = tuple(int(each == block) for each in range(self.side**2))
        return self.right.index(alone) if alone in self.right else None

    @property
    def mixed_blocks(self) -> list[int]:
        """Those of the right matrix that the terms hold only in sums."""
        return [block for block in range(self.side**2) if self.term_that_is(block) is None]


WHOLE = Scheme(1, ((1,),), ((1,),), ((1,),))
STRASSEN = Scheme(
    2,
    ((1, 0, 0, 1), (0, 0, 1, 1), (1, 0, 0, 0), (0, 0, 0, 1), (1, 1, 0, 0), (-1, 0, 1, 0), (0, 1, 0, -1)),
    ((1, 0, 0, 1), (1, 0, 0, 0), (0, 1, 0, -1), (-1, 0, 1, 0), (0, 0, 0, 1), (1, 1, 0, 0), (0, 0, 1, 1)),
    ((1, 0, 0, 1, -1, 0, 1), (0, 0, 1, 0, 1, 0, 0), (0, 1, 0, 1, 0, 0, 0), (1, -1, 1, 0, 0, 1, 0)),
)


def signed_sum(signs: Sequence[int], values: Sequence[Any]) -> Any:
    """Of expressions or of arrays. One sign at least is positive."""
    (_, total), *rest = sorted(
        (pair for pair in zip(signs, values, strict=True) if pair[0]), key=lambda pair: -pair[0]
    )
    for sign, value in rest:
        total = total + value if sign > 0 else total - value
    return total


def paired_step(
    third: int, body: Body, scalars: Sequence[Read], panel: Sequence[Read], totals: list[list[Read]]
) -> None:
    """Three products for two multiply-adds and two additions, which then keep both kinds of unit busy.

    By Winograd's inner product, a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1. The caller subtracts the
    last two, which are the same along a row or a column. A row's scalars lie `third` apart.
    """
    lanes = panel[0].lanes

    def vectors(n: int) -> list[ir.Expr]:
        return [body.let(Read(each.buffer, each.offset + n * len(panel) * lanes, lanes)) for each in panel]

    def spread(scalar: Read, n: int) -> ir.Expr:
        return body.let(ir.broadcast(Read(scalar.buffer, scalar.offset + n * third), lanes))

    first, second = vectors(0), vectors(1)
    for scalar, sums in zip(scalars, totals, strict=True):
        a0, a1 = spread(scalar, 0), spread(scalar, 1)
        for b0, b1, total in zip(first, second, sums, strict=True):
            body.assign(total, ir.fma(a0 + b1, a1 + b0, total))
    last = vectors(2)
    for scalar, sums in zip(scalars, totals, strict=True):
        a2 = spread(scalar, 2)
        for b2, total in zip(last, sums, strict=True):
            body.assign(total, ir.fma(a2, b2, total))


def least_share(methods: Iterable[str]) -> float:
    """Of the plain number of multiply-adds, with the most frugal of these methods."""
    return min(
        ((7 / 8) ** ("strassen" in each) * (2 / 3) ** ("paired" in each) for each in methods), default=1.0
    )


def is_frugal(method: str) -> bool:
    """Whether it saves multiplications at the price of other work, so that its gain is hard to estimate."""
    return any(each in method for each in ("strassen", "paired", "winograd"))
