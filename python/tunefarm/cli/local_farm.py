"""A whole farm on this machine's loopback address, for tests and examples."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

from tunefarm.device.cores import physical_cores, usable_cores
from tunefarm.farm.address import LOOPBACK
from tunefarm.farm.client import TrackerClient
from tunefarm.farm.status import FarmStatus
from tunefarm.farm.tls import Folder
from tunefarm.farm.wire import check_key
from tunefarm.pool import Scratch
from tunefarm.pool.processes import kill_tree
from tunefarm.support.closing import Closable
from tunefarm.support.errors import InputError, SetupError

_START_SECONDS = 120.0
_STOP_SECONDS = 5.0


class LocalFarm(Closable):
    """A tracker and `devices` device servers, each a real process. They end when this process does.

    The machine's cores are dealt out among the devices; where there are too few, devices take turns.
    `tls` is a member's certificate folder, and `device_arguments` are further flags of `tunefarm device`.
    """

    def __init__(
        self,
        devices: int = 2,
        key: str = "local",
        *,
        tls: Folder | None = None,
        device_arguments: Sequence[str] = (),
    ) -> None:
        if not isinstance(devices, int) or devices < 0:
            raise InputError(f"devices must be a whole number, 0 or more, not {devices!r}.")
        self.host = LOOPBACK
        self.port = 0
        self.key = check_key(key)
        self.tls = tls
        self.devices: list[subprocess.Popen[bytes]] = []
        self.tracker: subprocess.Popen[bytes] | None = None
        self._count = devices
        self._device_arguments = list(device_arguments)
        self._scratch = Scratch()
        self._log = self._scratch.path / "farm.log"
        self._lifeline = os.pipe()
        try:
            self.start_tracker()
            for device in [self._launch_device() for _ in range(devices)]:
                self._ready(device)
            self._wait_for_devices()
        except BaseException:
            self.close()
            raise

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    def status(self) -> FarmStatus:
        with TrackerClient(self.host, self.port, tls=self.tls) as client:
            return client.status()

    def start_tracker(self) -> None:
        """Starts the tracker, on the port that it had before. Any earlier one is killed."""
        if self.tracker is not None:
            _stop([self.tracker], 0)
        self.tracker = self._launch("tracker", "--port", str(self.port))
        self.port = self._ready(self.tracker)["port"]

    def add_device(self) -> subprocess.Popen[bytes]:
        """Starts one more device server, which joins the farm a moment after this returns."""
        device = self._launch_device()
        self._ready(device)
        return device

    def close(self) -> None:
        _stop(self.devices, _STOP_SECONDS)
        _stop([self.tracker] if self.tracker else [], _STOP_SECONDS)
        ends, self._lifeline = self._lifeline, (-1, -1)
        for end in ends:
            with contextlib.suppress(OSError):
                os.close(end)
        self._scratch.close()

    def _launch_device(self) -> subprocess.Popen[bytes]:
        cores = physical_cores(usable_cores())
        shares = max(min(self._count, len(cores)), 1)
        own_cores = ",".join(map(str, cores[len(self.devices) % shares :: shares]))
        where = ["--tracker", self.address, f"--key={self.key}", "--port", "0", "--drain-timeout", "1"]
        pinning = [] if "--cores" in self._device_arguments else ["--cores", own_cores]
        self.devices.append(self._launch("device", *where, *pinning, *self._device_arguments))
        return self.devices[-1]

    def _launch(self, *arguments: str) -> subprocess.Popen[bytes]:
        secure = [] if self.tls is None else ["--tls", os.fspath(self.tls)]
        command = [sys.executable, "-P", "-c", _TIED_TO_STDIN, *arguments, *secure, "--silent", "--json"]
        with self._log.open("ab") as log:
            return subprocess.Popen(
                command, stdin=self._lifeline[0], stdout=subprocess.PIPE, stderr=log, start_new_session=True
            )

    def _ready(self, server: subprocess.Popen[bytes]) -> Any:
        assert server.stdout is not None
        with server.stdout:
            watched = select.poll()
            watched.register(server.stdout, select.POLLIN)
            if watched.poll(_START_SECONDS * 1000) and (line := server.stdout.readline()):
                return json.loads(line)
        raise self._failure()

    def _wait_for_devices(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while sum(device.state == "free" for device in self.status().devices) < self._count:
            if time.monotonic() > deadline or any(device.poll() is not None for device in self.devices):
                raise self._failure()
            time.sleep(0.02)

    def _failure(self) -> SetupError:
        return SetupError(f"The local farm did not start:\n{self._log.read_text(errors='replace')[-2000:]}")


# The kernel sends SIGIO, which ends a process, when the last writer of its standard input has gone.
# Unlike a parent-death signal, this does not depend on which of our threads started the server.
_TIED_TO_STDIN = """
import fcntl, os, select
own = os.open("/proc/self/fd/0", os.O_RDONLY | os.O_NONBLOCK)
fcntl.fcntl(own, fcntl.F_SETOWN, os.getpid())
fcntl.fcntl(own, fcntl.F_SETFL, os.O_ASYNC)
if not select.select([0], [], [], 0)[0]:
    from tunefarm.cli.app import main
    main()
"""


def _stop(servers: Sequence[subprocess.Popen[bytes]], seconds: float) -> None:
    for server in servers:
        server.send_signal(signal.SIGTERM)
        server.send_signal(signal.SIGCONT)
    for server in servers:
        try:
            server.wait(seconds)
        except subprocess.TimeoutExpired:
            kill_tree(server.pid)
            server.wait()
        if server.stdout is not None:
            server.stdout.close()
