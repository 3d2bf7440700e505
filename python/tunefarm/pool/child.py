"""The owner's side of one process: its messages, output, deadline, memory limit, pauses and end.

Nothing here blocks on the process, so a deadline holds even if it is stopped in mid-message.
"""

import contextlib
import io
import math
import os
import select
import signal
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence

from tunefarm.pool import processes
from tunefarm.pool.channel import Channel, Inbox, OutputTail, frame
from tunefarm.pool.failures import TaskTimeout, WorkerDied
from tunefarm.pool.output import Echo

_MEMORY_POLL_SECONDS = 0.05
_TRANSFER_GRACE_SECONDS = 2.0
_READ_BYTES = 1 << 18
_LONGEST_WAIT_SECONDS = 1.0
_LATE_SECONDS = 0.05  # Waking later than this, we were kept from running, and so was the child.
_SUSPENDED_SECONDS = 0.5


class Child(ABC):
    """One thread at a time may talk to it. `abort`, `pause`, `alive` and `pid` are safe from any thread."""

    suspensions = 0  # How often this process has stood still while it waited for any child.

    def __init__(self, echoes: Sequence[Echo | None]) -> None:
        self.killed_on_request = False
        self._owner, self._pid = os.getpid(), 0
        self._lock = threading.RLock()
        self._tail, self._inbox = OutputTail(), Inbox()
        self._outbox: deque[memoryview] = deque()
        self._gone = False
        self._next_memory_check = time.monotonic() + _MEMORY_POLL_SECONDS
        self._paused_seconds = 0.0
        self._paused_at: float | None = None
        self._outputs: dict[int, tuple[io.FileIO, Echo | None]] = {}
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._channel, channel = socket.socketpair()
            ours.enter_context(self._channel).setblocking(False)  # Whatever socket.setdefaulttimeout says.
            theirs.enter_context(channel)
            writers = []
            for echo in echoes:
                reader, writer = os.pipe()
                self._outputs[reader] = (ours.enter_context(io.FileIO(reader)), echo)
                theirs.callback(os.close, writer)
                writers.append(writer)
            self._start(channel.fileno(), writers[0], writers[-1])
            ours.pop_all()
        self._poll = select.poll()
        for descriptor in (self._channel.fileno(), *self._outputs):
            os.set_blocking(descriptor, False)
            self._poll.register(descriptor, select.POLLIN)

    @abstractmethod
    def _start(self, channel: int, stdout: int, stderr: int) -> None: ...

    @abstractmethod
    def _look(self) -> None:
        """Brings `_pid` and `_gone` up to date, without waiting."""

    @abstractmethod
    def _dismiss(self) -> None:
        """Has the process killed, without waiting."""

    @abstractmethod
    def _await_end(self) -> None: ...

    @abstractmethod
    def _why_it_ended(self, output: str) -> Exception: ...

    def _never_started(self) -> Exception:
        return WorkerDied("The process did not start.")

    def _channel_ended(self) -> None:  # noqa: B027
        """The process can say no more, though it may live on."""

    @property
    def pid(self) -> int | None:
        """None until the process has been forked."""
        if not self._pid:
            self._look()
        return self._pid if self._pid > 0 else None

    @property
    def alive(self) -> bool:
        self._look()
        return not self._gone and not self.killed_on_request

    def prepare(self) -> None:
        """Undoes a stop signal and drops any output from while the process was idle."""
        self.take_output()
        if self._paused_at is None and self.alive and (pid := self.pid) is not None:
            processes.send_signal([pid], signal.SIGCONT)

    def pause(self, paused: bool) -> None:
        """Freezes the process and its descendants, or lets them go on. Time limits leave a pause out."""
        with self._lock:
            if self._paused_at is not None:
                self._paused_seconds += time.monotonic() - self._paused_at
            self._paused_at = time.monotonic() if paused else None
        if self.alive and (pid := self.pid) is not None:
            (processes.freeze if paused else processes.thaw)(pid)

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
        deadline, overdue = self._now() + (math.inf if timeout is None else timeout), False
        while (message := self._inbox.pop()) is None:
            if self._gone or self.killed_on_request:
                if not self.killed_on_request and self._read_channel():
                    continue
                raise self._death()
            if overdue:
                raise self._overdue(f"{doing} took longer than the limit of {timeout:g} s.")
            now = self._now()
            wait = deadline - now if memory_limit is None else min(deadline - now, _MEMORY_POLL_SECONDS)
            if self._pump(wait) and self._inbox:
                # A reply has begun, so the work is done: its size must not make it late.
                deadline = max(deadline, self._now() + _TRANSFER_GRACE_SECONDS)
            # A leak may grow over many calls, each too short for a look of its own.
            if memory_limit is not None and time.monotonic() >= self._next_memory_check:
                self._enforce(memory_limit)
            # `now` is from before the poll: a reply that came while this thread was held up still counts.
            overdue = now >= deadline
        return message

    def _pump(self, seconds: float) -> bool:
        """Waits for any event and handles it. Tells whether bytes of a message came."""
        received = False
        for descriptor, events in self._wait(min(max(seconds, 0), _LONGEST_WAIT_SECONDS)):
            if descriptor in self._outputs:
                self._read_output(descriptor)
            elif descriptor == self._channel.fileno():
                if events & select.POLLOUT:
                    self._write()
                if events & ~select.POLLOUT:
                    received = self._read_channel()
        if not received:
            self._look()
        return received

    def _wait(self, seconds: float) -> list[tuple[int, int]]:
        """Waking far too late means that we were suspended, which time limits leave out like a pause."""
        due = self._now() + seconds
        events = self._poll.poll(1000 * seconds)
        if (late := self._now() - due) > _LATE_SECONDS:
            Child.suspensions += late > _SUSPENDED_SECONDS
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
            self._channel_ended()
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
        return (pid := self.pid) is not None and processes.exceeds(pid, limit_bytes)

    def _enforce(self, limit_bytes: int) -> None:
        if self.exceeds(limit_bytes):
            raise WorkerDied(
                f"The worker was killed for passing the memory limit of {limit_bytes / 2**20:,.0f} MiB.",
                signal=signal.SIGKILL,
                out_of_memory=True,
                output=self.end(),
            )
        self._next_memory_check = time.monotonic() + _MEMORY_POLL_SECONDS

    def _overdue(self, message: str) -> Exception:
        pid = self.pid
        if not self.alive or (pid is not None and processes.is_exiting(pid)):
            return self._death()  # A large process takes many milliseconds to go.
        stopped, output = pid is not None and processes.is_stopped(pid), self.end()
        return TaskTimeout(message, output=output, stopped=stopped) if pid else self._never_started()

    def _death(self) -> Exception:
        output = self.end()
        if self.killed_on_request:
            return WorkerDied("The worker was killed on request.", signal=signal.SIGKILL, output=output)
        return self._why_it_ended(output)

    def abort(self) -> None:
        """Has the process killed and wakes the thread that waits for it. Does not wait."""
        self.killed_on_request = True
        self._hang_up()

    def _hang_up(self) -> None:
        with self._lock:
            if os.getpid() == self._owner and self._channel.fileno() >= 0:
                self._dismiss()
                with contextlib.suppress(OSError):
                    self._channel.shutdown(socket.SHUT_RD)

    def end(self) -> str:
        """Returns the last output, once the process, its descendants and its temporary folder are gone."""
        if self._channel.fileno() < 0 or os.getpid() != self._owner:
            return ""
        self._hang_up()
        try:
            self._await_end()
            return self.take_output()
        finally:
            with self._lock:
                self._gone = True
                self._channel.close()
            while self._outputs:
                self._outputs.popitem()[1][0].close()


