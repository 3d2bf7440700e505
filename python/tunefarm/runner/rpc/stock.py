"""The measuring routine, driven from the host for a device that runs a stock server. Runs in a worker."""

import contextlib
import io
import itertools
import os
import tarfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tunefarm.checking.arguments import Blobs
from tunefarm.checking.check import wrong_after_timing
from tunefarm.device.arena import GUARD_BYTES, Arena, Buffer, as_tensor
from tunefarm.device.backends.base import Backend, Probe
from tunefarm.device.callers import LINE_FLUSHES
from tunefarm.device.handler import RequestHandler
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.pool import Scratch
from tunefarm.pool.stateful import EnvironmentInfo
from tunefarm.protocol.requests import (
    Call,
    Check,
    Control,
    Description,
    Measure,
    Measured,
    Problem,
    Program,
    Read,
    Reading,
    Reply,
    Work,
)
from tunefarm.records.failures import CandidateFailure, timed_out
from tunefarm.records.lines import fingerprint
from tunefarm.records.status import Cause, MeasureErrorNo, Stage
from tunefarm.runner.rpc.failures import DeviceLost, StockSessionEnded, last_line
from tunefarm.runner.rpc.stock_harness import HarnessProbe, harness_source
from tunefarm.support import machine
from tunefarm.support.errors import SetupError
from tunefarm.support.surroundings import MachineFault
from tunefarm.support.tools import CompileError, run_tool
from tunefarm.timing.subject import Timing
from tunefarm.tvm_api import rpc, runtime

T = TypeVar("T")
PARTIAL_FLUSH = "stock flush, which leaves the first argument in the cache"
_GPU_DOUBT = (
    "A stock server cannot show a GPU kernel's writes before the start of an array. "
    "Run `tunefarm device` there for the whole check."
)
_LONG_CALL_SECONDS = 0.5  # Beside this, the network's share of a call timed from the host is negligible.


class _Expired(Exception):
    """The server ended the session at its time limit, by the fault of the candidate."""


