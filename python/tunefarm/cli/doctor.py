"""What `tunefarm doctor` looks at on this machine. Each check does the real thing, at the smallest size."""

import importlib.util
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import msgspec

from tunefarm.builder.local import LocalBuilder
from tunefarm.builder.worker import ArtifactCache
from tunefarm.device import accelerator_worker, cores
from tunefarm.device.drivers.context import DRIVERS
from tunefarm.kernels.cuda import find_nvcc
from tunefarm.kernels.spec import COMPILER_PRELOAD, WORKER_ENVIRONMENT
from tunefarm.kernels.task import MeasureInput, load_task
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.pool import ForkServer, Scratch, Worker
from tunefarm.session.runners import LocalRunner
from tunefarm.support.errors import SetupError, TunefarmError
from tunefarm.support.machine import package_version
from tunefarm.support.tools import CompileError, host_compiler, run_tool
from tunefarm.tvm_api.versions import FFI_REQUIREMENT, TVM_REQUIREMENT, ffi_problem

_PROGRAMS = {
    "aarch64-linux-gnu-gcc": "To link for AArch64 devices here: apt install gcc-aarch64-linux-gnu",
    "valgrind": "To count instructions: apt install valgrind",
}
_EXTRAS = {"distributed": "dask", "onnx": "onnx", "torch": "torch"}


class Finding(msgspec.Struct, frozen=True):
    name: str
    state: Literal["ok", "failed", "absent", "skipped"]  # Only optional tools are "absent".
    detail: str  # For any but "ok", with the fix.
    hop: str | None = None  # Where a round trip to a device stopped.

    def __str__(self) -> str:
        return f"{self.state:<8}{self.name}: {self.detail}"


def examine() -> Iterator[Finding]:
    checks: dict[str, tuple[Callable[[], str], tuple[str, ...]]] = {
        "compiler": (_compiler, ()),
        "linker": (_linker, ("compiler",)),
        "tvm": (_tvm, ()),
        "tvm-ffi": (_ffi, ()),
        "cache": (_cache, ()),
        "cores": (_cores, ()),
        "kernel": (_kernel, ("linker", "tvm", "tvm-ffi", "cache", "cores")),
    }
    if has_xgboost := importlib.util.find_spec("xgboost"):
        checks["xgboost"] = (_xgboost, ())
    passed: set[str] = set()
    for name, (check, needs) in checks.items():
        if wanting := [need for need in needs if need not in passed]:
            yield Finding(name, "skipped", f"Mend {', '.join(wanting)} first.")
            continue
        try:
            detail = check()
        except TunefarmError as error:
            yield Finding(name, "failed", str(error))
        else:
            passed.add(name)
            yield Finding(name, "ok", detail)
    if not has_xgboost:
        yield _optional("xgboost", None, "A device needs none. To tune from here: pip install xgboost")
    yield _optional("nvcc", find_nvcc(), "For CUDA kernels: install the CUDA toolkit, or set CUDA_HOME.")
    yield from _accelerators()
    for name, fix in _PROGRAMS.items():
        yield _optional(name, shutil.which(name), fix)
    for module, extra in _EXTRAS.items():
        found = (package_version(module) or "installed") if importlib.util.find_spec(module) else None
        yield _optional(extra, found, f"To use it: pip install 'tunefarm[{extra}]'")


def examine_farm(host: str, port: int, key: str | None, tls: Path | None) -> Iterator[Finding]:
    from tunefarm.runner.rpc.doctor import round_trips

    for trip in round_trips(host, port, key=key, tls=tls):
        name = f"{trip.key} at {trip.address}" if trip.key else trip.address
        if trip.ok:
            yield Finding(name, "ok", f"{trip.message}; round trip {trip.seconds * 1000:.0f} ms")
        else:
            yield Finding(name, "failed", f"Stopped at the {trip.hop}. {trip.message}", trip.hop)


def _accelerators() -> Iterator[Finding]:
    with ForkServer.shared(accelerator_worker.PRELOAD, accelerator_worker.ENVIRONMENT):
        for kind in DRIVERS:
            try:
                devices = accelerator_worker.list_devices(kind)
            except SetupError as error:
                yield Finding(kind, "absent", str(error))
            else:
                yield Finding(kind, "ok", "; ".join(f"{index}: {each}" for index, each in enumerate(devices)))


