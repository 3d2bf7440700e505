"""A suite file, read and expanded over its axes into cases."""

import fnmatch
import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from tunefarm.records.naming import value_text
from tunefarm.support.errors import InputError, unknown_name
from tunefarm.support.text import read_toml

SUITE_VERSION = 1
MAX_CASES = 10_000
_ONLY_IMPLEMENTATION = "default"

Size = int | float | str
Count = Annotated[int, msgspec.Meta(ge=1, le=8192)]


class Implementation(msgspec.Struct, frozen=True, kw_only=True):
    """A benchmark's keys, overridden by those of one of its implementations."""

    enabled: bool = True
    sizes: dict[str, Size | list[Size]] = {}
    threads: Count | list[Count] | None = None
    python: str | None = None
    env: dict[str, str] = {}
    # A workload file or a built-in.
    workload: str | None = None
    knobs: dict[str, Any] = {}
    tuned: str | None = None
    # A snippet.
    language: Literal["python", "c"] = "python"
    setup: str = ""
    statement: str | None = None
    declarations: str = ""
    flags: list[str] = []
    # A PyTorch model, after `setup`.
    model: str | None = None
    inputs: str = "()"
    modes: list[Literal["eager", "torchscript"]] = msgspec.field(default_factory=lambda: ["eager"])
    directions: list[Literal["forward", "backward"]] = msgspec.field(default_factory=lambda: ["forward"])


@dataclass(frozen=True)
class Case:
    benchmark: str
    implementation: str
    sizes: dict[str, Size]
    threads: int | None
    mode: str | None
    direction: str | None
    baseline: str  # The implementation that the others are measured against.
    settings: Implementation

    @property
    def id(self) -> str:
        """Such as "softmax/torch/n=512/threads=1/eager/forward"."""
        sizes = [f"{name}={value_text(self.sizes[name])}" for name in sorted(self.sizes)]
        axes = [self.threads and f"threads={self.threads}", self.mode, self.direction]
        return "/".join([self.benchmark, self.implementation, *sizes, *(str(each) for each in axes if each)])

    @property
    def group(self) -> tuple[Any, ...]:
        """Cases of one group do the same work."""
        return (
            self.benchmark,
            tuple(sorted(self.sizes.items())),
            self.threads or 1,
            self.direction or "forward",
        )


def is_selected(case_id: str, only: Sequence[str], skip: Sequence[str]) -> bool:
    """A pattern is a glob that matches one or more whole parts of the id, in a row."""

    def matches(pattern: str) -> bool:
        return fnmatch.fnmatchcase(f"/{case_id}/", f"*/{pattern}/*") or f"/{pattern}/" in f"/{case_id}/"

    return (not only or any(map(matches, only))) and not any(map(matches, skip))


def read_suite(path: str | os.PathLike[str]) -> list[Case]:
    document = read_toml(path)
    version = document.pop("version", SUITE_VERSION)
    if version != SUITE_VERSION:
        raise InputError(f"{path} has suite version {version!r}; this release reads {SUITE_VERSION}.")
    benchmarks = document.pop("benchmark", None)
    if document:
        raise InputError(f"{path}: {unknown_name('key', next(iter(document)), ['benchmark', 'version'])}")
    if not (isinstance(benchmarks, list) and benchmarks and all(type(each) is dict for each in benchmarks)):
        raise InputError(f"{path} has no benchmarks. Begin each with the line [[benchmark]].")
    cases: list[Case] = []
    for number, table in enumerate(benchmarks, 1):
        try:
            cases += _expand(dict(table), MAX_CASES - len(cases))
        except InputError as error:
            raise InputError(f"{path}: benchmark {table.get('label', number)!r}: {error}") from None
    for case_id, count in Counter(case.id for case in cases).items():
        if count > 1:
            raise InputError(
                f"{path} has the case {case_id} {count} times. Change a label, or drop a repeat."
            )
    return cases


def named_files(path: Path) -> list[Path]:
    """The suite file and the workload files that it names."""
    try:
        names = {case.settings.workload for case in read_suite(path)}
    except InputError:  # Running it will say what is wrong.
        return [path]
    return [path, *(path.parent / name for name in names if name and (path.parent / name).is_file())]


def _expand(table: dict[str, Any], room: int) -> Iterator[Case]:
    label = table.pop("label", None)
    if not (isinstance(label, str) and label):
        raise InputError('It needs a label, such as label = "softmax".')
    tables = table.pop("implementations", {_ONLY_IMPLEMENTATION: {}})
    if not (type(tables) is dict and tables and all(type(each) is dict for each in tables.values())):
        raise InputError("Begin each implementation with a line such as [benchmark.implementations.numpy].")
    baseline = table.pop("baseline", next(iter(tables)))
    if not isinstance(baseline, str) or baseline not in tables:
        raise unknown_name("baseline", str(baseline), tables)
    for name, own in tables.items():
        settings = _implementation(name, table, own)
        if not settings.enabled:
            continue
        of_model = settings.model is not None
        axes: list[Any] = [*map(_listed, settings.sizes.values()), _listed(settings.threads)]
        axes += [settings.modes, settings.directions] if of_model else [[None], [None]]
        count = math.prod(map(len, axes))
        room -= count
        if not count:
            raise InputError(f"An axis of {name} is an empty list. Give it a value, or set enabled = false.")
        if room < 0:
            raise InputError(f"The suite passes the limit of {MAX_CASES:,} cases. Split it.")
        for *values, threads, mode, direction in itertools.product(*axes):
            sizes = dict(zip(settings.sizes, values, strict=True))
            yield Case(label, name, sizes, threads, mode, direction, baseline, settings)


def _implementation(name: str, shared: dict[str, Any], own: dict[str, Any]) -> Implementation:
    merged = {**shared, **own}
    if unknown := set(merged).difference(Implementation.__struct_fields__):
        known = [*Implementation.__struct_fields__, "baseline", "implementations", "label"]
        raise unknown_name("key", min(unknown), known)
    try:
        settings = msgspec.convert(merged, Implementation)
    except msgspec.ValidationError as error:
        raise InputError(f"{name}: {str(error).replace('$.', '')}.") from None
    if settings.enabled and sum(key in merged for key in ("workload", "statement", "model")) != 1:
        raise InputError(f"{name} needs exactly one of workload, statement and model.")
    if not all(size.isidentifier() for size in settings.sizes):
        raise InputError(f"A size's name must be an identifier, unlike one of {list(settings.sizes)}.")
    return settings


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
