"""Building and checking TIR that comes with no workload file. Importing this loads TVM's compiler."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np

from tunefarm.checking.arguments import Blobs
from tunefarm.checking.derived import DerivedInputs, Uses
from tunefarm.checking.problem import INPUT_SEED, Checking, describe_arguments
from tunefarm.kernels.input_recipe import code_hash, with_recipe
from tunefarm.kernels.preload import COMPILER_PRELOAD
from tunefarm.kernels.tir import analysis, building
from tunefarm.kernels.tir.interface import Interface
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import Plan
from tunefarm.protocol.requests import Problem
from tunefarm.records.lines import WorkloadInfo, fingerprint
from tunefarm.support.errors import InputError
from tunefarm.tvm_api import compiler, domains, functions, scheduling, targets
from tunefarm.tvm_api.reference import UnscheduledReference


def plan(
    module: Any, target: targets.Target, toolchain: Toolchain, *, prepacked: bool, **recipe: Any
) -> Plan:
    """A plan whose recipe holds the Interface. With `prepacked`, weights are repacked by the caller."""
    interface = interface_of(module, target)
    if prepacked and interface.layouts:
        module = functions.without_layout_rewrites(module)
    return building.plan(module, target, toolchain, {"interface": interface, **recipe})


def interface_of(module: Any, target: targets.Target) -> Interface:
    function = functions.entry_function(module)
    return Interface(
        signature=functions.signature_of(function),
        outputs=None
        if functions.lent_arguments(function)
        else tuple(functions.written_arguments(function)) or None,
        layouts=functions.layouts_of(function),
        likeness=functions.likeness_of(function),
        cpu_features=compiler.cpu_features(target),
    )


def problem_of(
    key: str,
    interface: Interface,
    target: targets.Target,
    reference: Callable[..., Any] | None = None,
    function: Any = None,
) -> tuple[Problem, Blobs]:
    """Seeded inputs, and with `reference(*arguments)`, which returns a list, the answer to them.

    `function` is the unscheduled one, if that is known. It tells what inputs and tolerances suit.
    """
    maker = partial(_inputs_and_checking, interface, reference, function)
    draw, checking = maker()
    arguments, blobs = describe_arguments(list(draw(np.random.default_rng(INPUT_SEED))), checking)
    problem = Problem(
        key=key,
        arguments=arguments,
        threads=max(int(target.get("num-cores", 1)), 1),
        cpu_features=interface.cpu_features,
        **targets.requirements_of(target),
    )
    return with_recipe(problem, blobs, maker, COMPILER_PRELOAD, code_hash(reference))


def _inputs_and_checking(
    interface: Interface, reference: Callable[..., Any] | None, function: Any
) -> tuple[DerivedInputs, Checking]:
    uses = Uses() if function is None else domains.uses_of(function)
    inputs = DerivedInputs(interface.signature, uses, reference)
    if function is None:
        return inputs, Checking(outputs=interface.outputs, reference=reference, structural=inputs.structural)
    return inputs, analysis.checking_of(function, list(interface.outputs or ()), reference, inputs)


def checked_problem(key: str, function: Any, target: targets.Target) -> tuple[Problem, Blobs]:
    """The problem whose answer is what `function` gives unscheduled. It runs a kernel: use a worker."""
    module = compiler.as_module(function)
    interface = msgspec.structs.replace(interface_of(module, target), layouts=())
    if interface.signature and not interface.outputs:
        interface = msgspec.structs.replace(interface, outputs=tuple(functions.output_arguments(module)))
    if not (interface.signature and interface.outputs):
        raise InputError("A TIR reference must take only tensors of fixed shape, and write at least one.")
    reference = UnscheduledReference(module, list(interface.outputs))
    return problem_of(key, interface, target, reference, module["main"])


def workload_key(stored: tuple[str, str] | None, target: targets.Target, cold: bool) -> str:
    return fingerprint("metaschedule", stored and stored[0], target, cold)


def workload_info(module: Any, name: str, target: targets.Target, cold: bool = False) -> WorkloadInfo:
    """The log's line for a task of MetaSchedule's."""
    stored = scheduling.stored_form(module)
    return WorkloadInfo(
        key=workload_key(stored, target, cold),
        name=name,
        kind="tir",
        target=target,
        arguments=[
            (dtype, list(shape)) for dtype, shape in functions.signature_of(functions.entry_function(module))
        ],
        flops=functions.estimate_flops(module),
        cold=cold,
        module=stored,
    )
