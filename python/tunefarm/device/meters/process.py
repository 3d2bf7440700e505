"""Measured code in a stateful worker, with its failures typed."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tunefarm.guest import arrays
from tunefarm.pool import Environment, RemoteError, Scratch, StatefulWorker, Stored, TaskTimeout, WorkerDied
from tunefarm.protocol.requests import LOAD_SECONDS
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.status import Cause, MeasureErrorNo, Stage
from tunefarm.support.errors import InputError

Order = dict[str, Any]  # What guest.readings.load takes.

OUTPUT_CHARACTERS = 2000
MAX_OUTPUT_ELEMENTS = 1 << 20  # Of a larger output, the host gets evenly spaced ones.
# Freed blocks go straight back to the system, so that the peak is what was live and not malloc's slack.
MEMORY_VARIABLES = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "65536"}


class MeteredProcess:
    """A fresh process for one piece of code. A fault raises CandidateFailure, and wrong input InputError."""

    def __init__(
        self,
        order: Order,
        environment: Environment,
        timeout: float,
        memory_limit_bytes: int | None = None,
        command_prefix: Sequence[str] = (),
    ) -> None:
        self._order, self._timeout, self._loaded = order, timeout, False
        self._scratch = Scratch()
        self._worker = StatefulWorker(
            environment, memory_limit_bytes=memory_limit_bytes, command_prefix=command_prefix
        )

    def read(self, name: str, *arguments: Any) -> Any:
        """Calls a function of guest.readings on the code, or else the code's method."""
        if not self._loaded:
            with self._failures(Stage.LOAD):
                load_timeout = max(self._timeout, LOAD_SECONDS)
                self._worker.import_module(".readings", "readings", timeout=load_timeout)
                self._worker.call("readings.load", self._order, store="code", timeout=load_timeout)
            self._loaded = True
        self._worker.pause(False)
        with self._failures(Stage.RUN):
            value = self._worker.call(
                "readings.read", Stored("code"), name, *arguments, timeout=self._timeout
            )
        self._worker.pause(True)  # So that its threads cannot spin beside a rival's.
        return value

    def arrays(self, method: str, *arguments: Any) -> list[Any]:
        """The values that the code's method gives, with None for any that is not made of numbers."""
        return arrays.take(self.read("exported", str(self._scratch.path), method, *arguments))

    def exported(self, values: Sequence[Any]) -> list[str | None]:
        return arrays.export(values, str(self._scratch.path))

    def prepare(self) -> None:
        """Sets the code up and calls it once."""
        self.read("set_up")
        self.read("first_call")

    def outputs(self) -> list[tuple[str, bytes]]:
        """The type and elements of what the first call gave, if that is numbers. Ask before another call."""
        found = self.arrays("outputs")
        if any(each is None for each in found):
            return []
        spaced = (np.ravel(each)[:: -(-each.size // MAX_OUTPUT_ELEMENTS) | 1] for each in found)
        return [(each.dtype.str, each.tobytes()) for each in spaced]

    def close(self) -> None:
        self._worker.close()
        self._scratch.close()

    @contextlib.contextmanager
    def _failures(self, stage: Stage) -> Iterator[None]:
        error_no, ended_by = MeasureErrorNo.RUNTIME_DEVICE, None
        try:
            yield
            return
        except RemoteError as error:
            if error.kind == "UsersMistake":
                raise InputError(str(error).partition(": ")[2]) from None
            message, output = f"{self._place(error)}{error}", error.output + error.traceback
            cause = Cause.OUT_OF_MEMORY if error.kind == "MemoryError" else Cause.EXCEPTION
        except TaskTimeout as error:
            error_no, cause, output = MeasureErrorNo.RUN_TIMEOUT, Cause.TIMEOUT, error.output
            message = f"TIMEOUT: {error} If it needs longer, raise --timeout."
        except WorkerDied as error:
            message, output = str(error).partition(" All that the worker held")[0], error.output
            cause, ended_by = error.cause, error.signal
        failure = CandidateFailure(
            error_no, stage, cause, message[:OUTPUT_CHARACTERS], output[-OUTPUT_CHARACTERS:]
        )
        failure.signal = ended_by
        raise failure

    def _place(self, error: RemoteError) -> str:
        """The innermost line of the user's own in the traceback."""
        own = (self._order.get("path") or "\0", f"{self._order.get('name')} (")
        places = [f"{path}:{line}: " for path, line in error.places if path.startswith(own)]
        return places[-1] if places else ""
