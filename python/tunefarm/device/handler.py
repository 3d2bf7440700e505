"""Answering a host's requests: the part that is the same for our own devices and for stock servers."""

from abc import ABC, abstractmethod
from collections import OrderedDict

import msgspec

from tunefarm.device.arena import Arena
from tunefarm.device.backends.base import Backend
from tunefarm.protocol.requests import (
    REQUEST_VERSION,
    Confirm,
    Confirmed,
    Describe,
    Description,
    Envelope,
    Measured,
    Missing,
    Problem,
    Program,
    Refused,
    Reply,
    Request,
    Work,
    blobs_of,
)
from tunefarm.support.errors import SetupError
from tunefarm.timing.routine import Routine
from tunefarm.timing.settings import Timing
from tunefarm.timing.subject import Subject

SPARE_BLOB_BYTES = 4 << 20  # Kept beyond the current request's, for finalists and returning incumbents.


class RequestHandler(ABC):
    """Holds the blobs and the arguments, and takes one request at a time. `name` is for messages."""

    def __init__(self, name: str, *, moves_arguments: bool) -> None:
        self.name = name
        self.blobs: OrderedDict[str, bytes] = OrderedDict()
        self.routine = Routine(self._subject, move_arguments=self._drop_arena if moves_arguments else None)
        self._arena: Arena | None = None

    def handle(self, message: bytes) -> bytes:
        """An encoded Envelope in, an encoded Reply out."""
        try:
            envelope = msgspec.msgpack.decode(message, type=Envelope)
            if not 1 <= envelope.version <= REQUEST_VERSION:
                raise SetupError(
                    f"The host sends requests of version {envelope.version}, and {self.name} reads "
                    f"version {REQUEST_VERSION}. Install the same release of tunefarm on both."
                )
            self.blobs.update(envelope.blobs)
            reply = self._answer(msgspec.msgpack.decode(envelope.request, type=Request))
        except msgspec.DecodeError as error:
            reply = Refused(message=f"The device cannot read the request: {error}.")
        except SetupError as error:
            reply = Refused(message=str(error))
        return msgspec.msgpack.encode(reply)

    @abstractmethod
    def describe(self) -> Description: ...

    @abstractmethod
    def backend(self, problem: Problem, program: Program) -> Backend: ...

    def perform(self, request: Work) -> Reply:
        problem = request.problem
        if isinstance(request, Confirm):
            keys = [(problem, program) for program in request.programs]
            standings, failures = self.routine.confirm(keys, request.timing)
            return Confirmed(standings=standings, failures=failures)
        rival = request.incumbent
        incumbent = None if rival is None else ((problem, rival.program), rival.seconds)
        return Measured(result=self.routine.measure((problem, request.program), request.timing, incumbent))

    def _answer(self, request: Request) -> Reply:
        if isinstance(request, Describe):
            return self.describe()
        needed = blobs_of(request)
        if missing := needed.difference(self.blobs):
            return Missing(blobs=tuple(missing))
        self._forget_blobs_beyond(needed)
        return self.perform(request)

    def _subject(self, key: tuple[Problem, Program], timing: Timing) -> Subject:
        problem, program = key
        if self._arena is None or self._arena.problem != problem:
            try:
                self._arena = Arena.allocate(problem, self.blobs)
            except (OSError, OverflowError) as error:
                raise SetupError(
                    f"{self.name} cannot hold the kernel's arguments ({error}). Use smaller sizes."
                ) from None
        arena = self._arena.for_program(program, self.blobs)
        return self.backend(problem, program).subject(arena, program, timing, self.blobs)

    def _drop_arena(self) -> None:
        self._arena = None

    def _forget_blobs_beyond(self, needed: set[str]) -> None:
        for name in needed:
            self.blobs.move_to_end(name)
        spare_bytes = sum(len(data) for name, data in self.blobs.items() if name not in needed)
        while spare_bytes > SPARE_BLOB_BYTES:
            spare_bytes -= len(self.blobs.popitem(last=False)[1])
