"""Walks an ONNX graph, and turns each operator into nodes of ours by the rules of its own opset."""

import inspect
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import onnx
from onnx import helper, numpy_helper

from tunefarm.checking.check import numpy_dtype
from tunefarm.ir.graph import HALF_FLOATS, Node, Unsupported, cast, constant, widen
from tunefarm.ir.operators.faults import Faults
from tunefarm.models.onnx_operators.table import CONVERTERS, Converter
from tunefarm.models.onnx_reference import answers_of
from tunefarm.models.onnx_tensors import Tensors
from tunefarm.models.refusals import UNKNOWN, Refusals
from tunefarm.models.stretches import checkpoint
from tunefarm.support.errors import InputError

_RANDOM = ("Random", "Bernoulli", "Multinomial")
_SHAPED_BY_DATA = ("NonZero", "Unique", "NonMaxSuppression")
_CONTRACTIONS = ("MatMul", "Gemm", "Conv", "FusedMatMul")
_CARRIERS = {
    "Identity",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
    "Expand",
    "Slice",
    "Split",
}
_CARRIERS |= {"Concat", "Gather", "Where", "Pad", "Tile", "Dropout"}
_REFUSED = object()  # Stands for the results of a refused operator, and for all that follows from them.


class _FollowsRefusal(Exception):
    pass


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _full_name(node: Any) -> str:
    return f"{_domain(node.domain)}.{node.op_type}".removeprefix(".")


def _reads(node: Any) -> Iterator[str]:
    yield from node.input
    for body in (each.g for each in node.attribute if each.HasField("g")):
        yield from (name for each in body.node for name in _reads(each))
        yield from (each.name for each in body.output)


def _needed(nodes: Sequence[Any], outputs: Sequence[str]) -> list[Any]:
    """Those that the outputs need, each after its inputs, whatever order the file has."""
    writers = {name: n for n, node in enumerate(nodes) for name in node.output if name}
    done: dict[int, None] = {}
    opened, waiting = set(), [writers[name] for name in reversed(outputs) if name in writers]
    while waiting:
        if waiting[-1] in opened:
            done[waiting.pop()] = None
            continue
        opened.add(waiting[-1])
        sources = {writers[name] for name in _reads(nodes[waiting[-1]]) if name in writers}
        waiting += sorted(sources - opened, reverse=True)
    is_sorted = all(writers.get(name, -1) < n for n in done for name in _reads(nodes[n]))
    return [nodes[n] for n in (sorted(done) if is_sorted else done)]


@cache
def _keywords(converter: Converter) -> set[str]:
    try:
        return set(inspect.signature(converter.function).parameters)
    except ValueError:
        return set()


