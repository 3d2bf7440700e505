"""What looks wrong with this machine. It explains a control's failure, and never decides who is to blame."""

import contextlib
import os
import resource
import tempfile

import psutil

LASTING_SECONDS = 15.0  # A fault of this machine that lasts longer stops the run.
_LITTLE_DISK_BYTES = 16 << 20
_AMPLE_MEMORY_BYTES = 4 << 30
_LOW_LIMITS = {
    "-f": (resource.RLIMIT_FSIZE, "file size", 64 << 20),
    "-v": (resource.RLIMIT_AS, "address space", 8 << 30),
    "-d": (resource.RLIMIT_DATA, "data size", 4 << 30),
    "-n": (resource.RLIMIT_NOFILE, "open files", 256),
    "-u": (resource.RLIMIT_NPROC, "processes", 256),
    "-t": (resource.RLIMIT_CPU, "processor time", 600),
}


def memory_is_taken() -> bool:
    """Whether others hold so much memory that a reasonable kernel could run out."""
    memory = psutil.virtual_memory()
    return bool(memory.available < min(memory.total // 4, _AMPLE_MEMORY_BYTES))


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
        causes.append("Other programs hold most of the memory: end some.")
    return " ".join(causes) or "Check TMPDIR, `ulimit -a` and the free memory, and run `tunefarm doctor`."
