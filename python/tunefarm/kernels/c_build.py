"""Compiling and linking one candidate of a C or C++ kernel."""

import contextlib
import os
import re
import tempfile
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from tunefarm.checking.arguments import Argument
from tunefarm.kernels.c_source import CSource, defines, dependencies
from tunefarm.kernels.toolchain import Toolchain, direct_linker
from tunefarm.kernels.workload import Objects, Spec
from tunefarm.records.lines import digest, fingerprint
from tunefarm.records.results import Config
from tunefarm.support import cpu
from tunefarm.support.tools import Command, CompileError, run_tool, tool_version
from tunefarm.tvm_api.entry_point import c_type, entry_source, unpacked

# -Bsymbolic: a kernel called `index` or `select` must not bind to the C library's.
_LINKER_OPTIONS = ("-Bsymbolic", "--no-undefined")
# These change how the driver links, without leaving a symbol undefined that would tell us.
_LINKED_FLAGS = ("-flto", "-fuse-ld", "-static", "-Xlinker", "-B", "--")
# Given these, a link adds code that turns subnormal numbers off in whatever process loads the library.
_UNLINKED_FLAGS = ("-Ofast", "-ffast-math", "-funsafe-math-optimizations")
_LEADING_INCLUDES = re.compile(rb"(?:\s++|//[^\n]*+|/\*.*?\*/|#[ \t]*include[ \t]*<[^>\n]+>)*+", re.DOTALL)
_HEAVY_HEADER = re.compile(rb"<(?:\w*intrin\.h|arm_\w+\.h|[\w/]+|[\w/]+\.hpp)>")  # Intrinsics, and C++.
HOST = (cpu.model(), cpu.here())  # What -march=native depends on.


class CBuild:
    """One candidate's compile and link."""

    def __init__(
        self,
        source: CSource,
        others: Sequence[Path],
        function: str,
        compiler: Command,
        flags: list[str],
        spec: Spec,
        config: Config,
        toolchain: Toolchain,
    ) -> None:
        self.compiler, self._spec, self._config, self._toolchain = compiler, spec, config, toolchain
        self._source, self._function = source, function
        self.paths = (self._source.path, *others)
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
        key = fingerprint(digest(text), source, output.name, options, tool_version(self.compiler), HOST)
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
