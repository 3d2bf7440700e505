"""One pass over a log. The format is told line by line, from content, so joined logs read as one."""

import codecs
import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec

from tunefarm.records import codec
from tunefarm.records.codec import BadRecord
from tunefarm.records.foreign import auto_scheduler, autotvm, kernel_tuner, metaschedule, t4
from tunefarm.records.foreign.common import Record
from tunefarm.records.lines import (
    Confirmation,
    FarmFault,
    Line,
    Revision,
    Run,
    Trial,
    WorkloadInfo,
    fingerprint,
)
from tunefarm.records.source import Damage, Source, blocks
from tunefarm.support.errors import InputError

OUR_FORMAT = "tunefarm"
_MAX_DAMAGED_BEFORE_A_RECORD = 1000
_SNIFFED_BYTES = 16 << 10
_REVISION = b'"revision"'
_PADDING = b" \t\x0c\0\x1a,"
_RECORD_START = re.compile(rb'(?=\{"type":"|\{"input": |\{"i": \[|\{"v": 0)|\xef\xbb\xbf')
# A pickle file, or AutoTVM's tab-separated pickles in base64.
_PICKLE = re.compile(rb"\x80[\x02-\x05]|[^\t{\[]*+\t(?:gA|KG|KF|KE)[A-Za-z0-9+/=]++\t")


class _Anything(msgspec.Struct, gc=False):
    """Any object, of which nothing is kept."""


class _BriefResult(msgspec.Struct, gc=False):
    error_no: Annotated[int, msgspec.Meta(ge=0, le=8)] = 0
    seconds: float | None = None
    lower_bound: bool = False
    interval: tuple[float, float] | None = None
    timestamp: float = 0.0
    caveats: tuple[str, ...] = ()
    lenient: bool = False


class BriefTrial(msgspec.Struct, gc=False, tag_field="type", tag="trial"):
    """The little of a trial that counting needs. Not decoding samples and knobs is what makes it fast."""

    id: str
    workload: str
    config: _Anything
    result: _BriefResult
    version: Literal[1, 2, 3] = msgspec.field(default=1, name="tunefarm")


Brief = BriefTrial | Run | WorkloadInfo | Confirmation | FarmFault
_brief_decoder: msgspec.json.Decoder[Brief] = msgspec.json.Decoder(Brief)


