"""One scale for all of a task's batches. TVM keeps each time for ever, and ranks by time alone."""

import statistics
from collections.abc import Mapping, Sequence

from tunefarm.records.leaderboard import FINALIST_RATIO, FINALISTS

CHAMPION = -1  # Stands among a batch's candidates for the winner of the earlier batches.
_JUST_BEHIND = 1.001


def contenders(first: Mapping[int, float], champion_seconds: float | None) -> list[int]:
    """The candidates whose first timings leave them a chance."""
    best = min([*first.values(), champion_seconds or float("inf")])
    close = (index for index, seconds in first.items() if seconds <= best * FINALIST_RATIO)
    return sorted(close, key=first.__getitem__)[:FINALISTS]


def settle(
    first: Mapping[int, float],
    fresh: Sequence[tuple[int, float]],
    champion_seconds: float | None,
    *,
    champion_tied: bool = False,
) -> tuple[int, dict[int, float]]:
    """The winner, and each candidate's time. `fresh` has the paired rounds' times, their winner first."""
    met, times = dict(fresh), dict(first)
    if champion_seconds is None:
        # The first paired rounds set the scale, and the rest of their batch moves onto it.
        drift = statistics.median(met[index] / first[index] for index in met) if met else 1.0
        times = {index: seconds * drift for index, seconds in first.items()} | met
    else:
        if CHAMPION in met:
            times |= {index: seconds * champion_seconds / met[CHAMPION] for index, seconds in met.items()}
        times[CHAMPION] = champion_seconds
    winner = fresh[0][0] if fresh else min(times, key=times.__getitem__)
    if champion_seconds is not None and champion_seconds <= times[winner]:
        winner = CHAMPION
    elif champion_seconds is not None and champion_tied:
        # Later batches inherit the winner's time, so gains within the noise would compound.
        times[winner] = max(times[winner], champion_seconds / _JUST_BEHIND)
    # A lucky timing must not outrank the kernel that it failed to beat.
    floor = times[winner] * _JUST_BEHIND
    return winner, {index: times[index] if index == winner else max(times[index], floor) for index in first}
