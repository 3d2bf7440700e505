"""A model as plain data: a graph of a few primitive operators on tensors. Nothing here loads TVM.

An extent may be symbolic. The functions that make nodes compute at once whatever is known already, so the
shape arithmetic of an exported model leaves no trace.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tunefarm.checking.check import numpy_dtype
from tunefarm.ir.evaluation import evaluated
from tunefarm.ir.sizes import Extent, Size

Shape = tuple[Extent, ...]

HALF_FLOATS = ("float16", "bfloat16")
PREDICATES = frozenset(("equal", "less", "less_equal", "isnan"))
# As in NumPy, except: "divide" truncates integers. "order_key" gives integers that are ordered as the floats
# are, with NaN greatest. "quantize" and "dequantize" take (x, scale, zero point).
ELEMENTWISE = PREDICATES | {
    *("add", "subtract", "multiply", "divide", "floor_divide", "fmod", "power", "maximum", "minimum"),
    *("abs", "negative", "sqrt", "exp", "log", "log1p", "erf", "sigmoid", "tanh"),
    *("sin", "cos", "tan", "sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh"),
    *("floor", "ceil", "round", "trunc", "astype", "reinterpret", "where", "order_key", "from_order_key"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "left_shift", "right_shift"),
    *("quantize", "dequantize"),
}
REDUCTIONS = frozenset(("sum", "mean", "max", "min", "prod"))  # Over `axes`, which stay, with extent 1.
CONVOLUTIONS = frozenset(f"nn.conv{n}d" for n in (1, 2, 3))
CONTRACTIONS = CONVOLUTIONS | {"matmul"}
VIEWS = frozenset(("reshape", "checkpoint"))  # These have their input's memory, and no kernel.


class Unsupported(Exception):
    """Why an operator cannot be imported, worded to follow its name."""


class Mismatch(Unsupported):
    """Two extents that must be equal are not."""

    def __init__(self, one: Extent, other: Extent) -> None:
        super().__init__(f"it needs the extents {one} and {other} to be equal")
        self.difference = one - other


@dataclass(frozen=True, eq=False)
class Node:
    """Besides the sets above, `op` is one of these, or has a `template` and is an operator of Relax:

    input, constant; sizes (a tensor of symbolic extents); arange
    permute_dims, broadcast_to, concat, slice (from `starts`, in `steps`), nn.pad (with a second input)
    take (along `axis`), gather (one index for each leading axis), scatter (of rows); all clamp their indices
    nn.softmax, pool (the sum or max of each window), cumsum, cumprod
    sort (the places of each row's `count` greatest), extremes ([least, greatest] of all)
    widen: a cast that is made where a contraction reads its operand, so that weights stay narrow
    checkpoint: a quantized value, which the model's check can read and replace
    """

    op: str
    inputs: tuple["Node", ...] = field(repr=False)
    shape: Shape
    dtype: str
    attrs: Mapping[str, Any] = field(default_factory=dict)
    template: Any = field(default=None, repr=False)
    data: Any = field(default=None, repr=False)  # The array of a constant, or of sizes.

    @property
    def size(self) -> Extent:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def operation(self) -> tuple[Any, ...]:
        """Equal for nodes that compute the same from the same inputs."""
        return self.op, self.shape, self.dtype, repr(sorted(self.attrs.items())), self.template

    def on(self, *inputs: "Node", shape: Sequence[Extent] | None = None, **attrs: Any) -> "Node":
        """The same operator on other inputs."""
        shape = self.shape if shape is None else tuple(shape)
        return replace(self, inputs=inputs, shape=shape, attrs={**self.attrs, **attrs})

    def __add__(self, other: "Operand") -> "Node":
        return elementwise("add", self, other)

    def __radd__(self, other: "Operand") -> "Node":
        return elementwise("add", other, self)

    def __sub__(self, other: "Operand") -> "Node":
        return elementwise("subtract", self, other)

    def __rsub__(self, other: "Operand") -> "Node":
        return elementwise("subtract", other, self)

    def __mul__(self, other: "Operand") -> "Node":
        return elementwise("multiply", self, other)

    def __rmul__(self, other: "Operand") -> "Node":
        return elementwise("multiply", other, self)

    def __truediv__(self, other: "Operand") -> "Node":
        return elementwise("divide", self, other)

    def __rtruediv__(self, other: "Operand") -> "Node":
        return elementwise("divide", other, self)

    def __neg__(self) -> "Node":
        return elementwise("negative", self)

    def __lt__(self, other: "Operand") -> "Node":
        return elementwise("less", self, other)

    def __le__(self, other: "Operand") -> "Node":
        return elementwise("less_equal", self, other)

    def __gt__(self, other: "Operand") -> "Node":
        return elementwise("less", other, self)

    def __ge__(self, other: "Operand") -> "Node":
        return elementwise("less_equal", other, self)

    def __and__(self, other: "Operand") -> "Node":
        return elementwise("bitwise_and", self, other)

    def __or__(self, other: "Operand") -> "Node":
        return elementwise("bitwise_or", self, other)

    def __invert__(self) -> "Node":
        return elementwise("bitwise_not", self)


Operand = Node | float | Size


@dataclass(frozen=True, eq=False)
class Graph:
    """`nesting` is the result, with each tensor given as its place in `outputs`.

    The last outputs are a flag for each of `faults`. If one is set, the call fails with that message.
    """

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    nesting: Any = 0
    faults: tuple[str, ...] = ()

    @property
    def results(self) -> tuple[Node, ...]:
        return self.outputs[: len(self.outputs) - len(self.faults)]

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
    is_small = node.is_constant and node.data.size <= 8
    return (node.dtype, node.shape, node.data.tobytes()) if is_small else node


def in_order(roots: Iterable[Node]) -> list[Node]:
    done: dict[Node, None] = {}
    waiting = list(roots)[::-1]
    while waiting:
        if missing := [each for each in waiting[-1].inputs if each not in done]:
            waiting += reversed(missing)
        else:
            done[waiting.pop()] = None
    return list(done)


def constant(values: Any, dtype: str | None = None) -> Node:
    """From an array, or from numbers and extents."""
    data = np.asarray(values)
    if data.dtype == object:
        dtype = dtype or "int64"
        if any(isinstance(each, Size) for each in data.flat):
            return Node("sizes", (), data.shape, dtype, {"values": tuple(data.flat)}, data=data)
    with np.errstate(all="ignore"):
        data = data.astype(numpy_dtype(dtype), copy=False) if dtype else data
    return Node("constant", (), data.shape, data.dtype.name, data=data)


def number(node: Node) -> float | None:
    """The value of a constant with one element."""
    return float(node.data.item()) if node.is_constant and node.size == 1 else None


def folded(node: Node) -> Node:
    """Its value in its place, if that is known."""
    if not all(isinstance(each, int) for each in node.shape):
        return node
    shape: Any = node.shape
    if node.size == 0:
        return constant(np.zeros(shape), node.dtype)
    if node.template is not None or any(each.data is None for each in node.inputs):
        return node
    if any(isinstance(each, Size) for each in node.attrs.get("starts", ())):
        return node
    value = evaluated(node.op, [each.data for each in node.inputs], shape, node.dtype, node.attrs)
    return node if value is None else constant(value, node.dtype)


def made(op: str, inputs: Sequence[Node], shape: Iterable[Extent], dtype: str = "", /, **attrs: Any) -> Node:
    """With no `dtype`, it has that of its first input."""
    return folded(Node(op, tuple(inputs), tuple(shape), dtype or inputs[0].dtype, attrs))


def require_equal(one: Extent, other: Extent) -> None:
    if one != other:
        raise Mismatch(one, other)


def common_shape(*shapes: Sequence[Extent]) -> Shape:
    """What they broadcast to."""
    rank = max(map(len, shapes))
    common: list[Extent] = [1] * rank
    for shape in shapes:
        for axis, extent in enumerate(shape, rank - len(shape)):
            if common[axis] == 1:
                common[axis] = extent
            elif extent != 1:
                require_equal(common[axis], extent)
    return tuple(common)


def _alike(operands: Sequence[Operand]) -> list[Node]:
    """A number takes the type of the nodes beside it."""
    kinds = list(dict.fromkeys(each.dtype for each in operands if isinstance(each, Node))) or ["float32"]
    if len(kinds) > 1:
        raise Unsupported(f"its operands are of unlike types, {' and '.join(kinds)}")
    return [each if isinstance(each, Node) else constant(each, kinds[0]) for each in operands]


def elementwise(op: str, *operands: Operand) -> Node:
    inputs = _alike(operands)
    return made(op, inputs, common_shape(*(each.shape for each in inputs)), "bool" * (op in PREDICATES))


def where(condition: Node, then: Operand, otherwise: Operand) -> Node:
    a, b = _alike((then, otherwise))
    shape = common_shape(condition.shape, a.shape, b.shape)
    if condition.is_constant and condition.data.size and condition.data.all() == condition.data.any():
        return broadcast(a if condition.data.all() else b, shape)
    if condition.op == "bitwise_not":
        return where(condition.inputs[0], b, a)
    return made("where", (condition, a, b), shape, a.dtype)


def cast(node: Node, dtype: str) -> Node:
    return node if node.dtype == dtype else made("astype", (node,), node.shape, dtype)


def widen(node: Node, dtype: str) -> Node:
    return node if node.dtype == dtype else Node("widen", (node,), node.shape, dtype)


def arange(count: Extent, trailing: int = 0) -> Node:
    """The int64 numbers below `count`, followed by `trailing` axes of extent 1."""
    places = constant(np.arange(count)) if isinstance(count, int) else Node("arange", (), (count,), "int64")
    return reshape(places, (count, *[1] * trailing))


def broadcast(node: Node, shape: Sequence[Extent]) -> Node:
    if (whole := common_shape(node.shape, shape)) != tuple(shape):
        raise Unsupported(f"it broadcasts the shape {list(node.shape)} to {list(shape)}")
    return reshape(node, whole) if node.size == math.prod(whole) else made("broadcast_to", (node,), whole)


def reshape(node: Node, shape: Sequence[Extent]) -> Node:
    require_equal(node.size, math.prod(shape))
    source = node.inputs[0] if node.op == "reshape" else node
    if source.op == "widen" and source.inputs[0].is_constant:
        return widen(reshape(source.inputs[0], shape), source.dtype)
    return source if source.shape == tuple(shape) else made("reshape", (source,), shape)


def transpose(node: Node, axes: Sequence[int]) -> Node:
    """One that moves no element is a reshape."""
    if node.op == "permute_dims":
        return transpose(node.inputs[0], [node.attrs["axes"][axis] for axis in axes])
    if node.op == "widen":
        return widen(transpose(node.inputs[0], axes), node.dtype)
    shape = tuple(node.shape[axis] for axis in axes)
    moved = [axis for axis in axes if node.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(node, shape)
    return made("permute_dims", (node,), shape, axes=tuple(map(int, axes)))


def block(node: Node, starts: Sequence[Extent], shape: Sequence[Extent], steps: Sequence[int] = ()) -> Node:
    steps = tuple(steps or [1] * node.rank)
    if tuple(shape) == node.shape and set(starts) <= {0} and set(steps) <= {1}:
        return node
    return made("slice", (node,), shape, starts=tuple(starts), steps=steps)
