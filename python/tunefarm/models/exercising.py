"""Inputs that exercise a model."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tunefarm.checking.check import Array, numpy_dtype
from tunefarm.checking.derived import DerivedInputs, Uses
from tunefarm.checking.problem import INPUT_SEED
from tunefarm.ir.graph import Graph, Node, in_order
from tunefarm.ir.sizes import Extent, typical, value_at
from tunefarm.models.imported import Run

_KEEPS_VALUES = {"reshape", "permute_dims", "astype", "where", "slice", "concat", "broadcast_to"}
_KEEPS_VALUES |= {"add", "minimum", "maximum"}


def at_sizes(shape: Sequence[Extent], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(typical(value_at(each, sizes)) for each in shape)


def index_bounds(graph: Graph, sizes: Mapping[str, int]) -> dict[int, int]:
    """For each input whose values become indices, by its position: the rows of its smallest table."""
    bounds: dict[Node, int] = {}

    def note(node: Node, bound: int) -> None:
        if node.dtype != "bool":
            bounds[node] = min(bound, bounds.get(node, bound))

    for node in reversed(graph.nodes()):
        if node.op == "less_equal" and "table" in node.attrs:  # The test that `Faults.index` makes.
            note(node.inputs[1], *at_sizes([node.attrs["table"]], sizes))
        if node.op == "take":
            note(node.inputs[1], at_sizes(node.inputs[0].shape, sizes)[node.attrs["axis"]])
        if node in bounds and node.op in _KEEPS_VALUES:
            numbers = [each.data.max(initial=0) for each in node.inputs if each.is_constant]
            offset = int(sum(numbers)) if node.op == "add" else 0
            for each in node.inputs:  # Adding the whole extent is how a negative index is wrapped.
                note(each, bounds[node] - (offset if offset < bounds[node] else 0))
    return {place: bounds[each] for place, each in enumerate(graph.inputs) if each in bounds}


class Draws:
    """Seeded inputs for a model at one size.

    An integer that is no index is taken for a mask at first, as is a boolean or whatever is named "mask".
    """

    def __init__(
        self, graph: Graph, sizes: Mapping[str, int], reference: Run, example: Sequence[Array]
    ) -> None:
        self._inputs, self._reference, self._example = graph.inputs, reference, example
        self._shapes = [at_sizes(each.shape, sizes) for each in graph.inputs]
        self._bounds, self._rng = index_bounds(graph, sizes), np.random.default_rng(INPUT_SEED)
        others = [n for n in range(len(graph.inputs)) if n not in self._bounds]
        self._masks = [n for n in others if not graph.inputs[n].is_float or _is_named_mask(graph.inputs[n])]
        self._reals = [n for n in others if n not in self._masks]
        self._guarded = set(in_order(graph.outputs[len(graph.results) :]))

    def ordinary(self, *, padded: bool) -> list[Array]:
        """Real numbers lie between -1 and 1, or where else the model's outputs are finite."""
        values = {n: self._mask(n, padded=padded) for n in self._masks}
        for n, bound in self._bounds.items():
            node = self._inputs[n]
            most = bound if node.is_float else min(bound, int(np.iinfo(node.dtype).max) + 1)
            values[n] = self._typed(n, self._rng.integers(0, max(most, 1), self._shapes[n]))

        def whole(reals: Sequence[Array]) -> list[Array]:
            return [each for _, each in sorted((values | dict(zip(self._reals, reals, strict=True))).items())]

        def answers(*reals: Array) -> list[Array]:
            return [each for each in self._reference(*whole(reals)) if each.size] or [np.zeros(1)]

        tensors = [(self._inputs[n].dtype, self._shapes[n]) for n in self._reals]
        return whole(DerivedInputs(tensors, Uses(), answers)(self._rng) if tensors else [])

    @property
    def has_masks(self) -> bool:
        return bool(self._masks)

    def wider(self, first: list[Array], *, from_end: bool) -> Iterator[list[Array]]:
        """Variations of an ordinary set, which the reference may refuse."""
        rng = self._rng

        def changed(values: Mapping[int, Array]) -> list[Array]:
            return [self._typed(n, values[n]) if n in values else each for n, each in enumerate(first)]

        if self._reals:
            reals = {n: first[n].astype("float64") for n in self._reals}
            yield changed({n: each * 2 ** rng.uniform(-2, 6, each.shape) for n, each in reals.items()})
            yield changed({n: rng.uniform(0, 255, each.shape) for n, each in reals.items()})
            yield changed({n: each + 1000 for n, each in reals.items()})
        free = [
            n
            for n in self._masks
            if not _is_named_mask(node := self._inputs[n]) and node not in self._guarded
        ]
        if free:
            spans = {
                n: (0, 2) if first[n].dtype == bool else (-100 * (first[n].dtype.kind == "i"), 100)
                for n in free
            }
            yield changed({n: np.asarray(rng.integers(*spans[n], first[n].shape)) for n in free})
        signed = {n: bound for n, bound in self._bounds.items() if first[n].dtype.kind == "i"}
        if signed and from_end:
            yield changed({n: first[n].astype("int64") - bound for n, bound in signed.items()})

    def nudged(self, inputs: Sequence[Array]) -> list[Array]:
        """With each real number as many roundings away as a long sum may be."""

        def moved(n: int, x: Array) -> Array:
            step = {2: 2.0**-9, 4: 2.0**-19}.get(x.itemsize, 2.0**-48)
            return self._typed(n, x.astype("float64") * (1 + step * self._rng.uniform(-1, 1, x.shape)))

        return [moved(n, each) if n in self._reals else each for n, each in enumerate(inputs)]

    def _typed(self, n: int, values: Array) -> Array:
        return np.asarray(values).astype(numpy_dtype(self._inputs[n].dtype))

    def _mask(self, n: int, *, padded: bool) -> Array:
        node, shape = self._inputs[n], self._shapes[n]
        if node in self._guarded and node.dtype != "bool" and not _is_named_mask(node):
            # A length or a divisor, which must agree with the other inputs in ways that we cannot guess.
            is_known = self._example and self._example[n].shape == shape
            return self._example[n] if is_known else self._typed(n, np.ones(shape))
        if node.dtype in ("uint8", "int8") and not _is_named_mask(node):  # Pixels, or quantized values.
            return self._typed(n, self._rng.integers(0, 256, shape))
        if not padded or not shape or shape[-1] < 2:
            return self._typed(n, np.ones(shape))
        lengths = self._rng.integers(shape[-1] // 2, shape[-1], (*shape[:-1], 1))
        return self._typed(n, np.arange(shape[-1]) < lengths)


def _is_named_mask(node: Node) -> bool:
    return "mask" in node.attrs["name"].lower()
