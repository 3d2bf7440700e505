"""Splitting a model into tasks, and compiling it with and without their schedules. This runs in a worker."""

import pickle
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tunefarm.checking.arguments import Blobs, blob_name
from tunefarm.checking.check import Array
from tunefarm.checking.problem import Checking, describe_arguments
from tunefarm.kernels import targets
from tunefarm.kernels.prepare import INPUT_SEED
from tunefarm.kernels.tir import analysis, compiler
from tunefarm.kernels.tir.compiler import tvm, tvm_ffi
from tunefarm.kernels.tir.kernel import TirKernel
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import InvalidConfig
from tunefarm.models.importing import input_tensors, relax, relax_module
from tunefarm.models.loaded import arrays_of
from tunefarm.models.parts import Choice, Network, Part
from tunefarm.pool import Scratch
from tunefarm.protocol.requests import Problem
from tunefarm.records.lines import fingerprint
from tunefarm.support.errors import InputError, SetupError, TunefarmError


def load_network(
    model: str | bytes, sizes: dict[str, Any], target: targets.Target, toolchain: Toolchain
) -> Network:
    target = compiler.complete_target(target)
    if toolchain.compiler(target) is None:
        raise SetupError("A model for another architecture is linked here. Name a --cross-compiler.")
    module = relax_module(model, sizes)
    tensors = input_tensors(module)
    try:  # Compiling now names an operator that TVM cannot lower before any time goes on tuning.
        module = _fused(module, target)
        library = _library(_lowered(module, target), target, toolchain)
        problem, blobs = _problem(module, tensors, target)
    except TunefarmError:
        raise
    except Exception as error:
        raise InputError(f"TVM cannot compile and run the model: {str(error).strip()[:1000]}") from None
    return Network(target, _parts(module), problem, blobs, pickle.dumps(module), library)


def tuned_library(fused: bytes, choices: list[Choice], target: targets.Target, toolchain: Toolchain) -> bytes:
    module = pickle.loads(fused)
    present = _functions(module)
    wanted = {}
    for choice in choices:
        kernel = choice.spec.source.load().kernel
        assert isinstance(kernel, TirKernel)
        scheduler = kernel.scheduler(choice.spec)
        try:
            scheduled = scheduler.apply(choice.config).mod["main"].with_attr("tirx.is_scheduled", True)
        except InvalidConfig as error:
            raise _not_applied(choice.names[0], str(error)) from None
        for name in choice.names:
            if name not in present or not _same(present[name], scheduler.original["main"]):
                raise _not_applied(name, "The model has no such function.")
            wanted[name] = scheduled
            module.update_func(module.get_global_var(name), scheduled.without_attr("global_symbol"))
    lowered = _lowered(module, target)
    final, calls = _functions(lowered), _calls(lowered)
    for name, scheduled in wanted.items():
        if not (calls[name] and _same(final[name], scheduled)):
            raise _not_applied(name, "The compiled model does not call it.")
    return _library(lowered, target, toolchain)


def _not_applied(name: str, why: str) -> TunefarmError:
    return TunefarmError(f"The tuned schedule of {name} was not applied. {why} Tune it with a new log.")


def _fused(module: Any, target: targets.Target) -> Any:
    steps = [
        relax.transform.DecomposeOpsForInference(),
        relax.backend.DispatchSampling(),
        relax.backend.DispatchSortScan(),
        relax.get_pipeline("zero"),
        # A reshape becomes a view in the end, so its function must not be taken for a task.
        relax.transform.RewriteDataflowReshape(),
        relax.transform.DeadCodeElimination(),
    ]
    with tvm.target.Target(target):
        for step in steps:
            module = step(module)
    return module


def _lowered(module: Any, target: targets.Target) -> Any:
    with tvm.target.Target(target):
        return relax.get_pipeline("default")(module)


def _library(lowered: Any, target: targets.Target, toolchain: Toolchain) -> bytes:
    executable = relax.build(lowered, tvm.target.Target(target), relax_pipeline=None)
    if in_python := sorted(set(re.findall(r"relax\.run\.(\w+)", executable.as_text()))):
        raise InputError(
            f"TVM does not compile these operators, but runs them in Python: {', '.join(in_python)}. "
            "Export the model without them."
        )
    objects: list[Path] = []
    scratch = Scratch()
    try:
        executable.mod.export_library(
            str(scratch.path / "unused.so"),
            fcompile=lambda _, paths: objects.extend(map(Path, paths)),
            workspace_dir=str(scratch.path),
        )
        return toolchain.link(objects, target, scratch.path).read_bytes()
    finally:
        scratch.close()


def _functions(module: Any) -> dict[str, Any]:
    named = {str(name.name_hint): function for name, function in module.functions_items()}
    return {name: named[name] for name in sorted(named) if isinstance(named[name], tvm.tirx.PrimFunc)}


def _calls(module: Any) -> Counter[str]:
    """How many places in the Relax functions call each function, directly or through call_tir."""
    return Counter(
        str(callee.name_hint)
        for _, function in module.functions_items()
        if isinstance(function, relax.Function)
        for call in analysis.nodes(function.body, relax.Call)
        for callee in (call.op, *list(call.args)[:1])
        if isinstance(callee, tvm.ir.GlobalVar)
    )


def _normal(function: Any) -> Any:
    return compiler.as_module(function.without_attr("op_pattern"))["main"]


def _same(one: Any, other: Any) -> bool:
    return bool(tvm_ffi.structural_equal(_normal(one), _normal(other)))


def _parts(module: Any) -> list[Part]:
    functions, calls = _functions(module), _calls(module)
    by_hash: dict[int, list[list[str]]] = defaultdict(list)
    for name, function in functions.items():
        if calls[name] and not function.attrs.get("tirx.is_scheduled"):
            groups = by_hash[tvm_ffi.structural_hash(_normal(function))]
            if equals := next((group for group in groups if _same(functions[group[0]], function)), None):
                equals.append(name)
            else:
                groups.append([name])
    return [
        Part(tuple(names), sum(calls[name] for name in names), pickle.dumps(_normal(functions[names[0]])))
        for groups in by_hash.values()
        for names in groups
    ]


def _problem(
    module: Any, tensors: list[tuple[str, tuple[int, ...]]], target: targets.Target
) -> tuple[Problem, Blobs]:
    reference, calls = _reference(module), _calls(module)
    inputs = analysis.sound_inputs(np.random.default_rng(INPUT_SEED), tensors, [], reference)
    terms = sum(calls[name] * analysis.reduction_length(each) for name, each in _functions(module).items())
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
    """The untuned model on this machine, which may be unable to run the target's code."""
    main = relax.VirtualMachine(relax.build(module, "llvm"), tvm.cpu())["main"]
    return lambda *arrays: [each.copy() for each in arrays_of(main(*map(tvm.runtime.tensor, arrays)))]
