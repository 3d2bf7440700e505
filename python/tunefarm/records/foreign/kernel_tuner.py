"""Kernel Tuner's cache: one JSON object, often unclosed, so it is read a member at a time."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

import msgspec

from tunefarm.records.codec import BadRecord, check_nesting
from tunefarm.records.foreign.common import Record, add_knob, is_time, result_of
from tunefarm.records.lines import WorkloadInfo, fingerprint
from tunefarm.records.results import Config
from tunefarm.records.source import Damage
from tunefarm.support.errors import InputError

FORMAT = "kernel_tuner"
MAX_BYTES = 512 << 20
_MAX_DAMAGED = 1000
_ERROR_NUMBERS = {"InvalidConfig": 1, "CompilationFailedConfig": 2, "RuntimeFailedConfig": 4}
_HEADER_KEY = rb'"(?:device_name|kernel_name|tune_params_keys|cache)"\s*:'
_START = re.compile(rb'\s*+\{\s*+(?:"[^"\n]*+"\s*+:[^{}]*?)??' + _HEADER_KEY)
_COMMENT = re.compile(rb"^(?:\xef\xbb\xbf|[ \t]*+(?:#|//).*)", re.MULTILINE)
_FILLER = re.compile(r"[\s,\0\x1a\ufeff]*")
_MEMBER = re.compile(r'"([^"\\\n]*+(?:\\.[^"\\\n]*+)*+)"\s*+:\s*+')
_NEXT_ENTRY = re.compile(r'"[^"\n]*+"\s*+:\s*+\{')
_decoder = json.JSONDecoder()  # Unlike msgspec, it can stop after one value.


class _Header(msgspec.Struct):
    kernel_name: str
    tune_params_keys: list[str]
    device_name: str = "unknown"
    problem_size: Any = None


class _Entry(msgspec.Struct):
    time: float | str | None = None
    times: list[float] | None = None
    error: Any = msgspec.field(default=None, name="__error__")
    compile_time: float | None = None
    verification_time: float | None = None
    benchmark_time: float | None = None
    timestamp: Any = None


def starts_cache(head: bytes) -> bool:
    return bool(_START.match(_COMMENT.sub(b"", head)))


def read(chunks: Iterable[bytes], name: str, damage: Damage) -> Iterator[tuple[int, Record]]:
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > MAX_BYTES:
            raise InputError(
                f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB for a Kernel Tuner cache. "
                "Cut it short; it need not be closed."
            )
    scanner = _Scanner(_COMMENT.sub(b"", data).decode(errors="replace"), name, damage)
    del data
    while scanner.take("{"):  # Several, if caches were joined.
        members, entries = scanner.document()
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
                yield line, _record(workload, header.tune_params_keys, key, entry)
            except (BadRecord, msgspec.ValidationError) as error:
                damage.skip(name, line, str(error))
    if not scanner.at_end():
        damage.skip(name, scanner.line(), "text after the end of the cache")


class _Scanner:
    def __init__(self, text: str, name: str, damage: Damage) -> None:
        self._text, self._name, self._damage = text, name, damage
        self._at = 0
        self._counted, self._line = 0, 1

    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def at_end(self) -> bool:
        if filler := _FILLER.match(self._text, self._at):
            self._at = filler.end()
        return self._at == len(self._text)

    def take(self, character: str) -> bool:
        found = not self.at_end() and self._text[self._at] == character
        self._at += found
        return found

    def document(self) -> tuple[dict[str, Any], dict[str, tuple[int, Any]]]:
        header: dict[str, Any] = {}
        entries: dict[str, tuple[int, Any]] = {}
        while not self._closes():
            try:
                key = self._key()
                if key == "cache" and self.take("{"):
                    entries |= self._entries()
                else:
                    header[key] = self._value()
            except BadRecord as error:
                raise InputError(
                    f"{self._name}:{self.line()}: this Kernel Tuner cache's header cannot be read: {error}. "
                    "Mend that line."
                ) from None
        return header, entries

    def _closes(self) -> bool:
        """An object ends at its brace, at the end of the file, or where another cache begins."""
        return self.at_end() or self._text[self._at] == "{" or self.take("}")

    def _entries(self) -> dict[str, tuple[int, Any]]:
        entries = {}
        while not self._closes():
            line = self.line()
            try:
                key = self._key()
                entries[key] = (line, self._value())  # The later of two stands, as in Kernel Tuner.
            except BadRecord as error:
                following = _NEXT_ENTRY.search(self._text, self._at + 1)
                self._at = following.start() if following else len(self._text)
                if following or self._text[-100:].rstrip().endswith("}"):
                    self._damage.skip(self._name, line, str(error))
                else:
                    self._damage.torn(self._name, line)
                if self._damage.skipped > _MAX_DAMAGED:
                    raise InputError(
                        f"{self._name} has over {_MAX_DAMAGED:,} damaged entries. Copy it again."
                    ) from None
        return entries

    def _key(self) -> str:
        member = _MEMBER.match(self._text, self._at)
        if member is None:
            raise BadRecord("a name in double quotes and a colon are expected")
        self._at = member.end()
        return member[1]

    def _value(self) -> Any:
        try:
            value, end = _decoder.raw_decode(self._text, self._at)
            check_nesting(self._text[self._at : end].encode())
            msgspec.json.encode(value)  # Refuses half a surrogate pair, which could not be written again.
        except RecursionError:
            raise BadRecord("it is nested too deeply") from None
        except ValueError as error:
            raise BadRecord(f"not valid JSON ({error})") from None
        self._at = end
        return value


def _workload(header: _Header) -> WorkloadInfo:
    return WorkloadInfo(
        key=fingerprint(FORMAT, header.kernel_name, header.problem_size, header.device_name),
        name=header.kernel_name,
        kind=FORMAT,
        target={"kind": FORMAT, "device": header.device_name},
        sizes={} if header.problem_size is None else {"problem_size": header.problem_size},
    )


def _record(workload: WorkloadInfo, parameters: list[str], key: str, stored: Any) -> Record:
    entry = msgspec.convert(stored, _Entry)
    config: Config = {}
    for parameter in parameters:
        if parameter not in stored:
            raise BadRecord(f"the entry lacks the parameter {parameter}")
        add_knob(config, parameter, stored[parameter])

    names = [each for each in (entry.error, entry.time) if isinstance(each, str)]
    if not entry.error and (entry.time is None or (names and not names[0].isidentifier())):
        raise BadRecord("the entry's time is neither a number nor the name of an error")
    error_no = next((_ERROR_NUMBERS[each] for each in names if each in _ERROR_NUMBERS), 8)
    costs = [sample / 1000 for sample in entry.times or ()]
    stages = [max(0.0, each or 0.0) for each in (entry.compile_time, entry.verification_time)]
    spent = (sum(stages) + (entry.benchmark_time or 0.0)) / 1000 or sum(filter(is_time, costs))
    timestamp = 0.0
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        timestamp = datetime.fromisoformat(entry.timestamp).timestamp()

    if isinstance(entry.time, float) and not entry.error:
        result = result_of([entry.time / 1000], 0, spent, timestamp)
        if result.ok and costs and all(map(is_time, costs)):
            result = msgspec.structs.replace(result, costs=tuple(costs))
    else:
        result = result_of((), error_no, spent, timestamp)
    result = msgspec.structs.replace(
        result, build_seconds=min(stages[0] / 1000, result.all_cost), error_msg=names[0] if names else ""
    )
    others = {name: value for name, value in stored.items() if name not in (*parameters, "time", "times")}
    return Record(workload, config, result, {"key": key, "metrics": others})
