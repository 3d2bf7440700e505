"""The T4 results format of the Auto-Tuning Association, which Kernel Tuner, KTT and BAT write."""

import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import IO, Any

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
from tunefarm.records.lines import Confirmation, Trial, WorkloadInfo, fingerprint
from tunefarm.records.naming import target_text
from tunefarm.records.objective import FASTEST, SECONDS, Objective
from tunefarm.records.results import Config, MeasureResult
from tunefarm.records.source import Damage
from tunefarm.support.errors import InputError

FORMAT = "t4"
_ERROR_NUMBERS = {"correct": 0, "constraints": 1, "compile": 2, "runtime": 4, "correctness": 5, "timeout": 7}
_UNITS = {
    **dict.fromkeys(["s", "seconds"], 1.0),
    **dict.fromkeys(["ms", "milliseconds", "miliseconds"], 1e-3),  # Published files have the misspelling.
    **dict.fromkeys(["us", "microseconds"], 1e-6),
    **dict.fromkeys(["ns", "nanoseconds"], 1e-9),
}
_INVALIDITIES = {number: name for name, number in _ERROR_NUMBERS.items()} | {
    3: "compile",
    6: "timeout",
    8: "runtime",
}
# Of a result, T4 has no place for these. Our files keep them under the key "tunefarm".
_OWN_FIELDS = (
    *("error_no", "error_msg", "stage", "cause", "all_cost", "interval", "metric_intervals"),
    *("lower_bound", "checked", "caveats", "lenient"),
)
_TIMES = ("TotalDuration", "Duration", "runtime")
_START = re.compile(rb'\s*+\{\s*+"(?:schema_version|metadata|results|\$schema)"\s*+:')
_RESULTS = re.compile(rb'"results"\s*+:\s*+\[')
_OWN_KEY = re.compile(rb'"(?:schema_version|invalidity|configuration)"\s*+:')
_NEXT_RESULT = re.compile(r'\{\s*+"(?:timestamp|configuration)"\s*+:')


class _Measurement(msgspec.Struct):
    name: str = ""
    value: Any = None
    unit: str | None = None


class _Times(msgspec.Struct):
    runtimes: list[Any] = []
    compilation: float | None = None  # What the tools write.
    compilation_time: float | None = None  # What the schema says.
    validation: float | None = None
    benchmark: float | None = None


class _Result(msgspec.Struct):
    configuration: dict[str, Any]
    invalidity: str
    correctness: float | bool = 1
    times: _Times = msgspec.field(default_factory=_Times)
    measurements: list[_Measurement] = []
    objectives: list[Any] = []
    timestamp: Any = None
    tunefarm: dict[str, Any] = {}


class _OwnMetadata(msgspec.Struct):
    """What our files hold beyond the format."""

    sizes: dict[str, Any] = {}
    objective: Objective = FASTEST
    confirmation: Confirmation | None = None


def starts_results(head: bytes) -> bool:
    head = without_comments(head)
    return bool(_START.match(head) and _RESULTS.search(head) and _OWN_KEY.search(head))


def read(chunks: Iterable[bytes], name: str, damage: Damage) -> Iterator[tuple[int, Record]]:
    scanner = Scanner(chunks, name, "T4 results file", damage)
    while scanner.take("{"):  # Several, if files were joined.
        metadata, results = _document(scanner)
        workload = usual = None
        try:
            own = msgspec.convert(metadata.get("tunefarm", {}), _OwnMetadata)
        except msgspec.ValidationError as error:
            raise scanner.bad_header(BadRecord(str(error))) from None
        for line, stored in results:
            try:
                result = msgspec.convert(stored, _Result)
                workload = workload or _workload(metadata, own, result)
                # A failure has no measurement to tell its unit, which is that of the others.
                scale = _scale(metadata, result if result.measurements else usual or result, name)
                record = _record(workload, result, scale)
                if own.confirmation and stored is results[-1][1]:
                    record = record._replace(confirmation=_renamed(own.confirmation, workload))
                yield line, record
                usual = result if result.measurements else usual
            except (BadRecord, msgspec.ValidationError) as error:
                damage.skip(name, line, str(error))
    scanner.finish()


def _document(scanner: Scanner) -> tuple[dict[str, Any], list[tuple[int, Any]]]:
    header: dict[str, Any] = {}
    results = []
    while not scanner.closes():
        try:
            if (key := scanner.key()) != "results" or not scanner.take("["):
                header[key] = scanner.value()
                continue
        except BadRecord as error:
            raise scanner.bad_header(error) from None
        while not (scanner.at_end() or scanner.take("]")):
            line = scanner.line()
            try:
                results.append((line, scanner.value()))
            except BadRecord as error:
                scanner.skip_entry(line, error, _NEXT_RESULT)
    metadata = header.get("metadata")
    return metadata if isinstance(metadata, dict) else {}, results


def _workload(metadata: dict[str, Any], own: _OwnMetadata, first: _Result) -> WorkloadInfo:
    """The format need not name its kernel or device, so only the first result tells two files apart."""
    return WorkloadInfo(
        key=fingerprint(FORMAT, first),
        name=str(metadata.get("kernel_name") or "kernel"),
        kind=FORMAT,
        target={"kind": FORMAT, "device": str(metadata.get("device") or "unknown")},
        sizes=own.sizes,
        objective=own.objective,
    )


