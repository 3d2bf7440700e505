"""Splits a graph from TorchDynamo into runs of operators that we compile, and those left to PyTorch."""

import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from tunefarm.support.errors import unknown_name
from tunefarm.torch_backend.libraries import OPTIONS
from tunefarm.torch_backend.subgraphs import Subgraph, storage_of, value_of

_KNOWN_MODULES = ("torch", "_operator", "math", "builtins")
_IN_PLACE = (
    "setitem",
    *(f"i{name}" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")),
)


def compile_graph(
    module: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """The entry point.

    A library is built at the first call that needs it. `mode` is Inductor's, and ignored.
    """
    for name in options or ():
        if name not in OPTIONS:
            raise unknown_name("option", name, OPTIONS)
    nodes = list(module.graph.nodes)
    results = map(value_of, module.graph.output_node().all_input_nodes)
    if (
        any(getattr(each, "requires_grad", False) for each in results)
        or torch.is_autocast_enabled("cpu")
        or any("autocast" in str(each.target) for each in nodes if each.op == "call_function")
    ):
        return module.forward  # type: ignore[no-any-return]
    weights = {each.name for each in nodes if each.op == "placeholder" and _is_weight(each)}
    return _split(module, (), weights, dict(options or {}))


def _is_weight(node: Any) -> bool:
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(value := value_of(node), torch.Tensor) and bool(
        is_static or isinstance(value, torch.nn.Parameter)
    )


def _split(
    module: Any, refused: Collection[str], weights: set[str], options: dict[str, Any]
) -> Callable[..., Any]:
    """A subgraph that turns out to hold operators that we refuse is split again."""
    given = module.graph.find_nodes(op="placeholder")
    inputs = {storage_of(each) for each in given}
    written = {storage_of(each.args[0]) for each in module.graph.nodes if _writes(each)} & inputs - {None}
    weights = weights - {each.name for each in given if storage_of(each) in written}
    # Dynamo passes a Python float that may change as a tensor. These are read first, and split nothing.
    floats = [
        each
        for node in given
        if storage_of(node) not in written
        for each in node.users
        if each.target == "item"
    ]
    calls = [
        each for each in module.graph.nodes if each.op not in ("placeholder", "output") and each not in floats
    ]
    staying: set[Any] = set()
    for node in calls:
        is_item = (
            node.target is operator.getitem and node.args[0] in staying and storage_of(node.args[0]) is None
        )
        writes_input = _writes(node) and storage_of(node.args[0]) in written
        if node.name in refused or is_item or writes_input or not _is_plain(node):
            staying.add(node)

    graph, values = torch.fx.Graph(), dict[Any, Any]()
    runs = [(stays, list(run)) for stays, run in itertools.groupby(calls, staying.__contains__)]
    for stays, run in [(True, [*given, *floats]), *runs, (True, [module.graph.output_node()])]:
        if stays or not any(storage_of(each) for each in run):
            values.update((each, graph.node_copy(each, values.__getitem__)) for each in run)
            continue
        own, taken, made = _extracted(module, run)
        subgraph = Subgraph(
            own, weights, options, lambda inner, names: _split(inner, names, weights, options)
        )
        call = graph.call_function(_as_function(subgraph), tuple(values[each] for each in taken))
        values.update(
            (each, graph.call_function(operator.getitem, (call, at))) for at, each in enumerate(made)
        )
    return torch.fx.GraphModule(module, graph).forward  # type: ignore[no-any-return]


def _as_function(subgraph: Subgraph) -> Callable[..., Any]:
    """FX needs a name to call it by."""

    def compiled(*arguments: Any) -> Any:
        return subgraph(*arguments)

    return compiled


def _extracted(module: Any, run: list[Any]) -> tuple[Any, list[Any], list[Any]]:
    """The nodes as a module, those that it takes, and those that it returns."""
    inside, graph, values = set(run), torch.fx.Graph(), {}
    taken = list(dict.fromkeys(each for node in run for each in node.all_input_nodes if each not in inside))
    made = [node for node in run if not inside.issuperset(node.users)]
    for node in taken:
        values[node] = graph.placeholder(node.name)
        values[node].meta["example_value"] = value_of(node)
    for node in run:
        values[node] = graph.node_copy(node, values.__getitem__)
    graph.output(tuple(values[each] for each in made))
    return torch.fx.GraphModule(module, graph), taken, made


def _writes(node: Any) -> bool:
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    is_in_place = (
        name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")) or node.kwargs.get("inplace")
    )
    return bool(is_in_place and node.args and isinstance(node.args[0], torch.fx.Node))


def _is_plain(node: Any) -> bool:
    """Whether its text says all that it does, as the cache assumes, and it is about ordinary tensors on the
    CPU.
    """
    values = [each for each in map(value_of, (node, *node.all_input_nodes)) if isinstance(each, torch.Tensor)]
    if any(each.device.type != "cpu" or each.layout != torch.strided or each.is_complex() for each in values):
        return False
    if any(type(each).__name__ != "FakeTensor" for each in values):  # A subclass, with its own behaviour.
        return False
    if node.op != "call_function":
        return bool(node.op == "call_method")
    home = getattr(node.target, "__module__", None) or "torch"
    is_foreign = home.startswith("torch._ops.") and home not in ("torch._ops.aten", "torch._ops.prims")
    sets_state = (
        not values
        and value_of(node) is None
        and home.startswith("torch._C")
        and "log" not in str(node.target)
    )
    return home.partition(".")[0] in _KNOWN_MODULES and not is_foreign and not sets_state
