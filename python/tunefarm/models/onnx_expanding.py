"""Spells an ONNX operator that TVM lacks in others, as the specification defines it."""

from typing import Any

import onnx
import onnx.inliner
from onnx import helper

_INTEGER_FORMS = {"QLinearMatMul": "MatMul", "QLinearConv": "Conv"}
# onnxruntime's quantizer writes these. Each operand is followed by its scale and its zero point.
_MICROSOFT_FORMS = {
    "QLinearAdd": ("Add", 2),
    "QLinearMul": ("Mul", 2),
    "QLinearSigmoid": ("Sigmoid", 1),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", 1),
}


def expanded(node: Any, schema: Any, opset: int, types: list[Any]) -> list[Any]:
    """Empty where there is no such definition."""
    if node.op_type in _INTEGER_FORMS:
        return _through_floats(node, _INTEGER_FORMS[node.op_type], 2, list(node.attribute))
    if node.op_type in _MICROSOFT_FORMS and not any(each.i for each in node.attribute):
        return _through_floats(node, *_MICROSOFT_FORMS[node.op_type], [])
    if node.op_type == "ConvInteger":
        return _integer_convolution(node, types)
    if schema is None or not (schema.has_function or schema.has_context_dependent_function):
        return []
    inputs = [
        helper.make_value_info(name, kind) for name, kind in zip(node.input, types, strict=True) if name
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], "one", list({each.name: each for each in inputs}.values()), outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    inlined = onnx.inliner.inline_selected_functions(
        model, [("", node.op_type)], inline_schema_functions=True
    )
    parts, outer = list(inlined.graph.node), {"", *node.input, *node.output}
    for names in (names for part in parts for names in (part.input, part.output)):
        names[:] = [name if name in outer else f"{node.output[0]}/{name}" for name in names]
    return [] if any(part.op_type == node.op_type for part in parts) else parts


class _Parts(list[Any]):
    def __init__(self, result: str) -> None:
        super().__init__()
        self._result = result

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self.append(helper.make_node(operator, inputs, [f"{self._result}/{len(self)}"], **attributes))
        return str(self[-1].output[0])

    def finished(self) -> list[Any]:
        self[-1].output[0] = self._result
        return self


def _through_floats(node: Any, operator: str, count: int, attributes: list[Any]) -> list[Any]:
    """The passes turn a contraction of dequantized operands back into one of integers."""
    parts, names = _Parts(node.output[0]), list(node.input)
    axes = {"Conv": (1, 0), "MatMul": (-2, -1)}.get(operator, (1, 1))
    operands = [parts.add("DequantizeLinear", *names[3 * n : 3 * n + 3], axis=axes[n]) for n in range(count)]
    if bias := "".join(names[3 * count + 2 :]):
        operands.append(parts.add("DequantizeLinear", bias, parts.add("Mul", names[1], names[4]), axis=0))
    result = parts.add(operator, *operands)
    parts[-1].attribute.extend(attributes)
    parts.add("QuantizeLinear", result, *names[3 * count : 3 * count + 2])
    return parts.finished()


def _integer_convolution(node: Any, types: list[Any]) -> list[Any]:
    parts, zeros = _Parts(node.output[0]), [*node.input[2:], "", ""]
    operands = [parts.add("Cast", name, to=onnx.TensorProto.INT32) for name in node.input[:2]]
    for n in (n for n in (0, 1) if zeros[n]):
        shape = [-1, *[1] * (len(types[1].tensor_type.shape.dim) - 1)] if n else [1]
        extents = parts.add(
            "Constant", value=helper.make_tensor("", onnx.TensorProto.INT64, [len(shape)], shape)
        )
        zero = parts.add("Reshape", parts.add("Cast", zeros[n], to=onnx.TensorProto.INT32), extents)
        operands[n] = parts.add("Sub", operands[n], zero)
    parts.add("Conv", *operands)
    parts[-1].attribute.extend(node.attribute)
    return parts.finished()
