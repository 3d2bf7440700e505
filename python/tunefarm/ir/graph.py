"""A model as plain data: a graph of operators on tensors of fixed shape. Nothing here loads TVM."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tunefarm.checking.check import Array, numpy_dtype

Shape = tuple[int, ...]

ARITHMETIC = frozenset(("add", "subtract", "multiply", "divide", "maximum", "minimum", "power"))
ELEMENTWISE = ARITHMETIC | {
    *("abs", "negative", "sign", "square", "sqrt", "rsqrt", "exp", "log", "erf", "sigmoid", "tanh"),
    *("sin", "cos", "tan", "sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh"),
    *("floor", "ceil", "round", "trunc", "clip", "floor_divide", "floor_mod", "mod", "astype", "where"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isnan", "isinf", "isfinite"),
    *("logical_and", "logical_or", "logical_xor", "logical_not", "left_shift", "right_shift"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"),
    *("nn.relu", "nn.leakyrelu", "nn.gelu", "nn.gelu_tanh", "nn.silu", "nn.selu", "nn.softplus"),
}
REDUCTIONS = frozenset(("sum", "mean", "max", "min", "prod", "variance"))
SOFTMAXES = frozenset(("nn.softmax", "nn.log_softmax"))
POOLS = frozenset(f"nn.{kind}_pool{n}d" for kind in ("max", "avg", "adaptive_avg") for n in (1, 2, 3))
CONVOLUTIONS = frozenset(f"nn.conv{n}d" for n in (1, 2, 3))
CONTRACTIONS = CONVOLUTIONS | {"matmul", "nn.conv1d_transpose", "nn.conv2d_transpose", "einsum"}


@dataclass(frozen=True, eq=False)
class Node:
    """`op` is a Relax operator's name, or "input", "constant", "item" (of a tuple), or one of our own.

    "widen" casts 8-bit integers to int32 inside a contraction, "extremes" gives [least, greatest], and
    "slice" takes a block from `starts`.
    `attrs` are the operator's keywords. With a `template`, the node is built as it was read instead.
    A tuple has the dtype "tuple".
    """

    op: str
    inputs: tuple["Node", ...] = field(repr=False)
    shape: Shape
    dtype: str
    attrs: Mapping[str, Any] = field(default_factory=dict)
    template: Any = field(default=None, repr=False)
    data: Any = field(default=None, repr=False)  # A constant's array.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def operation(self) -> tuple[Any, ...]:
        """Equal for nodes that compute the same from the same inputs."""
        return self.op, self.shape, self.dtype, repr(sorted(self.attrs.items())), self.template

    def on(self, *inputs: "Node", shape: Sequence[int] | None = None, **attrs: Any) -> "Node":
        """The same operator on other inputs."""
        shape = self.shape if shape is None else tuple(shape)
        return replace(self, inputs=inputs, shape=shape, attrs={**self.attrs, **attrs})


@dataclass(frozen=True)
class Graph:
    """`nesting` is the result, with each tensor given as its place in `outputs`."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    nesting: Any = 0

    def nodes(self) -> list[Node]:
        """Each that an output needs, after its own inputs."""
        return in_order(self.outputs)

    def users(self) -> dict[Node, list[Node | None]]:
        """None stands for the caller, who uses the outputs."""
        found: dict[Node, list[Node | None]] = defaultdict(list)
        for node in self.nodes():
            for each in dict.fromkeys(node.inputs):
                found[each].append(node)
        for each in self.outputs:
            found[each].append(None)
        return found

    def rewritten(self, rule: Callable[[Node], Node]) -> "Graph":
        """Gives `rule` each node on its rewritten inputs. Nodes that come out equal become one."""
        done: dict[Node, Node] = {}
        known: dict[Any, Node] = {}
        for node in self.nodes():
            if node.op in ("input", "constant"):
                done[node] = node
                continue
            new = node.on(*(done[each] for each in node.inputs))
            key = new.operation, tuple(map(_identity, new.inputs))
            if key not in known:
                known[key] = rule(new)
            done[node] = known[key]
        return replace(self, outputs=tuple(done[each] for each in self.outputs))


def _identity(node: Node) -> Any:
    return (node.dtype, node.shape, node.data.tobytes()) if node.is_constant and node.size <= 8 else node


def in_order(roots: Iterable[Node]) -> list[Node]:
    done: dict[Node, None] = {}
    waiting = list(roots)[::-1]
    while waiting:
        if missing := [each for each in waiting[-1].inputs if each not in done]:
            waiting += reversed(missing)
        else:
            done[waiting.pop()] = None
    return list(done)


def constant(values: Array | float, dtype: str | None = None) -> Node:
    data = np.asarray(values, numpy_dtype(dtype) if dtype else None)
    return Node("constant", (), data.shape, data.dtype.name, data=data)


def elementwise(op: str, *operands: Node | float) -> Node:
    """A number takes the type of the nodes beside it."""
    dtype = next(each.dtype for each in operands if isinstance(each, Node))
    inputs = tuple(each if isinstance(each, Node) else constant(each, dtype) for each in operands)
    return Node(op, inputs, np.broadcast_shapes(*(each.shape for each in inputs)), dtype)


def cast(node: Node, dtype: str) -> Node:
    if node.dtype == dtype:
        return node
    if node.is_constant:
        return constant(node.data.astype(numpy_dtype(dtype)))
    return Node("astype", (node,), node.shape, dtype, {"dtype": dtype})


def reshape(node: Node, shape: Sequence[int]) -> Node:
    source = node.inputs[0] if node.op == "reshape" else node
    if source.shape == tuple(shape):
        return source
    if source.is_constant:
        return constant(source.data.reshape(shape))
    return Node("reshape", (source,), tuple(shape), node.dtype, {"shape": tuple(shape)})


def transpose(node: Node, axes: Sequence[int]) -> Node:
    """One that moves no element is a reshape."""
    if node.op == "permute_dims":
        return transpose(node.inputs[0], [node.attrs["axes"][axis] for axis in axes])
    if node.is_constant:
        return constant(node.data.transpose(axes))
    shape = tuple(node.shape[axis] for axis in axes)
    moved = [axis for axis in axes if node.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(node, shape)
    return Node("permute_dims", (node,), shape, node.dtype, {"axes": tuple(map(int, axes))})


def block(node: Node, starts: Sequence[int], shape: Sequence[int]) -> Node:
    return Node("slice", (node,), tuple(shape), node.dtype, {"starts": tuple(starts)})
