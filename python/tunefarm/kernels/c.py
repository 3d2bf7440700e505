"""Kernels written in C or C++, with knobs as macros."""

import contextlib
import copy
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from tunefarm.checking.arguments import blob_name
from tunefarm.kernels.c_source import CSource, defines
from tunefarm.kernels.toolchain import (
    CompileError,
    Toolchain,
    find_tool,
    link_directly,
    run_tool,
    tool_version,
)
from tunefarm.kernels.workload import Analysis, Kernel, Plan, Spec, Target
from tunefarm.pool import Scratch
from tunefarm.records.code import Code
from tunefarm.records.lines import fingerprint
from tunefarm.records.results import Config
from tunefarm.support import machine
from tunefarm.support.errors import InputError, SetupError
from tunefarm.tvm_api import cpu_features, targets
from tunefarm.tvm_api.entry_point import c_type, entry_source, require_identifier, unpacked

# The features whose absence on a device would otherwise show up as an illegal instruction.
_TELLING_FEATURES = ("avx", "avx2", "fma", "avx512f", "avx512vl", "avx512bw", "avx512_vnni", "sve", "asimddp")
# -Bsymbolic: a kernel called `index` or `select` must not bind to the C library's.
_LINKER_OPTIONS = ("-Bsymbolic", "--no-undefined")
# These change how the driver links, without leaving a symbol undefined that would tell us.
_LINKED_FLAGS = (
    "-Ofast",
    "-ffast-math",
    "-funsafe-math",
    "-flto",
    "-fuse-ld",
    "-static",
    "-Xlinker",
    "-B",
    "--",
)


