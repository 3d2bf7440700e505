"""Computes at compile time whatever does not depend on the inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tunefarm.ir.graph import Node, cast, constant, reshape, transpose
from tunefarm.tvm_api.relax_writing import evaluate

# TVM compiles each operator that it folds, which takes far longer.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "maximum", "minimum", "sqrt")},
    **{name: getattr(np, name) for name in ("negative", "less", "greater", "equal", "where", "round")},
}


def folded(node: Node) -> Node:
    if node.op == "reshape":
        return reshape(node.inputs[0], node.shape)
    if node.op == "permute_dims":
        return transpose(node.inputs[0], node.attrs["axes"])
    if node.op == "astype":
        return cast(node.inputs[0], node.dtype)
    if node.size == 0 and node.dtype != "tuple":
        return constant(np.zeros(node.shape), node.dtype)
    if node.op in ("widen", "call_tir") or node.dtype == "tuple":
        return node
    if not all(each.is_constant for each in node.inputs):
        return node
    with np.errstate(all="ignore"):
        value = _value(node, [each.data for each in node.inputs])
    return node if value is None else constant(value, node.dtype)


def _value(node: Node, arrays: list[Any]) -> Any:
    if node.op in _IN_NUMPY and (node.template is None or len(arrays) == len(node.template.arguments)):
        return _IN_NUMPY[node.op](*arrays)
    if node.op == "divide" and "float" in node.dtype and node.template is None:
        return np.divide(*arrays)
    if node.op == "broadcast_to":
        return np.broadcast_to(arrays[0], node.shape)
    if node.op == "take" and node.template is None:
        return np.take(
            arrays[0],
            arrays[1],
            axis=node.attrs["axis"],
            mode="clip" if node.attrs["mode"] == "clip" else "wrap",
        )
    return evaluate(node)
