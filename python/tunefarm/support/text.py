"""Users' text on its way in from files and out to terminals."""

import json
import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunefarm.support.errors import InputError

MAX_SETTINGS_BYTES = 1 << 20
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}""")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that it cannot drive a terminal."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def table(header: Sequence[str], rows: Sequence[Sequence[object]], numeric: int = 0) -> str:
    """Aligned columns; the first `numeric` of them to the right. A cell stays on its line."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(justify="right" if place < numeric else "left") for place in range(len(header)))
    grid = Table.grid(*columns, padding=(0, 2))
    for row in (header, *rows):
        grid.add_row(*(" ".join(printable(str(cell)).split()) for cell in row))
    console = Console(width=1 << 20, markup=False, emoji=False, highlight=False)
    return "\n".join(
        "".join(part.text for part in line).rstrip() for line in console.render_lines(grid, pad=False)
    )


def encoding_of(head: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, going by a BOM or by the zero bytes beside ASCII text."""
    return json.detect_encoding(head) if any(head[:4]) else "utf-8"  # A crash can leave only zeros there.


def read_text(path: str | os.PathLike[str], max_bytes: int) -> str:
    """A small text file as editors and PowerShell save it: UTF-8 or UTF-16, any BOM, any line ends."""
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes:,} bytes. Is it the right file?")
    try:
        return data.decode(encoding_of(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    text = read_text(Path(path), MAX_SETTINGS_BYTES)
    try:
        if _DEEP_KEY.search(text):  # The parser's memory grows with the square of a key's depth.
            raise RecursionError
        document = tomllib.loads(text)
        _check_integers(document)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Mend that line.") from None
    except RecursionError:
        raise InputError(f"{path} nests too deeply to be a settings file. Flatten it.") from None
    except ValueError:
        raise InputError(f"{path} has a whole number beyond TOML's 64 bits. Use a smaller one.") from None
    return document


def _check_integers(value: Any) -> None:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            _check_integers(each)
    elif isinstance(value, int) and value.bit_length() > 64:
        raise ValueError


def identifier(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_]", "_", text)
    return name if re.match(r"[A-Za-z]", name) else f"x{name}"
