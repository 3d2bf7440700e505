"""A whole program as a device gets it: the words that run it, its files, and what it must give."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

FORMAT = "command"  # Of an artifact: an archive of the files that the build made.
# Any other brace is plain text, as is the ${NAME} of a shell script unless NAME is known.
_PLACEHOLDER = re.compile(r"\{\{([^\W\d]\w*)\}\}|\{([^\W\d]\w*)\}")


class Command(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Its outputs are what it prints, and then each of `files`."""

    words: tuple[str, ...]  # Knobs and sizes are yet to be filled in, here and in the next three.
    env: dict[str, str] = {}
    stdin: str | None = None
    files: tuple[str, ...] = ()
    sizes: dict[str, Any] = {}
    builds: bool = False  # Whether the program may be one that a candidate should have built.
    depends: str  # Blob with an archive.
    folder: str = "."  # Where in that archive it runs.
    disk_limit_bytes: int
    time: str | None = None  # A regular expression whose group is the time, in place of the clock's.
    time_unit: float = 1.0
    exit_code: int = 0
    expected: tuple[str, ...] = ()  # Blobs with the reference's outputs, once those are known.
    compared: tuple[int, ...] = ()  # The outputs that must match them.
    rtol: float | None = None
    atol: float | None = None
    check: str | None = None  # Blob with the user's function, pickled.

    @property
    def has_answers(self) -> bool:
        return bool(self.check or (self.expected and self.compared))

    @property
    def blobs(self) -> set[str]:
        return {self.depends, *self.expected, *filter(None, [self.check])}


def spelt(value: Any) -> str:
    """A knob's value as a macro or a program gets it."""
    if isinstance(value, list):
        return ",".join(map(spelt, value))
    return str(int(value) if isinstance(value, bool) else value)


def names_in(words: Iterable[str], *, needed: bool = False) -> set[str]:
    """Of their placeholders. With `needed`, only those that cannot be a shell's variable."""
    found = (each for word in words for each in _PLACEHOLDER.finditer(word) if each[2])
    return {each[2] for each in found if not (needed and each.string[: each.start()].endswith("$"))}


def filled(word: str, values: Mapping[str, Any]) -> str:
    """In one pass, so that a value's own braces stay. {{NAME}} gives {NAME}."""
    return _PLACEHOLDER.sub(
        lambda found: f"{{{found[1]}}}" if found[1] else spelt(values.get(found[2], found[0])), word
    )


def filled_words(words: Iterable[str], values: Mapping[str, Any]) -> list[str]:
    """Each word stays one word, unless it is just the placeholder of a list, which gives its items."""
    result: list[str] = []
    for word in words:
        items = values.get(word[1:-1]) if _PLACEHOLDER.fullmatch(word) else None
        result += map(spelt, items) if isinstance(items, list) else [filled(word, values)]
    return result
