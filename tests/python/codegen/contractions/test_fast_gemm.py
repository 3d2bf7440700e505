"""Strassen's method and paired products: each output is as good as a plain sum's, whatever the inputs."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from codegen.contractions.contraction_cases import pick, te, topi
from codegen.contractions.contraction_rig import stressed, tvm
from codegen.contractions.test_contractions import HOST, ROUNDS, generator
from tunefarm.codegen import spaces
from tunefarm.ir.sizes import symbol
from tunefarm.tvm_api import sizes

METHODS = ["paired", "strassen", "strassen_paired"]


def dense(rows, depth, width):
    x, w, k = te.placeholder((rows, depth)), te.placeholder((depth, width)), te.reduce_axis((0, depth))
    product = te.compute((rows, width), lambda i, j: te.sum(x[i, k] * w[k, j], k))
    return [te.placeholder((1,), "int32"), x, w, product]


def compiled(rng, function, method, check_bounds=True):
    """A random program of the method, on any host. It is called with the inputs and the output's shape."""
    target = HOST | {"num-cores": pick(rng, [1, 2])}
    with stressed(rng, target, check_bounds) as cpu:
        cpu = (
            cpu if method == "strassen" else replace(cpu, features=cpu.features | {"sse4a"}, vector_bytes=64)
        )
        with mock.patch.object(spaces, "describe_cpu", lambda _: cpu):
            space = spaces.match(function, target, [2])
        config = {name: pick(rng, values) for name, values in space.knobs.items()} | {"method": method}
        main = tvm.tirx.build(space.build(config), tvm.target.Target(target))["main"]

    def run(x, w, shape):
        arrays = [np.zeros(1, "int32"), x, space.pack(config, 2, w), np.full(shape, 77, "float32")]
        main(*(tensors := list(map(tvm.runtime.tensor, arrays))))
        assert not tensors[0].numpy().any(), f"out of bounds: {config}"
        return tensors[-1].numpy()

    return run


def assert_as_good_as_plain(got, x, w, name):
    """Each element is judged by its own terms alone."""
    with np.errstate(all="ignore"):
        x, w = x.astype("float64"), w.astype("float64")
        wanted = np.einsum("ik,kj->ij", x, w)
        allowed = 2e-5 * (np.sqrt(np.einsum("ik,kj->ij", x**2, w**2)) + np.abs(wanted))
        is_finite = np.isfinite(wanted)
        np.testing.assert_array_equal(got[~is_finite], wanted[~is_finite], name)
        assert (np.abs(got - wanted) <= allowed)[is_finite].all(), name


def awkward(rng, rows, depth, width):
    x, w = rng.standard_normal((rows, depth), "float32"), rng.standard_normal((depth, width), "float32")

    def changed(array, place, value):
        (array := array.copy())[place] = value
        return array

    def powers(*shape):
        return (10 ** rng.uniform(-6, 6, shape)).astype("float32")

    steps = powers(depth)
    return {
        "usual": (x, w),
        "one sign": (x + 1000, w + 3),
        "rows and columns of any size": (x * powers(rows, 1), w * powers(width)),
        "features in any unit": (x * steps, w / steps[:, None]),
        "huge": (changed(x, 0, x[0] * 1e33), w),
        "tiny": (x * 1e-30, w),
        "a row of zeros": (changed(x, -1, 0), changed(w, (..., 3), 0)),
        "an ignored feature": (changed(x, (..., 5), 1e20), changed(w, 5, 0)),
        "a feature that one output ignores": (changed(x, (-1, 5), 1e9), changed(w, (5, 7), 0)),
        "one-hot rows": (np.eye(rows, depth, dtype="float32"), w),
        "a selection": (x * steps, np.eye(depth, width, dtype="float32")),
        "a block of zeros": (
            changed(x, (..., slice(30)), x[:, :30] * 1e8),
            changed(w, (slice(30), slice(9)), 0),
        ),
        "an infinite input": (changed(x, (0, 3), np.inf), w),
        "a NaN input": (changed(x, (-1, -1), np.nan), w),
        "an infinite weight": (x, changed(w, (2, -1), -np.inf)),
    }


@pytest.mark.parametrize("turn", range(ROUNDS))
@pytest.mark.parametrize("method", METHODS)
def test_each_output_is_as_good_as_a_plain_sum(method, turn):
    rng = generator(method, turn)
    shape = pick(rng, [64, 97, 128, 301]), pick(rng, [384, 509, 1100]), pick(rng, [384, 509, 768])
    run = compiled(rng, te.create_prim_func(dense(*shape)), method, turn % 2 == 0)
    for name, (x, w) in awkward(rng, *shape).items():
        assert_as_good_as_plain(run(x, w, shape[::2]), x, w, name)


def test_pairs_serve_a_range_of_rows():
    rng = generator("range")
    function = sizes.ranged(lambda rows: dense(rows, 200, 150), {"rows": symbol("rows", 0, 500, 64)})
    run = compiled(rng, function, "paired")
    for rows in (1, 2, 13, 25, 193, 500):
        for name, (x, w) in (
            awkward(rng, rows, 200, 150).items()
            if rows < 50
            else list(awkward(rng, rows, 200, 150).items())[:5]
        ):
            assert_as_good_as_plain(run(x, w, (rows, 150)), x, w, f"{name}, {rows} rows")


@pytest.mark.parametrize("method", METHODS)
def test_a_padded_convolution_with_an_epilogue(method):
    rng, x, w = generator(method), te.placeholder((2, 17, 15, 40)), te.placeholder((3, 3, 40, 512))
    y = topi.tanh(topi.nn.conv2d_nhwc(x, w, 2, 1, 1))
    image, weights = (rng.standard_normal(list(map(int, each.shape)), "float32") / 8 for each in (x, w))
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2)
    )
    wanted = np.tanh(np.einsum("nhwcuv,uvcf->nhwf", windows[:, ::2, ::2], weights.astype("float64")))
    run = compiled(rng, te.create_prim_func([te.placeholder((1,), "int32"), x, w, y]), method)
    np.testing.assert_allclose(run(image, weights, wanted.shape), wanted, atol=3e-6)


def test_trained_looking_weights_take_the_fast_way_and_pruned_ones_do_not():
    rng = generator("weights")
    weights = (rng.standard_t(4, (768, 3072)) * rng.lognormal(0, 2, 3072)).astype("float32")
    weights[:, 9] = weights[4] = 0
    space = spaces.match(te.create_prim_func(dense(128, 768, 3072)), HOST, [2])
    config = space.first | {"method": "strassen"}
    assert [space.pack(config, 2, each)[0] for each in (weights, np.maximum(weights, 0))] == [1, 0]


@pytest.mark.parametrize(
    ("cpu", "first", "offered"),
    [
        ("znver4", "paired", METHODS),
        ("znver5", "packed", METHODS),
        ("znver3", "packed", ["strassen"]),
        ("cascadelake", "packed", ["strassen"]),
    ],
)
def test_a_method_of_unknown_gain_is_never_the_first(cpu, first, offered):
    function, target = (
        te.create_prim_func(dense(128, 768, 768)),
        {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": cpu},
    )
    methods = spaces.match(function, target, [2]).knobs["method"]
    assert (methods[0], sorted(set(methods) & set(METHODS))) == (first, offered)
    assert "packed" in methods
    assert not set(spaces.match(function, target).knobs["method"]) & set(METHODS)
