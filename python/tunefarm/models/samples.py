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
from tunefarm.models.imported import Imported
from tunefarm.models.stretches import Stretches, has_hidden_quantization
from tunefarm.records.lines import digest
from tunefarm.support.errors import InputError

# Each element may be off by this share of its own size, plus that of the output's root mean square.
TOLERANCES = {"float32": 5e-4, "float16": 2e-2, "bfloat16": 8e-2}
_HIDDEN_QUANTIZATION = 5e-2  # For a model that rounds to 8 bits where no checkpoint can stand.
_SENSITIVITY = 4.0  # On wide inputs, how many times the reference's own change under rounding is allowed too.
_MASKED = 1e30  # Numbers this large stand for places that are left out.


@dataclass(frozen=True)
class Sample:
    """An element may be off by `share` of its own size, plus its output's `slack`."""

    inputs: Sequence[Array]
    outputs: Sequence[Array]
    share: float
    slack: Sequence[float]
    is_users: bool = False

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


def tolerance_of(graph: Graph) -> float:
    """By the coarsest rounding in the model."""
    kinds = {node.dtype for node in graph.nodes()} | {"float32"}
    return max(_HIDDEN_QUANTIZATION * has_hidden_quantization(graph), *(TOLERANCES.get(n, 0) for n in kinds))


def magnitude(values: Array) -> float:
    numbers = widened(values)
    return root_mean_square(numbers[np.abs(numbers) < _MASKED])


def sample_of(
    inputs: Sequence[Array], outputs: Sequence[Array], share: float, *, is_users: bool = False
) -> Sample:
    slack = [share * magnitude(each) if is_inexact(each.dtype.name) else 0.0 for each in outputs]
    return Sample(inputs, outputs, share, slack, is_users)


def own_samples(model: Imported, examples: Sequence[Sequence[Array]]) -> list[Sample]:
    try:
        answers = [model.reference.run(*each) for each in examples]
    except Exception as error:
        raise InputError(
            f"{model.reference.name} cannot run the model on the example inputs: {str(error).strip()[:500]}"
        ) from None
    share = tolerance_of(model.graph)
    return [sample_of(*pair, share, is_users=True) for pair in zip(examples, answers, strict=True)]


def drawn_samples(
    model: Imported, sizes: Mapping[str, int], *, wide: bool = True, needed: bool = True
) -> list[Sample]:
    """At those values of the ranged sizes. Unless they are `needed`, a model that takes none is no error."""
    run, share = model.reference.run, tolerance_of(model.graph)
    draws, samples, failure = Draws(model.graph, sizes, run), [], None
    for padded in (False, True)[: 1 + draws.has_masks]:
        try:
            inputs = draws.ordinary(padded=padded)
            samples.append(sample_of(inputs, run(*inputs), share))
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
                samples += _wide_samples(first, inputs, run(*inputs), run(*draws.nudged(inputs)))
    return samples


def _wide_samples(
    first: Sample, inputs: list[Array], outputs: list[Array], nearby: list[Array]
) -> list[Sample]:
    """None where the reference overflows. Where it is sensitive to rounding, so may the library be."""
    slack = []
    for own, other, usual, least in zip(outputs, nearby, first.outputs, first.slack, strict=True):
        if own.shape != usual.shape or any(
            (np.isfinite(widened(n)) < np.isfinite(widened(usual))).any() for n in (own, other)
        ):
            return []
        with np.errstate(all="ignore"):
            change = np.abs(widened(own) - widened(other))
        spread = _SENSITIVITY * float(change.max(where=np.isfinite(change), initial=0))
        slack.append(max(first.share * magnitude(own), least) * is_inexact(own.dtype.name) + spread)
    return [Sample(inputs, outputs, first.share, slack)]


def by_stretches(model: Imported, stretches: Stretches, samples: Sequence[Sample]) -> list[Sample]:
    """The same inputs for the cut model. A quantized value may be one step off, and no more."""
    assert model.reference.exposing
    run, found = model.reference.exposing(stretches.names), []
    for each in samples:
        answers = run(*each.inputs)
        outputs, values = answers[: len(each.outputs)], stretches.arranged(answers[len(each.outputs) :])
        # A nudge of the inputs flips roundings, which says nothing of how sensitive a stretch is.
        plain = sample_of(each.inputs, outputs, each.share).slack
        slack = [max(a, b) for a, b in zip(plain, samples[0].slack, strict=True)]
        slack += [max(each.share * magnitude(value), 1.0) for value in values]
        found.append(replace(each, inputs=[*each.inputs, *values], outputs=[*outputs, *values], slack=slack))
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
