"""`tunefarm check`"""

from typing import Annotated

import typer

from tunefarm.cli.options import FlagsOf, JsonOption, Keywords, emit_json, say
from tunefarm.kernels.overview import describe, overview
from tunefarm.kernels.task import load_task


def check(
    workload: Annotated[str, typer.Argument(help="A workload file, or a built-in such as matmul.")],
    *,
    keywords: Annotated[Keywords, FlagsOf(load_task)],
    as_json: JsonOption = False,
) -> None:
    """Load a workload and show its arguments, space and tolerances, or its mistake."""
    report = overview(load_task(workload, **keywords))
    if as_json:
        emit_json(report)
    else:
        say(describe(report))
