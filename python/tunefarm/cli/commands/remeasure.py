"""`tunefarm remeasure`: a log's best records, timed again."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tunefarm.cli.commands.log import LogArgument, TargetOption, WorkloadOption
from tunefarm.cli.options import JsonOption, emit_json, say
from tunefarm.cli.placement import Placement, open_builder
from tunefarm.records.naming import time_text
from tunefarm.report import tables
from tunefarm.support.errors import TunefarmError
from tunefarm.support.options import WORKLOAD_FILE, BuildTimeout, CrossCompiler, RunTimeout, Trust

if TYPE_CHECKING:
    from tunefarm.apply.remeasure import Comparison


def remeasure(
    path: LogArgument,
    top: Annotated[int, typer.Option("--top", min=1, help="How many of each workload's records.")] = 5,
    workload: WorkloadOption = None,
    target: TargetOption = None,
    *,
    workload_file: Annotated[Path | None, WORKLOAD_FILE] = None,
    placement: Placement,
    cross_compiler: CrossCompiler = None,
    build_timeout: BuildTimeout = None,
    run_timeout: RunTimeout = None,
    trust: Trust = False,
    as_json: JsonOption = False,
) -> None:
    """Build the best records again, time them here or on a farm, and show recorded against present."""
    from tunefarm.apply import remeasure

    comparisons = []
    with open_builder(build_timeout, cross_compiler, None, None) as builder:
        for records in remeasure.choose(path, top, workload, target):
            with placement.open_runner(
                {"run_timeout": run_timeout, "cold": records[0].workload.cold}
            ) as runner:
                runner.start()
                comparisons.append(remeasure.remeasure(records, builder, runner, workload_file, trust))
            if not as_json:
                say(_text(comparisons[-1]))
    if as_json:
        emit_json({"workloads": comparisons})
    if all(record.error_no for comparison in comparisons for record in comparison.records):
        raise TunefarmError("Every record failed this time. `tunefarm repro LOG LINE` shows one in full.")


def _text(comparison: "Comparison") -> str:
    rows = []
    for record in comparison.records:
        notes = ["fastest" * record.winner, "tied" * record.tied, "unchecked" * (not record.checked)]
        present = time_text(record.present_seconds) if record.present_seconds else "failed"
        times = [time_text(record.recorded_seconds), present, f"{record.ratio:.2f}" if record.ratio else ""]
        remark = record.error_msg or ", ".join(filter(None, notes))
        rows.append([str(record.line), *times, tables.interval_text(record.interval), record.name, remark])
    heading = f"{comparison.workload}  ({comparison.target})  {comparison.device}".rstrip()
    return (
        f"{heading}\n{tables.table(['line', 'recorded', 'present', 'ratio', 'interval', '', ''], rows, 4)}\n"
    )
