"""Finding the configurations that a function admits, even when they are few among very many.

A function can only be called. But a refusal holds for every value of the knobs that the call did not read.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tunefarm.kernels.valid_set import MAX_TABLE_CELLS, Knobs, Table
from tunefarm.records.results import Config

MAX_CALLS = 3_000_000  # To find a function's valid set. That takes some seconds.
MAX_REJECTIONS_IN_A_ROW = 1_000_000
_CHEAP_CALLS = 20_000
_PROBES, _DENSE_SHARE = 200, 0.02
_REJECTIONS_IN_ORDER = 200_000  # In a row, after which a listing gives up the knobs' order.
_REJECTIONS_BEFORE_SWITCHING = 1000  # From drawing to repairing, or back.
_LEAST_PATIENCE = 50_000
_RESTART_CHANCE = 0.02
_RETREAT_CHANCE = 0.0001  # Of keeping a change that breaks an earlier condition, to leave a dead end.
_FINDS_TO_JUDGE_BY = 8

Positions = tuple[int, ...]  # Of each knob's value among its values.
Verdicts = Iterator[tuple[Positions, bool]]


class _Watched(Mapping[str, Any]):
    """A configuration that notes the order in which its knobs are first read. A dict could be read unseen."""

    def __init__(self, knobs: Knobs) -> None:
        self._knobs = {name: (number, values) for number, (name, values) in enumerate(knobs.items())}
        self.positions: Sequence[int] = ()
        self.read: dict[int, None] = {}

    def __getitem__(self, name: str) -> Any:
        number, values = self._knobs[name]
        self.read[number] = None
        return values[self.positions[number]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._knobs)

    def __len__(self) -> int:
        return len(self._knobs)

    def __repr__(self) -> str:
        return repr(dict(self))


class Predicate:
    """`holds` is the user's own function. `admits` calls it with a real dict, and explains what it raises."""

    def __init__(
        self, knobs: Knobs, holds: Callable[[Any], object], admits: Callable[[Config], bool]
    ) -> None:
        self._knobs, self._holds, self._admits = knobs, holds, admits
        self._watched, self._counts = _Watched(knobs), [len(values) for values in knobs.values()]

    def verdict(self, positions: Sequence[int]) -> tuple[bool, list[int]]:
        """Whether it is admitted, and the knobs that were read."""
        watched = self._watched
        watched.positions, watched.read = positions, {}
        try:
            return bool(self._holds(watched)), list(watched.read)
        except Exception:  # It needs a real dict, or it has a mistake.
            return self._admits(dict(watched)), list(watched.read)

    def table(self, even_if_dense: bool) -> Table | None:
        """The valid set, unless that takes too many calls. A dense one can be sampled without it."""
        rng = random.Random(0)
        probes = [self.verdict([rng.randrange(count) for count in self._counts]) for _ in range(_PROBES)]
        # Knuth's estimate of the size of a search tree.
        calls = sum(math.prod(self._counts[knob] for knob in read) for _, read in probes) // _PROBES
        is_dense = sum(is_admitted for is_admitted, _ in probes) >= _DENSE_SHARE * _PROBES
        if calls > (_CHEAP_CALLS if is_dense and not even_if_dense else MAX_CALLS):
            return None
        positions, found = [0] * len(self._counts), dict[frozenset[int], list[Positions]]()
        for _ in range(MAX_CALLS):
            is_admitted, read = self.verdict(positions)
            if is_admitted:
                found.setdefault(frozenset(read), []).append(tuple(positions))
            if not self._advance(positions, read):
                return self._tabulated(found)
        return None

    def in_order(self) -> Verdicts:
        positions, every = [0] * len(self._counts), list(range(len(self._counts)))
        while True:
            is_admitted, read = self.verdict(positions)
            yield tuple(positions), is_admitted
            depth = len(every) if is_admitted else max(read, default=-1) + 1
            positions[depth:] = [0] * (len(every) - depth)
            if not self._advance(positions, every[:depth]):
                return

    def _advance(self, positions: list[int], knobs: list[int]) -> bool:
        """Counts up by one, with these knobs as the digits. False after the last number."""
        for knob in reversed(knobs):
            positions[knob] = (positions[knob] + 1) % self._counts[knob]
            if positions[knob]:
                return True
        return False

    def _tabulated(self, found: dict[frozenset[int], list[Positions]]) -> Table | None:
        """A find stands for every value of the knobs that its call did not read."""
        used = sorted(frozenset().union(*found))
        unread = {read: [self._counts[knob] if knob not in read else 1 for knob in used] for read in found}
        if len(used) * sum(len(found[read]) * math.prod(unread[read]) for read in found) > MAX_TABLE_CELLS:
            return None
        kind = np.min_scalar_type(max((self._counts[knob] for knob in used), default=0))
        pieces = [np.zeros((0, len(used)), kind)]
        for read, finds in found.items():
            offsets = np.indices(unread[read], kind).reshape(len(used), math.prod(unread[read])).T
            rows = np.array(finds)[:, None, used].astype(kind) + offsets
            pieces.append(rows.reshape(len(finds) * len(offsets), len(used)))
        return Table([list(self._knobs)[knob] for knob in used], np.concatenate(pieces))

    def admitted(self, drawn: Verdicts, rng: random.Random, in_order: bool) -> Iterator[Config]:
        """Each once: those that are `drawn` for as long as that finds them, and else repaired refusals.

        A space of up to a million combinations is searched whole. In a larger one it ends when finds dry up.
        """
        is_small = math.prod(self._counts) <= MAX_REJECTIONS_IN_A_ROW
        found: list[Positions] = []
        seen: set[Positions] = set()
        tries = last_find = 0
        patience = _REJECTIONS_IN_ORDER if in_order else _REJECTIONS_BEFORE_SWITCHING
        for source in itertools.cycle([drawn, self._repairs(found, rng)]):
            switch_at = tries + patience
            for positions, is_admitted in source:
                tries += 1
                if is_admitted and positions not in seen:
                    found.append(positions)
                    seen.add(positions)
                    last_find, switch_at = tries, tries + patience
                    yield {
                        name: values[at]
                        for (name, values), at in zip(self._knobs.items(), positions, strict=True)
                    }
                elif tries >= switch_at:
                    break
            else:
                return
            if patience == _REJECTIONS_IN_ORDER:
                patience, tries = _REJECTIONS_BEFORE_SWITCHING, last_find
            usual = last_find / len(found) if len(found) >= _FINDS_TO_JUDGE_BY else math.inf
            if not is_small and tries - last_find > min(
                max(20 * usual, _LEAST_PATIENCE), MAX_REJECTIONS_IN_A_ROW
            ):
                return

    def _repairs(self, found: list[Positions], rng: random.Random) -> Verdicts:
        """A walk that changes a knob that the refusal depended on, and keeps the rest.

        Conditions joined by `and` are thus met one after another. It often starts again from an earlier find.
        """
        choices = list(self._knobs.values())
        kept, suspects = [0] * len(choices), list[int]()
        positions = kept
        while True:
            is_admitted, read = self.verdict(positions)
            yield tuple(positions), is_admitted
            if found and (is_admitted or rng.random() < _RESTART_CHANCE):
                kept, suspects = list(rng.choice(found)), []
            elif len(read) >= len(suspects) or rng.random() < _RETREAT_CHANCE:
                kept, suspects = positions, read
            # The knobs that were read last belong to the condition that failed.
            back = min(int(rng.expovariate(0.7)), len(suspects) - 1)
            knob = suspects[-1 - back] if suspects else rng.randrange(len(choices))
            positions = kept.copy()
            positions[knob] = _likely_position(choices[knob], kept[knob], rng)


def _likely_position(values: Sequence[Any], current: int, rng: random.Random) -> int:
    """Restrictions tend to admit small numbers, powers of two, and multiples or divisors of admitted ones."""
    kind = rng.random()
    if kind < 0.5 and type(value := values[current]) is int:
        factor = rng.choice((2, 2, 3, 5))
        power = 1 << rng.randrange(max(len(values), abs(value)).bit_length() + 1)
        if (wanted := rng.choice((power, power, value * factor, value // factor))) in values:
            return values.index(wanted)
    return rng.randrange(len(values)) if kind > 0.75 else int((len(values) + 1) ** rng.random()) - 1
