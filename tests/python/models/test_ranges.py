"""Models over ranges of sizes, at sizes that the tuner did not choose."""

import numpy as np
import pytest

from tunefarm import InputError, load_model, tune_model
from tunefarm.models.onnx_runtime import under_onnxruntime
from tunefarm.report.network import network_json, network_text

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.usefixtures("warm_compiler")


def saved(folder, text, **shapes):
    model, rng = (
        onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}'),
        np.random.default_rng(0),
    )
    for name, shape in shapes.items():
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(rng.standard_normal(shape, "float32") / 8, name)
        )
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def test_a_decoder_with_its_cache_is_tuned_for_a_range(tmp_path):
    text = """g (float[new, 32] x, float[past, 32] cache, float[total] mask, int64[total] order)
                => (float[new, 32] y, float[total, 32] keys) {
        key = MatMul(x, w)
        keys = Concat<axis = 0>(cache, key)
        across = Transpose(keys)
        scores = MatMul(x, across)
        bias = Gather(mask, order)
        biased = Add(scores, mask)
        again = Add(biased, bias)
        weights = Softmax(again)
        y = MatMul(weights, keys)
    }"""
    path, sizes = saved(tmp_path, text, w=(32, 32)), {"new": range(1, 10), "past": range(100)}
    result = tune_model(path, sizes=sizes, trials=2, strategy="random", output=tmp_path / "model.so")
    assert result.errors == {0: 2}
    assert "It serves new=1..9, past=0..99." in network_text(result)
    assert network_json(result)["by_size"][0]["sizes"] == {"new": 1, "past": 0}
    model, reference, rng = load_model(result.output), under_onnxruntime(str(path)), np.random.default_rng(5)
    assert model.outputs["keys"] == ("float32", ("new + past", 32))
    for new, past in [(1, 0), (2, 3), *rng.integers((1, 0), (10, 100), (20, 2))]:
        inputs = [rng.standard_normal(shape, "float32") for shape in ((new, 32), (past, 32), new + past)]
        inputs.append(rng.integers(-new - past, new + past, new + past))
        for got, expected in zip(model(*inputs), reference(*inputs), strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-4)


def test_packing_makes_a_ranged_library_little_larger_than_its_model(tmp_path):
    text = "g (float[1, 384, h, 14] x) => (float[1, 384, a, b] y) { y = Conv(x, w) }"
    path = saved(tmp_path, text, w=(384, 384, 3, 3))
    with pytest.raises(InputError, match=r"as small as h=1|At h=1"):
        tune_model(path, sizes={"h": range(1, 30)}, trials=0)
    tune_model(path, sizes={"h": range(14, 19, 2)}, trials=0, output=tmp_path / "model.so")
    assert (tmp_path / "model.so").stat().st_size < path.stat().st_size + (4.5 * 2**20)
    with pytest.raises(InputError, match=r"h=14\.\.18 in steps of 2"):
        load_model(tmp_path / "model.so")(np.zeros((1, 384, 15, 14), "float32"))
