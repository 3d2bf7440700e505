"""The PrimFunc of a group of a graph's nodes, with a stage for each node."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunefarm.ir.graph import CONVOLUTIONS, ELEMENTWISE, REDUCTIONS, Node
from tunefarm.ir.sizes import Extent, Size, symbols
from tunefarm.tvm_api import graph_loops
from tunefarm.tvm_api.graph_scalars import scalar
from tunefarm.tvm_api.modules import tvm
from tunefarm.tvm_api.sizes import to_tir, with_sizes

# isort: split
from tvm import te, topi  # After our own import of TVM, which is the quick one.

tirx = tvm.tirx
Reader = Callable[..., Any]  # A tensor's element, from its indices.


@dataclass(frozen=True)
class Group:
    """Nodes in order, of which only the last is used elsewhere. Inputs that are not `parameters` are numbers.

    Groups with one `name` compute the same. A view has no name.
    """

    nodes: Sequence[Node]
    parameters: Sequence[Node] = ()
    name: str = ""


def function_of(group: Group) -> Any:
    """It takes the group's parameters, its result, and then each size that is no whole extent of those."""
    if (template := group.nodes[-1].template) is not None:
        return template.function(group.nodes[-1], group.parameters)
    writer = _Writer()
    tensors = {
        node: te.placeholder(writer.extents(node.shape), node.dtype, f"p{n}")
        for n, node in enumerate(group.parameters)
    }
    given = list(tensors.values())
    for node in group.nodes:
        inputs = [tensors[each] if each in tensors else _number(each) for each in node.inputs]
        tensors[node] = writer.tensor(node, inputs)
    given.append(tensors[group.nodes[-1]])
    whole = [extent for each in given for extent in each.shape]
    loose = [each for _, each in sorted(writer.variables.items()) if not any(map(each.same_as, whole))]
    function = te.create_prim_func([*given, *loose], index_dtype_override="int64")
    return with_sizes(function, symbols(*writer.sizes))


def _number(node: Node) -> Reader:
    return lambda: tirx.const(node.data.item(), node.dtype)


def _index(value: int) -> Any:
    return tirx.IntImm("int64", value)


def _broadcast(tensor: Reader, shape: Sequence[Extent], at: Sequence[Any], *rest: Any) -> Any:
    own = zip(shape, at[len(at) - len(shape) :], strict=True)
    return tensor(*(_index(0) if extent == 1 else index for extent, index in own), *rest)


