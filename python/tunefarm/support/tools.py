"""Running compilers, linkers and their like."""

import os
import re
import subprocess
from functools import cache
from pathlib import Path

from tunefarm.support.errors import SetupError
from tunefarm.support.machine import c_compiler, find_command

Command = tuple[str, ...]  # A program, with any options that always go with it.
_COMPLAINT = re.compile(r"(^|\s)(error( #\S+)?\s*:|undefined (reference|symbol))", re.IGNORECASE)


class CompileError(Exception):
    """A compiler or linker refused the program."""

    def __init__(self, output: str) -> None:
        lines = output.strip().splitlines() or ["The compiler failed without a message."]
        culprits = (line for line in lines if _COMPLAINT.search(line))
        super().__init__(next(culprits, lines[-1]))
        self.output = output


def run_tool(tool: Command, *arguments: object, cwd: Path | None = None) -> bytes:
    """The tool's standard output; CompileError if it fails."""
    try:
        done = subprocess.run(
            [*tool, *map(str, arguments)], cwd=cwd, capture_output=True, stdin=subprocess.DEVNULL
        )
    except OSError as error:
        raise SetupError(f"Cannot run {tool[0]}: {error.strerror}. Run tunefarm doctor.") from None
    if done.returncode:
        raise CompileError(done.stderr.decode(errors="replace"))
    return done.stdout


def find_tool(name: str, purpose: str) -> Command:
    if not (found := find_command(name)):
        raise SetupError(f"Cannot find {name!r}, which is needed {purpose}. Install it, or put it on PATH.")
    return found


def host_compiler() -> Command:
    found = c_compiler()
    if not found:
        named = (
            f"CC names {os.environ['CC']!r}, which is not on PATH" if os.environ.get("CC") else "none on PATH"
        )
        raise SetupError(f"No C compiler: {named}. Install one (apt install gcc), or set CC.")
    return found


@cache
def tool_version(tool: Command) -> str:
    try:
        return f"{' '.join(tool)}\n{run_tool(tool, '--version').decode(errors='replace')}"
    except CompileError:
        return f"{' '.join(tool)} {os.stat(tool[0]).st_mtime_ns}"


@cache
def companion(compiler: Command, name: str) -> Command:
    """The linker or another of binutils that goes with a compiler."""
    return find_tool(run_tool(compiler, f"-print-prog-name={name}").decode().strip(), "to link")
