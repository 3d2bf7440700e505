"""The right answers of an ONNX model: onnxruntime's with no rewrites, or else those of ONNX's evaluator."""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper
from onnx.external_data_helper import _get_all_tensors

from tunefarm.checking.check import Array
from tunefarm.models.imported import Reference, Run
from tunefarm.models.onnx_tensors import Tensors
from tunefarm.support.errors import InputError

EVALUATOR = "ONNX's reference evaluator"
# For each 8-bit product, the places among its inputs of the activations' zero point, and of each weight and
# its zero point. Without VNNI, onnxruntime's products of uint8 and int8 saturate, and those of two uint8 do
# not.
_PRODUCTS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), (2, {1: 3})),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), (2, {3: 5})),
    "MatMulIntegerToFloat": (4, {1: 5}),
    "QAttention": (6, {1: 7}),
    "DynamicQuantizeLSTM": (0, {1: 9, 2: 11}),
}


def opened(path: str) -> Any:
    """Without its external data, and with each quantized value as a tensor of its own, for the check."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:
        raise InputError(f"Cannot read {path} as an ONNX model: {error}. Check the file.") from None
    if not model.graph.output:
        raise InputError(f"{path} holds no ONNX graph with an output. Check the file.")
    if model.functions:
        defaults = {(each.domain, each.name, each.overload): each.attribute_proto for each in model.functions}
        for body in (model.graph, *model.functions):
            _spell_out(defaults, body)
        model = inliner.inline_local_functions(model)
    nodes = model.graph.node
    for place in reversed(range(len(nodes))):
        node = nodes[place]
        if node.op_type == "DynamicQuantizeMatMul":
            x, weights, scales, *others = node.input
            values, scale, zero = parts = [f"{node.output[0]}/{each}" for each in ("values", "scale", "zero")]
            node.op_type, node.input[:] = (
                "MatMulIntegerToFloat",
                [values, weights, scale, scales, zero, *others],
            )
            nodes.insert(place, helper.make_node("DynamicQuantizeLinear", [x], parts))
        for each in node.attribute:
            if each.name == "accuracy_level":  # It allows a product in fewer bits, and we use all.
                each.i = 0
    return model


def _spell_out(defaults: Mapping[tuple[str, str, str], Any], body: Any) -> None:
    """ONNX's inliner drops the default attributes of a model's own functions."""
    for node in body.node:
        given = {each.name for each in node.attribute}
        own = defaults.get((node.domain, node.op_type, node.overload), ())
        node.attribute.extend(each for each in own if each.name not in given)
        for each in node.attribute:
            _spell_out(defaults, each.g)


def reference_of(path: str, tensors: Tensors) -> Reference:
    @cache
    def prepared(*names: str) -> tuple[str, Run]:
        model = opened(path)
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
        return _runner(model, tensors)

    def exposing(names: Sequence[str]) -> Run:
        return lambda *arrays: prepared(*names)[1](*arrays)

    def release() -> None:
        prepared.cache_clear()
        tensors.release()

    return Reference(prepared()[0], exposing(()), exposing, release=release)


def answers_of(model: Any) -> list[Array]:
    """Of a model with no inputs."""
    return _runner(model, Tensors(""))[1]()


def _runner(model: Any, tensors: Tensors) -> tuple[str, Run]:
    weights = {each.name for each in model.graph.initializer}
    inputs = [each.name for each in model.graph.input if each.name not in weights]
    outputs = [each.name for each in model.graph.output]
    unsigned = _unsigned_weights(model.graph, tensors)
    distinct = list({each.name: each for each in reversed(model.graph.output)}.values())
    del model.graph.output[:]
    model.graph.output.extend(distinct)
    try:
        name, session = "onnxruntime", _session(model, tensors)
    except Exception as lack:
        try:
            name, session = EVALUATOR, _evaluator(model, tensors)
        except Exception as error:
            raise InputError(
                f"Nothing here can give the model's right answers, so a library could not be checked. "
                f"onnxruntime: {str(lack).strip()[:300]}. {EVALUATOR}: {str(error).strip()[:300]}."
            ) from None

    def run(*arrays: Array) -> list[Array]:
        with np.errstate(all="ignore"):
            return list(
                map(np.asarray, session.run(outputs, dict(zip(inputs, arrays, strict=True)) | unsigned))
            )

    return name, run


def _external(model: Any) -> list[Any]:
    return [each for each in _get_all_tensors(model) if each.data_location == onnx.TensorProto.EXTERNAL]


def _session(model: Any, tensors: Tensors) -> Any:
    import onnxruntime

    ends = (*model.graph.input, *model.graph.output)
    if any(each.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16 for each in ends):
        raise TypeError("it takes and gives no bfloat16 arrays")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = 1, 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.disable_prepacking", "1")  # It would copy every weight.
    entries = [n for each in _external(model) for n in each.external_data if n.key == "location"]
    before, files = [each.value for each in entries], [tensors.file_of(each.value) for each in entries]
    if files:
        folder = os.path.commonpath([each.parent for each in files])
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        for entry, file in zip(entries, files, strict=True):
            entry.value = os.path.relpath(file, folder)
    text = model.SerializeToString()
    for entry, location in zip(entries, before, strict=True):
        entry.value = location
    session = onnxruntime.InferenceSession(text, options, providers=["CPUExecutionProvider"])
    session._model_bytes = None  # It keeps them only to start again on another provider.
    return session


def _evaluator(model: Any, tensors: Tensors) -> Any:
    """It takes older operators for their latest form, so the model is converted to that first."""
    from onnx import version_converter
    from onnx.reference import ReferenceEvaluator

    for each in _external(model):
        each.CopyFrom(numpy_helper.from_array(tensors.array(each), each.name))
    if any(each.domain in ("", "ai.onnx") and each.version < 13 for each in model.opset_import):
        model = version_converter.convert_version(model, 13)
    return ReferenceEvaluator(model)


def _unsigned_weights(graph: Any, tensors: Tensors) -> dict[str, Array]:
    """Adds 128 to int8 weights and to their zero points, which changes no product. They become inputs."""
    signed = {each.name: each for each in graph.initializer if each.data_type == onnx.TensorProto.INT8}
    signed_inputs = {
        each.name for each in graph.input if each.type.tensor_type.elem_type == onnx.TensorProto.INT8
    }
    added: dict[str, Array] = {}
    for node in (each for each in graph.node if each.op_type in _PRODUCTS):
        (own_zero, places), names = _PRODUCTS[node.op_type], [*node.input, *[""] * 12]
        if {names[0], names[own_zero]} & {*signed, *signed_inputs}:
            continue
        for pair in places.items():
            if names[pair[0]] in signed and (names[pair[1]] in signed or not names[pair[1]]):
                for at in pair:
                    values = tensors.array(signed[names[at]]) if names[at] else np.zeros((), "int8")
                    names[at] += "/unsigned"
                    added[names[at]] = np.asarray(values.view("uint8") ^ 128)
        node.input[:] = names[: max(at for at, name in enumerate(names, 1) if name)]
    graph.input.extend(
        helper.make_tensor_value_info(n, onnx.TensorProto.UINT8, each.shape) for n, each in added.items()
    )
    return added
