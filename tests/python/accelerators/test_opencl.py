"""The accelerator design, with real launches, events and crashes. It runs on the first OpenCL device."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from accelerators.accelerator_rig import HERE, require
from rig import EXAMPLES, Rig, write
from tunefarm import (
    LocalFarm,
    OpenCLKernel,
    RPCRunner,
    Session,
    SetupError,
    Space,
    TirKernel,
    Workload,
    export,
    load_best,
    tune,
)

IN_PLACE = """
import numpy as np
from tunefarm import OpenCLKernel, Space, Workload
workload = Workload(
    "scale",
    OpenCLKernel("scale.cl", global_size=64, local_size=None),
    Space({"TERMS": [[1, 2]]}),
    inputs=lambda rng: [np.float32(1.5), rng.random(64, dtype="float32")],
    inplace=[1],
    reference=lambda a, y: [3 * a * y],
)
"""
SCALE = """
__kernel void run(float a, __global float *y) {
  int terms[] = {TERMS};
  y[get_global_id(0)] *= a * (terms[0] + terms[1]);
}
"""
STEPS = """
from tvm.script import tirx as T
from tunefarm import TirKernel, Workload
@T.prim_func(s_tir=True)
def steps(A: T.Buffer((3, 32), "float32"), B: T.Buffer((32,), "float32")):
    for step in range(3):
        for t in T.thread_binding(32, "threadIdx.x"):
            with T.sblock("B"):
                s, v = T.axis.remap("RS", [step, t])
                B[v] = B[v] * T.float32(0.5) + A[s, v]
