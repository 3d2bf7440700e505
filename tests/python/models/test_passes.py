"""ONNX graphs as exporters write them: the kernels that they become, and their answers."""

import runpy

import numpy as np
import pytest

from support import ROOT
from tunefarm import load_model
from tunefarm.checking.check import as_array
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.models.compiling import ModelCompiler
from tunefarm.models.sources import source_of

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
Graph = runpy.run_path(str(ROOT / "configs/models/write_models.py"))["Graph"]


def compiled(model, folder, sizes=None, tolerance=1e-5, reference="onnxruntime", **saving):
    """The names of its kernels, once its answers have been compared."""
    for each in model.graph.output:
        each.type.tensor_type.ClearField("shape")
    onnx.save(model, path := folder / "model.onnx", **saving)
    source, target = source_of(path, None, sizes or {}, folder), {"kind": "llvm", "num-cores": 1}
    compiler = ModelCompiler(source, target, "model", Toolchain(), folder)
    network = compiler.network()
    compiler.build({}, folder / "model.so", [0])
    assert not compiler.failure(folder / "model.so", {}, [0])
    assert network.reference.startswith(reference)
    loaded = load_model(folder / "model.so")
    for case in network.timed:
        inputs = [as_array(case.blobs[n.initial], n) for n in case.problem.arguments if n.initial]
        wanted = [as_array(case.blobs[n.expected], n) for n in case.problem.arguments if n.expected]
        for got, expected in zip(loaded(*inputs), wanted, strict=True):
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
            assert np.linalg.norm(got.astype(float) - expected.astype(float)) <= tolerance * np.linalg.norm(
                expected.astype(float)
            )
    return [part.name for part in network.parts for _ in range(part.weight)]


def convolution(graph, x, inner, outer, side=1, group=1):
    weights = graph.weight(outer, inner // group, side, side, fan_in=inner * side**2 // group)
    return graph.node("Conv", x, weights, pads=[side // 2] * 4, kernel_shape=[side] * 2, group=group)


def batch_norm(graph, x, channels):
    return graph.node(
        "BatchNormalization", x, *(graph.constant(graph.rng.uniform(0.5, 2, channels)) for _ in range(4))
    )


def test_a_residual_network_keeps_its_layout_and_folds_its_norms(tmp_path):
    graph = Graph(1, 3, 6, 5)
    x = graph.node("Relu", batch_norm(graph, convolution(graph, "x", 3, 8), 8))
    x = graph.node("Clip", x, "", graph.constant(1.5))
    y = graph.node("Pad", x, graph.constant([0, 0, 2, 1, 0, 0, 0, 1], "int64"))
    y = batch_norm(graph, graph.node("Conv", y, graph.weight(8, 1, 3, 3, fan_in=9), group=8), 8)
    y = graph.node("Concat", graph.node("Relu", graph.node("Sum", x, y)), x, axis=1)
    y = graph.node("Flatten", graph.node("GlobalAveragePool", graph.node("MaxPool", y, kernel_shape=[2, 2])))
    kernels = compiled(graph.model(y), tmp_path)
    assert [name.count("conv2d_add") for name in kernels] == [1, 1, 0]
    assert not any("permute" in name for name in kernels[1:])


def test_a_channel_shuffle_and_a_split(tmp_path):
    graph = Graph(2, 4, 3, 5)
    x = graph.node("Reshape", convolution(graph, "x", 4, 6), graph.constant([2, 2, 3, 3, 5], "int64"))
    x = graph.node(
        "Reshape", graph.node("Transpose", x, perm=[0, 2, 1, 3, 4]), graph.constant([2, 6, 3, 5], "int64")
    )
    graph.nodes.append(
        onnx.helper.make_node("Split", [x, graph.constant([2, 4], "int64")], ["a", "b"], axis=1)
    )
    x = graph.node("Mul", graph.node("Softmax", "b", axis=1), graph.node("ReduceMean", "a", axes=[1]))
    compiled(graph.model(graph.node("LRN", x, size=3, alpha=0.5)), tmp_path)


def test_a_norm_and_a_gelu_that_are_spelt_out_become_one_kernel_each(tmp_path):
    graph = Graph("batch", 4, 8)
    centred = graph.node("Sub", "x", graph.node("ReduceMean", "x", axes=[-1]))
    variance = graph.node("ReduceMean", graph.node("Pow", centred, graph.constant(2)), axes=[-1])
    x = graph.dense(graph.node("Div", centred, graph.node("Sqrt", variance)), 8, 16)
    x = graph.node("Mul", x, graph.node("Add", graph.node("Erf", x), graph.constant(1)))
    rows = graph.node("ReduceProd", graph.node("Shape", x, end=2))
    x = graph.node("Reshape", x, graph.node("Concat", rows, graph.constant([-1], "int64"), axis=0))
    assert (
        len(compiled(graph.model(x), tmp_path, {"batch": 2}, save_as_external_data=True, size_threshold=64))
        == 2
    )


@pytest.mark.parametrize("tokens", [5, 70])
def test_attention_is_one_kernel(tmp_path, tokens):
    graph = Graph(2, tokens, 3, 8)
    q, k = (graph.node("Transpose", "x", perm=order) for order in ([0, 2, 1, 3], [0, 2, 3, 1]))
    mask = graph.constant(np.where(np.tri(tokens), 0, -np.inf))
    weights = graph.node("Softmax", graph.node("Add", graph.node("MatMul", q, k), mask), axis=-1)
    assert len(compiled(graph.model(graph.node("MatMul", weights, graph.node("Relu", q))), tmp_path)) == 2


def quantized(graph, *shape, dtype="int8"):
    return graph.constant(graph.rng.integers(0, 100, shape) - 50 * (dtype == "int8"), dtype)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_dynamic_quantization_is_exact(tmp_path, dtype):
    graph = Graph(5, 16)
    graph.nodes.append(onnx.helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]))
    sums = graph.node(
        "MatMulInteger", "q", quantized(graph, 16, 8, dtype=dtype), "zero", quantized(graph, 8, dtype=dtype)
    )
    kernels = compiled(graph.model(graph.node("Mul", graph.node("Cast", sums, to=1), "scale")), tmp_path)
    assert sum("extremes" in name for name in kernels) == 1


def test_quantized_convolutions_multiply_integers(tmp_path):
    graph = Graph(1, 4, 5, 5)
    step = graph.constant(0.01), graph.constant(120, "uint8")
    scales = graph.constant(graph.rng.uniform(0.001, 0.002, 8)), graph.constant([0] * 8, "int8")
    x = graph.node("QuantizeLinear", "x", *step)
    bias = quantized(graph, 8, dtype="int32")
    x = graph.node(
        "QLinearConv", x, *step, quantized(graph, 8, 4, 3, 3), *scales, *step, bias, pads=[1, 0, 1, 1]
    )
    weights = graph.node("DequantizeLinear", quantized(graph, 8, 8, 1, 1), *scales, axis=0)
    x = graph.node("Conv", graph.node("DequantizeLinear", x, *step), weights)
    kernels = compiled(graph.model(x), tmp_path, tolerance=5e-3)
    assert sum("conv2d_subtract" in name for name in kernels) == 2


def with_input(model, name, kind, shape):
    model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, shape))
    return model


