"""Which of a log's verdicts still hold for the workload as it is now."""

from tunefarm.kernels.space import Space
from tunefarm.kernels.task import Task
from tunefarm.records.code import has_code
from tunefarm.records.lines import Trial, file_digest
from tunefarm.records.results import Config
from tunefarm.records.status import Cause, MeasureErrorNo

UNLISTED = "unlisted"  # In a recipe: the user asked for these values, though the space did not list them.


def is_unlisted(config: Config, task: Task) -> bool:
    if not isinstance(task.space, Space) or has_code(config) or config == task.baseline:
        return False
    return not task.space.lists(config)


def withdrawal(trial: Trial, task: Task) -> str:
    """Why the workload as it stands no longer has this candidate, if it does not."""
    if changed := [
        name for name, held in trial.recipe.get("includes", {}).items() if file_digest(name) != held
    ]:
        return f"{changed[0]} has changed since this was measured."
    if trial.result.ok and task.metrics and trial.recipe.get("metrics") != task.metrics_hash:
        return "The workload's metrics have changed since this was measured."
    if is_unlisted(trial.config, task) and not trial.recipe.get(UNLISTED):
        return "The workload's space no longer lists these values."
    has_knobs = isinstance(task.space, Space) and not has_code(trial.config) and trial.config != task.baseline
    return (
        isinstance(task.space, Space) and has_knobs and trial.result.ok and task.space.refusal(trial.config)
    ) or ""


def is_void(trial: Trial, task: Task) -> bool:
    """Whether nothing of it holds: it is withdrawn, or it was found wrong by other standards."""
    result, problem = trial.result, task.problem
    is_wrong = result.error_no is MeasureErrorNo.WRONG_ANSWER
    if is_wrong and result.basis != problem.basis:
        return True
    is_forgiven = (is_wrong or result.is_known_to_fail) and not (problem.strict or result.lenient)
    return is_forgiven or result.cause == Cause.WITHDRAWN or bool(withdrawal(trial, task))


def is_outdated(trial: Trial, task: Task) -> bool:
    """Whether its answer is to be checked again before it is trusted. Its time may hold all the same."""
    result, problem = trial.result, task.problem
    has_no_basis = (
        not result.basis and result.checked == problem.checked
    )  # Only such a winner is checked again.
    if is_void(trial, task) or (result.ok and result.basis != problem.basis and not has_no_basis):
        return True
    return problem.strict and result.ok and result.fails_under_stress
