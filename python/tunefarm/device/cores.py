"""Which cores we may use, and host-wide leases on them.

A lease is a flock on the core's own folder in sysfs: every user can take it, it leaves no file,
and it ends with its holder. TUNEFARM_LOCK_DIR names a folder of lock files to use instead.
"""

import fcntl
import math
import os
import random
import tempfile
import time
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from types import TracebackType
from typing import Self

from tunefarm.support.errors import InputError
from tunefarm.support.machine import CPU_ROOT
from tunefarm.support.surroundings import MachineFault

CGROUP_ROOT = Path("/sys/fs/cgroup")
MAX_CPU_NUMBER = 8191
_RETRY_SECONDS = 0.002
# Runs under a quota cannot see each other from their containers, so each picks its cores by chance.
_QUOTA_SEED = random.SystemRandom().randrange(1 << 30)


def parse_cores(text: str) -> list[int]:
    """A list such as "0-3,8", as taskset and sysfs write it."""
    cores: set[int] = set()
    for part in text.split(","):
        first, dash, last = (piece.strip() for piece in part.partition("-"))
        last = last if dash else first
        if not (first.isdecimal() and last.isdecimal() and int(first) <= int(last) <= MAX_CPU_NUMBER):
            raise InputError(f"{text!r} is not a list of cores. Write it like 0-3,8.")
        cores.update(range(int(first), int(last) + 1))
    return sorted(cores)


def quota_cores(root: Path = CGROUP_ROOT, membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest CPU quota on this process's cgroup or its ancestors, in cores."""
    quota = math.inf
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for folder in (root / controllers / step for step in (relative, *relative.parents)):
            words = _read(folder / "cpu.max") or " ".join(
                _read(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
            )
            if len(pair := words.split()) == 2 and pair[0].isdecimal():
                quota = min(quota, int(pair[0]) / int(pair[1]))
    return quota


def usable_cores() -> list[int]:
    """The affinity mask, cut down to the cgroup's quota: running on more would get timing throttled."""
    allowed = sorted(os.sched_getaffinity(0))
    quota = quota_cores()
    if quota >= len(allowed):
        return allowed
    physical = physical_cores(allowed)
    random.Random(_QUOTA_SEED).shuffle(physical)
    spread = sorted(physical, key=_speed, reverse=True)
    spread += [core for core in allowed if core not in spread]
    return sorted(spread[: max(int(quota), 1)])


@cache
def siblings(core: int) -> tuple[int, ...]:
    listed = _read(CPU_ROOT / f"cpu{core}/topology/thread_siblings_list")
    return tuple(parse_cores(listed)) if listed else (core,)


def physical_cores(cores: Iterable[int]) -> list[int]:
    """One of `cores` from each physical core."""
    return sorted({siblings(core): core for core in sorted(cores, reverse=True)}.values())


def for_timing(cores: Iterable[int]) -> list[int]:
    """The best first: performance cores, and among equals the high ones, which take fewer interrupts."""
    return sorted(cores, key=lambda core: (_speed(core), core), reverse=True)


def _speed(core: int) -> tuple[bool, int, int]:
    """Higher for a performance core. Where the kernel does not say which those are, only they have SMT."""
    return (*_kind(CPU_ROOT, core), len(siblings(core)))


@cache
def _kind(root: Path, core: int) -> tuple[bool, int]:
    efficient = _read(root.parent.parent / "cpu_atom/cpus")  # Intel's; ARM gives capacities.
    capacity = int(_read(root / f"cpu{core}/cpu_capacity") or 1024)
    return not efficient or core not in parse_cores(efficient), round(capacity / 128)


def split_cores(threads: int) -> tuple[list[int], list[int]]:
    """Cores for building and cores for timing. On a small machine they are the same, and take turns."""
    usable = usable_cores()
    physical = physical_cores(usable)
    if len(physical) - threads < 3:
        return usable, usable
    timing = sorted(for_timing(physical)[:threads])
    taken = {sibling for core in timing for sibling in siblings(core)}
    return [core for core in usable if core not in taken], timing


class CoreLease:
    """Holds `count` of `cores` (all of them by default) for the length of a `with` block.

    Timing takes a core for itself, SMT siblings included; builds share theirs. After `wait_seconds`
    the block runs regardless and `granted` is False, so that a frozen holder cannot stop the host.
    """

    def __init__(
        self,
        cores: Sequence[int],
        count: int | None = None,
        *,
        shared: bool = False,
        wait_seconds: float = 30.0,
    ) -> None:
        physical = physical_cores(cores)
        self._offered = for_timing(physical)
        self._count = min(count or len(physical), len(physical))
        # More threads than physical cores spill onto the siblings of the leased ones.
        self._spill = [core for core in cores if core not in physical][: max((count or 0) - len(physical), 0)]
        self._mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        self._wait_seconds = wait_seconds
        self._locks: dict[int, int] = {}
        self.cores: list[int] = []
        self.granted = False

    def __enter__(self) -> Self:
        deadline = time.monotonic() + self._wait_seconds
        while not self._try() and time.monotonic() < deadline:
            time.sleep(_RETRY_SECONDS)
        self.granted = len(self._locks) == self._count
        self.cores = sorted([*(self._locks if self.granted else self._offered[: self._count]), *self._spill])
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._release()

    def _try(self) -> bool:
        for core in [each for each in self._offered if each not in self._locks]:
            first = siblings(core)[0]
            lock = open_lock(CPU_ROOT / f"cpu{first}", f"core-{first}")
            try:
                fcntl.flock(lock, self._mode | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(lock)
                continue
            self._locks[core] = lock
            if len(self._locks) == self._count:
                return True
        # Timing that held some while waiting for the rest could deadlock. Builds keep what they have, or they
        # would need a moment at which every device of this machine is idle at once.
        if self._mode == fcntl.LOCK_EX:
            self._release()
        return False

    def _release(self) -> None:
        while self._locks:
            lock = self._locks.popitem()[1]
            fcntl.flock(lock, fcntl.LOCK_UN)  # Closing is not enough once a child has inherited it.
            os.close(lock)


def open_lock(own_folder: Path, name: str) -> int:
    """What to flock: the hardware's folder in sysfs, or else a file called after `name`."""
    folder = os.environ.get("TUNEFARM_LOCK_DIR")
    if not folder and own_folder.is_dir():
        return os.open(own_folder, os.O_RDONLY)
    path = Path(folder or tempfile.gettempdir(), f"{name}.lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
    except OSError as error:
        raise MachineFault(
            f"Cannot open the lock {path}: {error.strerror}. Set TUNEFARM_LOCK_DIR to a writable folder."
        ) from None


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
