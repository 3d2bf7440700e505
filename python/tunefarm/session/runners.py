"""The runners that users call themselves. Each workload that they are given gets a Session with no log."""

import copy
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, as_completed
from functools import cached_property
from typing import Any

from tunefarm.kernels.rivals import Rivals
from tunefarm.kernels.task import MeasureInput, Task
from tunefarm.records.lines import Trial
from tunefarm.records.log import open_logs
from tunefarm.records.results import BuildResult, MeasureResult
from tunefarm.runner.base import Runner
from tunefarm.runner.local import LocalTransport
from tunefarm.runner.rpc.runner import FarmTransport
from tunefarm.session.pipeline import Pipeline
from tunefarm.session.session import Session
from tunefarm.support.errors import InputError, TunefarmError

_SESSIONS = 64


class _Sessions:
    def __init__(self, runner: Runner) -> None:
        self.pipeline = Pipeline("run", runner=weakref.proxy(runner))
        self._rivals, self._lock = Rivals(), threading.Lock()
        self._sessions: OrderedDict[object, Session] = OrderedDict()

    def submit(self, candidate: MeasureInput, build: BuildResult) -> tuple[MeasureInput, "Future[Trial]"]:
        entered = copy.copy(self._rivals.enter(candidate))
        session = self._session_of(entered.task)
        assert session.task is not None
        entered.task, entered.entered_as = session.task, {}
        return entered, session.measuring.submit(entered, built=build)

    def _session_of(self, task: Task) -> Session:
        key = (task.info.key, task.info.name, task.problem.basis, task.problem.strict)
        with self._lock:
            if key not in self._sessions:
                for path in open_logs():
                    self.pipeline.journal.follow(path)
                self._sessions[key] = Session.on(self.pipeline, task)
                if len(self._sessions) > _SESSIONS:
                    self._sessions.popitem(last=False)
            self._sessions.move_to_end(key)
            return self._sessions[key]


class _Batches(Runner):
    @cached_property
    def sessions(self) -> _Sessions:
        return _Sessions(self)

    def run(
        self, inputs: Sequence[MeasureInput], build_results: Sequence[BuildResult], verbose: int = 0
    ) -> list[MeasureResult]:
        """One result per input, in order."""
        results: dict[int, MeasureResult] = {}
        for index, result in self.stream(inputs, build_results):
            results[index] = result
            if verbose:
                print(f"run {index}: {result.seconds or result.error_msg}", file=sys.stderr)
        return [results[index] for index in range(len(inputs))]

    def stream(
        self, inputs: Sequence[MeasureInput], build_results: Sequence[BuildResult]
    ) -> Iterator[tuple[int, MeasureResult]]:
        """Each input's index and result, as it finishes."""
        if len(inputs) != len(build_results):
            raise InputError(
                f"Got {len(inputs)} inputs and {len(build_results)} build results; give one each."
            )
        submitted: dict[Future[Trial], tuple[int, MeasureInput]] = {}
        try:
            for index, (candidate, build) in enumerate(zip(inputs, build_results, strict=True)):
                entered, future = self.sessions.submit(candidate, build)
                submitted[future] = index, entered
            for future in as_completed(submitted):
                (index, entered), result = submitted[future], future.result().result
                inputs[index].entered_as[result.device] = entered
                yield index, result
        except CancelledError:
            raise TunefarmError("The runner was closed during the measurement.") from None
        finally:  # After Ctrl-C, or for a caller that has stopped reading, what is under way is given up.
            if [each for each in submitted if not (each.cancel() or each.done())]:
                self.close()

    def close(self) -> None:
        sessions: Any = vars(self).pop("sessions", None)
        if sessions:
            sessions.pipeline.close()
        super().close()  # type: ignore[safe-super]


class LocalRunner(_Batches, LocalTransport):
    """Checks and times built candidates on this machine."""


class RPCRunner(_Batches, FarmTransport):
    """Checks and times built candidates on a farm's devices."""
