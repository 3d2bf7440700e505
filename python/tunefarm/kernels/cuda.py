"""Kernels written in CUDA. They build with nvcc on a host that has no GPU."""

import copy
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tunefarm.checking.arguments import blob_name
from tunefarm.kernels import launching
from tunefarm.kernels.c_source import CSource, defines
from tunefarm.kernels.launching import Extent
from tunefarm.kernels.toolchain import CompileError, Toolchain, run_tool, tool_version
from tunefarm.kernels.workload import Analysis, Kernel, Plan, Spec, Target
from tunefarm.records.code import Code
from tunefarm.records.lines import fingerprint
from tunefarm.records.results import Config
from tunefarm.support.errors import InputError, InvalidConfig, SetupError
from tunefarm.tvm_api.entry_point import entry_source, require_identifier, unpacked

MAX_THREADS_PER_BLOCK = 1024

# Lets the launch convert each array to whatever pointer type the kernel declares.
_POINTER = """
struct TunefarmPointer {
  void *address;
  template <class T> operator T *() const { return static_cast<T *>(address); }
};"""


def find_nvcc() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    return next(
        filter(None, map(shutil.which, ["nvcc", *(f"{home}/bin/nvcc" for home in homes if home)])), None
    )


def with_architecture(target: Target) -> Target:
    """`target` with the local GPU's architecture, unless it names one."""
    if "arch" in target:
        return target
    try:
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        major, minor = (
            subprocess.run(query, capture_output=True, text=True, timeout=30).stdout.split()[0].split(".")
        )
        return {**target, "arch": f"sm_{int(major)}{int(minor)}"}
    except (OSError, IndexError, ValueError, subprocess.TimeoutExpired):
        raise SetupError(
            "No GPU was found here to take the architecture from. Name it, as in "
            '--target "cuda -arch=sm_80", and time on a GPU through --tracker.'
        ) from None


class CudaKernel(Kernel):
    """A `__global__` function. `grid` and `block` are extents, or functions of knobs and sizes by name."""

    kind = "cuda"
    default_target = "cuda"

    def __init__(
        self,
        path: str | os.PathLike[str],
        function: str = "run",
        *,
        grid: Extent,
        block: Extent,
        flags: Sequence[str] = (),
    ) -> None:
        require_identifier("function=", function)
        self._source = CSource(path, flags)
        self._function, self._grid, self._block = function, grid, block

    def complete_target(self, target: Target) -> Target:
        if target["kind"] != "cuda":
            raise InputError(f"A CudaKernel needs a cuda target, not {target['kind']!r}.")
        return with_architecture(target)

    def analyse(self, spec: Spec) -> Analysis:
        return launching.analyse(self._source, self._function, spec)

    def plan(self, spec: Spec, config: Config, toolchain: Toolchain) -> Plan:
        nvcc = find_nvcc()
        if nvcc is None:
            raise SetupError("Cannot find nvcc. Install the CUDA toolkit, or set CUDA_HOME.")
        grid, block = (
            (*launching.extents(option, extent, spec.sizes | config), 1, 1)[:3]
            for option, extent in (("grid", self._grid), ("block", self._block))
        )
        if block[0] * block[1] * block[2] > MAX_THREADS_PER_BLOCK:
            raise InvalidConfig(f"A block of {block} has more than {MAX_THREADS_PER_BLOCK} threads.")
        flags = ["-O3", f"-arch={spec.target['arch']}", *self._source.flags]
        arguments = [
            expression if argument.role == "scalar" else f"TunefarmPointer{{{expression}}}"
            for argument, expression in zip(spec.arguments, unpacked(spec.arguments), strict=True)
        ]
        launch = (
            f"{self._function}<<<dim3{grid}, dim3{block}>>>({', '.join(arguments)});\n"
            "  if (cudaError_t error = cudaGetLastError()) return tunefarm_fail(cudaGetErrorString(error));"
        )
        source, files = self._source.with_first_header(spec.files, launching.macro_lines(config))
        # Host and device passes preprocess differently, so the unit only serves as the cache key.
        unit = source.preprocess(nvcc, files, flags)
        undefine = "".join(f"#undef {name}\n" for name in config)
        entry = '#line 1 "tunefarm entry point"\n' + undefine + entry_source(spec.arguments, _POINTER, launch)

        def make(folder: Path) -> Path:
            path, search = source.unpack(files, folder / "source")
            path.write_bytes(path.read_bytes() + b"\n" + entry.encode())
            linking = ["-shared", "-Xcompiler", "-fPIC", "-o", folder / "kernel.so"]  # With a static runtime.
            try:
                run_tool(nvcc, *flags, *search, *linking, "-x", "cu", path)
            except CompileError as error:
                raise CompileError(error.output.replace(str(folder / "source"), "")) from None
            return folder / "kernel.so"

        key = fingerprint(
            blob_name(unit),
            config,
            entry,
            flags,
            tool_version(nvcc),
            [*map(blob_name, spec.files.values())],
        )
        # nvcc does not mark its own headers as the system's, and they are none of the user's files.
        found = self._source.live_includes(unit, files)
        toolkit = tuple(
            name.removesuffix("cuda_runtime.h") for name in found if name.endswith("/cuda_runtime.h")
        )
        includes = {name: digest for name, digest in found.items() if not name.startswith(toolkit)}
        recipe = {
            "flags": [*flags, *defines(config)],
            **({"includes": includes} if includes else {}),
            "function": self._function,
            "grid": grid,
            "block": block,
        }
        return Plan(key, make, recipe)

    def plan_code(self, spec: Spec, code: Code, config: Config, toolchain: Toolchain) -> Plan:
        other = copy.copy(self)
        other._source, spec = self._source.with_code(spec, code, ".cu")
        return other.plan(spec, config, toolchain)
