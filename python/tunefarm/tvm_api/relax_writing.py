"""Writes a `Graph` as a Relax module, with one TIR function for each group of nodes."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunefarm.checking.check import Array
from tunefarm.ir.graph import CONVOLUTIONS, Graph, Node
from tunefarm.tvm_api.functions import by_name
from tunefarm.tvm_api.modules import tvm

# isort: split
from tvm import relax, te  # After our own import of TVM, which is the quick one.


@dataclass(frozen=True)
class Group:
    """Nodes in order, of which only the last is used elsewhere. Inputs that are not `parameters` are numbers.

    Groups with one `name` compute the same. One with no name is a single node, left to TVM.
    """

    nodes: Sequence[Node]
    parameters: Sequence[Node] = ()
    name: str = ""


def write_module(graph: Graph, groups: Sequence[Group], original: Any) -> Any:
    """`original` has the TIR functions that the graph calls."""
    builder = relax.BlockBuilder(
        tvm.IRModule({original.get_global_var(name): f for name, f in by_name(original).items()})
    )
    values = {node: _variable(node.attrs["name"], node) for node in graph.inputs}
    functions: dict[str, Any] = {}

    def value(node: Node) -> Any:
        if node not in values:
            values[node] = as_constant(node.data)
        return values[node]

    def nested(nesting: Any) -> Any:
        if isinstance(nesting, int):
            return value(graph.outputs[nesting])
        return relax.Tuple([nested(each) for each in nesting])

    with builder.function("main", list(values.values())):
        with builder.dataflow():
            for group in groups:
                last = group.nodes[-1]
                if group.name:
                    if group.name not in functions:
                        functions[group.name] = builder.add_func(_function(group), group.name)
                    given = [value(each) for each in group.parameters]
                    call = relax.call_tir(functions[group.name], given, _type(last))
                else:
                    call = _call(builder, last, [value(each) for each in last.inputs])
                values[last] = builder.emit(call)
            result = builder.emit_output(nested(graph.nesting))
        builder.emit_func_output(result)
    return builder.get()


def as_constant(array: Array) -> Any:
    return relax.const(tvm.runtime.tensor(np.asarray(array, order="C")))


def evaluate(node: Node) -> Array | None:
    """A tensor operator on constants, by TVM. None where that cannot fold it."""
    builder = relax.BlockBuilder()
    with builder.function("main", []):
        with builder.dataflow():
            result = builder.emit_output(_call(builder, node, [as_constant(n.data) for n in node.inputs]))
        builder.emit_func_output(result)
    folded = relax.transform.CanonicalizeBindings()(relax.transform.FoldConstant()(builder.get()))[
        "main"
    ].body
    found = folded.blocks[-1].bindings[-1].value if folded.blocks else folded.body
    return found.value.numpy() if isinstance(found, tvm.ir.GenericConst) else None


def _type(node: Node) -> Any:
    return relax.TensorType(node.shape, node.dtype)


def _variable(name: str, node: Node) -> Any:
    return relax.Var(name, _type(node))


def _function(group: Group) -> Any:
    builder = relax.BlockBuilder()
    values = {node: _variable(f"p{n}", node) for n, node in enumerate(group.parameters)}
    with builder.function("group", list(values.values()), {"Primitive": True}, private=True):
        with builder.dataflow():
            for node in group.nodes:
                given = [values[each] if each in values else as_constant(each.data) for each in node.inputs]
                emit = builder.emit_output if node is group.nodes[-1] else builder.emit
                values[node] = emit(_call(builder, node, given))
        inner = builder.emit_func_output(values[group.nodes[-1]])
    outer = [_variable(f"p{n}", node) for n, node in enumerate(group.parameters)]
    with builder.function("main", outer):
        with builder.dataflow():
            result = builder.emit_output(inner(*outer))
        builder.emit_func_output(result)
    return relax.transform.FuseTIR()(relax.transform.LegalizeOps()(builder.get()))["group"]


def _call(builder: Any, node: Node, inputs: list[Any]) -> Any:
    attrs: Mapping[str, Any] = node.attrs
    if node.template is not None:
        return node.template.call(inputs)
    if node.op == "item":
        return relax.TupleGetItem(inputs[0], attrs["index"])
    if node.op == "widen":
        return relax.op.astype(inputs[0], node.dtype)
    if node.op == "extremes":
        return builder.call_te(_extremes, inputs[0])
    if node.op == "slice":
        return builder.call_te(_slice, inputs[0], attrs["starts"], node.shape)
    if node.op in CONVOLUTIONS | {"matmul", "quantize", "dequantize"}:
        attrs = {**attrs, "out_dtype": node.dtype}
    arguments = [inputs] if node.op in ("concat", "stack") else inputs
    return operator.attrgetter(node.op)(relax.op)(*arguments, **attrs)


def _extremes(x: Any) -> Any:
    axes = [te.reduce_axis((0, extent)) for extent in x.shape]
    both = te.comm_reducer(
        lambda a, b: (tvm.tirx.Min(a[0], b[0]), tvm.tirx.Max(a[1], b[1])),
        lambda one, other: (te.max_value(one), te.min_value(other)),
    )
    least, greatest = te.compute((), lambda: both((x(*axes), x(*axes)), axis=axes))
    return te.compute((2,), lambda n: tvm.tirx.Select(n == 0, least(), greatest()))


def _slice(x: Any, starts: Sequence[int], shape: Sequence[int]) -> Any:
    extents = [tvm.tirx.IntImm("int64", int(each)) for each in shape]
    return te.compute(extents, lambda *at: x(*map(operator.add, at, starts)))
