"""What joins a plug-in to TVM: base classes, results, the running loop, and a quicker TuneContext."""

import functools
import inspect
from typing import Any, TypeVar

from tunefarm.records.lines import WorkloadInfo
from tunefarm.tvm_api.compiler import load_intrinsics_on_demand, only_intrinsics_for, plain
from tunefarm.tvm_api.modules import ms, tvm
from tunefarm.tvm_api.scheduling import load_intrinsics
from tunefarm.tvm_api.targets import Target

T = TypeVar("T")
FAILED_SECONDS = 1e10  # How TVM records a failure.
BUILD_TIMEOUT_OPENING = "LocalBuilder: Timeout"

BuilderBase = ms.builder.PyBuilder
CostModelBase = ms.cost_model.PyCostModel
DatabaseBase = ms.database.PyDatabase
RunnerBase = ms.runner.PyRunner
RunnerFutureBase = ms.runner.PyRunnerFuture
RPCConfig = ms.runner.RPCConfig
EvaluatorConfig = ms.runner.EvaluatorConfig


def plug_in(cls: type[T]) -> type[T]:
    """TVM's wrapper of `cls`, which also serves in a `with` block if it can be closed."""
    from tvm.ir.utils import derived_object

    derived = derived_object(cls)
    if hasattr(cls, "close"):
        derived.__enter__ = lambda self: self
        derived.__exit__ = lambda self, *_: self.close()
    wrapper: type[T] = derived
    return wrapper


def build_result(artifact: str | None, error: str | None) -> Any:
    return ms.builder.BuilderResult(artifact, error)


def run_result(seconds: list[float] | None, error: str | None) -> Any:
    return ms.runner.RunnerResult(seconds, error)


def seconds_of(result: Any) -> list[float]:
    """The times in a runner's result or a database's record."""
    return [float(seconds) for seconds in plain(result.run_secs) or ()]


def database_workload(module: Any) -> Any:
    return ms.database.Workload(module)


def tuning_record(info: WorkloadInfo, workload: Any, trace: Any, seconds: float) -> Any:
    load_intrinsics(trace, info.target)
    target = None if info.target["kind"] == "unknown" else info.target
    arguments = [["TENSOR", dtype, shape] for dtype, shape in info.arguments] or None
    return ms.database.TuningRecord.from_json([trace, [seconds], target, arguments], workload)


def completed_rpc_config(config: Any) -> Any:
    """With what it leaves out taken from TVM_TRACKER_HOST, _PORT and _KEY. Raises ValueError."""
    return RPCConfig._normalized(config)


def is_target(value: object) -> bool:
    return isinstance(value, tvm.target.Target)


def plain_target(target: Any) -> Target:
    known = target if is_target(target) else tvm.target.Target(target)
    exported: Target = plain(known.export())
    return exported


def running_tasks() -> list[Any]:
    """The task records of the TaskScheduler whose loop has called us; none if the caller is another.

    TVM hands a runner only paths and shapes. These records tell it which task and trace they are of.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is ms.TaskScheduler.tune.__code__:
            return list(frame.f_locals["self"].tasks_)
        frame = frame.f_back
    return []


@functools.cache
def spare_unused_intrinsics() -> None:
    """From now on, a TuneContext with the default rules for a CPU loads only that CPU's intrinsics."""
    construct = ms.TuneContext.__init__

    @functools.wraps(construct)
    def construct_quickly(self: Any, *arguments: Any, **options: Any) -> None:
        generator, target = options.get("space_generator"), options.get("target")
        # Any other generator may hold rules that name any intrinsic.
        is_default = isinstance(generator, str) and generator == "post-order-apply"
        if is_default and target is not None and (known := plain_target(target))["kind"] == "llvm":
            with only_intrinsics_for(known):
                construct(self, *arguments, **options)
        else:
            construct(self, *arguments, **options)

    ms.TuneContext.__init__ = construct_quickly
    load_intrinsics_on_demand()
