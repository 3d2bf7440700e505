"""A compiled model as a callable on arrays. This loads no TVM, except for a library of version 1."""

import ctypes
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tunefarm.checking.check import Array
from tunefarm.models.signature import as_input, in_order
from tunefarm.shipping.files import mentions
from tunefarm.shipping.interface import Extent
from tunefarm.shipping.loading import Library, aligned, open_library
from tunefarm.support.errors import InputError

Tensors = Mapping[str, tuple[str, tuple[Extent, ...]]]


class Model:
    """Call it with arrays, by name, in a dict or in order. It returns a list of new NumPy arrays.

    `inputs` and `outputs` give each one's type and shape, and `sizes` the range of each name in those shapes.
    """

    def __init__(
        self,
        run: Callable[[list[Array]], list[Array]],
        inputs: Tensors,
        outputs: Tensors,
        sizes: dict[str, range],
    ) -> None:
        self._run, self.inputs, self.outputs, self.sizes = run, inputs, outputs, sizes
        self._names, self._dtypes = list(inputs), [dtype for dtype, _ in inputs.values()]

    def __call__(self, /, *arrays: Any, **named: Any) -> list[Array]:
        if len(arrays) == 1 and isinstance(arrays[0], Mapping):
            named, arrays = {**arrays[0], **named}, ()
        return self._run(list(map(as_input, in_order(self._names, arrays, named), self._dtypes)))


class ModelLibrary(Library):
    def run(self, inputs: Sequence[Array]) -> list[Array]:
        arrays, sizes, shapes = self.accepted(inputs)
        outputs = list(map(aligned, shapes[len(inputs) :], self.dtypes[len(inputs) :]))
        self.call(sizes, arrays + outputs)
        return outputs

    def seconds_by_part(self, inputs: Sequence[Array], parts: int) -> list[float]:
        """Of one call. No other thread may be calling."""
        self.library.tunefarm_profile(seconds := (ctypes.c_double * parts)())
        try:
            self.run(inputs)
        finally:
            self.library.tunefarm_profile(None)
        return list(seconds)


def load_model(path: str | os.PathLike[str]) -> Model:
    """A library that tune_model() or `tunefarm tune --output` wrote."""
    if not os.path.isfile(path):
        raise InputError(f"There is no file {path}. Check the path.")
    if not mentions(Path(path), b"tunefarm_interface"):
        from tunefarm.models.version_1 import StoredModel

        stored = StoredModel(Path(path))
        return Model(stored.run, stored.inputs, {}, {})
    # From a copy, since writing over a loaded library would end the process.
    library = ModelLibrary(*open_library(Path(path)))
    if (count := library.interface.inputs) is None:
        raise InputError(f"{path} is a kernel, not a model. Load it with load_best, or with TVM.")
    tensors = [(each.name, (each.dtype, each.extents)) for each in library.interface.parameters]
    sizes = {
        name: range(least, most + 1, step) for name, (least, most, step) in library.interface.sizes.items()
    }
    return Model(library.run, dict(tensors[:count]), dict(tensors[count:]), sizes)


def timed_callable(library: bytes | str) -> Callable[..., list[Array]]:
    """A device on this machine is given the library's path."""
    if isinstance(library, str):
        return load_model(library)
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(library)
        return load_model(file.name)
