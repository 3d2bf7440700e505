"""The model's check: what it must refuse, once an importer is made to be wrong, and what it must let pass."""

import os
from dataclasses import replace

import numpy as np
import pytest

from importing_kit import assert_agree, in_numpy, integers, normal, onnx, read, runnable, written
from tunefarm import InputError
from tunefarm.ir.graph import where
from tunefarm.ir.operators.arithmetic import isnan, minimum, reduced, sqrt
from tunefarm.ir.operators.moving import take
from tunefarm.kernels.ranges import Ranges
from tunefarm.models.onnx_operators.table import CONVERTERS
from tunefarm.models.passes.pipeline import optimised
from tunefarm.models.verifying import Verifier

F = np.float32


@pytest.fixture
def spoil(monkeypatch):
    def spoiled(operator, function):
        monkeypatch.setitem(CONVERTERS, operator, replace(CONVERTERS[operator], function=function))

    return spoiled


def failure(path, examples=None):
    model = read(path, path.parent, examples)
    verifier = Verifier(model, graph := optimised(model.graph), Ranges({}), examples)
    return verifier.failure(in_numpy(graph), verifier.cut and in_numpy(verifier.cut.graph), in_numpy)


def test_a_fault_beyond_the_usual_values_is_found_and_its_operator_named(tmp_path, spoil):
    path = written(tmp_path, "a = Neg(x) [culprit] b = Abs(a) y = Sqrt(b)", {"x": normal(3, 8)})
    assert not failure(path)
    spoil("Abs", lambda x: minimum(where(x < 0, -x, x), 500))
    assert "The first operator whose output differs is Abs ('culprit'): it gives 500.0 at" in failure(path)
    spoil("Neg", lambda x: replace(x, op="reshape", inputs=(x,), shape=(8, 3)))
    assert "differs is Neg ('a'): it has the shape [8, 3], where [3, 8] is right" in failure(path)


def test_the_users_own_example_is_used_even_with_nan_in_its_answer(tmp_path, spoil):
    example = {"x": F([np.nan, -1, 2])}
    path = written(tmp_path, "y = Relu(x) y2 = Neg(x)", example)
    assert not failure(path, example)
    spoil("Relu", lambda x: where(isnan(x) | (x < 0), 0, x))
    assert not failure(path)
    assert "got 0.0, expected nan" in failure(path, example)


def test_negative_indices_are_drawn_and_an_example_that_the_reference_refuses_is_an_error(tmp_path, spoil):
    path = written(tmp_path, "y = Gather(t, i)", {"i": integers(0, 5, 6)}, {"t": normal(5, 2)})
    assert not failure(path)
    with pytest.raises(InputError, match="onnxruntime cannot run the model on the example inputs"):
        failure(path, {"i": np.full(6, 5)})
    spoil("Gather", lambda x, index: take(x, index, 0))
    assert "differs is Gather" in failure(path)


def test_a_model_that_is_sensitive_to_rounding_on_wide_inputs_passes(tmp_path):
    text = """t = Transpose(x) s = MatMul(x, t) p = Softmax(s) a = MatMul(p, x) y = LayerNormalization(a, g)
        total = ReduceSum(x) n = Neg(total) y2 = Sigmoid(n)"""
    assert not failure(written(tmp_path, text, {"x": normal(16, 32)}, {"g": normal(32)}))


def test_a_deep_quantized_model_is_held_to_a_tight_tolerance(tmp_path, spoil):
    layer = "q{n} = QuantizeLinear(x{n}, s, z) d{n} = DequantizeLinear(q{n}, s, z) p{n} = Conv(d{n}, w)"
    layers = [f"{layer} x{{m}} = Tanh(p{{n}})".format(n=n, m=n + 1) for n in range(20)]
    constants = {"s": F(0.01), "z": np.int8(0), "w": normal(4, 4, 1, 1), "w2": normal(4, 4, 1, 1)}
    path = written(tmp_path, f"{' '.join(layers)} y = Neg(x20)", {"x0": normal(1, 4, 3, 5)}, constants)
    assert not failure(path)
    spoil("Neg", lambda x: x * -1.01)
    assert "differs is Neg" in failure(path)
    spoil("Neg", lambda x: -x)
    spoil(
        "DequantizeLinear",
        lambda x, scale, zero, right=CONVERTERS["DequantizeLinear"].function: right(x, scale * 1.05, zero),
    )
    assert "differs is DequantizeLinear ('d0')" in failure(path)


