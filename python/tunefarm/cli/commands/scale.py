"""`tunefarm scale`: sweep a size, and find the largest that fits."""

from pathlib import Path
from typing import Annotated

import typer

from tunefarm.cli import streaming
from tunefarm.cli.options import ConfigOption, JsonOption, SizeOption, parse_sizes
from tunefarm.cli.placement import KeyOption, TlsOption, TrackerOption, study_placement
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
    timeout: streaming.TimeoutOption = 60.0,
    cores: streaming.CoresOption = None,
    tracker: TrackerOption = None,
    key: KeyOption = None,
    tls: TlsOption = None,
    log: streaming.LogOption = None,
    events: streaming.EventsOption = False,
    watch: streaming.WatchOption = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Sweep a size, fit time and memory, and recommend the largest size within the limits."""
    from tunefarm.report.scale import scale_text
    from tunefarm.studies.scale import ScaleResult
    from tunefarm.studies.scale import scale as run_sweep

    require_positive(**{"--memory-limit-mib": memory_limit_mib, "--latency-limit-ms": latency_limit_ms})
    if plot:
        from tunefarm.report.scale_plot import plot_format, write_plot

        plot_format(plot)
        streaming.check_output(plot, [Path(workload), log], force)

    def study(listener: streaming.Listener) -> ScaleResult:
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
            knobs=streaming.parse_knobs("--knob", knob),
            threads=threads,
            python=python,
            timeout=timeout,
            log=log,
            on_event=listener,
            **placement,
        )
        if plot:
            write_plot(found, plot)
        return found

    with study_placement(tracker, key, tls, cores) as placement:
        streaming.run_study(
            study,
            scale_text,
            passed=lambda found: bool(found.recommended) or not (memory_limit_mib or latency_limit_ms),
            files=lambda: [Path(workload)],
            as_json=as_json,
            events=events,
            watch=watch,
        )
