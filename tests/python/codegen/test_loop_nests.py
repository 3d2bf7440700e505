"""Random shapes, targets and knob values against NumPy."""

import os
import zlib

import ml_dtypes
import numpy as np
import pytest

from codegen.emulated import needs_qemu, run_on_arm
from codegen.guarded import Guarded
from codegen.loop_cases import CASES, te, tvm
from tunefarm.codegen.cpu import describe_cpu
from tunefarm.codegen.spaces import match
from tunefarm.kernels.tir.building import complete_target

HOST = complete_target({"kind": "llvm", "num-cores": 1})
TARGETS = [HOST, *([{"kind": "llvm", "mcpu": "haswell"}] if describe_cpu(HOST).has("avx2") else [])]
ROUNDS = int(os.environ.get("TUNEFARM_TEST_ROUNDS", "2"))
TOLERANCES = {"float64": 1e-10, "float32": 3e-5, "float16": 4e-3, "bfloat16": 2e-2}
SIZES = [(1, 2, 3), (1, 3, 4, 9, 17), (2, 5, 8, 16, 23), (2, 3, 7, 10, 16, 31, 49, 64, 83, 150)]


def numpy_type(tensor):
    return np.dtype(ml_dtypes.bfloat16 if tensor.dtype == "bfloat16" else str(tensor.dtype))


def drawn(rng, tensor):
    shape, dtype = [int(each) for each in tensor.shape], numpy_type(tensor)
    if dtype.name in TOLERANCES:
        return rng.standard_normal(shape).astype(dtype)
    return rng.random(shape) < 0.05 if dtype.kind == "b" else rng.integers(-20, 21, shape).astype(dtype)


def compare(got, reference, inputs):
    wide = [each.astype("float64") if each.dtype.name in TOLERANCES else each for each in inputs]
    expected = reference(*wide)
    tolerance = TOLERANCES.get(got.dtype.name, 0)
    floor = tolerance * np.abs(expected[np.isfinite(expected)].astype("float64")).max(initial=0)
    np.testing.assert_allclose(got.astype("float64"), expected, rtol=tolerance, atol=floor)


def run(function, target, arrays, at_start=False):
    built = tvm.tirx.build(function, tvm.target.Target(target))
    if any(each.dtype == ml_dtypes.bfloat16 for each in arrays):  # DLPack in NumPy lacks this type.
        tensors = [tvm.runtime.tensor(each) for each in arrays]
        built(*tensors)
        return tensors[-1].numpy()
    guarded = [Guarded(each, at_start) for each in arrays]
    built(*(tvm.runtime.from_dlpack(each.array) for each in guarded))
    assert all(each.margins_are_untouched for each in guarded)
    return guarded[-1].array


def check(name, shape, target, rng, *, first=False, change=lambda array: array):
    tensors, reference = CASES[name](*shape)
    space = match(te.create_prim_func(tensors), target)
    config = space.first if first else {k: each[rng.integers(len(each))] for k, each in space.knobs.items()}
    if "parallel" in config:
        config["parallel"] = 1
    print(name, shape, target.get("mcpu"), target.get("num-cores"), config, flush=True)
    arrays = [change(drawn(rng, each)) for each in tensors]
    compare(run(space.build(config), target, arrays, rng.random() < 0.5), reference, arrays[:-1])


@pytest.mark.parametrize("name", CASES)
def test_random_shapes_and_knobs(name):
    rng = np.random.default_rng([zlib.crc32(name.encode()), ROUNDS])
    for number in range(ROUNDS):
        target = {**TARGETS[number % len(TARGETS)], "num-cores": int(rng.choice([1, 1, 2, 3]))}
        check(name, [int(rng.choice(each)) for each in SIZES], target, rng)


@pytest.mark.parametrize(
    ("name", "shape", "threads"),
    [
        ("sum_0_float32", (131, 3, 5, 151), 1),
        ("argmin_1_float32", (2, 67, 9, 131), 2),
        ("sum_None_float32", (3, 5, 71, 67), 3),
        ("argmax_3_float32", (1, 1, 1, 40009), 2),
        ("softmax_3_float32", (2, 3, 67, 331), 2),
        ("transpose_(0, 1, 3, 2)_float32", (1, 1, 613, 77), 2),
    ],
)
def test_sizes_that_are_blocked_and_shared(name, shape, threads):
    check(name, shape, {**HOST, "num-cores": threads}, np.random.default_rng(0), first=True)


@pytest.mark.parametrize("scale", [1e-41, 1e36, 0])
@pytest.mark.parametrize("name", ["softmax_3_float32", "shares_of_row", "argmax_3_float32"])
def test_tiny_huge_and_tied_values(name, scale):
    def scaled(array):
        return (np.round(array) * scale).astype(array.dtype) if array.dtype.kind == "f" else array

    with np.errstate(invalid="ignore"):
        check(name, (1, 1, 5, 150), HOST, np.random.default_rng(0), first=True, change=scaled)


@needs_qemu
@pytest.mark.parametrize(
    "name",
    [
        "softmax_3_float16",
        "softmax_2_float64",
        "gelu",
        "argmax_3_float32",
        "avg_pool_3_1_NCHW_float32",
        "tanh_transposed",
    ],
)
def test_on_neon(name, tmp_path):
    target, rng = (
        {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a72"},
        np.random.default_rng(0),
    )
    tensors, reference = CASES[name](5, 3, 9, 23)
    *inputs, output = arrays = [drawn(rng, each) for each in tensors]
    space = match(te.create_prim_func(tensors), target)
    written = run_on_arm(space.build(space.first), target, arrays, tmp_path)
    compare(np.frombuffer(written[-output.nbytes :], output.dtype).reshape(output.shape), reference, inputs)
