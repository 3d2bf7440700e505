"""Search spaces. None is ever enumerated unless a grid search walks it."""

import itertools
import math
import numbers
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from tunefarm.kernels.admitted import Positions, admitted, config_at
from tunefarm.records.results import Config
from tunefarm.support.errors import InputError, unknown_name
from tunefarm.support.mistakes import blamed_on_user

_GROWTH_PENALTY = 100
_LISTED_NEIGHBOURS = 8  # A knob with no more values than this has all of them for neighbours.


def config_key(config: Config) -> bytes:
    """A hashable form of a configuration."""
    return msgspec.json.encode(config, order="sorted")


class SearchSpace(Protocol):
    """What strategies need of a space."""

    @property
    def size(self) -> int:
        """At most this many configurations."""

    def __iter__(self) -> Iterator[Config]: ...

    def shuffled(self, rng: random.Random) -> Iterator[Config]:
        """Each configuration once, in random order."""

    def neighbours(self, config: Config) -> list[Config]:
        """The configurations one small step away."""

    def mutate(self, config: Config, rng: random.Random) -> Config | None:
        """A random change to one knob, or None if it left the space."""

    def nearest(self, config: Config) -> Config | None:
        """The closest match to a configuration that may come from another space."""


class Space:
    """Every combination of the knobs' values for which `where(config)` is true."""

    def __init__(
        self, knobs: Mapping[str, Iterable[Any]], where: Callable[[Config], object] | None = None
    ) -> None:
        if not isinstance(knobs, Mapping):
            raise InputError(f'Space takes a dict such as {{"TILE": [8, 16]}}, not {type(knobs).__name__}.')
        if where is not None and not callable(where):
            raise InputError('where= takes a function of a configuration: lambda c: c["TILE"] > 8.')
        self.knobs = {name: _values_of(name, values) for name, values in knobs.items()}
        self.where = where
        self._steps: dict[tuple[str, bytes], list[Any]] = {}

    @property
    def size(self) -> int:
        """The number of combinations, before `where`."""
        return math.prod(len(values) for values in self.knobs.values())

    def __iter__(self) -> Iterator[Config]:
        return self._admitted(itertools.takewhile(self.size.__gt__, itertools.count()), random.Random(0))

    def __contains__(self, config: Config) -> bool:
        listed = config.keys() == self.knobs.keys() and all(
            _holds(v, config[k]) for k, v in self.knobs.items()
        )
        return listed and self._admits(config)

    def shuffled(self, rng: random.Random) -> Iterator[Config]:
        return self._admitted(_lazy_permutation(self.size, rng), rng)

    def sample(self, count: int, seed: int | None = None) -> list[Config]:
        """Up to `count` different configurations, at random."""
        return list(itertools.islice(self.shuffled(random.Random(seed)), count))

    def neighbours(self, config: Config) -> list[Config]:
        moved = ({**config, name: step} for name in self.knobs for step in self._steps_of(name, config))
        return [each for each in moved if self._admits(each)]

    def mutate(self, config: Config, rng: random.Random) -> Config | None:
        free = [name for name, values in self.knobs.items() if len(values) > 1]
        if not free:
            return None
        name = rng.choice(free)
        choices = self._steps_of(name, config) if rng.random() < 0.7 else None
        value = rng.choice(choices or self.knobs[name])
        if value == config.get(name):
            value = rng.choice(self._steps_of(name, config) or [value])
        changed = {**config, name: value}
        return changed if self._admits(changed) else None

    def nearest(self, config: Config) -> Config | None:
        matched = {name: _closest(values, config.get(name)) for name, values in self.knobs.items()}
        return matched if self._admits(matched) else None

    def refusal(self, config: Config) -> str | None:
        """Why a configuration from elsewhere may not be measured. Values beyond those listed are fine."""
        if unknown := self.knobs and [name for name in config if name not in self.knobs]:
            return str(unknown_name("knob", unknown[0], self.knobs))
        is_refused = config.keys() == self.knobs.keys() and not self._admits(config)
        return f"where= refuses {config}. Choose other values, or loosen it." if is_refused else None

    def _admits(self, config: Config) -> bool:
        return self.where is None or self._where_holds(dict(config))

    def _where_holds(self, config: Config) -> bool:
        try:
            return self.where is None or bool(self.where(config))
        except Exception as error:
            raise blamed_on_user(error, f"where= failed on {config}", self.where) from None

    def _admitted(self, indices: Iterable[int], rng: random.Random) -> Iterator[Config]:
        backwards = [len(values) for values in reversed(self.knobs.values())]

        def positions_of(index: int) -> Positions:
            positions = []
            for count in backwards:
                index, position = divmod(index, count)
                positions.append(position)
            return tuple(reversed(positions))

        every = map(positions_of, indices)
        if self.where is None:
            return (config_at(self.knobs, each) for each in every)
        return admitted(self.knobs, self._where_holds, every, rng)

    def _steps_of(self, name: str, config: Config) -> list[Any]:
        key = (name, msgspec.json.encode(config.get(name)))
        if key not in self._steps:
            self._steps[key] = _steps_from(self.knobs[name], config.get(name))
        return self._steps[key]


