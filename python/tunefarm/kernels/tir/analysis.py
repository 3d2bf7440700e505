"""A TIR kernel's Analysis, and random inputs that suit it."""

from collections.abc import Callable

import numpy as np

from tunefarm.checking.check import Array, is_inexact, numpy_dtype
from tunefarm.checking.problem import poisoned, random_tensor
from tunefarm.kernels.space import Space
from tunefarm.kernels.tir.generated import GENERATOR, GENERATOR_VERSION
from tunefarm.kernels.tir.space import ScheduleSpace
from tunefarm.kernels.workload import Analysis
from tunefarm.records.results import Config
from tunefarm.schedules.spaces import Match
from tunefarm.tvm_api import functions
from tunefarm.tvm_api.compiler import cpu_features
from tunefarm.tvm_api.scheduling import Scheduler, stored_form


def analyse(
    scheduler: Scheduler, template: str | None, untuned: Config, has_reference: bool, match: Match | None
) -> Analysis:
    module = scheduler.module
    function = module["main"]
    tensors = functions.tensors_of(function)
    outputs = functions.written_arguments(function)
    reference = functions.unscheduled_reference(module, outputs)
    return Analysis(
        identity=(functions.as_text(module), template),
        space=_space(scheduler, match),
        baseline=untuned,
        inputs=lambda rng: sound_inputs(
            rng, tensors, outputs, None if has_reference else reference, functions.may_index(function)
        ),
        outputs=outputs,
        reference=reference,
        reduction_length=functions.reduction_length(function),
        flops=functions.estimate_flops(module),
        module=stored_form(scheduler.original),
        cpu_features=cpu_features(scheduler.target),
    )


def _space(scheduler: Scheduler, match: Match | None) -> ScheduleSpace | None:
    if (knobs := scheduler.knobs()) is None:
        return None
    sketches = [Space(each) for each in knobs]
    if match is None:
        return ScheduleSpace(sketches)
    generated = Space({GENERATOR: [GENERATOR_VERSION], **match.knobs})
    return ScheduleSpace(sketches, generated, {GENERATOR: GENERATOR_VERSION, **match.first})


def sound_inputs(
    rng: np.random.Generator,
    tensors: list[tuple[str, tuple[int, ...]]],
    outputs: list[int],
    reference: Callable[..., list[Array]] | None,
    indexing: bool = True,
) -> list[Array]:
    """Random arguments. Floats take both signs, unless a root or a log would then give NaN."""
    # An integer may index any axis of any argument.
    index_bound = min((extent for _, shape in tensors for extent in shape), default=1)
    arrays = [random_tensor(rng, numpy_dtype(dtype), shape, index_bound) for dtype, shape in tensors]
    if (
        not indexing
    ):  # One axis of extent 1 would leave nothing but zeros, which check nothing and divide badly.
        arrays = [
            np.asarray(rng.integers(1, 12, each.shape)).astype(each.dtype)
            if each.dtype.kind in "iu"
            else each
            for each in arrays
        ]
    if reference is None:
        return arrays

    def is_finite(arguments: list[Array]) -> bool:
        return all(np.isfinite(answer.astype(np.float64)).all() for answer in reference(*arguments))

    if is_finite(
        [poisoned(each) if index in outputs else each for index, each in enumerate(arrays)]
    ) or is_finite(arrays):
        return arrays
    return [
        (np.abs(each) * 0.5 + 0.5).astype(each.dtype) if is_inexact(each.dtype.name) else each
        for each in arrays
    ]
