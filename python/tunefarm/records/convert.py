"""Logs written again: merged, cut down to their winners, as CSV or T4, or as a MetaSchedule database."""

import base64
import codecs
import contextlib
import csv
import gzip
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, cast

import msgspec

from tunefarm.records import codec, migrations, naming
from tunefarm.records.foreign import t4
from tunefarm.records.foreign.metaschedule import RECORD_FILE, WORKLOAD_FILE
from tunefarm.records.lines import (
    Line,
    Run,
    Trial,
    WorkloadInfo,
    fingerprint,
)
from tunefarm.records.log import Log
from tunefarm.records.naming import Target
from tunefarm.records.output import refuse_overwriting
from tunefarm.records.queries import Best, select, standing_confirmations
from tunefarm.support.errors import InputError, unknown_name
from tunefarm.support.files import whole_file

FORMATS = ("tunefarm", "csv", "metaschedule", "t4")
_FAILED_RUN_TIMES = [10_000_000_000]
_CSV_COLUMNS = (
    *("id", "workload_key", "workload", "target", "error_no", "stage", "cause", "seconds", "interval_low"),
    *("interval_high", "lower_bound", "checked", "confirmed_seconds", "all_cost", "timestamp", "device"),
    *("error_msg", "costs"),
)


class Written(msgspec.Struct, frozen=True, kw_only=True):
    output: str
    format: str
    records: int
    left_out: int = 0  # Repeats in a merge; in a database, trials with no trace or only a lower bound.


def merge(logs: Sequence[Log], output: str | Path, *, force: bool = False) -> Written:
    """One log of ours from several of any format. A candidate keeps its first record."""
    refuse_overwriting(Path(output), [log.path for log in logs], force)
    return _write_lines((line for log in logs for line in log.lines()), Path(output), once_each=True)


def write_winners(log: Log, winners: Sequence[Best], output: str | Path, *, force: bool = False) -> Written:
    """A small log that holds these trials and all that is needed to look them up and rebuild them."""
    refuse_overwriting(Path(output), [log.path], force)
    ids, runs = {best.trial.id for best in winners}, {best.trial.run for best in winners}
    workloads = {best.workload.key: best.workload for best in winners}
    lines: list[Line] = [line for line in log.lines() if isinstance(line, Run) and line.id in runs]
    lines += [*workloads.values(), *(best.trial for best in winners)]
    for standing in standing_confirmations(log.lines()).values():
        if kept := [finalist for finalist in standing.finalists if finalist.trial in ids]:
            lines.append(msgspec.structs.replace(standing, finalists=kept))
    return _write_lines(lines, Path(output), once_each=True)


def convert(
    log: Log,
    output: str | Path,
    to: str | None = None,
    *,
    workload: str | None = None,
    target: Target | None = None,
    force: bool = False,
) -> Written:
    """Writes `log` in one of FORMATS. Without `to`, the name decides: .csv, t4.json, or else ours."""
    output = Path(output)
    name = output.name.lower().removesuffix(".gz")
    to = (
        to or ("csv" if name.endswith(".csv") else "t4" if name.endswith("t4.json") else "tunefarm")
    ).lower()
    if to not in FORMATS:
        raise unknown_name("format", to, FORMATS)
    if to == "metaschedule" and (str(output) == "-" or output.is_file()):
        raise InputError(f"A MetaSchedule database is a folder, and {output} is not one. Name a folder.")
    for file in [output / WORKLOAD_FILE, output / RECORD_FILE] if to == "metaschedule" else [output]:
        refuse_overwriting(file, [log.path], force)
    log.check_choice(workload, target)

    def chosen() -> Iterator[Line]:
        return select(log.lines(), workload, target)

    if to == "metaschedule":
        return _write_database(log, chosen, output)
    if to == "t4":
        return _write_t4(log, chosen, output)
    return _write_csv(chosen, output) if to == "csv" else _write_lines(chosen(), output)


def _confirmed_seconds(lines: Iterable[Line]) -> dict[str, float]:
    """By trial id."""
    standing = standing_confirmations(lines).values()
    return {one.trial: one.seconds for each in standing for one in each.finalists}


def _described_trials(lines: Iterable[Line]) -> Iterator[tuple[WorkloadInfo, Trial]]:
    infos: dict[str, WorkloadInfo] = {}
    for line in lines:
        if isinstance(line, WorkloadInfo):
            infos[line.key] = line
        elif isinstance(line, Trial):
            yield infos.get(line.workload) or naming.unknown_workload(line.workload), line


@contextlib.contextmanager
def _packed_if_asked(path: Path) -> Iterator[IO[bytes]]:
    with whole_file(path) as file:
        if path.suffix != ".gz":
            yield file
            return
        with gzip.GzipFile(path.name, "wb", compresslevel=6, fileobj=file, mtime=0) as packed:
            yield cast("IO[bytes]", packed)


def _identity(line: Line) -> str:
    return f"{type(line).__name__} {line.id}" if isinstance(line, Trial | Run) else fingerprint(line)