class Reader:
    """Use it for one pass. Afterwards `formats` and `damage` say what it met."""

    def __init__(self, source: Source, damage: Damage, may_be_empty: bool = False) -> None:
        self.source = Source(metaschedule.record_file_in(source.path)) if source.is_folder() else source
        self.damage = damage
        self.formats: dict[str, None] = {}
        self._may_be_empty = may_be_empty
        self._database = metaschedule.Database()
        self._announced: set[str] = set()
        self._foreign_count = 0

    def lines(self) -> Iterator[tuple[int, Line]]:
        """Typed lines, each with its line number in the file. A revised trial has its latest result."""
        for number, block in self._blocks():
            if isinstance(block, Record):
                yield from ((number, line) for line in self._as_lines(block))
            else:
                yield from self._read_block(number, block)
        self._finish()

    def brief_batches(self) -> Iterator[Sequence[Brief | Line]]:
        """The same lines, but with our own trials as BriefTrial wherever a whole block is in order."""
        for number, block in self._blocks():
            if isinstance(block, Record):
                yield self._as_lines(block)
                continue
            batch: list[Brief] = []
            if not self.damage.strict:  # A strict reader must see every field.
                with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                    batch = _brief_decoder.decode_lines(block)
            if (
                batch
                and self._revisions
                and any(getattr(each, "id", "") in self._revisions for each in batch)
            ):
                batch = []
            if batch:
                self.formats[OUR_FORMAT] = None
                codec.check_version(max([line.version for line in batch]), self.source.name)
            yield batch or [line for _, line in self._read_block(number, block)]
        self._finish()

    def _blocks(self) -> Iterator[tuple[int, bytes | Record]]:
        """Runs of lines, or the records of a file that is one document, each with its first line's number."""
        chunks = self.source.chunks(self.damage)
        head = b""
        while len(head) < _SNIFFED_BYTES and (chunk := next(chunks, None)) is not None:
            head += chunk
        chunks = itertools.chain([head], chunks)
        first = next(filter(None, map(_content, head[:_SNIFFED_BYTES].split(b"\n"))), b"")
        if _PICKLE.match(first):
            raise InputError(
                f"{self.source.name} is pickled. Loading a pickle can run any code, so it is not read. "
                "If you trust it, save it as JSON with the tool that wrote it."
            )
        if t4.starts_results(head[:_SNIFFED_BYTES]):
            yield from self._document(t4.FORMAT, t4.read(chunks, self.source.name, self.damage))
            return
        if kernel_tuner.starts_cache(head[:_SNIFFED_BYTES]):
            yield from self._document(
                kernel_tuner.FORMAT, kernel_tuner.read(chunks, self.source.name, self.damage)
            )
            return
        if first in (b"{", b"[") and _is_one_document(head):
            raise InputError(
                f"{self.source.name} is one JSON document, of no format that tunefarm knows. "
                "Of such documents "
                "it reads Kernel Tuner caches and T4 results files."
            )
        if metaschedule.starts_workload(first):
            if path := metaschedule.sibling(self.source.path, "workload", "tuning_record"):
                self._read_workloads(chunks, self.source.name)
                self.source = Source(path)
                chunks = self.source.chunks(self.damage)
        elif path := metaschedule.sibling(self.source.path, "tuning_record", "workload"):
            self._read_workloads(Source(path).chunks(self.damage), str(path))
        number = 1
        for block in blocks(chunks, self.source.name):
            yield number, block
            number += block.count(b"\n")

    def _document(self, name: str, records: Iterable[tuple[int, Record]]) -> Iterator[tuple[int, Record]]:
        scores: dict[str, Any] = {}
        for number, record in records:
            scores |= record.result.meters
            yield number, record
        if self._foreign_count or not self.damage.skipped:
            self.formats[name] = None
        if scores:
            self.damage.notes.append(
                f"{self.source.name} has records with {', '.join(scores)} and no time. To rank them, give "
                "--objective NAME or --objective max:NAME."
            )

    def _read_workloads(self, chunks: Iterable[bytes], name: str) -> None:
        lines = (data for block in blocks(chunks, name) for data in block.splitlines())
        for number, data in enumerate(map(_content, lines), 1):
            try:
                if data:
                    self._database.add_workload(_parse(data))
            except (BadRecord, msgspec.ValidationError) as error:
                self.damage.skip(name, number, str(error))
                if data.startswith(b"["):
                    self._database.add_workload(None)

    def _read_block(self, first: int, block: bytes) -> Iterator[tuple[int, Line]]:
        lines = block.split(b"\n")
        for number, data in enumerate(map(_content, lines), first):
            if not data:
                continue
            try:
                found = self._read_line(data)
            except BadRecord as error:
                found = self._salvage(data, number, error, unfinished=number == first + len(lines) - 1)
            for line in found:
                if isinstance(line, Trial) and OUR_FORMAT in self.formats and line.id in self._revisions:
                    line = self._revisions[line.id].applied_to(line)
                yield number, line

    @cached_property
    def _revisions(self) -> dict[str, Revision]:
        """Found in a quick pass of their own, since each comes after the trial that it changes."""
        found: list[Revision] = []
        for block in blocks(self.source.chunks(Damage()), self.source.name):
            if _REVISION in block:
                for data in (data for data in block.split(b"\n") if _REVISION in data):
                    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                        found.append(msgspec.json.decode(_content(data), type=Revision))
        latest: dict[str, Revision] = {}
        for each in sorted(found, key=lambda each: each.result.timestamp):
            recipe = each.recipe or latest.get(each.trial, each).recipe
            latest[each.trial] = msgspec.structs.replace(each, recipe=recipe)
        return latest

    def _salvage(self, data: bytes, number: int, error: BadRecord, unfinished: bool) -> list[Line]:
        """Reports a damaged line, and keeps the records in it: `cat` joins files with no newline between."""
        found: list[Line] = []
        failures = 1
        if len(pieces := list(filter(None, _RECORD_START.split(data, maxsplit=8)))) > 1:
            failures = 0
            for piece in pieces:
                try:
                    found += self._read_line(piece)
                except BadRecord:
                    failures += 1
        if failures and unfinished and isinstance(error, _NotJson) and data.startswith((b"{", b"[")):
            self.damage.torn(self.source.name, number)
        elif failures:
            if metaschedule.starts_workload(data):
                self._database.add_workload(None)
            self.damage.skip(self.source.name, number, str(error))
            if not self.formats and self.damage.skipped > _MAX_DAMAGED_BEFORE_A_RECORD:
                raise self._no_log()
        return found

    def _read_line(self, data: bytes) -> list[Line]:
        if data.startswith(codec.LINE_START):
            try:
                line = codec.decode(data, self.source.name)
            except BadRecord:
                _parse(data)  # Tells a cut line from a whole one with a wrong field.
                raise
            self.formats[OUR_FORMAT] = None
            return [line]
        try:
            match value := _parse(data):
                case {"tunefarm": _} | {"type": "trial"}:
                    name, lines = OUR_FORMAT, [codec.decode(data, self.source.name)]
                case {"input": _, "result": _}:
                    name, lines = autotvm.FORMAT, self._as_lines(autotvm.read_new(value))
                case {"i": [_, _], "r": _}:
                    name, lines = auto_scheduler.FORMAT, self._as_lines(auto_scheduler.read(value))
                case {"i": _, "r": _}:
                    name, lines = autotvm.FORMAT, self._as_lines(autotvm.read_old(value))
                case [int(), list()]:
                    name, lines = metaschedule.FORMAT, self._as_lines(self._database.read(value))
                case [str(digits), str()] if digits.lstrip("-").isdecimal():
                    self._database.add_workload(value)
                    return []
                case _:
                    raise BadRecord("not a tuning record of any known format")
        except msgspec.ValidationError as error:
            raise BadRecord(str(error)) from None
        except codec.NewerFormat:
            raise
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise BadRecord(f"a malformed record ({error})") from None
        self.formats[name] = None
        return lines

    def _as_lines(self, record: Record) -> list[Line]:
        workload, config, result, recipe, own_id, confirmation = record
        # The count keeps a candidate that was measured twice apart, and is blind to blank lines and comments.
        trial_id = fingerprint(workload.key, config, result.costs, result.timestamp, self._foreign_count)
        self._foreign_count += 1
        trial = Trial(
            id=own_id or trial_id, workload=workload.key, config=config, result=result, recipe=recipe
        )
        lines: list[Line] = [trial] if workload.key in self._announced else [workload, trial]
        self._announced.add(workload.key)
        return [*lines, *filter(None, [confirmation])]

    def _finish(self) -> None:
        if not (self.formats or self._may_be_empty):
            raise self._no_log()
        self.damage.warn()

    def _no_log(self) -> InputError:
        if self._database.has_workloads():
            return InputError(
                f"{self.source.name} belongs to a MetaSchedule database, but no records were found. "
                f"They belong in {metaschedule.RECORD_FILE}, beside {metaschedule.WORKLOAD_FILE}."
            )
        why = f"no line is a tuning record ({self.damage.notes[0]})" if self.damage.notes else "it is empty"
        return InputError(
            f"{self.source.name} is not a tuning log: {why}. Name a log of tunefarm, AutoTVM, auto_scheduler "
            "or MetaSchedule, with one JSON record a line, a Kernel Tuner cache or a T4 results file."
        )


class _NotJson(BadRecord):
    pass


def _content(data: bytes) -> bytes:
    data = data.removeprefix(codecs.BOM_UTF8).strip(_PADDING)
    return b"" if data.startswith((b"#", b"//")) else data


def _is_one_document(head: bytes) -> bool:
    """Whether no line is a record of its own, as in indented JSON."""
    return not any(line.startswith((b'{"', b'["', b"[0")) for line in head.splitlines())


def _parse(data: bytes) -> Any:
    codec.check_nesting(data)
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if b"NaN" in data or b"Infinity" in data:  # Python writes these, though JSON lacks them.
            with contextlib.suppress(ValueError):
                return json.loads(data)
        raise _NotJson(f"not valid JSON ({error})") from None
