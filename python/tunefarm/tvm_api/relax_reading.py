"""Reads a Relax module into a `Graph`, and refuses control flow and shapes that depend on data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunefarm.ir import graph as ops
from tunefarm.ir.graph import Graph, Node
from tunefarm.tvm_api.compiler import plain, program_hash
from tunefarm.tvm_api.modules import tvm

# isort: split
from tvm import relax  # After our own import of TVM, which is the quick one.

_WINDOW = ("strides", "padding", "dilation")
_POOL = (*_WINDOW, "pool_size", "output_size", "ceil_mode", "count_include_pad", "layout", "out_layout")
_CONVOLUTION = (*_WINDOW, "groups", "data_layout", "kernel_layout", "out_layout")
# The operators that passes change, with the keywords that build them again.
_KEYWORDS: dict[str, Sequence[str]] = {
    **dict.fromkeys(ops.ARITHMETIC | {"matmul"}, ()),
    **dict.fromkeys(ops.REDUCTIONS, ("axis", "keepdims")),
    **dict.fromkeys(ops.SOFTMAXES | {"concat", "stack", "quantize", "dequantize"}, ("axis",)),
    **dict.fromkeys(ops.POOLS, _POOL),
    **dict.fromkeys(ops.CONVOLUTIONS, _CONVOLUTION),
    "take": ("axis", "mode"),
    "nn.pad": ("pad_width", "pad_mode", "pad_value"),
    "nn.prelu": ("axis",),
}
_RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten", "nn.batch_flatten")


class _NotUnderstood(Exception):
    pass


@dataclass(frozen=True)
class Template:
    """A call as it was read. `arguments` has None for each tensor, and lists for tuples."""

    identity: int
    parts: tuple[Any, ...] = field(compare=False)
    arguments: list[Any] = field(compare=False)

    def call(self, tensors: Sequence[Any]) -> Any:
        given = iter(tensors)

        def filled(argument: Any) -> Any:
            if isinstance(argument, list):
                return relax.Tuple([filled(each) for each in argument])
            return next(given) if argument is None else argument

        op, attrs, types = self.parts
        return relax.Call(op, [filled(each) for each in self.arguments], attrs, types)


def read_graph(module: Any) -> Graph | None:
    """Calls to the module's TIR functions stay as they are."""
    try:
        return _Reader().graph(relax.transform.DecomposeOpsForInference()(module)["main"])
    except _NotUnderstood:
        return None


def _whole(values: Any) -> tuple[int, ...]:
    if values is None or not all(isinstance(each, tvm.tirx.IntImm) for each in values):
        raise _NotUnderstood
    return tuple(map(int, values))


def _type_of(kind: Any) -> tuple[ops.Shape, str]:
    if isinstance(kind, relax.TupleType):
        return (), "tuple"
    if not isinstance(kind, relax.TensorType) or kind.dtype is None:
        raise _NotUnderstood
    return _whole(getattr(kind.shape, "values", None)), str(kind.dtype.dtype)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for each in value:
            yield from _leaves(each)
    else:
        yield value


def _mapped(value: Any, change: Any) -> Any:
    return [_mapped(each, change) for each in value] if isinstance(value, list) else change(value)


class _Reader:
    """A value is a Node, a list of values, or a Relax expression that is no tensor."""

    def __init__(self) -> None:
        self.values: dict[Any, Any] = {}

    def graph(self, function: Any) -> Graph:
        inputs = [Node("input", (), *_type_of(each.ty), {"name": str(each.name)}) for each in function.params]
        self.values.update(zip(function.params, inputs, strict=True))
        for binding in (each for block in function.body.blocks for each in block.bindings):
            if not isinstance(binding, relax.VarBinding):
                raise _NotUnderstood
            self.values[binding.var] = self.value(binding.value)
        result = self.value(function.body.body)
        outputs = list(_leaves(result))
        if not all(isinstance(each, Node) for each in outputs):
            raise _NotUnderstood
        places = iter(range(len(outputs)))
        return Graph(tuple(inputs), tuple(outputs), _mapped(result, lambda _: next(places)))

    def value(self, expression: Any) -> Any:
        if expression in self.values:
            return self.values[expression]
        if isinstance(expression, tvm.ir.GenericConst) and isinstance(expression.ty, relax.TensorType):
            return self.values.setdefault(expression, ops.constant(expression.value.numpy()))
        if isinstance(expression, relax.Tuple):
            return [self.value(each) for each in expression.fields]
        if isinstance(expression, relax.TupleGetItem):
            return self.value(expression.tuple_value)[expression.index]
        if isinstance(expression, relax.Call):
            return self.call(expression)
        if isinstance(expression, relax.If | relax.Function | relax.Var):
            raise _NotUnderstood
        return expression

    def call(self, call: Any) -> Any:
        if not isinstance(call.op, tvm.ir.Op) or not call.op.get_attr("FPurity"):
            raise _NotUnderstood
        op, arguments = str(call.op.name).removeprefix("relax."), [self.value(each) for each in call.args]
        if isinstance(call.ty, relax.ShapeType):
            return relax.ShapeExpr(_whole(call.ty.values))
        if op == "shape_to_tensor":
            return ops.constant(_whole(arguments[0].values), "int64")  # type: ignore[arg-type]
        node = self.node(op, call, arguments)
        if node.dtype != "tuple":
            return node
        return [Node("item", (node,), *_type_of(each), {"index": n}) for n, each in enumerate(call.ty.fields)]

    def node(self, op: str, call: Any, arguments: list[Any]) -> Node:
        shape, dtype = _type_of(call.ty)
        inputs = tuple(each for each in _leaves(arguments) if isinstance(each, Node))
        if op in _RESHAPES:
            return ops.reshape(inputs[0], shape)
        if op == "astype":
            return Node(op, inputs, shape, dtype, {"dtype": dtype})
        if op == "broadcast_to":
            return Node(op, inputs, shape, dtype, {"shape": shape})
        if op == "permute_dims":
            axes = plain(call.attrs.axes) or range(len(shape))[::-1]
            return ops.transpose(inputs[0], [axis % len(shape) for axis in axes])
        if op in _KEYWORDS and (len(inputs) == len(arguments) or op in ("concat", "stack")):
            names = [name for name in _KEYWORDS[op] if hasattr(call.attrs, name)]
            return Node(op, inputs, shape, dtype, {name: plain(getattr(call.attrs, name)) for name in names})
        others = _mapped(arguments, lambda each: None if isinstance(each, Node) else each)
        parts = (call.op, call.attrs, list(call.ty_args))
        # Every TIR function has the same hash, so its name tells them apart.
        callee = str(getattr(others[0], "name_hint", "")) if others else ""
        identity = program_hash([op, callee, *parts[1:], None if callee else others])
        attrs = {}
        if op == "split":
            attrs = {"axis": int(call.attrs.axis), "shapes": [_type_of(each)[0] for each in call.ty.fields]}
        return Node(op, inputs, shape, dtype, attrs, Template(identity, parts, others))
