"""Splitting a model into tasks, and compiling it with and without their schedules. This runs in a worker."""

import pickle
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from tunefarm.checking.arguments import Blobs, blob_name
from tunefarm.checking.check import Array
from tunefarm.checking.derived import DerivedInputs, Uses
from tunefarm.checking.problem import INPUT_SEED, Checking, describe_arguments
from tunefarm.kernels.tir import building
from tunefarm.kernels.tir.kernel import TirKernel
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.models.loaded import arrays_of
from tunefarm.models.parts import Choice, Network, Part
from tunefarm.pool import Scratch
from tunefarm.protocol.requests import Problem
from tunefarm.records.lines import fingerprint
from tunefarm.support.errors import InputError, InvalidConfig, SetupError, TunefarmError
from tunefarm.tvm_api import compiler, relax_graph, targets
from tunefarm.tvm_api.functions import by_name, normalised, reduction_length, same_function
from tunefarm.tvm_api.relax_import import input_tensors, relax_module


def load_network(
    model: str | bytes, sizes: dict[str, Any], target: targets.Target, toolchain: Toolchain
) -> Network:
    target = building.complete_target(target)
    if toolchain.compiler(target) is None:
        raise SetupError("A model for another architecture is linked here. Name a --cross-compiler.")
    module = relax_module(model, sizes)
    tensors = input_tensors(module)
    try:  # Compiling now names an operator that TVM cannot lower before any time goes on tuning.
        module = relax_graph.fuse(module, target)
        library = _library(relax_graph.lower(module, target), target, toolchain)
        problem, blobs = _problem(module, tensors, target)
    except TunefarmError:
        raise
    except Exception as error:
        raise InputError(f"TVM cannot compile and run the model: {str(error).strip()[:1000]}") from None
    return Network(target, _parts(module), problem, blobs, pickle.dumps(module), library)


def tuned_library(fused: bytes, choices: list[Choice], target: targets.Target, toolchain: Toolchain) -> bytes:
    module = pickle.loads(fused)
    present = by_name(module)
    wanted = {}
    for choice in choices:
        kernel = choice.spec.source.load().kernel
        assert isinstance(kernel, TirKernel)
        scheduler = kernel.scheduler(choice.spec)
        try:
            scheduled = scheduler.apply(choice.config).mod["main"]
        except InvalidConfig as error:
            raise _not_applied(choice.names[0], str(error)) from None
        for name in choice.names:
            if name not in present or not same_function(present[name], scheduler.original["main"]):
                raise _not_applied(name, "The model has no such function.")
            wanted[name] = relax_graph.replace_function(module, name, scheduled)
    lowered = relax_graph.lower(module, target)
    final, calls = by_name(lowered), relax_graph.call_counts(lowered)
    for name, scheduled in wanted.items():
        if not (calls[name] and same_function(final[name], scheduled)):
            raise _not_applied(name, "The compiled model does not call it.")
    return _library(lowered, target, toolchain)


def _not_applied(name: str, why: str) -> TunefarmError:
    return TunefarmError(f"The tuned schedule of {name} was not applied. {why} Tune it with a new log.")


def _library(lowered: Any, target: targets.Target, toolchain: Toolchain) -> bytes:
    with Scratch() as scratch:
        objects = relax_graph.compile_objects(lowered, target, scratch.path)
        return toolchain.link(objects, target, scratch.path).read_bytes()


def _parts(module: Any) -> list[Part]:
    functions, calls = by_name(module), relax_graph.call_counts(module)
    by_hash: dict[int, list[list[str]]] = defaultdict(list)
    for name, function in functions.items():
        if calls[name] and not relax_graph.is_scheduled(function):
            groups = by_hash[compiler.program_hash(normalised(function))]
            if equals := next(
                (group for group in groups if same_function(functions[group[0]], function)), None
            ):
                equals.append(name)
            else:
                groups.append([name])
    return [
        Part(
            tuple(names),
            sum(calls[name] for name in names),
            pickle.dumps(normalised(functions[names[0]])),
        )
        for groups in by_hash.values()
        for names in groups
    ]


def _problem(
    module: Any, tensors: list[tuple[str, tuple[int, ...]]], target: targets.Target
) -> tuple[Problem, Blobs]:
    reference, calls = _reference(module), relax_graph.call_counts(module)
    inputs = DerivedInputs(tensors, Uses(), reference)(np.random.default_rng(INPUT_SEED))
    terms = sum(calls[name] * reduction_length(each) for name, each in by_name(module).items())
    # Every layer may magnify the rounding errors of those before it.
    checking = Checking(reference=reference, reduction_length=terms * calls.total(), may_return=True)
    arguments, blobs = describe_arguments(inputs, checking)
    problem = Problem(
        key=fingerprint("model", blob_name(b"".join(blobs.values())), target),
        arguments=arguments,
        threads=target["num-cores"],
        machine=targets.machine_of(target),
        cpu_features=compiler.cpu_features(target),
    )
    return problem, blobs


def _reference(module: Any) -> Callable[..., list[Array]]:
    main = relax_graph.runnable_here(module)
    return lambda *arrays: [each.copy() for each in arrays_of(main(*arrays))]
