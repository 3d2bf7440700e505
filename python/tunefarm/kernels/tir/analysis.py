"""A TIR kernel's Analysis."""

from collections.abc import Callable
from typing import Any

from tunefarm.checking.derived import DerivedInputs
from tunefarm.checking.problem import Checking
from tunefarm.kernels.space import Space
from tunefarm.kernels.tir.space import ScheduleSpace
from tunefarm.kernels.workload import Analysis
from tunefarm.records.results import Config
from tunefarm.tvm_api import domains, functions
from tunefarm.tvm_api.compiler import cpu_features
from tunefarm.tvm_api.reference import UnscheduledReference
from tunefarm.tvm_api.scheduling import Scheduler, stored_form


def analyse(scheduler: Scheduler, template: str | None, untuned: Config) -> Analysis:
    module = scheduler.module
    function = module["main"]
    reference = UnscheduledReference(module, functions.written_arguments(function))
    inputs = DerivedInputs(functions.tensors_of(function), domains.uses_of(function), reference)
    knobs = scheduler.knobs()
    return Analysis(
        identity=(functions.as_text(module), template),
        space=None if knobs is None else ScheduleSpace([Space(each) for each in knobs]),
        baseline=untuned,
        inputs=inputs,
        checking=checking_of(function, reference, inputs),
        flops=functions.estimate_flops(module),
        module=stored_form(scheduler.original),
        cpu_features=cpu_features(scheduler.target),
    )


def checking_of(function: Any, reference: Callable[..., Any] | None, inputs: DerivedInputs) -> Checking:
    outputs = functions.written_arguments(function)
    return Checking(
        outputs=outputs,
        reference=reference,
        reduction_length=functions.reduction_length(function),
        overwrites=domains.overwrites_outputs(function, outputs),
        sums_narrowly=domains.sums_narrowly(function, outputs),
        structural=inputs.structural,
    )
