"""A kernel's arguments as plain data. Arrays are blobs, named by the hash of their bytes."""

import hashlib
from collections.abc import Mapping
from typing import Literal

import msgspec

Blobs = Mapping[str, bytes]
# input: must not change. output: poisoned, then checked. inout: restored before each call, and checked.
# returned: not passed, but filled from what a Python kernel returns. free: nothing is known of it.
Role = Literal["input", "output", "inout", "returned", "free", "scalar"]


def blob_name(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class Argument(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    role: Role
    dtype: str
    shape: tuple[int, ...] = ()
    value: bool | int | float = 0  # Of a scalar.
    initial: str | None = None  # Blob with the contents before the call.
    expected: str | None = None  # Blob with the contents after it.
    rtol: float = 0.0
    atol: float = 0.0