class StockDevice(RequestHandler, Backend):
    """Answers the requests that our own device server does, with the functions that any server has."""

    def __init__(self, remote: rpc.Remote, address: str, expires: float) -> None:
        self.remote, self.address, self.expires = remote, address, expires
        super().__init__(address, moves_arguments=False)
        self.suspect: Program | None = None
        self.inputs_are_pristine = False
        self._names = itertools.count()
        self._memory: dict[Buffer, Any] = {}
        self._problem: Problem | None = None
        self._checking: Problem | None = None
        self._harness: Any = None
        if not remote.has_stock_functions():
            raise SetupError(
                f"The server at {address} does not act like TVM {machine.package_version('apache-tvm')}. "
                "Install the same release on host and device."
            )

    def load_remotely(self, data: bytes, suffix: str) -> tuple[Any, str]:
        """The module, and the name of the library that the server has loaded it from."""
        name = f"tunefarm-{id(self):x}-{next(self._names)}.{suffix}"
        return self.remote.load_module(name, data), name if suffix == "so" else f"{name}.so"

    def _compiled_remotely(self, source: bytes) -> Any:
        """None if the server has no compiler."""
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
            member = tarfile.TarInfo("tunefarm.c")
            member.size = len(source)
            tar.addfile(member, io.BytesIO(source))
        return self._loaded_if_possible(archive.getvalue(), "tar")

    def _compiled_here(self, source: bytes, architecture: str) -> Any:
        """None unless this host has a compiler whose code the server can load."""
        tools = Toolchain("ndk" if os.environ.get("TVM_NDK_CC") else "default")
        with contextlib.suppress(SetupError, CompileError), Scratch() as scratch:
            if compiler := tools.compiler({"mtriple": architecture}):
                (scratch.path / "own.c").write_bytes(source)
                run_tool(compiler, "-shared", "-fPIC", "-o", "own.so", "own.c", cwd=scratch.path)
                return self._loaded_if_possible((scratch.path / "own.so").read_bytes(), "so")
        return None

    def _loaded_if_possible(self, data: bytes, suffix: str) -> Any:
        try:
            return self.load_remotely(data, suffix)[0]
        except Exception:
            self.remote.path_of("")  # Raises if the session itself has gone.
            return None

    def moves_arguments(self, program: Program) -> bool:
        if not (self._checking and self._checking.device_type == "cpu"):
            return False
        if self._harness is None:
            source = harness_source()
            self._harness = self._compiled_remotely(source)
            if self._harness is None:
                self._harness = self._compiled_here(source, self._checking.machine)
        return self._harness is not None

    def seek_races(self, arena: Arena, program: Program, timing: Timing, blobs: Blobs) -> str:
        return "" if arena.problem.device_type == "cpu" else _GPU_DOUBT

    def memory(self, buffer: Buffer, device_type: str) -> Any:
        """The buffer's bytes on the device, then a guard. Kernels refuse the offset that one before needs."""
        if buffer not in self._memory:
            self._memory[buffer] = runtime.allocate(
                buffer.size + GUARD_BYTES, self.remote.device(device_type)
            )
            self.inputs_are_pristine = False
        return self._memory[buffer]

    def backend(self, problem: Problem, program: Program) -> Backend:
        return self

    def read(self, request: Read) -> Reply:
        if request.meter != "environment":
            raise SetupError(
                f"The stock server at {self.address} only times compiled kernels, and cannot read "
                f"{request.meter!r}. Run `tunefarm device` there."
            )
        return Reading(value=EnvironmentInfo("", "", {}, (), self.describe().fingerprint))

    def try_surroundings(self, request: Control, arena: Arena) -> None:
        try:
            self.remote.upload("tunefarm-control", bytes(request.artifact_bytes))
        except Exception as error:
            self.remote.path_of("")  # Raises if the session itself has gone.
            raise MachineFault(f"{last_line(error)}. Check the server's temporary folder.") from None

    def perform(self, request: Work) -> Reply:
        self.suspect = request.program if isinstance(request, Measure | Check | Call) else None
        self._checking = request.problem if isinstance(request, Check) else None
        try:
            reply = super().perform(request)
        except _Expired:
            return Measured(result=timed_out(request.timing.timeout).result())
        time.sleep(request.timing.cooldown_interval)
        return reply

    def subject(self, arena: Arena, program: Program, timing: Timing, blobs: Blobs) -> "StockSubject":
        if program.format not in ("so", "o", "tar"):
            kernel = "A PythonKernel" if arena.problem.device_type == "cpu" else "An OpenCL kernel"
            kernel = "A CommandKernel" if arena.problem.command else kernel
            raise SetupError(f"{kernel} needs `tunefarm device`, and {self.address} runs a stock server.")
        if program.packed:
            raise SetupError(
                f"A kernel with constants= needs `tunefarm device`, and {self.address} runs a stock server."
            )
        if arena.problem != self._problem:
            self._problem, self._memory = arena.problem, {}
        return StockSubject(self, arena, program, timing)

    def probe(self, arena: Arena, program: Program, timing: Timing, blobs: Blobs) -> Probe:
        subject = self.subject(arena, program, timing, blobs)
        if not self.moves_arguments(program):
            return StockProbe(subject, lambda: self._forget(arena))
        path, device = self.remote.path_of(subject.load()), self.remote.device("cpu")
        return HarnessProbe(
            self._harness, device, subject.of_our_own, arena, path, program.entry, timing.timeout
        )

    def _forget(self, arena: Arena) -> None:
        for buffer in arena.buffers.values():
            self._memory.pop(buffer, None)

    def describe(self, device_type: str = "cpu") -> Description:
        """What the device's own compiler can find out. With none, as on a phone, the fields stay empty."""
        output = "".join(f"\\{byte:03o}" for byte in self.remote.path_of("tunefarm-cpu.txt").encode())
        source = (
            f'#define OUTPUT "{output}"\n'.encode() + Path(__file__).with_name("stock_probe.c").read_bytes()
        )
        try:
            self._compiled_remotely(source)
            text = self.remote.download("tunefarm-cpu.txt")
        except Exception:
            self.remote.path_of("")  # Raises if the session itself has gone.
            text = b""
        lines = (line.partition(":") for line in text.decode(errors="replace").split("\n\n")[0].splitlines())
        facts = {name.strip(): value.strip() for name, _, value in lines}
        kind, cpu = machine.architecture(facts.get("machine", "")), facts.get("model name", "")
        features = tuple(sorted((facts.get("flags") or facts.get("Features", "")).split()))
        return Description(
            host=self.address,
            machine=kind,
            cpu=cpu,
            cpu_features=features,
            cores=(),
            tvm="",
            fingerprint=fingerprint("stock", kind, cpu, features),
        )


