"""The fork server's own program. It has one thread, forks workers, and clears up after them.

    owner --control: a byte with a worker's descriptors--> server --fork--> worker --> its descendants
          <--lifeline, one per worker: STARTED, ENDED-----

The owner ends a worker by shutting its lifeline. Workers and the server both adopt orphans: a process
stays beneath its worker while that lives and falls to the server when it dies, whatever group or session
it has moved to. So whatever is beneath the server but beneath no worker is a stray, and is killed.
"""

import contextlib
import gc
import importlib
import itertools
import json
import os
import select
import signal
import socket
import struct
import sys
import time
import traceback
from dataclasses import dataclass
from typing import NoReturn

from tunefarm.pool import processes, scratch, tasks

STARTED = struct.Struct("<i")  # The pid, or minus the errno of a failed fork.
ENDED = struct.Struct("<i?")  # The return code as subprocess gives it; whether memory ran out.
READY_FILE = "ready"


@dataclass
class _Forked:
    lifeline: socket.socket
    folder: str
    oom_kills_before: int
    dismissed: bool = False


class _Server:
    def __init__(self, control: socket.socket, owner: int, folder: str) -> None:
        self._control = control
        self._owner = owner
        self._folder = folder
        self._numbers = itertools.count()
        self._workers: dict[int, _Forked] = {}
        self._preloads_children = processes.descendants(os.getpid())
        self._wakeups, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

    def serve(self) -> None:
        """Returns when the owner has gone."""
        while os.getppid() == self._owner:
            watched = {w.lifeline.fileno(): pid for pid, w in self._workers.items() if not w.dismissed}
            poll = select.poll()
            for descriptor in (self._control.fileno(), self._wakeups.fileno(), *watched):
                poll.register(descriptor, select.POLLIN)
            ready = {descriptor for descriptor, _ in poll.poll()}
            for descriptor in ready & watched.keys():
                self._workers[watched[descriptor]].dismissed = True
                os.kill(watched[descriptor], signal.SIGKILL)
            if self._wakeups.fileno() in ready:
                self._wakeups.recv(4096)
                self._report_deaths()
            if self._control.fileno() in ready:
                request, descriptors, _, _ = socket.recv_fds(self._control, 1, 4)
                if not request:
                    return
                self._fork(descriptors)

    def _fork(self, descriptors: list[int]) -> None:
        lifeline = socket.socket(fileno=descriptors[0])
        channel, stdout, stderr = descriptors[1:]
        folder = os.path.join(self._folder, str(next(self._numbers)))
        oom_kills = processes.kernel_oom_kills()

        def work() -> int:
            # Only ours are closed, since the preloaded modules may hold descriptors too.
            others = (each.lifeline for each in self._workers.values())
            for end in (lifeline, self._control, self._wakeups, self._waker, *others):
                end.close()
            return tasks.become_worker(channel, stdout, stderr, folder)

        try:
            os.makedirs(folder, 0o700)
            pid = processes.fork(work, session=True)
        except OSError as error:
            _tell(lifeline, STARTED.pack(-(error.errno or 1)))
            lifeline.close()
        else:
            self._workers[pid] = _Forked(lifeline, folder, oom_kills)
            _tell(lifeline, STARTED.pack(pid))
        for descriptor in (channel, stdout, stderr):
            os.close(descriptor)

    def _report_deaths(self) -> None:
        """Reports dead workers, but only once nothing that they started is left."""
        dead = self._reap()
        deadline = time.monotonic() + processes.DEATH_WAIT_SECONDS / 2
        while dead and time.monotonic() < deadline:
            strays = processes.descendants(os.getpid(), self._preloads_children | self._workers.keys())
            if not strays:
                break
            processes.send_signal(strays, signal.SIGKILL)
            time.sleep(0.001)
            dead += self._reap()
        for worker, code in dead:
            scratch.remove_folder(worker.folder)
            killed_by_another = code == -signal.SIGKILL and not worker.dismissed
            out_of_memory = killed_by_another and processes.kernel_oom_kills() > worker.oom_kills_before
            _tell(worker.lifeline, ENDED.pack(code, out_of_memory))
            worker.lifeline.close()

    def _reap(self) -> list[tuple[_Forked, int]]:
        dead = []
        for pid, status in processes.reap_children():
            self._preloads_children.discard(pid)
            if pid in self._workers:
                dead.append((self._workers.pop(pid), os.waitstatus_to_exitcode(status)))
        return dead


def _tell(lifeline: socket.socket, news: bytes) -> None:
    with contextlib.suppress(OSError):
        lifeline.send(news, socket.MSG_NOSIGNAL)


def _clear_up_after(owner: int, folder: str) -> NoReturn:
    try:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        processes.kill_descendants(os.getpid())
        processes.reap_children()
        # The owner's sockets may close a moment before its locks are released.
        deadline = time.monotonic() + 2
        while os.getppid() == owner and time.monotonic() < deadline:
            time.sleep(0.002)
        scratch.sweep(os.path.dirname(folder))
        scratch.remove_folder(folder)
    finally:
        os._exit(0)


def main(settings_json: str) -> NoReturn:
    settings = json.loads(settings_json)
    owner, folder = settings["owner"], settings["folder"]
    control = socket.socket(fileno=settings["control"])
    control.set_inheritable(False)

    def check_owner(*_: object) -> None:
        # The signal also comes when merely the thread that launched the server ends.
        if os.getppid() != owner:
            _clear_up_after(owner, folder)

    signal.signal(signal.SIGHUP, check_owner)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    processes.adopt_orphans()
    processes.die_with_parent(owner, signal=signal.SIGHUP)
    try:
        for module in settings["preload"]:
            importlib.import_module(module)
        # Collections in a worker would otherwise write to, and so copy, every preloaded page.
        gc.freeze()
        server = _Server(control, owner, folder)
        open(os.path.join(folder, READY_FILE), "x").close()
        server.serve()
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        processes.kill_descendants(os.getpid())
        os._exit(1)
    _clear_up_after(owner, folder)
