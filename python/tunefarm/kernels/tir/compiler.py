"""TVM's compiler, and what it takes to use it quickly. Workers preload this module."""

import contextlib
import importlib
import importlib.util
import os
import sys
import types
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from tunefarm.kernels import cpu_features as features
from tunefarm.kernels import targets
from tunefarm.kernels.cuda import find_nvcc, with_architecture
from tunefarm.kernels.tir.gpu_code import packed_object
from tunefarm.kernels.tir.versions import ffi_problem
from tunefarm.kernels.toolchain import CompileError, Toolchain, tool_version
from tunefarm.kernels.workload import Plan
from tunefarm.records.lines import fingerprint
from tunefarm.support import machine
from tunefarm.support.errors import InputError, SetupError, unknown_name
from tunefarm.tvm_api.runtime import torch_hidden

if _problem := ffi_problem():
    raise SetupError(_problem)
with contextlib.suppress(ImportError):
    importlib.import_module("ml_dtypes")  # Loads faster before TVM's libraries fill the global symbol table.
with torch_hidden():
    tvm = importlib.import_module("tvm")
    tvm_ffi = importlib.import_module("tvm_ffi")
    ms = importlib.import_module("tvm.s_tir.meta_schedule")

_INTRINSICS = "tvm.s_tir.tensor_intrin"
_INTRINSICS_BY_MACHINE = {"x86_64": "x86", "aarch64": "arm_cpu", "arm": "arm_cpu", "riscv64": "riscv_cpu"}


@contextlib.contextmanager
def only_intrinsics_for(target: targets.Target, tensor_cores: bool = False) -> Iterator[None]:
    """Within this, TVM's import of every tensor intrinsic (most of a minute) loads just the target's.

    The package's stand-in is gone afterwards, so a later import of it runs in full.
    """
    if _INTRINSICS in sys.modules:
        yield
        return
    stand_in = types.ModuleType(_INTRINSICS)
    stand_in.__path__ = [str(Path(tvm.s_tir.__file__).with_name("tensor_intrin"))]
    sys.modules[_INTRINSICS] = stand_in
    try:
        on_cpu = _INTRINSICS_BY_MACHINE.get(targets.machine_of(target)) if target["kind"] == "llvm" else None
        if family := "cuda" if tensor_cores else on_cpu:
            importlib.import_module(f"{_INTRINSICS}.{family}")
        yield
    finally:
        del sys.modules[_INTRINSICS]
        vars(tvm.s_tir).setdefault("__getattr__", _intrinsics_on_demand)


def _intrinsics_on_demand(name: str) -> Any:
    # `import tvm.s_tir.tensor_intrin.x86` finds that module loaded, and so leaves its package unloaded.
    if name != "tensor_intrin":
        raise AttributeError(f"module 'tvm.s_tir' has no attribute {name!r}")
    return importlib.import_module(_INTRINSICS)


def plain(value: Any) -> Any:
    """TVM's containers and constants as JSON values."""
    if isinstance(value, dict | tvm_ffi.Map):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | tvm_ffi.Array | tvm_ffi.Shape):
        return [plain(item) for item in value]
    if isinstance(value, str):
        return value.encode().decode()  # A plain str, where TVM gives its own subclass.
    return value.value if isinstance(value, tvm.tirx.IntImm | tvm.tirx.FloatImm) else value


def complete_target(target: targets.Target) -> targets.Target:
    """With this machine's CPU where none is named, and checked by TVM."""
    named_cpu = target.get("mcpu") if target["kind"] == "llvm" else None
    if target["kind"] == "cuda":
        limits = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 49152}
        target = limits | {
            key: value for key, value in with_architecture(target).items() if key != "num-cores"
        }
    elif target["kind"] != "llvm":
        raise InputError(f"A TirKernel needs an llvm or cuda target, not {target['kind']!r}.")
    elif not targets.is_cross(target) and target.get("mcpu", "native") == "native":
        model = plain(tvm.get_global_func("target.llvm_get_system_cpu")())
        target = fitted_to({**target, "mcpu": model}, machine.cpu_features())
    try:
        completed: targets.Target = plain(tvm.target.Target(target).export())
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"TVM refuses the target {target}: {error}") from None
    if named_cpu not in (None, "native"):  # LLVM would fall back to its generic CPU.
        known = plain(tvm.target.codegen.llvm_get_cpu_archlist(tvm.target.Target(target)))
        if named_cpu not in known:
            raise unknown_name("CPU", str(named_cpu), known)
    return completed


