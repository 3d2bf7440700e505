"""A pickle names a class or function by its module. Those of the first release must still be found."""

import importlib
import pickle
import subprocess
import sys

import pytest

from tunefarm.pool import Environment
from tunefarm.support import moved

RELEASED = {
    "apply.export": "Export Parameter export load_best",
    "builder.dask": "DaskBuilder",
    "builder.local": "LocalBuilder",
    "errors": "InputError SetupError TunefarmError",
    "execute.request": "Argument Problem Program",
    "farm.local": "LocalFarm",
    "farm.status": "DeviceStatus Failure FarmStatus QueueStatus",
    "kernels.built_ins": "matmul conv2d softmax",
    "kernels.c": "CKernel",
    "kernels.cuda": "CudaKernel",
    "kernels.python": "PythonKernel",
    "kernels.space": "Space",
    "kernels.task": "MeasureInput Task load_task",
    "kernels.tir.kernel": "TirKernel",
    "kernels.workload": "Workload",
    "pool.environment": "Environment EnvironmentInfo",
    "pool.executor": "MapResult PopenPoolExecutor",
    "pool.failures": "RemoteError StateLost TaskTimeout WorkerDied",
    "records.lines": "Trial WorkloadInfo",
    "records.log": "Log",
    "records.queries": "Best FailureGroup Summary WorkloadSummary",
    "records.results": "BuildResult MeasureResult",
    "records.status": "MeasureErrorNo StatusKind",
    "runner.local": "LocalRunner",
    "runner.rpc": "RPCRunner",
    "search.model": "CostModel",
    "search.network.loaded": "timed_callable",  # In the request that times a whole model.
    "search.network.results": "Latency ModelResult TaskResult",
    "search.network.tuning": "tune_model",
    "search.replay": "CurvePoint Performance ReplayResult replay",
    "search.results": "Progress TuneResult Winner",
    "search.tally": "FailureKind",
    "search.tuning": "tune",
    "studies.compare": "ComparedSide Comparison FunctionDifference compare",
    "studies.fit": "Fit",
    "studies.gate": "Gate Regression",
    "studies.operators": "Operator",
    "studies.scale": "Prediction ScaleResult scale",
    "studies.suite": "CaseResult SuiteResult suite",
    "studies.sweep": "Point",
}


@pytest.mark.parametrize("module", RELEASED)
def test_a_released_name_unpickles(module):
    for name in RELEASED[module].split():
        assert pickle.loads(f"ctunefarm.{module}\n{name}\n.".encode()).__name__ == name


@pytest.mark.parametrize(("former", "present"), moved._MOVED.items())
def test_a_former_name_gives_the_module_itself(former, present):
    module = importlib.import_module(f"tunefarm.{former}")
    assert module is importlib.import_module(f"tunefarm.{present}")
    assert module.__name__ == module.__spec__.name == f"tunefarm.{present}"


def test_an_old_pickle_opens_where_nothing_has_been_imported():
    old = pickle.dumps(Environment(threads=3), 0).replace(b"pool.stateful", b"pool.environment")
    assert b"pool.environment" in old
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).threads)"
    assert subprocess.check_output([sys.executable, "-c", code], input=old) == b"3\n"


def test_a_name_that_never_was_stays_unknown():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("tunefarm.execute.nothing")
