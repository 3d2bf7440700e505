"""Kernels written in C or C++, with knobs as macros."""

import copy
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tunefarm.checking.arguments import Argument
from tunefarm.kernels.c_build import HOST, CBuild
from tunefarm.kernels.c_flags import FlagFunction
from tunefarm.kernels.c_source import CSource, defines, require_c_interface
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import Analysis, Kernel, Plan, Spec, Target
from tunefarm.records.code import Code
from tunefarm.records.lines import digest, fingerprint
from tunefarm.records.results import Config
from tunefarm.support import cpu
from tunefarm.support.errors import InputError, SetupError
from tunefarm.support.tools import Command, CompileError, find_tool, run_tool, tool_version
from tunefarm.tvm_api import targets
from tunefarm.tvm_api.entry_point import require_identifier

PORTABLE = "portable"  # A key of a target whose CPU the kernel's own flags may not override.
GIVEN_FLAGS = "given_flags"  # In a recipe: what a function gave for flags=. In a record: that it has one.
_CPU_FLAG = re.compile(r"-m(?!no-|tune=|prefer-|fpmath=|cmodel=|abi=|\d)")
# Those that tell workloads apart. Logs hold the key that they go into, so the list stays as it is.
_TELLING_FEATURES = ("avx", "avx2", "fma", "avx512f", "avx512vl", "avx512bw", "avx512_vnni", "sve", "asimddp")


class CKernel(Kernel):
    """`void function(...)` in the file or files at `path`.

    `flags` follow, and so override, -O3 -march=native. They may be a function of knobs and sizes, by name.
    """

    kind = "c"
    default_target = "c"
    # Logs hold pickles that lack these two.
    _others: tuple[Path, ...] = ()  # The sources after the first.
    _flag_function: FlagFunction | None = None

    def __init__(
        self,
        path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        function: str = "run",
        *,
        flags: Sequence[str] | Callable[..., Sequence[str]] = (),
        compiler: str | None = None,
        home: Path | None = None,
    ) -> None:
        require_identifier("function=", function)
        paths = list(path) if isinstance(path, Iterable) and not isinstance(path, str) else [path]
        if not paths or not all(isinstance(each, str | os.PathLike) for each in paths):
            raise InputError(f"CKernel takes a source's path, or a list of them, not {path!r}.")
        self._source = CSource(paths[0], () if callable(flags) else flags, home)
        distinct = dict.fromkeys(Path(os.path.normpath(self._source.home / each)) for each in paths)
        self._others = tuple(distinct)[1:]
        self._flag_function = FlagFunction(flags) if callable(flags) else None
        self._function, self._compiler = function, compiler

    @property
    def is_project(self) -> bool:
        """Whether more than one source and fixed flags go into it."""
        return bool(self._others or self._flag_function)

    def require_takes(self, arguments: Sequence[Argument], config: Config) -> None:
        require_c_interface(arguments, config)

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
        function = self._flag_function
        variants = [self._with_flags(each) for each in function.samples(spec)] if function else [self]
        files = spec.files or {
            name: data
            for source in {each._source.search_path: each._source for each in variants}.values()
            for name, data in source.snapshot(self._others).items()
        }
        cpu_flags = [flag for flag in self._flags(spec.target) if flag.startswith(("-march=", "-mcpu="))]
        native = bool(cpu_flags) and cpu_flags[-1].endswith("=native")
        telling = tuple(name for name in _TELLING_FEATURES if native and name in cpu.here())
        contents = [digest(data) for data in files.values()]
        flags = function.identity if function else self._source.given_flags
        identity = (contents, self._function, flags, self._compiler, telling)
        intrinsics = any(b"intrin.h" in data or b"asm" in data for data in files.values())
        # Any configuration may win, so a device must have what any of them may use.
        by_cpu = {
            tuple(flag for flag in each._source.flags if flag.startswith("-m")): each for each in variants
        }
        features = dict.fromkeys(
            name for each in by_cpu.values() for name in each._features(spec.target, intrinsics)
        )
        record = {**self._source.record, "function": self._function, "compiler": self._compiler}
        if function:
            record[GIVEN_FLAGS] = True
        if self._others:
            record["others"] = list(map(str, self._others))
        reported = tuple(name for name in features if name in cpu.here() or not native)
        return Analysis(identity, files=files, cpu_features=reported, record=record)

    def _with_flags(self, flags: Sequence[str]) -> "CKernel":
        other = copy.copy(self)
        other._source, other._flag_function = CSource(self._source.path, flags, self._source.home), None
        return other

    def _features(self, target: Target, intrinsics: bool) -> tuple[str, ...]:
        """Those that its flags allow the compiler."""
        try:
            flags = (flag for flag in self._flags(target) if flag.startswith("-m"))
            macros = run_tool(
                self._find_compiler(target, Toolchain()), *flags, "-dM", "-E", "-x", "c", os.devnull
            )
        except (CompileError, SetupError):  # The first build says what is wrong.
            return ()
        return cpu.of_macros(
            targets.machine_of(target), set(macros.decode(errors="replace").split()), intrinsics
        )

    def plan(self, spec: Spec, config: Config, toolchain: Toolchain) -> Plan:
        return self._plan(spec, None, config, toolchain)

    def plan_code(self, spec: Spec, code: Code, config: Config, toolchain: Toolchain) -> Plan:
        return self._plan(spec, code, config, toolchain)

    def _plan(self, spec: Spec, code: Code | None, config: Config, toolchain: Toolchain) -> Plan:
        kernel, recipe = copy.copy(self), dict[str, object](function=self._function)
        if self._flag_function:
            kernel = self._with_flags(self._flag_function(spec.sizes | config))
            recipe[GIVEN_FLAGS] = kernel._source.given_flags
        if code:
            kernel._source, spec = kernel._source.with_code(spec, code, ".cpp" if code.is_cxx else ".c")
        flags = kernel._flags(spec.target)
        compiler = self._find_compiler(spec.target, toolchain)
        build = CBuild(kernel._source, self._others, self._function, compiler, flags, spec, config, toolchain)
        linker = toolchain.identity(spec.target) if callable(toolchain.build_func) else ""
        sources = [(name, digest(data)) for name, data in spec.files.items()]
        settings = (kernel.settings, list(map(str, build.paths)))
        key = fingerprint(
            sources, settings, build.entry, flags, config, tool_version(build.compiler), linker, HOST
        )
        return Plan(
            key, build.make, {"flags": [*flags, *defines(config)], **recipe}, build.compile, build.read
        )

    def _flags(self, target: Target) -> list[str]:
        option = "-march" if targets.machine_of(target) == "x86_64" else "-mcpu"
        model = target.get("mcpu") or (None if targets.is_cross(target) else "native")
        own = [flag for flag in self._source.flags if not (target.get(PORTABLE) and _CPU_FLAG.match(flag))]
        return ["-O3", "-fPIC", *([f"{option}={model}"] if model else []), *own]

    def _find_compiler(self, target: Target, toolchain: Toolchain) -> Command:
        if self._compiler:
            return find_tool(self._compiler, "as this kernel's compiler")
        compiler = toolchain.compiler(target)
        if not compiler:
            name = targets.machine_of(target)
            raise SetupError(
                f"No C compiler for {name}. Install one (apt install gcc-{name}-linux-gnu), "
                "or name it with --cross-compiler."
            )
        return compiler
