"""`tunefarm compare`: two workloads, or one in two environments."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tunefarm.cli import streaming
from tunefarm.cli.options import SizeOption, parse_sizes

_PYTHON_HELP = "An interpreter, or a venv or conda folder."


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help="A workload file, or a built-in's name.")],
    b: Annotated[str | None, typer.Argument(metavar="[B]", help="Another; by default A again.")] = None,
    python_a: Annotated[str | None, typer.Option("--python-a", metavar="EXE", help=_PYTHON_HELP)] = None,
    python_b: Annotated[str | None, typer.Option("--python-b", metavar="EXE", help=_PYTHON_HELP)] = None,
    knob_a: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Set a knob of A.")] = None,
    knob_b: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Set a knob of B.")] = None,
    tuned_b: Annotated[Path | None, typer.Option(metavar="LOG", help="Give B this log's winner.")] = None,
    size: SizeOption = None,
    threads: streaming.ThreadsOption = None,
    instructions: Annotated[
        bool, typer.Option("--instructions", help="Count instructions by function too, with valgrind.")
    ] = False,
    margin: Annotated[float, typer.Option(help="The fraction within which two times are the same.")] = 0.02,
    max_pairs: Annotated[int, typer.Option(help="The most pairs of processes to run.")] = 21,
    seed: Annotated[int | None, typer.Option(help="Fixes the order in which the sides start.")] = None,
    *,
    shared: streaming.StudyOptions,
) -> None:
    """Time B against A in paired rounds, and say whether they differ."""
    from tunefarm.report.comparison import comparison_text
    from tunefarm.studies import compare as study

    comparison = partial(
        study.compare,
        a,
        b,
        python_a=python_a,
        python_b=python_b,
        knobs_a=parse_sizes(knob_a, "--knob-a"),
        knobs_b=parse_sizes(knob_b, "--knob-b"),
        tuned_b=tuned_b,
        sizes=parse_sizes(size),
        threads=threads,
        instructions=instructions,
        margin=margin,
        max_pairs=max_pairs,
        seed=seed,
    )
    shared.run(comparison, comparison_text, files=lambda: [Path(a), Path(b or a)])
