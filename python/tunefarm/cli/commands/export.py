"""`tunefarm export`: a log's winner as a shared library."""

from pathlib import Path
from typing import Annotated

import typer

from tunefarm.cli.commands.log import ForceOption, LogArgument, TargetOption, WorkloadOption
from tunefarm.cli.options import JsonOption, emit_json, say, warn

WorkloadFileOption = Annotated[
    Path | None,
    typer.Option("--workload-file", metavar="FILE.py", help="Where the workload's file is, if it has moved."),
]
CrossCompilerOption = Annotated[
    str | None,
    typer.Option("--cross-compiler", metavar="CC", help="The C compiler for the target's machine."),
]


def export(
    path: LogArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The library to write.")] = Path("kernel.so"),
    workload: WorkloadOption = None,
    target: TargetOption = None,
    workload_file: WorkloadFileOption = None,
    cross_compiler: CrossCompilerOption = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write the winner as a shared library, with its schedule or flags in a JSON file beside it."""
    from tunefarm.apply import export as exporting
    from tunefarm.records.naming import time_text

    written = exporting.export(
        path,
        output,
        workload,
        target,
        workload_file=workload_file,
        cross_compiler=cross_compiler,
        force=force,
    )
    if not written.checked:
        warn("These bytes are not checked. That takes a reference, and a machine that can run them.")
    for caveat in written.caveats:
        warn(caveat)
    if written.repacks_weights:
        warn("It repacks its weights in every call, which its recorded time leaves out.")
    if as_json:
        emit_json(written)
    else:
        say(f"Wrote {output} and {output}.json: {written.workload}, {time_text(written.seconds)}.")
