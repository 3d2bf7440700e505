"""`tunefarm export`: a log's winner as a shared library."""

from pathlib import Path
from typing import Annotated

import typer

from tunefarm.apply import export as exporting
from tunefarm.cli.commands.log import LogArgument, TargetOption, WorkloadOption
from tunefarm.cli.options import ChoiceOptions, FlagsOf, JsonOption, Keywords, emit_json, say, warn


def export(
    path: LogArgument,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The library to write, or NAME.h for the knobs alone.")
    ] = Path("kernel.so"),
    workload: WorkloadOption = None,
    target: TargetOption = None,
    *,
    choice: Annotated[Keywords, FlagsOf(ChoiceOptions)],
    keywords: Annotated[Keywords, FlagsOf(exporting.export)],
    as_json: JsonOption = False,
) -> None:
    """Write the winner as a shared library, with its schedule or flags in a JSON file beside it."""
    from tunefarm.records.naming import time_text

    written = exporting.export(path, output, workload, target, **choice, **keywords)
    if not written.checked:
        warn("These bytes are not checked. That takes a reference, and a machine that can run them.")
    for caveat in written.caveats:
        warn(caveat)
    if written.repacks_weights:
        warn("It repacks its weights in every call, which its recorded time leaves out.")
    if as_json:
        emit_json(written)
    else:
        files = output if output.suffix == ".h" else f"{output}, its header and {output}.json"
        say(f"Wrote {files}: {written.workload}, {time_text(written.seconds)}.")