class CKernel(Kernel):
    """`void function(...)` in the file at `path`. `flags` follow, and so override, -O3 -march=native."""

    kind = "c"
    default_target = "c"

    def __init__(
        self,
        path: str | os.PathLike[str],
        function: str = "run",
        *,
        flags: Sequence[str] = (),
        compiler: str | None = None,
    ) -> None:
        require_identifier("function=", function)
        self._source = CSource(path, flags)
        self._function, self._compiler = function, compiler

    @property
    def filename(self) -> str:
        return self._source.path.name

    @property
    def settings(self) -> object:
        """All that it is built by, but for its source."""
        return (self._function, self._source.given_flags, self._compiler)

    def as_code(self, files: dict[str, bytes]) -> Code:
        """Its source as another workload's candidate, from the snapshot `files`."""
        texts = self._source.by_relative_path(files)
        return Code(text=texts.pop(self.filename), is_cxx=self._source.path.suffix != ".c", headers=texts)

    def complete_target(self, target: Target) -> Target:
        if target["kind"] not in ("c", "llvm"):
            raise InputError(f"A CKernel needs a CPU target, not {target['kind']!r}.")
        return {**target, "kind": "c"}

    def analyse(self, spec: Spec) -> Analysis:
        files = spec.files or self._source.snapshot()
        cpu_flags = [flag for flag in self._flags(spec.target) if flag.startswith(("-march=", "-mcpu="))]
        native = bool(cpu_flags) and cpu_flags[-1].endswith("=native")
        features = tuple(name for name in _TELLING_FEATURES if native and name in machine.cpu_features())
        contents = [blob_name(data) for data in files.values()]
        identity = (contents, self._function, self._source.given_flags, self._compiler, features)
        return Analysis(identity, files=files, cpu_features=features or self._features_of(spec.target))

    def _features_of(self, target: Target) -> tuple[str, ...]:
        """Those of a CPU that the target names. -march=native asks the CPU itself, so it needs no check."""
        if target.get("mcpu", "native") == "native":
            return ()
        try:
            compiler = self._find_compiler(target, Toolchain())
            macros = run_tool(compiler, self._flags(target)[2], "-dM", "-E", "-x", "c", os.devnull)
        except (CompileError, SetupError):  # The first build says what is wrong.
            return ()
        return cpu_features.of_macros(macros.decode(errors="replace").split())

    def plan(self, spec: Spec, config: Config, toolchain: Toolchain) -> Plan:
        target = spec.target
        compiler = self._find_compiler(target, toolchain)
        flags = self._flags(target)
        libraries = [flag for flag in flags if flag.startswith(("-l", "-L", "-Wl,"))]
        options = [flag for flag in flags if flag not in libraries]
        for folder in [flag[2:] for flag in libraries if flag.startswith("-L")]:
            libraries += ["-Xlinker", f"-rpath={folder}"]  # Or it would link, and then fail to load.
        unit = self._source.preprocess(compiler, spec.files, [*options, *defines(config)])
        parameters = ", ".join(map(c_type, spec.arguments)) or "void"
        # Under another name in C, so that the user's may be any at all.
        declaration = f'void tunefarm_kernel({parameters}) __asm__("{self._function}");'
        call = f"tunefarm_kernel({', '.join(unpacked(spec.arguments))});"
        entry = entry_source(spec.arguments, declaration, call)
        is_cxx = self._source.path.suffix != ".c"

        def make(folder: Path) -> Path:
            source = folder / ("kernel.ii" if is_cxx else "kernel.i")
            source.write_bytes(unit)
            (folder / "entry.o").write_bytes(_entry_object(compiler, entry))
            run_tool(compiler, "-c", *options, source.name, "-o", "kernel.o", cwd=folder)
            objects, library = [folder / "kernel.o", folder / "entry.o"], folder / "kernel.so"
            if callable(toolchain.build_func):
                return toolchain.link(objects, target, folder)
            if not (is_cxx or libraries or any(flag.startswith(_LINKED_FLAGS) for flag in options)):
                with contextlib.suppress(CompileError):  # The driver may know what is missing.
                    if link_directly(compiler, library, *_LINKER_OPTIONS, *objects, with_libc=True):
                        return library
            linking = ["-shared", *(f"-Wl,{option}" for option in _LINKER_OPTIONS), "-o", library.name]
            runtime = ["-lm", "-lstdc++"] if is_cxx else ["-lm"]
            try:
                run_tool(
                    compiler, *options, *linking, "kernel.o", "entry.o", *libraries, *runtime, cwd=folder
                )
            except CompileError as error:
                if not re.search(rf"undefined (reference to|symbol:) \W?{self._function}\b", error.output):
                    raise
                raise CompileError(
                    f"{self._source.path}: error: There is no function {self._function}. "
                    "Check function=, and "
                    f'that it is not static; in C++, declare it extern "C".\n{error.output}'
                ) from None
            return library

        host_cpu = (machine.cpu_info().get("model name"), machine.cpu_features())
        versions = (
            tool_version(compiler),
            toolchain.identity(target) if callable(toolchain.build_func) else "",
        )
        key = fingerprint(blob_name(unit), entry, flags, libraries, versions, host_cpu)
        recipe: dict[str, Any] = {"flags": [*flags, *defines(config)], "function": self._function}
        if includes := self._source.live_includes(unit, spec.files):
            recipe["includes"] = includes
        return Plan(key, make, recipe)

    def plan_code(self, spec: Spec, code: Code, config: Config, toolchain: Toolchain) -> Plan:
        other = copy.copy(self)
        other._source, spec = self._source.with_code(spec, code, ".cpp" if code.is_cxx else ".c")
        return other.plan(spec, config, toolchain)

    def _flags(self, target: Target) -> list[str]:
        option = "-march" if targets.machine_of(target) == "x86_64" else "-mcpu"
        cpu = target.get("mcpu") or (None if targets.is_cross(target) else "native")
        return ["-O3", "-fPIC", *([f"{option}={cpu}"] if cpu else []), *self._source.flags]

    def _find_compiler(self, target: Target, toolchain: Toolchain) -> str:
        if self._compiler:
            return find_tool(self._compiler, "as this kernel's compiler")
        compiler = toolchain.compiler(target)
        if compiler is None:
            name = targets.machine_of(target)
            raise SetupError(
                f"No C compiler for {name}. Install one (apt install gcc-{name}-linux-gnu), "
                "or name it with --cross-compiler."
            )
        return compiler


@lru_cache(maxsize=16)
def _entry_object(compiler: str, source: str) -> bytes:
    """Compiled apart from the kernel, once for all its candidates, and out of reach of their macros."""
    with Scratch() as scratch:
        (scratch.path / "entry.c").write_text(source)
        run_tool(compiler, "-c", "-O2", "-fPIC", "entry.c", cwd=scratch.path)
        return (scratch.path / "entry.o").read_bytes()
