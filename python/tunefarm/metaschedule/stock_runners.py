"""MetaSchedule's LocalRunner and RPCRunner, with the arguments, results and messages of TVM's.

Kernels go through our pipeline. Hooks, repeated allocations and other devices get TVM's steps on our pool.
"""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from tunefarm.metaschedule.candidates import TARGET_KINDS
from tunefarm.metaschedule.hooks import Initializer, hook_pool
from tunefarm.metaschedule.runner import BatchRunner, failure_text
from tunefarm.pool import PopenPoolExecutor
from tunefarm.records.results import MeasureResult
from tunefarm.records.status import StatusKind
from tunefarm.support.errors import TunefarmError, require_positive
from tunefarm.tvm_api import plug_ins, stock_hooks
from tunefarm.tvm_api.plug_ins import plug_in
from tunefarm.tvm_api.stock_hooks import Hook


@plug_in
class _StockFuture(plug_ins.RunnerFutureBase):  # type: ignore[misc]
    """Never raises. `owner` is held so that a runner which the script has dropped finishes its work."""

    def __init__(self, outcome: Future[Any], owner: "_Routes") -> None:
        self._outcome, self._owner = outcome, owner

    def done(self) -> bool:
        return self._outcome.done()

    def result(self) -> Any:
        try:
            outcome = self._outcome.result()
        except Exception as error:
            return self._owner.failure(isinstance(error, TimeoutError), str(error))
        if isinstance(outcome, MeasureResult):
            return self._owner.failure(outcome.status is StatusKind.TIMEOUT, failure_text(outcome))
        return plug_ins.run_result(outcome, None)


class _Routes:
    """Sends a runner's inputs to the pipeline where it can, and else to the pool."""

    def __init__(
        self, name: str, limit: float | None, pool: PopenPoolExecutor, open_runner: Callable[[], BatchRunner]
    ) -> None:
        self._name, self._limit, self._pool, self._open_runner = name, limit, pool, open_runner
        self._runner: BatchRunner | None = None

    def start(self, inputs: Sequence[Any], plain: bool, *stock_call: Any) -> list[Future[Any]]:
        if not (plain and all(str(each.device_type) in TARGET_KINDS for each in inputs)):
            return [self._pool.submit(*stock_call, *stock_hooks.run_arguments(each)) for each in inputs]
        try:
            self._runner = self._runner or self._open_runner()
            return list(self._runner.submit(inputs))
        except TunefarmError as error:
            logging.getLogger("tunefarm").warning("%s", error)  # TVM would only put it in a file.
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return [failed] * len(inputs)

    def failure(self, timed_out: bool, cause: str) -> Any:
        if timed_out and self._limit is not None:
            return plug_ins.run_result(None, f"{self._name}: Timeout, killed after {self._limit} seconds\n")
        return plug_ins.run_result(None, f"{self._name}: An exception occurred\n{cause}")

    def close(self) -> None:
        self._pool.kill()
        if self._runner is not None:
            self._runner.close()


@plug_in
class LocalRunner(plug_ins.RunnerBase):  # type: ignore[misc]
    """Without an `evaluator_config`, timing is adaptive, as with `Runner`."""

    def __init__(
        self,
        timeout_sec: float = 30,
        evaluator_config: Any = None,
        cooldown_sec: float = 0.0,
        alloc_repeat: int = 1,
        f_alloc_argument: Hook = None,
        f_run_evaluator: Hook = None,
        f_cleanup: Hook = None,
        initializer: Initializer = None,
    ) -> None:
        require_positive(timeout_sec=timeout_sec, alloc_repeat=alloc_repeat)
        self.timeout_sec, self.cooldown_sec, self.alloc_repeat = timeout_sec, cooldown_sec, alloc_repeat
        self.evaluator_config = evaluator_config or plug_ins.EvaluatorConfig()
        self.f_alloc_argument, self.f_run_evaluator = f_alloc_argument, f_run_evaluator
        self.f_cleanup, self._initializer = f_cleanup, initializer
        self.pool = hook_pool(1, timeout_sec, initializer, *self._hooks())
        self._routes = _Routes(
            "LocalRunner",
            timeout_sec,
            self.pool,
            lambda: BatchRunner(None, evaluator_config, timeout_sec, cooldown_sec=cooldown_sec),
        )

    def run(self, runner_inputs: Sequence[Any]) -> list[Any]:
        plain = not (any(self._hooks()) or self._initializer or self.alloc_repeat > 1)
        call = (stock_hooks.run_here, *self._hooks(), self.evaluator_config, self.alloc_repeat)
        outcomes = self._routes.start(runner_inputs, plain, *call)
        wait(outcomes)  # TVM's does too, so a script may remove the artifacts at once.
        return [_StockFuture(each, self._routes) for each in outcomes]

    def close(self) -> None:
        self._routes.close()

    def _hooks(self) -> tuple[Hook, ...]:
        return self.f_alloc_argument, self.f_run_evaluator, self.f_cleanup


@plug_in
class RPCRunner(plug_ins.RunnerBase):  # type: ignore[misc]
    """Without an `evaluator_config`, timing is adaptive. Without `max_workers`, it takes any free device."""

    def __init__(
        self,
        rpc_config: Any = None,
        evaluator_config: Any = None,
        cooldown_sec: float = 0.0,
        alloc_repeat: int = 1,
        f_create_session: Hook = None,
        f_upload_module: Hook = None,
        f_alloc_argument: Hook = None,
        f_run_evaluator: Hook = None,
        f_cleanup: Hook = None,
        max_workers: int | None = None,
        initializer: Initializer = None,
    ) -> None:
        require_positive(max_workers=max_workers, alloc_repeat=alloc_repeat)
        config = self.rpc_config = plug_ins.completed_rpc_config(rpc_config)
        self.evaluator_config = evaluator_config or plug_ins.EvaluatorConfig()
        self.cooldown_sec, self.alloc_repeat = cooldown_sec, alloc_repeat
        self.f_create_session, self.f_upload_module = f_create_session, f_upload_module
        self.f_alloc_argument, self.f_run_evaluator = f_alloc_argument, f_run_evaluator
        self.f_cleanup, self._initializer = f_cleanup, initializer
        self.pool = hook_pool(max_workers or 1, None, initializer, *self._hooks())
        # With TVM's, the server ends a session that runs too long, and that is reported as an exception.
        self._routes = _Routes(
            "RPCRunner",
            None,
            self.pool,
            lambda: BatchRunner(config, evaluator_config, cooldown_sec=cooldown_sec, max_workers=max_workers),
        )

    def run(self, runner_inputs: Sequence[Any]) -> list[Any]:
        plain = not (any(self._hooks()) or self._initializer or self.alloc_repeat > 1)
        settings = (self.rpc_config, self.evaluator_config, self.alloc_repeat)
        outcomes = self._routes.start(
            runner_inputs, plain, stock_hooks.run_remotely, *self._hooks(), *settings
        )
        return [_StockFuture(each, self._routes) for each in outcomes]

    def close(self) -> None:
        self._routes.close()

    def _hooks(self) -> tuple[Hook, ...]:
        session_hooks = self.f_create_session, self.f_upload_module
        return *session_hooks, self.f_alloc_argument, self.f_run_evaluator, self.f_cleanup
