"""A kernel's arguments as plain data. Arrays are blobs, named by the hash of their bytes."""

import hashlib
from collections.abc import Mapping
from typing import Literal

import msgspec

Blobs = Mapping[str, bytes]
# input: must not change. output: poisoned, then checked. inout: restored before each call, and checked.
# returned: not passed, but filled from what a Python kernel returns. free: nothing is known of it.
Role = Literal["input", "output", "inout", "returned", "free", "scalar"]

# An allowance fits the unluckiest of many roundings, so honest errors are mostly far below it.
TYPICAL_SHARE = 1 / 3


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
    # These two replace rtol and atol, which then only enclose them for a device of release 0.1.
    allowed: str | None = None  # Blob with each element's allowed error.
    other: str | None = None  # Blob with a second right answer, for elements at the edge between two.
    typical_share: float = TYPICAL_SHARE  # How much of `allowed` the errors may use, in root mean square.
    terms: int = 0  # How many numbers an element is taken to be summed from.
    doubt: str = ""  # Why a wrong answer could pass. With a doubt, no result is called checked.

    @property
    def blobs(self) -> set[str]:
        return {name for name in (self.initial, self.expected, self.allowed, self.other) if name}


class InputSet(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Other values for a problem's arguments, with their answers."""

    name: str  # Completes "It fails on ...".
    arguments: tuple[Argument, ...]
    stress: bool = False  # Not from the user's distribution, so failing on it is a caveat.
    near_copy: bool = False  # Meant to follow the problem's own values, from which it hardly differs.
