"""`tunefarm scale`: sweep a size, and find the largest that fits."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tunefarm.cli import streaming
from tunefarm.cli.options import FlagsOf, Keywords
from tunefarm.studies.scale import ScaleResult
from tunefarm.studies.scale import scale as run_sweep
from tunefarm.support.options import Force


def scale(
    workload: Annotated[
        str, typer.Argument(metavar="WORKLOAD", help="A workload file, a Skyline entry file or a built-in.")
    ],
    *,
    keywords: Annotated[Keywords, FlagsOf(run_sweep)],
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a PNG, SVG or PDF plot.")] = None,
    force: Force = False,
    shared: streaming.StudyOptions,
) -> None:
    """Sweep a size, fit time and memory, and recommend the largest size within the limits."""
    from tunefarm.report.scale import scale_text

    if plot:
        from tunefarm.report.scale_plot import plot_format, write_plot

        plot_format(plot)
        streaming.check_output(plot, [Path(workload), keywords.get("log")], force)

    def study(**common: Any) -> ScaleResult:
        found = run_sweep(workload, **keywords, **common)
        if plot:
            write_plot(found, plot)
        return found

    unlimited = keywords.keys().isdisjoint({"memory_limit_bytes", "latency_limit_seconds"})
    shared.run(
        study, scale_text, lambda: [Path(workload)], lambda found: unlimited or bool(found.recommended)
    )
