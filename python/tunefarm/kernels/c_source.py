"""A C or CUDA source file with its local headers: found, snapshotted, and preprocessed with knobs."""

import codecs
import copy
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import msgspec

from tunefarm.checking.arguments import Argument
from tunefarm.kernels.workload import CODE_FOLDER, Spec
from tunefarm.protocol.command import spelt
from tunefarm.records.code import Code
from tunefarm.records.lines import digest
from tunefarm.records.results import Config
from tunefarm.support.errors import InputError
from tunefarm.support.text import encoding_of
from tunefarm.support.tools import CompileError
from tunefarm.tvm_api.entry_point import c_type, require_identifier

MAX_SOURCE_BYTES = 32 << 20  # A source and its local headers together.
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\r\n]+)[">]', re.MULTILINE)
_PRAGMA_ONCE = re.compile(rb"^[ \t]*#[ \t]*pragma[ \t]+once\b", re.MULTILINE)
_COMMENT = re.compile(rb"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_PATH_FLAGS = ("-I", "-iquote", "-isystem", "-include", "-L")


def defines(config: Config) -> list[str]:
    for name in config:
        require_identifier("A C knob's name", name)
    return [f"-D{name}={spelt(value)}" for name, value in config.items()]


def require_c_interface(arguments: Sequence[Argument], config: Config) -> None:
    """Raises InputError for an argument or a knob that C cannot take."""
    defines(config)
    for index, argument in enumerate(arguments):
        c_type(argument)
        if min(argument.strides, default=0) < 0:
            raise InputError(
                f"Argument {index} is a reversed view, which no pointer can pass. Make it contiguous."
            )


def dependencies(listing: Path, *ours: Path) -> list[str]:
    """The files in a makefile rule that a compiler wrote, but for those in the folders that are `ours`."""
    rule = os.fsdecode(listing.read_bytes()).replace("\\\n", " ").partition("\n")[0].partition(": ")[2]
    names = (re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in re.findall(r"(?:\\ |\S)+", rule))
    return [
        os.path.normpath(name)
        for name in names
        if os.path.isabs(name) and not name.startswith(tuple(f"{each}/" for each in ours))
    ]


def callers_folder() -> Path:
    """The folder of the nearest file up the stack that is not ours; for a notebook, the working folder."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("tunefarm."):
        frame = frame.f_back
    return Path(frame.f_globals.get("__file__") or "notebook").absolute().parent


class CSource:
    """`path`, and the paths in `flags`, are relative to the file that names them."""

    def __init__(self, path: str | os.PathLike[str], flags: Sequence[str], home: Path | None = None) -> None:
        if isinstance(flags, str):
            raise InputError(f"flags= takes a list, such as {flags.split()!r}.")
        home = self.home = home or callers_folder()
        self.path = Path(os.path.normpath(home / path))
        self.given_flags = list(flags)
        if not all(isinstance(flag, str) for flag in self.given_flags):
            raise InputError(f"flags= takes a list of text, not {self.given_flags!r}.")
        self.flags: list[str] = []
        self._include_folders: list[Path] = []
        self._forced_headers: list[Path] = []
        words = iter(self.given_flags)
        for word in words:
            option = next((option for option in _PATH_FLAGS if word.startswith(option)), None)
            if option is None:
                is_binary = word.endswith((".a", ".o", ".so")) and not word.startswith("-")
                self.flags.append(os.path.normpath(home / word) if is_binary else word)
                continue
            named = Path(os.path.normpath(home / (word.removeprefix(option) or next(words, ""))))
            if option == "-L":
                self.flags.append(f"-L{named}")
            else:
                (self._forced_headers if option == "-include" else self._include_folders).append(named)

    @property
    def search_path(self) -> tuple[Path, ...]:
        """All that its flags do to a snapshot."""
        return (*self._include_folders, *self._forced_headers)

    @property
    def record(self) -> dict[str, Any]:
        """The arguments that make it again."""
        return {
            "path": str(self.path),
            "flags": self.given_flags,
            "home": str(vars(self).get("home", self.path.parent)),
        }

    def snapshot(self, others: Sequence[Path] = ()) -> dict[str, bytes]:
        """With the `others` that are compiled beside it."""
        files: dict[str, bytes] = {}
        waiting = [*reversed(others), *self._forced_headers, self.path]
        while waiting:
            path = waiting.pop()
            if str(path) in files:
                continue
            if not path.is_file():
                raise InputError(
                    f"There is no file {path}. A kernel's path is relative to the workload file."
                )
            if sum(map(len, files.values())) + path.stat().st_size > MAX_SOURCE_BYTES:
                raise InputError(
                    f"{self.path} and its headers pass the limit of {MAX_SOURCE_BYTES >> 20} MiB."
                )
            try:
                data = files[str(path)] = _as_utf8(path.read_bytes())
            except OSError as error:
                raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
            for name in map(os.fsdecode, _INCLUDE.findall(data)):
                places = (
                    Path(os.path.normpath(folder / name)) for folder in (path.parent, *self._include_folders)
                )
                waiting.extend(next(([place] for place in places if place.is_file()), []))
        return files

    def by_relative_path(self, files: dict[str, bytes]) -> dict[str, str]:
        """A snapshot's texts, by their paths from the source's folder."""
        folder = self.path.parent
        return {os.path.relpath(name, folder): data.decode(errors="replace") for name, data in files.items()}

    def with_code(self, spec: Spec, code: Code, suffix: str) -> tuple["CSource", Spec]:
        """This source and `spec` with `code` in its place. The workload's headers can still be included."""
        other = copy.copy(self)
        other.path = Path(CODE_FOLDER, f"candidate{suffix}")
        other._include_folders = [*self._include_folders, self.path.parent]
        texts = {**code.headers, other.path.name: code.text}
        files = {os.path.normpath(f"{CODE_FOLDER}/{name}"): text.encode() for name, text in texts.items()}
        return other, msgspec.structs.replace(cast(Any, spec), files=spec.files | files)

    def with_first_header(self, files: dict[str, bytes], text: str) -> tuple["CSource", dict[str, bytes]]:
        """This source and its snapshot, with `text` included before all else of the user's."""
        other, header = copy.copy(self), Path(CODE_FOLDER, "tunefarm_knobs.h")
        other._forced_headers = [header, *self._forced_headers]
        return other, files | {str(header): text.encode()}

    def unpack(self, files: dict[str, bytes], folder: Path) -> tuple[Path, list[str]]:
        """Writes a snapshot under `folder`. Gives the source's place there, and flags to find headers."""
        root = str(folder)
        for name, data in files.items():
            Path(root + name).parent.mkdir(parents=True, exist_ok=True)
            Path(root + name).write_bytes(data)
        # The live folders come last, for headers that a macro names and no scan can find.
        folders = [*self._include_folders, self.path.parent]
        search = [f"-I{base}{each}" for base in (root, "") for each in folders]
        for header in map(str, self._forced_headers):
            search += ["-include", root + header if header in files else header]
        return Path(f"{root}{self.path}"), search

    def with_headers_inlined(self, files: dict[str, bytes]) -> str:
        """One text from the snapshot `files`, for a compiler that is on another machine."""
        pieces: list[bytes] = []
        room = MAX_SOURCE_BYTES

        def add(path: Path, open_files: tuple[Path, ...]) -> None:
            nonlocal room
            if (room := room - len(data := files[str(path)]) - 1000) < 0:
                raise CompileError(
                    f"{self.path}: error: With its headers it passes {MAX_SOURCE_BYTES >> 20} MiB."
                )
            name = json.dumps(path.name, ensure_ascii=False).encode()  # The text is the same in any folder.
            guard = b"TUNEFARM_ONCE_" + digest(data).encode()
            data, once = _PRAGMA_ONCE.subn(b"", data)
            pieces.append(b"#ifndef %s\n#define %s\n" % (guard, guard) if once else b"")
            pieces.append(b"#line 1 %s\n" % name)
            code = _COMMENT.sub(lambda comment: b"\n" * comment[0].count(b"\n"), data)
            for number, (line, bare) in enumerate(zip(data.split(b"\n"), code.split(b"\n"), strict=True), 1):
                named = _INCLUDE.match(bare)
                folders = (path.parent, *self._include_folders) if named else ()
                places = [Path(os.path.normpath(each / os.fsdecode(named[1]))) for each in folders if named]
                if (header := next((each for each in places if str(each) in files), None)) is None:
                    pieces.append(line + b"\n")
                    continue
                if header not in open_files:  # Its guard would make a header that includes itself empty.
                    add(header, (*open_files, header))
                pieces.append(b"#line %d %s\n" % (number + 1, name))
            pieces.append(b"#endif\n" if once else b"")

        for path in (*self._forced_headers, self.path):
            add(path, (path,))
        return b"".join(pieces).decode(errors="replace")


def local_headers(path: Path) -> dict[str, str]:
    """The files that a source includes from around itself, by their paths from its folder."""
    source = CSource(path.absolute(), ())
    texts = source.by_relative_path(source.snapshot())
    del texts[source.path.name]
    return texts


def _as_utf8(data: bytes) -> bytes:
    if not (encoding := encoding_of(data)).startswith("utf-8"):
        data = data.decode(encoding, errors="replace").encode()
    return data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
