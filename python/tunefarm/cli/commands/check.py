"""`tunefarm check`"""

from typing import Annotated

import typer

from tunefarm.cli.options import JsonOption, SizeOption, emit_json, parse_sizes, say


def check(
    workload: Annotated[str, typer.Argument(help="A workload file, or a built-in such as matmul.")],
    size: SizeOption = None,
    target: Annotated[str | None, typer.Option(help='Such as "llvm -mcpu=skylake", or JSON.')] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="The kernel's threads.")] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="Limit on loading it.")] = 600.0,
    as_json: JsonOption = False,
) -> None:
    """Load a workload and show its arguments, space and tolerances, or its mistake."""
    from tunefarm.kernels.overview import describe, overview
    from tunefarm.kernels.task import load_task

    report = overview(
        load_task(workload, sizes=parse_sizes(size), target=target, threads=threads, timeout=timeout)
    )
    if as_json:
        emit_json(report)
    else:
        say(describe(report))