def _values_of(name: object, values: Any) -> Sequence[Any]:
    if not isinstance(name, str):
        raise InputError(f"A knob's name must be text, not {name!r}.")
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"Knob {name!r} needs a list of values: write [{values!r}].")
    if not isinstance(values, range):
        listed = sorted(values, key=repr) if isinstance(values, set | frozenset) else list(values)
        try:
            # As they will read from a log, so that a resumed run recognises them.
            encoded = [msgspec.json.encode(value, enc_hook=lambda item: item.tolist()) for value in listed]
        except (TypeError, AttributeError):
            raise InputError(
                f"Knob {name!r} has a value that a log cannot hold. Use numbers, text or lists of them."
            ) from None
        if any(isinstance(value, numbers.Real) and not math.isfinite(value) for value in listed):
            raise InputError(
                f"Knob {name!r} has an infinity or a NaN, which a log cannot hold. Give it as text."
            )
        values = [msgspec.json.decode(value) for value in dict.fromkeys(encoded)]
    elif abs(values.stop - values.start) > sys.maxsize:
        raise InputError(f"Knob {name!r} spans more than {sys.maxsize:,} values. Narrow its range.")
    if not values:
        raise InputError(f"Knob {name!r} has no values. Give it at least one.")
    listed_values: Sequence[Any] = values
    return listed_values


def _holds(values: Sequence[Any], value: Any) -> bool:
    # A range finds an int at once, but walks its whole length for anything else.
    return (type(value) is int or not isinstance(values, range)) and value in values


def _lazy_permutation(size: int, rng: random.Random) -> Iterator[int]:
    """A Fisher-Yates shuffle that stores only the positions that it has disturbed."""
    moved: dict[int, int] = {}
    remaining = size
    while remaining:
        chosen = rng.randrange(remaining)
        remaining -= 1
        yield moved.get(chosen, chosen)
        moved[chosen] = moved.pop(remaining, remaining)


def _is_tiling(value: Any) -> bool:
    return (
        isinstance(value, list) and len(value) > 1 and all(type(part) is int and part > 0 for part in value)
    )


def _steps_from(values: Sequence[Any], value: Any) -> list[Any]:
    if _is_tiling(value) and not isinstance(values, range):
        # One factor moves from one level of the tiling to another.
        moves = [
            other
            for other in values
            if _is_tiling(other) and len(other) == len(value) and _is_small_move(value, other)
        ]
        if moves:
            return moves
    if len(values) <= _LISTED_NEIGHBOURS or not _holds(values, value):
        return [other for other in values[:_LISTED_NEIGHBOURS] if other != value]
    position = values.index(value)
    return [values[near] for step in (1, -1, 2, -2) if 0 <= (near := position + step) < len(values)]


def _is_small_move(tiling: list[int], other: list[int]) -> bool:
    changes = [max(a, b) / min(a, b) for a, b in zip(tiling, other, strict=True) if a != b]
    if not 1 <= len(changes) <= 2:
        return False
    factor = changes[0]
    return factor.is_integer() and (
        factor == 4 or all(factor % d for d in range(2, math.isqrt(int(factor)) + 1))
    )


def _closest(values: Sequence[Any], wanted: Any) -> Any:
    if _holds(values, wanted):
        return wanted
    if isinstance(values, range) and isinstance(wanted, int | float):
        return values[min(max(round((wanted - values.start) / values.step), 0), len(values) - 1)]
    return values[0] if isinstance(values, range) else min(values, key=lambda value: _distance(value, wanted))


def _distance(value: Any, wanted: Any) -> float:
    if _is_tiling(value) and _is_tiling(wanted) and len(value) == len(wanted):
        # Inner tiles fit the machine and carry over between sizes; the outermost takes up the slack.
        # They are rounded down, since a larger one may overflow the registers or the cache.
        return sum(
            level * abs(math.log(a / b)) * (_GROWTH_PENALTY if a > b else 1)
            for level, (a, b) in enumerate(zip(value, wanted, strict=True))
        )
    if isinstance(value, int | float) and isinstance(wanted, int | float):
        return abs(math.asinh(value) - math.asinh(wanted))
    return math.inf
