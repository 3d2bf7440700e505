"""Works out, by ONNX's own rules, all that is known once the inputs have their sizes.

Exporters compute shapes with tensor operators, and choose branches by them. TVM's importer follows only
some of that, and leaves the rest with shapes that depend on data.
"""

import math
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tunefarm.models.onnx_expanding import expanded

_MOST_ELEMENTS = 1 << 20  # Larger values are weights, which the passes fold more quickly.
_MOST_INFERRED_FROM = 1024  # Elements of a value that may decide a shape.
_NEVER_FOLDED = ("DequantizeLinear", "Random", "Bernoulli", "Multinomial", "Dropout", "Sequence", "Optional")


def with_static_parts_folded(model: Any, shapes: Mapping[str, list[int]], supported: Collection[str]) -> Any:
    """Changes the model in place. Operators that are not `supported` are spelt out where that is possible."""
    graph, folder = model.graph, _Folder(model, supported)
    inputs = [
        helper.make_tensor_value_info(each.name, each.type.tensor_type.elem_type, shapes[each.name])
        for each in graph.input
        if each.name in shapes
    ]
    folder.types.update((each.name, each.type) for each in inputs)
    nodes = _needed(folder.remaining(graph), {each.name for each in graph.output})
    used = {name for node in nodes for name in _reads(node)} | {each.name for each in graph.output}
    for field, values in ((graph.input, inputs), (graph.node, nodes), (graph.value_info, [])):
        copies = [type(each).FromString(each.SerializeToString()) for each in values]
        del field[:]
        field.extend(copies)
    present = {each.name for each in graph.initializer}
    graph.initializer.extend(folder.known[name] for name in folder.known if name in used - present)
    return model


def _reads(node: Any) -> list[str]:
    bodies = [each.g for each in node.attribute if each.HasField("g")]
    inner = [name for body in bodies for each in body.node for name in _reads(each)]
    return [*node.input, *inner, *(each.name for body in bodies for each in body.output)]


def _needed(nodes: list[Any], wanted: set[str]) -> list[Any]:
    kept = []
    for node in reversed(nodes):
        if wanted.intersection(filter(None, node.output)):
            wanted.update(_reads(node))
            kept.append(node)
    return kept[::-1]


class _Folder:
    def __init__(self, model: Any, supported: Collection[str]) -> None:
        self._imports, self._supported = list(model.opset_import), supported
        self._opsets = {
            each.domain.removeprefix("ai.onnx") if each.domain == "ai.onnx" else each.domain: each.version
            for each in self._imports
        }
        self.known: dict[str, Any] = {}
        self.types: dict[str, Any] = {}

    def remaining(self, graph: Any) -> list[Any]:
        self._learn(graph.initializer)
        waiting, kept = deque(graph.node), []
        while waiting:
            node = waiting.popleft()
            if node.op_type == "If" and node.input[0] in self.known:
                waiting.extendleft(reversed(self._branch(node)))
                continue
            self._infer(node)
            if (values := self._values(node)) is not None:
                self._learn(values)
            elif node.op_type not in self._supported and (parts := self._expanded(node)):
                waiting.extendleft(reversed(parts))
            else:
                kept.append(node)
        return kept

    def _learn(self, tensors: Iterable[Any]) -> None:
        for each in tensors:
            self.known[each.name] = each
            self.types[each.name] = helper.make_tensor_type_proto(each.data_type, list(each.dims))

    def _branch(self, node: Any) -> list[Any]:
        chosen = "then_branch" if numpy_helper.to_array(self.known[node.input[0]]).item() else "else_branch"
        body = helper.get_node_attr_value(node, chosen)
        self._learn(body.initializer)
        pairs = zip(body.output, node.output, strict=True)
        return [*body.node, *(helper.make_node("Identity", [inner.name], [outer]) for inner, outer in pairs)]

    def _schema(self, node: Any) -> Any:
        version = self._opsets.get(node.domain, 1)
        return (
            onnx.defs.get_schema(node.op_type, version, node.domain)
            if onnx.defs.has(node.op_type, version, node.domain)
            else None
        )

    def _expanded(self, node: Any) -> list[Any]:
        types = [self.types.get(name, onnx.TypeProto()) for name in node.input]
        return expanded(node, self._schema(node), self._opsets.get("", 1), types)

    def _shape(self, name: str) -> list[int] | None:
        kind = self.types[name].tensor_type if name in self.types else None
        if (
            kind is None
            or not kind.HasField("shape")
            or not all(n.HasField("dim_value") for n in kind.shape.dim)
        ):
            return None
        return [each.dim_value for each in kind.shape.dim]

    def _infer(self, node: Any) -> None:
        names = list(filter(None, node.input))
        if (schema := self._schema(node)) is None or not all(name in self.types for name in names):
            return
        small = {
            n: self.known[n]
            for n in names
            if n in self.known and math.prod(self.known[n].dims) <= _MOST_INFERRED_FROM
        }
        try:
            types = {name: self.types[name] for name in names}
            self.types.update(
                onnx.shape_inference.infer_node_outputs(
                    schema, node, types, small, opset_imports=self._imports
                )
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return  # The importer says what is wrong, or knows better.

    def _values(self, node: Any) -> list[Any] | None:
        names = list(filter(None, node.input))
        if node.op_type in ("Shape", "Size") and (shape := self._shape(names[0])) is not None:
            given: dict[str, Any] = {names[0]: np.broadcast_to(np.float32(0), shape)}
        elif node.op_type == "CastLike" and names[0] in self.known and names[1] in self.types:
            like = np.zeros((), helper.tensor_dtype_to_np_dtype(self.types[names[1]].tensor_type.elem_type))
            given = {names[1]: like, names[0]: numpy_helper.to_array(self.known[names[0]])}
        elif self._is_foldable(node, names):
            given = {name: numpy_helper.to_array(self.known[name]) for name in names}
        else:
            return None
        try:
            with np.errstate(all="ignore"):
                values = ReferenceEvaluator(node, opsets=self._opsets).run(None, given)
            return [self._tensor(name, value) for name, value in zip(node.output, values, strict=True)]
        except Exception:  # ONNX's evaluator lacks some operators, which are then left to TVM.
            return None

    def _tensor(self, name: str, value: Any) -> Any:
        kind = self.types[name].tensor_type.elem_type if name in self.types else 0
        return numpy_helper.from_array(
            np.asarray(value, helper.tensor_dtype_to_np_dtype(kind) if kind else None), name
        )

    def _is_foldable(self, node: Any, names: list[str]) -> bool:
        if any(word in node.op_type for word in _NEVER_FOLDED) or len(_reads(node)) > len(node.input):
            return False
        if not all(name in self.known for name in names):
            return False
        shapes = [self._shape(name) or [] for name in (*names, *node.output)]
        return node.op_type == "Constant" or all(math.prod(each) <= _MOST_ELEMENTS for each in shapes)
