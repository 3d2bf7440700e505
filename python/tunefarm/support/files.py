"""Output files that appear whole or not at all."""

import contextlib
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tunefarm.support.errors import InputError, TunefarmError


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes its name only once the block has ended well. "-" is standard output."""
    if str(path) == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    final = Path(os.path.realpath(path))
    draft = final.with_name(f".tunefarm-{secrets.token_hex(6)}.part")
    new_folders = [folder for folder in final.parents if not os.path.lexists(folder)]
    try:
        try:
            final.parent.mkdir(parents=True, exist_ok=True)
            file = open(draft, "xb")  # noqa: SIM115 - closed just below
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Name a writable place.") from None
        try:
            with file:
                with contextlib.suppress(FileNotFoundError):  # A file that is replaced keeps its mode.
                    os.fchmod(file.fileno(), os.stat(final).st_mode & 0o777)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, final)
        except OSError as error:
            raise TunefarmError(
                f"Cannot write {path}: {error.strerror}. No part of it was kept; free some space and retry."
            ) from None
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink(missing_ok=True)
            for folder in new_folders:
                folder.rmdir()
        raise
