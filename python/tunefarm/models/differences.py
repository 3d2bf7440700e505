"""Finds the first of a model's operators whose output differs from the reference's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tunefarm.checking.check import Answer, Array
from tunefarm.ir.graph import Graph
from tunefarm.models.exercising import at_sizes
from tunefarm.models.imported import Imported, Run
from tunefarm.models.passes.pipeline import optimised
from tunefarm.models.samples import Tolerance
from tunefarm.models.stretches import stretches_of


def first_difference(
    model: Imported, inputs: Sequence[Array], sizes: Mapping[str, int], runnable: Callable[[Graph], Run]
) -> str:
    """A sentence for the check's message. It compiles the model again, with every tensor as an output."""
    needed = set(model.graph.nodes())
    named = {name: pair for name, pair in model.named.items() if pair[1] in needed and pair[1].data is None}
    if not named or model.reference.exposing is None:
        return ""
    exposed = replace(model.graph, outputs=tuple(node for _, node in named.values()), faults=())
    exposed = optimised(replace(exposed, nesting=list(range(len(named)))))
    expected = dict(zip(named, model.reference.exposing(list(named))(*inputs)[-len(named) :], strict=True))
    given = list(inputs)
    if stretches := stretches_of(exposed):
        exposed = stretches.graph
        given += stretches.arranged([expected[name] for name in stretches.names])
    results = runnable(exposed)(*given)
    got = dict(zip(named, results, strict=False))
    own_steps = dict(zip(stretches.names, results[len(named) :], strict=True)) if stretches else {}
    wanted_steps = dict(zip(own_steps, given[len(inputs) :], strict=True))
    tolerance = Tolerance.of(model.graph)
    for name, (operator, node) in named.items():
        pair = (own_steps[name], wanted_steps[name]) if name in own_steps else (got[name], expected[name])
        if (shape := at_sizes(node.shape, sizes)) != expected[name].shape:
            how = f"has the shape {list(shape)}, where {list(expected[name].shape)} is right"
        elif not (how := _how_it_differs(*pair, tolerance, is_quantized=name in own_steps)):
            continue
        return f"The first operator whose output differs is {operator}: it {how}."
    return "Each operator is right when its output is kept, so the fault is in a kernel that joins several."


def _how_it_differs(got: Array, expected: Array, tolerance: Tolerance, *, is_quantized: bool) -> str:
    sample = tolerance.sample((), [expected])
    sample = replace(sample, slack=[1.0]) if is_quantized else sample
    good, _ = Answer(sample.argument(0), expected).compare(got.astype(expected.dtype))
    if good.all():
        return ""
    where = tuple(map(int, np.unravel_index(int(np.argmax(~good)), good.shape)))
    return f"gives {got[where]!s} at {list(where)}, where {expected[where]!s} is right"
