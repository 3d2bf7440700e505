"""A kernel that declares constants: tuned, checked, loaded, and called from C with weights packed once."""

import subprocess

import numpy as np
import pytest

from codegen.contractions import contraction_cases as cases
from codegen.contractions.contraction_cases import te
from codegen.contractions.contraction_rig import assert_right, stressed, tvm
from codegen.contractions.test_contractions import HOST, generator
from tunefarm import InputError, Log, Session, TirKernel, Workload, export, load_best, tune
from tunefarm.codegen.spaces import match
from tunefarm.tvm_api.functions import packs_of
from tunefarm.tvm_api.operators import matmul


def dense(rows=64):
    x, w, bias, k = (
        te.placeholder((rows, 250)),
        te.placeholder((384, 250)),
        te.placeholder((384,)),
        te.reduce_axis((0, 250)),
    )
    product = te.compute((rows, 384), lambda i, j: te.sum(x[i, k] * w[j, k], k))
    return [x, w, bias, te.compute(product.shape, lambda i, j: product[i, j] + bias[j])]


WORKLOAD = Workload("dense", TirKernel(te.create_prim_func(dense()), constants=[1, 2]))
X, W, BIAS = (
    np.random.default_rng(0).standard_normal(each, "float32") for each in [(64, 250), (384, 250), 384]
)
PROGRAM = """
#include <stdio.h>
#include "dense.h"
static float x[64 * 250], w[384 * 250], bias[384], y[64 * 384];
static uint8_t packed_w[1 << 21], packed_bias[4 * 384];
int main(void) {
  if (!fread(x, sizeof x, 1, stdin) || !fread(w, sizeof w, 1, stdin)) return 1;
  if (!fread(bias, sizeof bias, 1, stdin)) return 1;
  if (!dense_pack(NULL, packed_w, bias, packed_bias) || dense_pack(w, packed_w, bias, packed_bias)) return 2;
  w[0] = bias[0] = 1e9;
  return dense_run(x, packed_w, packed_bias, y) || !fwrite(y, sizeof y, 1, stdout);
}
"""


def assert_is_answer(y):
    np.testing.assert_allclose(y, X.astype("float64") @ W.T + BIAS, atol=2e-4)


@pytest.mark.parametrize("config", [{"generator": 1, "method": "strassen"}, {"untuned": True}])
def test_a_winner_is_called_with_its_constants_packed(tmp_path, config):
    with Session(WORKLOAD, log := tmp_path / "log.jsonl") as session:
        trial = session.measure(config)
        assert trial.result.ok, trial.result.error_msg
        assert session.confirm().checked
    assert export(log, tmp_path / "dense.so").checked
    (tmp_path / "main.c").write_text(PROGRAM)
    subprocess.run(["cc", "-Werror", "main.c", "./dense.so", "-o", "main"], cwd=tmp_path, check=True)
    given = b"".join(each.tobytes() for each in (X, W, BIAS))
    done = subprocess.run(["./main"], input=given, cwd=tmp_path, capture_output=True, check=True)
    assert_is_answer(np.frombuffer(done.stdout, "float32").reshape(64, 384))

    kernel, y = load_best(log), np.zeros((64, 384), "float32")
    for constants in (kernel.pack(np.asfortranarray(W), BIAS), (W, BIAS)):
        y[...] = 0
        kernel(X, *constants, y)
        assert_is_answer(y)
    with pytest.raises(InputError, match="own pack"):
        kernel(X, *load_best(log).pack(W, BIAS), y)
    with pytest.raises(InputError, match=r"Argument 1 must be an array, float32\[384, 250\]"):
        kernel.pack(W[:100], BIAS)
    with pytest.raises(InputError, match="packed for one CPU"):
        export(log, tmp_path / "other.so", portable=True)


def test_a_search_races_programs_that_pack_differently(tmp_path):
    result = tune(WORKLOAD, trials=6, log=tmp_path / "log.jsonl")
    assert result.best.checked and result.best.confirmed and not result.failures
    assert len({str(each.recipe.get("packs")) for each in Log(result.log).trials()}) > 1


@pytest.mark.parametrize(
    ("constants", "sizes", "message"),
    [
        ([2], {}, r"the arguments \[0, 1\]"),
        ([1], {"n": range(1, 9)}, "one size on a CPU"),
        (1, {}, "positions of inputs"),
    ],
)
def test_a_mistaken_declaration_is_named(constants, sizes, message):
    with pytest.raises(InputError, match=message):
        tune(Workload("matmul", TirKernel(matmul, constants=constants)), sizes=sizes, trials=1)


@pytest.mark.parametrize("turn", range(3))
@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("einsum", "packed"),
        ("integer_einsum", "packed"),
        ("convolution", "packed"),
        ("small_window", "winograd6"),
    ],
)
def test_generated_packing_agrees_with_numpy(kind, method, turn):
    case = getattr(cases, kind)(rng := generator("packing", kind, turn))
    with stressed(rng, HOST, check_bounds=False):
        space = match(tvm.te.create_prim_func(case.tensors), HOST, range(len(case.inputs)))
        function = space.build_with_packing(
            space.first | {"method": method} if method in space.knobs["method"] else space.first
        )
    forms = [np.full(shape, 77, dtype) for _, dtype, shape in packs_of(function)]
    output = np.zeros(case.expected.shape, str(case.tensors[-1].dtype))
    main, tensors = (
        tvm.tirx.build(function, tvm.target.Target(HOST))["main"],
        list(map(tvm.runtime.tensor, [*case.inputs, output, *forms])),
    )
    for mode in ([1], [0]) if forms else ([],):
        main(*tensors, *mode)
    assert_right(case, np.zeros(1), tensors[len(case.inputs)].numpy(), case.text)
