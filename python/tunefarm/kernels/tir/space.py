"""A TIR function's space as plain knobs, so that a search can move in it without TVM."""

import itertools
import random
from collections.abc import Iterator, Sequence

from tunefarm.codegen.contractions.schemes import is_frugal
from tunefarm.kernels.space import Space
from tunefarm.kernels.tir.generated import is_generated, methods_in
from tunefarm.records.results import Config


class ScheduleSpace:
    """A Space for each of MetaSchedule's sketches, which the knob "sketch" tells apart, and `generated` for
    our own programs, of which `first` is the analytic choice."""

    def __init__(
        self, sketches: Sequence[Space], generated: Space | None = None, first: Config | None = None
    ) -> None:
        self.sketches, self.generated, self.first = list(sketches), generated, first
        self._parts = [*filter(None, [generated]), *sketches]

    @property
    def size(self) -> int:
        return sum(part.size for part in self._parts)

    @property
    def at_most(self) -> int:
        return self.size

    @property
    def close_calls(self) -> list[Config]:
        """The analytic choice with each other method that only a race can rank beside it."""
        found, first = [], self.first or {}
        for name, methods in methods_in(self.generated.knobs if self.generated else {}).items():
            best_plain = [each for each in methods if not is_frugal(each)][:1]
            others = [*filter(is_frugal, methods), *best_plain * is_frugal(first[name])]
            found += [first | {name: each} for each in others if each != first[name]]
        return found

    def __iter__(self) -> Iterator[Config]:
        return self._after_first(itertools.chain.from_iterable(self._parts))

    def shuffled(self, rng: random.Random) -> Iterator[Config]:
        return self._after_first(self._mixed(rng))

    def _after_first(self, configs: Iterator[Config]) -> Iterator[Config]:
        yield from filter(None, [self.first])
        yield from (config for config in configs if config != self.first)

    def _mixed(self, rng: random.Random) -> Iterator[Config]:
        streams = [part.shuffled(rng) for part in self._parts]
        while streams:
            stream = rng.choice(streams)
            if (config := next(stream, None)) is None:
                streams.remove(stream)
            else:
                yield config

    def sample(self, count: int, seed: int | None = None) -> list[Config]:
        """Up to `count` different configurations, at random."""
        return list(itertools.islice(self.shuffled(random.Random(seed)), count))

    def neighbours(self, config: Config) -> list[Config]:
        if (own := self._part_of(config)) is None:
            return []
        others = () if own is self.generated else (sketch for sketch in self.sketches if sketch is not own)
        return [*own.neighbours(config), *filter(None, (sketch.nearest(config) for sketch in others))]

    def mutate(self, config: Config, rng: random.Random) -> Config | None:
        own = self._part_of(config)
        if own is not None and own is not self.generated and rng.random() < 0.15:
            return rng.choice(self.sketches).nearest(config)
        return own.mutate(config, rng) if own else None

    def nearest(self, config: Config) -> Config | None:
        own = self._part_of(config)
        if own is not None and own is self.generated and self.first:
            # A knob or a method that the other space lacks takes its analytic value.
            config = self.first | {k: v for k, v in config.items() if v in own.knobs.get(k, ())}
        return own.nearest(config) if own else None

    def _part_of(self, config: Config) -> Space | None:
        if is_generated(config):
            return self.generated
        number = config.get("sketch")
        is_known = isinstance(number, int) and 0 <= number < len(self.sketches)
        return self.sketches[config["sketch"]] if is_known else next(iter(self.sketches), None)
