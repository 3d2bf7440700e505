"""`tunefarm report`: a log as one HTML page."""

from pathlib import Path

from tunefarm.cli.commands.log import (
    ForceOption,
    LogArgument,
    OutputOption,
    StrictOption,
    TargetOption,
    WorkloadOption,
    is_piped,
)
from tunefarm.cli.options import JsonOption, emit_json, say, warn


def report(
    path: LogArgument,
    output: OutputOption = Path("report.html"),
    workload: WorkloadOption = None,
    target: TargetOption = None,
    force: ForceOption = False,
    strict: StrictOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write a log's charts and tables as one HTML file that works offline."""
    from tunefarm.records.log import Log
    from tunefarm.report.html import write_report

    piped = is_piped(output, as_json)
    written = write_report(Log(path, strict=strict), output, workload=workload, target=target, force=force)
    emit_json(written) if as_json else (warn if piped else say)(f"Wrote {written.output}.")
