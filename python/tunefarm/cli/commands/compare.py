"""`tunefarm compare`: two workloads, or one in two environments."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tunefarm.cli import streaming
from tunefarm.cli.options import FlagsOf, Keywords
from tunefarm.studies import compare as study


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help="A workload file, or a built-in's name.")],
    b: Annotated[str | None, typer.Argument(metavar="[B]", help="Another; by default A again.")] = None,
    *,
    keywords: Annotated[Keywords, FlagsOf(study.compare)],
    shared: streaming.StudyOptions,
) -> None:
    """Time B against A in paired rounds, and say whether they differ."""
    from tunefarm.report.comparison import comparison_text

    shared.run(
        partial(study.compare, a, b, **keywords), comparison_text, files=lambda: [Path(a), Path(b or a)]
    )
