"""Model libraries of version 1, which hold a program for TVM's virtual machine and have no entry point."""

import os
import tempfile
import threading
import weakref
from pathlib import Path

import msgspec

from tunefarm.checking.check import Array
from tunefarm.models.signature import Input
from tunefarm.shipping.loading import open_library, unload
from tunefarm.support import cpu
from tunefarm.support.errors import InputError, TunefarmError
from tunefarm.tvm_api import runtime
from tunefarm.tvm_api.relax_machine import Machine, use_threads


class _Note(msgspec.Struct):
    """What the library's function tunefarm_signature returns, as JSON."""

    inputs: tuple[Input, ...]
    threads: int = 1
    cpu_features: tuple[str, ...] = ()


class StoredModel:
    """Each call has a machine to itself, and they share the weights."""

    def __init__(self, path: Path) -> None:
        runtime.load()
        library, descriptor = open_library(path)
        weakref.finalize(self, unload, library._handle, descriptor).atexit = False
        try:
            with tempfile.TemporaryDirectory() as folder:  # TVM goes by a file's suffix.
                os.symlink(library._name, link := f"{folder}/model.so")
                self._machine = Machine(link)
        except (RuntimeError, AttributeError, ValueError):
            raise InputError(
                f"{path} is not a compiled model. Write one with tunefarm tune --output."
            ) from None
        if (note := self._machine.note("tunefarm_signature")) is None:
            raise InputError(f"{path} does not name its inputs. Tune it again, or use TVM's VirtualMachine.")
        self._note = msgspec.json.decode(note, type=_Note)
        if lacking := sorted(set(self._note.cpu_features).difference(cpu.here())):
            raise InputError(f"{path} needs a CPU with {', '.join(lacking)}. Tune it again, with --portable.")
        use_threads(self._note.threads)
        self.inputs = {each.name: (each.dtype, each.shape) for each in self._note.inputs}

    def run(self, arrays: list[Array]) -> list[Array]:
        checked = [each.checked(array) for each, array in zip(self._note.inputs, arrays, strict=True)]
        if self._note.threads > 1 and _pools.setdefault(threading.get_ident(), os.getpid()) != os.getpid():
            raise TunefarmError(
                "This library's threads were lost in a fork. Tune the model again to mend that."
            )
        return self._machine.run(checked)


_pools: dict[int, int] = {}  # TVM has a pool for each thread that calls. This is the process that started it.
