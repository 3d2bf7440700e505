"""TVM's compiler, and what it takes to use it quickly. Workers preload this module."""

import contextlib
import importlib
import os
import re
import sys
import types
from collections.abc import Callable, Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from tunefarm.support import cpu
from tunefarm.support.errors import InputError, unknown_name
from tunefarm.tvm_api import targets
from tunefarm.tvm_api.modules import tvm, tvm_ffi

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
        load_intrinsics_on_demand()


def load_intrinsics_on_demand() -> None:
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


def checked_target(target: targets.Target) -> targets.Target:
    """As TVM completes it, with this machine's CPU where none is named."""
    named_cpu = target.get("mcpu") if target["kind"] == "llvm" else None
    if target["kind"] == "llvm" and not targets.is_cross(target) and named_cpu in (None, "native"):
        model = plain(tvm.get_global_func("target.llvm_get_system_cpu")())
        target = fitted_to({**target, "mcpu": model}, cpu.here())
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
    changes = cpu.corrections(targets.machine_of(target), _llvm_features(model), reported)
    return {**target, "mattr": [*changes, *target.get("mattr", ())]} if changes else target


def _llvm_features(target: targets.Target) -> set[str]:
    return set(map(str, tvm.target.codegen.llvm_get_cpu_features(tvm.target.Target(target))))


def cpu_features(target: targets.Target) -> tuple[str, ...]:
    if target["kind"] != "llvm":
        return ()
    return cpu.of_llvm(targets.machine_of(target), _llvm_features(target))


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


def to_json(module: Any) -> str:
    return str(tvm.ir.save_json(module))


def from_json(text: str) -> Any:
    return tvm.ir.load_json(text)


def program_hash(module: Any) -> int:
    """Equal for modules or functions that differ only in their names."""
    return int(tvm_ffi.structural_hash(module))


def same_program(one: Any, other: Any) -> bool:
    return bool(tvm_ffi.structural_equal(one, other))


def compile_objects(
    module: Any, target: targets.Target, folder: Path, pack_gpu_code: Callable[[bytes, str], Path]
) -> list[Path]:
    """The module's object files, left in `folder`.

    For CUDA, `pack_gpu_code(packed imports, CUDA source)` makes the GPU's object.
    """
    if on_cuda := target["kind"] == "cuda":
        # Given a driver, TVM would make a real CUDA module, and freeing that opens a context on the GPU.
        os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
    with _target_of(msgspec.json.encode(target)) as current, _lowering_for(module, target):
        built = tvm.tirx.build(module, current)

    def pack_imports(*_: object) -> Path:
        packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(built).numpy().tobytes()
        with current:
            return pack_gpu_code(packed, built.imports[0].inspect_source("cuda"))

    return objects_of(built, folder, pack_imports if on_cuda else None)


def _lowering_for(module: Any, target: targets.Target) -> Any:
    """StorageRewrite puts a tensor core's result in the shared buffer of an operand of another type, which
    TVM then refuses to address. A later pass shares that memory anyway, and keeps the types."""
    if target["kind"] == "cuda" and re.search(r'"(wmma\.|m16n8k8\.)', to_json(module)):
        return tvm.transform.PassContext(config={"tirx.disable_storage_rewrite": True})
    return contextlib.nullcontext()


def objects_of(built: Any, folder: Path, pack_imports: Callable[..., Path] | None = None) -> list[Path]:
    """Exports a compiled module as object files, which leaves the linking to us."""
    objects: list[Path] = []
    built.export_library(
        str(folder / "unused.so"),
        fcompile=lambda _, paths: objects.extend(map(Path, paths)),
        fpack_imports=pack_imports,
        workspace_dir=str(folder),
    )
    return objects


def use_nvcc(nvcc: str) -> str:
    """Has TVM prefer this nvcc to NVRTC, which needs cuda-bindings. Returns the mode that is in force."""
    os.environ["PATH"] = os.pathsep.join(dict.fromkeys([*os.get_exec_path(), str(Path(nvcc).parent)]))
    return os.environ.setdefault("TVM_CUDA_COMPILE_MODE", "nvcc")


def compile_cuda(source: str) -> bytes:
    """The GPU's binary, for the target that is being built. Raises RuntimeError."""
    from tvm.support import nvcc

    return bytes(nvcc.tvm_callback_cuda_compile(source))


@cache
def _target_of(encoded: bytes) -> Any:
    return tvm.target.Target(msgspec.json.decode(encoded))
