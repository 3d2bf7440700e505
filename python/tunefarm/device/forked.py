"""A candidate in a process of its own, forked from the supervisor and frozen between its turns."""

import contextlib
import gc
import os
import resource
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec
import psutil

from tunefarm.checking.check import wrong_after_timing
from tunefarm.device.arena import Arena
from tunefarm.device.callers import Caller
from tunefarm.device.meters.guest.code import is_out_of_memory
from tunefarm.pool.channel import Channel
from tunefarm.pool.children import children, end_adopted, signal_tree
from tunefarm.pool.output import OutputTail
from tunefarm.pool.processes import ProcessTree, adopt_orphans, describe_exit, die_with_parent
from tunefarm.protocol.requests import LOAD_SECONDS
from tunefarm.records.failures import CandidateFailure, timed_out
from tunefarm.records.status import Cause, MeasureErrorNo, Stage
from tunefarm.support.errors import SetupError
from tunefarm.timing.settings import Timing
from tunefarm.timing.subject import CutOff

MEMORY_POLL_SECONDS = 0.05
OUTPUT_CHARACTERS = 2000
_START_SHARE = 0.25  # Of a cut-off call's time, what may have gone on waking up rather than on the kernel.
_LATE_SECONDS = 0.05  # Waking later than this, we were kept from running, and so was the child.
_SUSPENDED_SECONDS = 0.5


class Suspensions:
    """How often this process has stood still while a candidate ran."""

    count = 0


suspensions = Suspensions()