workload = Workload("steps", TirKernel(steps), target="opencl")
"""
CALL_LIBRARY = """
import sys, numpy as np
from tunefarm.tvm_api import runtime
values = list(np.load(sys.argv[2]).values())
runtime.load_module(sys.argv[1])["main"](*(runtime.as_tensor(v) if v.ndim else v.item() for v in values))
np.savez(sys.argv[2], *values)
"""


@pytest.fixture(scope="module", autouse=True)
def rig(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POCL_CACHE_DIR", str(tmp_path_factory.mktemp("pocl")))
        require("opencl")
        with Rig(with_tvm=True) as rig:
            yield rig


def after_exported_call(log, folder, *values):
    """The arguments after a call in a process that has TVM's runtime and the system's OpenCL loader."""
    export(log, folder / "kernel.so")
    np.savez(folder / "values.npz", *values)
    loaders = Path(os.environ.get("OCL_ICD_VENDORS", "/")).absolute().joinpath("../../../lib").resolve()
    for loader in loaders.glob("libOpenCL.so.1"):  # PoCL's own prefix has one.
        (folder / loader.name).symlink_to(loader)
    env = os.environ | {"LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', folder)}"}
    subprocess.run(
        [sys.executable, "-c", CALL_LIBRARY, "kernel.so", "values.npz"], cwd=folder, env=env, check=True
    )
    return list(np.load(folder / "values.npz").values())


def test_each_fault_gets_its_record_and_the_next_candidate_is_not_blamed(rig):
    expected = {
        (0, 16): ("right", 0, ""),
        (1, 16): ("mismatch", 5, ""),
        (2, 16): ("unwritten_output", 5, "16383"),
        (5, 16): ("compile_error", 3, "faulty.cl:18"),
        (7, 16): ("altered_input", 5, ""),
        (8, 16): ("invalid_config", 3, "bytes of local memory, and the device's limit is"),
        (0, 1 << 14): ("invalid_config", 3, "16384 work-items in a group, and the device's limit is"),
        (0, 7): ("invalid_config", 1, "no multiple of local_size"),
        (6, 16): ("out_of_bounds", 5, "past the end of argument 1"),
        (4, 16): ("timeout", 7, "TIMEOUT"),
        (3, 16): ("signal", 4, "SIGSEGV"),
    }
    configs = [{"MODE": mode, "GROUP": group} for mode, group in [*expected, (0, 16)]]
    *results, last = rig.measure(HERE / "faulty.py", configs, timeout=2)
    for result, (cause, number, words) in zip(results, expected.values(), strict=True):
        assert (result.cause or "right", result.error_no) == (cause, number) and words in result.error_msg
    assert last.checked and last.incumbent_costs and "Portable Computing Language" in last.device


def test_the_deep_check_applies(rig):
    (result,) = rig.measure(HERE / "faulty.py", [{"MODE": 9, "GROUP": 16}])
    assert result.error_no == 5 and "put into the same buffers" in result.error_msg


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not on PATH")
def test_a_missing_barrier_is_found_where_the_device_cannot_show_it(rig, tmp_path):
    source = """
        __kernel void run(__global const float *x, __global float *y) {
          __local float shared[16];
          int own = get_local_id(0), before = max(own - 1, 0);
          shared[own] = x[own];
          if (BARRIER) barrier(CLK_LOCAL_MEM_FENCE);
          y[own] = BARRIER ? shared[before] : x[before] + (shared[before] == 12345.f);
        }"""
    workload = Workload(
        "shift",
        OpenCLKernel(write(tmp_path / "shift.cl", source), global_size=16, local_size=16),
        Space({"BARRIER": [0, 1]}),
        lambda rng: [rng.random(16, "float32"), np.empty(16, "float32")],
        reference=lambda x, y: [np.r_[x[:1], x[:-1]]],
    )
    result = tune(workload, builder=rig.builder, runner=rig.runner, strategy="grid")
    assert result.best.checked and result.best.config == {"BARRIER": 1}
    assert [each.cause for each in result.failures] == ["data_race"]


def test_a_range_picks_its_launch_by_the_size(rig, tmp_path):
    write(tmp_path / "scale.cl", SCALE)
    text = IN_PLACE.replace("global_size=64", "global_size=lambda n: n").replace("rng:", "rng, n=4:")
    workload = write(tmp_path / "scale.py", text.replace("random(64", "random(n"))
    assert tune(workload, sizes={"n": range(2, 5)}, log=tmp_path / "log", builder=rig.builder).best.checked
    load_best(tmp_path / "log")(1.5, y := np.ones(3, "float32"))
    assert (y == 4.5).all()


def test_an_in_place_kernel_timed_cold_then_from_source_then_exported(rig, tmp_path):
    write(tmp_path / "scale.cl", SCALE)
    workload, log = write(tmp_path / "scale.py", IN_PLACE), tmp_path / "log.jsonl"
    with Session(workload, log, cold=True, builder=rig.builder) as session:
        result = session.measure({"TERMS": [1, 2]}).result
        assert result.checked and result.flush == "cache overwrite"
        assert session.measure(source=SCALE.replace("+ terms", "- terms")).result.cause == "mismatch"
        assert session.measure(source=SCALE.replace("(terms[0] + terms[1])", "3")).result.checked
        assert "takes 1 arguments" in session.measure(source="__kernel void run(int a) {}").result.error_msg
    y = np.arange(64, dtype="float32")
    np.testing.assert_allclose(after_exported_call(log, tmp_path, np.float32(1.5), y)[1], 4.5 * y)


def test_the_tiled_matmul_tunes_through_a_tracker(rig, tmp_path):
    log = tmp_path / "log.jsonl"
    with LocalFarm(1) as farm, RPCRunner(farm.key, farm.host, farm.port) as runner:
        tuned = tune(EXAMPLES / "matmul_opencl.py", sizes={"n": 32}, trials=3, log=log, runner=runner)
    assert tuned.best.checked and tuned.best.confirmed
    a, b = np.random.default_rng(0).random((2, 32, 32), dtype="float32")
    load_best(log)(a, b.T, c := np.empty_like(a), 32)
    np.testing.assert_allclose(c, a @ b.T, rtol=1e-5)


def test_generated_tir_of_several_launches_tunes_and_exports(rig, tmp_path):
    def centred_product():
        from tvm import te

        a, b = (te.placeholder((8, 8), name=name) for name in "AB")
        k, r = (te.reduce_axis((0, 8), name) for name in "kr")
        c = te.compute((8, 8), lambda i, j: te.sum(a[i, k] * b[k, j], k), name="C")
        top = te.compute((8,), lambda i: te.max(c[i, r], r), name="top")
        return [a, b, te.compute((8, 8), lambda i, j: c[i, j] - top[j], name="D")]

    workload, log = Workload("centred", TirKernel(centred_product), target="opencl"), tmp_path / "log.jsonl"
    tuned = tune(workload, trials=2, seed=0, log=log, builder=rig.builder, runner=rig.runner)
    assert tuned.best.checked and tuned.baseline_seconds
    a, b = np.random.default_rng(0).random((2, 8, 8), dtype="float32")
    found = after_exported_call(log, tmp_path, a, b, np.zeros_like(a))[2]
    np.testing.assert_allclose(found, a @ b - (a @ b).max(axis=1), atol=1e-5)


def test_launches_in_a_host_loop_and_threads_that_are_bound_already(rig, tmp_path):
    assert rig.causes(write(tmp_path / "steps.py", STEPS)) == ["right"]


def test_a_device_that_is_not_there(rig):
    with pytest.raises(SetupError, match="no OpenCL device 99"):
        rig.measure(HERE / "faulty.py", [{"MODE": 0, "GROUP": 16}], gpu=99)
