"""Running another program to its end, within limits on its output, its folder and its processes.

The caller is a process of the pool's, whose owner limits the time and memory of its whole tree.
"""

import contextlib
import fcntl
import itertools
import os
import resource
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tunefarm.pool import processes

TEMPORARY = "tmp"  # The subfolder that is a program's TMPDIR.
MAX_OUTPUT_BYTES = 256 << 20
_MAX_PROCESSES = 256  # And four more for each core that it may use.
_SPARE_TASKS = 4096  # The kernel's own limit, for a program that forks faster than it can be watched.
_ENTRY_BYTES = 16 << 10  # The least that a file counts for, so that empty ones are limited too.
_WATCH_SECONDS = 0.05
_TAIL_BYTES = 16 << 10


class LimitPassed(Exception):
    """The message completes "The program ..."."""


@dataclass(frozen=True)
class Finished:
    code: int  # As subprocess gives it.
    seconds: float
    stdout: bytes
    stderr: bytes  # Its end.

    @property
    def ending(self) -> str:
        return processes.describe_exit(max(-self.code, 0), self.code)


def entries(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    """All that lies beneath it, each folder before its contents. Links are not followed."""
    waiting = [str(folder)]
    while waiting:
        with contextlib.suppress(OSError), os.scandir(waiting.pop()) as listing:
            for each in listing:
                with contextlib.suppress(OSError):  # The program may be removing it.
                    yield each.path, each.stat(follow_symlinks=False)
                    if each.is_dir(follow_symlinks=False):
                        waiting.append(each.path)


def run_program(
    words: Sequence[str],
    root: Path,
    cwd: Path,
    env: Mapping[str, str],
    disk_limit_bytes: int,
    stdin: Path | None = None,
) -> Finished:
    """With no shell. What it leaves running is ended. Raises LimitPassed, or OSError if it cannot start.

    It may add `disk_limit_bytes` to `root`, which holds its TEMPORARY folder too.
    """
    processes.adopt_orphans()
    with contextlib.ExitStack() as stack:
        # Files in memory: reading a pipe would take the core from the program at each of its writes.
        stdout, stderr = (stack.enter_context(open(os.memfd_create("output"), "rb")) for _ in range(2))
        for each in (stdout, stderr):
            fcntl.fcntl(each, fcntl.F_SETFL, os.O_APPEND)
        source = stack.enter_context(open(stdin or os.devnull, "rb"))
        variables = {**os.environ, "TMPDIR": str(root / TEMPORARY), "PWD": str(cwd), **env}
        with contextlib.closing(_Watch(root, (stdout.fileno(), stderr.fileno()), disk_limit_bytes)) as watch:
            began = time.perf_counter()
            program = subprocess.Popen(
                words, stdin=source, stdout=stdout, stderr=stderr, cwd=cwd, env=variables
            )
            watch.confine(program.pid)
            code = program.wait()
            seconds = time.perf_counter() - began
        if reason := watch.reason or watch.passed_limit(is_over=True, is_cut=code == -signal.SIGXFSZ):
            raise LimitPassed(reason)
        stdout.seek(0)
        stderr.seek(max(stderr.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        return Finished(code, seconds, stdout.read(), stderr.read())


class _Watch:
    """A thread that ends the program once it passes a limit.

    It shares the program's core, so it does little.
    """

    def __init__(self, root: Path, streams: Sequence[int], disk_limit_bytes: int) -> None:
        self.reason = ""
        self._root, self._streams, self._disk_limit_bytes = root, streams, disk_limit_bytes
        self._bystanders = processes.children(os.getpid())
        self._held_bytes, self._free_bytes = self._held(), self._free()
        self._most_processes = _MAX_PROCESSES + 4 * len(os.sched_getaffinity(0))
        tasks = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
        self._limits = {
            resource.RLIMIT_NPROC: tasks + _SPARE_TASKS,
            resource.RLIMIT_FSIZE: max(disk_limit_bytes + self._held_bytes, MAX_OUTPUT_BYTES) + 1,
        }
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def confine(self, pid: int) -> None:
        for kind, limit in self._limits.items():
            soft, hard = resource.getrlimit(kind)
            if soft == resource.RLIM_INFINITY or limit < soft:
                with contextlib.suppress(OSError):
                    resource.prlimit(pid, kind, (limit, hard))

    def passed_limit(self, is_over: bool = False, is_cut: bool = False) -> str:
        if sum(os.fstat(each).st_size for each in self._streams) > MAX_OUTPUT_BYTES:
            return f"printed more than the limit of {MAX_OUTPUT_BYTES >> 20} MiB."
        family = itertools.chain.from_iterable(map(processes.tree, self._children()))
        if next(itertools.islice(family, self._most_processes, None), None):
            return f"had more than the limit of {self._most_processes} processes at once."
        # Adding up a folder is slow, so it waits until the file system has lost much room.
        free = self._free()
        lost = max(before - now for before, now in zip(self._free_bytes, free, strict=True))
        if is_over or lost > self._disk_limit_bytes / 8:
            self._free_bytes = free
            if is_cut or self._held() - self._held_bytes > self._disk_limit_bytes:
                return (
                    f"wrote more than the limit of {self._disk_limit_bytes / 2**20:,.0f} MiB to its folder. "
                    "If it needs more, raise disk_limit_bytes=."
                )
        return ""

    def close(self) -> None:
        self._over.set()
        self._thread.join()
        while left := self._children():
            self._kill()
            for pid in left:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(pid, 0)

    def _watch(self) -> None:
        while not self._over.wait(_WATCH_SECONDS):
            self.reason = self.reason or self.passed_limit()
            if self.reason:
                self._kill()

    def _kill(self) -> None:
        for pid in self._children():  # Each is ended before its children are listed, so it adds none.
            processes.send_signal(processes.tree(pid), signal.SIGKILL)

    def _children(self) -> set[int]:
        return processes.children(os.getpid()) - self._bystanders

    def _held(self) -> int:
        return sum(max(status.st_blocks * 512, _ENTRY_BYTES) for _, status in entries(self._root))

    def _free(self) -> tuple[int, int]:
        """By the file system's blocks, and by its inodes."""
        with contextlib.suppress(OSError):  # The program may have removed its folder.
            status = os.statvfs(self._root)
            return status.f_bfree * status.f_frsize, status.f_ffree * _ENTRY_BYTES
        return 0, 0
