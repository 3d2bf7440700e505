"""The sizes at which a model that serves a range is timed and checked."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass

from tunefarm.ir.sizes import Extent, symbol
from tunefarm.shipping.entry import identifier
from tunefarm.shipping.interface import Range
from tunefarm.support.errors import InputError

Point = dict[str, int]
_WIDEST_TILE = 64  # Four vectors of sixteen lanes.
_SEEDED_POINTS = 12


@dataclass(frozen=True)
class Ranges:
    """`spans` are by the names that the library's header has.

    With none, there is one point, which is empty.
    """

    spans: Mapping[str, range]

    @classmethod
    def of(cls, sizes: Mapping[str, object]) -> "Ranges":
        spans = {name: span for name, span in sizes.items() if isinstance(span, range)}
        for name, span in spans.items():
            if not span or span.start < 0 or span.step < 0:
                raise InputError(f"Size {name!r} takes a rising range that starts at 0 or more, not {span}.")
        return cls({identifier(name): span for name, span in spans.items()})

    def extent(self, name: str) -> Extent:
        span = self.spans[name := identifier(name)]
        return symbol(name, span[0], span[-1], _at(span, 0.5))

    def only(self, names: list[str]) -> "Ranges":
        return Ranges({name: self.spans[name] for name in names})

    @property
    def limits(self) -> dict[str, Range]:
        return {name: (span[0], span[-1], span.step) for name, span in self.spans.items()}

    def timed(self) -> list[Point]:
        """The typical point, and then smaller and larger ones."""
        return _distinct([self._point(share) for share in (0.5, 0, 0.25, 0.7)])

    def ends(self) -> list[Point]:
        least = self._point(0)
        return _distinct([least, *(least | {name: span[-1]} for name, span in self.spans.items())])

    def others(self) -> list[Point]:
        """Every remainder of a tile for each size alone, seeded points, and the largest."""
        least, rng = self._point(0), random.Random(0)
        small = {name: span[min(1, len(span) - 1)] for name, span in self.spans.items()}
        remainders = [
            (small if at % 2 else least) | {name: span[at]}
            for at in range(_WIDEST_TILE + 1)
            for name, span in self.spans.items()
            if at < len(span)
        ]
        seeded = [
            {name: _at(span, rng.random()) for name, span in self.spans.items()}
            for _ in range(_SEEDED_POINTS)
        ]
        points = _distinct([*seeded[:4], *remainders, *seeded[4:], self._point(1)])
        return [each for each in points if each not in self.ends()]

    def _point(self, share: float) -> Point:
        return {name: _at(span, share) for name, span in self.spans.items()}


def _at(span: range, share: float) -> int:
    """On a logarithmic scale, since real traffic is mostly small."""
    wanted = math.floor(max(span[0], 1) ** (1 - share) * span[-1] ** share + 0.5) if share else span[0]
    return span[min(max(round((wanted - span[0]) / span.step), 0), len(span) - 1)]


def _distinct(points: list[Point]) -> list[Point]:
    return list({tuple(each.items()): each for each in points}.values())
