"""The files that a whole program depends on: found, and packed for its private copies."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from tunefarm.pool.private_copy import packed
from tunefarm.support.errors import InputError

MAX_BYTES, MAX_FILES = 512 << 20, 50_000
_LEFT_OUT = (".git", ".hg", ".svn", "__pycache__")


def working_folder(home: Path, depends: Sequence[str]) -> Path:
    """Where `home` lies in the copy, which begins high enough for each relative path to hold."""
    above = (os.path.normpath(home / each) for each in depends if not os.path.isabs(each))
    return home.relative_to(os.path.commonpath([home, *above]))


def place_of(home: Path, depends: Sequence[str], name: str) -> str:
    """In the copy. What is named by its absolute path, and lies outside `home`, goes under its last name."""
    path = Path(os.path.normpath(home / name))
    base = path.parent if os.path.isabs(name) and not path.is_relative_to(home) else home
    return os.path.normpath(working_folder(home, depends) / os.path.relpath(path, base))


def archive(home: Path, depends: Sequence[str]) -> bytes:
    files, size = {str(working_folder(home, depends)): home}, 0
    try:
        for pattern in depends:
            found = (
                [pattern] if (home / pattern).exists() else glob.glob(pattern, root_dir=home, recursive=True)
            )
            if not found:
                raise InputError(f"There is no {home / pattern}. depends= is relative to the workload file.")
            for each in found:
                top, place = Path(os.path.normpath(home / each)), Path(place_of(home, depends, each))
                for path in _beneath(top):
                    name = str(place / path.relative_to(top))
                    size += path.stat().st_size * (name not in files)
                    if files.setdefault(name, path) != path:
                        raise InputError(f"depends= would copy both {files[name]} and {path} to {name}.")
                    if size > MAX_BYTES or len(files) > MAX_FILES:
                        raise InputError(
                            f"depends= passes the limit of {MAX_BYTES >> 20} MiB or {MAX_FILES:,} files. "
                            "Leave large data out of it, and give the program its absolute path."
                        )
        return packed(files.items())
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None


def _beneath(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links are followed, but not in circles."""
    yield path
    if path.is_dir() and (real := path.resolve()) not in above:
        for each in path.iterdir():
            if each.name not in _LEFT_OUT and each.exists() and not _is_log(each):
                yield from _beneath(each, (*above, real))


def _is_log(path: Path) -> bool:
    """A run's own log would make it another workload each time that it resumed."""
    if path.suffix != ".jsonl" or not path.is_file():
        return False
    with path.open("rb") as file:
        return b'"tunefarm' in file.read(200)
