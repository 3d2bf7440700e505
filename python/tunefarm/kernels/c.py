"""Kernels written in C or C++, with knobs as macros."""

import contextlib
import copy
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from tunefarm.checking.arguments import Argument
from tunefarm.kernels.c_flags import FlagFunction
from tunefarm.kernels.c_source import CSource, defines, dependencies, require_c_interface
from tunefarm.kernels.toolchain import Toolchain, direct_linker
from tunefarm.kernels.workload import Analysis, Kernel, Objects, Plan, Spec, Target
from tunefarm.records.code import Code
from tunefarm.records.lines import digest, fingerprint
from tunefarm.records.results import Config
from tunefarm.support import cpu
from tunefarm.support.errors import InputError, SetupError
from tunefarm.support.tools import Command, CompileError, find_tool, run_tool, tool_version
from tunefarm.tvm_api import targets
from tunefarm.tvm_api.entry_point import c_type, entry_source, require_identifier, unpacked

PORTABLE = "portable"  # A key of a target whose CPU the kernel's own flags may not override.
GIVEN_FLAGS = "given_flags"  # In a recipe: what a function gave for flags=. In a record: that it has one.
_CPU_FLAG = re.compile(r"-m(?!no-|tune=|prefer-|fpmath=|cmodel=|abi=|\d)")
# Those that tell workloads apart. Logs hold the key that they go into, so the list stays as it is.
_TELLING_FEATURES = ("avx", "avx2", "fma", "avx512f", "avx512vl", "avx512bw", "avx512_vnni", "sve", "asimddp")
# -Bsymbolic: a kernel called `index` or `select` must not bind to the C library's.
_LINKER_OPTIONS = ("-Bsymbolic", "--no-undefined")
# These change how the driver links, without leaving a symbol undefined that would tell us.
_LINKED_FLAGS = ("-flto", "-fuse-ld", "-static", "-Xlinker", "-B", "--")
# Given these, a link adds code that turns subnormal numbers off in whatever process loads the library.
_UNLINKED_FLAGS = ("-Ofast", "-ffast-math", "-funsafe-math-optimizations")
_LEADING_INCLUDES = re.compile(rb"(?:\s++|//[^\n]*+|/\*.*?\*/|#[ \t]*include[ \t]*<[^>\n]+>)*+", re.DOTALL)
_HEAVY_HEADER = re.compile(rb"<(?:\w*intrin\.h|arm_\w+\.h|[\w/]+|[\w/]+\.hpp)>")  # Intrinsics, and C++.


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
        build = _Build(kernel, self._find_compiler(spec.target, toolchain), flags, spec, config, toolchain)
        linker = toolchain.identity(spec.target) if callable(toolchain.build_func) else ""
        sources = [(name, digest(data)) for name, data in spec.files.items()]
        settings = (kernel.settings, list(map(str, build.paths)))
        key = fingerprint(
            sources, settings, build.entry, flags, config, tool_version(build.compiler), linker, _HOST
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


_HOST = (cpu.model(), cpu.here())  # What -march=native depends on.


class _Build:
    """One candidate's compile and link."""

    def __init__(
        self,
        kernel: CKernel,
        compiler: Command,
        flags: list[str],
        spec: Spec,
        config: Config,
        toolchain: Toolchain,
    ) -> None:
        self.compiler, self._spec, self._config, self._toolchain = compiler, spec, config, toolchain
        self._source, self._function = kernel._source, kernel._function
        self.paths = (self._source.path, *kernel._others)
        self._is_cxx = any(each.suffix not in (".c", ".s", ".S") for each in self.paths)
        self._libraries = [
            flag
            for flag in flags
            if flag.startswith(("-l", "-L", "-Wl,")) or flag.endswith((".a", ".o", ".so"))
        ]
        self._options = [flag for flag in flags if flag not in self._libraries]
        for folder in [flag[2:] for flag in self._libraries if flag.startswith("-L")]:
            self._libraries += ["-Xlinker", f"-rpath={folder}"]  # Or it would link, and then fail to load.
        self.entry = _entry(spec.arguments, self._function)
        self._linked: list[str] = []

    def compile(self, folder: Path) -> Objects:
        root = folder / "source"
        search = self._source.unpack(self._spec.files, root)[1]
        # The object and the messages name the user's own paths, and so are the same in every build.
        options = [*self._options, *defines(self._config), f"-ffile-prefix-map={root}=", "-pipe"]
        objects = [folder / f"kernel{number or ''}.o" for number in range(len(self.paths))]
        try:
            for path, output in zip(self.paths, objects, strict=True):
                listing = ("-MD", "-MF", output.with_suffix(".d").name)
                words = [*options, *listing, *self._precompiled(search), *search, f"{root}{path}"]
                self._compile_one(path, words, output)
        except CompileError as error:
            raise self._explained(error.output.replace(str(root), "")) from None
        linking = [flag for flag in self._options if flag not in _UNLINKED_FLAGS]
        runtime = ["-lm", "-lstdc++"] if self._is_cxx else ["-lm"]
        uses_libraries = any(flag != "-lm" for flag in self._libraries)
        return Objects(
            tuple(objects),
            self._function,
            (*linking, *self._libraries, *runtime),
            uses_libraries,
            self.compiler,
        )

    def _compile_one(self, path: Path, words: list[str], output: Path) -> None:
        """In a project, a source is compiled once for each text that the knobs make of it."""
        folder = output.parent

        def compiled() -> bytes:
            run_tool(self.compiler, "-c", *words, "-o", output.name, cwd=folder)
            return output.read_bytes()

        if len(self.paths) == 1 or self._toolchain.objects is None:
            compiled()
            return
        text = run_tool(self.compiler, "-E", *words, cwd=folder).replace(os.fsencode(folder), b"")
        options = [each for each in self._options if not each.startswith(("-D", "-U")) or len(each) == 2]
        source = digest(self._spec.files[str(path)])  # The preprocessor passes over plain assembly.
        key = fingerprint(digest(text), source, output.name, options, tool_version(self.compiler), _HOST)
        output.write_bytes(self._toolchain.objects.made(key, compiled))

    def make(self, folder: Path) -> Path:
        compiled, library = self.compile(folder), folder / "kernel.so"
        (folder / "entry.o").write_bytes(_entry_object(self.compiler, self.entry))
        objects = [*compiled.files, folder / "entry.o"]
        if callable(self._toolchain.build_func):
            return self._toolchain.link(objects, self._spec.target, folder)
        linker, libraries = direct_linker(self.compiler, with_libc=True)
        if linker and not (
            self._is_cxx or self._libraries or any(each.startswith(_LINKED_FLAGS) for each in self._options)
        ):
            # Reading the C library takes most of a link's time, and many kernels call nothing.
            for needed in ((), libraries)[self._source.path in _calling_libraries :]:
                with contextlib.suppress(CompileError):  # The driver may know what is missing.
                    run_tool(linker, "-o", library, *_LINKER_OPTIONS, "--as-needed", *objects, *needed)
                    return library
                _calling_libraries.add(self._source.path)
        linking = [
            "-shared",
            *(f"-Wl,{option}" for option in (*_LINKER_OPTIONS, "--trace")),
            "-o",
            library.name,
        ]
        try:
            names = [each.name for each in objects]
            traced = os.fsdecode(
                run_tool(self.compiler, *linking, *names, *compiled.link_options, cwd=folder)
            )
        except CompileError as error:
            if not re.search(rf"undefined (reference to|symbol:) \W?{self._function}\b", error.output):
                raise
            raise CompileError(
                f"{self._source.path}: error: There is no function {self._function}. Check function=, and "
                f'that it is not static; in C++, declare it extern "C".\n{error.output}'
            ) from None
        files = (
            (re.sub(r"\(.*\)$", "", line) for line in traced.splitlines()) if compiled.links_libraries else ()
        )
        self._linked = [
            os.path.normpath(name) for name in files if os.path.isabs(name) and os.path.isfile(name)
        ]
        return library

    def read(self, folder: Path) -> list[str]:
        """The headers that no scan of the source could find, the system's too, and the libraries."""
        ours = (Path(tempfile.gettempdir()) / _OURS, folder)
        headers = (name for each in folder.glob("kernel*.d") for name in dependencies(each, *ours))
        return [*headers, *self._linked]

    def _precompiled(self, search: list[str]) -> list[str]:
        """Options that spare the parsing of the large headers with which the source begins."""
        leading = _LEADING_INCLUDES.match(self._spec.files[str(self._source.path)])
        if (
            not (leading and _HEAVY_HEADER.search(leading[0]))
            or "-include" in search
            or len(self._spec.files) > 1
        ):
            return []
        header = _precompiled_header(self.compiler, leading[0], tuple(self._options), self._is_cxx)
        return ["-fpch-deps", "-include", str(header)] if header else []

    def _explained(self, output: str) -> CompileError:
        """A knob is a macro, and so replaces that word in other people's headers too."""
        error = CompileError(output)
        if not str(error).startswith(tuple(self._spec.files)):
            quoted = re.findall(r"^/usr/.*\n *\d+ \|(.*)", output, re.MULTILINE)
            if knobs := [word for word in re.findall(r"\w+", " ".join(quoted)) if word in self._config]:
                return CompileError(
                    f"{self._source.path}: error: The knob {knobs[0]!r} is also a name in a header. "
                    f"Rename it.\n{output}"
                )
        return error


_OURS = "tunefarm-headers"
_wanted: set[object] = set()
_calling_libraries: set[Path] = set()  # Sources that have needed one.


def _precompiled_header(
    compiler: Command, text: bytes, options: tuple[str, ...], is_cxx: bool
) -> Path | None:
    """Made when a worker is asked a second time. GCC itself passes over one that a knob would change."""
    key = fingerprint(compiler, text, options, is_cxx)
    header = Path(tempfile.gettempdir(), _OURS, f"{key}.h")
    if key in _wanted and not header.exists() and "Free Software Foundation" in tool_version(compiler):
        header.parent.mkdir(exist_ok=True)
        header.write_bytes(text)
        with contextlib.suppress(CompileError):
            run_tool(compiler, *options, "-MD", "-x", "c++-header" if is_cxx else "c-header", header)
    _wanted.add(key)
    return header if header.exists() else None


@lru_cache(maxsize=16)
def _entry(arguments: tuple[Argument, ...], function: str) -> str:
    # Under another name in C, so that the user's may be any at all.
    declaration = (
        f'void tunefarm_kernel({", ".join(map(c_type, arguments)) or "void"}) __asm__("{function}");'
    )
    return entry_source(arguments, declaration, f"tunefarm_kernel({', '.join(unpacked(arguments))});")


@lru_cache(maxsize=16)
def _entry_object(compiler: Command, source: str) -> bytes:
    """Compiled apart from the kernel, once for all its candidates, and out of reach of their macros."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "entry.c").write_text(source)
        run_tool(compiler, "-c", "-O2", "-fPIC", "entry.c", cwd=Path(folder))
        return Path(folder, "entry.o").read_bytes()
