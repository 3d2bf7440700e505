"""Counting the instructions of the measured calls, and nothing else, under valgrind's callgrind."""

import re
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tunefarm.device.meters import callgrind
from tunefarm.device.meters.process import MeteredProcess, Order
from tunefarm.pool import Environment, Scratch
from tunefarm.protocol.requests import COUNTING_SLOWDOWN
from tunefarm.records.failures import CandidateFailure
from tunefarm.support.errors import SetupError
from tunefarm.support.tools import CompileError, host_compiler, run_tool

_MANY_INSTRUCTIONS = 5_000_000  # Beside these, one call's noise is nothing.
_SHORT_CALLS = 32
_UNHANDLED = re.compile(r"unhandled instruction(?: bytes:)? (0x\w+)")


def find_valgrind() -> str:
    found = shutil.which("valgrind")
    if found is None:
        raise SetupError(
            "Counting instructions needs valgrind, which is not on PATH. Install it (apt install valgrind)."
        )
    return found


def countable_cpu(features: Sequence[str]) -> str | None:
    """The CPU to build for in place of one with `features`, if valgrind cannot run those."""
    if any(name.startswith("avx512") for name in features):
        return "x86-64-v3"
    return "generic" if "sve" in features else None


def count_instructions(order: Order, environment: Environment, timeout: float) -> callgrind.Counts:
    """Instructions per call by function. It uses one thread, since waiting threads spin unrepeatably."""
    valgrind = find_valgrind()
    compiled = order["kind"] == "compiled"
    prefixes = environment.probe().prefixes
    steady = replace(environment, threads=1, env={"PYTHONHASHSEED": "0", **environment.env})
    with Scratch() as scratch:
        hooks = _build_hooks(valgrind, scratch.path)
        pattern = str(scratch.path).replace("%", "%%")
        command = [valgrind, "--tool=callgrind", "--instr-atstart=no", "--vgdb=no"]
        command += [f"--callgrind-out-file={pattern}/profile", f"--log-file={pattern}/log"]
        if compiled:
            command += ["--collect-atstart=no", "--toggle-collect=__tvm_ffi_main"]
        process = MeteredProcess(order, steady, timeout * COUNTING_SLOWDOWN, command_prefix=command)

        def counted(calls: int, idle: bool = False) -> Counter[tuple[str, str]]:
            if idle and compiled:  # Only the kernel's own entry point collects.
                return Counter()
            process.read("count", str(hooks), calls, idle)
            (dump,) = scratch.path.glob("profile.*")
            counts = callgrind.parse(dump.read_text(errors="replace").splitlines())
            dump.unlink()
            return counts

        try:
            if not process.read("start_counting", str(hooks)):
                raise SetupError(
                    f"valgrind cannot follow the script {environment.executable}. Name the real interpreter."
                )
            calls, counts = 1, counted(1)
            if not compiled and counts.total() < _MANY_INSTRUCTIONS:
                calls, counts = _SHORT_CALLS, counted(_SHORT_CALLS)
            return callgrind.per_call(counts, counted(calls, idle=True), calls, prefixes)
        except CandidateFailure as failure:
            raise _explained(failure, scratch.path / "log") from None
        finally:
            process.close()


def _explained(failure: CandidateFailure, log: Path) -> CandidateFailure:
    text = log.read_text(errors="replace") if log.exists() else ""
    unhandled = _UNHANDLED.search(text + failure.output)
    if unhandled is None:
        return failure
    kind = "an AVX-512 instruction" if unhandled[1] == "0x62" else "an instruction"  # The EVEX prefix.
    message = (
        f"valgrind cannot run {kind} that this code uses, so it cannot be counted. Build it for "
        "an older CPU: drop -march=native and -mavx512* from its flags, or add -march=x86-64-v3."
    )
    return CandidateFailure(failure.error_no, failure.stage, failure.cause, message, text[-2000:])


def _build_hooks(valgrind: str, folder: Path) -> Path:
    source, headers = Path(__file__).with_name("hooks.c"), Path(valgrind).resolve().parents[1] / "include"
    try:
        run_tool(
            host_compiler(), "-O2", "-shared", "-fPIC", f"-I{headers}", source, "-o", "hooks.so", cwd=folder
        )
    except CompileError as error:
        raise SetupError(
            f"Cannot compile against valgrind/callgrind.h. Install valgrind's headers. {error}"
        ) from None
    return folder / "hooks.so"