class ForkedSubject:
    def __init__(
        self,
        load: Callable[[], Caller],
        arena: Arena,
        timing: Timing,
        memory_limit_bytes: int,
        echo: bool,
        predictable: bool,
    ) -> None:
        self.predictable, self.checked = predictable, arena.problem.checked
        self._load, self._arena, self._timing, self._echo = load, arena, timing, echo
        self._memory_limit_bytes = memory_limit_bytes
        self._output = OutputTail()
        self._stage = Stage.LOAD
        self._pid: int | None = None
        self._bystanders: set[int] = set()  # The supervisor's children from before this turn.
        self._next_look = 0.0
        self._frozen = False
        self.flush: str | None = None

    def start(self, cutoff_seconds: float | None) -> float:
        self._arena.reset()
        self._launch()
        timeout = self._timing.timeout
        cutting = cutoff_seconds is not None and cutoff_seconds < timeout
        try:
            seconds = self._turn(0, False, cutoff_seconds if cutoff_seconds and cutting else timeout)
            self._arena.verify()
        except CandidateFailure as failure:
            failure.output = failure.output or self._tail()
            self._abandon()
            if cutoff_seconds and cutting and failure.cause is Cause.TIMEOUT:
                raise CutOff(cutoff_seconds * (1 - _START_SHARE)) from None
            raise
        return seconds

    def check_again(self) -> None:
        if not self._arena.problem.has_answers:
            return
        self._arena.reset()
        self.call()
        try:
            self._arena.verify()
        except CandidateFailure as failure:
            self._abandon()
            raise wrong_after_timing(failure) from None

    def call(self) -> float:
        """Calls once on whatever the arena holds, and checks nothing. The first call loads the program."""
        if self._pid is None:
            self._launch()
        return self._turn(0, False, self._timing.timeout)

    def sample(self, calls: int, warm_up: bool) -> float:
        return self._turn(calls, warm_up, self._timing.timeout) / calls

    def close(self) -> None:
        if self._pid is not None:
            self._bystanders = children(os.getpid())
            self._end()

    def _launch(self) -> None:
        self._fork()
        self.flush = self._answer(max(self._timing.timeout, LOAD_SECONDS))
        self._stage, self._frozen = Stage.RUN, False

    def _fork(self) -> None:
        ours, theirs = socket.socketpair()
        self._pipe, output = os.pipe()
        sys.stdout.flush()
        sys.stderr.flush()
        adopt_orphans()  # What a dead candidate leaves comes to us, and cannot go on writing to the arena.
        self._bystanders = children(os.getpid())
        self._next_look = time.monotonic() + MEMORY_POLL_SECONDS
        try:
            pid = os.fork()
        except OSError:
            for descriptor in (ours.detach(), theirs.detach(), self._pipe, output):
                os.close(descriptor)
            raise
        if pid == 0:
            _serve(self._load, self._arena, theirs.detach(), None if self._echo else output)
        with contextlib.suppress(OSError):  # The child does the same; whichever is first wins the race.
            os.setpgid(pid, pid)
        theirs.close()
        os.close(output)
        os.set_blocking(self._pipe, False)
        self._pid, self._channel = pid, Channel(ours)

    def _turn(self, calls: int, warm_up: bool, limit_seconds: float) -> float:
        """Lets the child run for one request. Frozen otherwise, it cannot disturb or spin beside a rival."""
        assert self._pid is not None
        if self._frozen:  # The first call follows loading with no pause.
            self._bystanders = children(os.getpid())
        with contextlib.suppress(OSError):  # A dead child is reported by _answer.
            self._channel.send(msgspec.msgpack.encode((calls, warm_up)))
        if self._frozen:
            self._wake()
        seconds = float(self._answer(limit_seconds))
        signal_tree(self._pid, signal.SIGSTOP)
        self._frozen = True
        if time.monotonic() >= self._next_look:  # A leak may grow over many turns, each too short for a look.
            self._look_at_child()
        return seconds

    def _wake(self) -> None:
        """The child goes last, so that we are not still at work on its core while it is timed."""
        assert self._pid is not None
        for descendant in children(self._pid):
            signal_tree(descendant, signal.SIGCONT)
        os.kill(self._pid, signal.SIGCONT)

    def _answer(self, limit_seconds: float) -> Any:
        assert self._pid is not None
        deadline = time.monotonic() + limit_seconds
        next_look = time.monotonic() + MEMORY_POLL_SECONDS
        watched = select.poll()
        watched.register(self._channel.fileno(), select.POLLIN)
        watched.register(self._pipe, select.POLLIN)
        while True:
            wait_seconds = max(min(deadline, next_look) - time.monotonic(), 0)
            due = time.monotonic() + wait_seconds
            ready = dict(watched.poll(wait_seconds * 1000))
            if (late := time.monotonic() - due) > _LATE_SECONDS:
                deadline += late
                suspensions.count += late > _SUSPENDED_SECONDS
            if self._pipe in ready and not self._read_output():
                watched.unregister(self._pipe)
            if self._channel.fileno() in ready:
                return self._receive()
            if time.monotonic() >= deadline:
                stopped = psutil.Process(self._pid).status() == psutil.STATUS_STOPPED
                self._abandon()
                failure = timed_out(limit_seconds, self._tail())
                failure.signal = signal.SIGSTOP.value if stopped else None
                raise failure
            if time.monotonic() >= next_look:
                self._look_at_child()
                next_look = time.monotonic() + MEMORY_POLL_SECONDS

    def _receive(self) -> Any:
        try:
            kind, value = msgspec.msgpack.decode(self._channel.receive(), type=tuple[str, Any])
        except (EOFError, OSError, msgspec.DecodeError):
            raise self._death() from None
        if kind == "ok":
            return value
        self._abandon()
        if kind == "setup":
            raise SetupError(value)
        raise self._failure(Cause.OUT_OF_MEMORY if kind == "memory" else Cause.EXCEPTION, value)

    def _look_at_child(self) -> None:
        assert self._pid is not None
        # A process that the child forked may hold the channel open after the child's death.
        if os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            raise self._death()
        self._next_look = time.monotonic() + MEMORY_POLL_SECONDS
        if psutil.Process(self._pid).memory_info().rss > self._memory_limit_bytes or (
            children(self._pid) and ProcessTree(self._pid).exceeds(self._memory_limit_bytes)
        ):
            self._abandon()
            raise self._failure(
                Cause.OUT_OF_MEMORY,
                f"Out of memory: it passed the limit of {self._memory_limit_bytes >> 20} MiB. "
                "If it needs more, raise --memory-limit-mib (the runner's memory_limit_bytes).",
            )

    def _death(self) -> CandidateFailure:
        status = self._abandon()
        if os.WIFSIGNALED(status):
            failure = self._failure(
                Cause.SIGNAL, f"The kernel was {describe_exit(os.WTERMSIG(status), None)}."
            )
            failure.signal = os.WTERMSIG(status)
            return failure
        return self._failure(Cause.EXIT, f"The kernel {describe_exit(None, os.WEXITSTATUS(status))}.")

    def _failure(self, cause: Cause, message: str) -> CandidateFailure:
        error_no = (
            MeasureErrorNo.COMPILE_DEVICE if self._stage is Stage.LOAD else MeasureErrorNo.RUNTIME_DEVICE
        )
        return CandidateFailure(error_no, self._stage, cause, message, self._tail())

    def _abandon(self) -> int:
        """Ends a child that has failed, and undoes what it may have done to the incumbent's arguments."""
        status = self._end()
        self._arena.reset()
        return status

    def _end(self) -> int:
        if self._pid is None:
            return 0
        pid, self._pid = self._pid, None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        os.kill(pid, signal.SIGKILL)
        status = os.waitpid(pid, 0)[1]
        end_adopted(self._bystanders)
        self._read_output()
        self._channel.close()
        os.close(self._pipe)
        return status

    def _read_output(self) -> bool:
        """Takes what the child has printed. False once it can print no more."""
        try:
            data = os.read(self._pipe, 1 << 16)
        except BlockingIOError:
            return True
        self._output.feed(data)
        return bool(data)

    def _tail(self) -> str:
        return self._output.text()[-OUTPUT_CHARACTERS:]


