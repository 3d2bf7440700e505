"""Kernel Tuner's cache: one JSON object, often unclosed, so it is read a member at a time."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from tunefarm.records.codec import BadRecord
from tunefarm.records.foreign.common import (
    Record,
    add_knob,
    is_time,
    metrics_of,
    result_of,
    unix_time,
    untimed,
)
from tunefarm.records.foreign.scanner import Scanner, without_comments
from tunefarm.records.lines import WorkloadInfo, fingerprint
from tunefarm.records.results import Config
from tunefarm.records.source import Damage
from tunefarm.support.errors import InputError

FORMAT = "kernel_tuner"
_ERROR_NUMBERS = {"InvalidConfig": 1, "CompilationFailedConfig": 2, "RuntimeFailedConfig": 4}
_OVERHEADS = ("compile_time", "verification_time", "benchmark_time", "strategy_time", "framework_time")
_HEADER_KEY = rb'"(?:device_name|kernel_name|tune_params_keys|cache)"\s*:'
_START = re.compile(rb'\s*+\{\s*+(?:"[^"\n]*+"\s*+:[^{}]*?)??' + _HEADER_KEY)
_NEXT_ENTRY = re.compile(r'"[^"\n]*+"\s*+:\s*+\{')


class _Header(msgspec.Struct):
    kernel_name: str
    tune_params_keys: list[str]
    device_name: str = "unknown"
    problem_size: Any = None
    objective: str | list[str] | None = None


class _Entry(msgspec.Struct):
    time: float | str | None = None
    times: list[float] | None = None
    error: Any = msgspec.field(default=None, name="__error__")
    compile_time: float | None = None
    verification_time: float | None = None
    benchmark_time: float | None = None
    timestamp: Any = None


def starts_cache(head: bytes) -> bool:
    return bool(_START.match(without_comments(head)))


def read(chunks: Iterable[bytes], name: str, damage: Damage) -> Iterator[tuple[int, Record]]:
    scanner = Scanner(chunks, name, "Kernel Tuner cache", damage)
    while scanner.take("{"):  # Several, if caches were joined.
        members, entries = _document(scanner)
        try:
            header = msgspec.convert(members, _Header)
        except msgspec.ValidationError as error:
            raise InputError(
                f"{name} starts like a Kernel Tuner cache, but its header is incomplete: {error}. "
                "Check that it is the right file."
            ) from None
        workload = _workload(header)
        for key, (line, entry) in entries.items():
            try:
                yield line, _record(workload, header, key, entry)
            except (BadRecord, msgspec.ValidationError) as error:
                damage.skip(name, line, str(error))
    scanner.finish()


def _document(scanner: Scanner) -> tuple[dict[str, Any], dict[str, tuple[int, Any]]]:
    header: dict[str, Any] = {}
    entries: dict[str, tuple[int, Any]] = {}
    while not scanner.closes():
        try:
            if (key := scanner.key()) != "cache" or not scanner.take("{"):
                header[key] = scanner.value()
                continue
        except BadRecord as error:
            raise scanner.bad_header(error) from None
        while not scanner.closes():
            line = scanner.line()
            try:
                key = scanner.key()
                entries[key] = (line, scanner.value())  # The later of two stands, as in Kernel Tuner.
            except BadRecord as error:
                scanner.skip_entry(line, error, _NEXT_ENTRY)
    return header, entries


def _workload(header: _Header) -> WorkloadInfo:
    return WorkloadInfo(
        key=fingerprint(FORMAT, header.kernel_name, header.problem_size, header.device_name),
        name=header.kernel_name,
        kind=FORMAT,
        target={"kind": FORMAT, "device": header.device_name},
        sizes={} if header.problem_size is None else {"problem_size": header.problem_size},
    )


def _record(workload: WorkloadInfo, header: _Header, key: str, stored: Any) -> Record:
    entry = msgspec.convert(stored, _Entry)
    parameters = header.tune_params_keys
    config: Config = {}
    for parameter in parameters:
        if parameter not in stored:
            raise BadRecord(f"the entry lacks the parameter {parameter}")
        add_knob(config, parameter, stored[parameter])

    objectives = [header.objective] if isinstance(header.objective, str) else header.objective or []
    # A failure's name stands in the place of the objective's value.
    values = {name: stored[name] for name in objectives if name != "time" and name in stored}
    names = [each for each in (entry.error, entry.time, *values.values()) if isinstance(each, str)]
    scores = {name: value for name, value in values.items() if type(value) in (int, float)}
    if not entry.error and (not names[0].isidentifier() if names else entry.time is None and not scores):
        raise BadRecord("the entry's time is neither a number nor the name of an error")
    error_no = next((_ERROR_NUMBERS[each] for each in names if each in _ERROR_NUMBERS), 8)
    costs = [sample / 1000 for sample in entry.times or ()]
    stages = [max(0.0, each or 0.0) for each in (entry.compile_time, entry.verification_time)]
    spent = (sum(stages) + (entry.benchmark_time or 0.0)) / 1000 or sum(filter(is_time, costs))
    timestamp = unix_time(entry.timestamp)

    if entry.error or names:
        result = result_of((), error_no, spent, timestamp)
    elif isinstance(entry.time, float):
        result = result_of([entry.time / 1000], 0, spent, timestamp)
        if result.ok and costs and all(map(is_time, costs)):
            result = msgspec.structs.replace(result, costs=tuple(costs))
    else:
        result = untimed(scores, spent, timestamp)
    result = msgspec.structs.replace(
        result, build_seconds=min(stages[0] / 1000, result.all_cost), error_msg=names[0] if names else ""
    )
    others = {name: value for name, value in stored.items() if name not in (*parameters, "time", "times")}
    own = {name: value for name, value in others.items() if name not in _OVERHEADS}
    result = msgspec.structs.replace(result, metrics=metrics_of(own, result))
    return Record(workload, config, result, {"key": key, "metrics": others})