def test_where_onnxruntime_lacks_a_kernel_the_reference_is_onnxs_own_by_the_models_opset(tmp_path, spoil):
    text, inputs = "share = Softmax(w) a = Atan(x) y = Mul(a, share)", {"x": np.ones((1, 2, 2))}
    path = written(tmp_path, text, inputs, {"w": np.ones((1, 2, 2))}, opset=11)
    reference = read(path, tmp_path).reference
    assert reference.name == "ONNX's reference evaluator"
    np.testing.assert_allclose(reference.run(inputs["x"])[0], np.pi / 16)
    assert not failure(path)
    spoil("Atan", lambda x: x)
    assert failure(path)


def test_a_model_that_nothing_else_can_run_gets_no_library(tmp_path):
    with pytest.raises(InputError, match="could not be checked"):
        read(written(tmp_path, "y = com.microsoft.BiasGelu(x, x)", {"x": np.ones(3)}), tmp_path)


def test_external_weights_are_mapped_through_links_but_not_from_elsewhere(tmp_path):
    x, weights = normal(2, 40), normal(40, 40)
    for folder in ("blobs", "snapshot", "elsewhere"):
        (tmp_path / folder).mkdir()
    model = onnx.load(written(tmp_path, "y = MatMul(x, w)", {"x": x}, {"w": weights}))
    onnx.save(model, tmp_path / "blobs/1", save_as_external_data=True, location="data")
    os.rename(tmp_path / "blobs/data", tmp_path / "blobs/2")
    (path := tmp_path / "snapshot/model.onnx").symlink_to("../blobs/1")
    with pytest.raises(InputError, match="data, which is missing"):
        read(path, tmp_path)
    (link := tmp_path / "snapshot/data").symlink_to("../blobs/2")
    model = read(path, tmp_path)
    assert not model.graph.outputs[0].inputs[1].data.flags.writeable
    for run in (runnable(model, tmp_path), model.reference.run):
        assert_agree(run(x), [x @ weights])
    del model, run
    os.truncate(tmp_path / "blobs/2", 100)
    with pytest.raises(InputError, match="ends before the tensor 'w'"):
        read(path, tmp_path)
    link.unlink()
    link.symlink_to("../elsewhere/2")
    with pytest.raises(InputError, match="outside its folder"):
        read(path, tmp_path)


def test_a_variance_that_cancels_is_refused_and_one_that_does_not_passes(tmp_path, spoil):
    def cancelling(x, scale):
        mean = reduced("mean", x, [-1])
        return (x - mean) / sqrt(reduced("mean", x * x, [-1]) - mean * mean + 1e-5) * scale

    path = written(tmp_path, "y = LayerNormalization(x, g)", {"x": normal(8, 3000)}, {"g": normal(3000)})
    assert not failure(path)
    spoil("LayerNormalization", cancelling)
    assert "differs is LayerNormalization" in failure(path)


def test_lengths_that_must_agree_with_other_inputs_are_kept_from_the_example(tmp_path):
    text = """y, y2, y3 = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1>
        (q, k, k, past, past, last, total)"""
    example = {"q": normal(1, 1, 32), "k": normal(1, 1, 16), "past": normal(1, 1, 3, 16)}
    example |= {"last": np.int32([3]), "total": np.array(4, "int32")}
    assert not failure(written(tmp_path, text, example), example)
