import subprocess
import sys

import pytest

from rig import EXAMPLES, Rig, write
from tunefarm import InputError, load_task
from tunefarm.kernels.tir.building import complete_target
from tunefarm.tvm_api.versions import ffi_problem

HEAD = "import tvm\nfrom tvm import te\nfrom tunefarm import Space, TirKernel, Workload\n"
SMALL = {
    "matmul": {"n": 24, "k": 40},
    "batch_matmul": {"batch": 2, "n": 12},
    "dense_bias_relu": {"batch": 4, "n": 16},
    "conv2d": {"size": 7, "channels": 4, "filters": 4, "stride": 2},
    "depthwise_conv2d": {"size": 6, "channels": 8},
    "softmax": {"rows": 4, "n": 32},
}


@pytest.fixture(scope="module")
def rig():
    with Rig(with_tvm=True) as rig:
        yield rig


def task_of(folder, body, **options):
    path = write(folder / "w.py", body)
    path.write_text(HEAD + path.read_text())
    return load_task(path, **options)


def assert_right(rig, task, count=2):
    # Fixed timing, since a candidate that is cut off goes unchecked.
    causes = rig.causes(task, [task.baseline, *task.space.sample(count, seed=1)], number=1, timeout=30)
    assert set(causes) <= {"right", "invalid_config"} and causes.count("right") >= 2


@pytest.mark.parametrize("name", SMALL)
def test_built_ins_agree_with_numpy(rig, name):
    assert_right(rig, load_task(name, sizes=SMALL[name]))


def test_two_threads(rig):
    task = load_task("matmul", sizes={"n": 32}, threads=2)
    assert task.info.target["num-cores"] == task.problem.threads == 2
    assert_right(rig, task)


def test_a_template_and_a_configuration_that_it_cannot_apply(rig):
    task = load_task(EXAMPLES / "matmul_template.py", sizes={"n": 24})
    assert_right(rig, task)
    (result,) = rig.measure(task, [{"rows": 1}])
    assert (result.error_no, result.cause) == (
        1,
        "invalid_config",
    ) and "matmul_template.py:" in result.error_msg


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int32"])
def test_a_layout_free_dense_of_one_row(rig, tmp_path, dtype):
    body = """
        def dense(dtype="float32"):
            x, w = te.placeholder((1, 16), dtype, name="X"), te.placeholder((8, 16), dtype, name="W")
            k = te.reduce_axis((0, 16), "k")
            attrs = {"layout_free_placeholders": [w]}
            y = te.compute((1, 8), lambda i, j: te.sum(x[i, k] * w[j, k], k), name="Y", attrs=attrs)
            return [x, w, y]
        workload = Workload("dense", TirKernel(dense))
    """
    task = task_of(tmp_path, body, sizes={"dtype": dtype})
    assert any(task.blobs[task.problem.arguments[2].expected])  # All zeros would check nothing.
    assert_right(rig, task)


def test_indices_stay_in_range_and_roots_stay_real(rig, tmp_path):
    body = """
        def gather():
            table, rows = te.placeholder((3, 64), name="T"), te.placeholder((500,), "int32", name="I")
            return [table, rows, te.compute((500, 64), lambda i, j: te.sqrt(table[rows[i], j]), name="Y")]
        workload = Workload("gather", TirKernel(gather))
    """
    task = task_of(tmp_path, body)
    table, rows, _ = (task.blobs.get(argument.initial) for argument in task.problem.arguments)
    assert set(memoryview(rows).cast("i")) == {0, 1, 2} and min(memoryview(table).cast("f")) > 0
    assert_right(rig, task)


def test_tvmscript_in_place_with_a_scalar_buffer(rig, tmp_path):
    body = """
        from tvm.script import tirx as T
        @T.prim_func(s_tir=True)
        def scale(factor: T.Buffer((), "float32"), x: T.Buffer((64,), "float32")):
            for i in range(64):
                with T.sblock("x"):
                    v = T.axis.spatial(64, i)
                    x[v] = x[v] * factor[()]
        def schedule(sch, config):
            inner = sch.split(sch.get_loops(sch.get_sblock("x"))[0], [None, 4])[1]
            getattr(sch, config["way"])(inner)
        workload = Workload("scale", TirKernel(scale, schedule), Space({"way": ["unroll", "vectorize"]}))
    """
    task = task_of(tmp_path, body)
    assert [argument.role for argument in task.problem.arguments] == ["input", "inout"]
    unrolled, refused = rig.measure(task)
    assert unrolled.checked and refused.cause == "invalid_config"
    assert "w.py:13" in refused.error_msg and "complete block" in refused.error_msg


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        ("TirKernel(lambda: 3)", "Expected a PrimFunc"),
        ("TirKernel(lambda: copy(te.var('n')))", "fixed extents"),
        ("TirKernel(lambda: copy(4)), Space({'a': [1]})", "generates its own space"),
        ("TirKernel(lambda: copy(4)), target='llvm -colour=red'", "TVM refuses the target"),
    ],
)
def test_mistakes(rig, tmp_path, kernel, words):
    body = f"""
        def copy(n):
            x = te.placeholder((n,), name="X")
            return [x, te.compute((n,), lambda i: x[i], name="Y")]
        workload = Workload("w", {kernel})
    """
    with pytest.raises(InputError, match=rf"w.py:\d+: .*{words}"):
        task_of(tmp_path, body)


def test_a_later_import_of_the_tensor_intrinsics_runs_in_full():
    # The real package runs, but the families that it has yet to load are hollow: they are slow.
    script = """
import sys
from tunefarm.tvm_api.compiler import only_intrinsics_for
from tunefarm.tvm_api.modules import tvm
NAME = "tvm.s_tir.tensor_intrin"
with only_intrinsics_for({"kind": "llvm", "mtriple": "x86_64-linux-gnu"}):
    import tvm.s_tir.tensor_intrin
assert [name for name in sys.modules if name.startswith(NAME)] and NAME + ".cuda" not in sys.modules
assert NAME not in sys.modules and "tensor_intrin" not in vars(tvm.s_tir)

import importlib.abc, importlib.machinery
class Hollow(importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self) if name.startswith(NAME + ".") else None
    def exec_module(self, module):
        pass
sys.meta_path.insert(0, Hollow())
import tvm.s_tir.tensor_intrin.x86
whole = tvm.s_tir.tensor_intrin
assert whole.__file__.endswith("__init__.py") and whole.cuda and whole.x86.VNNI_DOT_16x4_INTRIN
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_known_bad_ffi_releases():
    assert all("pip install" in ffi_problem(version) for version in ("0.1.15.post2", "0.1.16"))
    assert not any(map(ffi_problem, ("0.1.14.post1", "0.1.150")))


def test_a_mistyped_cpu_is_refused_and_other_architectures_are_not():
    with pytest.raises(InputError, match="Did you mean 'skylake'"):
        complete_target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "skylak"})
    board = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a72"}
    assert complete_target(board)["mcpu"] == "cortex-a72"
