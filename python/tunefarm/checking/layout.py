"""Arguments as the user gave them, and the dense arrays of numbers that the checker works on.

A struct becomes an array for each field, an array that is passed twice counts once, and strides are dropped.
A Layout goes both ways, so the reference and the kernel meet the arguments as they were given.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import reduce, wraps
from typing import Any

import msgspec
import numpy as np

from tunefarm.checking.arguments import Argument, Blobs, Role
from tunefarm.checking.check import Array, as_array, dtype_name, numpy_dtype
from tunefarm.support.errors import InputError
from tunefarm.support.mistakes import mistake, place_of

Path = tuple[str, ...]


def as_arguments(values: object, function: object) -> list[Any]:
    """What an inputs function returned, as NumPy arrays and scalars."""
    place = place_of(function)
    if not isinstance(values, list | tuple):
        raise mistake(place, f"inputs must return a list of arguments, not {type(values).__name__}.")
    for index, value in enumerate(values):
        if problem := _refusal(value):
            raise mistake(place, f"Argument {index} {problem}")
    return [each if isinstance(each, np.ndarray) else np.asarray(each)[()] for each in values]


def _refusal(value: object) -> str:
    if not isinstance(value, np.ndarray | np.generic | int | float | complex):
        return f"is a {type(value).__name__}. inputs must give NumPy arrays of numbers, or numbers."
    dtype = np.asarray(value).dtype
    if dtype.names and not isinstance(value, np.ndarray):
        return "is a single struct. Pass it by pointer, as an array of one."
    for path in field_paths(dtype):
        own, field = field_of(np.empty(0, dtype), path).dtype, f"field {'.'.join(path)} of " * bool(path)
        if own.kind in "OSUMm":
            return f"has the {field}type {own}. inputs must give NumPy arrays of numbers, or numbers."
        if not own.isnative:
            return f"has the {field}type {own}, in a foreign byte order. Convert it with astype."
    if isinstance(value, np.ndarray) and value.size and any(step % value.itemsize for step in value.strides):
        return f"has strides of {list(value.strides)} bytes, which are no whole elements. Make it contiguous."
    return ""


def field_paths(dtype: np.dtype[Any]) -> Iterator[Path]:
    """A struct's fields that hold numbers, in order. Any other type has the empty path alone."""
    if not dtype.base.names:
        yield ()
    for name in dtype.base.names or ():
        yield from ((name, *rest) for rest in field_paths(dtype.base[name]))


def field_of(array: Array, path: Path) -> Array:
    return reduce(lambda outer, name: outer[name], path, array)


