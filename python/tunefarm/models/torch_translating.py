"""Walks the graph of an exported PyTorch program, and turns each ATen operator into nodes of ours."""

import contextlib
import inspect
import math
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce
from typing import Any

import torch

from tunefarm.ir.graph import HALF_FLOATS, Node, Unsupported, cast, constant, reshape, where, widen
from tunefarm.ir.operators.faults import Faults
from tunefarm.ir.sizes import Extent, Size, larger, smaller
from tunefarm.models.refusals import UNKNOWN, Refusals
from tunefarm.models.sources import as_numpy
from tunefarm.models.torch_operators.computing import COMPUTING, CONTRACTIONS
from tunefarm.models.torch_operators.moving import MOVING
from tunefarm.models.torch_operators.pointwise import COMPARISONS, POINTWISE
from tunefarm.support.errors import InputError

_REFUSED = object()  # Stands for the results of a refused operator, and for all that follows from them.
_TYPES = [
    "bool",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "int8",
    "int16",
    "int32",
    "int64",
    "bfloat16",
    "float16",
    "float32",
    "float64",
]
_FORMULAS: dict[str, Callable[[Extent, Extent], Extent]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Max": larger,
    "Min": smaller,
}
_SPECIAL = ("cond", "_assert_async", "_local_scalar_dense")
# These say where and how a tensor is stored, or repeat what the type of the result says.
_IGNORED = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit")


def _name(target: Any) -> str:
    return str(getattr(getattr(target, "overloadpacket", target), "__name__", target))


def _is_known(target: Any) -> bool:
    is_foreign = getattr(target, "namespace", "aten") not in ("aten", "prims", "higher_order")
    return not is_foreign and any(_name(target) in each for each in (POINTWISE, COMPUTING, MOVING, _SPECIAL))


def _is_operator(target: Any) -> bool:
    """The others are Python's functions on tuples and sizes."""
    return isinstance(target, torch._ops.OperatorBase) and not _name(target).startswith("sym_")


def decomposed(program: Any) -> Any:
    """In the operators that we know, as far as PyTorch can spell the others in them."""
    usual = torch.export.default_decompositions().materialize()
    table = {op: rule for op, rule in usual.items() if not _is_known(op)}
    with warnings.catch_warnings(action="ignore"), torch.backends.mkldnn.flags(enabled=False):
        try:
            program = program.run_decompositions(table)
        except Exception as error:
            raise InputError(f"PyTorch cannot decompose the program: {str(error).strip()[:500]}") from None
        left = {node.target for node in program.graph.nodes if _is_operator(node.target)}
        unknown = (op for op in left if not (_is_known(op) or _is_inert(op) or _is_random(op)))
        if more := {op: rule for op in unknown if (rule := torch._decomp.decomposition_table.get(op))}:
            with contextlib.suppress(Exception):  # They are then refused by name.
                program = program.run_decompositions(table | more)
    return program


def _is_inert(target: Any) -> bool:
    """An assertion about sizes or types. One about a tensor's values is kept."""
    return _name(target).startswith(("_assert", "sym_constrain")) and _name(target) not in _SPECIAL


def _is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def dtype_of(value: Any) -> str:
    if (name := str(getattr(value, "dtype", value)).removeprefix("torch.")) not in _TYPES:
        raise Unsupported(f"it has the type {name}")
    return name


def extent_of(value: Any, sizes: Mapping[str, Extent]) -> Extent:
    """Of an int, a SymInt or its formula."""
    formula = value.node.expr if isinstance(value, torch.SymInt) else value
    if isinstance(formula, int) or formula.is_Integer:
        return int(formula)
    if formula.is_Symbol and str(formula) in sizes:
        return sizes[str(formula)]
    if formula.is_Pow and formula.exp.is_Integer and formula.exp > 0:
        return math.prod([extent_of(formula.base, sizes)] * int(formula.exp))
    if (function := _FORMULAS.get(type(formula).__name__)) is not None:
        return reduce(function, (extent_of(each, sizes) for each in formula.args))
    if not all(str(each) in sizes for each in formula.free_symbols):
        raise Unsupported("the shape of its result depends on data")
    values = {each: sizes[str(each)] for each in formula.free_symbols}
    if any(isinstance(each, Size) for each in values.values()):
        raise Unsupported(f"it has the extent {formula}, which needs one size and not a range")
    return int(formula.subs(values))


@cache
def _keywords(function: Callable[..., Any]) -> set[str]:
    return {
        name
        for name, each in inspect.signature(function).parameters.items()
        if each.kind == each.KEYWORD_ONLY
    }


