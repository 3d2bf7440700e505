"""What this machine is: for records, and for telling a wrong device from a bad candidate."""

import importlib.metadata
import os
import shlex
import shutil
from functools import cache
from pathlib import Path

from tunefarm.support.errors import SetupError

CPU_ROOT = Path("/sys/devices/system/cpu")
_COMPILERS = ("cc", "gcc", "clang")
_ALIASES = {"arm64": "aarch64", "amd64": "x86_64"}


def architecture(name: str) -> str:
    """The architecture of a target triple or of `uname -m`, under one spelling."""
    first = name.split("-")[0].lower()
    return _ALIASES.get(first, "arm" if first.startswith(("armv", "thumb")) else first)


@cache
def cpu_info() -> dict[str, str]:
    try:
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return {}
    return {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())
    }


@cache
def package_version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return ""


def last_level_cache_bytes() -> int:
    sizes = [path.read_text().strip() for path in CPU_ROOT.glob("cpu0/cache/index*/size")]
    units = {"K": 1 << 10, "M": 1 << 20}
    return max((int(size[:-1]) * units[size[-1]] for size in sizes if size[-1:] in units), default=32 << 20)


def cache_folder() -> Path:
    """Where built files are kept between runs."""
    if chosen := os.environ.get("TUNEFARM_CACHE_DIR"):
        return Path(chosen).absolute()
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tunefarm").absolute()
    except RuntimeError:
        raise SetupError(
            "This user has no home folder for built files. Set TUNEFARM_CACHE_DIR to a writable folder."
        ) from None


def c_compiler() -> tuple[str, ...]:
    """The words of its command, or none. As for make, CC may hold options or begin with a launcher."""
    return next(
        filter(None, map(find_command, [os.environ["CC"]] if os.environ.get("CC") else _COMPILERS)), ()
    )


def find_command(text: str) -> tuple[str, ...]:
    """A program's name or path, or that with options, as words that begin with its whole path."""
    if found := shutil.which(text):
        return (found,)
    try:
        words = shlex.split(text)
    except ValueError:
        return ()
    return (found, *words[1:]) if words and (found := shutil.which(words[0])) else ()
