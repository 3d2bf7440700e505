"""One scale for all of a task's batches. TVM keeps each time for ever, and ranks by time alone."""

import statistics
from collections.abc import Mapping

_JUST_BEHIND = 1.001


def on_one_scale(
    first: Mapping[str, float],
    fresh: Mapping[str, float],
    winner: str,
    champion: tuple[str, float] | None,
    *,
    champion_tied: bool = False,
) -> dict[str, float]:
    """Times for a batch's trials, by which TVM will rank the leaderboard's `winner` first.

    `first` has their first timings, and `fresh` those of the paired rounds. `champion` is the winner of the
    earlier batches, with the time that TVM was told.
    """
    if champion is None:
        # The first paired rounds set the scale, and the rest of their batch moves onto it.
        drift = statistics.median([fresh[each] / first[each] for each in fresh if each in first] or [1.0])
        times = {each: fresh.get(each, seconds * drift) for each, seconds in first.items()}
    else:
        name, told = champion
        met = {each: seconds * told / fresh[name] for each, seconds in fresh.items()} if name in fresh else {}
        times = {each: met.get(each, seconds) for each, seconds in first.items()}
        if winner in times:
            # Later batches inherit the winner's time, so gains within the noise would compound.
            times[winner] = told / _JUST_BEHIND if champion_tied else min(times[winner], told / _JUST_BEHIND)
    # A lucky timing must not outrank the kernel that it failed to beat.
    floor = times.get(winner, champion[1] if champion else 0.0) * _JUST_BEHIND
    return {each: seconds if each == winner else max(seconds, floor) for each, seconds in times.items()}