class Translator:
    """`named` has each tensor of the main graph, with a description of the operator that gives it."""

    def __init__(self, sizes: Mapping[str, Extent]) -> None:
        self.faults, self.refusals = Faults(), Refusals()
        self.named: dict[str, tuple[str, Node]] = {}
        self._sizes = sizes

    def results(self, module: Any, operands: Sequence[Any], *, is_main: bool = True) -> list[Any]:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function" and not _is_inert(node.target):
                values[node] = self._translated(node, values)
                if (
                    is_main
                    and isinstance(values[node], Node)
                    and isinstance(node.meta.get("val"), torch.Tensor)
                ):
                    source = node.args[0] if node.target is operator.getitem else node
                    self.named[node.name] = f"{source.target} ({source.name!r})", values[node]
        return list(torch.fx.node.map_arg(module.graph.output_node().args[0], values.__getitem__))

    def _translated(self, node: Any, values: Mapping[Any, Any]) -> Any:
        self.faults.place = f"{node.target} ({node.name!r})"
        try:
            if _is_operator(node.target):
                self._require_known(node, [values[each] for each in node.all_input_nodes])
            if any(values[each] is _REFUSED for each in node.all_input_nodes):
                return _REFUSED
            arguments, keywords = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if not _is_operator(node.target):
                return self._scalar(node, arguments)
            if not _is_known(node.target):
                return _folded(node.target, arguments, keywords)
            match _name(node.target):
                case "cond":
                    return self._branched(*arguments)
                case "_assert_async":
                    return self.faults.forbid(~cast(arguments[0], "bool"), "a value that the model rules out")
                case "_local_scalar_dense":  # A Python number that depends on data stays a tensor.
                    return cast(reshape(arguments[0], ()), "float64" if arguments[0].is_float else "int64")
            return self._converted(node, arguments, keywords)
        except Exception as error:
            origin = node.meta.get("custom", {}).get("origin", node.name)  # In a graph from torch.compile.
            self.refusals.add(str(node.target), origin, error)
            return _REFUSED

    def _require_known(self, node: Any, operands: Sequence[Any]) -> None:
        results = [
            n for n in torch.utils._pytree.tree_leaves(node.meta.get("val")) if isinstance(n, torch.Tensor)
        ]
        extents = [n.node.expr for each in results for n in each.shape if isinstance(n, torch.SymInt)]
        if any(str(each) not in self._sizes for extent in extents for each in extent.free_symbols):
            raise Unsupported("the shape of its result depends on data")
        if not _is_known(node.target) and _is_random(node.target):
            raise Unsupported("its results are random, so they could not be checked")
        if not (_is_known(node.target) or all(getattr(each, "is_constant", False) for each in operands)):
            raise Unsupported(UNKNOWN)

    def _scalar(self, node: Any, arguments: Sequence[Any]) -> Any:
        """An item of a tuple, or arithmetic on sizes and numbers."""
        value, name = node.meta.get("val"), _name(node.target)
        if node.target is operator.getitem:
            if arguments[1] >= len(arguments[0]):
                raise Unsupported("it is a result that only training needs")
            return arguments[0][arguments[1]]
        if isinstance(value, torch.SymBool | bool):
            return None  # Only assertions read it.
        is_whole = isinstance(value, torch.SymInt | int)
        if is_whole and (
            isinstance(value, int) or {*map(str, value.node.expr.free_symbols)} <= {*self._sizes}
        ):
            return extent_of(value, self._sizes)
        if not any(isinstance(each, Size | Node) for each in arguments):
            return node.target(*arguments)
        operands = [_typed(each, "int64" if is_whole else "float64") for each in arguments]
        function = POINTWISE.get({"truediv": "div", "mod": "remainder", "_sym_sqrt": "sqrt"}.get(name, name))
        if name == "sym_float":
            return operands[0]
        if function is None:
            raise Unsupported(UNKNOWN)
        return function(*operands, **{"faults": self.faults} if "faults" in _keywords(function) else {})

    def _branched(self, condition: Node, then: Any, otherwise: Any, operands: Sequence[Any]) -> Any:
        """Both branches are computed."""
        condition, sides = reshape(cast(condition, "bool"), ()), []
        for is_taken, branch in ((condition, then), (~condition, otherwise)):
            with self.faults.only_if(is_taken):
                sides.append(self.results(branch, operands, is_main=False))
        if any(each is _REFUSED for side in sides for each in side):
            return _REFUSED
        return [where(condition, a, b) for a, b in zip(*sides, strict=True)]

    def _converted(self, node: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Operands take the type that PyTorch computes in, and each result that which it gives."""
        name, value = _name(node.target), node.meta["val"]
        wanted = list(value) if isinstance(value, list | tuple) else [value]
        function = POINTWISE.get(name) or COMPUTING.get(name) or MOVING[name]
        dtype = dtype_of(wanted[0]) if wanted else ""
        if name in COMPARISONS:
            dtype = dtype_of(torch.result_type(*(_meta(each) for each in node.args[:2])))
        dtype = "float32" if dtype in HALF_FLOATS and name not in MOVING else dtype
        keywords = {key: each for key, each in keywords.items() if key not in _IGNORED}
        if name in POINTWISE:
            arguments = [
                each if n == 0 and name == "where" else _typed(each, dtype)
                for n, each in enumerate(arguments)
            ]
        elif name in COMPUTING:
            change = widen if name in CONTRACTIONS else cast
            arguments = [
                change(each, "float32") if isinstance(each, Node) and each.dtype in HALF_FLOATS else each
                for each in arguments
            ]
        own = _keywords(function)
        context: dict[str, Any] = {"faults": self.faults, "dtype": dtype, "source": node}
        if "shape" in own:
            context["shape"] = tuple(extent_of(each, self._sizes) for each in wanted[0].shape)
        made = function(*arguments, **keywords, **{key: each for key, each in context.items() if key in own})
        results = [
            cast(each, dtype_of(like))
            for each, like in zip([made] if isinstance(made, Node) else made, wanted, strict=False)
        ]
        return results if isinstance(value, list | tuple) else results[0]


def _folded(target: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """An operator that we lack can still be computed now, on constants."""
    tree_map_only = torch.utils._pytree.tree_map_only
    arguments, keywords = tree_map_only(
        Node, lambda x: torch.tensor(x.data), (list(arguments), dict(keywords))
    )
    return tree_map_only(
        torch.Tensor, lambda x: constant(as_numpy(x), dtype_of(x)), target(*arguments, **keywords)
    )


def _meta(argument: Any) -> Any:
    value = argument.meta["val"] if isinstance(argument, torch.fx.Node) else argument
    return 1 if isinstance(value, torch.SymInt) else 1.0 if isinstance(value, torch.SymFloat) else value


def _typed(operand: Any, dtype: str) -> Any:
    if isinstance(operand, Node):
        return cast(operand, dtype)
    return constant(operand, dtype) if isinstance(operand, int | float | Size) else operand
