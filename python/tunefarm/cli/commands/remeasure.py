"""`tunefarm remeasure`: a log's best records, timed again."""

from typing import TYPE_CHECKING, Annotated

import typer

from tunefarm.cli.commands.export import CrossCompilerOption, WorkloadFileOption
from tunefarm.cli.commands.log import LogArgument, TargetOption, WorkloadOption
from tunefarm.cli.options import JsonOption, emit_json, say
from tunefarm.cli.placement import KeyOption, TlsOption, TrackerOption, open_runner
from tunefarm.records.naming import time_text
from tunefarm.report import tables
from tunefarm.support.errors import TunefarmError

if TYPE_CHECKING:
    from tunefarm.apply.remeasure import Comparison

BuildTimeoutOption = Annotated[float, typer.Option("--build-timeout", metavar="S", help="Limit on a build.")]
RunTimeoutOption = Annotated[float, typer.Option("--run-timeout", metavar="S", help="Limit on a run.")]


def remeasure(
    path: LogArgument,
    top: Annotated[int, typer.Option("--top", min=1, help="How many of each workload's records.")] = 5,
    workload: WorkloadOption = None,
    target: TargetOption = None,
    workload_file: WorkloadFileOption = None,
    tracker: TrackerOption = None,
    key: KeyOption = None,
    tls: TlsOption = None,
    cross_compiler: CrossCompilerOption = None,
    build_timeout: BuildTimeoutOption = 30.0,
    run_timeout: RunTimeoutOption = 10.0,
    as_json: JsonOption = False,
) -> None:
    """Build the best records again, time them here or on a farm, and show recorded against present."""
    from tunefarm.apply import remeasure
    from tunefarm.builder.local import LocalBuilder

    comparisons = []
    with LocalBuilder(build_timeout, cross_compiler=cross_compiler) as builder:
        for records in remeasure.choose(path, top, workload, target):
            cold = records[0].workload.cold
            with open_runner(tracker, key, tls, timeout=run_timeout, enable_cpu_cache_flush=cold) as runner:
                runner.start()
                comparisons.append(remeasure.remeasure(records, builder, runner, workload_file))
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
