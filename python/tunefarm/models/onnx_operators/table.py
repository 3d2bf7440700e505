"""The table of converters, and how they read their operands.

A converter takes the operator's inputs in order, with None for one that is left out, and its attributes as
keywords in lower case. So an attribute that it does not know is refused, and one that later opsets made an
input needs no second form. It is also given those of `opset`, `outputs` (their number), `faults` and
`translator` that it names.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx

from tunefarm.ir.graph import Node, Unsupported
from tunefarm.ir.sizes import Extent, Size

F = TypeVar("F", bound=Callable[..., Any])
MICROSOFT = "com.microsoft."
TYPES = {"bool", "bfloat16", "float16", "float32", "float64"}
TYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


@dataclass(frozen=True)
class Converter:
    """One that `computes` is given float32 in place of 16-bit floats, and its results are rounded."""

    function: Callable[..., Any]
    computes: bool


CONVERTERS: dict[str, Converter] = {}


def converts(*names: str, computes: bool = True) -> Callable[[F], F]:
    def add(function: F) -> F:
        CONVERTERS.update(dict.fromkeys(names, Converter(function, computes)))
        return function

    return add


def moves(*names: str) -> Callable[[F], F]:
    return converts(*names, computes=False)


def filled(given: Sequence[Any], count: int) -> list[Any]:
    """With None for the inputs that are left out at the end."""
    return [*given, *[None] * (count - len(given))]


def known(value: Any, what: str) -> list[Any]:
    """The numbers of an attribute, or of an input that must not depend on the model's inputs."""
    if not isinstance(value, Node):
        return list(value) if isinstance(value, list | tuple) else [value]
    if value.data is None:
        raise Unsupported(f"its {what} would be known only at run time")
    return list(value.data.ravel().tolist())


def extents(value: Any, what: str = "shape") -> list[Extent]:
    return [each if isinstance(each, Size) else int(each) for each in known(value, what)]


def integers(value: Any, what: str) -> list[int]:
    found = extents(value, what)
    if ranged := [each for each in found if isinstance(each, Size)]:
        raise Unsupported(f"its {what} depends on {ranged[0]}, which must be one size and not a range")
    return [each for each in found if isinstance(each, int)]


def integer(value: Any, what: str) -> int:
    return integers(value, what)[0]


def type_name(code: int | str) -> str:
    code = onnx.TensorProto.DataType.Value(code) if isinstance(code, str) else code
    if (name := str(onnx.helper.tensor_dtype_to_np_dtype(code).name)) not in TYPES:
        raise Unsupported(f"it has the type {onnx.TensorProto.DataType.Name(code).lower()}")
    return name
