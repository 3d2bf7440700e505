"""Starting, freezing, measuring and ending trees of Linux processes. Every fork of ours is here."""

import contextlib
import ctypes
import gc
import itertools
import os
import resource
import signal as signals
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

_EXITING_FLAG = 0x4  # PF_EXITING, in the flags of /proc/PID/stat.
# A process in an uninterruptible system call outlives SIGKILL, so no wait for a death is longer than this.
DEATH_WAIT_SECONDS = 5.0

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
_HANDLED = (signals.SIGINT, signals.SIGTERM, signals.SIGCHLD, signals.SIGHUP)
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
    with contextlib.suppress(OSError):  # qemu-user before 8 lacks it. Groups and sessions still reach most.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def fork(
    main: Callable[[], int | None],
    *,
    keep: Collection[int] | None = None,
    session: bool = False,
    on_orphaning: int = signals.SIGKILL,
) -> int:
    """Runs `main` in a child, whose exit code is what that returns. Gives the child's id.

    The child leads a group, or with `session` a session. It adopts its orphans, and gets the signal
    `on_orphaning` if this thread ends. With `keep`, it has only those descriptors and the standard three.
    """
    flush_streams()
    parent = os.getpid()
    # Until the child has dropped our handlers, a signal to it would wake us.
    mask = signals.pthread_sigmask(signals.SIG_BLOCK, _HANDLED)
    try:
        if pid := os.fork():
            return pid
        code = 1
        try:
            _leave_parent(parent, keep, session, on_orphaning)
            code = main() or 0
        except SystemExit as request:
            code = request.code & 0xFF if isinstance(request.code, int) else int(request.code is not None)
            if isinstance(request.code, str):
                print(request.code, file=sys.stderr)
        except BaseException:
            traceback.print_exc()
        finally:
            flush_streams()
            os._exit(code)
    finally:
        signals.pthread_sigmask(signals.SIG_SETMASK, mask)


def _leave_parent(parent: int, keep: Collection[int] | None, session: bool, on_orphaning: int) -> None:
    os.setsid() if session else os.setpgid(0, 0)
    signals.set_wakeup_fd(-1)
    # SIGSEGV too: TVM's handler takes so long over a backtrace that a crash can pass for a timeout.
    for number in (*_HANDLED, signals.SIGSEGV):
        signals.signal(number, signals.SIG_DFL)
    signals.pthread_sigmask(signals.SIG_SETMASK, {on_orphaning})  # One that can be blocked is waited for.
    die_with_parent(parent, signal=on_orphaning)
    adopt_orphans()
    # Crashes are routine here: a core dump would take seconds and litter the user's folder.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    if keep is not None:
        gc.freeze()  # Collecting an inherited file object would close whatever reuses its number.
        for low, high in itertools.pairwise(
            [2, *sorted(keep), resource.getrlimit(resource.RLIMIT_NOFILE)[0]]
        ):
            os.closerange(low + 1, high)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def children(pid: int) -> set[int]:
    """Cheap enough to ask on every turn of a candidate's."""
    if not _KERNEL_LISTS_CHILDREN:
        return {child for child, stat in _stats(_all_pids()).items() if stat.parent == pid}
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return set()
    return {int(child) for each in threads for child in _read(f"/proc/{pid}/task/{each}/children").split()}


def tree(pid: int) -> Iterator[int]:
    """`pid` and its descendants in any group or session, each before its children are looked for."""
    waiting = [pid]
    while waiting:
        yield (member := waiting.pop())
        waiting += children(member)


def freeze(pid: int) -> None:
    send_signal(tree(pid), signals.SIGSTOP)


def thaw(pid: int) -> None:
    """`pid` goes last, so that the caller is not still at work on its core while it is timed."""
    send_signal(reversed(list(tree(pid))), signals.SIGCONT)


def confine(pid: int, cores: Collection[int]) -> None:
    """Moves a tree to `cores`. Parents go first, so that a child born meanwhile is there already."""
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            os.sched_setaffinity(int(thread), cores)
    for child in children(pid):
        confine(child, cores)


def end_child(pid: int, spare: Collection[int] = ()) -> int:
    """Ends and reaps a child from `fork`, and all that it left to us. Gives its code as subprocess does.

    `spare` are this process's other children.
    """
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signals.SIGKILL)
    os.kill(pid, signals.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    while strays := children(os.getpid()).difference(spare):
        for stray in strays:
            kill_tree(stray)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(stray, 0)
    return code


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
    stopped: bool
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
    return _Stat(int(fields[1]), int(fields[3]), running, fields[0] == b"T", int(fields[21]) * _PAGE_BYTES)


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


def exceeds(pid: int, limit_bytes: int) -> bool:
    """Whether the tree's resident memory is above the limit, counting pages that it shares once."""
    sizes = {member: stat.resident_bytes for member, stat in _stats(tree(pid)).items()}
    if sum(sizes.values()) <= limit_bytes:
        return False
    if max(sizes.values()) > limit_bytes:
        return True
    # Proportional sizes take milliseconds to read, so they only settle the doubtful case.
    shares = (_field(_read(f"/proc/{member}/smaps_rollup"), b"\nPss:") or 0 for member in sizes)
    return sum(shares) * 1024 > limit_bytes


def is_stopped(pid: int) -> bool:
    return any(stat.stopped for stat in _stats([pid]).values())


def is_exiting(pid: int) -> bool:
    """Whether the kernel has begun to end the process, which it does before it closes its files."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            flags = int(file.read().rpartition(b")")[2].split()[6])
    except (FileNotFoundError, ProcessLookupError):
        return True
    return bool(flags & _EXITING_FLAG)
