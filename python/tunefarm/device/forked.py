"""A candidate in a process of its own, forked from the supervisor and frozen between its turns."""

import os
import signal
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from tunefarm.checking.check import wrong_after_timing, wrong_answer
from tunefarm.device.arena import Arena
from tunefarm.device.callers import Caller
from tunefarm.guest.code import is_out_of_memory
from tunefarm.pool import TaskTimeout, WorkerDied
from tunefarm.pool.channel import Channel
from tunefarm.pool.child import ForkedChild
from tunefarm.pool.output import Echo
from tunefarm.pool.processes import flush_streams
from tunefarm.protocol.requests import LOAD_SECONDS
from tunefarm.records.failures import CandidateFailure, timed_out
from tunefarm.records.status import Cause, MeasureErrorNo, Stage
from tunefarm.support.errors import SetupError
from tunefarm.timing.subject import CutOff, Timing

OUTPUT_CHARACTERS = 2000
_START_SHARE = 0.25  # Of a cut-off call's time, what may have gone on waking up rather than on the kernel.
_OK, _SETUP = "ok", "setup"  # The kinds of answer, beside the causes of failure.


@dataclass
class ForkedSubject:
    """A Subject and a Probe. `load` runs in the child, which starts with the first call."""

    load: Callable[[], Caller]
    arena: Arena
    timing: Timing
    memory_limit_bytes: int | None = None
    echo: bool = False
    predictable: bool = False
    interpreted: bool = False
    flush: str | None = None
    _child: ForkedChild | None = None
    _stage = Stage.LOAD

    @property
    def checked(self) -> bool:
        return self.arena.problem.checked

    def start(self, cutoff_seconds: float | None) -> float:
        self.arena.reset()
        limit = min(cutoff_seconds or self.timing.timeout, self.timing.timeout)
        try:
            seconds = float(self._turn(limit, "first_call"))
            self._verify()
        except CandidateFailure as failure:
            if limit < self.timing.timeout and (failure.stage, failure.cause) == (Stage.RUN, Cause.TIMEOUT):
                raise CutOff(limit * (1 - _START_SHARE)) from None
            raise
        return seconds

    def check_again(self) -> None:
        if self.arena.problem.has_answers:
            self.arena.reset()
            self.call()
            self._verify(wrong_after_timing)

    def call(self) -> float:
        """Calls once on whatever the arena holds, and checks nothing."""
        return float(self.ask("first_call"))

    def sample(self, calls: int, warm_up: bool) -> float:
        return float(self.ask("sample", calls, warm_up))

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the child's Caller."""
        return self._turn(self.timing.timeout, method, *arguments)

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.end()

    def _verify(self, reworded: Callable[[CandidateFailure], CandidateFailure] = lambda same: same) -> None:
        try:
            self.arena.verify()
        except CandidateFailure as failure:
            raise self._abandon(reworded(failure)) from None

    def _turn(self, limit_seconds: float, *call: Any) -> Any:
        """Lets the child run for one request. Frozen otherwise, it cannot disturb or spin beside a rival."""
        if is_new := self._child is None:
            self._stage, self._child = Stage.LOAD, ForkedChild(self._serve, Echo(2) if self.echo else None)
            self.flush = self._answer(max(self.timing.timeout, LOAD_SECONDS))
            self._stage = Stage.RUN
        assert self._child is not None
        self._child.send(msgspec.msgpack.encode(call))
        if not is_new:
            self._child.pause(False)
        value = self._answer(limit_seconds)
        self._child.pause(True)
        return value

    def _answer(self, limit_seconds: float) -> Any:
        assert self._child is not None
        number = MeasureErrorNo.COMPILE_DEVICE if self._stage is Stage.LOAD else MeasureErrorNo.RUNTIME_DEVICE
        try:
            message = self._child.receive(limit_seconds, self.memory_limit_bytes or 1 << 62)
            kind, value = msgspec.msgpack.decode(message, type=tuple[str, Any])
        except TaskTimeout as error:
            failure = timed_out(limit_seconds, error.output)
            failure.signal = signal.SIGSTOP.value if error.stopped else None
        except WorkerDied as death:
            text = str(death).replace("The worker", "The kernel")
            if death.out_of_memory:
                text = (
                    f"Out of memory: it passed the limit of {(self.memory_limit_bytes or 0) >> 20} MiB. "
                    "If it needs more, raise --memory-limit-mib (the runner's memory_limit_bytes)."
                )
            failure = CandidateFailure(number, self._stage, death.cause, text, death.output)
            failure.signal = None if death.out_of_memory else death.signal
        except msgspec.DecodeError:
            failure = CandidateFailure(
                number, self._stage, Cause.EXCEPTION, "The kernel wrote to its supervisor's socket."
            )
        else:
            if kind == _OK:
                return value
            if kind == _SETUP:
                self.close()
                raise SetupError(value)
            failure = wrong_answer(Cause(kind), value)
            if kind in (Cause.EXCEPTION, Cause.OUT_OF_MEMORY):
                failure = CandidateFailure(number, self._stage, Cause(kind), value)
        raise self._abandon(failure)

    def _abandon(self, failure: CandidateFailure) -> CandidateFailure:
        """Ends a child that has failed, and undoes what it may have done to the incumbent's arguments."""
        child, self._child = self._child, None
        failure.output = ((child.end() if child else "") or failure.output)[-OUTPUT_CHARACTERS:]
        self.arena.reset()
        return failure

    def _serve(self, channel: Channel) -> None:
        pid = os.getpid()
        answer: tuple[str, str]
        try:
            for buffer in self.arena.buffers.values():
                buffer.prefault()
            value = (caller := self.load()).flush
            while os.getpid() == pid:  # Unless the kernel forked, and both halves returned.
                channel.send(msgspec.msgpack.encode((_OK, value)))
                method, *arguments = msgspec.msgpack.decode(channel.receive())
                value = getattr(caller, method)(*arguments)
            return
        except SetupError as error:
            answer = (_SETUP, str(error))
        except CandidateFailure as failure:
            answer = (failure.cause, str(failure))
        except Exception as error:
            traceback.print_exc()
            message = f"{type(error).__name__}: {error}"[:OUTPUT_CHARACTERS].encode(errors="replace").decode()
            answer = (Cause.OUT_OF_MEMORY if is_out_of_memory(error) else Cause.EXCEPTION, message)
        flush_streams()
        channel.send(msgspec.msgpack.encode(answer))
