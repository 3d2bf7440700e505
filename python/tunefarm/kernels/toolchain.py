"""Finding and running compilers and linkers."""

import os
import re
import shutil
import subprocess
import tarfile
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tunefarm.support.errors import SetupError
from tunefarm.support.machine import c_compiler
from tunefarm.tvm_api.targets import Target, is_cross, machine_of

BuildFunc = str | Callable[[str, list[str]], object]
_COMPLAINT = re.compile(r"(^|\s)(error( #\S+)?\s*:|undefined (reference|symbol))", re.IGNORECASE)


class CompileError(Exception):
    """A compiler or linker refused the program."""

    def __init__(self, output: str) -> None:
        lines = output.strip().splitlines() or ["The compiler failed without a message."]
        culprits = (line for line in lines if _COMPLAINT.search(line))
        super().__init__(next(culprits, lines[-1]))
        self.output = output


def run_tool(*command: object, cwd: Path | None = None) -> bytes:
    """The tool's standard output; CompileError if it fails."""
    try:
        done = subprocess.run(
            [str(word) for word in command], cwd=cwd, capture_output=True, stdin=subprocess.DEVNULL
        )
    except OSError as error:
        raise SetupError(f"Cannot run {command[0]}: {error.strerror}. Run tunefarm doctor.") from None
    if done.returncode:
        raise CompileError(done.stderr.decode(errors="replace"))
    return done.stdout


def find_tool(name: str, purpose: str) -> str:
    found = shutil.which(name)
    if found is None:
        raise SetupError(f"Cannot find {name!r}, which is needed {purpose}. Install it, or put it on PATH.")
    return found


def host_compiler() -> str:
    found = c_compiler()
    if found is None:
        named = (
            f"CC names {os.environ['CC']!r}, which is not on PATH" if os.environ.get("CC") else "none on PATH"
        )
        raise SetupError(f"No C compiler: {named}. Install one (apt install gcc), or set CC.")
    return found


@cache
def tool_version(tool: str) -> str:
    try:
        return f"{tool}\n{run_tool(tool, '--version').decode(errors='replace')}"
    except CompileError:
        return f"{tool} {os.stat(tool).st_mtime_ns}"


@cache
def _direct_link(compiler: str, names: tuple[str, ...]) -> tuple[str, ...]:
    """The linker, then these libraries and the compiler's own; nothing if any is missing."""
    asked = [
        "-print-prog-name=ld",
        *(f"-print-file-name={name}" for name in names),
        "-print-libgcc-file-name",
    ]
    try:
        linker, *libraries = (run_tool(compiler, question).decode().strip() for question in asked)
    except CompileError:
        return ()
    found = shutil.which(linker)
    return (found, *libraries) if found and all(Path(each).is_absolute() for each in libraries) else ()


def link_directly(
    compiler: str, library: Path, *objects_and_options: object, with_libc: bool = False
) -> bool:
    """Going through the compiler's driver takes several times as long. False where it cannot be avoided."""
    names = ("libm.so.6", "libc.so.6") if with_libc else ("libm.so.6",)
    if compiler != c_compiler() or not (direct := _direct_link(compiler, names)):
        return False
    linker, *libraries = direct
    run_tool(
        linker,
        "-shared",
        "--eh-frame-hdr",
        "-z",
        "noexecstack",
        "-o",
        library,
        *objects_and_options,
        *libraries,
    )
    return True


@dataclass(frozen=True)
class Toolchain:
    """Where objects become an artifact: `build_func` is "default", "ndk", or `f(output, objects)`."""

    build_func: BuildFunc = "default"
    cross_compiler: str | None = None

    def compiler(self, target: Target) -> str | None:
        """The C compiler for `target`; None for another architecture that has none here."""
        if self.build_func == "ndk":
            if not os.environ.get("TVM_NDK_CC"):
                raise SetupError('build_func="ndk" needs TVM_NDK_CC to name the NDK\'s compiler.')
            return find_tool(os.environ["TVM_NDK_CC"], "as TVM_NDK_CC")
        if self.cross_compiler:
            return find_tool(self.cross_compiler, "as the cross-compiler")
        return shutil.which(f"{machine_of(target)}-linux-gnu-gcc") if is_cross(target) else host_compiler()

    def identity(self, target: Target) -> str:
        """For cache keys. What a function does cannot be known, so its artifacts are never reused."""
        if callable(self.build_func):
            return uuid.uuid4().hex
        compiler = self.compiler(target)
        return tool_version(compiler) if compiler else "unlinked"

    def link(self, objects: Sequence[Path], target: Target, folder: Path) -> Path:
        """Links generated objects into a shared library where possible; else the device will."""
        if callable(self.build_func):
            output = folder / f"kernel.{getattr(self.build_func, 'output_format', 'so')}"
            self.build_func(str(output), [str(path) for path in objects])
            if not output.is_file():
                raise CompileError(f"error: build_func did not write its first argument, {output.name}.")
            return output
        compiler = self.compiler(target)
        if compiler is None:
            with tarfile.open(folder / "kernel.tar", "w") as archive:
                for path in objects:
                    archive.add(path, path.name)
            return folder / "kernel.tar"
        library = folder / "kernel.so"
        if not link_directly(compiler, library, *objects):
            run_tool(compiler, "-shared", "-fPIC", "-o", library, *objects, "-lm")
        return library
