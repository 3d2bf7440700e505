"""Attention as one kernel: when it is chosen, and what it makes of masks, NaN and infinities."""

import numpy as np
import pytest

from codegen.loop_cases import te, topi, tvm
from codegen.ranged_cases import product
from codegen.test_loop_nests import HOST
from tunefarm.codegen.spaces import match
from tunefarm.ir.sizes import symbol
from tunefarm.tvm_api.sizes import ranged


def attention(queries, keys, keeps_weights=False):
    q, k, v = (te.placeholder((2, n, 16)) for n in (queries, keys, keys))
    mask = te.placeholder((queries, keys))
    weights = topi.nn.softmax(product(q, k, True) * 0.25 + mask)
    return [q, k, v, mask, *[weights] * keeps_weights, product(weights, v)]


def test_it_is_chosen_where_the_scores_are_large_and_needed_nowhere_else():
    large, small, shown = (
        match(te.create_prim_func(attention(n, n, keeps)), HOST)
        for n, keeps in [(300, False), (9, False), (300, True)]
    )
    assert large.first["part2_method"] == "attention"
    assert small.first["part2_method"] != "attention" and "attention" in small.knobs["part2_method"]
    assert "attention" not in shown.knobs["part2_method"]
    assert "float32[2, 300, 300]" not in large.text(large.first)
    assert "float32[2, 300, 300]" in large.text(large.first | {"part2_method": "packed"})


@pytest.fixture(scope="module")
def kernel():
    space = match(ranged(attention, {"queries": symbol("queries", 1, 150), "keys": 250}), HOST)
    return tvm.tirx.build(space.build(space.first), tvm.target.Target(HOST))


@pytest.mark.parametrize("queries", [2, 150])
@pytest.mark.parametrize("masked", [-np.inf, np.finfo("float32").min, -1e4])
@pytest.mark.parametrize("spoilt", [None, (0, np.nan), (1, np.inf), (2, np.nan), (2, np.inf), (3, np.nan)])
def test_tiles_that_are_masked_out_change_nothing(kernel, queries, masked, spoilt):
    rng = np.random.default_rng(0)
    q, k, v = (rng.integers(-2, 3, (2, n, 16)).astype("float32") for n in (queries, 250, 250))
    mask = np.where(np.tri(queries, 250), 0, masked).astype("float32")
    mask[70:71] = masked
    if spoilt:
        (q, k, v, mask[None])[spoilt[0]][0, -1, -1] = spoilt[1]
    with np.errstate(invalid="ignore"):
        scores = q @ k.swapaxes(1, 2) * np.float32(0.25) + mask
        powers = np.exp(scores - scores.max(2, keepdims=True))
        expected = powers / powers.sum(2, keepdims=True) @ v
    tensors = [tvm.runtime.tensor(each) for each in (q, k, v, mask, np.zeros_like(q))]
    kernel(*tensors)
    np.testing.assert_allclose(tensors[-1].numpy(), expected, atol=1e-5)
