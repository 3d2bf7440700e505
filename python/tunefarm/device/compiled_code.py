"""A built kernel in a stateful worker, for the meters that a runner does not read."""

from pathlib import Path
from typing import Any

import msgspec

from tunefarm.checking.arguments import Blobs
from tunefarm.device.arena import Arena
from tunefarm.device.backends.kinds import make_backends
from tunefarm.device.timer import native_timer
from tunefarm.guest.code import Code
from tunefarm.protocol.requests import Problem, Program
from tunefarm.tvm_api import runtime


def order_for(problem: Problem, program: Program, blobs: Blobs, folder: Path) -> dict[str, Any]:
    """Leaves the job in `folder`, where a CompiledCode will find it."""
    (folder / f"kernel.{program.format}").write_bytes(blobs[program.blob])
    data = {name: blobs[name] for name in (problem.blobs | program.blobs) - {program.blob}}
    (folder / "job.msgpack").write_bytes(msgspec.msgpack.encode((problem, program, data)))
    return {"kind": "compiled", "class": (__name__, CompiledCode.__name__), "folder": str(folder)}


class CompiledCode(Code):
    def __init__(self, order: dict[str, Any]) -> None:
        runtime.load()
        self._folder = Path(order["folder"])
        self._problem, self._program, self._blobs = msgspec.msgpack.decode(
            (self._folder / "job.msgpack").read_bytes(), type=tuple[Problem, Program, dict[str, bytes]]
        )
        if self._problem.device_type == "cpu":
            native_timer()  # Its first use builds it, and that memory would be counted as the kernel's.

    def set_up(self) -> None:
        self._arena = Arena.allocate(self._problem, self._blobs).for_program(self._program, self._blobs)
        self._arena.reset()
        artifact = self._folder / f"kernel.{self._program.format}"
        backend = make_backends(self._folder)[self._problem.device_type]
        self._caller = backend.load(artifact, self._program, self._arena, False)

    def first_call(self) -> float:
        return self._caller.first_call()

    def time_calls(self, calls: int, function: Any = None) -> float:
        return self._caller.time_calls(calls)

    def outputs(self) -> list[Any]:
        written = ("output", "inout")
        buffers = (each for each in self._arena.buffers.values() if each.index not in self._arena.packed)
        return [each.array for each in buffers if each.argument.role in written]
