"""What a model takes, and the arguments of a call put in that order."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from tunefarm.checking.check import Array, numpy_dtype
from tunefarm.support.errors import InputError, unknown_name


class Input(msgspec.Struct, frozen=True):
    """At one size."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    def checked(self, given: Any) -> Array:
        array = as_input(given, self.dtype)
        if array.dtype != numpy_dtype(self.dtype):
            raise InputError(
                f"The input {self.name!r} takes {self.dtype}, not {array.dtype}. Convert it with astype."
            )
        if array.shape != self.shape:
            raise InputError(
                f"The input {self.name!r} takes the shape {self.shape}, not {array.shape}. "
                "Pad the input, or tune the model for a range of sizes."
            )
        return array


def as_input(given: Any, dtype: str) -> Array:
    """Another library's tensor is shared, not copied. A Python number takes the input's type."""
    if type(given) is np.ndarray:
        return given
    if type(given) in (bool, int, float) and np.can_cast(type(given), numpy_dtype(dtype), "same_kind"):
        return np.asarray(given, numpy_dtype(dtype))
    if isinstance(given, np.ndarray) or not hasattr(given, "__dlpack__"):
        return np.asarray(given)
    if hasattr(given, "detach"):  # PyTorch shares none that needs gradients, and NumPy takes no bfloat16.
        given = given.detach()
        if str(given.dtype) == "torch.bfloat16":
            return np.asarray(given.float(), numpy_dtype("bfloat16"))
    try:
        return np.from_dlpack(given)
    except (BufferError, RuntimeError) as error:
        raise InputError(
            f"Cannot read a {type(given).__name__} ({error}). Pass an array on the CPU."
        ) from None


def in_order(names: Sequence[str], arrays: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """The arguments of a call, one for each of `names`."""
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
        raise InputError(f"These inputs of the model are missing: {', '.join(missing)}. Give each by name.")
    return [given[name] for name in names]
