"""Programs for a range of sizes against NumPy, at random sizes, with every array between guard pages."""

import os

import numpy as np
import pytest

from codegen import loop_cases, ranged_cases
from codegen.contractions.contraction_rig import stressed
from codegen.contractions.test_contractions import TARGETS, generator
from codegen.emulated import needs_qemu, run_on_arm
from codegen.guarded import Guarded
from codegen.loop_cases import te, tvm
from codegen.test_loop_nests import HOST, compare, drawn
from tunefarm.codegen.spaces import match
from tunefarm.ir.sizes import least, most, symbol
from tunefarm.tvm_api import operators
from tunefarm.tvm_api.sizes import is_scalar, ranged

CASES = loop_cases.CASES | ranged_cases.CASES
ROUNDS = int(os.environ.get("TUNEFARM_TEST_ROUNDS", "1"))
LARGEST = {"a": 3, "b": 20, "c": 40, "d": 150}
LOOP_NESTS = [
    *("softmax_3_float32", "softmax_1_float32", "causal_softmax", "layer_norm", "gelu", "broadcasts", "pad"),
    *("sum_0_float32", "sum_None_float32", "argmax_3_float32", "max_pool_3_2_NHWC_float32", "gather", "flip"),
    *("avg_pool_3_1_NCHW_float32", "transpose_(0, 1, 3, 2)_float32", "reshaped_transpose", "concatenate"),
]
if ROUNDS > 1:  # DLPack in NumPy lacks bfloat16, and TOPI's group_norm needs fixed sizes.
    LOOP_NESTS = [name for name in loop_cases.CASES if "bfloat16" not in name and name != "group_norm"]
# A case, the sizes that are always ranges or never are, and a method.
CONTRACTIONS = [
    *(("matmul", "bcd", "", method) for method in ("packed", "direct")),
    *(("transposed_matmul", "", "", method) for method in ("packed", "packed_swapped", "dots")),
    ("dense_tanh", "ab", "cd", "packed"),
    ("heads", "ad", "bc", "packed"),
    *((name, "", "", "attention") for name in ("cached_attention", "causal_attention", "sparse_attention")),
    ("quantized", "", "", "packed"),
    ("bytes_by_rows", "b", "cd", "stream"),
    *(("conv_3", "", "b", method) for method in ("packed", "winograd4", "winograd6")),
    *(("conv_3_nchw", "", "b", method) for method in ("packed_swapped", "winograd6")),
    *((name, "", "", None) for name in ("conv_5_strided", "conv_1_strided", "depthwise", "depthwise_nchw")),
    ("transposed_convolution", "", "b", None),
]


def random_sizes(rng, always, never, empty):
    always += rng.choice([name for name in LARGEST if name not in never])
    sizes = {}
    for name, largest in LARGEST.items():
        low, usual, high = sorted(int(each) for each in rng.integers(1, largest + 1, 3))
        low = 0 if name in empty else low if rng.random() < 0.2 else 1
        is_range = name in always or (name not in never and rng.random() < 0.5)
        sizes[name] = symbol(name, low, high + 1, int(rng.choice([low, usual, high]))) if is_range else usual
    return sizes


