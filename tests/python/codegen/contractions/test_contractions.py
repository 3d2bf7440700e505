"""Random shapes, targets and knob values against NumPy, and what is matched."""

import os
import zlib

import numpy as np
import pytest

from codegen.contractions import contraction_cases as cases
from codegen.contractions.contraction_cases import te, topi
from codegen.contractions.contraction_rig import assert_right, check_on_host, random_program, stressed, tvm
from codegen.emulated import needs_qemu, run_on_arm
from tunefarm import InputError
from tunefarm.codegen.cpu import describe_cpu
from tunefarm.codegen.spaces import match
from tunefarm.tvm_api.compiler import checked_target

HOST = checked_target({"kind": "llvm"})
OLDER = ["x86-64", "haswell"] if describe_cpu(HOST).has("avx2") else []
TARGETS = [HOST, HOST, *({"kind": "llvm", "mcpu": name} for name in OLDER)]
ROUNDS = int(os.environ.get("TUNEFARM_TEST_ROUNDS", "2"))
PLAIN_METHODS = ["packed", "packed_swapped", "direct", "dots"]
KINDS = [
    *((kind, method) for kind in ("einsum", "convolution", "integer_einsum") for method in PLAIN_METHODS),
    ("integer_convolution", "packed"),
    ("integer_rows", "stream"),
    ("small_window", "winograd4"),
    ("small_window", "winograd6"),
    ("transposed_convolution", "phases_winograd6"),
    ("transposed_by_hand", "phases_packed"),
    *((kind, None) for kind in ("transposed_convolution", "attention", "gated_layers")),
]


def generator(*names):
    return np.random.default_rng(zlib.crc32(repr(names).encode()))


@pytest.mark.parametrize("turn", range(ROUNDS))
@pytest.mark.parametrize(("kind", "method"), KINDS)
def test_agrees_with_numpy(kind, method, turn):
    rng = generator(kind, method, turn)
    target = {**cases.pick(rng, TARGETS), "num-cores": cases.pick(rng, [1, 1, 2, 3])}
    check_on_host(rng, getattr(cases, kind)(rng), target, method, check_bounds=turn % 2 == 0)


@pytest.mark.skipif(not OLDER, reason="needs a CPU with AVX2")
@pytest.mark.parametrize("turn", range(2 * ROUNDS))
@pytest.mark.parametrize("kind", ["einsum", "convolution"])
def test_split_weights_never_saturate(kind, turn):
    """Half of the values are at their type's ends."""
    rng, target = (
        generator("bytes", kind, turn),
        {"kind": "llvm", "mcpu": ["haswell", "nehalem"][turn % 3 == 2]},
    )
    while True:
        case = getattr(cases, kind)(rng, cases.INTEGERS[:4])
        with stressed(rng, target, check_bounds=False):
            methods = match(te.create_prim_func(case.tensors), target, [1]).knobs.get("method", ())
        if method := next((each for each in methods if each.endswith("bytes")), None):
            break
    check_on_host(rng, case, target | {"num-cores": 1 + turn % 2}, method, turn % 2 == 0, constants=[2])


