"""The owner's side of one forked process: its messages, output, deadline, memory limit and end.

Nothing here blocks on the process, so a deadline holds even if it is stopped in mid-message.
"""

import contextlib
import io
import math
import os
import pickle
import select
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence

from tunefarm.pool import processes
from tunefarm.pool.channel import Inbox, frame
from tunefarm.pool.children import signal_tree
from tunefarm.pool.failures import TaskTimeout, WorkerDied
from tunefarm.pool.forkserver import ForkServer
from tunefarm.pool.output import Echo, OutputTail
from tunefarm.pool.server import ENDED, STARTED
from tunefarm.pool.tasks import Context, Launch
from tunefarm.support.errors import SetupError

STARTUP_SECONDS = 120.0
_MEMORY_POLL_SECONDS = 0.05
_TRANSFER_GRACE_SECONDS = 2.0
_READ_BYTES = 1 << 18
_STALL_SECONDS = 1.0


class Child:
    """One thread at a time may talk to it. `abort`, `pause`, `alive` and `pid` are safe from any thread."""

    def __init__(
        self,
        server: ForkServer,
        *,
        cores: Sequence[int] | None = None,
        echoes: Sequence[Echo | None] = (None,),
        command: list[str] | None = None,
        variables: Mapping[str, str | None] | None = None,
    ) -> None:
        self.killed_on_request = False
        self._server = server
        self._owner = os.getpid()
        self._lock = threading.RLock()
        self._tail = OutputTail()
        self._inbox = Inbox()
        self._outbox: deque[memoryview] = deque()
        self._news = b""
        self._gone = False
        self._tree: processes.ProcessTree | None = None
        self._next_memory_check = 0.0
        self._paused_seconds = 0.0
        self._paused_at: float | None = None
        self._outputs: dict[int, tuple[io.FileIO, Echo | None]] = {}
        try:
            changes = self._connect(echoes)
        except OSError as error:
            raise SetupError(f"Cannot start a worker: {error}. Use fewer, or raise `ulimit -n`.") from None
        self._poll = select.poll()
        for descriptor in (self._lifeline.fileno(), self._channel.fileno(), *self._outputs):
            os.set_blocking(descriptor, False)
            self._poll.register(descriptor, select.POLLIN)
        changes.update(variables or {})
        allowed = sorted(cores or os.sched_getaffinity(self._owner))
        self.send(pickle.dumps(Launch(changes, allowed, Context.current().folder, command)))

    def _connect(self, echoes: Sequence[Echo | None]) -> dict[str, str | None]:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._lifeline, lifeline = socket.socketpair()
            ours.enter_context(self._lifeline)
            theirs.enter_context(lifeline)
            self._channel, channel = socket.socketpair()
            ours.enter_context(self._channel)
            theirs.enter_context(channel)
            for end in (self._lifeline, self._channel):
                end.setblocking(False)  # Whatever socket.setdefaulttimeout says.
            writers = []
            for echo in echoes:
                reader, writer = os.pipe()
                self._outputs[reader] = (ours.enter_context(io.FileIO(reader)), echo)
                theirs.callback(os.close, writer)
                writers.append(writer)
            changes = self._server.request_process(
                [lifeline.fileno(), channel.fileno(), writers[0], writers[-1]]
            )
            ours.pop_all()
        return changes

    @property
    def pid(self) -> int | None:
        """None until the server has forked the process."""
        if len(self._news) < STARTED.size:
            self._read_news()
        return pid if (pid := self._fork_result()) > 0 else None

    @property
    def alive(self) -> bool:
        self._read_news()
        return not self._gone and not self.killed_on_request

    def _fork_result(self) -> int:
        return int(STARTED.unpack_from(self._news)[0]) if len(self._news) >= STARTED.size else 0

    def _read_news(self) -> None:
        with self._lock:
            while not self._gone:
                try:
                    news = self._lifeline.recv(64)
                except BlockingIOError:
                    return
                except OSError:
                    news = b""
                self._news += news
                self._gone = not news

    def prepare(self) -> None:
        """Undoes a stop signal and drops any output from while the process was idle."""
        self.take_output()
        if self._paused_at is None and self.alive and (pid := self.pid) is not None:
            processes.send_signal([pid], signal.SIGCONT)

    def pause(self, paused: bool) -> None:
        """Stops the process and its descendants, or lets them go on. Time limits leave a pause out."""
        with self._lock:
            if self._paused_at is not None:
                self._paused_seconds += time.monotonic() - self._paused_at
            self._paused_at = time.monotonic() if paused else None
        if self.alive and (pid := self.pid) is not None:
            signal_tree(pid, signal.SIGSTOP if paused else signal.SIGCONT)

    def _now(self) -> float:
        with self._lock:
            return (self._paused_at or time.monotonic()) - self._paused_seconds

    def send(self, *messages: bytes) -> None:
        """Writes what fits now; `receive` writes the rest."""
        for message in messages:
            self._outbox.extend(frame(message))
        self._write()

    def _write(self) -> None:
        try:
            while self._outbox:
                sent = self._channel.sendmsg(self._outbox, (), socket.MSG_NOSIGNAL)
                while self._outbox and sent >= len(self._outbox[0]):
                    sent -= len(self._outbox.popleft())
                if sent:
                    self._outbox[0] = self._outbox[0][sent:]
        except BlockingIOError:
            pass
        except OSError:
            self._outbox.clear()  # The lifeline will say why.
        with contextlib.suppress(OSError, ValueError):  # The channel has ended.
            self._poll.modify(self._channel, select.POLLIN | (select.POLLOUT if self._outbox else 0))

    def receive(
        self, timeout: float | None, memory_limit: int | None = None, *, doing: str = "The task"
    ) -> bytes:
        """The next message. Failing that, ends the process and raises TaskTimeout or WorkerDied."""
        now = self._now()
        deadline = now + (math.inf if timeout is None else timeout)
        self._next_memory_check = max(self._next_memory_check, now + _MEMORY_POLL_SECONDS / 4)
        overdue = False
        while (message := self._inbox.pop()) is None:
            if self._gone or self.killed_on_request:
                if not self.killed_on_request and self._read_channel():
                    continue
                raise self._death()
            if overdue:
                raise self._overdue(f"{doing} took longer than the limit of {timeout:g} s.")
            now = self._now()
            if memory_limit is not None and now >= self._next_memory_check:
                self._enforce(memory_limit)
            wake = deadline if memory_limit is None else min(deadline, self._next_memory_check)
            if self._pump(wake - now) and self._inbox:
                # A reply has begun, so the work is done: its size must not make it late.
                deadline = max(deadline, self._now() + _TRANSFER_GRACE_SECONDS)
            # `now` is from before the poll: a reply that came while this thread was held up still counts.
            overdue = now >= deadline
        return message

    def _pump(self, seconds: float) -> bool:
        """Waits for any event and handles it. Tells whether bytes of a message came."""
        received = False
        for descriptor, events in self._wait(min(max(seconds, 0), _STALL_SECONDS)):
            if descriptor in self._outputs:
                self._read_output(descriptor)
            elif descriptor == self._lifeline.fileno():
                self._read_news()
            else:
                if events & select.POLLOUT:
                    self._write()
                if events & ~select.POLLOUT:
                    received = self._read_channel()
        return received

    def _wait(self, seconds: float) -> list[tuple[int, int]]:
        """Waking far too late means that we were suspended, which time limits leave out like a pause."""
        due = self._now() + seconds
        events = self._poll.poll(1000 * seconds)
        if (late := self._now() - due) > _STALL_SECONDS:
            with self._lock:
                self._paused_seconds += late
        return events

    def _read_channel(self) -> bool:
        try:
            data = self._channel.recv(_READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        self._inbox.feed(data)
        if not data:
            with contextlib.suppress(KeyError):
                self._poll.unregister(self._channel)
        return bool(data)

    def _read_output(self, descriptor: int) -> None:
        """One read takes all that a pipe holds, and cannot be kept busy by an endless writer."""
        pipe, echo = self._outputs[descriptor]
        data = pipe.read(_READ_BYTES)
        if data:
            self._tail.feed(data)
            if echo is not None:
                echo.write(data)
        elif data is not None:
            self._poll.unregister(descriptor)
            del self._outputs[descriptor]
            pipe.close()

    def take_output(self) -> str:
        """The tail of what has been written since this was last called."""
        for descriptor in list(self._outputs):
            self._read_output(descriptor)
        tail, self._tail = self._tail, OutputTail()
        return tail.text()

    def exceeds(self, limit_bytes: int) -> bool:
        if self._tree is None and (pid := self.pid) is not None:
            self._tree = processes.ProcessTree(pid)
        return self._tree is not None and self._tree.exceeds(limit_bytes)

    def _enforce(self, limit_bytes: int) -> None:
        if self.exceeds(limit_bytes):
            raise WorkerDied(
                f"The worker was killed for passing the memory limit of {limit_bytes / 2**20:,.0f} MiB.",
                signal=signal.SIGKILL,
                out_of_memory=True,
                output=self.end(),
            )
        self._next_memory_check = self._now() + _MEMORY_POLL_SECONDS

    def _overdue(self, message: str) -> Exception:
        pid = self.pid
        if not self.alive or (pid is not None and processes.is_exiting(pid)):
            return self._death()  # A large process takes many milliseconds to go.
        forked = pid is not None
        output = self.end()
        return TaskTimeout(message, output=output) if forked else self._server.start_failure("it is too slow")

    def _death(self) -> Exception:
        output = self.end()
        if self.killed_on_request:
            return WorkerDied("The worker was killed on request.", signal=signal.SIGKILL, output=output)
        if (result := self._fork_result()) < 0:
            return SetupError(
                f"Cannot start a worker: {os.strerror(-result)}. Free some memory or disk space."
            )
        if len(self._news) < STARTED.size + ENDED.size:
            self._server.recover()
            return WorkerDied("The worker died with its fork server.", signal=signal.SIGKILL, output=output)
        code, out_of_memory = ENDED.unpack_from(self._news, STARTED.size)
        number, exit_code = (-code, None) if code < 0 else (None, code)
        ending = ("was " if number else "") + processes.describe_exit(number, exit_code)
        return WorkerDied(
            f"The worker {ending}{' when the machine ran out of memory' if out_of_memory else ''}.",
            signal=number,
            exit_code=exit_code,
            out_of_memory=out_of_memory,
            output=output,
        )

    def abort(self) -> None:
        """Has the process killed and wakes the thread that waits for it. Does not wait."""
        self.killed_on_request = True
        self._hang_up()

    def _hang_up(self) -> None:
        with self._lock:
            if os.getpid() == self._owner:
                for end, how in ((self._lifeline, socket.SHUT_WR), (self._channel, socket.SHUT_RD)):
                    with contextlib.suppress(OSError):
                        end.shutdown(how)

    def end(self) -> str:
        """Returns the last output, once the process, its descendants and its temporary folder are gone."""
        if self._lifeline.fileno() < 0 or os.getpid() != self._owner:
            return ""
        self._hang_up()
        try:
            # A process not yet forked is killed as soon as it is, and has nothing to wait for.
            if (pid := self.pid) is not None:
                self._await_end(pid)
            return self.take_output()
        finally:
            with self._lock:
                self._gone = True
                self._lifeline.close()
                self._channel.close()
            while self._outputs:
                self._outputs.popitem()[1][0].close()

    def _await_end(self, pid: int) -> None:
        poll = select.poll()
        poll.register(self._lifeline, select.POLLIN)
        while not self._gone and poll.poll(1000 * processes.DEATH_WAIT_SECONDS):
            self._read_news()
        if len(self._news) < STARTED.size + ENDED.size:
            processes.kill_session(pid)  # The server is dead or stuck, and cannot do it.
