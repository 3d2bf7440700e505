"""Keeping an output from taking the place of an input."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from tunefarm.records.foreign import metaschedule
from tunefarm.support.errors import InputError


def refuse_overwriting(output: Path, inputs: Iterable[Path], force: bool) -> None:
    """An input is never replaced, under any name. Another file is replaced only with `force`."""
    if str(output) == "-" or not os.path.exists(output):
        return
    written = os.stat(output)
    for source in inputs:
        if any(os.path.samestat(written, status) for status in _files_of(source)):
            raise InputError(f"The output {output} is also an input. Name another file.")
    if not os.path.isfile(output):
        raise InputError(f"The output {output} is not a regular file. Name a file.")
    if not force and written.st_size:
        raise InputError(f"{output} already exists. Name another file, or replace it with --force.")


def _files_of(source: Path) -> Iterator[os.stat_result]:
    if os.path.isdir(source):
        source = metaschedule.record_file_in(source)
    other_half = (
        metaschedule.sibling(source, "tuning_record", "workload"),
        metaschedule.sibling(source, "workload", "tuning_record"),
    )
    for path in filter(None, (source, *other_half)):
        with contextlib.suppress(OSError):
            yield os.fstat(0) if str(path) == "-" else os.stat(path)