@needs_qemu
@pytest.mark.parametrize("turn", range(ROUNDS // 2))
@pytest.mark.parametrize(
    ("kind", "method", "cpu"),
    [
        ("einsum", "packed", "cortex-a72"),
        ("convolution", "direct", "cortex-a72"),
        ("small_window", "winograd6", "cortex-a72"),
        ("integer_einsum", "packed", "cortex-a72"),
        ("integer_rows", "stream", "neoverse-n1"),
        ("integer_einsum", "dots", "neoverse-n1"),
        ("integer_einsum", "packed", "neoverse-n1"),
        ("integer_convolution", "packed", "neoverse-n1"),
    ],
)
def test_agrees_with_numpy_on_neon(tmp_path, kind, method, cpu, turn):
    rng = generator(kind, method, cpu, turn)
    case, target = getattr(cases, kind)(rng), {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": cpu}
    function, arrays, description = random_program(rng, case, target, method, check_bounds=False)
    written = run_on_arm(function, target, arrays, tmp_path)
    output = np.frombuffer(written[-arrays[-1].nbytes :], arrays[-1].dtype).reshape(arrays[-1].shape)
    assert_right(case, np.frombuffer(written[:4], "int32"), output, description)


def dense(rows, left="float32", right="float32", out="float32"):
    x, w = te.placeholder((rows, 256), left), te.placeholder((128, 256), right)
    k = te.reduce_axis((0, 256))
    y = te.compute((rows, 128), lambda i, j: te.sum(x[i, k].astype(out) * w[j, k].astype(out), k))
    return te.create_prim_func([x, w, y])


@pytest.mark.parametrize(
    ("target", "left", "instruction"),
    [
        ({"mcpu": "cascadelake"}, "uint8", "vpdpbusd"),
        ({"mcpu": "cascadelake"}, "int8", "vpdpbusd"),
        ({"mcpu": "alderlake"}, "uint8", "vpdpbusd"),
        ({"mcpu": "haswell"}, "uint8", "vpmaddubsw"),
        ({"mcpu": "skylake-avx512"}, "int8", "vpmaddubsw"),
        ({"mcpu": "x86-64"}, "uint8", "pmaddwd"),
        ({"mcpu": "neoverse-n1", "mtriple": "aarch64-linux-gnu"}, "int8", "sdot"),
        ({"mcpu": "neoverse-n1", "mtriple": "aarch64-linux-gnu"}, "uint8", "dot"),
    ],
)
def test_integers_use_the_dot_product_instruction(target, left, instruction):
    target = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", **target}
    found = match(dense(96, left, "int8", "int32"), target, constants=[1])
    assert instruction in tvm.tirx.build(found.build(found.first), tvm.target.Target(target)).inspect_source(
        "asm"
    )


def test_the_first_method_follows_the_structure():
    def convolution(groups, window):
        x, w = te.placeholder((1, 64, 28, 28)), te.placeholder((64, 64 // groups, window, window))
        return te.create_prim_func([x, w, topi.nn.group_conv2d_nchw(x, w, 1, window // 2, 1, groups)])

    functions = [dense(1), dense(500), convolution(1, 1), convolution(1, 3), convolution(64, 3)]
    firsts = [
        match(each, {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell"}).first
        for each in functions
    ]
    assert [each["method"] for each in firsts] == ["dots", "packed", "packed_swapped", "winograd6", "direct"]


@pytest.mark.parametrize("threads", [1, 2])
def test_many_rows_times_constant_weights_are_done_in_bands(threads):
    rng, target = generator("rows"), {**HOST, "num-cores": threads}
    x, w = (rng.standard_normal(shape).astype("float32") for shape in [(1501, 256), (128, 256)])
    found = match(dense(1501), target, constants=[1])
    assert found.knobs["method"][:2] == ["packed_banded", "packed"]
    tensors = [tvm.runtime.tensor(each) for each in (x, found.pack(found.first, 1, w), x[:, :128].copy())]
    tvm.tirx.build(found.build(found.first), tvm.target.Target(target))(*tensors)
    np.testing.assert_allclose(tensors[2].numpy(), x @ w.T, atol=1e-3)


def test_only_constants_are_packed():
    found = match(dense(96), HOST, constants=[1])
    x, w = np.ones((96, 256), "float32"), np.ones((128, 256), "float32")
    assert found.pack(found.first, 0, x) is x
    packed = found.pack(found.first, 1, w)
    assert packed.shape != w.shape
    assert packed.shape == tuple(map(int, found.build(found.first).params[1].shape))
    with pytest.raises(InputError, match=r"Parameter 1 is float32\[128, 256\]"):
        found.pack(found.first, 1, x)


@pytest.mark.parametrize("constants", [[], [1]])
def test_winograd_spreads_no_infinity_and_no_nan(constants):
    rng = generator("not finite")
    (x, xs), (w, ws) = (cases.draw(rng, shape, "float32") for shape in [(1, 14, 14, 20), (3, 3, 20, 24)])
    xs[0, 2, 3, 4], xs[0, 9, 9, 0], xs[0, 13, 0, 19] = np.inf, np.nan, -np.inf
    found = match(te.create_prim_func([x, w, topi.nn.conv2d_nhwc(x, w, 1, 0, 1)]), HOST, constants)
    config = {**found.first, "method": "winograd6"}
    arrays = [xs, found.pack(config, 1, ws), np.zeros((1, 12, 12, 24), "float32")]
    tensors = [tvm.runtime.tensor(each) for each in arrays]
    tvm.tirx.build(found.build(config), tvm.target.Target(HOST))["main"](*tensors)
    views = np.lib.stride_tricks.sliding_window_view(cases.wide(xs), (3, 3), (1, 2))
    np.testing.assert_allclose(tensors[2].numpy(), np.einsum("nyxcuv,uvcf->nyxf", views, ws), atol=1e-3)


@pytest.mark.parametrize("constants", [(), (1,)])
def test_phases_spread_no_infinity_and_no_nan(constants):
    rng = generator("phases")
    (x, xs), (w, ws) = (cases.draw(rng, shape, "float32") for shape in [(1, 16, 9, 9), (16, 17, 3, 3)])
    xs[0, 2, 3, 4], xs[0, 9, 8, 8] = np.inf, np.nan
    y = topi.nn.conv2d_transpose_nchw(x, w, (2, 2), 0, "float32", (0, 0))
    found = match(te.create_prim_func([x, w, y]), HOST, constants)
    config = {**found.first, "method": next(n for n in found.knobs["method"] if n.startswith("phases"))}
    expected = np.zeros((1, 17, 19, 19), "float32")
    tensors = [tvm.runtime.tensor(each) for each in (xs, found.pack(config, 1, ws), expected)]
    tvm.tirx.build(found.build(config), tvm.target.Target(HOST))["main"](*tensors)
    for u, v in np.ndindex(3, 3):
        expected[..., u : u + 18 : 2, v : v + 18 : 2] += np.einsum("ncyx,cf->nfyx", xs, ws[..., u, v])
    np.testing.assert_allclose(tensors[2].numpy(), expected, atol=1e-3)


@pytest.mark.parametrize(("method", "threads"), [("packed", 2), ("packed_swapped", 1)])
def test_an_image_larger_than_the_cache_is_done_in_bands(method, threads):
    rng = generator("bands", method)
    (x, xs), (w, ws) = pairs = [
        cases.draw(rng, shape, "float32") for shape in [(2, 9, 201, 160), (5, 9, 3, 3)]
    ]
    padded = np.pad(cases.wide(xs), [(0, 0), (0, 0), (1, 1), (1, 1)])
    views = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2]
    answer = np.einsum("ncyxuv,fcuv->nfyx", views, ws)
    case = cases.finish(rng, "bands", pairs, topi.nn.conv2d_nchw(x, w, 2, 1, 1), answer)
    check_on_host(rng, case, {**HOST, "num-cores": threads}, method)
