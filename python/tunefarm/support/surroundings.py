"""Faults of the machine rather than of a candidate, and what looks wrong once a control has failed."""

import contextlib
import os
import resource
import tempfile
from pathlib import Path

import psutil

from tunefarm.support.errors import SetupError

LASTING_SECONDS = 15.0  # A fault of this machine that lasts longer stops the run.
_LITTLE_DISK_BYTES = 16 << 20
_AMPLE_MEMORY_BYTES = 4 << 30
_CGROUP_MEMORY = {  # Versions 2 and 1.
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
MEMORY_TAKEN = "Other programs hold most of the memory: end some."
_LOW_LIMITS = {
    "-f": (resource.RLIMIT_FSIZE, "file size", 64 << 20),
    "-v": (resource.RLIMIT_AS, "address space", 8 << 30),
    "-d": (resource.RLIMIT_DATA, "data size", 4 << 30),
    "-n": (resource.RLIMIT_NOFILE, "open files", 256),
    "-u": (resource.RLIMIT_NPROC, "processes", 256),
    "-t": (resource.RLIMIT_CPU, "processor time", 600),
}


class MachineFault(SetupError):
    """The machine cannot do what any candidate needs. It may recover, so the work is tried again."""


def memory_is_taken(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> bool:
    """Whether others hold so much of the machine's or a cgroup's memory that a kernel could run out."""
    memory = psutil.virtual_memory()
    budgets = [(memory.total, memory.available), *_cgroup_budgets(root, membership)]
    return any(available < min(total // 4, _AMPLE_MEMORY_BYTES) for total, available in budgets)


def _cgroup_budgets(root: Path, membership: Path) -> list[tuple[int, int]]:
    """The limit and what is left of it, for each cgroup that has one. File pages can be had back."""
    budgets = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers not in _CGROUP_MEMORY:
            continue
        limit_file, used_keys = _CGROUP_MEMORY[controllers]
        relative = Path(group.lstrip("/"))
        for folder in (root / controllers / step for step in (relative, *relative.parents)):
            with contextlib.suppress(OSError, ValueError, KeyError):  # No limit here.
                limit = int((folder / limit_file).read_text())
                counts = dict(each.split() for each in (folder / "memory.stat").read_text().splitlines())
                budgets.append((limit, limit - sum(int(counts[key]) for key in used_keys)))
    return budgets


def explained(error: BaseException) -> str:
    """The error that stopped a control, then its likely causes."""
    text = str(error).rstrip(".") or type(error).__name__
    return f"{text}." if isinstance(error, MachineFault) else f"{text}. {likely_causes()}"


def likely_causes() -> str:
    """Each with its fix."""
    folder = os.environ.get("TMPDIR") or tempfile.tempdir or "/tmp"
    causes = []
    with contextlib.suppress(OSError):
        disk = os.statvfs(folder)
        is_full = disk.f_bavail * disk.f_frsize < _LITTLE_DISK_BYTES or (disk.f_files and disk.f_favail < 16)
        if disk.f_flag & (os.ST_RDONLY | os.ST_NOEXEC):
            mount = "read-only" if disk.f_flag & os.ST_RDONLY else "noexec"
            causes.append(f"The temporary folder is mounted {mount}: set TMPDIR to another place.")
        elif is_full:
            causes.append("The temporary folder is full: free some space, or set TMPDIR to another place.")
    for flag, (limit, name, low) in _LOW_LIMITS.items():
        if 0 <= resource.getrlimit(limit)[0] < low:
            causes.append(f"The limit on {name} is low: raise `ulimit {flag}`.")
    if memory_is_taken():
        causes.append(MEMORY_TAKEN)
    return " ".join(causes) or "Check TMPDIR, `ulimit -a` and the free memory, and run `tunefarm doctor`."
