"""Plain data as JSON. A list is an array, and every JSON object is a tag with one key."""

from __future__ import annotations

import base64
import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable

MAX_DEPTH = 100


class Stored:
    """In a stateful worker's arguments, stands for what it holds under `path`, such as "op.weight"."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __repr__(self) -> str:
        return f"Stored({self.path!r})"


def _tagged(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if depth > MAX_DEPTH:
        raise TypeError(f"Data that nests more than {MAX_DEPTH} deep, or contains itself, is not plain data.")
    depth += 1
    if isinstance(value, list):
        return [_tagged(item, depth) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [_tagged(item, depth) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[_tagged(key, depth), _tagged(item, depth)] for key, item in value.items()]}
    if isinstance(value, (bytes, bytearray)):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Stored):
        return {"stored": value.path}
    if getattr(value, "shape", None) == () and hasattr(value, "item"):  # A NumPy or PyTorch scalar.
        return _tagged(value.item(), depth)
    raise TypeError(
        f"A value of type {type(value).__name__} is not plain data: None, bool, int, float, str, bytes, and "
        "lists, tuples and dicts of those. Convert it, or keep it in the worker with store= and Stored."
    )


def encode(value: Any) -> bytes:
    return json.dumps(_tagged(value, 0), separators=(",", ":")).encode()


def decode(data: bytes, look_up: Callable[[str], Any] = Stored) -> Any:
    readers: dict[str, Callable[[Any], Any]] = {
        "tuple": tuple,
        "dict": dict,
        "bytes": base64.b64decode,
        "stored": look_up,
    }

    def untag(tagged: dict[str, Any]) -> Any:
        ((tag, content),) = tagged.items()
        return readers[tag](content)

    return json.loads(data, object_hook=untag)
