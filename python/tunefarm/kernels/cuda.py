"""Kernels written in CUDA. They build with nvcc on a host that has no GPU."""

import copy
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tunefarm.checking.arguments import Argument
from tunefarm.kernels import launching
from tunefarm.kernels.c_source import CSource, defines, dependencies, require_c_interface
from tunefarm.kernels.launching import Extent
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import Analysis, Kernel, Objects, Plan, Spec, Target
from tunefarm.records.code import Code
from tunefarm.records.lines import digest, fingerprint
from tunefarm.records.results import Config
from tunefarm.support.errors import InputError, InvalidConfig, SetupError
from tunefarm.support.tools import CompileError, run_tool, tool_version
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
        # nvidia-smi ignores this variable. It numbers GPUs by bus, and takes a UUID too.
        shown = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0]
        query += ["-i", shown.strip() or "0"]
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
        home: Path | None = None,
    ) -> None:
        require_identifier("function=", function)
        self._source = CSource(path, flags, home)
        self._function, self._grid, self._block = function, grid, block

    def require_takes(self, arguments: Sequence[Argument], config: Config) -> None:
        require_c_interface(arguments, config)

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
        undefine = "".join(f"#undef {name}\n" for name in config)
        entry = '#line 1 "tunefarm entry point"\n' + undefine + entry_source(spec.arguments, _POINTER, launch)

        def built(folder: Path, stage: str, output: str) -> Path:
            path, search = source.unpack(files, folder / "source")
            path.write_bytes(path.read_bytes() + b"\n" + entry.encode())
            listing = ["-MD", "-MF", folder / "kernel.d"]
            try:
                run_tool(
                    (nvcc,),
                    *flags,
                    *search,
                    *listing,
                    stage,
                    "-Xcompiler",
                    "-fPIC",
                    "-o",
                    folder / output,
                    "-x",
                    "cu",
                    path,
                )
            except CompileError as error:
                raise CompileError(error.output.replace(str(folder / "source"), "")) from None
            return folder / output

        recipe = {
            "flags": [*flags, *defines(config)],
            "function": self._function,
            "grid": grid,
            "block": block,
        }
        return Plan(
            fingerprint(
                [(name, digest(data)) for name, data in files.items()],
                entry,
                flags,
                source.given_flags,
                tool_version((nvcc,)),
            ),
            lambda folder: built(folder, "-shared", "kernel.so"),  # With a static runtime.
            recipe,
            lambda folder: Objects(
                (built(folder, "-c", "kernel.o"),), link_options=tuple(flags), linker=(nvcc,)
            ),
            lambda folder: dependencies(folder / "kernel.d", folder),
        )

    def plan_code(self, spec: Spec, code: Code, config: Config, toolchain: Toolchain) -> Plan:
        other = copy.copy(self)
        other._source, spec = self._source.with_code(spec, code, ".cu")
        return other.plan(spec, config, toolchain)
