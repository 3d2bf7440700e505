"""Search spaces. Only the knobs that constraints tie together are ever enumerated."""

import itertools
import math
import numbers
import random
import sys
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import msgspec

from tunefarm.kernels.admitted import Predicate
from tunefarm.kernels.expressions import Expression
from tunefarm.kernels.solver import solve
from tunefarm.kernels.valid_set import Table, ValidSet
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
        """The number of combinations, valid or not."""

    @property
    def at_most(self) -> int:
        """No more than this many are valid."""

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
    """Every combination of the knobs' values that meets `where`: expressions, or a function."""

    # Logs hold pickles of this class, and the older ones lack this attribute.
    _sizes: Mapping[str, Any] | None = None

    def __init__(
        self,
        knobs: Mapping[str, Iterable[Any]],
        where: Sequence[str] | Callable[[Config], object] | None = None,
    ) -> None:
        if not isinstance(knobs, Mapping):
            raise InputError(f'Space takes a dict such as {{"TILE": [8, 16]}}, not {type(knobs).__name__}.')
        where = [where] if isinstance(where, str) else where
        is_listed = isinstance(where, list | tuple) and all(isinstance(each, str) for each in where)
        if not (where is None or callable(where) or is_listed):
            raise InputError(
                'where= takes a list of expressions, such as ["TILE > 8"], '
                'or a function of a configuration: lambda c: c["TILE"] > 8.'
            )
        self.knobs = {name: _values_of(name, values) for name, values in knobs.items()}
        self.where = where
        self._steps: dict[tuple[str, bytes], list[Any]] = {}
        for text in self._texts:
            Expression(text)  # A mistake is reported at the line that made it.

    def __getstate__(self) -> dict[str, Any]:
        # A workload's pickle is part of its key, so it must not change with use.
        if self._sizes is not None:  # A task's own space, which need not be solved again.
            return self.__dict__
        return {"knobs": self.knobs, "where": self.where, "_steps": {}}

    def for_sizes(self, sizes: Mapping[str, Any]) -> "Space":
        """The same space, with values for the sizes that its expressions name."""
        bound = object.__new__(type(self))
        bound.__dict__.update(
            knobs=self.knobs, where=self.where, _steps={}, _sizes={**(self._sizes or {}), **sizes}
        )
        return bound

    @property
    def size(self) -> int:
        """The number of combinations, before `where`."""
        return math.prod(len(values) for values in self.knobs.values())

    @property
    def at_most(self) -> int:
        return self._valid.size

    @cached_property
    def count(self) -> int | None:
        """The number of valid configurations. None if finding them all would take too long."""
        if callable(self.where) and not self._valid.is_exact:
            self._valid = self._solved(even_if_dense=True)
        return self._valid.size if self._valid.is_exact else None

    def __iter__(self) -> Iterator[Config]:
        if self._valid.is_exact:
            return itertools.chain.from_iterable(
                map(self._valid.configs, _batches(iter(range(self.at_most))))
            )
        predicate = self._predicate()
        return predicate.admitted(predicate.in_order(), random.Random(0), in_order=True)

    def __contains__(self, config: Config) -> bool:
        listed = config.keys() == self.knobs.keys() and all(
            _holds(v, config[k]) for k, v in self.knobs.items()
        )
        return listed and self._admits(config)

    def shuffled(self, rng: random.Random) -> Iterator[Config]:
        valid, predicate = self._valid, self._predicate()
        batches = _batches(_lazy_permutation(valid.size, rng))
        if valid.is_exact:
            return itertools.chain.from_iterable(map(valid.configs, batches))
        rows = (
            row
            for batch in batches
            for row in zip(*(each.tolist() for each in valid.positions(batch)), strict=True)
        )
        return predicate.admitted(((row, predicate.verdict(row)[0]) for row in rows), rng, in_order=False)

    def sample(self, count: int, seed: int | None = None) -> list[Config]:
        """Up to `count` different configurations, at random."""
        return list(itertools.islice(self.shuffled(random.Random(seed)), count))

    def neighbours(self, config: Config) -> list[Config]:
        moved = (
            self._moved(config, name, step) for name in self.knobs for step in self._steps_of(name, config)
        )
        return list({config_key(each): each for each in moved if each is not None}.values())

    def mutate(self, config: Config, rng: random.Random) -> Config | None:
        free = [name for name, values in self._choices.items() if len(values) > 1]
        if not free:
            return None
        name = rng.choice(free)
        choices = self._steps_of(name, config) if rng.random() < 0.7 else None
        value = rng.choice(choices or self._choices[name])
        if value == config.get(name):
            value = rng.choice(self._steps_of(name, config) or [value])
        return self._moved(config, name, value)

    def nearest(self, config: Config) -> Config | None:
        matched = {name: _closest(values, config.get(name)) for name, values in self.knobs.items()}
        return matched if self._admits(matched) else self._repaired(matched, self._valid.tables)

    def lists(self, config: Config) -> bool:
        """Whether it gives each knob one of its values, whatever `where` says."""
        return config.keys() == self.knobs.keys() and all(
            value in self.knobs[name] or (isinstance(value, list) and tuple(value) in self.knobs[name])
            for name, value in config.items()
        )

    def refusal(self, config: Config) -> str | None:
        """Why a configuration from elsewhere may not be measured. Values beyond those listed are fine."""
        if unknown := self.knobs and [name for name in config if name not in self.knobs]:
            return str(unknown_name("knob", unknown[0], self.knobs))
        is_refused = config.keys() == self.knobs.keys() and not self._admits(config)
        return f"where= refuses {config}. Choose other values, or loosen it." if is_refused else None

    @property
    def _texts(self) -> Sequence[str]:
        return () if self.where is None or callable(self.where) else self.where

    @cached_property
    def _constraints(self) -> list[Expression]:
        constraints, known = list(map(Expression, self._texts)), {*self.knobs, *(self._sizes or ())}
        for each in constraints:
            if unknown := sorted(each.names - known):
                hint = " Sizes are known once a workload is loaded." if self._sizes is None else ""
                raise InputError(f"{each}: {unknown_name('knob or size', unknown[0], known)}{hint}")
        return constraints

    @cached_property
    def _valid(self) -> ValidSet:
        if callable(self.where):
            return self._solved(even_if_dense=False)
        return ValidSet(self.knobs, *solve(self.knobs, self._constraints, self._sizes or {}))

    def _solved(self, even_if_dense: bool) -> ValidSet:
        table = self._predicate().table(even_if_dense)
        return ValidSet(self.knobs, [table] if table else [], is_exact=table is not None)

    def _predicate(self) -> Predicate:
        return Predicate(self.knobs, self.where if callable(self.where) else self._admits, self._admits)

    def _admits(self, config: Mapping[str, Any]) -> bool:
        if not callable(self.where):
            values = ChainMap(config, self._sizes) if self._sizes else config  # type: ignore[arg-type]
            return all(each.holds(values) for each in self._constraints)
        try:
            return bool(self.where(dict(config)))
        except Exception as error:
            raise blamed_on_user(error, f"where= failed on {config}", self.where) from None

    @cached_property
    def _choices(self) -> Mapping[str, Sequence[Any]]:
        """Each knob's values, without those that no valid configuration has."""
        used = {name: positions for table in self._valid.tables for name, positions in table.used.items()}
        return self.knobs | {name: [self.knobs[name][at] for at in used[name]] for name in used}

    def _moved(self, config: Config, name: str, value: Any) -> Config | None:
        """With one knob changed. Where expressions tie others to it, they follow by as little as they can."""
        moved = {**config, name: value}
        if self._admits(moved):
            return moved
        table = self._valid.table_of.get(name)
        return self._repaired(moved, [table], name) if table and self._texts else None

    def _repaired(self, config: Config, tables: Sequence[Table], kept: str | None = None) -> Config | None:
        if not self.at_most:
            return None
        for table in tables:
            knobs = {name: self.knobs[name] for name in table.names}
            wanted = {
                name: values.index(_closest(values, config.get(name))) for name, values in knobs.items()
            }
            config = config | {name: knobs[name][at] for name, at in table.nearest(wanted, kept).items()}
        return config if self._admits(config) else None

    def _steps_of(self, name: str, config: Config) -> list[Any]:
        key = (name, msgspec.json.encode(config.get(name)))
        if key not in self._steps:
            self._steps[key] = _steps_from(self._choices[name], config.get(name))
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


def _batches(numbers: Iterator[int]) -> Iterator[list[int]]:
    """Small at first, since a caller may want only a few."""
    length = 16
    while batch := list(itertools.islice(numbers, length)):
        yield batch
        length = min(2 * length, 4096)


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
