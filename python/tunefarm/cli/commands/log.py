"""`tunefarm log`: read, query, merge and convert tuning logs."""

from pathlib import Path
from typing import Annotated

import typer

from tunefarm.cli.options import (
    ChoiceOptions,
    FlagsOf,
    JsonOption,
    Keywords,
    add_command,
    emit_json,
    say,
    warn,
)
from tunefarm.records import convert as converting
from tunefarm.records.log import Log
from tunefarm.report import tables
from tunefarm.support.errors import InputError, TunefarmError

LogArgument = Annotated[
    Path,
    typer.Argument(metavar="LOG", help="A log in any known format, a database's folder, or - for stdin."),
]
StrictOption = Annotated[
    bool, typer.Option("--strict", help="Fail at a damaged line instead of skipping it.")
]
WorkloadOption = Annotated[str | None, typer.Option("--workload", help="A workload's name or key.")]
TargetOption = Annotated[
    str | None, typer.Option("--target", help="A kind such as cuda, with any options that must match.")
]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace an existing output, but never an input.")]
OutputOption = Annotated[Path, typer.Option("--output", "-o", help="Where to write; - for stdout.")]


def summary(path: LogArgument, strict: StrictOption = False, as_json: JsonOption = False) -> None:
    """Count the records by outcome and give each workload's best time."""
    found = Log(path, strict=strict).summary()
    emit_json(found) if as_json else say(tables.summary_text(found))


def best(
    path: LogArgument,
    workload: WorkloadOption = None,
    target: TargetOption = None,
    top: Annotated[int, typer.Option("--top", min=1, help="How many to give for each workload.")] = 1,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write them as a small log.")] = None,
    force: ForceOption = False,
    strict: StrictOption = False,
    as_json: JsonOption = False,
    *,
    choice: Annotated[Keywords, FlagsOf(ChoiceOptions)],
) -> None:
    """Show each workload's winner, preferring a confirmed one."""
    piped = is_piped(output, as_json)
    log = Log(path, strict=strict)
    log.check_choice(workload, target, choice.get("key"))
    winners = log.winners(workload, target, top, **choice)
    if winners and output is not None:
        warn(tables.written_text(converting.write_winners(log, winners, output, force=force)))
    if as_json:
        emit_json({"best": [tables.best_json(winner) for winner in winners]})
    if not winners:
        raise TunefarmError(log.why_no_winner(workload, target, **choice))
    if not (as_json or piped):
        say(tables.winners_text(winners))


def failures(
    path: LogArgument,
    workload: WorkloadOption = None,
    target: TargetOption = None,
    strict: StrictOption = False,
    as_json: JsonOption = False,
) -> None:
    """Group the failures by cause, with an example of each."""
    log = Log(path, strict=strict)
    log.check_choice(workload, target)
    groups = log.failures(workload, target)
    if as_json:
        total = sum(group.count for group in groups)
        emit_json({"failures": total, "groups": [tables.failure_json(group) for group in groups]})
    else:
        say(tables.failures_text(groups))


def merge(
    paths: Annotated[list[Path], typer.Argument(metavar="LOG...", help="Logs in any known formats.")],
    output: OutputOption,
    force: ForceOption = False,
    strict: StrictOption = False,
    as_json: JsonOption = False,
) -> None:
    """Join logs into one of ours, with each record once."""
    piped = is_piped(output, as_json)
    written = converting.merge([Log(path, strict=strict) for path in paths], output, force=force)
    emit_json(written) if as_json else (warn if piped else say)(tables.written_text(written))


def convert(
    path: LogArgument,
    output: OutputOption,
    to: Annotated[
        str | None,
        typer.Option(
            "--to", help="tunefarm, csv, t4 or metaschedule. Default: by *.csv or *t4.json, else tunefarm."
        ),
    ] = None,
    workload: WorkloadOption = None,
    target: TargetOption = None,
    force: ForceOption = False,
    strict: StrictOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write a log in our format, as CSV or T4, or as a MetaSchedule database."""
    piped = is_piped(output, as_json)
    log = Log(path, strict=strict)
    written = converting.convert(log, output, to, workload=workload, target=target, force=force)
    emit_json(written) if as_json else (warn if piped else say)(tables.written_text(written))


def is_piped(output: Path | None, as_json: bool) -> bool:
    if str(output) == "-" and as_json:
        raise InputError("--json and --output - both need standard output. Leave one out.")
    return str(output) == "-"


log = typer.Typer(
    help="Read, query, merge and convert tuning logs.", no_args_is_help=True, rich_markup_mode=None
)
for _command in (summary, best, failures, merge, convert):
    add_command(log, _command)