def strides_of(array: Array) -> tuple[int, ...]:
    """As Argument.strides has them."""
    return () if array.flags.c_contiguous else tuple(step // array.itemsize for step in array.strides)


def span(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """How many elements lie before a view's first one, and how many its memory has in all."""
    reach = [(extent - 1) * step for extent, step in zip(shape, strides, strict=True)]
    return -sum(min(each, 0) for each in reach), sum(map(abs, reach)) + 1


def strided(memory: Array, dtype: np.dtype[Any], shape: Sequence[int], strides: Sequence[int]) -> Array:
    """An array over the bytes of `memory`."""
    if not strides:
        return np.frombuffer(memory, dtype).reshape(shape)
    steps = [step * dtype.itemsize for step in strides]
    return np.ndarray(shape, dtype, memory.data, span(shape, strides)[0] * dtype.itemsize, steps)


def laid_out(array: Array, strides: Sequence[int]) -> Array:
    """A copy with these strides."""
    if not strides:
        return np.array(array, order="C")
    memory = np.zeros(span(array.shape, strides)[1] * array.itemsize, np.uint8)
    copy = strided(memory, array.dtype, array.shape, strides)
    copy[...] = array
    return copy


class Layout:
    """A `position` counts the arguments of a call, and an `index` the checker's arrays and numbers."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._given = [(each.dtype, each.shape, strides_of(np.asarray(each))) for each in values]
        self._aliases = _aliases(values)
        self._leaves = [
            (position, path)
            for position, value in enumerate(values)
            if position not in self._aliases
            for path in field_paths(value.dtype)
        ]
        self.is_plain = not self._aliases and not any(kind.names or steps for kind, _, steps in self._given)

    def flat(self, values: Sequence[Any]) -> list[Any]:
        return [
            np.array(field_of(values[position], path), order="C")
            if isinstance(values[position], np.ndarray)
            else values[position]
            for position, path in self._leaves
        ]

    def indices(self, positions: Sequence[int]) -> list[int]:
        owners = [self._aliases.get(position, position) for position in positions]
        return [index for owner in owners for index, (own, _) in enumerate(self._leaves) if own == owner]

    def given(self, flat: Sequence[Any]) -> list[Any]:
        """The inverse of `flat`. Arrays of a wider type stay so, but a struct keeps its own."""
        values: dict[int, Any] = {}
        for (position, path), value in zip(self._leaves, flat, strict=True):
            dtype, shape, _ = self._given[position]
            if path:
                if (
                    field := field_of(values.setdefault(position, np.zeros(shape, dtype)), path)
                ).dtype != value.dtype:
                    raise TypeError("A struct's fields have their own types.")
                field[...] = value
            else:
                values[position] = value
        values = {
            at: laid_out(each, self._given[at][2]) if self._given[at][2] else each
            for at, each in values.items()
        }
        return [values[self._aliases.get(position, position)] for position in range(len(self._given))]

    def reference(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, taking and giving the checker's arrays."""
        if self.is_plain:
            return function

        @wraps(function)
        def on_flat(*flat: Any) -> list[Any]:
            result = function(*self.given(flat))
            results = result if isinstance(result, list | tuple) else [result]
            return [
                field_of(each, path)
                for each in results
                for path in (field_paths(each.dtype) if isinstance(each, np.ndarray) else [()])
            ]

        return on_flat

    def gathered(self, flat: Sequence[Argument]) -> tuple[Argument, ...]:
        """A call's arguments, from the descriptions of the checker's. What a kernel returns comes last."""
        arguments = []
        for position, (dtype, shape, strides) in enumerate(self._given):
            own = [
                msgspec.structs.replace(flat[at], path=self._leaves[at][1]) for at in self.indices([position])
            ]
            outline: dict[str, Any] = {"dtype": dtype_name(dtype), "shape": shape, "strides": strides}
            if position in self._aliases:
                arguments.append(Argument(role="alias", same_as=self._aliases[position], **outline))
            elif dtype.names:
                role: Role = own[0].role if len({each.role for each in own}) == 1 else "inout"
                arguments.append(Argument(role=role, fields=tuple(own), **outline))
            else:
                arguments.append(msgspec.structs.replace(own[0], strides=strides))
        return (*arguments, *flat[len(self._leaves) :])


def flattened(arguments: Sequence[Argument]) -> list[Argument]:
    """The inverse of `Layout.gathered`."""
    return [part for each in arguments if each.role != "alias" for part in each.parts]


def values_of(arguments: Sequence[Argument], blobs: Blobs) -> list[Any]:
    """What a call is given, for arguments that all have their initial contents."""
    values: list[Any] = []
    for each in arguments:
        if not each.has_memory:
            values.append(
                values[each.same_as] if each.role == "alias" else numpy_dtype(each.dtype).type(each.scalar)
            )
            continue
        values.append(laid_out(np.zeros(each.shape, numpy_dtype(each.dtype)), each.strides))
        for part in each.parts:
            field_of(values[-1], part.path)[...] = as_array(blobs[part.initial or ""], part)
    return values


def _aliases(values: Sequence[Any]) -> dict[int, int]:
    """For each array that is passed again, its first position."""
    aliases: dict[int, int] = {}
    arrays = [(at, each) for at, each in enumerate(values) if isinstance(each, np.ndarray) and each.size]
    for (first, one), (second, other) in itertools.combinations(arrays, 2):
        if first in aliases or not np.may_share_memory(one, other):
            continue
        if one.__array_interface__ == other.__array_interface__:
            aliases[second] = first
        elif np.shares_memory(one, other):
            raise InputError(
                f"Arguments {first} and {second} overlap in part, which no kernel can be given. Pass one "
                "array twice, or one array and an offset, or copies."
            )
    return aliases
