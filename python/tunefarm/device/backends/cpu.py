"""The CPU: each kernel runs in a fork of the supervisor, on the arena itself."""

import contextlib
import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from tunefarm.checking.arguments import Blobs
from tunefarm.device.arena import Arena
from tunefarm.device.backends.base import Backend, Probe
from tunefarm.device.callers import Caller, EvaluatorCaller, NativeCaller
from tunefarm.device.deployed import DeployedCaller
from tunefarm.device.forked import ForkedSubject
from tunefarm.device.linking import link_here
from tunefarm.device.python_caller import PythonCaller
from tunefarm.device.timer import native_timer
from tunefarm.device.watching import WatchingCaller
from tunefarm.protocol.requests import Program
from tunefarm.support.allocator import soil_fresh_memory
from tunefarm.support.errors import SetupError
from tunefarm.timing.subject import Subject, Timing
from tunefarm.tvm_api import runtime

FORMATS = ("so", "o", "tar", "py", "pickle")
PRELOADABLE = ("numpy", "scipy", "torch")  # Known to survive a fork once imported.
THREAD_VARIABLES = ("TVM_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
COMPILED_KERNEL_HEADROOM_BYTES = 2 << 30


@dataclass(frozen=True)
class CpuBackend(Backend):
    """`folder` takes the artifacts. With `echo`, candidates print to this process's standard error."""

    folder: Path
    echo: bool = False

    def subject(self, arena: Arena, program: Program, timing: Timing, blobs: Blobs) -> Subject:
        return self._forked(arena, program, timing, blobs, lambda load: load())

    def probe(self, arena: Arena, program: Program, timing: Timing, blobs: Blobs) -> Probe:
        def watched(load: Callable[[], Caller]) -> Caller:
            if not program.generated:
                # OpenMP takes every core once deployed, whatever the count that it was timed with.
                os.environ["OMP_NUM_THREADS"] = str(max(arena.problem.threads, 2))
                soil_fresh_memory()
            return WatchingCaller(load(), arena)

        return self._forked(arena, program, timing, blobs, watched)

    def deployed(self, arena: Arena, program: Program, timing: Timing, blobs: Blobs) -> Subject | None:
        if not self.moves_arguments(program):
            return None
        return self._forked(
            arena, program, timing, blobs, lambda load: DeployedCaller(load(), arena, program.is_python)
        )

    def moves_arguments(self, program: Program) -> bool:
        return program.is_python or native_timer() is not None

    def load(self, path: Path, program: Program, arena: Arena, cold: bool) -> Caller:
        if program.is_python:
            return PythonCaller(path, program, arena, cold)
        library = runtime.load_module(path if program.format == "so" else link_here(path))
        if native_timer():
            return NativeCaller(library[program.entry], arena, cold, runtime.cpu())
        return EvaluatorCaller(library, program.entry, arena, runtime.cpu(), sweep=cold)

    def _forked(
        self,
        arena: Arena,
        program: Program,
        timing: Timing,
        blobs: Blobs,
        in_child: Callable[[Callable[[], Caller]], Caller],
    ) -> ForkedSubject:
        if program.format not in FORMATS:
            raise SetupError(f"The device loads {', '.join(FORMATS)} artifacts, not {program.format!r}.")
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(arena.problem.threads)))
        os.environ["TVM_BIND_THREADS"] = "0"  # Its pool would bind to absolute cores, ignoring the lease.
        for module in set(program.preload).intersection(PRELOADABLE):
            with contextlib.suppress(ImportError):  # The candidate will report it.
                importlib.import_module(module)
        artifact = blobs[program.blob]

        def load() -> Caller:
            path = self.folder / f"{os.getpid()}.{program.format}"
            path.write_bytes(artifact)
            return self.load(path, program, arena, timing.cold)

        spare = psutil.virtual_memory().available // 2
        if not program.is_python:
            spare = min(spare, COMPILED_KERNEL_HEADROOM_BYTES + 8 * arena.size) + 3 * arena.size
        limit = timing.memory_limit_bytes or spare + arena.size
        return ForkedSubject(
            lambda: in_child(load), arena, timing, limit, self.echo, program.generated, program.is_python
        )
