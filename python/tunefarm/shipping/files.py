"""A library as a file: written with its header beside it, and known again as whole and as ours.

A trailer follows the ELF data, which the loader ignores: where the library came from, a CRC-32, and a mark.
"""

import contextlib
import logging
import mmap
import os
import shutil
import struct
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from tunefarm.records.lines import fingerprint
from tunefarm.records.output import refuse_overwriting
from tunefarm.shipping.entry import HEADER_MARK
from tunefarm.support.errors import InputError
from tunefarm.support.files import whole_file
from tunefarm.support.text import identifier

_MARK = b"tunefarm"
_TRAILER = struct.Struct("<20sI8s")
# Where the table of sections is, a row's size, the rows, and the one that holds their names.
_ELF_SECTIONS = struct.Struct("<40xQ10xHHH")
_ELF_SECTION = struct.Struct(
    "<I12xQQQ24x"
)  # Where its name is, its address, its place in the file, its size.
WEIGHTS_SECTION = ".lrodata"  # The linker puts it last, so that code and other data stay within 2 GB.
_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cl", ".h", ".hpp", ".cuh", ".py")


class Destination:
    """Where a library and the files beside it go. `origin` is the log or the model that it is made from.

    Only `force` replaces a file that the same origin did not write, and nothing replaces one of `inputs`.
    """

    def __init__(
        self,
        output: str | os.PathLike[str],
        origin: str,
        inputs: Iterable[Path],
        force: bool,
        described: bool = False,
    ) -> None:
        self.library, self._origin, inputs = Path(output), fingerprint(origin).encode(), list(inputs)
        if self.library.name in ("", "-", ".."):
            raise InputError(f"Cannot export to {self.library}. Name a file, such as kernel.so.")
        if self.library.suffix.lower() in _SOURCE_SUFFIXES:
            raise InputError(
                f"{self.library} is a source file's name, and export writes a shared library. "
                f"Name one, such as {self.library.with_suffix('.so')}."
            )
        self.name = identifier(self.library.stem)
        self.description = self.library.with_name(f"{self.library.name}.json")
        self.header = self.library.with_suffix(".h")
        if any(_is_same(self.header, each) for each in inputs):
            self.header = self.library.with_name(f"{self.library.name}.h")
            logging.getLogger("tunefarm").warning(
                "The header is %s, since the usual name is a source's.", self.header
            )
        is_ours = self._wrote(self.library)
        for path in (self.library, *[self.description] * described):
            refuse_overwriting(path, inputs, force or is_ours)
        refuse_overwriting(self.header, inputs, force or _begins_with(self.header, HEADER_MARK.encode()))

    def seal(self, built: Path) -> None:
        """Adds the trailer."""
        with open(built, "r+b") as file:
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                checksum = zlib.crc32(data)
            file.seek(0, os.SEEK_END)
            file.write(_TRAILER.pack(self._origin, checksum, _MARK))

    def write(self, built: Path, beside: Mapping[Path, bytes]) -> None:
        """Each file appears whole or not at all."""
        with contextlib.ExitStack() as stack, open(built, "rb") as source:
            for path, data in beside.items():
                (file := stack.enter_context(whole_file(path))).write(data)
                file.flush()  # A full disk must show before any file takes its name.
            shutil.copyfileobj(source, stack.enter_context(whole_file(self.library)))

    def _wrote(self, path: Path) -> bool:
        if not path.is_file():
            return False
        with contextlib.suppress(OSError), open(path, "rb") as file:
            file.seek(-_TRAILER.size, os.SEEK_END)
            return _TRAILER.unpack(file.read())[::2] == (self._origin, _MARK)
        return False


def damage(descriptor: int) -> str:
    """What is wrong with a library's file, if anything. Loading a cut one would end the process."""
    if (
        os.fstat(descriptor).st_size < _ELF_SECTIONS.size + _TRAILER.size
        or os.pread(descriptor, 4, 0) != b"\x7fELF"
    ):
        return "it is no shared library"
    with mmap.mmap(descriptor, 0, prot=mmap.PROT_READ) as data, memoryview(data) as view:
        _, checksum, mark = _TRAILER.unpack_from(view, len(view) - _TRAILER.size)
        start, row_bytes, rows, _ = _ELF_SECTIONS.unpack_from(view)
        if start + row_bytes * rows > len(view):
            return "it is cut short"
        # One that has been stripped has no trailer left.
        is_wrong = mark == _MARK and zlib.crc32(view[: -_TRAILER.size]) != checksum
        return "its checksum is wrong" if is_wrong else ""


def weights_in(descriptor: int) -> tuple[int, int, int]:
    """The address of a model's whole pages of weights, and their start and end in the file. Else zeros."""
    with mmap.mmap(descriptor, 0, prot=mmap.PROT_READ) as data:
        table, row_bytes, rows, naming = _ELF_SECTIONS.unpack_from(data)
        if row_bytes != _ELF_SECTION.size or data.find(b"tunefarm_profile", 0, 1 << 16) < 0:
            return 0, 0, 0
        sections = list(_ELF_SECTION.iter_unpack(data[table : table + row_bytes * rows]))
        names = sections[naming][2]
        for name, address, start, size in sections:
            skipped = -address % mmap.PAGESIZE
            if data[names + name : names + name + 32].partition(b"\0")[0] == WEIGHTS_SECTION.encode():
                pages = max(size - skipped, 0) // mmap.PAGESIZE
                return address + skipped, start + skipped, start + skipped + pages * mmap.PAGESIZE
    return 0, 0, 0


def mentions(path: Path, name: bytes) -> bool:
    with (
        contextlib.suppress(OSError, ValueError),
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
    ):
        return data.find(name) >= 0
    return False


def _is_same(one: Path, other: Path) -> bool:
    return one.exists() and other.exists() and one.samefile(other)


def _begins_with(path: Path, mark: bytes) -> bool:
    if not path.is_file():
        return False
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(len(mark)) == mark
    return False