def test_scalars_booleans_empty_tensors_and_several_outputs(tmp_path):
    graph = Graph(3, 4)
    x = graph.node("Mul", graph.node("Concat", "past", "x", axis=0), "scale.1")
    x = graph.node("Where", "keep", x, weight := graph.weight(4, fan_in=1))
    greater, sums = graph.node("Greater", x, weight), graph.node("CumSum", x, graph.constant(1, "int64"))
    graph.nodes.append(onnx.helper.make_node("TopK", [x, graph.constant([2], "int64")], ["top", "places"]))
    model = graph.model(sums)
    for name, kind, shape in [
        ("past", 1, ["n", 4]),
        ("scale.1", 1, []),
        ("keep", 9, [3, 4]),
        (weight, 1, [4]),
    ]:
        with_input(model, name, kind, shape)
    for name, kind in [(greater, 9), ("top", 1), ("past", 1)]:
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, kind, None))
    compiled(model, tmp_path, {"n": 0})


def test_a_bfloat16_output(tmp_path):
    graph = Graph(2, 8)
    model = graph.model(graph.node("Cast", graph.dense("x", 8, 8), to=16))
    model.graph.output[0].type.tensor_type.elem_type = 16
    compiled(model, tmp_path, tolerance=5e-3, reference="")


def test_branches_and_an_operator_that_only_its_definition_explains(tmp_path):
    def branch(operator):
        result = onnx.helper.make_tensor_value_info(operator, 1, [2, 4])
        return onnx.helper.make_graph(
            [onnx.helper.make_node(operator, ["x"], [operator])], operator, [], [result]
        )

    graph = Graph(2, 4)
    is_large = graph.node("Greater", graph.node("Size", "x"), graph.constant(4, "int64"))
    x = graph.node("If", is_large, then_branch=branch("Exp"), else_branch=branch("Abs"))
    compiled(graph.model(graph.node("Celu", graph.node("Neg", x), alpha=2.0)), tmp_path)
    is_positive = graph.node("Greater", graph.node("ReduceSum", x, keepdims=0), graph.constant(0))
    compiled(
        graph.model(graph.node("If", is_positive, then_branch=branch("Sin"), else_branch=branch("Cos"))),
        tmp_path,
    )