def _write_lines(lines: Iterable[Line], output: Path, once_each: bool = False) -> Written:
    seen: set[str] = set()
    records = repeats = 0
    with _packed_if_asked(output) as file:
        for line in lines:
            if once_each:
                if (identity := _identity(line)) in seen:
                    repeats += isinstance(line, Trial)
                    continue
                seen.add(identity)
            records += isinstance(line, Trial)
            file.write(
                codec.encode(
                    migrations.without_private_data(line) if isinstance(line, WorkloadInfo) else line
                )
            )
    return Written(output=str(output), format="tunefarm", records=records, left_out=repeats)


def csv_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula; a leading quote keeps it text."""
    if isinstance(value, list | tuple | dict):
        return msgspec.json.encode(value).decode()
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    return value


def _write_csv(read: Callable[[], Iterator[Line]], output: Path) -> Written:
    confirmed = _confirmed_seconds(read())
    knobs = dict.fromkeys(knob for _, trial in _described_trials(read()) for knob in trial.config)
    records = 0
    with _packed_if_asked(output) as file:
        writer = csv.writer(codecs.getwriter("utf-8")(file))
        writer.writerow([*_CSV_COLUMNS, *(f"config.{knob}" for knob in knobs)])
        for info, trial in _described_trials(read()):
            result = trial.result
            fields = [
                *(trial.id, info.key, naming.label(info), naming.target_text(info.target)),
                *(int(result.error_no), result.stage, result.cause, result.seconds),
                *(result.interval or (None, None)),
                *(int(result.lower_bound), int(result.checked), confirmed.get(trial.id), result.all_cost),
                *(result.timestamp or None, result.device, result.error_msg, result.costs or None),
                *map(trial.config.get, knobs),
            ]
            writer.writerow(map(csv_cell, fields))
            records += 1
    return Written(output=str(output), format="csv", records=records)


def _write_t4(log: Log, read: Callable[[], Iterator[Line]], output: Path) -> Written:
    infos = {info.key: info for info, _ in _described_trials(read())}
    if len(infos) != 1:
        choices = f" Choose one with --workload:{naming.listing(infos.values())}" if infos else ""
        raise InputError(
            f"A T4 file holds the trials of one workload, and {log.path} has {len(infos)}.{choices}"
        )
    ((key, info),) = infos.items()
    trials = (line for line in read() if isinstance(line, Trial))
    with _packed_if_asked(output) as file:
        records = t4.write(file, info, trials, standing_confirmations(read()).get(key))
    return Written(output=str(output), format="t4", records=records)


def _check_loadable(info: WorkloadInfo, module: str) -> None:
    with contextlib.suppress(ValueError):
        if b'"root_index"' in base64.b64decode(module):
            return
    raise InputError(
        f"The program of {info.name} was saved by an older TVM, and TVM 0.27 cannot load it. "
        "Convert to tunefarm or csv instead, or tune that workload again."
    )


def _write_database(log: Log, read: Callable[[], Iterator[Line]], folder: Path) -> Written:
    confirmed = _confirmed_seconds(read())
    # TVM ranks by run times alone. Holding a lucky first timing just behind our winner makes it agree.
    leaders = {best.workload.key: best for best in log.winners() if best.confirmed}
    positions: dict[tuple[str, str], int] = {}
    records = left_out = 0
    with whole_file(folder / RECORD_FILE) as record_file, whole_file(folder / WORKLOAD_FILE) as workload_file:
        for info, trial in _described_trials(read()):
            result = trial.result
            if info.module is None or not trial.recipe.get("trace") or result.lower_bound:
                left_out += 1
                continue
            if info.module not in positions:
                _check_loadable(info, info.module[1])
                positions[info.module] = len(positions)
                workload_file.write(msgspec.json.encode(info.module) + b"\n")
            run_times = _run_times(trial, confirmed.get(trial.id), leaders.get(info.key))
            target = None if info.target.get("kind") == "unknown" else info.target
            arguments = [["TENSOR", dtype, shape] for dtype, shape in info.arguments] or None
            record = [positions[info.module], [trial.recipe["trace"], run_times, target, arguments]]
            record_file.write(msgspec.json.encode(record) + b"\n")
            records += 1
        if not records:
            raise InputError(
                f"{log.path} has no trial with both a TIR module and a trace, which a MetaSchedule "
                f"database needs. Convert to tunefarm or csv instead; for a database, keep {WORKLOAD_FILE} "
                "beside its records."
            )
        record_file.flush()  # A full disk must show before either file takes its name.
    return Written(output=str(folder), format="metaschedule", records=records, left_out=left_out)


def _run_times(trial: Trial, confirmed_seconds: float | None, winner: Best | None) -> Sequence[float]:
    result = trial.result
    if not result.ok or result.seconds is None:
        return _FAILED_RUN_TIMES
    seconds = confirmed_seconds or result.seconds
    if winner is not None and trial.id != winner.trial.id:
        seconds = max(seconds, winner.seconds * 1.001)
    mean = sum(result.costs) / len(result.costs) if result.costs else 0.0
    return result.costs if abs(mean - seconds) <= 1e-9 * seconds else [seconds]
