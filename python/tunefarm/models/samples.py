"""What a library is checked on: inputs, the reference's answers, and how far from those it may be."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tunefarm.checking.arguments import Argument, Blobs
from tunefarm.checking.check import Array, is_inexact
from tunefarm.checking.precision import root_mean_square, widened
from tunefarm.ir.graph import Graph
from tunefarm.models.exercising import Draws
from tunefarm.models.imported import Imported, Run
from tunefarm.models.stretches import Stretches, has_hidden_quantization
from tunefarm.records.lines import digest
from tunefarm.support.errors import InputError

# Each element may be off by this share of its own size, plus that of the output's root mean square.
TOLERANCES = {"float32": 5e-4, "float16": 2e-2, "bfloat16": 8e-2}
_HIDDEN_QUANTIZATION = 5e-2  # For a model that rounds to 8 bits where no checkpoint can stand.
_SENSITIVITY = 8.0  # On wide inputs, how many times the reference's own change under rounding is allowed too.
_TAIL = 1e-6  # Far out, onnxruntime's sigmoid, tanh and erf are right only to about this, not relatively.
_MASKED = 1e30  # Numbers this large stand for places that are left out.


@dataclass(frozen=True)
class Sample:
    """An element may be off by `share` of its own size, plus its output's `slack`.

    Wide inputs come with `nudged` ones, which show how sensitive the model is to rounding there.
    """

    inputs: Sequence[Array]
    outputs: Sequence[Array]
    share: float
    slack: Sequence[float]
    nudged: Sequence[Array] = ()

    def described(self) -> tuple[tuple[Argument, ...], Blobs]:
        blobs: dict[str, bytes] = {}

        def stored(array: Array) -> str:
            data = array.tobytes()
            blobs[name := digest(data)] = data
            return name

        given = [
            Argument(role="input", dtype=n.dtype.name, shape=n.shape, initial=stored(n)) for n in self.inputs
        ]
        wanted = [self.argument(n, stored(each)) for n, each in enumerate(self.outputs)]
        return (*given, *wanted), blobs

    def argument(self, n: int, blob: str | None = None) -> Argument:
        """Of an output."""
        dtype, shape = self.outputs[n].dtype.name, self.outputs[n].shape
        return Argument(
            role="returned",
            dtype=dtype,
            shape=shape,
            expected=blob,
            rtol=self.share * is_inexact(dtype),
            atol=self.slack[n],
        )


@dataclass(frozen=True)
class Tolerance:
    share: float
    least_slack: float

    @classmethod
    def of(cls, graph: Graph) -> "Tolerance":
        """By the coarsest rounding in the model."""
        nodes = graph.nodes()
        share = max(TOLERANCES.get(kind, 0) for kind in {"float32", *(node.dtype for node in nodes)})
        saturates = any(node.op in ("sigmoid", "tanh", "erf") for node in nodes)
        return cls(max(share, _HIDDEN_QUANTIZATION * has_hidden_quantization(graph)), _TAIL * saturates)

    def sample(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sample:
        slack = [max(self.share * magnitude(n), self.least_slack) * is_inexact(n.dtype.name) for n in outputs]
        return Sample(inputs, outputs, self.share, slack)


def magnitude(values: Array) -> float:
    numbers = widened(values)
    return root_mean_square(numbers[np.abs(numbers) < _MASKED])


def own_samples(model: Imported, examples: Sequence[Sequence[Array]]) -> list[Sample]:
    try:
        answers = [model.reference.run(*each) for each in examples]
    except Exception as error:
        raise InputError(
            f"{model.reference.name} cannot run the model on the example inputs: {str(error).strip()[:500]}"
        ) from None
    return list(map(Tolerance.of(model.graph).sample, examples, answers))


def drawn_samples(
    model: Imported,
    sizes: Mapping[str, int],
    *,
    wide: bool = True,
    example: Sequence[Array] = (),
    needed: bool = True,
) -> list[Sample]:
    """At those values of the ranged sizes. Unless they are `needed`, a model that takes none is no error."""
    run, tolerance = model.reference.run, Tolerance.of(model.graph)
    draws, samples, failure = Draws(model.graph, sizes, run, example), [], None
    for padded in (False, True)[: 1 + draws.has_masks]:
        try:
            inputs = draws.ordinary(padded=padded)
            samples.append(tolerance.sample(inputs, run(*inputs)))
        except Exception as error:
            failure = error
    if not samples and needed:
        raise InputError(
            f"{model.reference.name} cannot run the model on seeded inputs: {str(failure).strip()[:500]}. "
            "Give inputs of your own with --inputs (example_inputs= in Python)."
        )
    samples = [each for each in samples if not any((n != n).any() for n in each.outputs)] or samples
    if wide and samples:
        first = samples[0]
        for inputs in draws.wider(list(first.inputs), from_end=model.reference.checks_indices):
            with contextlib.suppress(Exception):  # They are outside the model's domain.
                samples += _wide_samples(first, run, inputs, draws.nudged(inputs))
    return samples


def _wide_samples(first: Sample, run: Run, inputs: list[Array], nudged: list[Array]) -> list[Sample]:
    """None where the reference overflows. Where it is sensitive to rounding, so may the library be."""
    outputs, slack = run(*inputs), []
    for own, other, usual, least in zip(outputs, run(*nudged), first.outputs, first.slack, strict=True):
        is_finite = np.isfinite(widened(own)) & np.isfinite(widened(other))
        if own.shape != usual.shape or (is_finite < np.isfinite(widened(usual))).any():
            return []
        ordinary = max(first.share * magnitude(own), least) * is_inexact(own.dtype.name)
        slack.append(ordinary + _spread(own, other))
    return [Sample(inputs, outputs, first.share, slack, nudged)]


def _spread(one: Array, other: Array) -> float:
    with np.errstate(all="ignore"):
        change = np.abs(widened(one) - widened(other))
    return _SENSITIVITY * float(change.max(where=np.isfinite(change), initial=0))


def exposed_run(model: Imported, stretches: Stretches) -> Run:
    """The reference's values at the checkpoints."""
    assert model.reference.exposing
    run, count = model.reference.exposing(stretches.names), len(stretches.names)
    return lambda *inputs: stretches.arranged(run(*inputs)[-count:])


def by_stretches(checkpoints: Run, samples: Sequence[Sample]) -> list[Sample]:
    """The same inputs for the cut model. A quantized value may be one step off, and no more."""
    found = []
    for each in samples:
        values = checkpoints(*each.inputs)
        pairs = zip(values, checkpoints(*each.nudged) if each.nudged else values, strict=True)
        slack = [*each.slack, *(max(each.share * magnitude(a), 1.0) + _spread(a, b) for a, b in pairs)]
        found.append(Sample([*each.inputs, *values], [*each.outputs, *values], each.share, slack))
    return found


def roughly(samples: Sequence[Sample]) -> list[Sample]:
    """For a quantized model as a whole, in which one rounding that falls the other way changes all that
    follows.
    """

    def largest(values: Array) -> float:
        sizes = np.abs(widened(values))
        return float(sizes.max(where=sizes < _MASKED, initial=0))

    slack = [max(map(largest, outputs)) for outputs in zip(*(each.outputs for each in samples), strict=True)]
    # An integer may be a choice, such as a class, which can then be any other.
    kinds = [is_inexact(each.dtype.name) for each in samples[0].outputs] if samples else []
    return [
        replace(each, slack=[n if is_real else _MASKED for n, is_real in zip(slack, kinds, strict=True)])
        for each in samples
    ]
