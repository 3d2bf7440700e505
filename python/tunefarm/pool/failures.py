"""How a call into another process fails."""

from collections.abc import Sequence

from tunefarm.pool.processes import describe_exit
from tunefarm.records.status import Cause
from tunefarm.support.errors import TunefarmError


class TaskTimeout(TimeoutError):
    """A call passed its time limit. Its process and all that it started have been ended."""

    def __init__(self, message: str = "", *, output: str = "", stopped: bool = False) -> None:
        super().__init__(message)
        self.output = output
        self.stopped = stopped  # By a signal, when its time ran out.


class WorkerDied(ChildProcessError):
    """The process ended during a call, by `signal` or with `exit_code`."""

    def __init__(
        self,
        message: str = "",
        *,
        signal: int | None = None,
        exit_code: int | None = None,
        out_of_memory: bool = False,
        output: str = "",
    ) -> None:
        super().__init__(message)
        self.signal = signal
        self.exit_code = exit_code
        self.out_of_memory = out_of_memory
        self.output = output

    @classmethod
    def of(cls, code: int, out_of_memory: bool, *, output: str) -> "WorkerDied":
        """`code` is as subprocess gives it."""
        number, exit_code = (-code, None) if code < 0 else (None, code)
        ending = ("was " if number else "") + describe_exit(number, exit_code)
        message = f"The worker {ending}{' when the machine ran out of memory' if out_of_memory else ''}."
        return cls(message, signal=number, exit_code=exit_code, out_of_memory=out_of_memory, output=output)

    @property
    def cause(self) -> Cause:
        return Cause.OUT_OF_MEMORY if self.out_of_memory else Cause.SIGNAL if self.signal else Cause.EXIT


class RemoteTraceback(Exception):
    """The `__cause__` of an exception raised in another process; its text is the traceback there."""


class StateLost(WorkerDied):
    """A stateful worker's process is gone, and with it all that it held."""


class RemoteError(TunefarmError):
    """An exception in a stateful worker, whose class the caller may not have. The worker lives on.

    `kind` is the name of that class, and `places` the traceback's files and lines, innermost last.
    """

    def __init__(
        self,
        message: str = "",
        *,
        kind: str = "",
        traceback: str = "",
        places: Sequence[tuple[str, int]] = (),
        output: str = "",
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.traceback = traceback
        self.places = tuple(places)
        self.output = output
