"""Finding, measuring and ending trees of Linux processes."""

import contextlib
import ctypes
import os
import signal as signals
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

# A process in an uninterruptible system call outlives SIGKILL, so no wait for a death is longer than this.
_EXITING_FLAG = 0x4  # PF_EXITING, in the flags of /proc/PID/stat.
DEATH_WAIT_SECONDS = 5.0

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_libc = ctypes.CDLL(None, use_errno=True)


def _prctl(option: int, value: int) -> None:
    if _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def die_with_parent(parent: int | None = None, *, signal: int = signals.SIGKILL) -> None:
    """Has the kernel send `signal` to this process when the thread that forked it ends.

    Pass the `parent` pid, read before the fork, to cover a parent that has died already.
    """
    _prctl(_PR_SET_PDEATHSIG, signal)
    if parent is not None and os.getppid() != parent:
        os.kill(os.getpid(), signal)


def adopt_orphans() -> None:
    """Makes this process the parent of its orphaned descendants, so that none can leave its tree."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def describe_exit(signal: int | None, exit_code: int | None) -> str:
    """How a process ended, in words: "killed by SIGSEGV (segmentation fault)"."""
    if not signal:
        return "ended for an unknown reason" if exit_code is None else f"exited with code {exit_code}"
    try:
        name = signals.Signals(signal).name
    except ValueError:
        return f"killed by signal {signal}"
    meaning = signals.strsignal(signal) or "unknown"
    return f"killed by {name} ({meaning[0].lower() + meaning[1:] if meaning[1].islower() else meaning})"


class _Stat(NamedTuple):
    parent: int
    session: int
    running: bool
    resident_bytes: int


def _read(path: str) -> bytes:
    """A /proc file, or nothing if its process has gone. psutil takes several times as long per process."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 16384)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def _stat(pid: int) -> _Stat | None:
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split(None, 22)
    if not fields:
        return None
    # A process whose first thread has ended shows as a zombie while its other threads run.
    running = fields[0] not in b"ZX" or int(fields[17]) > 1
    return _Stat(int(fields[1]), int(fields[3]), running, int(fields[21]) * _PAGE_BYTES)


def _all_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def _stats(pids: Iterable[int]) -> dict[int, _Stat]:
    return {pid: stat for pid in pids if (stat := _stat(pid))}


def _beneath(roots: Iterable[int], stats: dict[int, _Stat], spare: Collection[int] = ()) -> set[int]:
    children = defaultdict(list)
    for pid, stat in stats.items():
        if pid not in spare:
            children[stat.parent].append(pid)
    found: set[int] = set()
    frontier = list(roots)
    while frontier:
        below = children.pop(frontier.pop(), [])
        found.update(below)
        frontier += below
    return found


def descendants(pid: int, spare: Collection[int] = ()) -> set[int]:
    """Every process beneath `pid`, zombies too, leaving out the trees of those in `spare`."""
    return _beneath([pid], _stats(_all_pids()), spare)


def send_signal(pids: Iterable[int], signal: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal)


def _kill_and_wait(pids: set[int], deadline: float) -> None:
    send_signal(pids, signals.SIGKILL)
    while any(stat.running for stat in _stats(pids).values()) and time.monotonic() < deadline:
        time.sleep(0.0005)


def kill_tree(pid: int) -> None:
    """Ends `pid`, its descendants, and the rest of any session that one of them leads. Reaps none.

    Each is stopped first, so that it cannot fork a child that the search would miss.
    """
    if pid <= 1 or pid == os.getpid():
        raise ValueError(f"kill_tree needs the id of another process, not {pid}.")
    deadline = time.monotonic() + DEATH_WAIT_SECONDS
    targets: set[int] = set()
    fresh = {pid}
    try:
        while fresh and time.monotonic() < deadline:
            targets |= fresh
            send_signal(fresh, signals.SIGSTOP)
            stats = _stats(_all_pids() - {os.getpid()})
            fresh = _beneath(targets, stats) | {p for p, stat in stats.items() if stat.session in targets}
            fresh -= targets
    finally:
        _kill_and_wait(targets | fresh, deadline)


def kill_session(leader: int) -> None:
    """Ends what is left of a session. A dead leader's id is not reused while any of it is left."""
    for pid, stat in _stats(_all_pids()).items():
        if stat.session == leader and stat.running:
            kill_tree(pid)


def kill_descendants(pid: int) -> None:
    """Ends everything beneath `pid`, which has called `adopt_orphans`, and leaves it running."""
    deadline = time.monotonic() + DEATH_WAIT_SECONDS
    while time.monotonic() < deadline:
        stats = _stats(_all_pids())
        running = {found for found in _beneath([pid], stats) if stats[found].running}
        if not running:
            return
        _kill_and_wait(running, deadline)


def reap_children() -> list[tuple[int, int]]:
    """The id and wait status of each child that has ended."""
    reaped = []
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            reaped.append(child)
    return reaped


def kernel_oom_kills() -> int:
    """How many processes the kernel has killed for want of memory since boot."""
    return _field(_read("/proc/vmstat"), b"\noom_kill ") or 0


def _field(text: bytes, label: bytes) -> int | None:
    rest = text.partition(label)[2]
    return int(rest.split(None, 1)[0]) if rest else None


class ProcessTree:
    """A process and its descendants, whose memory is cheap to poll: any other process is read only once."""

    def __init__(self, pid: int) -> None:
        self._members = {pid}
        self._seen: set[int] = set()

    def _sizes(self) -> dict[int, int]:
        present = _all_pids()
        self._members &= present
        newcomers = _stats(present - self._seen)
        self._members |= _beneath(self._members, newcomers)
        # One whose parent died during the search is being adopted, and needs another look.
        placed = (self._seen & present) | newcomers.keys() | {0}
        self._seen = present - {pid for pid, stat in newcomers.items() if stat.parent not in placed}
        return {pid: stat.resident_bytes for pid, stat in _stats(self._members).items()}

    def exceeds(self, limit_bytes: int) -> bool:
        """Whether the tree's resident memory is above the limit, counting pages that it shares once."""
        sizes = self._sizes()
        if sum(sizes.values()) <= limit_bytes:
            return False
        if max(sizes.values()) > limit_bytes:
            return True
        # Proportional sizes take milliseconds to read, so they only settle the doubtful case.
        shares = (_field(_read(f"/proc/{pid}/smaps_rollup"), b"\nPss:") or 0 for pid in sizes)
        return sum(shares) * 1024 > limit_bytes


def is_exiting(pid: int) -> bool:
    """Whether the kernel has begun to end the process, which it does before it closes its files."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            flags = int(file.read().rpartition(b")")[2].split()[6])
    except (FileNotFoundError, ProcessLookupError):
        return True
    return bool(flags & _EXITING_FLAG)
