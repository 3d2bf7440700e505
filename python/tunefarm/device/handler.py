"""Answering a host's requests: the part that is the same for our own devices and for stock servers."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import cast

import msgspec
import psutil

from tunefarm.device.arena import Arena
from tunefarm.device.backends.base import Backend
from tunefarm.device.deep_check import DeepCheck
from tunefarm.protocol.requests import (
    REQUEST_VERSION,
    Call,
    Called,
    Check,
    Compare,
    Compared,
    Confirm,
    Confirmed,
    Control,
    Controlled,
    Describe,
    Description,
    Envelope,
    Measured,
    Missing,
    Problem,
    Program,
    Read,
    Refused,
    Reply,
    Request,
    Store,
    Stored,
    Work,
    blobs_of,
    elements_of,
)
from tunefarm.records.failures import CandidateFailure
from tunefarm.support.errors import InputError, SetupError
from tunefarm.support.surroundings import MachineFault, explained, likely_causes
from tunefarm.timing.routine import Routine
from tunefarm.timing.subject import Subject, Timing

SPARE_BLOB_BYTES = 4 << 20  # Kept beyond the current request's, for finalists and returning incumbents.


class RequestHandler(ABC):
    """Holds the blobs and the arguments, and takes one request at a time. `name` is for messages."""

    def __init__(self, name: str, *, moves_arguments: bool) -> None:
        self.name = name
        self.blobs: OrderedDict[str, bytes] = OrderedDict()
        self.routine = Routine(
            self._subject,
            move_arguments=self._move_arguments if moves_arguments else None,
            open_deployed=self._deployed,
        )
        self._arena: Arena | None = None
        self._as_on_heap = False
        self._input_sets: set[str] = set()  # The latest deep check's blobs, which the next will want.
        self._arriving = ("", bytearray())  # The blob whose pieces are coming.

    def handle(self, message: bytes | memoryview) -> bytes:
        """An encoded Envelope in, an encoded Reply out."""
        try:
            envelope = msgspec.msgpack.decode(message, type=Envelope)
            if envelope.version != REQUEST_VERSION:
                raise SetupError(
                    f"The host sends requests of version {envelope.version}, and {self.name} reads "
                    f"version {REQUEST_VERSION}. Install the same release of tunefarm on both."
                )
            self.blobs.update(envelope.blobs)
            request = msgspec.msgpack.decode(envelope.request, type=Request | Store)
            reply = self._store(request) if isinstance(request, Store) else self._answer(request)
        except (MachineFault, OSError, MemoryError) as error:  # No candidate's code runs in this process.
            reply = Refused(message=explained(error), surroundings=True)
        except msgspec.DecodeError as error:
            reply = Refused(message=f"The device cannot read the request: {error}.")
        except (SetupError, InputError) as error:
            reply = Refused(message=str(error), mistake=isinstance(error, InputError))
        return msgspec.msgpack.encode(reply)

    @abstractmethod
    def describe(self, device_type: str) -> Description: ...

    @abstractmethod
    def backend(self, problem: Problem, program: Program) -> Backend: ...

    @abstractmethod
    def read(self, request: Read) -> Reply: ...

    @abstractmethod
    def try_surroundings(self, request: Control, arena: Arena) -> None:
        """Raises MachineFault if not even our own code gets through a candidate's steps."""

    def perform(self, request: Work) -> Reply:
        if isinstance(request, Control):
            return self._control(request)
        if isinstance(request, Read):
            return self.read(request)
        if isinstance(request, Compare):
            self._drop_arena()  # Where the arguments lie is part of what differs between meetings.
            met = list(zip(request.problems, request.programs, strict=True))
            return Compared(
                results=self.routine.meet(met, request.timing, request.seconds, request.keep_first)
            )
        problem = request.problem
        if isinstance(request, Check):
            with self._allocating(problem):
                check = DeepCheck(request, self.blobs, self.backend(problem, request.program))
            return check.run()
        if isinstance(request, Call):
            return self._call(request)
        if isinstance(request, Confirm):
            keys = [(problem, program) for program in request.programs]
            standings, failures = self.routine.confirm(keys, request.timing)
            return Confirmed(standings=standings, failures=failures)
        rival = request.incumbent
        incumbent = None if rival is None else ((problem, rival.program), rival.seconds)
        return Measured(result=self.routine.measure((problem, request.program), request.timing, incumbent))

    def _answer(self, request: Request) -> Reply:
        if isinstance(request, Describe):
            return self.describe(request.device_type)
        needed = blobs_of(request)
        if missing := needed.difference(self.blobs):
            return Missing(blobs=tuple(missing))
        if isinstance(request, Check):
            self._input_sets = request.set_blobs
        self._forget_blobs_beyond(needed | self._input_sets)
        return self.perform(request)

    def _store(self, piece: Store) -> Stored:
        name, data = self._arriving if piece.offset else (piece.name, bytearray())
        self._arriving = ("", bytearray())
        if (name, len(data)) == (piece.name, piece.offset):  # Or the next request will find it missing.
            data += piece.data
            if len(data) < piece.size:
                self._arriving = (name, data)
            else:
                self.blobs[name] = cast(bytes, data)  # Read in the same ways; a copy would double the memory.
        return Stored()

    def _call(self, request: Call) -> Reply:
        with self._allocating(request.problem):
            arena = Arena.allocate(request.problem, self.blobs).for_program(request.program, self.blobs)
        arena.reset()
        backend = self.backend(request.problem, request.program)
        if returned := backend.just_returned(request.problem, request.program):
            return Called(changed={}, returned=returned)
        try:
            with closing(backend.probe(arena, request.program, request.timing, self.blobs)) as probe:
                probe.call()
                returned = probe.ask("returned") or []
            for buffer in arena.buffers.values():
                buffer.check_guards()
        except CandidateFailure as failure:
            return Measured(result=failure.result())
        changed = {
            at: each.array.tobytes()
            for at, each in arena.buffers.items()
            if at not in arena.packed and each.data.tobytes() != each.initial
        }
        return Called(changed=changed, returned=returned)

    def _control(self, request: Control) -> Controlled:
        self.try_surroundings(request, self._shared_arena(request.problem))
        failure = None
        for program in request.programs:
            try:
                with closing(self._subject((request.problem, program), request.timing)) as subject:
                    subject.start(None)
                return Controlled()
            except CandidateFailure as found:
                failure = found.result()
        return Controlled(failure=failure)

    def _shared_arena(self, problem: Problem) -> Arena:
        if self._arena is None or self._arena.problem.arguments != problem.arguments:
            with self._allocating(problem):
                self._arena = Arena.allocate(problem, self.blobs, self._as_on_heap)
        return self._arena

    def _subject(self, key: tuple[Problem, Program], timing: Timing) -> Subject:
        return self.backend(*key).subject(self._arena_for(*key), key[1], timing, self.blobs)

    def _deployed(self, key: tuple[Problem, Program], timing: Timing) -> Subject | None:
        self._move_arguments()
        return self.backend(*key).deployed(self._arena_for(*key), key[1], timing, self.blobs)

    def _arena_for(self, problem: Problem, program: Program) -> Arena:
        arena = self._shared_arena(problem).for_program(program, self.blobs)
        arena.problem = problem  # A rival with the same arguments may differ in its threads.
        return arena

    @contextmanager
    def _allocating(self, problem: Problem) -> Iterator[None]:
        try:
            yield
        except (OSError, OverflowError) as error:
            message = f"{self.name} cannot hold the kernel's arguments ({error}). Use smaller sizes."
            if elements_of(problem) > psutil.virtual_memory().total:
                raise SetupError(message) from None
            raise MachineFault(f"{message} {likely_causes()}") from None

    def _move_arguments(self) -> None:
        self._arena, self._as_on_heap = None, not self._as_on_heap

    def _drop_arena(self) -> None:
        self._arena = None

    def _forget_blobs_beyond(self, needed: set[str]) -> None:
        for name in needed:
            self.blobs.move_to_end(name)
        spare_bytes = sum(len(data) for name, data in self.blobs.items() if name not in needed)
        while spare_bytes > SPARE_BLOB_BYTES:
            spare_bytes -= len(self.blobs.popitem(last=False)[1])
