"""Small models, and two ways to run what they are imported as: in NumPy, which is quick, and compiled."""

import os

import numpy as np
import pytest

from tunefarm import InputError, load_model
from tunefarm.ir.graph import cast, constant
from tunefarm.ir.sizes import symbols
from tunefarm.kernels.tir.building import complete_target
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.models.building import ModelBuilder
from tunefarm.models.importing import imported
from tunefarm.models.passes.pipeline import optimised
from tunefarm.models.passes.simplifying import simplified
from tunefarm.models.sources import source_of
from tunefarm.shipping.networks import interface_of

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
RNG = np.random.default_rng(0)
COMPILE_ALL = bool(os.environ.get("TUNEFARM_TEST_COMPILE_ALL"))  # Takes some minutes.


def normal(*shape, dtype="float32"):
    return RNG.standard_normal(shape).astype(dtype)


def integers(low, high, *shape, dtype="int64"):
    return RNG.integers(low, high, shape).astype(dtype)


def written(folder, text, inputs, constants=None, opset=21, shapes=None):
    """A model from the text of its nodes. Its outputs are the names that begin with y."""
    opsets = f'"": {opset}, "com.microsoft": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> g () => () {{ {text} }}")
    graph, helper = model.graph, onnx.helper
    for name, value in inputs.items():
        shape = (shapes or {}).get(name, value.shape)
        graph.input.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)
        )
    graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(v), n) for n, v in (constants or {}).items()
    )
    names = [name for node in graph.node for name in node.output if name.startswith("y")]
    graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    onnx.save(model, path := folder / "model.onnx")
    return path


def read(model, folder, examples=None, **sizes):
    return imported(source_of(model, examples, sizes, folder))


def compiled(graph, folder):
    """The graph as it is, without the passes."""
    target = complete_target({"kind": "llvm", "num-cores": 1})
    names = [f"y{n}" for n in range(len(graph.results))]
    ranges = {n.name: (n.least, n.most, 1) for each in graph.inputs for n in symbols(*each.shape)}
    builder = ModelBuilder(target, Toolchain().compiler(target), folder)
    builder.build(graph, interface_of(graph, names, ranges), {}, path := folder / "model.so")
    return load_model(path)


def in_numpy(graph):
    def run(*arrays):
        values = dict(zip(graph.inputs, map(constant, arrays), strict=True))
        for node in graph.nodes():
            inputs = [values[each] for each in node.inputs]
            if node.op in ("widen", "checkpoint"):
                values[node] = cast(inputs[0], node.dtype)
            elif node not in values:
                values[node] = simplified(node.on(*inputs))
        for flag, message in zip(graph.outputs[len(graph.results) :], graph.faults, strict=True):
            if values[flag].data:
                raise InputError(message)
        return [values[each].data for each in graph.results]

    return run


def runnable(model, folder, *, compile=False):
    graph = optimised(model.graph)
    return compiled(graph, folder) if compile or COMPILE_ALL else in_numpy(graph)


def assert_agree(got, expected, share=1e-5, steps=0):
    assert [(each.shape, each.dtype) for each in got] == [(each.shape, each.dtype) for each in expected]
    for place, (own, wanted) in enumerate(zip(got, expected, strict=True)):
        is_float = "float" in wanted.dtype.name
        own, wanted = own.astype(float), wanted.astype(float)
        slack = share * np.abs(wanted).max(where=np.abs(wanted) < 1e6, initial=0) if is_float else steps
        np.testing.assert_allclose(own, wanted, share * is_float, slack, err_msg=f"Output {place}")


def assert_right(folder, text, inputs, constants=None, opset=21, *, compile=False, **tolerance):
    model = read(written(folder, text, inputs, constants, opset), folder)
    assert model.reference.name == "onnxruntime"
    arrays = list(inputs.values())
    assert_agree(runnable(model, folder, compile=compile)(*arrays), model.reference.run(*arrays), **tolerance)
    return model
