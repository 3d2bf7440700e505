"""Knobs as numbers. The same rules serve our spaces and every foreign log's."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefarm.records.results import Config

Matrix = NDArray[np.float32]
MAX_COLUMNS = 512


class Encoded:
    """Configurations with their features, which are worked out once however often they are forecast."""

    def __init__(self, configs: Sequence[Config]) -> None:
        self.configs = configs
        self.scores: dict[object, NDArray[np.float64]] = {}  # By the prior that gave them.
        self._found = _columns_of(configs)

    @cached_property
    def varied(self) -> list[str]:
        spread = {name: float(values.std()) for name, values in self._found.items()}
        varied = sorted(
            (name for name in spread if spread[name] > 1e-6), key=lambda name: (-spread[name], name)
        )
        return sorted(varied[:MAX_COLUMNS])

    def under(self, columns: Sequence[str]) -> Matrix:
        """A row for each configuration."""
        matrix = np.zeros((len(self.configs), len(columns)), np.float32, order="F")
        for position, column in enumerate(columns):
            matrix[:, position] = self._found.get(column, 0)
        return matrix


def _columns_of(configs: Sequence[Config]) -> dict[str, Matrix]:
    found: dict[str, Matrix] = defaultdict(lambda: np.zeros(len(configs), np.float32))
    for name in dict.fromkeys(name for config in configs for name in config):
        rows_of: dict[Any, list[int]] = defaultdict(list)
        for row, config in enumerate(configs):
            if name in config:
                rows_of[hashable(config[name])].append(row)
        for value, rows in rows_of.items():
            chosen = np.array(rows)
            for column, number in _encoded(name, value):
                found[column][chosen] += number
    return found


def hashable(value: Any) -> Any:
    if type(value) is int:
        return value
    if isinstance(value, list | tuple):
        return tuple(value) if all(type(part) is int for part in value) else tuple(map(hashable, value))
    return repr(value) if isinstance(value, dict) else value


def _magnitude(number: float) -> float:
    """Sizes act by their ratios, so 1 and above go by their logarithm; flags and markers stay apart below."""
    if not math.isfinite(number):
        return 0.0
    return 1 + math.log2(number) if number >= 1 else max(number, -4.0)


@lru_cache(maxsize=1 << 14)
def _encoded(name: str, value: Any) -> tuple[tuple[str, float], ...]:
    if isinstance(value, int | float) and name != "sketch":
        return ((name, _magnitude(value)),)
    if not isinstance(value, tuple):
        return ((f"{name}={value}", 1.0),)
    if not all(isinstance(part, int | float) for part in value):
        return tuple(pair for level, part in enumerate(value) for pair in _encoded(f"{name}[{level}]", part))
    logs = [max(_magnitude(part) - 1, 0.0) for part in value]
    pairs = [(f"{name}[{level}]", log) for level, log in enumerate(logs)]
    pairs += [(f"{name}[{level}:]", sum(logs[level:])) for level in range(1, len(logs) - 1)]
    # Across tilings of equal depth, a level's product is a thread count, a register tile or a footprint.
    pairs += [(f"*{len(logs)}{column.removeprefix(name)}", log) for column, log in pairs]
    return tuple(pairs)
