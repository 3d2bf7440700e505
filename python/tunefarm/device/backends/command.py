"""Whole programs. A fork of the supervisor starts each run, in a private copy of the program's files."""

import contextlib
import inspect
import math
import os
import pickle
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

from tunefarm.checking.arguments import Blobs
from tunefarm.checking.check import wrong_answer
from tunefarm.checking.program_output import check_bytes, without_lines
from tunefarm.device.arena import Arena
from tunefarm.device.backends.base import Backend
from tunefarm.device.backends.cpu import THREAD_VARIABLES
from tunefarm.device.callers import Caller
from tunefarm.device.forked import ForkedSubject
from tunefarm.pool.private_copy import PrivateCopy
from tunefarm.pool.programs import MAX_OUTPUT_BYTES, Finished, LimitPassed, run_program
from tunefarm.pool.scratch import remove_folder
from tunefarm.protocol.command import Command, filled, filled_words, names_in
from tunefarm.protocol.requests import Problem, Program
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.status import Cause, MeasureErrorNo, Stage
from tunefarm.support.errors import SetupError
from tunefarm.timing.subject import Timing

_KEPT_RUNS, _KEPT_BYTES = 16, 4 << 20  # Of outputs, beside the latest: enough for the finalists' metrics.
Returned = list[tuple[str, tuple[int, ...], bytes]]


@dataclass
class CommandBackend(Backend):
    """`folder` takes the private copies.

    With `echo`, programs' errors go to this process's standard error.
    """

    folder: Path
    echo: bool = False
    _latest: list[tuple[Problem, Program, Returned]] = field(default_factory=list)  # The newest first.
    _spare: tuple[tuple[str, str], PrivateCopy] | None = None  # Under the names of its archives.

    def subject(self, arena: Arena, program: Program, timing: Timing, blobs: Blobs) -> "CommandSubject":
        problem, command = arena.problem, arena.problem.command
        assert command is not None
        if timing.cold:
            raise SetupError("A CommandKernel has no cold timing: each of its runs is a new process.")
        own, names = {name: blobs[name] for name in command.blobs}, (command.depends, program.blob)
        if self._spare and self._spare[0] == names:  # Candidates that share a build take turns with a copy.
            copy, self._spare = self._spare[1], None
        else:
            copy = PrivateCopy(self.folder / f"program-{uuid.uuid4().hex}", [blobs[name] for name in names])

        def load() -> Caller:
            return CommandCaller(command, program, own, copy, problem.threads)

        def keep(returned: Returned) -> None:
            small = (each for each in self._latest if sum(len(data) for *_, data in each[2]) <= _KEPT_BYTES)
            self._latest = [(problem, program, returned), *small][:_KEPT_RUNS]

        held = contextlib.ExitStack()
        held.callback(self._set_aside, names, copy)
        limit = timing.memory_limit_bytes or psutil.virtual_memory().available // 2
        return CommandSubject(load, arena, timing, limit, self.echo, held=held, keep=keep)

    def just_returned(self, problem: Problem, program: Program) -> Returned:
        return next((each[2] for each in self._latest if each[:2] == (problem, program)), [])

    def probe(self, arena: Arena, program: Program, timing: Timing, blobs: Blobs) -> "CommandSubject":
        return self.subject(arena, program, timing, blobs)

    def _set_aside(self, names: tuple[str, str], copy: PrivateCopy) -> None:
        if self._spare:
            remove_folder(self._spare[1].root)
        self._spare = (names, copy)
        with contextlib.suppress(OSError):  # Its next run tries again.
            copy.restore()


@dataclass(kw_only=True)
class CommandSubject(ForkedSubject):
    held: contextlib.ExitStack  # Its private copy.
    keep: Callable[[Returned], None]  # Takes the outputs of its first run, once they have passed.
    starts_afresh = True

    def start(self, cutoff_seconds: float | None) -> float:
        command = self.arena.problem.command
        # A time that is printed says nothing of how long the whole run takes.
        seconds = super().start(None if command and command.time else cutoff_seconds)
        self.ask("verify")
        self.keep(self.ask("returned"))
        return seconds

    def check_again(self) -> None:
        """Every timed run has been checked."""

    def close(self) -> None:
        super().close()
        self.held.close()


