"""The CUDA backend and TVM's real CUDA module, on a stand-in runtime. It shows calls, never a speed."""

import collections
import ctypes
import lzma
import re
import subprocess
from pathlib import Path

import pytest

from accelerators.accelerator_rig import HERE, build_stand_in, needs_nvcc
from rig import Rig, write
from tunefarm import LocalRunner, MeasureInput, SetupError, load_task
from tunefarm.device.device_lease import device_lease
from tunefarm.device.drivers import cuda
from tunefarm.kernels.cuda import find_nvcc
from tunefarm.kernels.spec import COMPILER_PRELOAD, WORKER_ENVIRONMENT
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.pool import Worker

pytestmark = needs_nvcc
N, SM_90 = 128, "cuda -arch=sm_90"
FAULTS, HANGS, OVERRUNS, LEAVES_WORK, WANTS_REGISTERS = range(33, 38)  # Block sizes, as in stand_in.c.
HAND_WRITTEN = """
import numpy as np
from tunefarm import CudaKernel, Space, Workload
workload = Workload(
    "add",
    CudaKernel("add.cu", grid=1, block=128, flags=["-cudart", "shared"]),
    Space({"TILE": [[4, 8]]}),
    inputs=lambda rng: list(rng.random((2, 128), dtype="float32")),
    inplace=[1],
    target="cuda -arch=sm_90",
    reference=lambda a, b: [a + b],
)
"""


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    build_stand_in(folder := tmp_path_factory.mktemp("stand-in"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_LIBRARY_PATH", str(folder), prepend=":")
        patch.setenv("STAND_IN_N", str(N))
        patch.setenv("STAND_IN_LOG", str(folder / "builders.log"))
        with Rig(with_tvm=True) as rig:
            yield rig


@pytest.fixture(scope="module")
def task(rig):
    return load_task(HERE / "add.py", target=SM_90)


@pytest.fixture(autouse=True)
def calls(rig, tmp_path, monkeypatch):
    """Gives the stand-in's log, as rows of process, call and number."""
    monkeypatch.setenv("STAND_IN_LOG", str(tmp_path / "calls"))
    return lambda: [line.split() for line in (tmp_path / "calls").read_text().splitlines()]


def timed(rig, task, *threads, **options):
    return rig.measure(task, [{"threads": each} for each in threads], **{"timeout": 30} | options)


def test_rivals_share_one_context_and_neither_copies_nor_loading_are_timed(rig, task, calls):
    first, rival = timed(rig, task, 64, 64, cutoff=10)
    assert (first.depth, rival.depth) == ("full", "raced") and first.checked and not rival.noisy
    assert [*first.costs, *rival.costs] == pytest.approx([5e-6] * len(first.costs + rival.costs), rel=1e-3)
    assert "Stand-in (sm_90) at 0000:fe:00.0, driver for CUDA 13.0 (580.0)" in rival.device
    counts = collections.Counter(call for _, call, _ in calls())
    # Uploads come only with a checked call, and the in-place argument is restored on the device.
    assert counts["context"] == 1 and counts["upload"] == counts["download"]
    assert counts["copy"] >= counts["launch"] > 1000


def test_cold_timing_overwrites_the_cache_before_each_call(rig, task, calls):
    (result,) = timed(rig, task, 64, enable_cpu_cache_flush=True, number=3, repeat=1)
    assert result.flush == "L2 overwrite" and result.seconds == pytest.approx(5e-6, rel=1e-3)
    assert " ".join(" ".join(row[1:]) for row in calls()).count(f"copy {1 << 18} launch") >= 3


def test_faults_cost_the_context_and_not_the_next_candidate(rig, task):
    order = [64, FAULTS, 64, HANGS, OVERRUNS, WANTS_REGISTERS, LEAVES_WORK, 64]
    _, faults, after, hangs, overruns, registers, leaves_work, last = timed(rig, task, *order)
    assert faults.error_no == 4 and "CUDA error 700" in faults.error_msg
    assert hangs.lower_bound and overruns.cause == "out_of_bounds"
    assert "1024 threads, 65536 registers" in registers.error_msg
    assert leaves_work.seconds >= 1e-3
    assert all(each.checked and each.depth == "raced" for each in (after, last))


@pytest.mark.parametrize("fault", ["hot", "shared"])
def test_what_nvml_sees_makes_a_result_noisy(rig, task, monkeypatch, fault):
    monkeypatch.setenv("STAND_IN_FAULT", fault)
    assert timed(rig, task, 64, number=1)[0].noisy


def test_a_set_up_that_no_candidate_could_escape(rig, task, monkeypatch):
    inputs = [MeasureInput(task, {"threads": 64})]
    with LocalRunner(number=1) as holder:
        holder.run(inputs, rig.builder.build(inputs))
        with pytest.raises(SetupError, match="exclusive-process mode"):
            timed(rig, task, 64)
    other = load_task(HERE / "add.py", target="cuda -arch=sm_80")
    with pytest.raises(SetupError, match=r"built for sm_80.*-arch=sm_90"):
        timed(rig, other, 64)
    monkeypatch.setenv("STAND_IN_FAULT", "old driver")
    with pytest.raises(SetupError, match="580 or later"):
        timed(rig, task, 64)


def test_a_hand_written_kernel_gets_a_list_knob_whole(rig, tmp_path):
    source = """
        constexpr int tile[] = {TILE};
        static_assert(sizeof tile == 8 && tile[1] == 8);
        __global__ void run(const float *a, float *b) { b[threadIdx.x] += a[threadIdx.x]; }
    """
    write(tmp_path / "add.cu", source)
    assert rig.causes(write(tmp_path / "add.py", HAND_WRITTEN), timeout=30) == ["right"]


def test_a_tensor_core_schedule_of_two_types_builds(rig, tmp_path):
    """MetaSchedule made this float16 matmul with float32 sums. Making it anew would take half a minute."""

    def build(text, folder):
        from tunefarm.kernels.tir import building
        from tunefarm.tvm_api import compiler

        target = building.complete_target({"kind": "cuda", "arch": "sm_90"})
        return building.plan(compiler.from_json(text), target, Toolchain(), {}).make(folder)

    text = lzma.decompress((HERE / "tensor_cores.json.xz").read_bytes()).decode()
    with Worker(preload=COMPILER_PRELOAD, env=WORKER_ENVIRONMENT) as worker:
        assert b"main_kernel" in worker.call(build, text, tmp_path).read_bytes()


def test_our_numbers_and_names_are_cudas():
    steps = subprocess.run([find_nvcc(), "--dryrun", "-c", "any.cu"], capture_output=True, text=True).stderr
    home = Path(re.search(r"_HERE_=(.*)", steps)[1]).parent
    header = (home / "include/driver_types.h").read_text()
    assert {
        name: int(re.search(rf"\b{name}\s*=\s*(\d+)", header)[1]) for name in cuda.NUMBERS
    } == cuda.NUMBERS
    library = ctypes.CDLL(str(next(home.glob("lib*/libcudart.so.*"))))
    called = set(re.findall(r'"(cuda[A-Z]\w+)"', Path(cuda.__file__).read_text())) - set(cuda.NUMBERS)
    assert len(called) > 10 and [name for name in called if not hasattr(library, name)] == []


@pytest.mark.parametrize(
    ("architecture", "capability", "as_machine_code", "as_ptx"),
    [
        ("sm_80", (8, 6), True, True),
        ("sm_86", (8, 0), False, False),
        ("sm_80", (9, 0), False, True),
        ("sm_90a", (10, 0), False, False),
        ("sm_100f", (10, 3), True, True),
        ("sm_100f", (12, 0), False, False),
    ],
)
def test_which_gpus_run_a_binary(architecture, capability, as_machine_code, as_ptx):
    assert [cuda.runs_on(architecture, capability, ptx) for ptx in (False, True)] == [as_machine_code, as_ptx]


def test_a_device_has_one_holder_at_a_time():
    with device_lease("0000:fe:00.0", 0) as first, device_lease("0000:fe:00.0", 0) as second:
        assert (first, second) == (True, False)
    with device_lease("0000:fe:00.0", 0) as again, device_lease("0000:fd:00.0", 0) as other:
        assert again and other
