"""From a TIR module to a build plan. Importing this loads TVM's compiler."""

import importlib.util
from pathlib import Path
from typing import Any

from tunefarm.kernels.cuda import find_nvcc, with_architecture
from tunefarm.kernels.tir.generated import PACKS
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import Objects, Plan
from tunefarm.records.lines import fingerprint
from tunefarm.support import machine
from tunefarm.support.errors import InputError, SetupError
from tunefarm.support.tools import CompileError, run_tool, tool_version
from tunefarm.tvm_api import compiler, functions, gpu_code, opencl_code, threads
from tunefarm.tvm_api.targets import ACCELERATORS, Target

_GPU_LIMITS = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 49152}


def complete_target(target: Target) -> Target:
    """With this machine's CPU or GPU where none is named, and checked by TVM."""
    if target["kind"] == "cuda":
        target = _GPU_LIMITS | {
            key: value for key, value in with_architecture(target).items() if key != "num-cores"
        }
    elif target["kind"] == "opencl":
        target = {key: value for key, value in target.items() if key != "num-cores"}
    elif target["kind"] != "llvm":
        raise InputError(f"A TirKernel needs an llvm, cuda or opencl target, not {target['kind']!r}.")
    return compiler.checked_target(target)


def plan(module: Any, target: Target, toolchain: Toolchain, recipe: dict[str, Any]) -> Plan:
    def make(folder: Path) -> Path:
        if target["kind"] == "opencl":
            return opencl_code.opencl_program(threads.with_threads(module, target), target).write(folder)
        return toolchain.link(compile_objects(folder).files, target, folder)

    def compile_objects(folder: Path) -> Objects:
        ready = threads.with_threads(module, target) if target["kind"] in ACCELERATORS else module

        def pack_gpu_code(packed: bytes, source: str) -> Path:
            if not (c_compiler := toolchain.compiler(target)):
                raise SetupError(
                    "Building for this GPU's host needs its C compiler. Name it with --cross-compiler."
                )
            (folder / "gpu.c").write_text(gpu_code.c_source(packed, source, _compile_cuda(source)))
            run_tool(c_compiler, "-c", "-fPIC", "gpu.c", cwd=folder)
            return folder / "gpu.o"

        return Objects(tuple(compiler.compile_objects(ready, target, folder, pack_gpu_code)))

    if packs := functions.packs_of(functions.entry_function(module)):
        recipe = recipe | {PACKS: packs}
    tools = [machine.package_version("apache-tvm"), toolchain.identity(target)]
    if target["kind"] == "cuda" and (nvcc := find_nvcc()):
        tools += [compiler.use_nvcc(nvcc), tool_version((nvcc,))]
    return Plan(fingerprint(str(compiler.program_hash(module)), target, tools), make, recipe, compile_objects)


def _compile_cuda(source: str) -> bytes:
    if not (find_nvcc() or importlib.util.find_spec("cuda")):
        raise SetupError("Cannot find nvcc. Install the CUDA toolkit, or set CUDA_HOME.")
    try:
        return compiler.compile_cuda(source)
    except RuntimeError as error:
        raise CompileError(str(error).replace(source, "")) from None