def check(name, rng, always="", never="", method=None, empty=""):
    sizes = random_sizes(rng, always, never, empty)
    target = {**TARGETS[rng.integers(len(TARGETS))], "num-cores": int(rng.choice([1, 1, 2, 3]))}
    function = ranged(lambda **each: [te.placeholder((1,), "int32"), *CASES[name](*each.values())[0]], sizes)
    tensors = [each for each in function.params if not is_scalar(each)]
    constants = [n for n in range(1, len(tensors) - 1) if rng.random() < 0.6]
    with stressed(rng, target, check_bounds=ROUNDS > 1 and rng.random() < 0.5):
        space = match(function, target, constants)
        config = {knob: values[rng.integers(len(values))] for knob, values in space.knobs.items()}
        config |= {knob: method for knob, values in space.knobs.items() if method in values}
        print(name, {n: (least(s), most(s)) for n, s in sizes.items()}, target, constants, config, flush=True)
        built = tvm.tirx.build(space.build(config), tvm.target.Target(target))

    ends = [{n: end(size) for n, size in sizes.items()} for end in (least, most)]
    limits = [[min(most(s), least(s) + reach) for s in sizes.values()] for reach in [5] * 3 + [200] * 7]
    points = [
        {n: int(rng.integers(ends[0][n], high + 1)) for n, high in zip(sizes, each, strict=True)}
        for each in limits
    ]
    for point in (*ends, *points):
        print(point, flush=True)
        declared, reference = CASES[name](*point.values())
        arrays = [np.zeros(1, "int32"), *(drawn(rng, each) for each in declared)]
        arrays[-1] = arrays[-1].astype(str(tensors[-1].dtype))  # TOPI's argmax takes the type of the sizes.
        guarded = [Guarded(space.pack(config, n, each), rng.random() < 0.3) for n, each in enumerate(arrays)]
        scalars = [point[str(each.name)] for each in function.params if is_scalar(each)]
        # TVM refuses the strides that NumPy gives an empty array.
        built(
            *(
                (tvm.runtime.from_dlpack if each.array.size else tvm.runtime.tensor)(each.array)
                for each in guarded
            ),
            *scalars,
        )
        assert not guarded[0].array.any()
        assert all(each.margins_are_untouched for each in guarded)
        compare(guarded[-1].array, reference, arrays[1:-1])


@pytest.mark.parametrize("number", range(ROUNDS))
@pytest.mark.parametrize("name", LOOP_NESTS)
def test_loop_nests(name, number):
    check(name, generator(name, number))


@pytest.mark.parametrize("number", range(ROUNDS))
@pytest.mark.parametrize(("name", "always", "never", "method"), CONTRACTIONS)
def test_contractions(name, always, never, method, number):
    check(name, generator(name, method, number), always, never, method)


@pytest.mark.parametrize("number", range(ROUNDS))
@pytest.mark.parametrize(("name", "empty"), [("cached_attention", "d"), ("matmul", "bc"), ("pad", "d")])
def test_sizes_that_may_be_zero(name, empty, number):
    check(name, generator(name, number), always=empty, method="attention", empty=empty)


@needs_qemu
def test_tails_on_neon(tmp_path):
    target = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a72"}
    make, rng = CASES["cached_attention"], generator("neon")
    space = match(
        ranged(lambda b, d: make(2, b, 8, d)[0], {"b": symbol("b", 1, 40), "d": symbol("d", 1, 40)}), target
    )
    tensors, reference = make(2, 19, 8, 6)
    *inputs, output = arrays = [drawn(rng, each) for each in tensors]
    written = run_on_arm(space.build(space.first), target, arrays, tmp_path)
    compare(np.frombuffer(written[-output.nbytes :], output.dtype).reshape(output.shape), reference, inputs)


def test_weights_are_packed_once_for_every_size():
    space = match(ranged(operators.matmul, {"m": symbol("m", 1, 4096, 1), "n": 96, "k": 80}), HOST, [0, 1])
    x, w = np.ones((5, 80), "float32"), np.ones((80, 96), "float32")
    assert space.first["method"] == "packed"
    assert space.pack(space.first, 0, x) is x
    assert space.pack(space.first, 1, w).shape == tuple(map(int, space.build(space.first).params[1].shape))


def test_many_rows_are_cut_into_bands():
    sizes = {"a": symbol("a", 1, 16, 1), "b": symbol("b", 1, 300, 16), "c": 24, "d": 1024}
    space = match(ranged(lambda **each: ranged_cases.dense_tanh(**each)[0], sizes), HOST, [1, 2])
    built, rng = tvm.tirx.build(space.build(space.first), HOST), np.random.default_rng(0)
    w, bias = rng.standard_normal((24, 1024), "float32"), rng.standard_normal(24, "float32")
    for a, b in [(1, 1), (7, 100), (16, 17), (3, 300)]:
        x, y = (
            rng.standard_normal((a, b, 1024), "float32"),
            tvm.runtime.tensor(np.zeros((a, b, 24), "float32")),
        )
        built(*(tvm.runtime.tensor(space.pack(space.first, *each)) for each in enumerate((x, w, bias))), y)
        np.testing.assert_allclose(y.numpy(), np.tanh(x @ w.T * 0.1 + bias), atol=1e-4)


def test_a_size_without_a_range_is_not_matched():
    assert match(te.create_prim_func(operators.softmax(n=tvm.tirx.Var("n", "int64"))), HOST) is None
