"""Runs a model's libraries on its samples, across its ranges. This runs in a worker."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import monotonic

from tunefarm.checking.check import Answer, Array, check_output
from tunefarm.ir.graph import Graph
from tunefarm.ir.sizes import Size, symbols, typical, value_at
from tunefarm.kernels.ranges import Ranges
from tunefarm.models.differences import first_difference
from tunefarm.models.exercising import at_sizes
from tunefarm.models.imported import Imported, Run
from tunefarm.models.samples import Sample, by_stretches, drawn_samples, exposed_run, own_samples, roughly
from tunefarm.models.signature import Input, in_order
from tunefarm.models.stretches import stretches_of
from tunefarm.records.dispatch import Point
from tunefarm.records.failures import CandidateFailure
from tunefarm.support.errors import InputError

_SWEEP_SECONDS = 10.0  # For the sizes between a range's ends.


class Verifier:
    """`samples` are the user's own, those at the typical size, and those at the other timed sizes."""

    def __init__(
        self,
        model: Imported,
        ready: Graph,
        ranges: Ranges,
        examples: Mapping[str, Array] | Sequence[Array] | None,
    ) -> None:
        self._model, self._ranges, self.cut = model, ranges, stretches_of(ready)
        self._volume = sum(node.size for node in ready.nodes() if node.data is None)
        self._require_tensors(ready)
        self._checkpoints = exposed_run(model, self.cut) if self.cut else None
        given = model.examples if examples is None else [self._ordered(examples)]
        self._example = given[0] if given else ()
        self.samples = [(self._point_of(each), own_samples(model, [each])) for each in given]
        for at, point in enumerate(ranges.timed()):
            if drawn := self._drawn(point, wide=not at):
                self.samples.append((point, drawn))

    def whole(self, samples: list[Sample]) -> list[Sample]:
        """For the library as it is shipped."""
        return roughly(samples) if self.cut else samples

    def stretched(self, samples: list[Sample]) -> list[Sample]:
        return by_stretches(self._checkpoints, samples) if self._checkpoints else []

    def at_ends(self) -> Iterator[tuple[Point, list[Sample]]]:
        done = [point for point, _ in self.samples]
        return ((point, self._drawn(point)) for point in self._ranges.ends() if point not in done)

    def failure(self, run: Run, run_cut: Run | None, runnable: Callable[[Graph], Run]) -> str:
        """What is wrong with a library, if anything. `runnable` compiles a graph, to find the cause."""
        for point, samples in self._all():
            pairs = [(run_cut, each) for each in self.stretched(samples) if run_cut]
            for call, sample in (*pairs, *((run, each) for each in self.whole(samples))):
                if failure := _failure(call, sample):
                    cause, inputs = "", sample.inputs[: len(self._model.graph.inputs)]
                    with contextlib.suppress(
                        Exception
                    ):  # The failure stands, whether or not it is explained.
                        cause = first_difference(self._model, inputs, point, runnable)
                    return f"{f'At {_text(point)}: ' * bool(point)}{failure} {cause}".strip()
        return ""

    def _all(self) -> Iterator[tuple[Point, list[Sample]]]:
        """Each further size is left out if it would not be done in time, judging by those before."""
        yield from self.samples
        yield from self.at_ends()
        began, volume = monotonic(), 0
        for point in self._ranges.others():
            spent, own = monotonic() - began, typical(value_at(self._volume, point))
            if spent + spent * own / (volume or math.inf) < _SWEEP_SECONDS:
                volume += own
                yield (
                    point,
                    drawn_samples(self._model, point, wide=False, example=self._example, needed=False)[-1:],
                )

    def _drawn(self, point: Point, *, wide: bool = False) -> list[Sample]:
        try:
            return drawn_samples(
                self._model, point, wide=wide, example=self._example, needed=not self._example
            )
        except InputError as error:
            raise InputError(f"At {_text(point)}, {error}") if point else error from None

    def _require_tensors(self, graph: Graph) -> None:
        least = self._ranges.ends()[0]
        if any(
            extent < 0
            for shape in {node.shape for node in graph.nodes()}
            for extent in at_sizes(shape, least)
        ):
            raise InputError(
                f"The model cannot take inputs as small as {_text(least)}. Start the range higher."
            )

    def _ordered(self, examples: Mapping[str, Array] | Sequence[Array]) -> list[Array]:
        nodes = self._model.graph.inputs
        names = [each.attrs["name"] for each in nodes]
        arrays = (
            in_order(names, (), examples) if isinstance(examples, Mapping) else in_order(names, examples, {})
        )
        point = self._point_of(arrays)
        for name, span in self._ranges.spans.items():
            if point.get(name, span[0]) not in span:
                raise InputError(
                    f"The example inputs have {name}={point[name]}, outside {span[0]}..{span[-1]}."
                )
        return [
            Input(name, node.dtype, at_sizes(node.shape, point)).checked(array)
            for name, node, array in zip(names, nodes, arrays, strict=True)
        ]

    def _point_of(self, arrays: Sequence[Array]) -> Point:
        return {
            str(extent): given
            for node, array in zip(self._model.graph.inputs, arrays, strict=True)
            for extent, given in zip(node.shape, array.shape, strict=False)
            if isinstance(extent, Size) and extent == symbols(extent)[0].extent
        }


def _failure(run: Run, sample: Sample) -> str:
    try:
        for at, (got, expected) in enumerate(zip(run(*sample.inputs), sample.outputs, strict=True)):
            if got.shape != expected.shape:
                return f"Output {at} has the shape {list(got.shape)}, where {list(expected.shape)} is right."
            check_output(at, got, Answer(sample.argument(at), expected))
    except CandidateFailure as failure:
        return str(failure).replace("The returned value", f"Output {at}")
    except InputError as error:
        return str(error)
    return ""


def _text(point: Point) -> str:
    return ", ".join(f"{name}={value}" for name, value in point.items())
