"""Writes three small ONNX models with seeded weights: python write_models.py FOLDER"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Graph:
    """An ONNX graph with one float input, `x`. A dimension given as text is dynamic."""

    def __init__(self, *shape):
        self.input = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
        self.nodes, self.constants, self.rng = [], [], np.random.default_rng(0)

    def constant(self, values, dtype="float32"):
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def weight(self, *shape, fan_in):
        return self.constant(self.rng.normal(0, fan_in**-0.5, shape))

    def node(self, operator, *inputs, **attributes):
        name = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def dense(self, x, inner, outer):
        product = self.node("MatMul", x, self.weight(inner, outer, fan_in=inner))
        return self.node("Add", product, self.weight(outer, fan_in=inner))

    def model(self, output, *shape):
        result = helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, shape)
        graph = helper.make_graph(self.nodes, "main", [self.input], [result], self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def convnet(side=32, channels=32):
    """Three convolutions, of which the last two are alike, between two poolings; then a classifier."""
    graph = Graph(1, 3, side, side)

    def convolution(x, inner):
        kernel = graph.weight(channels, inner, 3, 3, fan_in=9 * inner)
        bias = graph.weight(channels, fan_in=9 * inner)
        return graph.node("Relu", graph.node("Conv", x, kernel, bias, kernel_shape=[3, 3], pads=[1] * 4))

    x = graph.node("MaxPool", convolution("x", 3), kernel_shape=[2, 2], strides=[2, 2])
    x = convolution(convolution(x, channels), channels)
    x = graph.node("Flatten", graph.node("GlobalAveragePool", x))
    return graph.model(graph.dense(x, channels, 10), 1, 10)


def transformer(tokens=64, width=128, heads=4):
    """An encoder block: self-attention and a feed-forward layer, each with a residual and a norm."""
    graph = Graph(tokens, width)

    def by_head(*axes):
        shape = graph.constant([-1, heads, width // heads], "int64")
        split = graph.node("Reshape", graph.dense("x", width, width), shape)
        return graph.node("Transpose", split, perm=axes)

    def add_and_norm(x, y):
        scale, shift = graph.constant(graph.rng.uniform(0.5, 1.5, width)), graph.weight(width, fan_in=width)
        return graph.node("LayerNormalization", graph.node("Add", x, y), scale, shift, axis=-1)

    scores = graph.node("MatMul", by_head(1, 0, 2), by_head(1, 2, 0))
    scores = graph.node("Mul", scores, graph.constant((width // heads) ** -0.5))
    mixed = graph.node("MatMul", graph.node("Softmax", scores, axis=-1), by_head(1, 0, 2))
    mixed = graph.node("Transpose", mixed, perm=[1, 0, 2])
    mixed = graph.node("Reshape", mixed, graph.constant([-1, width], "int64"))
    x = add_and_norm("x", graph.dense(mixed, width, width))
    hidden = graph.node("Relu", graph.dense(x, width, 4 * width))
    return graph.model(add_and_norm(x, graph.dense(hidden, 4 * width, width)), tokens, width)


def encoder():
    """The same block, for any number of tokens."""
    return transformer("tokens")


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
    folder.mkdir(parents=True, exist_ok=True)
    for make in (convnet, transformer, encoder):
        onnx.save(make(), path := folder / f"{make.__name__}.onnx")
        print(path)
