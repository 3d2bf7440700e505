"""The ranked table of `tunefarm measure`."""

from collections.abc import Sequence

from tunefarm.records.code import has_code
from tunefarm.records.lines import WorkloadInfo
from tunefarm.records.naming import label, target_text, time_text
from tunefarm.records.status import MeasureErrorNo
from tunefarm.report.tables import OUTCOMES, config_text, interval_text, table
from tunefarm.service.answers import BestAnswer, TrialAnswer

_OUTPUT_LINES = 6


def rivals_text(info: WorkloadInfo, trials: Sequence[TrialAnswer], best: BestAnswer | None) -> str:
    timed = [each for each in trials if not each.error_no]
    timed.sort(key=lambda each: (not best or each.id != best.id, not each.confirmed, each.seconds))
    failed = [each for each in trials if each.error_no]
    rows = [
        [str(rank), _time(each), interval_text(each.interval), each.name, _notes(each, best)]
        for rank, each in enumerate(timed, 1)
    ]
    rows += [["", "failed", "", each.name, _failure(each)] for each in failed]
    parts = [
        f"{label(info)}  ({target_text(info.target)})",
        table(["rank", "time", "interval", "file", "verdict"], rows, 2),
        *([_winner(best)] if best else []),
        *(f"{each.name}: caveat: {caveat}" for each in timed for caveat in each.caveats),
        *map(_feedback, failed),
    ]
    return "\n\n".join(parts)


def _time(trial: TrialAnswer) -> str:
    return "over " * trial.lower_bound + time_text(trial.seconds or 0)


def _notes(trial: TrialAnswer, best: BestAnswer | None) -> str:
    notes = [
        "winner" if best and trial.id == best.id else "tied with the winner" * trial.tied,
        "checked" if trial.checked else "UNCHECKED",
        "confirmed" * trial.confirmed,
    ]
    return ", ".join(filter(None, notes))


def _failure(trial: TrialAnswer) -> str:
    outcome, cause = OUTCOMES[MeasureErrorNo(trial.error_no)], (trial.cause or "").replace("_", " ")
    return outcome if cause in outcome else f"{outcome}: {cause}"


def _winner(best: BestAnswer) -> str:
    name = config_text(best.config, best.name)
    if not has_code(best.config):
        return f"Best: the workload's own kernel{f' with {name}' * bool(name)}, {time_text(best.seconds)}."
    own = best.baseline_seconds
    gain = f", {own / best.seconds:.3g} times as fast as the workload's own kernel" if own else ""
    return f"Best: {name}, {time_text(best.seconds)}{gain}."


def _feedback(trial: TrialAnswer) -> str:
    message = trial.message if trial.message.startswith(trial.name) else f"{trial.name}: {trial.message}"
    output = [line for line in trial.output.splitlines() if line not in trial.message]
    return "\n".join([message, *(f"  | {line}" for line in output[-_OUTPUT_LINES:])])