class StockSubject:
    """A candidate in the server's session process. Its arguments are checked in a copy on the host."""

    interpreted = False

    def __init__(self, device: StockDevice, arena: Arena, program: Program, timing: Timing) -> None:
        self.flush: str | None = None
        self._device, self._arena, self._program, self._timing = device, arena, program, timing
        self._type = arena.problem.device_type
        self.predictable, self.checked = program.generated and self._type == "cpu", arena.problem.checked
        self._stage = Stage.LOAD
        self._module: Any = None
        self._arguments: list[Any] = []
        self._flush_bytes, self._preparation = 0, ""

    def start(self, cutoff_seconds: float | None) -> float:
        """A stock server cannot stop a call and live, so there is no cut-off."""
        device = self._device
        self._arena.reset()
        seconds = self.call(send_inputs=False)
        self._arena.verify()
        device.inputs_are_pristine = True
        return seconds if seconds > _LONG_CALL_SECONDS else self.sample(1, warm_up=True)

    def load(self) -> str:
        """Gives the library's name on the device. Each is new, and so has no state from earlier calls."""
        data, suffix = self._device.blobs[self._program.blob], self._program.format
        self._module, name = self._guarded(lambda: self._device.load_remotely(data, suffix))
        return name

    def of_our_own(self, action: Callable[[], T]) -> T:
        """Runs a remote call whose failure is not the kernel's."""
        try:
            return self._guarded(action)
        except CandidateFailure as failure:
            raise MachineFault(f"The deep check cannot run on {self._device.address}: {failure}") from None

    def call(self, send_inputs: bool) -> float:
        """Sends the arena over, calls once, and brings the arena back."""
        device = self._device
        memory = {index: device.memory(buffer, self._type) for index, buffer in self._arena.buffers.items()}
        self._memory = memory  # The device forgets it once a rival with other arguments starts.
        views = {
            at: runtime.view(memory[at], *as_tensor(each.argument))
            for at, each in self._arena.buffers.items()
        }
        self._arguments = self._arena.passed(views)
        if self._timing.cold:
            self._choose_flush()
        host = {
            index: runtime.as_tensor(each.guarded[GUARD_BYTES:])
            for index, each in self._arena.buffers.items()
        }
        for index, buffer in self._arena.buffers.items():
            if send_inputs or not (device.inputs_are_pristine and buffer.argument.role == "input"):
                runtime.copy(host[index], memory[index])
        device.inputs_are_pristine = False
        if self._module is None:
            self.load()
        function = self._guarded(lambda: self._module.get_function(self._program.entry))
        self._stage = Stage.RUN
        began = time.perf_counter()
        self._guarded(lambda: function(*self._arguments))
        seconds = time.perf_counter() - began
        for index in host:
            self._guarded(partial(runtime.copy, memory[index], host[index]))
        return seconds

    def sample(self, calls: int, warm_up: bool) -> float:
        call = (
            self._module,
            self._program.entry,
            self._device.remote.device(self._type),
            self._arguments,
            calls,
        )
        return self._guarded(
            lambda: runtime.mean_seconds(*call, flush_bytes=self._flush_bytes, before_call=self._preparation)
        )

    def check_again(self) -> None:
        if self._arena.problem.has_answers:
            self._arena.reset()
            self.call(send_inputs=True)
            try:
                self._arena.verify()
            except CandidateFailure as failure:
                raise wrong_after_timing(failure) from None
            self._device.inputs_are_pristine = True

    def close(self) -> None:
        self._module, self._arguments = None, []

    def _choose_flush(self) -> None:
        problem = self._arena.problem
        if self._type != "cpu":
            self._flush_bytes = self._device.remote.l2_bytes(self._type)
            self.flush = "L2 overwrite"
            return
        rest = problem.arguments[1:]
        if (
            not rest
            or any(each.role == "scalar" for each in rest)
            or problem.machine not in ("", *LINE_FLUSHES)
        ):
            raise SetupError(
                f"The stock server at {self._device.address} cannot flush this kernel's data: it evicts "
                "only arguments after the first, all of which must be tensors, on x86-64 or AArch64. "
                "Run `tunefarm device` there, or time warm."
            )
        self._preparation, self.flush = rpc.FLUSH_ALL_BUT_FIRST, PARTIAL_FLUSH

    def _guarded(self, action: Callable[[], T]) -> T:
        """Runs a remote call, and sorts its failure: the kernel's error, a timeout, or a lost session."""
        device, began = self._device, time.monotonic()
        try:
            return action()
        except Exception as error:
            reason = last_line(error)
        running = self._stage is Stage.RUN
        suspected = running and self._program == device.suspect
        if time.monotonic() > device.expires - 0.5:
            if suspected and time.monotonic() - began >= self._timing.timeout:
                raise _Expired
            raise DeviceLost("its session ran out of time")
        try:
            device.remote.path_of("")
        except Exception:
            raise (StockSessionEnded if suspected else DeviceLost)(reason) from None
        error_no = MeasureErrorNo.RUNTIME_DEVICE if running else MeasureErrorNo.COMPILE_DEVICE
        raise CandidateFailure(error_no, self._stage, Cause.EXCEPTION, reason)


class StockProbe:
    """Calls without the harness, in the server's own process, which shows neither threads nor pages."""

    def __init__(self, subject: StockSubject, release: Callable[[], None]) -> None:
        self._subject, self._release = subject, release

    def call(self) -> float:
        return self._subject.call(send_inputs=True)

    def sample(self, calls: int, warm_up: bool) -> float:
        return self._subject.sample(calls, warm_up)

    def ask(self, method: str, *arguments: Any) -> None:
        pass

    def close(self) -> None:
        self._subject.close()
        self._release()
