"""Reads a Relax module into a `Graph`. An operator that the graph lacks is kept as a template, for TVM."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from tunefarm.checking.check import Array
from tunefarm.ir.graph import HALF_FLOATS, Graph, Node, Shape, Unsupported, cast, constant, reshape, where
from tunefarm.ir.operators.faults import Faults
from tunefarm.ir.sizes import Extent, Size, symbols
from tunefarm.support.errors import InputError
from tunefarm.tvm_api.compiler import plain, program_hash
from tunefarm.tvm_api.functions import by_name, nodes
from tunefarm.tvm_api.modules import tvm
from tunefarm.tvm_api.relax_operators import COMPUTING, MOVING, Call
from tunefarm.tvm_api.sizes import from_tir, with_sizes

# isort: split
from tvm import relax  # After our own import of TVM, which is the quick one.

_TRUSTS_INDICES = ("nn.nll_loss", "reverse_sequence")


@dataclass(frozen=True)
class Template:
    """A call as it was read, and which of its results is wanted. `arguments` has a Node for each tensor."""

    identity: int
    item: int | None
    call: Any = field(compare=False)
    arguments: list[Any] = field(compare=False)
    module: Any = field(compare=False)

    def function(self, node: Node, parameters: Sequence[Node]) -> Any:
        """The PrimFunc that TVM makes of the call."""
        types = [each.ty for each in _leaves(_fields(self.call.args))]
        kinds = [
            kind for kind, each in zip(types, _leaves(self.arguments), strict=True) if isinstance(each, Node)
        ]
        variables = {each: relax.Var("p", kinds[node.inputs.index(each)]) for each in parameters}
        own = iter(node.inputs)
        given = _mapped(self.arguments, lambda each: variables[next(own)] if isinstance(each, Node) else each)
        if node.op == "call_tir" and self.item is None and tuple(parameters) == node.inputs:
            function = self.module[self.call.args[0]]
        else:
            function = self._fused(
                list(variables.values()), [relax.Tuple(n) if isinstance(n, list) else n for n in given]
            )
        return with_sizes(function, symbols(*(n for each in (node, *parameters) for n in each.shape)))

    def _fused(self, variables: list[Any], arguments: list[Any]) -> Any:
        functions = {self.module.get_global_var(name): each for name, each in by_name(self.module).items()}
        builder = relax.BlockBuilder(tvm.IRModule(functions))
        with builder.function("group", variables, {"Primitive": True}, private=True):
            with builder.dataflow():
                value = builder.emit(relax.Call(self.call.op, arguments, self.call.attrs, self.call.ty_args))
                result = builder.emit_output(
                    value if self.item is None else relax.TupleGetItem(value, self.item)
                )
            inner = builder.emit_func_output(result)
        outer = [relax.Var("p", each.ty) for each in variables]
        with builder.function("main", outer):
            builder.emit_func_output(builder.emit(inner(*outer)))
        return relax.transform.FuseTIR()(relax.transform.LegalizeOps()(builder.get()))["group"]


def dynamic_dimensions(module: Any) -> set[str]:
    functions = {str(name.name_hint): function for name, function in module.functions_items()}
    if not isinstance(main := functions.get("main"), relax.Function):
        raise InputError("The module has no Relax function named main. Tune a PrimFunc with tune().")
    extents = [extent for each in main.params for extent in _extents(each.ty) or ()]
    return {str(each.name) for extent in extents for each in nodes(extent, tvm.tirx.Var)}


def read_graph(module: Any, sizes: Mapping[str, Extent]) -> Graph:
    if fixed := {
        name: tvm.tirx.IntImm("int64", int(n)) for name, n in sizes.items() if not isinstance(n, Size)
    }:
        module = relax.transform.BindSymbolicVars(fixed, "main")(module)
    module = relax.transform.DecomposeOpsForInference()(module)
    reader, main = _Reader(module, sizes), module["main"]
    try:
        inputs = [
            Node("input", (), *reader.type_of(each.ty), {"name": str(each.name)}) for each in main.params
        ]
        result = reader.function(main, inputs)
        if not all(isinstance(each, Node) for each in _leaves(result)):
            raise Unsupported("it returns what is no tensor")
    except Unsupported as error:
        raise InputError(f"The module is not supported. {reader.faults.place or 'main'}: {error}.") from None
    outputs = list(_leaves(result))
    places = iter(range(len(outputs)))
    return reader.faults.graph(inputs, outputs, _mapped(result, lambda _: next(places)))


def in_plain_loops(module: Any) -> Callable[..., list[Array]]:
    """The module as TVM itself runs it on this machine, as a function of arrays."""

    @cache
    def main() -> Any:
        lowered = relax.transform.DecomposeOpsForInference()(module)
        with tvm.target.Target("llvm"):
            lowered = relax.transform.LegalizeOps()(relax.backend.DispatchSortScan()(lowered))
        return relax.VirtualMachine(relax.build(lowered, "llvm"), tvm.cpu())["main"]

    def arrays_of(returned: Any) -> list[Array]:
        if hasattr(returned, "numpy"):
            return [returned.numpy()]
        return [array for each in returned for array in arrays_of(each)]

    return lambda *arrays: arrays_of(main()(*(tvm.runtime.tensor(np.asarray(each)) for each in arrays)))


def _extents(kind: Any) -> list[Any] | None:
    extents = getattr(getattr(kind, "shape", None), "values", None)
    return None if extents is None else list(extents)


def _fields(arguments: Any) -> list[Any]:
    return [_fields(each.fields) if isinstance(each, relax.Tuple) else each for each in arguments]


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for each in value:
            yield from _leaves(each)
    else:
        yield value


def _mapped(value: Any, change: Any) -> Any:
    return [_mapped(each, change) for each in value] if isinstance(value, list) else change(value)


def _in_float32(value: Any) -> Any:
    return cast(value, "float32") if isinstance(value, Node) and value.dtype in HALF_FLOATS else value


class _Reader:
    """A value is a Node, a list of values, or a Relax expression that is no tensor."""

    def __init__(self, module: Any, sizes: Mapping[str, Extent]) -> None:
        self.module, self.sizes, self.faults = module, sizes, Faults()
        self.values: dict[Any, Any] = {}

    def shape_of(self, extents: Any) -> Shape:
        with contextlib.suppress(ValueError, TypeError):
            return tuple(from_tir(each, self.sizes) for each in extents)
        raise Unsupported("it has a shape that depends on data")

    def type_of(self, kind: Any) -> tuple[Shape, str]:
        if not isinstance(kind, relax.TensorType) or kind.dtype is None:
            raise Unsupported("it takes or gives what is no tensor of a known type")
        return self.shape_of(_extents(kind)), str(kind.dtype.dtype)

    def function(self, function: Any, arguments: Sequence[Any]) -> Any:
        self.values.update(zip(function.params, arguments, strict=True))
        return self.value(function.body)

    def value(self, expression: Any) -> Any:
        if expression in self.values:
            return self.values[expression]
        if isinstance(expression, relax.SeqExpr):
            for binding in (each for block in expression.blocks for each in block.bindings):
                self.values[binding.var] = self.value(binding.value)
            return self.value(expression.body)
        if isinstance(expression, tvm.ir.GenericConst) and isinstance(expression.ty, relax.TensorType):
            return self.values.setdefault(expression, constant(expression.value.numpy()))
        if isinstance(expression, relax.Tuple):
            return [self.value(each) for each in expression.fields]
        if isinstance(expression, relax.TupleGetItem):
            return self.value(expression.tuple_value)[expression.index]
        if isinstance(expression, relax.If):
            return self.branches(expression)
        return self.call(expression) if isinstance(expression, relax.Call) else expression

    def branches(self, expression: Any) -> Any:
        """Both are computed."""
        if not isinstance(condition := self.value(expression.cond), Node):
            raise Unsupported("it branches on what is no tensor")
        condition, sides = reshape(cast(condition, "bool"), ()), []
        for is_taken, branch in ((condition, expression.true_branch), (~condition, expression.false_branch)):
            with self.faults.only_if(is_taken):
                sides.append(self.value(branch))
        others = _leaves(sides[1])
        return _mapped(sides[0], lambda each: where(condition, each, next(others)))

    def call(self, call: Any) -> Any:
        arguments = [self.value(each) for each in call.args]
        if isinstance(call.op, tvm.ir.GlobalVar) and isinstance(self.module[call.op], relax.Function):
            return self.function(self.module[call.op], arguments)
        self.faults.place = op = str(getattr(call.op, "name", "a call")).removeprefix("relax.")
        if not isinstance(call.op, tvm.ir.Op) or not call.op.get_attr("FPurity"):
            raise Unsupported("it calls out of the module, or has effects")
        if isinstance(call.ty, relax.ShapeType):
            self.shape_of(call.ty.values)
            return relax.ShapeExpr(call.ty.values)
        if op == "shape_to_tensor":
            return constant(self.shape_of(arguments[0].values), "int64")
        is_tuple = isinstance(call.ty, relax.TupleType)
        types = [self.type_of(each) for each in (call.ty.fields if is_tuple else [call.ty])]
        results = self.converted(op, call, arguments, types) or self.templates(op, call, arguments, types)
        return results if is_tuple else results[0]

    def converted(
        self, op: str, call: Any, arguments: list[Any], types: list[tuple[Shape, str]]
    ) -> list[Node]:
        if op in COMPUTING:
            arguments = _mapped(arguments, _in_float32)
        if (function := COMPUTING.get(op) or MOVING.get(op)) is None:
            return []
        made = function(Call(lambda name: plain(getattr(call.attrs, name)), types, self.faults), *arguments)
        results = [] if made is None else [made] if isinstance(made, Node) else made
        return [
            cast(reshape(each, shape), dtype) for each, (shape, dtype) in zip(results, types, strict=False)
        ]

    def templates(
        self, op: str, call: Any, arguments: list[Any], types: list[tuple[Shape, str]]
    ) -> list[Node]:
        if op != "call_tir" and call.op.get_attr("FLegalize") is None:
            raise Unsupported("TVM makes no kernel for it")
        if op in _TRUSTS_INDICES or (op == "take" and call.attrs.mode == "fast"):
            raise Unsupported("TVM's kernel for it does not check its indices")
        inputs = tuple(each for each in _leaves(arguments) if isinstance(each, Node))
        others = _mapped(arguments, lambda each: None if isinstance(each, Node) else each)
        # Every TIR function has the same hash, so its name tells them apart.
        callee = str(getattr(others[0], "name_hint", "")) if others else ""
        identity = program_hash([op, callee, call.attrs, list(call.ty_args), None if callee else others])
        items = range(len(types)) if isinstance(call.ty, relax.TupleType) else [None]
        name = op if op == "call_tir" else f"relax.{op}"
        return [
            Node(name, inputs, *kind, template=Template(identity, item, call, arguments, self.module))
            for item, kind in zip(items, types, strict=True)
        ]
