"""MetaSchedule's runner, on our measuring routine."""

import os
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from typing import Any

from tunefarm.metaschedule.batches import BatchMeasurer
from tunefarm.metaschedule.candidates import Batch, batches_of
from tunefarm.metaschedule.references import References
from tunefarm.records.log import Log
from tunefarm.records.results import MeasureResult
from tunefarm.runner import base
from tunefarm.runner.local import LocalTransport
from tunefarm.session.pipeline import Pipeline
from tunefarm.support.errors import InputError, TunefarmError, require_positive
from tunefarm.timing.subject import NEVER_CUT_OFF
from tunefarm.tvm_api import plug_ins
from tunefarm.tvm_api.plug_ins import plug_in, running_tasks, spare_unused_intrinsics

DEFAULT_TIMEOUT_SECONDS = 30.0  # That of TVM's local runner.

_CLOSED = "The Runner has been closed. Make a new one."

_Outcome = Future[list[float] | MeasureResult]


@plug_in
class _RunnerFuture(plug_ins.RunnerFutureBase):  # type: ignore[misc]
    def __init__(self, outcome: _Outcome) -> None:
        self._outcome = outcome

    def done(self) -> bool:
        return self._outcome.done()

    def result(self) -> Any:
        if isinstance(outcome := self._outcome.result(), MeasureResult):
            return plug_ins.run_result(None, failure_text(outcome))
        return plug_ins.run_result(outcome, None)


class BatchRunner(plug_ins.RunnerBase):  # type: ignore[misc]
    """The Runner without TVM's wrapper, so that its outcomes keep their types."""

    def __init__(
        self,
        rpc_config: Any = None,
        evaluator_config: Any = None,
        timeout_sec: float | None = None,
        reference: Any = None,
        *,
        log: Log | str | os.PathLike[str] | None = None,
        cold: bool = False,
        cooldown_sec: float = 0.0,
        max_workers: int | None = None,
        tls: str | os.PathLike[str] | None = None,
    ) -> None:
        require_positive(timeout_sec=timeout_sec, max_workers=max_workers)
        for name, given, kind in (
            ("rpc_config", rpc_config, plug_ins.RPCConfig),
            ("evaluator_config", evaluator_config, plug_ins.EvaluatorConfig),
        ):
            if not (given is None or isinstance(given, kind)):
                raise InputError(f"{name}= takes TVM's {kind.__name__}, not {type(given).__name__}.")
        references = References(reference)
        # TVM would take a lower bound for a time.
        timing: dict[str, Any] = {"cutoff": NEVER_CUT_OFF, "cooldown_interval": cooldown_sec}
        timing |= evaluator_config._asdict() if evaluator_config else {}
        timing["enable_cpu_cache_flush"] = cold or timing.get("enable_cpu_cache_flush", False)
        runner: base.Runner
        if rpc_config is None:
            runner = LocalTransport(timeout=timeout_sec or DEFAULT_TIMEOUT_SECONDS, **timing)
        else:
            timing["timeout"] = timeout_sec or rpc_config.session_timeout_sec
            runner = _farm_runner(rpc_config, max_workers, tls, timing)
        self._is_local = rpc_config is None
        self._pipeline = Pipeline("metaschedule", log, runner=runner)
        self._measurer = BatchMeasurer(self._pipeline, references)
        self._latest: threading.Thread | None = None
        weakref.finalize(self, _close, self._pipeline)
        runner.start()
        spare_unused_intrinsics()

    def submit(self, runner_inputs: Sequence[Any]) -> list[_Outcome]:
        tasks = running_tasks()
        batches = batches_of(runner_inputs, tasks, self._pipeline.runner.timing.cold)
        outcomes: list[_Outcome] = [Future() for _ in runner_inputs]
        arguments = (self._latest, batches, len(tasks), outcomes)
        self._latest = threading.Thread(target=self._time, args=arguments, name="tunefarm-run", daemon=True)
        self._latest.start()
        if self._is_local and len(tasks) > 1 and batches and batches[0].info.target["kind"] == "llvm":
            self._latest.join()  # Or TVM would search for its next task on the cores that are timing.
        if not outcomes:
            self._latest.join()  # TVM has nothing to wait for, and the failed builds must reach the log.
        return outcomes

    def close(self) -> None:
        """Ends its processes. Futures that are not done then raise."""
        _close(self._pipeline)
        if self._latest is not None:
            self._latest.join()
            _close(self._pipeline)  # A measurement that was just beginning may have started a process.

    def _time(
        self, previous: threading.Thread | None, batches: list[Batch], tasks: int, outcomes: list[_Outcome]
    ) -> None:
        if previous is not None:
            previous.join()
        try:
            for batch in batches:
                self._measurer.measure(batch, tasks, lambda at, outcome: outcomes[at].set_result(outcome))
        except BaseException as error:  # A broken set-up: it ends the tuning run, with its cause.
            for outcome in outcomes:
                if not outcome.done():
                    outcome.set_exception(
                        TunefarmError(_CLOSED) if isinstance(error, CancelledError) else error
                    )


@plug_in
class Runner(BatchRunner):
    """Times candidates here, or with `rpc_config` on a farm. docs/metaschedule.md describes the options."""

    def run(self, runner_inputs: Sequence[Any]) -> list[Any]:
        return [_RunnerFuture(outcome) for outcome in self.submit(runner_inputs)]


def failure_text(result: MeasureResult) -> str:
    message = result.error_msg.replace("--run-timeout (the runner's timeout)", "timeout_sec")
    return f"{result.error_no.name}: {message}\n{result.output}".strip()


def _close(pipeline: Pipeline) -> None:
    pipeline.close()
    pipeline.runner.close()


def _farm_runner(config: Any, n_parallel: int | None, tls: Any, timing: dict[str, Any]) -> base.Runner:
    from tunefarm.runner.rpc.runner import FarmTransport

    try:
        config = plug_ins.completed_rpc_config(config)
    except ValueError as error:
        raise InputError(str(error)) from None
    place = (config.tracker_key, config.tracker_host, config.tracker_port)
    return FarmTransport(*place, priority=config.session_priority, n_parallel=n_parallel, tls=tls, **timing)
