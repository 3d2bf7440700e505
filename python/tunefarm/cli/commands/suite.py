"""`tunefarm suite`: a file of benchmarks, and a gate against a stored run."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tunefarm.cli import streaming

_TOLERANCE_HELP = "The growth that the gate allows, as a fraction."


def suite(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The suite, in TOML.")],
    only: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Run only such cases.")] = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Leave out such cases.")] = None,
    meters: Annotated[str, typer.Option(help="Any of time, memory, compile, instructions.")] = "time,memory",
    against: Annotated[
        Path | None, typer.Option(metavar="LOG", help="Gate against its latest suite.")
    ] = None,
    time_tolerance: Annotated[float, typer.Option(help=_TOLERANCE_HELP)] = 0.25,
    instructions_tolerance: Annotated[float, typer.Option(help=_TOLERANCE_HELP)] = 0.01,
    memory_tolerance: Annotated[float, typer.Option(help=_TOLERANCE_HELP)] = 0.10,
    allow_missing: Annotated[
        bool, typer.Option("--allow-missing", help="Pass the gate though a stored case is gone.")
    ] = False,
    retries: Annotated[int, typer.Option(min=0, help="Further attempts at a case that fails to run.")] = 1,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the table as CSV too.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing CSV file.")] = False,
    *,
    shared: streaming.StudyOptions,
) -> None:
    """Run a file of benchmarks side by side, and list what has regressed."""
    from tunefarm.report.suite import suite_csv, suite_text
    from tunefarm.studies.suite import SuiteResult
    from tunefarm.studies.suite import suite as run_suite
    from tunefarm.studies.suite_file import named_files
    from tunefarm.support.files import whole_file

    streaming.check_output(csv, [*named_files(file), against, shared.log], force)

    def study(**common: Any) -> SuiteResult:
        found = run_suite(
            file,
            only=only or (),
            skip=skip or (),
            meters=[meter.strip() for meter in meters.split(",")],
            against=against,
            time_tolerance=time_tolerance,
            instructions_tolerance=instructions_tolerance,
            memory_tolerance=memory_tolerance,
            allow_missing=allow_missing,
            retries=retries,
            **common,
        )
        if csv:
            with whole_file(csv) as output:
                output.write(suite_csv(found).encode())
        return found

    shared.run(study, suite_text, files=lambda: named_files(file), passed=lambda found: found.passed)
