"""When to stop timing. Each rule takes the samples so far, and the seconds spent on them."""

import math
from collections.abc import Sequence

from tunefarm.records.leaderboard import FINALIST_RATIO, PROMOTION_RATIO
from tunefarm.timing.statistics import Estimate, median_estimate, paired_ratio, relative_spread

SAMPLE_SECONDS = 5e-4  # Far above the clock's resolution, and short enough to fit between interruptions.
MAX_CALLS_PER_SAMPLE = 1_000_000
WARMING_CALL_SECONDS = 0.002  # A second call this short may still take twice the kernel's settled time.
STEADY_RUN_SECONDS = 0.01  # A whole program's first run, if it is this long, is as good as a later one.
RESOLUTION = 0.01  # Two processes that run the same code can differ by nearly this much.
NOISY_SPREAD = 0.10

# A kernel may run slowly at first for many calls, while a core speeds up or a library tunes itself.
WARM_UP_SECONDS = 0.06
COMPILED_WARM_UP_SECONDS = 0.002  # Enough to see whether its time is falling.
CONFIRM_WARM_UP_SECONDS = 0.3  # Shared among the finalists.
LONGEST_WARM_UP_SECONDS = 0.6
STILL_WARMING_RATIO = 0.97

CUTOFF_FACTOR = 10.0
CUTOFF_GRACE_SECONDS = 0.02  # A first call also pays for page faults and for starting threads.
HOPELESS_FACTOR = 2.5
HOPELESS_GRACE_SECONDS = 0.004
SCREEN_FACTOR = 1.7
LARGEST_SUDDEN_DRIFT = 2.5  # A neighbour that wakes on the same physical core can halve our speed at once.

RACE_MIN_ROUNDS = 3
SHORTLIST_ROUNDS = 7
RACE_MAX_ROUNDS = 12
RACE_SECONDS = 0.06
RACE_CONFIDENCE = 0.9  # A race only shortlists; the confirmation decides.
RACE_LOSING_RATIO = 1.03
PROMOTION_MIN_ROUNDS = 9  # An equal wins five rounds running once in 32 races, and a run has thousands.
PLAIN_WIN_RATIO = 0.6
DOUBTFUL_WIN_RATIO = 0.85
DOUBTFUL_WIN_ROUNDS = 36
DOUBTFUL_WIN_SECONDS = 0.3

SOLO_MIN_SAMPLES = 3
SOLO_MAX_SAMPLES = 15
SOLO_SECONDS = 0.05

SELECTION_MIN_ROUNDS = 5
SELECTION_SECONDS = 0.9
ROUNDS_PER_PLACEMENT = 4
LONGEST_MOVED_CALL_SECONDS = 0.05  # Each move costs another checked call.
FRESH_MIN_ROUNDS = 8  # The fewest that give a 99% interval.
FRESH_SECONDS = 0.3
FRESH_UNDECIDED_SECONDS = 0.7
CONFIRM_MAX_ROUNDS = 100

DEPLOYED_SECONDS = 0.1
DEPLOYED_PROCESSES = 4

MEETING_MIN_ROUNDS = 5
MEETING_SECONDS = 0.15


def calls_per_sample(call_seconds: float) -> int:
    return min(math.ceil(SAMPLE_SECONDS / max(call_seconds, 1e-9)), MAX_CALLS_PER_SAMPLE)


def deployed_sample_count(call_seconds: float) -> int:
    return max(int(DEPLOYED_SECONDS / max(call_seconds, SAMPLE_SECONDS)), FRESH_MIN_ROUNDS)


def raised_number(number: int, batch_seconds: float, min_batch_seconds: float) -> int:
    """The next `number` after a batch fell short of `min_repeat_ms`, by TVM's rule."""
    extrapolated = min_batch_seconds / max(batch_seconds / number, 1e-9) + 1
    return int(max(extrapolated, number * 1.618))


def cutoff_seconds(incumbent_seconds: float, factor: float) -> float:
    return incumbent_seconds * factor + CUTOFF_GRACE_SECONDS


def is_hopeless(first_call_seconds: float, incumbent_seconds: float) -> bool:
    """Whether one call is so slow that neither warm-up nor an interruption explains it."""
    return first_call_seconds > incumbent_seconds * HOPELESS_FACTOR + HOPELESS_GRACE_SECONDS


def is_clear_loser(samples: Sequence[float], incumbent_seconds: float) -> bool:
    # Noise only ever adds time, so a candidate is judged by its best sample.
    return min(samples) > incumbent_seconds * SCREEN_FACTOR


def is_beyond_drift(samples: Sequence[float], incumbent_seconds: float) -> bool:
    """Whether it loses even if the machine has slowed since the incumbent was last timed."""
    return min(samples) > incumbent_seconds * LARGEST_SUDDEN_DRIFT


def has_settled(samples: Sequence[float]) -> bool:
    """Whether the last third is no faster than the third before it. Noise only adds, so minima tell."""
    third = len(samples) // 3
    return not third or min(samples[-third:]) > min(samples[-2 * third : -third]) * STILL_WARMING_RATIO


