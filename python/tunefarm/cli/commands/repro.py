"""`tunefarm repro`: one record, built and run again in the foreground."""

from typing import Annotated

import typer

from tunefarm.apply.repro import find_record, reproduce
from tunefarm.cli.commands.log import LogArgument, TargetOption, WorkloadOption
from tunefarm.cli.options import FlagsOf, JsonOption, Keywords, emit_json, say, warn
from tunefarm.records.log import Log
from tunefarm.records.naming import label, time_text
from tunefarm.records.results import MeasureResult
from tunefarm.report.tables import config_text


def repro(
    path: LogArgument,
    which: Annotated[
        str | None,
        typer.Argument(
            metavar="[RECORD]", help="A line number or id. Default: the first failure, or the best."
        ),
    ] = None,
    workload: WorkloadOption = None,
    target: TargetOption = None,
    *,
    keywords: Annotated[Keywords, FlagsOf(reproduce)],
    as_json: JsonOption = False,
) -> None:
    """Build and run one record again, uncached, with all the compiler's and the kernel's output."""
    record = find_record(Log(path), which, workload, target)
    trial = record.trial
    warn(f"Line {record.line}, {label(record.info)}: {config_text(trial.config, trial.name) or '(no knobs)'}")
    result = reproduce(record, **keywords)
    if as_json:
        identity = {"id": trial.id, "line": record.line, "config": trial.config}
        same = result.error_no == trial.result.error_no
        emit_json(identity | {"reproduced": same, "recorded": _json(trial.result), "present": _json(result)})
    else:
        say(f"recorded: {_text(trial.result)}\npresent:  {_text(result)}")
    if not result.ok:
        raise typer.Exit(1)


def _json(result: MeasureResult) -> dict[str, object]:
    names = ("error_no", "error_msg", "stage", "cause", "seconds", "lower_bound", "checked")
    return {name: getattr(result, name) for name in names}


def _text(result: MeasureResult) -> str:

    if result.seconds is None or not result.ok:
        return f"{result.error_no.name} (error {int(result.error_no)}). {result.error_msg}".rstrip()
    answer = "answer checked" if result.checked else "answer not checked"
    return f"{'at least ' * result.lower_bound}{time_text(result.seconds)}, {answer}"