def _optional(name: str, found: str | None, fix: str) -> Finding:
    return Finding(name, "ok", found) if found else Finding(name, "absent", fix)


def _compile_probe(folder: Path) -> Path:
    compiler = host_compiler()
    (folder / "probe.c").write_text("#include <math.h>\nfloat probe(float x) { return expf(x); }\n")
    try:
        run_tool(compiler, "-c", "-fPIC", "probe.c", cwd=folder)
    except CompileError as error:
        raise SetupError(
            f"{shlex.join(compiler)} cannot compile a small program ({error}). Install gcc and libc6-dev, "
            "or set CC."
        ) from None
    return folder / "probe.o"


def _compiler() -> str:
    with Scratch() as scratch:
        _compile_probe(scratch.path)
    return shlex.join(host_compiler())


def _linker() -> str:
    with Scratch() as scratch:
        try:
            Toolchain().link([_compile_probe(scratch.path)], {"kind": "llvm"}, scratch.path)
        except CompileError as error:
            raise SetupError(f"Linking a shared library fails ({error}). Install binutils.") from None
    return "links a shared library"


def _tvm() -> str:
    version = package_version("apache-tvm")
    if not version.startswith("0.27."):
        found = f"apache-tvm {version} is not supported" if version else "apache-tvm is not installed"
        raise SetupError(f"{found}. Mend it with: pip install '{TVM_REQUIREMENT}'")
    return f"apache-tvm {version}"


def _ffi() -> str:
    version = package_version("apache-tvm-ffi")
    if not version:
        raise SetupError(f"apache-tvm-ffi is not installed. Mend it with: pip install '{FFI_REQUIREMENT}'")
    if problem := ffi_problem(version):
        raise SetupError(problem)
    return f"apache-tvm-ffi {version}"


def _xgboost() -> str:
    with Worker() as worker:  # A broken native library may crash whoever imports it.
        try:
            return worker.call(_import_xgboost, timeout=120)
        except Exception as error:
            raise SetupError(
                f"XGBoost cannot be imported ({' '.join(str(error).split())[:300]}), so the search would be "
                "random. Mend it with: pip install --force-reinstall xgboost"
            ) from None


def _import_xgboost() -> str:
    sys.modules.setdefault("sklearn", None)  # type: ignore[arg-type]  # Slow to import, and never used.
    return f"xgboost {importlib.import_module('xgboost').__version__}"


def _cache() -> str:
    cache = ArtifactCache.at(None)
    cache.keep(os.urandom(16), ".partial").unlink(missing_ok=True)
    return f"{cache.folder}, with {shutil.disk_usage(cache.folder).free / 2**30:.1f} GiB free"


def _cores() -> str:
    usable = cores.usable_cores()
    with cores.CoreLease(usable, 1, wait_seconds=0) as lease:
        busy = "" if lease.granted else "; all are leased to other runs just now"
    building, timing = cores.split_cores(1)
    sharing = "take turns" if building == timing else "overlap"
    physical = len(cores.physical_cores(usable))
    return f"{len(usable)} usable, {physical} physical; building and timing {sharing}{busy}"


def _kernel() -> str:
    # A cache of its own, or a second run would not test the compiler.
    with (
        ForkServer.shared(COMPILER_PRELOAD, WORKER_ENVIRONMENT),
        Scratch() as scratch,
        LocalBuilder(n_parallel=1, cache_dir=scratch.path) as builder,
        LocalRunner() as runner,
    ):
        runner.start()
        task = load_task("matmul", sizes={"n": 16})
        inputs = [MeasureInput(task, task.baseline)]
        (result,) = runner.run(inputs, builder.build(inputs))
    if not result.ok:
        raise SetupError(
            f"A small matmul failed: {result.error_msg} Reinstall TVM with: "
            f"pip install --force-reinstall '{TVM_REQUIREMENT}' '{FFI_REQUIREMENT}'"
        )
    return "TVM built a matmul, which ran and gave the right answer"
