"""The fault drill's farm, and the faults that are made in it. They touch only the drill's own processes."""

import contextlib
import os
import random
import resource
import signal
import subprocess
import time
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import psutil

from tunefarm import TunefarmError
from tunefarm.cli.local_farm import LocalFarm

# A limit on file size stands for a full folder, and one on address space for memory that others hold.
LIMITS = {
    "file size": (resource.RLIMIT_FSIZE, 1024),
    "open files": (resource.RLIMIT_NOFILE, 4),
    "address space": (resource.RLIMIT_AS, 1 << 20),
}
DEAR_ROUNDS = 4  # A fault that starts a server again is made in only one round of so many.


def family(pid: int) -> list[psutil.Process]:
    with contextlib.suppress(psutil.NoSuchProcess):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def set_limit(processes: list[psutil.Process], kind: int, soft: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.rlimit(kind, (soft, resource.getrlimit(kind)[1]))


class Trouble:
    def __init__(self, farm: LocalFarm, folder: Path, good: int, rng: random.Random) -> None:
        self.made: Counter[str] = Counter()
        self.sick_was_set_aside = False
        self._farm, self._folder, self._rng = farm, folder, rng
        (older := folder / "older" / "apache_tvm-0.20.0.dist-info").mkdir(parents=True)
        (older / "METADATA").write_text("Metadata-Version: 2.1\nName: apache-tvm\nVersion: 0.20.0\n")
        path = os.pathsep.join([str(older.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
        self._kinds = {
            "sick": {"DRILL_SICK": "1"},  # Every answer is wrong there.
            "slow": {"DRILL_SLOWNESS": "3"},
            "unlike": {"PYTHONPATH": path},
            **{f"good {number}": {} for number in range(good)},
        }
        self._devices: dict[str, subprocess.Popen[bytes]] = {}
        self._revive()

    def attend(self, tuner: subprocess.Popen[bytes], log: Path, calm: bool) -> None:
        """Until the run ends: every kind of fault in a random order, again and again, unless `calm`."""
        self._tuner = tuner
        while tuner.poll() is None and (calm or not log.exists() or not log.stat().st_size):
            self._wait(0.1)
        cheap = {
            "kill a device's helper": lambda: self._kill_one(family(self._device().pid)[1:]),
            "kill the run's helper": lambda: self._kill_one(family(tuner.pid)[1:]),
            "suspend a device": lambda: self._freeze(self._device().pid),
            "suspend the run": lambda: self._freeze(tuner.pid),
            "suspend the tracker": lambda: self._freeze(self._farm.tracker.pid),
            **{f"limit a device's {name}": partial(self._limit, name, None) for name in LIMITS},
            **{f"limit the run's {name}": partial(self._limit, name, tuner.pid) for name in LIMITS},
        }
        dear = {
            "kill a device": lambda: self._device().kill(),
            "kill a board": lambda: send(family(self._device().pid), signal.SIGKILL),
            "drain a device": lambda: self._device().terminate(),
            "kill the tracker": self._farm.start_tracker,
        }
        rounds = 0
        while tuner.poll() is None:
            faults = cheap | dear if rounds % DEAR_ROUNDS == 0 else cheap
            for name in self._rng.sample(list(faults), len(faults)):
                self._wait(self._rng.uniform(0.2, 1) * min(1 + 2 * rounds, 4))
                if tuner.poll() is None:
                    self.made[name] += 1
                    faults[name]()
            rounds += 1

    def _wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._tuner.wait(seconds)
        self._revive()
        with contextlib.suppress(TunefarmError):
            reasons = (each.reason for each in self._farm.status().devices if each.state == "set_aside")
            self.sick_was_set_aside |= any("has passed before" in reason for reason in reasons)

    def _revive(self) -> None:
        """Starts each device that is not running, as its service manager would."""
        for name, variables in self._kinds.items():
            if name not in self._devices or self._devices[name].poll() is not None:
                (pid_file := self._folder / f"{name}.pid").write_text("")
                own = {"DRILL_SLOWNESS": "1", "DRILL_SERVER": str(pid_file)}
                own["TUNEFARM_LOCK_DIR"] = str(self._folder / name)  # Boards do not share their cores.
                with mock.patch.dict(os.environ, own | variables):
                    self._devices[name] = self._farm.add_device()
                pid_file.write_text(str(self._devices[name].pid))

    def _device(self) -> subprocess.Popen[bytes]:
        return self._devices[
            self._rng.choice([name for name in self._kinds if name not in ("sick", "unlike")])
        ]

    def _kill_one(self, helpers: list[psutil.Process]) -> None:
        chosen = self._rng.random()
        send(helpers[int(chosen * len(helpers)) :][:1], signal.SIGKILL)

    def _freeze(self, pid: int) -> None:
        """Leaves alone a candidate that its supervisor has frozen between turns."""
        running = []
        for process in family(pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_STOPPED:
                    process.suspend()
                    running.append(process)
        try:
            time.sleep(self._rng.choice([0.3, 1, 2.5]))  # The longest is over the run's time limit.
        finally:
            send(running, signal.SIGCONT)

    def _limit(self, name: str, pid: int | None) -> None:
        """Of the helpers below a device's server or below the run, for a moment."""
        (kind, low), pid = LIMITS[name], pid or self._device().pid
        set_limit(family(pid)[1:], kind, low)
        time.sleep(self._rng.choice([0.2, 1]))
        for _ in range(2):  # One may be forked between the listing and the setting.
            set_limit(family(pid)[1:], kind, resource.getrlimit(kind)[0])
