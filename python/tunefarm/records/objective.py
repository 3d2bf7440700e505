"""What is being minimised, and within which limits. No I/O."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import msgspec

from tunefarm.support.errors import InputError, unknown_name

SECONDS = "seconds"
Interval = tuple[float, float]
_RELATIONS: dict[str, Callable[[float, float], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}
_LIMIT = re.compile(r"\s*([^<>=]*[^<>=\s])\s*(<=|>=|<|>)\s*(\S+)\s*")


class Reading(NamedTuple):
    """A candidate's metrics, with the intervals of those that are measured."""

    values: Mapping[str, float]
    intervals: Mapping[str, Interval]


class Limit(msgspec.Struct, frozen=True, array_like=True):
    name: str
    relation: str
    bound: float

    def __str__(self) -> str:
        return f"{self.name}{self.relation}{self.bound:g}"

    def holds(self, reading: Reading) -> bool:
        """For the whole of the metric's interval, if it has one."""
        value = reading.values.get(self.name)
        ends = () if value is None else (value, *reading.intervals.get(self.name, ()))
        return bool(ends) and all(_RELATIONS[self.relation](each, self.bound) for each in ends)


class Objective(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str = SECONDS
    maximize: bool = False
    limits: tuple[Limit, ...] = ()

    @classmethod
    def parse(cls, objective: str | None = None, limits: Iterable[str] | str = ()) -> "Objective":
        """From "NAME" or "max:NAME", and limits such as "NAME<=1e-3"."""
        if not isinstance(objective, str | None):
            raise InputError(f'The objective is a name, such as "seconds" or "max:NAME", not {objective!r}.')
        direction, _, name = re.fullmatch(
            r"(?:(max|min)(:))?(.*)", (objective or SECONDS).strip(), re.DOTALL
        ).groups()  # type: ignore[union-attr]
        return cls(
            _canonical(name),
            direction == "max",
            tuple(map(_limit, [limits] if isinstance(limits, str) else limits)),
        )

    def __str__(self) -> str:
        return ", ".join(["max:" * self.maximize + self.name, *map(str, self.limits)])

    @property
    def is_time(self) -> bool:
        return self.name == SECONDS and not self.maximize

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.name, *(each.name for each in self.limits)]))

    def require_known(self, metrics: Iterable[str]) -> None:
        known = {SECONDS, *metrics}
        if unknown := [name for name in self.names if name not in known]:
            raise unknown_name("metric", unknown[0], known)

    def cost(self, reading: Reading) -> float:
        """Lower is better. Infinite where the metric is missing."""
        value = reading.values.get(self.name)
        return math.inf if value is None else -value if self.maximize else value

    def admits(self, reading: Reading) -> bool:
        return self.name in reading.values and all(each.holds(reading) for each in self.limits)


FASTEST = Objective()


def _canonical(name: str) -> str:
    return SECONDS if name == "time" else name


def _limit(text: object) -> Limit:
    try:
        name, relation, bound = _LIMIT.fullmatch(text).groups()  # type: ignore[call-overload]
        if math.isfinite(float(bound)):
            return Limit(_canonical(name), relation, float(bound))
    except (AttributeError, TypeError, ValueError):
        pass
    raise InputError(
        f'A limit is a metric, one of <= < >= >, and a number, such as "error<=1e-3", not {text!r}.'
    )
