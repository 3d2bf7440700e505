"""The order and the times of finalists that have met."""

from collections.abc import Sequence

import msgspec

from tunefarm.timing import rules
from tunefarm.timing.statistics import Estimate, median_estimate, paired_ratio


class Standing(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    index: int  # Among those that met.
    seconds: float
    interval: tuple[float, float]
    costs: tuple[float, ...]
    tied: bool = False


def rank(
    fresh: dict[int, list[float]], beaten: dict[int, tuple[Estimate, list[float]]]
) -> tuple[Standing, ...]:
    if not fresh:
        return ()
    winner = next(iter(fresh))
    challenger = list(fresh)[rules.leader(list(fresh.values()))]
    if rules.is_slower(paired_ratio(fresh[winner], fresh[challenger])):
        winner = challenger
    best = median_estimate(fresh[winner])
    ratios = {
        index: (paired_ratio(own, fresh[winner]), own) for index, own in fresh.items() if index != winner
    }
    others = [
        Standing(
            index=index,
            seconds=ratio.value * best.value,
            interval=ratio.scaled(best.value).interval,
            costs=tuple(own),
            tied=index in fresh and rules.is_tied(ratio),
        )
        for index, (ratio, own) in (ratios | beaten).items()
    ]
    first = Standing(index=winner, seconds=best.value, interval=best.interval, costs=tuple(fresh[winner]))
    return (first, *sorted(others, key=lambda standing: standing.seconds))


def on_scale_of(samples: Sequence[float], standings: tuple[Standing, ...]) -> tuple[Standing, ...]:
    """The winner takes its time from `samples`, if there are any. The others keep their ratios to it."""
    if not samples:
        return standings
    best, (first, *others) = median_estimate(samples), standings
    factor = best.value / first.seconds
    return (
        Standing(index=first.index, seconds=best.value, interval=best.interval, costs=tuple(samples)),
        *(
            msgspec.structs.replace(
                each,
                seconds=each.seconds * factor,
                interval=(each.interval[0] * factor, each.interval[1] * factor),
            )
            for each in others
        ),
    )
