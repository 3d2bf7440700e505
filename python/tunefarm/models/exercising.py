"""Inputs that exercise a model, and the problems that hold their answers."""

from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from tunefarm.checking.arguments import Argument, Blobs
from tunefarm.checking.check import Array, is_inexact, numpy_dtype
from tunefarm.checking.derived import DerivedInputs, Uses
from tunefarm.checking.precision import widened
from tunefarm.checking.problem import INPUT_SEED
from tunefarm.ir.graph import Graph, Node
from tunefarm.models.signature import Input
from tunefarm.records.lines import digest

# Each element may be off by this share of its own size, plus that of the output's root mean square.
TOLERANCES = {
    "float32": 5e-4,
    "float16": 2e-2,
    "bfloat16": 8e-2,
}
# A value at the edge between two steps falls either way, and each later quantization magnifies that.
_PER_QUANTIZATION, _MOST_TOLERANCE = 0.15, 1.0
_LOOKUPS = ("take", "gather_elements", "gather_nd", "index_tensor")
_KEEPS_VALUES = {"reshape", "permute_dims", "astype", "where", "strided_slice", "concat", "broadcast_to"}
_KEEPS_VALUES |= {"item", "split", "stack", "tile", "add", "clip", "minimum", "maximum"}


def index_bounds(graph: Graph) -> dict[int, int]:
    """For each input whose values become indices, by its position: the rows of its smallest table."""
    bounds: dict[Node, int] = {}

    def note(node: Node, bound: int) -> None:
        if node.dtype != "bool":
            bounds[node] = min(bound, bounds.get(node, bound))

    for node in reversed(graph.nodes()):
        if node.op in _LOOKUPS and node.inputs[0].rank:
            table, axis = node.inputs[0], node.attrs.get("axis")
            for n, index in enumerate(node.inputs[1:]):
                known = n if node.op == "index_tensor" else axis
                note(index, min(table.shape) if known is None else table.shape[known])
        if node in bounds and node.op in _KEEPS_VALUES:
            numbers = [each.data.max(initial=0) for each in node.inputs if each.is_constant]
            offset = int(sum(numbers)) if node.op == "add" else 0
            for each in node.inputs:  # Adding the whole extent is how a negative index is wrapped.
                note(each, bounds[node] - (offset if offset < bounds[node] else 0))
    return {place: bounds[each] for place, each in enumerate(graph.inputs) if each in bounds}


def tolerance_of(graph: Graph | None, outputs: Sequence[Array]) -> float:
    """By the coarsest rounding in the model."""
    nodes = graph.nodes() if graph else []
    kinds = {node.dtype for node in nodes} | {each.dtype.name for each in outputs} | {"float32"}
    quantizing = _PER_QUANTIZATION * sum(node.op == "quantize" for node in nodes) ** 0.5
    return float(max(min(quantizing, _MOST_TOLERANCE), *(TOLERANCES.get(kind, 0) for kind in kinds)))


def drawn_inputs(
    inputs: Sequence[Input], bounds: dict[int, int], reference: Callable[..., list[Array]]
) -> list[list[Array]]:
    """One set with every mask live and, if there is a mask, one that is padded.

    An integer that is no index is taken for a mask, as is a boolean or whatever has "mask" in its name.
    """
    rng = np.random.default_rng(INPUT_SEED)
    masks = [
        n
        for n, each in enumerate(inputs)
        if n not in bounds and (not is_inexact(each.dtype) or "mask" in each.name.lower())
    ]
    reals = [n for n in range(len(inputs)) if n not in bounds and n not in masks]
    sets = []
    for padded in (False, True)[: 1 + bool(masks)]:
        values = {n: _mask(inputs[n], rng, padded=padded) for n in masks}
        for n, bound in bounds.items():
            dtype = numpy_dtype(inputs[n].dtype)
            most = bound if is_inexact(inputs[n].dtype) else min(bound, int(np.iinfo(dtype).max) + 1)
            values[n] = np.asarray(rng.integers(0, max(most, 1), inputs[n].shape)).astype(dtype)

        def whole(arrays: Sequence[Array], fixed: dict[int, Array] = values) -> list[Array]:
            return [each for _, each in sorted((fixed | dict(zip(reals, arrays, strict=True))).items())]

        def answers(*arrays: Array, join: Callable[..., list[Array]] = whole) -> list[Array]:
            return [each for each in reference(*join(arrays)) if each.size] or [np.zeros(1)]

        tensors = [(inputs[n].dtype, inputs[n].shape) for n in reals]
        sets.append(whole(DerivedInputs(tensors, Uses(), answers)(rng) if reals else []))
    return sets


def _mask(tensor: Input, rng: np.random.Generator, *, padded: bool) -> Array:
    if (
        tensor.dtype in ("uint8", "int8") and "mask" not in tensor.name.lower()
    ):  # Pixels, or quantized values.
        return rng.integers(0, 256, tensor.shape).astype(tensor.dtype)
    if not padded or not tensor.shape or tensor.shape[-1] < 2:
        return np.ones(tensor.shape, numpy_dtype(tensor.dtype))
    length = tensor.shape[-1]
    lengths = rng.integers(length // 2, length, (*tensor.shape[:-1], 1))
    return np.asarray(np.arange(length) < lengths).astype(numpy_dtype(tensor.dtype))


def described(
    inputs: Sequence[Array], outputs: Sequence[Array], tolerance: float
) -> tuple[tuple[Argument, ...], Blobs]:
    blobs: dict[str, bytes] = {}

    def stored(array: Array) -> str:
        data = array.tobytes()
        blobs[name := digest(data)] = data
        return name

    arguments = [Argument(role="input", dtype=n.dtype.name, shape=n.shape, initial=stored(n)) for n in inputs]
    for each in outputs:
        argument = Argument(role="returned", dtype=each.dtype.name, shape=each.shape, expected=stored(each))
        is_rounded = each.itemsize == 1 and each.dtype != bool and tolerance >= _PER_QUANTIZATION
        if is_inexact(each.dtype.name):
            argument = msgspec.structs.replace(
                argument, rtol=tolerance, atol=tolerance * _size(widened(each))
            )
        elif is_rounded and each.size:
            argument = msgspec.structs.replace(argument, atol=max(tolerance * float(each.std()), 1.0))
        arguments.append(argument)
    return tuple(arguments), blobs


def _size(values: Array) -> float:
    """Leaves out the huge numbers that stand for masked places."""
    ordinary = values[np.abs(values) < 1e30].astype("float64")
    return float(np.sqrt(np.mean(ordinary**2))) if ordinary.size else 0.0
