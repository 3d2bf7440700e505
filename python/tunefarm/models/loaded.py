"""A compiled model as a callable on arrays. This needs only TVM's runtime, so it runs on a device too."""

import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tunefarm.checking.check import Array
from tunefarm.models.signature import NOTE, Signature
from tunefarm.support.errors import InputError, SetupError
from tunefarm.tvm_api.relax_machine import Machine, use_threads


class Model:
    """Call it with NumPy arrays, by name, in a dict or in order. It returns a list of arrays."""

    def __init__(self, loaded: Machine, signature: Signature) -> None:
        self._machine, self._signature, self._lock = loaded, signature, threading.Lock()
        self.inputs = {each.name: (each.dtype, each.shape) for each in signature.inputs}

    def __call__(self, /, *arrays: Any, **named: Any) -> list[Array]:
        if len(arrays) == 1 and isinstance(arrays[0], Mapping):
            named, arrays = {**arrays[0], **named}, ()
        ordered = self._signature.ordered(arrays, named)
        with self._lock:
            return self._machine.run(ordered)


def load_model(path: str | os.PathLike[str]) -> Model:
    """A library that tune_model() or `tunefarm tune --output` wrote."""
    if not os.path.isfile(path):
        raise InputError(f"There is no file {path}. Check the path.")
    try:
        loaded = _machine_of(Path(path).read_bytes())
    except (RuntimeError, AttributeError, ValueError) as error:
        raise InputError(f"{path} is not a compiled model for this machine: {str(error)[:300]}") from None
    if (note := loaded.note(NOTE)) is None:
        raise InputError(f"{path} does not name its inputs. Tune it again, or use TVM's VirtualMachine.")
    signature = msgspec.json.decode(note, type=Signature)
    if lacking := signature.lacking_features():
        raise SetupError(
            f"{path} needs a CPU with {', '.join(lacking)}. Tune it for this one, with --target."
        )
    use_threads(signature.threads)
    return Model(loaded, signature)


def _machine_of(library: bytes) -> Machine:
    """From a copy, since the loader would take a rewritten file for the one that it already has."""
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(library)
        file.flush()
        return Machine(file.name)


def arrays_of(returned: Any) -> list[Array]:
    """The outputs that TVM's own Python interface gives, in order, out of any tuples."""
    if hasattr(returned, "numpy"):
        return [returned.numpy()]
    if isinstance(returned, int | float):
        return [np.asarray(returned)]
    return [array for each in returned for array in arrays_of(each)]


def timed_callable(library: bytes | str) -> Callable[..., list[Array]]:
    """For the measuring routine. A device on this machine is given the library's path."""
    loaded = Machine(library) if isinstance(library, str) else _machine_of(library)
    return lambda *arrays: loaded.run(arrays)
