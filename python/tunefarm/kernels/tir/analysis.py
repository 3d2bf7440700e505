"""A TIR kernel's Analysis."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tunefarm.checking.derived import DerivedInputs
from tunefarm.checking.problem import Checking
from tunefarm.codegen.spaces import Match
from tunefarm.kernels.space import Space
from tunefarm.kernels.tir.generated import GENERATOR, GENERATOR_VERSION
from tunefarm.kernels.tir.space import ScheduleSpace
from tunefarm.kernels.workload import Analysis
from tunefarm.records.results import Config
from tunefarm.support.errors import InputError
from tunefarm.tvm_api import domains, functions
from tunefarm.tvm_api.compiler import cpu_features
from tunefarm.tvm_api.reference import UnscheduledReference
from tunefarm.tvm_api.scheduling import Scheduler, stored_form


def analyse(
    scheduler: Scheduler,
    template: str | None,
    untuned: Config,
    match: Match | None,
    is_ranged: bool,
    weights: Sequence[int],
) -> Analysis:
    module = scheduler.module
    # MetaSchedule's sketches are for fixed extents.
    knobs = [] if is_ranged and template is None else scheduler.knobs()
    return replace(
        analyse_inputs(module, weights),
        identity=(functions.as_text(module), template),
        space=None if knobs is None else _space(knobs, match, untuned),
        baseline=untuned,
        flops=functions.estimate_flops(module),
        module=stored_form(scheduler.original),
        cpu_features=cpu_features(scheduler.target),
    )


def require_constants(scheduler: Scheduler, constants: Sequence[int], is_ranged: bool) -> None:
    if not constants:
        return
    if is_ranged or scheduler.target["kind"] != "llvm":
        raise InputError(
            "constants= is for one size on a CPU. Leave it out, "
            "or for a range of sizes tune the kernel as a model."
        )
    count, outputs = len(scheduler.module["main"].params), functions.output_arguments(scheduler.module)
    inputs = [position for position in range(count) if position not in outputs]
    if not set(constants) <= set(inputs):
        raise InputError(f"constants={list(constants)} must name inputs, which are the arguments {inputs}.")


def analyse_inputs(module: Any, weights: Sequence[int]) -> Analysis:
    function, outputs = module["main"], functions.output_arguments(module)
    reference = UnscheduledReference(module, outputs)
    inputs = DerivedInputs(functions.tensors_of(function), domains.uses_of(function), reference, weights)
    return Analysis(None, inputs=inputs, checking=checking_of(function, outputs, reference, inputs))


def checking_of(
    function: Any, outputs: list[int], reference: Callable[..., Any] | None, inputs: DerivedInputs
) -> Checking:
    return Checking(
        outputs=outputs,
        reference=reference,
        reduction_length=functions.reduction_length(function),
        overwrites=domains.overwrites_outputs(function, outputs),
        sums_narrowly=isinstance(reference, UnscheduledReference)
        and domains.sums_narrowly(function, outputs),
        structural=inputs.structural,
    )


def _space(knobs: list[dict[str, list[Any]]], match: Match | None, untuned: Config) -> ScheduleSpace:
    sketches = [Space(each) for each in knobs]
    if match is None:
        return ScheduleSpace(sketches or [Space({name: [value] for name, value in untuned.items()})])
    generated = Space({GENERATOR: [GENERATOR_VERSION], **match.knobs})
    return ScheduleSpace(sketches, generated, {GENERATOR: GENERATOR_VERSION, **match.first})
