"""Which of a log's verdicts still hold for the workload as it is now."""

from pathlib import Path

from tunefarm.checking.arguments import blob_name
from tunefarm.protocol.requests import Problem
from tunefarm.records.lines import Trial
from tunefarm.records.status import MeasureErrorNo


def is_void(trial: Trial, problem: Problem) -> bool:
    """Whether nothing of it holds: its code has changed, or it was found wrong by other standards."""
    if trial.result.error_no is MeasureErrorNo.WRONG_ANSWER and trial.result.basis != problem.basis:
        return True
    return any(_present_hash(name) != recorded for name, recorded in trial.recipe.get("includes", {}).items())


def is_outdated(trial: Trial, problem: Problem) -> bool:
    """Whether its answer is to be checked again before it is trusted. Its time may hold all the same."""
    result = trial.result
    of_release_one = not result.basis and result.checked  # Its winner alone is checked again.
    return is_void(trial, problem) or (result.ok and result.basis != problem.basis and not of_release_one)


def _present_hash(name: str) -> str | None:
    try:
        return blob_name(Path(name).read_bytes())
    except OSError:
        return None