class ForkedChild(Child):
    """`main(channel)` in a copy of this process, which must have no other thread at work.

    What a dead child leaves behind comes to this process, and is ended with it.
    """

    def __init__(self, main: Callable[[Channel], int | None], echo: Echo | None = None) -> None:
        self._main, self._code = main, 0
        processes.adopt_orphans()
        self._bystanders = processes.children(os.getpid())
        super().__init__([echo])

    def pause(self, paused: bool) -> None:
        if not paused:  # While it was frozen, it cannot have left us any of these.
            self._bystanders = processes.children(self._owner)
        super().pause(paused)

    def _start(self, channel: int, stdout: int, stderr: int) -> None:
        def main() -> int | None:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(stdout, 1)
            os.dup2(stdout, 2)
            return self._main(Channel(channel))

        self._pid = processes.fork(main, keep={channel, stdout})

    def _look(self) -> None:
        # A process that the child forked may hold the channel open after the child's death.
        self._gone = self._gone or bool(os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))

    def _channel_ended(self) -> None:
        self._gone = True

    def _dismiss(self) -> None:
        if self._paused_at is not None:
            self._bystanders = processes.children(self._owner)
        os.kill(self._pid, signal.SIGKILL)

    def _await_end(self) -> None:
        self._code = processes.end_child(self._pid, self._bystanders)

    def _why_it_ended(self, output: str) -> Exception:
        return WorkerDied.of(self._code, False, output=output)