def _serve(load: Callable[[], Caller], arena: Arena, descriptor: int, output: int | None) -> NoReturn:
    try:
        _isolate(descriptor, output)
        channel, pid = Channel(descriptor), os.getpid()
        try:
            for buffer in arena.buffers.values():
                buffer.prefault()
            caller = load()
            channel.send(msgspec.msgpack.encode(("ok", caller.flush)))
            while True:
                calls, warm_up = msgspec.msgpack.decode(channel.receive())
                if warm_up:
                    caller.time_calls(1)
                seconds = caller.time_calls(calls) if calls else caller.first_call()
                if os.getpid() != pid:  # The kernel forked, and both halves returned.
                    os._exit(0)
                channel.send(msgspec.msgpack.encode(("ok", seconds)))
        except SystemExit as leaving:
            os._exit(leaving.code if isinstance(leaving.code, int) else 1)
        except SetupError as error:
            channel.send(msgspec.msgpack.encode(("setup", str(error))))
        except Exception as error:
            traceback.print_exc()
            sys.stdout.flush()
            sys.stderr.flush()
            message = f"{type(error).__name__}: {error}"[:OUTPUT_CHARACTERS].encode(errors="replace").decode()
            channel.send(msgspec.msgpack.encode(("memory" if is_out_of_memory(error) else "error", message)))
    finally:
        os._exit(1)


def _isolate(descriptor: int, output: int | None) -> None:
    """Leaves the child its channel and its output, and nothing else of the supervisor's."""
    gc.freeze()  # Collecting an inherited file object would close whatever reuses its number.
    os.setpgid(0, 0)
    die_with_parent()
    adopt_orphans()
    signal.set_wakeup_fd(-1)
    # tvm_ffi answers a segfault with a backtrace, slowly enough for the crash to pass for a timeout.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD, signal.SIGSEGV):
        signal.signal(number, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2 if output is None else output, 1)
    os.dup2(1, 2)
    os.closerange(3, descriptor)
    os.closerange(descriptor + 1, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
