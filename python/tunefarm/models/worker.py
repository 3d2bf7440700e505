"""Runs the steps that load TVM in workers."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from tunefarm.checking.check import Array, as_array
from tunefarm.kernels.spec import COMPILER_PRELOAD, WORKER_ENVIRONMENT
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.models.parts import Case, Network, Part
from tunefarm.models.sources import Source
from tunefarm.pool import TaskTimeout, Worker, WorkerDied
from tunefarm.protocol.job import Job
from tunefarm.protocol.requests import Repacking
from tunefarm.records.lines import digest
from tunefarm.records.results import Config
from tunefarm.support.closing import Closable
from tunefarm.support.errors import InputError, TunefarmError
from tunefarm.tvm_api.targets import Target

COMPILE_TIMEOUT_SECONDS = 1800.0
_held: list[Any] = []  # In the worker: its ModelCompiler.


class CompilerProcess(Closable):
    """A ModelCompiler in a worker, which keeps the weights for the whole run."""

    def __init__(self, toolchain: Toolchain, folder: Path) -> None:
        self._worker = Worker(preload=COMPILER_PRELOAD, env=WORKER_ENVIRONMENT)
        self._toolchain, self._folder = toolchain, folder

    def load(self, source: Source, target: Target, name: str = "model") -> Network:
        network: Network = self._call("load", source, target, name, self._toolchain, self._folder)
        return network

    def compile(self, part: Part, level: int = 0) -> None:
        self._call("compile", part.name, level)

    def build(self, choices: Mapping[str, Config], path: Path, levels: Sequence[int] = (0,)) -> Path:
        self._call("build", choices, path, levels)
        return path

    def failure(self, library: Path, choices: Mapping[str, Config], levels: Sequence[int] = (0,)) -> str:
        return str(self._call("failure", library, choices, levels))

    def cases(
        self, library: Path, choices: Mapping[str, Config], levels: Sequence[int] = (0,)
    ) -> list[tuple[Path, list[Case]]]:
        return list(self._call("cases", library, choices, levels))

    def packed(self, part: Part, config: Config, arrays: Mapping[int, Array]) -> dict[int, Array]:
        packed: dict[int, Array] = self._call("packed", part.name, config, arrays)
        return packed

    def with_packed_constants(self, part: Part, config: Config, job: Job) -> Job:
        """A task's job, with its constants as the model would hold them."""
        arguments = {position: job.problem.arguments[position] for position in part.constants}
        arrays = {n: as_array(job.blobs[each.initial], each) for n, each in arguments.items() if each.initial}
        blobs, repackings, layouts = dict(job.blobs), [], []
        for position, packed in self.packed(part, config, arrays).items():
            data = packed.tobytes()
            blobs[name := digest(data)] = data
            repackings.append(
                Repacking(index=position, shape=packed.shape, dtype=packed.dtype.name, blob=name)
            )
            layouts.append(_Packing(position, packed.shape, self, part, config))
        program = msgspec.structs.replace(job.program, repackings=tuple(repackings))
        return dataclasses.replace(job, program=program, blobs=blobs, layouts=tuple(layouts))

    def close(self) -> None:
        self._worker.close()

    def _call(self, step: str, *arguments: Any) -> Any:
        try:
            return self._worker.call(_step, step, *arguments, timeout=COMPILE_TIMEOUT_SECONDS)
        except TaskTimeout:
            raise InputError(
                f"The model was still compiling after {COMPILE_TIMEOUT_SECONDS:g} s. Tune it in pieces."
            ) from None
        except WorkerDied as error:
            raise TunefarmError(f"The model ended the process that was compiling it. {error}") from None


@dataclasses.dataclass(frozen=True)
class _Packing:
    index: int
    shape: tuple[int, ...]
    compiler: CompilerProcess
    part: Part
    config: Config

    def repack(self, array: Array) -> Array:
        return self.compiler.packed(self.part, self.config, {self.index: array})[self.index]


def _step(step: str, *arguments: Any) -> Any:
    from tunefarm.models.compiling import ModelCompiler

    if step == "load":
        _held[:] = [ModelCompiler(*arguments)]
    try:
        return _held[0].network() if step == "load" else getattr(_held[0], step)(*arguments)
    finally:
        _held[0].release()  # Other processes load the weights next.
