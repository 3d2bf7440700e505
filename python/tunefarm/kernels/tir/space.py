"""MetaSchedule's generated space as plain knobs, so that a search can move in it without TVM."""

import itertools
import random
from collections.abc import Iterator, Sequence

from tunefarm.kernels.space import Space
from tunefarm.records.results import Config


class ScheduleSpace:
    """A Space for each sketch, which is one shape of schedule. The knob "sketch" says which."""

    def __init__(self, sketches: Sequence[Space]) -> None:
        self._sketches = list(sketches)

    @property
    def size(self) -> int:
        return sum(sketch.size for sketch in self._sketches)

    def __iter__(self) -> Iterator[Config]:
        return itertools.chain.from_iterable(self._sketches)

    def shuffled(self, rng: random.Random) -> Iterator[Config]:
        streams = [sketch.shuffled(rng) for sketch in self._sketches]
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
        own = self._sketch_of(config)
        reshaped = (sketch.nearest(config) for sketch in self._sketches if sketch is not own)
        return [*own.neighbours(config), *filter(None, reshaped)]

    def mutate(self, config: Config, rng: random.Random) -> Config | None:
        if rng.random() < 0.15:
            return rng.choice(self._sketches).nearest(config)
        return self._sketch_of(config).mutate(config, rng)

    def nearest(self, config: Config) -> Config | None:
        return self._sketch_of(config).nearest(config)

    def _sketch_of(self, config: Config) -> Space:
        number = config.get("sketch")
        return self._sketches[number if isinstance(number, int) and 0 <= number < len(self._sketches) else 0]
