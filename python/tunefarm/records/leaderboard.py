"""Who leads."""

from tunefarm.records.results import MeasureResult

PROMOTION_RATIO = 0.92
FINALISTS = 8
FINALIST_RATIO = 1.12


def replaces_incumbent(result: MeasureResult, incumbent_seconds: float | None) -> bool:
    """Only a win beyond doubt does. Later records inherit its error, so lucky wins would compound."""
    if result.seconds is None or result.lower_bound:
        return False
    at_worst = result.interval[1] if result.interval else result.seconds
    return incumbent_seconds is None or at_worst < incumbent_seconds * PROMOTION_RATIO