class CommandCaller(Caller):
    def __init__(
        self, command: Command, program: Program, blobs: Blobs, copy: PrivateCopy, threads: int
    ) -> None:
        self._command, self._blobs, self._values = command, blobs, command.sizes | program.knobs
        self._copy = copy
        self._cwd = self._copy.files / command.folder
        self._env = dict.fromkeys(THREAD_VARIABLES, str(threads))
        self._env |= {name: filled(text, self._values) for name, text in command.env.items()}
        self._files = [filled(each, self._values) for each in command.files]
        self._time = re.compile(command.time.encode()) if command.time else None
        self._outputs: list[bytes] = []
        self._passed: list[bytes] = []

    def first_call(self) -> float:
        command, finished = self._command, self._run()
        with contextlib.suppress(OSError):  # For the record of a failure.
            os.write(2, finished.stderr or (finished.stdout[-1000:] if finished.code else b""))
        if finished.code != command.exit_code:
            said = "".join(finished.stderr.decode(errors="replace").strip().splitlines()[-1:])[:300]
            advice = f" It said: {said}" if said else f" Success is exit_code={command.exit_code}."
            cause = Cause.SIGNAL if finished.code < 0 else Cause.EXIT
            failure = _failed(cause, f"{'was ' * (finished.code < 0)}{finished.ending}.{advice}")
            failure.signal = max(-finished.code, 0) or None
            raise failure
        self._outputs = [finished.stdout, *map(self._read, self._files)]
        return self._printed_seconds(finished) if self._time else finished.seconds

    def time_calls(self, calls: int) -> float:
        seconds = 0.0
        for _ in range(calls):
            seconds += self.first_call()
            self.verify()
        return seconds

    def returned(self) -> Returned:
        return [("uint8", (len(each),), each) for each in self._outputs]

    def verify(self) -> None:
        """Checks the latest run. Outputs that have just passed need no second look."""
        command, outputs = self._command, self._outputs
        if outputs == self._passed:
            return
        expected = [self._blobs[name] for name in command.expected]
        for at in command.compared if expected else ():
            got, wanted = outputs[at], expected[at]
            if self._time and at == 0:
                got, wanted = without_lines(got, self._time), without_lines(wanted, self._time)
            name = f"The file {self._files[at - 1]}" if at else "The program's output"
            check_bytes(name, got, wanted, command.rtol, command.atol)
        if command.check:
            self._ask_user(self._blobs[command.check], expected)
        self._passed = outputs

    def _run(self) -> Finished:
        command = self._command
        self._copy.restore()
        words = filled_words(command.words, self._values)
        stdin = self._cwd / filled(command.stdin, self._values) if command.stdin else None
        try:
            return run_program(words, self._copy.root, self._cwd, self._env, command.disk_limit_bytes, stdin)
        except LimitPassed as limit:
            raise _failed(Cause.OVER_LIMIT, str(limit)) from None
        except (FileNotFoundError, PermissionError) as error:
            message = f"cannot start: {error.filename}: {error.strerror}."
            if error.filename == command.words[0] and not names_in(command.words[:1]) and not command.builds:
                raise SetupError(f"The program {message} Install it, or name it in depends=.") from None
            raise _failed(Cause.EXCEPTION, message) from None

    def _read(self, name: str) -> bytes:
        if not (path := self._cwd / name).is_file():
            raise wrong_answer(Cause.UNWRITTEN_OUTPUT, f"The program did not write the file {name}.")
        if path.stat().st_size > MAX_OUTPUT_BYTES:
            raise _failed(Cause.OVER_LIMIT, f"wrote more than {MAX_OUTPUT_BYTES >> 20} MiB to {name}.")
        return path.read_bytes()

    def _printed_seconds(self, finished: Finished) -> float:
        assert self._time is not None
        lines = (*finished.stderr.splitlines(), *finished.stdout.splitlines())
        found = next(filter(None, map(self._time.search, reversed(lines))), None)
        with contextlib.suppress(ValueError, TypeError):
            if found and 0 < (seconds := float(found[1]) * self._command.time_unit) < math.inf:
                return seconds
        raise _failed(Cause.EXCEPTION, f"printed no time above zero that matches {self._command.time!r}.")

    def _ask_user(self, pickled: bytes, expected: list[bytes]) -> None:
        try:
            check = pickle.loads(pickled)
        except Exception as error:
            raise SetupError(
                f"The device cannot load check=: {error}. Install what it imports there."
            ) from None
        arrays = {"outputs": self._outputs, "expected": expected}
        known = self._values | {
            name: [np.frombuffer(each, np.uint8) for each in arrays[name]] for name in arrays
        }
        os.chdir(self._cwd)
        try:
            verdict = check(
                **{name: known[name] for name in inspect.signature(check).parameters if name in known}
            )
        except Exception as error:
            raise wrong_answer(
                Cause.MISMATCH, f"check= raised {type(error).__name__}: {error}"[:600]
            ) from None
        if verdict is not None and not verdict:
            raise wrong_answer(Cause.MISMATCH, "check= refused the program's outputs.")


def _failed(cause: Cause, what: str) -> CandidateFailure:
    return CandidateFailure(MeasureErrorNo.RUNTIME_DEVICE, Stage.RUN, cause, f"The program {what}")
