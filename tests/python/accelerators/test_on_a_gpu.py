"""What only an NVIDIA GPU can show. `make gpu-check` runs these."""

import numpy as np
import pytest

from accelerators.accelerator_rig import HERE, needs_nvcc, require
from rig import EXAMPLES, Rig, write
from tunefarm import load_best, load_task, tune

pytestmark = needs_nvcc
FAULTY = """
__global__ void run(float *x, float *y) {
  int i = threadIdx.x;
  if (MODE == 2 && i == 127) return;
  if (MODE == 3) y[i + (1ull << 40)] = 0;
  if (MODE == 4) while (((volatile float *)x)[0] < 1e30f) {}
  if (MODE == 5) y[128] = 0;
  y[i] = 2 * x[i] + (MODE == 1);
}
"""
WORKLOAD = """
import numpy as np
from tunefarm import CudaKernel, Space, Workload
workload = Workload(
    "faulty",
    CudaKernel("faulty.cu", grid=1, block=128),
    Space({"MODE": list(range(6))}),
    inputs=lambda rng: [rng.random(128, dtype="float32"), np.empty(128, "float32")],
    outputs=[1],
    reference=lambda x, y: [2 * x],
)
"""


@pytest.fixture(scope="module")
def rig():
    require("cuda")
    with Rig(with_tvm=True) as rig:
        yield rig


@pytest.mark.parametrize("workload", [EXAMPLES / "saxpy_cuda.py", "matmul"], ids=["cuda", "tir"])
@pytest.mark.parametrize("cold", [False, True])
def test_candidates_are_checked_and_timed(rig, workload, cold):
    task = load_task(workload, sizes={"n": 64}, target="cuda")
    results = rig.measure(task, [task.baseline, *task.space.sample(8, seed=1)], enable_cpu_cache_flush=cold)
    timed = [result for result in results if result.cause != "invalid_config"]
    assert timed and all(each.checked and each.flush == ("L2 overwrite" if cold else None) for each in timed)


def test_each_fault_gets_its_record_and_the_next_candidate_is_not_blamed(rig, tmp_path):
    write(tmp_path / "faulty.cu", FAULTY)
    configs = [{"MODE": mode} for mode in (0, 1, 2, 3, 0, 4, 5, 0)]
    assert rig.causes(write(tmp_path / "faulty.py", WORKLOAD), configs, timeout=3) == [
        *("right", "mismatch", "unwritten_output", "exception", "right", "timeout", "out_of_bounds", "right")
    ]


def test_a_winner_is_loaded(rig, tmp_path):
    """Last, since this process then holds a context."""
    tune(HERE / "add.py", target="cuda", trials=1, log=tmp_path / "log.jsonl")
    a, b = np.ones((2, 128), "float32")
    load_best(tmp_path / "log.jsonl")(a, b)
    assert (b == 2).all()
