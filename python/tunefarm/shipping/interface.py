"""Which arguments a shipped library accepts, as plain data."""

import re
from collections.abc import Mapping

import msgspec

from tunefarm.checking.arguments import Argument
from tunefarm.checking.check import numpy_dtype
from tunefarm.ir import sizes
from tunefarm.records.dispatch import Range as Range

Extent = int | str  # A number, or a C expression in the names of the ranged sizes.
ALIGNMENT = 64  # What TVM's code assumes of every tensor.
_NAME = re.compile(r"[A-Za-z_]\w*+(?!\()")


class Parameter(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    dtype: str
    shape: tuple[Extent, ...] | None  # None for a scalar.
    written: bool  # True also where that is not known.
    name: str = ""
    value: bool | int | float | str | None = (
        None  # The one that a scalar was checked with, or its expression.
    )
    strides: tuple[int, ...] = ()  # In elements, unless it is dense and in C order.
    same_as: int | None = None  # It must be the very array that this earlier argument is.
    packed_from: "Parameter | None" = (
        None  # The constant, if these are the bytes that the library packs it into.
    )

    @classmethod
    def of(cls, argument: Argument) -> "Parameter":
        is_scalar = argument.role == "scalar"
        return cls(
            dtype=argument.dtype,
            shape=None if is_scalar else argument.shape,
            written=argument.has_memory and argument.role != "input",
            value=argument.value if is_scalar else None,
            strides=argument.strides,
            same_as=argument.same_as if argument.role == "alias" else None,
        )

    def __str__(self) -> str:
        if self.shape is None:
            return self.dtype
        dtype = "struct" if numpy_dtype(self.dtype).names else self.dtype
        return f"{dtype}[{', '.join(map(str, self.shape))}]" + f" with strides {list(self.strides)}" * bool(
            self.strides
        )

    @property
    def extents(self) -> tuple[Extent, ...]:
        """A scalar counts as one."""
        if self.shape is not None:
            return self.shape
        return (
            self.value
            if isinstance(self.value, str)
            else 0
            if "float" in self.dtype
            else int(self.value or 0),
        )


class Interface(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    parameters: tuple[Parameter, ...]
    sizes: dict[str, Range] = {}  # In alphabetical order.
    inputs: int | None = None  # Of a model: how many of the parameters come before its outputs.

    @property
    def extents(self) -> list[Extent]:
        return [extent for each in self.parameters for extent in each.extents]

    @property
    def constants(self) -> dict[int, Parameter]:
        """Those that are passed packed, by position."""
        return {at: each.packed_from for at, each in enumerate(self.parameters) if each.packed_from}

    def label(self, index: int) -> str:
        name = self.parameters[index].name
        if self.inputs is None:
            return f"Argument {index}"
        return f"The {'input' if index < self.inputs else 'output'} {name!r}"


def in_c(extent: sizes.Extent) -> Extent:
    """tables.h defines the functions."""
    calls = {"//": "floordiv", "%": "floormod", "min": "smaller", "max": "larger"}
    operations = {sign: f"{name}({{}}, {{}})".format for sign, name in calls.items()}
    text = sizes.fold(extent, str, {**operations, "+": "{} + {}".format, "*": "{} * {}".format})
    return text.replace("+ -", "- ") if isinstance(text, str) else int(text)


def names_in(extent: Extent) -> set[str]:
    return set(_NAME.findall(extent)) if isinstance(extent, str) else set()


def substituted(extent: Extent, words: Mapping[str, str]) -> str:
    return _NAME.sub(lambda name: words[name[0]], extent) if isinstance(extent, str) else str(extent)


def range_text(name: str, span: Range) -> str:
    return f"{name}={span[0]}..{span[1]}" + f" in steps of {span[2]}" * (span[2] != 1)
