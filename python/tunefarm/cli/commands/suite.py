"""`tunefarm suite`: a file of benchmarks, and a gate against a stored run."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tunefarm.cli import streaming
from tunefarm.cli.options import FlagsOf, Keywords
from tunefarm.studies.suite import SuiteResult
from tunefarm.studies.suite import suite as run_suite
from tunefarm.support.options import Force


def suite(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The suite, in TOML.")],
    *,
    keywords: Annotated[Keywords, FlagsOf(run_suite)],
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the table as CSV too.")] = None,
    force: Force = False,
    shared: streaming.StudyOptions,
) -> None:
    """Run a file of benchmarks side by side, and list what has regressed."""
    from tunefarm.report.suite import suite_csv, suite_text
    from tunefarm.studies.suite_file import named_files
    from tunefarm.support.files import whole_file

    streaming.check_output(csv, [*named_files(file), keywords.get("against"), keywords.get("log")], force)

    def study(**common: Any) -> SuiteResult:
        found = run_suite(file, **keywords, **common)
        if csv:
            with whole_file(csv) as output:
                output.write(suite_csv(found).encode())
        return found

    shared.run(study, suite_text, files=lambda: named_files(file), passed=lambda found: found.passed)
