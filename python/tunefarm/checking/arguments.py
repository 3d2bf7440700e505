"""A kernel's arguments as plain data. Arrays are blobs, named by the hash of their bytes."""

from collections.abc import Mapping
from typing import Literal

import msgspec

Blobs = Mapping[str, bytes]
# input: must not change. output: poisoned, then checked. inout: restored before each call, and checked.
# returned: not passed, but filled from what a Python kernel returns. free: nothing is known of it.
# alias: the very array of an earlier argument.
Role = Literal["input", "output", "inout", "returned", "free", "scalar", "alias"]

# An allowance fits the unluckiest of many roundings, so honest errors are mostly far below it.
TYPICAL_SHARE = 1 / 3


class Argument(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    role: Role
    dtype: str
    shape: tuple[int, ...] = ()
    value: bool | int | float = 0  # Of a scalar.
    imaginary: float = 0.0  # Of a complex scalar.
    strides: tuple[int, ...] = ()  # In elements. Empty for a dense array in C order. Blobs are always dense.
    same_as: int = 0  # Of an alias.
    fields: tuple["Argument", ...] = ()  # Of an array of structs. They hold its contents and its answers.
    path: tuple[str, ...] = ()  # Of a field: its name, after those of the structs that enclose it.
    initial: str | None = None  # Blob with the contents before the call.
    expected: str | None = None  # Blob with the contents after it.
    rtol: float = 0.0
    atol: float = 0.0
    # These two replace rtol and atol, which then only summarise them for people.
    allowed: str | None = None  # Blob with each element's allowed error.
    other: str | None = None  # Blob with a second right answer, for elements at the edge between two.
    typical_share: float = TYPICAL_SHARE  # How much of `allowed` the errors may use, in root mean square.
    terms: int = 0  # How many numbers an element is taken to be summed from.
    doubt: str = ""  # Why a wrong answer could pass. With a doubt, no result is called checked.

    private: bool = False  # Its values may be the user's own data, so messages, which are logged, quote none.

    @property
    def parts(self) -> tuple["Argument", ...]:
        return self.fields or (self,)

    @property
    def has_memory(self) -> bool:
        return self.role not in ("scalar", "alias")

    @property
    def is_plain(self) -> bool:
        """Whether its blob is its memory."""
        return not (self.strides or self.fields)

    @property
    def scalar(self) -> bool | int | float | complex:
        return complex(self.value, self.imaginary) if "complex" in self.dtype else self.value

    @property
    def blobs(self) -> set[str]:
        named = ((each.initial, each.expected, each.allowed, each.other) for each in self.parts)
        return {name for names in named for name in names if name}


class InputSet(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Other values for a problem's arguments, with their answers."""

    name: str  # Completes "It fails on ...".
    arguments: tuple[Argument, ...]
    stress: bool = False  # Not from the user's distribution, so strict=False forgives failing on it.
    near_copy: bool = False  # Meant to follow the problem's own values, from which it hardly differs.