def solo_is_over(samples: Sequence[float], spent_seconds: float) -> bool:
    if len(samples) < SOLO_MIN_SAMPLES:
        return spent_seconds > 20 * SOLO_SECONDS
    return len(samples) >= SOLO_MAX_SAMPLES or spent_seconds > SOLO_SECONDS


def race_is_over(times: Sequence[float], incumbent_times: Sequence[float], spent_seconds: float) -> bool:
    rounds = len(times)
    if rounds < RACE_MIN_ROUNDS - 1:
        return False
    ratio = paired_ratio(times, incumbent_times, RACE_CONFIDENCE)
    if rounds < RACE_MIN_ROUNDS:
        return ratio.low > FINALIST_RATIO * 1.1
    # A large gain that interruptions leave in doubt is the next incumbent, or luck that would take a
    # finalist's place. Later rounds cannot end the doubt early, as each look is a chance of a false win.
    if (
        ratio.value < DOUBTFUL_WIN_RATIO
        and rounds < DOUBTFUL_WIN_ROUNDS
        and spent_seconds < DOUBTFUL_WIN_SECONDS
        and paired_ratio(times[:RACE_MAX_ROUNDS], incumbent_times[:RACE_MAX_ROUNDS]).high >= PROMOTION_RATIO
    ):
        return False
    if ratio.low > RACE_LOSING_RATIO or rounds >= RACE_MAX_ROUNDS:
        return True
    # One that cannot become the incumbent only competes for a place among the finalists.
    if ratio.value >= PROMOTION_RATIO and rounds >= (
        RACE_MIN_ROUNDS + 1 if ratio.value >= 1 else SHORTLIST_ROUNDS
    ):
        return True
    # A winner may become a finalist or the incumbent, so it gets more rounds.
    if ratio.value < 1 and rounds < RACE_MIN_ROUNDS + 2:
        return False
    # Later records inherit a new incumbent's error. A few rounds can agree by chance, so a narrow win
    # gets more of them, and a noisy one gets them all.
    if ratio.high < PROMOTION_RATIO and (
        (rounds < PROMOTION_MIN_ROUNDS and ratio.high > PLAIN_WIN_RATIO)
        or ratio.high + 2 * (ratio.high - ratio.low) > 1
    ):
        return False
    return ratio.relative_width < 2 * RESOLUTION or spent_seconds > RACE_SECONDS


def meeting_is_over(rounds: int, spent_seconds: float, least_seconds: float, start_seconds: float) -> bool:
    """Where processes are slow to start, more rounds in each are cheaper than more meetings."""
    worthwhile = min(start_seconds / 2, 2 * SELECTION_SECONDS)
    return rounds >= MEETING_MIN_ROUNDS and spent_seconds > max(least_seconds, worthwhile)


def is_noisy(samples: Sequence[float]) -> bool:
    return len(samples) >= 3 and relative_spread(samples) > NOISY_SPREAD


def is_slower(ratio: Estimate) -> bool:
    return ratio.low > 1 + RESOLUTION


def is_tied(ratio: Estimate) -> bool:
    return not is_slower(ratio) and ratio.high >= 1 / (1 + RESOLUTION)


def leader(times: Sequence[Sequence[float]]) -> int:
    """The index of the fastest among rivals that were timed in the same rounds."""
    typical = [median_estimate(round_times).value for round_times in zip(*times, strict=True)]
    return min(range(len(times)), key=lambda index: paired_ratio(times[index], typical).value)


def survivors(times: Sequence[Sequence[float]]) -> list[int]:
    """The rivals that may still be the fastest."""
    if len(times[0]) < SELECTION_MIN_ROUNDS:
        return list(range(len(times)))
    best = times[leader(times)]
    return [index for index, own in enumerate(times) if paired_ratio(own, best, 0.95).low <= 1]


def selection_is_over(times: Sequence[Sequence[float]], spent_seconds: float) -> bool:
    rounds = len(times[0])
    if len(times) == 1 or rounds >= CONFIRM_MAX_ROUNDS:
        return True
    return rounds >= SELECTION_MIN_ROUNDS and spent_seconds > SELECTION_SECONDS


def fresh_rounds_are_over(times: Sequence[Sequence[float]], spent_seconds: float) -> bool:
    """`times[0]` is the winner's. Rounds go on for longer while a tie may be due to noise alone."""
    rounds = len(times[0])
    if rounds < FRESH_MIN_ROUNDS:
        return False
    if rounds >= CONFIRM_MAX_ROUNDS or spent_seconds > FRESH_UNDECIDED_SECONDS:
        return True
    ratios = [paired_ratio(own, times[0]) for own in times[1:]]
    undecided = any(is_tied(ratio) and ratio.relative_width > 4 * RESOLUTION for ratio in ratios)
    return not undecided and (spent_seconds > FRESH_SECONDS or rounds >= 3 * FRESH_MIN_ROUNDS)