def _time_in(result: _Result) -> _Measurement | None:
    """The measurement that is the kernel's time, under whichever name its tool gives it."""
    numbers = [each for each in result.measurements if type(each.value) in (int, float)]
    timed = [
        each
        for each in numbers
        if (each.unit or "").lower() in _UNITS and each.name in (*result.objectives, *_TIMES)
    ]
    return next(iter([each for each in numbers if each.name == "time"] or timed), None)


def _scale(metadata: dict[str, Any], result: _Result, name: str) -> float:
    """Seconds in the unit of the result's times."""
    units = [
        each.unit
        for each in (_time_in(result), *result.measurements)
        if each and each.unit and (each.name == "time" or each.unit.lower() in _UNITS)
    ]
    unit = str(next(iter(units), None) or metadata.get("timeunit") or "seconds")
    if unit.lower() not in _UNITS:
        raise InputError(f"{name} is a T4 results file in the unknown unit {unit!r}. Use s, ms, us or ns.")
    return _UNITS[unit.lower()]


def _record(workload: WorkloadInfo, entry: _Result, scale: float) -> Record:
    if entry.invalidity not in _ERROR_NUMBERS:
        raise BadRecord(f"its invalidity is {entry.invalidity!r}, which T4 does not define")
    config: Config = {}
    for name, value in entry.configuration.items():
        add_knob(config, name, value)
    error_no = _ERROR_NUMBERS[entry.invalidity] or (0 if entry.correctness else _ERROR_NUMBERS["correctness"])
    times, timestamp = entry.times, unix_time(entry.timestamp)
    costs = [each * scale for each in times.runtimes if type(each) in (int, float)]
    building = max(0.0, times.compilation or times.compilation_time or 0.0) * scale
    running = (times.benchmark or 0.0) * scale or sum(filter(is_time, costs))
    spent = building + max(0.0, times.validation or 0.0) * scale + running
    numbers = {each.name: each for each in entry.measurements if type(each.value) in (int, float)}
    if time := _time_in(entry):
        result = result_of([time.value * scale], error_no, spent, timestamp)
        if result.ok and costs and all(map(is_time, costs)):
            result = msgspec.structs.replace(result, costs=tuple(costs))
    elif costs or error_no or not numbers:
        result = result_of(costs, error_no, spent, timestamp)
    else:
        result = untimed({name: each.value for name, each in numbers.items()}, spent, timestamp)
    result = msgspec.structs.replace(
        result,
        metrics=metrics_of({name: each.value for name, each in numbers.items() if name != "time"}, result),
        build_seconds=min(building, result.all_cost),
        error_msg="" if result.ok else entry.invalidity,
    )
    metrics = {each.name: each.value for each in entry.measurements if each.name != "time"}
    if own := {name: entry.tunefarm[name] for name in _OWN_FIELDS if name in entry.tunefarm}:
        restored = msgspec.convert(msgspec.to_builtins(result) | {"meters": {}} | own, MeasureResult)
        result = (
            restored if restored.ok == result.ok else result
        )  # If it was edited, the format's own word stands.
    own_id = fingerprint(workload.key, entry.tunefarm["id"]) if "id" in entry.tunefarm else ""
    return Record(workload, config, result, {"metrics": metrics}, own_id)


def _renamed(confirmation: Confirmation, workload: WorkloadInfo) -> Confirmation:
    """With the key and the ids that the file's records get here."""
    replace = msgspec.structs.replace
    finalists = [
        replace(each, trial=fingerprint(workload.key, each.trial)) for each in confirmation.finalists
    ]
    return replace(confirmation, workload=workload.key, finalists=finalists)


def write(
    file: IO[bytes], info: WorkloadInfo, trials: Iterable[Trial], confirmation: Confirmation | None
) -> int:
    """One workload, with a line for each result. It gives their number."""
    metadata = {
        "kernel_name": info.name,
        "device": str(info.device or info.target.get("device") or target_text(info.target)),
        "timeunit": "seconds",
        "tunefarm": _OwnMetadata(info.sizes, info.objective, confirmation),
    }
    encode, count = msgspec.json.encode, 0
    file.write(b'{"schema_version": "1.0.0",\n"results": [')
    for count, trial in enumerate(trials, 1):
        file.write((b"\n" if count == 1 else b",\n") + encode(_entry(trial, info.objective)))
    file.write(b'\n],\n"metadata": ' + encode(metadata) + b"}\n")
    return count


def _entry(trial: Trial, objective: Objective) -> dict[str, Any]:
    result = trial.result
    measurements = [{"name": "time", "value": result.seconds, "unit": "s"}] if result.seconds else []
    measurements += [{"name": name, "value": value, "unit": ""} for name, value in result.metrics.items()]
    own = msgspec.to_builtins(result) | {"all_cost": result.all_cost}
    return {
        "timestamp": datetime.fromtimestamp(result.timestamp, UTC).isoformat(),
        "configuration": trial.config,
        "objectives": ["time" if objective.name == SECONDS else objective.name],
        "times": {"compilation_time": result.build_seconds, "runtimes": result.costs},
        "invalidity": _INVALIDITIES[result.error_no],
        "correctness": int(result.ok),
        "measurements": measurements,
        "tunefarm": {"id": trial.id, **{name: own[name] for name in _OWN_FIELDS if name in own}},
    }
