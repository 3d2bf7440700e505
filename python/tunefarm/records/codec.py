"""Our own lines to and from bytes."""

import contextlib
import json
import math
import os
import re
from typing import Any

import msgspec

from tunefarm.records.lines import FORMAT_VERSION, Line, Trial
from tunefarm.records.source import MAX_LINE_BYTES
from tunefarm.support.errors import InputError

MAX_NESTING = 64
LINE_START = b'{"type":"'

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+(?:"|\\?$)')
_AS_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class BadRecord(Exception):
    """Why one record cannot be read."""


class NewerFormat(InputError):
    """A line from a later release, which must not be mistaken for damage."""


class _Versioned(msgspec.Struct):
    tunefarm: int


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays.
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise InputError(
        f"A log cannot hold {value!r}, a {type(value).__name__}. Use numbers, text, lists and dicts."
    )


_encoder = msgspec.json.Encoder(enc_hook=_plain)
_decoder: msgspec.json.Decoder[Line] = msgspec.json.Decoder(Line)


def as_stored(value: Any) -> Any:
    """`value` as it will be read back: tuples as lists, NumPy's numbers as Python's."""
    return msgspec.json.decode(_encoder.encode(value))


def encode(line: Line) -> bytes:
    """One line with its newline. What could not be read back is refused here, not discovered later."""
    if isinstance(line, Trial) and not all(map(math.isfinite, line.result.interval or ())):
        line = msgspec.structs.replace(line, result=msgspec.structs.replace(line.result, interval=None))
    try:
        try:
            data = _encoder.encode(line)
        except UnicodeEncodeError:  # Undecodable bytes in a program's output or in a path.
            text = json.dumps(msgspec.to_builtins(line, enc_hook=_plain), ensure_ascii=False)
            data = _encoder.encode(json.loads(text.encode(errors="replace")))
        if len(data) > MAX_LINE_BYTES:
            raise BadRecord(f"it is longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
        decode(data, "the log")
    except (BadRecord, TypeError, RecursionError) as error:
        raise InputError(
            f"Cannot log this {type(line).__name__}: {error}. Use finite numbers, text, lists and dicts."
        ) from None
    return data + b"\n"


def decode(data: bytes, name: str) -> Line:
    """Raises BadRecord for damage, and NewerFormat for a line from a later release."""
    check_nesting(data)
    try:
        line = _decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            check_version(msgspec.json.decode(data, type=_Versioned).tunefarm, name)
        raise BadRecord(str(error)) from None
    check_version(line.version, name)
    return line


def check_version(version: int, name: str) -> None:
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{name} has lines of log format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade tunefarm."
        )


def check_nesting(data: bytes) -> None:
    brackets = data.translate(_AS_SQUARE, _NOT_BRACKETS)
    if len(brackets) <= MAX_NESTING:
        return
    for _ in range(MAX_NESTING):  # Each round removes one level, at the speed of C.
        brackets = brackets.replace(b"[]", b"")
        if not brackets:
            return
    depth = 0  # Deep, unbalanced, or misled by brackets in text.
    for bracket in _STRING.sub(b"", data).translate(_AS_SQUARE, _NOT_BRACKETS):
        depth += 1 if bracket == ord("[") else -1
        if depth > MAX_NESTING:
            raise BadRecord(f"nested deeper than the limit of {MAX_NESTING}")
