"""Fast, checked and fault-tolerant measurement for auto-tuning compute kernels.

docs/python.md lists what is public, here, in `tunefarm.pool` and in `tunefarm.metaschedule`.
Each name loads on first use, so that importing the package stays cheap.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tunefarm._version import __version__
from tunefarm.support.moved import keep_former_names

if TYPE_CHECKING:
    from tunefarm.apply.export import export, load_best
    from tunefarm.builder.dask import DaskBuilder
    from tunefarm.builder.local import LocalBuilder
    from tunefarm.farm.local import LocalFarm
    from tunefarm.kernels.c import CKernel
    from tunefarm.kernels.cuda import CudaKernel
    from tunefarm.kernels.python import PythonKernel
    from tunefarm.kernels.space import Space
    from tunefarm.kernels.task import MeasureInput, Task, load_task
    from tunefarm.kernels.tir.kernel import TirKernel
    from tunefarm.kernels.workload import Workload
    from tunefarm.models.tuning import tune_model
    from tunefarm.pool import MapResult, PopenPoolExecutor
    from tunefarm.records.log import Log
    from tunefarm.records.results import BuildResult, MeasureResult
    from tunefarm.records.status import MeasureErrorNo, StatusKind
    from tunefarm.runner.local import LocalRunner
    from tunefarm.runner.rpc.runner import RPCRunner
    from tunefarm.search.model import CostModel
    from tunefarm.search.replay import replay
    from tunefarm.search.results import Progress, TuneResult
    from tunefarm.search.strategies import Strategy
    from tunefarm.search.tuning import tune
    from tunefarm.studies.compare import compare
    from tunefarm.studies.scale import scale
    from tunefarm.studies.suite import suite
    from tunefarm.support.errors import InputError, SetupError, TunefarmError

__all__ = [
    "BuildResult",
    "CKernel",
    "CostModel",
    "CudaKernel",
    "DaskBuilder",
    "InputError",
    "LocalBuilder",
    "LocalFarm",
    "LocalRunner",
    "Log",
    "MapResult",
    "MeasureErrorNo",
    "MeasureInput",
    "MeasureResult",
    "PopenPoolExecutor",
    "Progress",
    "PythonKernel",
    "RPCRunner",
    "SetupError",
    "Space",
    "StatusKind",
    "Strategy",
    "Task",
    "TirKernel",
    "TuneResult",
    "TunefarmError",
    "Workload",
    "__version__",
    "compare",
    "export",
    "load_best",
    "load_task",
    "replay",
    "scale",
    "suite",
    "tune",
    "tune_model",
]

_HOMES = {
    "builder.dask": ["DaskBuilder"],
    "builder.local": ["LocalBuilder"],
    "support.errors": ["InputError", "SetupError", "TunefarmError"],
    "farm.local": ["LocalFarm"],
    "kernels.c": ["CKernel"],
    "kernels.cuda": ["CudaKernel"],
    "kernels.python": ["PythonKernel"],
    "kernels.space": ["Space"],
    "kernels.task": ["MeasureInput", "Task", "load_task"],
    "kernels.tir.kernel": ["TirKernel"],
    "kernels.workload": ["Workload"],
    "pool": ["MapResult", "PopenPoolExecutor"],
    "records.log": ["Log"],
    "records.results": ["BuildResult", "MeasureResult"],
    "records.status": ["MeasureErrorNo", "StatusKind"],
    "runner.local": ["LocalRunner"],
    "runner.rpc.runner": ["RPCRunner"],
    "apply.export": ["export", "load_best"],
    "search.model": ["CostModel"],
    "models.tuning": ["tune_model"],
    "search.replay": ["replay"],
    "search.results": ["Progress", "TuneResult"],
    "search.strategies": ["Strategy"],
    "search.tuning": ["tune"],
    "studies.compare": ["compare"],
    "studies.scale": ["scale"],
    "studies.suite": ["suite"],
}
keep_former_names()


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
