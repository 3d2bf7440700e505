"""Measured code in a stateful worker: a Subject for the measuring routine, and the other meters' handle."""

import contextlib
import math
import os
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tunefarm.checking import check
from tunefarm.checking.check import Array
from tunefarm.device.meters import guest
from tunefarm.pool import Environment, RemoteError, StatefulWorker, Stored, TaskTimeout, WorkerDied
from tunefarm.protocol.requests import LOAD_SECONDS
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.status import Cause, MeasureErrorNo, Stage
from tunefarm.support.errors import InputError

Order = dict[str, Any]  # What guest.readings.load takes.

OUTPUT_CHARACTERS = 2000
# Freed blocks go straight back to the system, so that the peak is what was live and not malloc's slack.
MEMORY_VARIABLES = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "65536"}
COMPILER_CACHES = ("CUDA_CACHE_PATH", "NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_WARM_UP_BELOW_SECONDS = 0.02  # A rival's turn leaves the caches cold, which only a long call shrugs off.
_OUT_OF_MEMORY_WORDS = ("out of memory", "can't allocate memory", "bad_alloc")
_BOOTSTRAP = f"""\
import sys
package = sys.modules["_tunefarm_meters"] = type(sys)("_tunefarm_meters")
package.__path__ = [{str(Path(guest.__file__).parent)!r}]
from _tunefarm_meters import readings
"""


class MeteredProcess:
    """A fresh process for one piece of code. A fault raises CandidateFailure, and wrong input InputError."""

    flush: str | None = None
    predictable = checked = False

    def __init__(
        self,
        order: Order,
        environment: Environment,
        timeout: float,
        memory_limit_bytes: int | None = None,
        command_prefix: Sequence[str] = (),
    ) -> None:
        self.description: dict[str, Any] = {}
        self._order, self._timeout = order, timeout
        self._first_seconds: float | None = None
        self._worker = StatefulWorker(
            environment, memory_limit_bytes=memory_limit_bytes, command_prefix=command_prefix
        )

    def load(self) -> None:
        """Runs the code's file, or its imports."""
        if not self.description:
            with self._failures(Stage.LOAD):
                patience = max(self._timeout, LOAD_SECONDS)
                self._worker.load_source(_BOOTSTRAP, "guest", timeout=patience)
                self._worker.call("guest.readings.load", self._order, store="code", timeout=patience)
            self.description = self.call("code.describe")

    def call(self, path: str, *arguments: Any) -> Any:
        with self._failures(Stage.RUN):
            value = self._worker.call(path, *arguments, timeout=self._timeout)
        # Frozen until its next request, so that its threads cannot spin beside a rival's.
        if pid := self._worker.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
        return value

    def read(self, reading: str, *arguments: Any) -> Any:
        """Calls a function of guest.readings on the code."""
        self.load()
        return self.call(f"guest.readings.{reading}", Stored("code"), *arguments)

    def prepare(self, with_reference: bool = False) -> dict[str, Any] | None:
        """Sets the code up and calls it once. Gives the reference's answer, if wanted and there is one."""
        self.load()
        self.call("code.set_up")
        self.description = self.call("code.describe")
        expected: dict[str, Any] | None = self.call("code.expected") if with_reference else None
        self._first_seconds = float(self.call("code.first_call"))
        return expected

    def outputs(self) -> list[Array] | None:
        """What the first call gave, if it is made of numbers. Ask before any other call."""
        exported = self.read("outputs")
        return None if not exported or None in exported else [as_array(each) for each in exported]

    def start(self, cutoff_seconds: float | None) -> float:
        if self._first_seconds is None:
            self.prepare()
        return self._first_seconds or 0.0

    def sample(self, calls: int, warm_up: bool) -> float:
        short = (self._first_seconds or 0.0) < _WARM_UP_BELOW_SECONDS
        self._first_seconds = seconds = float(self.read("sample", calls, warm_up or short))
        return seconds

    def close(self) -> None:
        self._worker.close()

    @contextlib.contextmanager
    def _failures(self, stage: Stage) -> Iterator[None]:
        error_no = MeasureErrorNo.RUNTIME_DEVICE
        try:
            yield
            return
        except RemoteError as error:
            if error.kind == "UsersMistake":
                raise InputError(str(error).partition(": ")[2]) from None
            message, output = f"{self._place(error)}{error}", error.output + error.traceback
            starved = "MemoryError" in error.kind or any(w in message.lower() for w in _OUT_OF_MEMORY_WORDS)
            cause = Cause.OUT_OF_MEMORY if starved else Cause.EXCEPTION
        except TaskTimeout as error:
            error_no, cause, output = MeasureErrorNo.RUN_TIMEOUT, Cause.TIMEOUT, error.output
            message = f"TIMEOUT: {error} If it needs longer, raise --timeout."
        except WorkerDied as error:
            cause = (
                Cause.OUT_OF_MEMORY if error.out_of_memory else Cause.SIGNAL if error.signal else Cause.EXIT
            )
            message, output = str(error).partition(" All that the worker held")[0], error.output
        raise CandidateFailure(
            error_no, stage, cause, message[:OUTPUT_CHARACTERS], output[-OUTPUT_CHARACTERS:]
        )

    def _place(self, error: RemoteError) -> str:
        """The innermost line of the user's own in the traceback."""
        own = (self._order.get("path") or "\0", f"{self._order.get('name')} (")
        places = [f"{path}:{line}: " for path, line in error.places if path.startswith(own)]
        return places[-1] if places else ""


def as_array(exported: dict[str, Any]) -> Array:
    return np.frombuffer(exported["data"], check.numpy_dtype(exported["dtype"])).reshape(exported["shape"])


def relative_error(got: Sequence[Array] | None, wanted: Sequence[Array] | None) -> float | None:
    """The largest difference over the largest wanted magnitude. None where the two cannot be compared."""
    if not got or not wanted or [each.size for each in got] != [each.size for each in wanted]:
        return None
    worst = 0.0
    for mine, theirs in zip(got, wanted, strict=True):
        kind = np.result_type(mine, theirs, np.float64)
        a, b = mine.reshape(-1).astype(kind), theirs.reshape(-1).astype(kind)
        differing = (a != b) & ~(np.isnan(a) & np.isnan(b))
        if differing.any():
            gap = float(np.abs(a[differing] - b[differing]).max())
            scale = float(np.abs(b[np.isfinite(b)]).max(initial=0)) or 1.0
            worst = max(worst, math.inf if math.isnan(gap) else gap / scale)
    return worst
