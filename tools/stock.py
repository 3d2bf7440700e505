"""The peer: stock MetaSchedule with its defaults, but spared the slow import of every tensor intrinsic.

Run as a program, it tunes one built-in operator into a database folder.
"""

import json
import os
import subprocess
import sys
import time
import types
from pathlib import Path

os.environ.update(TVM_NUM_THREADS="1", TVM_BIND_THREADS="0")  # The kernels are single-threaded on both sides.

import tvm
from tvm.s_tir import meta_schedule as ms

from benchkit import RESULTS
from tunefarm.kernels import built_ins
from tunefarm.kernels.tir.building import complete_target
from tunefarm.records.lines import fingerprint
from tunefarm.tvm_api.compiler import as_module, only_intrinsics_for

TARGET = complete_target({"kind": "llvm", "num-cores": 1})
TRIALS, QUICK_TRIALS = 192, 32


def module_of(name):
    return as_module(getattr(built_ins, name)())


def builder():
    def skip_intrinsics():
        sys.modules["tvm.s_tir.tensor_intrin"] = types.ModuleType("tvm.s_tir.tensor_intrin")

    import cloudpickle

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    return ms.builder.LocalBuilder(initializer=skip_intrinsics)


def tuning_run(name, seed, trials=TRIALS, reuse=False):
    """A real tune_tir run in a process of its own: its folder, and the wall time from launch to exit.

    Its candidates are those of so many trials, however long they took, so they are kept for `reuse`.
    """
    folder = RESULTS / "stock" / fingerprint(tvm.__version__, TARGET)[:8] / f"{name}-{trials}-{seed}"
    timing = folder / "seconds.json"
    if not (reuse and timing.exists()):
        for old in folder.glob("*.json"):
            old.unlink()
        began = time.monotonic()
        subprocess.run(
            [sys.executable, __file__, name, str(seed), str(trials), folder], check=True, capture_output=True
        )
        timing.write_text(json.dumps(time.monotonic() - began))
    return folder, json.loads(timing.read_text())


def candidates(folder):
    """The run's candidates that ran, in the order in which it measured them: scheduled module and time."""
    workload = ms.database.Workload.from_json(json.loads((folder / "database_workload.json").read_text()))
    found = []
    for line in (folder / "database_tuning_record.json").read_text().splitlines():
        trace, seconds, *_ = json.loads(line)[1]
        schedule = tvm.s_tir.Schedule(workload.mod)
        tvm.s_tir.schedule.Trace.apply_json_to_schedule(trace, schedule)
        if seconds[0] < 1e9:
            found.append((schedule.mod, sum(seconds) / len(seconds)))
    return found


def build_inputs(modules):
    return [ms.builder.BuilderInput(module, tvm.target.Target(TARGET)) for module in modules]


def run(runner, name, paths):
    """Seconds for each artifact from any MetaSchedule runner; infinite for a failure."""
    shapes = ms.arg_info.ArgInfo.from_prim_func(module_of(name)["main"])
    futures = runner.run([ms.runner.RunnerInput(str(path), "cpu", shapes) for path in paths])
    results = [future.result() for future in futures]
    return [
        float("inf") if result.error_msg else sum(map(float, result.run_secs)) / len(result.run_secs)
        for result in results
    ]


if __name__ == "__main__":
    name, seed, trials, folder = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    with only_intrinsics_for(TARGET):
        ms.tune_tir(
            module_of(name),
            tvm.target.Target(TARGET),
            folder,
            int(trials),
            builder=builder(),
            seed=int(seed) + 1,
        )
