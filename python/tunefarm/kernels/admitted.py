"""Finding the configurations that `where=` admits, even when they are few among very many."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tunefarm.records.results import Config

MAX_REJECTIONS_IN_A_ROW = 1_000_000
_TURN = 1000  # Rejections in a row, after which the other way of searching has its turn.
_LEAST_PATIENCE = 50_000
_RESTART_CHANCE = 0.02
_RETREAT_CHANCE = 0.0001  # Of keeping a change that breaks an earlier condition, to leave a dead end.
_FINDS_TO_JUDGE_BY = 8

Knobs = Mapping[str, Sequence[Any]]
Positions = tuple[int, ...]  # Of each knob's value among its values.


class _Watched(dict[str, Any]):
    """A configuration that notes the order in which its knobs are first read."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.read: dict[str, None] = {}

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        self.read[name] = None
        return value


def config_at(knobs: Knobs, positions: Positions) -> Config:
    return {name: values[position] for (name, values), position in zip(knobs.items(), positions, strict=True)}


def admitted(
    knobs: Knobs, admits: Callable[[Config], bool], every: Iterator[Positions], rng: random.Random
) -> Iterator[Config]:
    """Each once, in the order of `every` for as long as that finds them, and else by repairing refused ones.

    A space of up to a million combinations is searched whole. In a larger one it ends when finds dry up.
    """
    is_small = math.prod(map(len, knobs.values())) <= MAX_REJECTIONS_IN_A_ROW
    found: list[Positions] = []
    seen: set[Positions] = set()
    drawn = ((each, admits(config_at(knobs, each))) for each in every)
    tries = last_find = 0
    for source in itertools.cycle([drawn, _repairs(knobs, admits, found, rng)]):
        turn_end = tries + _TURN
        for positions, is_admitted in source:
            tries += 1
            if is_admitted and positions not in seen:
                found.append(positions)
                seen.add(positions)
                last_find, turn_end = tries, tries + _TURN
                yield config_at(knobs, positions)
            elif tries >= turn_end:
                break
        else:
            return
        usual = last_find / len(found) if len(found) >= _FINDS_TO_JUDGE_BY else math.inf
        if not is_small and tries - last_find > min(
            max(20 * usual, _LEAST_PATIENCE), MAX_REJECTIONS_IN_A_ROW
        ):
            return


def _repairs(
    knobs: Knobs, admits: Callable[[Config], bool], found: list[Positions], rng: random.Random
) -> Iterator[tuple[Positions, bool]]:
    """A walk that changes a knob that the refusal depended on, and keeps the rest.

    Conditions joined by `and` are thus met one after another. It often starts again from an earlier find.
    """
    numbers, choices = {name: number for number, name in enumerate(knobs)}, list(knobs.values())
    kept, suspects = [0] * len(choices), list[int]()
    positions = kept
    while True:
        watched = _Watched(config_at(knobs, tuple(positions)))
        is_admitted = admits(watched)
        yield tuple(positions), is_admitted
        if found and (is_admitted or rng.random() < _RESTART_CHANCE):
            kept, suspects = list(rng.choice(found)), []
        elif len(watched.read) >= len(suspects) or rng.random() < _RETREAT_CHANCE:
            kept, suspects = positions, [numbers[name] for name in watched.read]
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
