"""Answering a Read request. Each meter gets a process of its own."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from tunefarm.checking.arguments import Blobs
from tunefarm.device.backends.interpreter import InterpreterBackend
from tunefarm.device.compiled_code import order_for
from tunefarm.device.meters.instructions import count_instructions, find_valgrind
from tunefarm.device.meters.process import MEMORY_VARIABLES
from tunefarm.pool import Scratch
from tunefarm.protocol.requests import Read

_COMPILER_CACHES = ("CUDA_CACHE_PATH", "NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_GUEST_NAMES = {"description": "describe", "memory": "peak_memory_bytes", "compile": "compile_seconds"}


def take_reading(request: Read, blobs: Blobs, interpreter: InterpreterBackend) -> Any:
    """Plain data. Raises CandidateFailure if the program fails."""
    meter, program, threads = request.meter, request.program, request.problem.threads
    if meter == "valgrind":
        return find_valgrind()
    with Scratch() as scratch:
        if program.format == "code":
            order = msgspec.msgpack.decode(blobs[program.blob])
        else:
            order = order_for(request.problem, program, blobs, scratch.path)
        if meter == "environment":
            return replace(interpreter.environment(order, threads), cores=None).probe()
        if meter == "instructions":
            return count_instructions(order, interpreter.environment(order, 1), request.timing.timeout)
        empty_caches = {name: str(scratch.path / name) for name in _COMPILER_CACHES}
        variables = {"memory": MEMORY_VARIABLES, "compile": empty_caches}.get(meter, {})
        with contextlib.closing(interpreter.process(order, threads, request.timing, variables)) as process:
            if meter == "script":
                process.read("save_script", path := str(scratch.path / "model.pt"))
                return Path(path).read_bytes()
            if meter in ("outputs", "operators"):
                process.prepare()
            return process.outputs() if meter == "outputs" else process.read(_GUEST_NAMES.get(meter, meter))
