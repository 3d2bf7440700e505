"""What a model takes, as its library records it."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from tunefarm.checking.check import Array, numpy_dtype
from tunefarm.support import cpu
from tunefarm.support.errors import InputError, unknown_name

NOTE = "tunefarm_signature"  # The library's function that returns a Signature as JSON.


class Input(msgspec.Struct, frozen=True):
    name: str
    dtype: str
    shape: tuple[int, ...]

    def checked(self, given: Any) -> Array:
        is_number = type(given) in (bool, int, float) and np.can_cast(
            type(given), numpy_dtype(self.dtype), "same_kind"
        )
        array = np.asarray(given, numpy_dtype(self.dtype) if is_number else None)
        if array.dtype != numpy_dtype(self.dtype):
            raise InputError(
                f"The input {self.name!r} takes {self.dtype}, not {array.dtype}. Convert it with astype."
            )
        if array.shape != self.shape:
            raise InputError(
                f"The input {self.name!r} takes the shape {self.shape}, not {array.shape}. "
                "A model is compiled for one size: pad the input, or tune the model for this one."
            )
        return array


class Signature(msgspec.Struct, frozen=True):
    inputs: tuple[Input, ...]
    threads: int = 1
    cpu_features: tuple[str, ...] = ()

    def lacking_features(self) -> list[str]:
        return sorted(set(self.cpu_features).difference(cpu.here()))

    def ordered(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> list[Array]:
        """The arguments of a call, checked and in the model's order."""
        names = [each.name for each in self.inputs]
        if len(arrays) > len(names):
            raise InputError(f"The model's inputs are {', '.join(names)}, but {len(arrays)} were given.")
        given = dict(zip(names, arrays, strict=False))
        for name in named:
            if name in given:
                raise InputError(f"The input {name!r} was given twice.")
            if name not in names:
                raise unknown_name("input", name, names)
        given.update(named)
        if missing := [name for name in names if name not in given]:
            raise InputError(
                f"These inputs of the model are missing: {', '.join(missing)}. Give each by name."
            )
        return [each.checked(given[each.name]) for each in self.inputs]