def fitted_to(target: targets.Target, reported: Collection[str]) -> targets.Target:
    """`target` with just the features that a machine reports. Any that it names itself have the last word."""
    model: targets.Target = {name: target[name] for name in ("kind", "mcpu", "mtriple") if name in target}
    changes = features.corrections(targets.machine_of(target), _llvm_features(model), reported)
    return {**target, "mattr": [*changes, *target.get("mattr", ())]} if changes else target


def _llvm_features(target: targets.Target) -> set[str]:
    return set(map(str, tvm.target.codegen.llvm_get_cpu_features(tvm.target.Target(target))))


def cpu_features(target: targets.Target) -> tuple[str, ...]:
    if target["kind"] != "llvm":
        return ()
    return features.as_reported(targets.machine_of(target), _llvm_features(target))


def as_module(made: Any) -> Any:
    """A module whose one function is `main`, as MetaSchedule normalises it."""
    if isinstance(made, list | tuple):
        made = tvm.te.create_prim_func(list(made))
    if isinstance(made, tvm.IRModule) and len(made.functions) == 1:
        made = next(iter(made.functions.values()))
    if not isinstance(made, tvm.tirx.PrimFunc):
        raise InputError(
            f"Expected a PrimFunc, a module of one PrimFunc or a list of TE tensors, "
            f"not {type(made).__name__}."
        )
    return tvm.IRModule({"main": made.with_attr("global_symbol", "main").with_attr("tirx.noalias", True)})


def plan(module: Any, target: targets.Target, toolchain: Toolchain, recipe: dict[str, Any]) -> Plan:
    def make(folder: Path) -> Path:
        objects: list[Path] = []
        with _target_of(msgspec.json.encode(target)) as current:
            built = tvm.tirx.build(module, current)

        def pack_gpu_code(*_: object) -> Path:
            packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(built).numpy().tobytes()
            with current:
                source = built.imports[0].inspect_source("cuda")
                return packed_object(packed, source, _compile_cuda, toolchain.compiler(target), folder)

        driverless = target["kind"] == "cuda" and not tvm.get_global_func("ffi.Module.create.cuda", True)
        # Collecting the objects leaves linking to us; a GPU's code is packed into one of them.
        built.export_library(
            str(folder / "unused.so"),
            fcompile=lambda _, paths: objects.extend(map(Path, paths)),
            fpack_imports=pack_gpu_code if driverless else None,
            workspace_dir=str(folder),
        )
        return toolchain.link(objects, target, folder)

    tools = [machine.package_version("apache-tvm"), toolchain.identity(target)]
    if target["kind"] == "cuda" and (nvcc := find_nvcc()):
        os.environ.setdefault("TVM_CUDA_COMPILE_MODE", "nvcc")  # Otherwise NVRTC, which needs cuda-bindings.
        os.environ["PATH"] = os.pathsep.join(dict.fromkeys([*os.get_exec_path(), str(Path(nvcc).parent)]))
        tools += [os.environ["TVM_CUDA_COMPILE_MODE"], tool_version(nvcc)]
    return Plan(fingerprint(str(tvm_ffi.structural_hash(module)), target, tools), make, recipe)


def _compile_cuda(source: str) -> bytes:
    if not (find_nvcc() or importlib.util.find_spec("cuda")):
        raise SetupError("Cannot find nvcc. Install the CUDA toolkit, or set CUDA_HOME.")
    try:
        return bytes(importlib.import_module("tvm.support.nvcc").tvm_callback_cuda_compile(source))
    except RuntimeError as error:
        raise CompileError(str(error).replace(source, "")) from None


@cache
def _target_of(encoded: bytes) -> Any:
    return tvm.target.Target(msgspec.json.decode(encoded))