class Translator:
    """`named` has each tensor of the main graph, with a description of the operator that gives it."""

    def __init__(self, model: Any, tensors: Tensors) -> None:
        self.faults, self.refusals = Faults(), Refusals()
        self.named: dict[str, tuple[str, Node]] = {}
        self._tensors, self._graph, self._ir_version = tensors, model.graph, max(model.ir_version, 4)
        self._opsets = {_domain(each.domain): each.version for each in model.opset_import}
        self._scope: MutableMapping[str, Any] = {}
        self._bound: Mapping[str, Any] = {}  # The attributes of the function that is being expanded.
        self._outer: list[Any] = []  # The nodes that enclose the present one.
        self._unrounded: dict[Node, Node] = {}
        self._weights: dict[int, tuple[Any, Node]] = {}

    def results(self, inputs: Mapping[str, Node]) -> list[Any]:
        self._scope = dict(inputs)
        return self._walk(self._graph, [each.name for each in self._graph.output])

    def subgraph(self, graph: Any, inputs: Sequence[Any]) -> list[Any]:
        own = {each.name: value for each, value in zip(graph.input, inputs, strict=False)}
        with self._inside(ChainMap(own, self._scope), self._opsets, self._bound):
            results = self._walk(graph, [each.name for each in graph.output])
        if any(each is _REFUSED for each in results):
            raise _FollowsRefusal
        return results

    @contextmanager
    def _inside(self, *context: Any) -> Iterator[None]:
        before = self._scope, self._opsets, self._bound
        self._scope, self._opsets, self._bound = context
        try:
            yield
        finally:
            self._scope, self._opsets, self._bound = before

    def _walk(self, graph: Any, outputs: Sequence[str]) -> list[Any]:
        self._scope.update((each.name, each) for each in getattr(graph, "initializer", ()))
        for node in _needed(graph.node, outputs):
            self._outer.append(node)
            try:
                results = self._translated(node)
            finally:
                self._outer.pop()
            for name, value in zip(node.output, results, strict=False):
                if name and not self._outer and isinstance(value, Node):
                    value = checkpoint(value, name)
                    self.named[name] = self._place(node), value
                self._scope[name] = value
        return [self._value(name) for name in outputs]

    def _place(self, node: Any) -> str:
        return f"{node.op_type} ({node.name or next(filter(None, node.output))!r})"

    def _value(self, name: str) -> Any:
        if name and name not in self._scope:
            raise InputError(f"The model reads {name!r}, which nothing in it gives. Check the file.")
        value = self._scope[name] if name else None
        if not isinstance(value, onnx.TensorProto):
            return value
        if id(value) not in self._weights:
            self._weights[id(value)] = value, self._tensors.node(value)
        return self._weights[id(value)][1]

    def _translated(self, node: Any) -> Sequence[Any]:
        """An operator inside a definition from ONNX itself is refused under the name of what it defines."""
        owner = next((each for each in self._outer if _full_name(each) not in CONVERTERS), node)
        self.faults.place = self._place(owner)
        try:
            inputs = [self._value(name) for name in node.input]
            while inputs and inputs[-1] is None:
                inputs.pop()
            results = self._converted(node, inputs)
            if any(node.output[len(results) :]):
                raise Unsupported(f"it has more than {len(results)} results")
            return results
        except InputError:
            raise
        except _FollowsRefusal:
            pass
        except Exception as error:
            self.refusals.add(_full_name(owner), owner.name or next(filter(None, owner.output)), error)
        return [_REFUSED] * len(node.output)

    def _converted(self, node: Any, inputs: list[Any]) -> Sequence[Any]:
        attributes = {}
        for each in node.attribute:
            if (given := self._bound.get(each.ref_attr_name) if each.ref_attr_name else each) is not None:
                attributes[each.name] = given
        opset = self._opsets.get(_domain(node.domain), 1)
        converter = CONVERTERS.get(_full_name(node))
        schema: Any = None if converter else self._schema(node, opset)
        if any(word in node.op_type for word in _RANDOM):
            raise Unsupported("its results are random, so they could not be checked")
        is_defined = schema and (schema.has_function or schema.has_context_dependent_function)
        if not (converter or is_defined):
            if schema and all(each is None or getattr(each, "is_constant", False) for each in inputs):
                return self._folded(node, inputs, attributes)
            raise Unsupported(
                "the shape of its result depends on data" if node.op_type in _SHAPED_BY_DATA else UNKNOWN
            )
        if any(each is _REFUSED for each in inputs):
            raise _FollowsRefusal
        if converter:
            return self._applied(converter, node, inputs, attributes, opset)
        defaults = {name: n.default_value for name, n in schema.attributes.items() if n.default_value.type}
        function = _definition(schema, opset, _with_attributes(node, attributes), inputs)
        return self._expanded(function, node, inputs, defaults | attributes)

    def _schema(self, node: Any, opset: int) -> Any:
        domain = _domain(node.domain)
        return (
            onnx.defs.get_schema(node.op_type, opset, domain)
            if onnx.defs.has(node.op_type, opset, domain)
            else None
        )

    def _expanded(
        self, function: Any, node: Any, inputs: list[Any], attributes: Mapping[str, Any]
    ) -> list[Any]:
        scope = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        opsets = self._opsets | {_domain(each.domain): each.version for each in function.opset_import}
        with self._inside(scope, opsets, attributes):
            return self._walk(
                function, [own and name for name, own in zip(function.output, node.output, strict=False)]
            )

    def _applied(
        self, converter: Converter, node: Any, inputs: list[Any], attributes: Mapping[str, Any], opset: int
    ) -> Sequence[Any]:
        count = max(n for n, name in enumerate(node.output, 1) if name)
        context = {"opset": opset, "outputs": count, "faults": self.faults, "translator": self}
        keywords = {name: each for name, each in context.items() if name in _keywords(converter)}
        keywords |= {name.lower(): self._attribute(each) for name, each in attributes.items()}
        keywords.pop("consumed_inputs", None)
        floats = [each.dtype for each in inputs if isinstance(each, Node) and each.is_float]
        is_wide = converter.computes or (
            node.op_type in _CARRIERS and any(each in self._unrounded for each in inputs)
        )
        if node.op_type in ("Cast", "CastLike") and inputs[0] in self._unrounded:
            converted = converter.function(*inputs, **keywords)
            return [
                converted if converted is inputs[0] else cast(self._unrounded[inputs[0]], converted.dtype)
            ]
        if is_wide:
            inputs = [self._wide(each, node.op_type in _CONTRACTIONS) for each in inputs]
        try:
            made = converter.function(*inputs, **keywords)
        except TypeError as error:
            if "unexpected keyword argument" not in str(error):
                raise
            raise Unsupported(f"it has the attribute {str(error).partition('argument ')[2]}") from None
        results = [made] if isinstance(made, Node) else list(made)
        if is_wide and floats and floats[0] in HALF_FLOATS:
            return [self._rounded(each, floats[0]) for each in results]
        return results

    def _wide(self, x: Any, is_read_through: bool) -> Any:
        """As in onnxruntime, a 16-bit value that was computed as a float32 is passed on as one."""
        if not isinstance(x, Node) or x.dtype not in HALF_FLOATS:
            return x
        return self._unrounded.get(x) or (widen if is_read_through and x.rank > 1 else cast)(x, "float32")

    def _rounded(self, x: Node, dtype: str) -> Node:
        if x.dtype != "float32":
            return x
        self._unrounded[rounded := cast(x, dtype)] = x
        return rounded

    def _attribute(self, attribute: Any) -> Any:
        def plain(value: Any) -> Any:
            if isinstance(value, onnx.TensorProto):
                return self._tensors.node(value)
            return value.decode() if isinstance(value, bytes) else value

        value = helper.get_attribute_value(attribute)
        return list(map(plain, value)) if isinstance(value, list) else plain(value)

    def _folded(self, node: Any, inputs: list[Any], attributes: Mapping[str, Any]) -> list[Node]:
        """An operator that we lack can still be computed now, on constants."""
        given = {name: each.data for name, each in zip(node.input, inputs, strict=False) if name}
        results = [helper.make_empty_tensor_value_info(name) for name in node.output]
        weights = [numpy_helper.from_array(array, name) for name, array in given.items()]
        graph = helper.make_graph([_with_attributes(node, attributes)], "one", [], results, weights)
        opsets = [helper.make_opsetid(*each) for each in self._opsets.items()]
        return list(
            map(
                constant,
                answers_of(helper.make_model(graph, opset_imports=opsets, ir_version=self._ir_version)),
            )
        )


def _with_attributes(node: Any, attributes: Mapping[str, Any]) -> Any:
    made = helper.make_node(node.op_type, node.input, node.output, domain=_domain(node.domain))
    for name, each in attributes.items():
        made.attribute.append(each)
        made.attribute[-1].name = name
    return made


def _definition(schema: Any, opset: int, node: Any, inputs: list[Any]) -> Any:
    """The function in which ONNX spells the operator out."""

    def kind(x: Any) -> Any:
        if not isinstance(x, Node):
            return onnx.TypeProto()
        shape = [each if isinstance(each, int) else str(each) for each in x.shape]
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(numpy_dtype(x.dtype)), shape)

    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    if schema.function_opset_versions:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    types = [
        kind(each).SerializeToString() for each in [*inputs, *[None] * len(node.input)][: len(node.input)]
    ]
    text = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    if not text:
        raise Unsupported("ONNX does not define it for these inputs")
    return onnx.FunctionProto.FromString(text)
