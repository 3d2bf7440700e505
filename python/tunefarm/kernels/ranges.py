"""The sizes at which a library that serves a range is timed and checked."""

import math
import random
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass

from tunefarm.ir.sizes import Extent, symbol
from tunefarm.records.dispatch import Box, Point, Range
from tunefarm.support.errors import InputError
from tunefarm.support.text import identifier

_WIDEST_TILE = 64  # Four vectors of sixteen lanes.
_SEEDED_POINTS = 12
_LANES = 16
_SEARCHED_RATIO, _MOST_SEARCHED = 3.5, 6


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

    def searched(self) -> list[list[Point]]:
        """Groups that one kernel must serve together: a size to search at, and then its tile's edge."""
        widest = max(span[-1] / max(span[0], 1) for span in self.spans.values())
        count = min(max(round(math.log(max(widest, 1), _SEARCHED_RATIO)), 1), _MOST_SEARCHED - 1)
        points = [self._point(step / count) for step in range(count + 1)]
        if len(self.spans) > 1:  # Thin shapes too, in which one size is at its least.
            points += [self._point(0.75) | {name: span[0]} for name, span in self.spans.items()]
        groups: list[list[Point]] = []
        for point in points:
            sides = [
                {name: _beside_edge(self.spans[name], value, past) for name, value in point.items()}
                for past in (1, 0)
            ]
            if fresh := [each for each in _distinct(sides) if not any(each in group for group in groups)]:
                groups.append(fresh)
        return groups

    def within(self, box: Box) -> "Ranges":
        return Ranges(
            {
                name: span[bisect_left(span, box[name][0]) : bisect_right(span, box[name][1])]
                for name, span in self.spans.items()
            }
        )

    def checked(self, tile: int) -> list[Point]:
        """The ends, seeded points, and a run of sizes that has every remainder of tiles up to `tile`."""
        rng = random.Random(0)
        seeded = [
            {name: _at(span, rng.random()) for name, span in self.spans.items()}
            for _ in range(_SEEDED_POINTS)
        ]
        run = [
            {name: span[at % len(span)] for name, span in self.spans.items()}
            for at in range(max(tile, _WIDEST_TILE))
        ]
        return _distinct([*self.ends(), self._point(1), *seeded, *run])

    def every(self, most: int) -> list[Point]:
        """All the points in a seeded order, or `most` of them."""
        count, rng, points = math.prod(map(len, self.spans.values())), random.Random(1), []
        for number in rng.sample(range(count), min(count, most)):
            point = {}
            for name, span in self.spans.items():
                number, at = divmod(number, len(span))
                point[name] = span[at]
            points.append(point)
        return points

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


def _beside_edge(span: range, value: int, past: int) -> int:
    """The nearest multiple of a vector's length, or the size beside it. Small sizes stay as they are."""
    edge = min(round(value / _LANES), span[-1] // _LANES) * _LANES
    if edge < max(span[0], _LANES):
        return value
    at = bisect_left(span, edge)
    return span[max(at + past if at + past < len(span) else at - 1, 0)]


def _distinct(points: list[Point]) -> list[Point]:
    return list({tuple(each.items()): each for each in points}.values())
