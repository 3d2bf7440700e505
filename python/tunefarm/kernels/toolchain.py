"""Which compiler serves a target, and how objects become an artifact."""

import os
import tarfile
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

from tunefarm.support.errors import SetupError
from tunefarm.support.machine import find_command
from tunefarm.support.tools import (
    Command,
    CompileError,
    companion,
    find_tool,
    host_compiler,
    run_tool,
    tool_version,
)
from tunefarm.tvm_api.targets import Target, is_cross, machine_of

BuildFunc = str | Callable[[str, list[str]], object]


@cache
def direct_linker(compiler: Command, with_libc: bool = False) -> tuple[Command, Command]:
    """The linker's command, and the libraries to end with. The compiler's driver takes several times as long.

    Both are empty where the driver cannot be avoided.
    """
    asked = [f"-print-file-name={name}" for name in ("libm.so.6", "libc.so.6")[: 1 + with_libc]]
    try:
        libraries = tuple(
            run_tool(compiler, each).decode().strip() for each in (*asked, "-print-libgcc-file-name")
        )
        if compiler == host_compiler() and all(map(os.path.isabs, libraries)):
            return (*companion(compiler, "ld"), "-shared", "--eh-frame-hdr", "-z", "noexecstack"), libraries
    except (CompileError, SetupError):
        pass
    return (), ()


class ObjectCache(Protocol):
    def made(self, key: str, make: Callable[[], bytes]) -> bytes:
        """The object that is kept under `key`, which is made first if need be."""


@dataclass(frozen=True)
class Toolchain:
    """Where objects become an artifact: `build_func` is "default", "ndk", or `f(output, objects)`."""

    build_func: BuildFunc = "default"
    cross_compiler: str | None = None
    objects: ObjectCache | None = None  # For the parts that candidates share.

    def compiler(self, target: Target) -> Command:
        """The C compiler for `target`; Empty for another architecture that has none here."""
        if self.build_func == "ndk":
            if not os.environ.get("TVM_NDK_CC"):
                raise SetupError('build_func="ndk" needs TVM_NDK_CC to name the NDK\'s compiler.')
            return find_tool(os.environ["TVM_NDK_CC"], "as TVM_NDK_CC")
        if self.cross_compiler:
            return find_tool(self.cross_compiler, "as the cross-compiler")
        return find_command(f"{machine_of(target)}-linux-gnu-gcc") if is_cross(target) else host_compiler()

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
        if not compiler:
            with tarfile.open(folder / "kernel.tar", "w") as archive:
                for path in objects:
                    archive.add(path, path.name)
            return folder / "kernel.tar"
        library = folder / "kernel.so"
        linker, libraries = direct_linker(compiler)
        if linker:
            run_tool(linker, "-o", library, *objects, *libraries)
        else:
            run_tool(compiler, "-shared", "-fPIC", "-o", library, *objects, "-lm")
        return library
