"""Arrays between the device and its guest. They go as files, since the channel is slow for large values."""

from __future__ import annotations

import os
import uuid
from typing import Any


def export(values: Any, folder: str) -> list[str | None]:
    """A file for each array or number, and None for anything else."""
    return [_export(value, os.path.join(folder, f"{uuid.uuid4().hex}.npy")) for value in values]


def _export(value: Any, path: str) -> str | None:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat" in str(value.dtype) else value
    try:
        import numpy as np

        array = np.asarray(value)
    except (ImportError, TypeError, ValueError):
        return None
    if array.dtype.kind not in "biufc":
        return None
    np.save(path, array)
    return path


def take(paths: list[str | None]) -> list[Any]:
    """Reads and removes what `export` wrote."""
    import numpy as np

    values = [None if path is None else np.load(path) for path in paths]
    for path in filter(None, paths):
        os.unlink(path)
    return values
