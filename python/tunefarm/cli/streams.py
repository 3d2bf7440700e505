"""Standard streams that cannot end a run."""

import io
import os
import sys
from typing import Any


class _ForgivingFile(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def protect() -> None:
    """Progress and warnings are dropped where standard error is closed, full, or has lost its reader."""
    # A closed stream's number would go to the next file opened, such as the log.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or io.TextIOWrapper(io.FileIO(1, "w", closefd=False))
    buffered = io.BufferedWriter(_ForgivingFile(2, "w", closefd=False))
    encoding = sys.stderr.encoding if sys.stderr else None
    sys.stderr = io.TextIOWrapper(buffered, encoding, "backslashreplace", line_buffering=True)
