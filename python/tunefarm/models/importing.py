"""From a source to a Relax module of fixed shapes, with the framework that can vouch for its answers."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefarm.checking.check import Array
from tunefarm.models.sources import Source
from tunefarm.tvm_api import relax_import


@dataclass(frozen=True)
class Imported:
    module: Any
    names: Sequence[str] = ()  # Of the inputs, where TVM changes them.
    framework: str = ""
    reference: Callable[[], Callable[..., list[Array]]] | None = None  # Opens the model in the framework.
    examples: list[list[Array]] = field(default_factory=list)


def imported(source: Source) -> Imported:
    if source.kind == "onnx":
        from tunefarm.models import onnx_reading

        return Imported(*onnx_reading.read(source))
    if source.kind == "torch":
        from tunefarm.models import torch_reading

        return Imported(*torch_reading.read(source))
    return Imported(relax_import.with_sizes(pickle.loads(Path(source.path).read_bytes()), source.sizes))