class _Writer:
    """A method for an operator gives the element at some indices. It may add stages before."""

    def __init__(self) -> None:
        self.variables: dict[str, Any] = {}
        self.sizes: set[Size] = set()

    def extent(self, extent: Extent) -> Any:
        self.sizes.update([extent] if isinstance(extent, Size) else [])
        return to_tir(extent, self.variables)

    def extents(self, shape: Sequence[Extent]) -> list[Any]:
        return [self.extent(each) for each in shape]

    def stage(self, shape: Sequence[Extent], element: Reader, name: str) -> Any:
        return te.compute(self.extents(shape), lambda *at: element(*at), name=name)

    def tensor(self, node: Node, inputs: list[Any]) -> Any:
        name = node.op.removeprefix("nn.")
        if node.op in _WHOLE_TENSORS:
            return _WHOLE_TENSORS[node.op](*inputs, **self._keywords(node.attrs))
        if node.op in ELEMENTWISE | {"widen", "broadcast_to"}:
            method: Callable[..., Reader] = self._elementwise
        elif node.op in REDUCTIONS:
            method = self._reduction
        else:
            method = self._convolution if node.op in CONVOLUTIONS else getattr(self, f"_{name}")
        return self.stage(node.shape, method(node, *inputs), name)

    def _keywords(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.extent(each) if name == "count" else each for name, each in attrs.items()}

    def _axis(self, extent: Extent) -> Any:
        return te.reduce_axis((_index(0), self.extent(extent)), name="k")

    def _clamped(self, index: Any, extent: Extent) -> Any:
        return tirx.max(tirx.min(index.astype("int64"), self.extent(extent - 1)), _index(0))

    def _elementwise(self, node: Node, *inputs: Reader) -> Reader:
        pairs = list(zip(inputs, node.inputs, strict=True))
        return lambda *at: scalar(node, *(_broadcast(tensor, each.shape, at) for tensor, each in pairs))

    def _arange(self, _: Node) -> Reader:
        return lambda index: index

    def _sizes(self, node: Node) -> Reader:
        def element(*at: Any) -> Any:
            offset, (value, *others) = self._offset(at, node.shape), self.extents(node.attrs["values"])
            for n, each in enumerate(others, 1):
                value = tirx.Select(offset == n, each, value)
            return value.astype(node.dtype)

        return element

    def _offset(self, at: Sequence[Any], shape: Sequence[Extent]) -> Any:
        offset = _index(0)
        for index, extent in zip(at, shape, strict=True):
            offset = offset if extent == 1 else offset * self.extent(extent) + index
        return offset

    def _reshape(self, node: Node, x: Reader) -> Reader:
        """Runs of axes with equal products are converted apart, which keeps symbolic indices simple."""
        old, new = node.inputs[0].shape, node.shape
        ends = {math.prod(new[:n]): n for n in range(len(new) + 1)}
        cuts = [(n, ends[size]) for n in range(1, len(old) + 1) if (size := math.prod(old[:n])) in ends]

        def element(*at: Any) -> Any:
            indices: list[Any] = []
            for (first, start), (last, end) in zip([(0, 0), *cuts], cuts, strict=False):
                offset, own = self._offset(at[start:end], new[start:end]), list[Any]()
                for extent in reversed(self.extents(old[first + 1 : last])):
                    offset, own = offset // extent, [offset % extent, *own]
                indices += [offset, *own]
            return x(*indices)

        return element

    def _permute_dims(self, node: Node, x: Reader) -> Reader:
        return lambda *at: x(*(at[node.attrs["axes"].index(axis)] for axis in range(node.rank)))

    def _slice(self, node: Node, x: Reader) -> Reader:
        moves = list(zip(self.extents(node.attrs["starts"]), node.attrs["steps"], strict=True))
        return lambda *at: x(*(index * step + start for index, (start, step) in zip(at, moves, strict=True)))

    def _concat(self, node: Node, *parts: Reader) -> Reader:
        axis = node.attrs["axis"]

        def element(*at: Any) -> Any:
            value, start = None, _index(0)
            for part, each in zip(parts, node.inputs, strict=True):
                own = part(*at[:axis], at[axis] - start, *at[axis + 1 :])
                value = own if value is None else tirx.if_then_else(at[axis] >= start, own, value)
                start += self.extent(each.shape[axis])
            return value

        return element

    def _padded(self, x: Reader, shape: Sequence[Extent], widths: Sequence[Any], value: Any) -> Reader:
        def element(*at: Any) -> Any:
            inside, indices = [], []
            for index, extent, (before, after) in zip(at, shape, widths, strict=True):
                indices.append(index - self.extent(before))
                inside += [index >= self.extent(before)] * (before != 0)
                inside += [index < self.extent(before + extent)] * (after != 0)
            return tirx.if_then_else(tirx.all(*inside), x(*indices), value) if inside else x(*at)

        return element

    def _pad(self, node: Node, x: Reader, value: Reader) -> Reader:
        return self._padded(x, node.inputs[0].shape, node.attrs["widths"], value())

    def _take(self, node: Node, x: Reader, index: Reader) -> Reader:
        axis = node.attrs["axis"]
        end, extent = axis + node.inputs[1].rank, node.inputs[0].shape[axis]
        return lambda *at: x(*at[:axis], self._clamped(index(*at[axis:end]), extent), *at[end:])

    def _gather(self, node: Node, x: Reader, *indices: Reader) -> Reader:
        table, *given = node.inputs
        rank = node.rank - table.rank + len(given)

        def element(*at: Any) -> Any:
            places = (
                _broadcast(one, each.shape, at[:rank]) for one, each in zip(indices, given, strict=True)
            )
            return x(*map(self._clamped, places, table.shape), *at[rank:])

        return element

    def _reduction(self, node: Node, x: Reader) -> Reader:
        shape = node.inputs[0].shape
        axes = {axis: self._axis(shape[axis]) for axis in node.attrs["axes"]}

        def element(*at: Any) -> Any:
            term = x(*(axes.get(axis, index) for axis, index in enumerate(at)))
            return _REDUCERS[node.op](term, axis=list(axes.values()))

        if node.op != "mean":
            return element
        sums, count = self.stage(node.shape, element, "sum"), self.extent(math.prod(shape[n] for n in axes))
        return lambda *at: sums(*at) / count.astype(node.dtype)

    def _pool(self, node: Node, x: Reader) -> Reader:
        slides = node.attrs["slides"]
        taps = {axis: self._axis(count) for axis, (count, _, _) in enumerate(slides) if count > 1}

        def element(*at: Any) -> Any:
            term = x(*(at[n] * step + taps.get(n, 0) * apart for n, (_, step, apart) in enumerate(slides)))
            return _REDUCERS[node.attrs["reduction"]](term, axis=list(taps.values())) if taps else term

        return element

    def _matmul(self, node: Node, a: Reader, b: Reader) -> Reader:
        left, right = (each.shape for each in node.inputs)
        k = self._axis(left[-1])
        return lambda *at: te.sum(
            _broadcast(a, left[:-2], at[:-2], at[-2], k) * _broadcast(b, right[:-2], at[:-2], k, at[-1]),
            axis=k,
        )

    def _convolution(self, node: Node, x: Reader, weights: Reader) -> Reader:
        """With the channels last, the weights are [*taps, channels of a group, filters]."""
        attrs, (image, bank), is_last = node.attrs, node.inputs, node.attrs["channels_last"]
        widths = [(0, 0), *attrs["padding"], (0, 0)] if is_last else [(0, 0), (0, 0), *attrs["padding"]]
        shape = [extent + sum(each) for extent, each in zip(image.shape, widths, strict=True)]
        whole = self.stage(shape, self._padded(x, image.shape, widths, tirx.const(0, node.dtype)), "pad")
        filters, depth, *counts = (*bank.shape[:-3:-1], *bank.shape[:-2]) if is_last else bank.shape
        taps, k = [self._axis(each) for each in counts], self._axis(depth)

        def element(n: Any, *at: Any) -> Any:
            f, *places = (at[-1], *at[:-1]) if is_last else at
            moves = zip(places, attrs["strides"], taps, attrs["dilation"], strict=True)
            reads = [place * stride + tap * apart for place, stride, tap, apart in moves]
            channel = k if attrs["groups"] == 1 else f // (filters // attrs["groups"]) * depth + k
            if is_last:
                return te.sum(whole(n, *reads, channel) * weights(*taps, k, f), axis=[*taps, k])
            return te.sum(whole(n, channel, *reads) * weights(f, k, *taps), axis=[k, *taps])

        return element


def _extremes(x: Any) -> Any:
    axes = [te.reduce_axis((0, extent)) for extent in x.shape]
    if not axes:
        return te.compute((2,), lambda _: x())
    both = te.comm_reducer(
        lambda a, b: (tirx.Min(a[0], b[0]), tirx.Max(a[1], b[1])),
        lambda one, other: (te.max_value(one), te.min_value(other)),
    )
    least, greatest = te.compute((), lambda: both((x(*axes), x(*axes)), axis=axes))
    return te.compute((2,), lambda n: tirx.Select(n == 0, least(), greatest()))


_REDUCERS = {
    "sum": te.sum,
    "mean": te.sum,
    "max": te.max,
    "min": te.min,
    "prod": te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype)),
}
_WHOLE_TENSORS: dict[str, Callable[..., Any]] = {
    "nn.softmax": topi.nn.softmax,
    "cumsum": topi.cumsum,
    "cumprod": topi.cumprod,
    "extremes": _extremes,
    "scatter": graph_loops.scatter,
    "sort": graph_loops.sort,
}
