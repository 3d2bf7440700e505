"""Reads a file that is one JSON document a member at a time, so that damage costs only what it touches."""

import json
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from tunefarm.records.codec import BadRecord, check_nesting
from tunefarm.records.source import Damage
from tunefarm.support.errors import InputError

MAX_BYTES = 512 << 20
_MAX_DAMAGED = 1000
_COMMENT = re.compile(rb"^(?:\xef\xbb\xbf|[ \t]*+(?:#|//).*)", re.MULTILINE)
_FILLER = re.compile(r"[\s,\0\x1a\ufeff]*")
_MEMBER = re.compile(r'"([^"\\\n]*+(?:\\.[^"\\\n]*+)*+)"\s*+:\s*+')
_decoder = json.JSONDecoder()  # Unlike msgspec, it can stop after one value.


def without_comments(data: bytes | bytearray) -> bytes:
    return _COMMENT.sub(b"", data)


class Scanner:
    """`kind` names the format in messages, such as "Kernel Tuner cache"."""

    def __init__(self, chunks: Iterable[bytes], name: str, kind: str, damage: Damage) -> None:
        data = bytearray()
        for chunk in chunks:
            data += chunk
            if len(data) > MAX_BYTES:
                raise InputError(
                    f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB for a {kind}. "
                    "Cut it short; it need not be closed."
                )
        self._text = without_comments(data).decode(errors="replace")
        self._name, self._kind, self._damage = name, kind, damage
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

    def closes(self) -> bool:
        """An object ends at its brace, at the end of the file, or where another document begins."""
        return self.at_end() or self._text[self._at] == "{" or self.take("}")

    def key(self) -> str:
        member = _MEMBER.match(self._text, self._at)
        if member is None:
            raise BadRecord("a name in double quotes and a colon are expected")
        self._at = member.end()
        return member[1]

    def value(self) -> Any:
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

    def skip_entry(self, line: int, error: BadRecord, next_entry: re.Pattern[str]) -> None:
        """Reports the damaged entry on `line`, and moves to the next."""
        following = next_entry.search(self._text, self._at + 1)
        self._at = following.start() if following else len(self._text)
        if following or self._text[-100:].rstrip().endswith("}"):
            self._damage.skip(self._name, line, str(error))
        else:
            self._damage.torn(self._name, line)
        if self._damage.skipped > _MAX_DAMAGED:
            raise InputError(
                f"{self._name} has over {_MAX_DAMAGED:,} damaged entries. Copy it again."
            ) from None

    def bad_header(self, error: BadRecord) -> InputError:
        return InputError(
            f"{self._name}:{self.line()}: this {self._kind}'s header cannot be read: {error}. Mend that line."
        )

    def finish(self) -> None:
        if not self.at_end():
            self._damage.skip(self._name, self.line(), f"text after the end of the {self._kind}")
