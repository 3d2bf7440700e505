"""`tunefarm scale`: sweep a size, and find the largest that fits."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tunefarm.cli import streaming
from tunefarm.cli.options import SizeOption, parse_sizes
from tunefarm.support.errors import require_positive


def scale(
    workload: Annotated[
        str, typer.Argument(metavar="WORKLOAD", help="A workload file, a Skyline entry file or a built-in.")
    ],
    parameter: Annotated[
        str | None, typer.Option(help="The size to sweep; by default the batch, or the first.")
    ] = None,
    value: Annotated[list[int] | None, typer.Option(help="A size to run; may be repeated.")] = None,
    steps: Annotated[int, typer.Option(help="How many sizes to run, doubling, if no --value is given.")] = 6,
    multiple_of: Annotated[int, typer.Option(help="Choose only multiples of this.")] = 1,
    memory_limit_mib: Annotated[float | None, typer.Option(help="Find the largest size within this.")] = None,
    latency_limit_ms: Annotated[float | None, typer.Option(help="Find the largest size within this.")] = None,
    predict: Annotated[list[int] | None, typer.Option(help="A size to predict; may be repeated.")] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Run each predicted size as well.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a PNG, SVG or PDF plot.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing plot.")] = False,
    size: SizeOption = None,
    knob: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Set a knob.")] = None,
    threads: streaming.ThreadsOption = None,
    python: Annotated[
        str | None, typer.Option(metavar="EXE", help="An interpreter, or a venv or conda folder.")
    ] = None,
    *,
    shared: streaming.StudyOptions,
) -> None:
    """Sweep a size, fit time and memory, and recommend the largest size within the limits."""
    from tunefarm.report.scale import scale_text
    from tunefarm.studies.scale import ScaleResult
    from tunefarm.studies.scale import scale as run_sweep

    require_positive(**{"--memory-limit-mib": memory_limit_mib, "--latency-limit-ms": latency_limit_ms})
    if plot:
        from tunefarm.report.scale_plot import plot_format, write_plot

        plot_format(plot)
        streaming.check_output(plot, [Path(workload), shared.log], force)

    def study(**common: Any) -> ScaleResult:
        found = run_sweep(
            workload,
            parameter=parameter,
            values=value or (),
            steps=steps,
            multiple_of=multiple_of,
            memory_limit_bytes=int(memory_limit_mib * 2**20) if memory_limit_mib else None,
            latency_limit_seconds=latency_limit_ms / 1000 if latency_limit_ms else None,
            predict=predict or (),
            verify=verify,
            sizes=parse_sizes(size),
            knobs=parse_sizes(knob, "--knob"),
            threads=threads,
            python=python,
            **common,
        )
        if plot:
            write_plot(found, plot)
        return found

    unlimited = not (memory_limit_mib or latency_limit_ms)
    shared.run(
        study, scale_text, lambda: [Path(workload)], lambda found: unlimited or bool(found.recommended)
    )
