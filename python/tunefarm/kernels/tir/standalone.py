"""Building and checking TIR that comes with no workload file. Importing this loads TVM's compiler."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from tunefarm.checking.arguments import Blobs
from tunefarm.checking.problem import Checking, describe_arguments
from tunefarm.kernels import targets
from tunefarm.kernels.prepare import INPUT_SEED
from tunefarm.kernels.tir import analysis, compiler
from tunefarm.kernels.tir.compiler import ms, plain, tvm
from tunefarm.kernels.tir.interface import OPERATORS, Interface, Layout, Signature
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import InvalidConfig, Plan
from tunefarm.protocol.requests import Problem
from tunefarm.records.lines import WorkloadInfo, fingerprint
from tunefarm.support.errors import InputError

_REWRITES_LAYOUT = "meta_schedule.layout_rewrite_preproc"
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Min", "Max")


def stored_module(info: WorkloadInfo) -> Any:
    """The unscheduled module that a log holds."""
    try:
        return ms.database.Workload.from_json(list(info.module or ())).mod
    except Exception as error:
        raise InputError(
            f"TVM {tvm.__version__} cannot load the program of {info.name!r}, which another release may "
            f"have saved ({str(error).strip()[:200]}). Tune that workload again."
        ) from None


def load_intrinsics(trace: Any, target: targets.Target) -> None:
    """Registers the tensor intrinsics that a stored trace may name."""
    if any(instruction[0] == "Tensorize" for instruction in trace[0]):
        with compiler.only_intrinsics_for(target, tensor_cores=target["kind"] == "cuda"):
            pass  # They stay registered.


def replay(module: Any, trace: Any, target: targets.Target) -> Any:
    """The schedule that a stored trace makes of `module`. Raises InvalidConfig."""
    schedule = tvm.s_tir.Schedule(module, seed=1, error_render_level="fast")
    try:
        load_intrinsics(trace, target)
        tvm.s_tir.schedule.Trace.apply_json_to_schedule(trace, schedule)
    except Exception as error:
        raise InvalidConfig(f"The recorded trace cannot be applied: {error}") from None
    return schedule


def plan(
    module: Any, target: targets.Target, toolchain: Toolchain, *, prepacked: bool, **recipe: Any
) -> Plan:
    """A plan whose recipe holds the Interface. With `prepacked`, weights are repacked by the caller."""
    interface = interface_of(module, target)
    if prepacked and interface.layouts:
        module = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module)
    return compiler.plan(module, target, toolchain, {"interface": interface, **recipe})


def entry_function(module: Any) -> Any:
    functions = {
        str(name.name_hint): function
        for name, function in module.functions_items()
        if isinstance(function, tvm.tirx.PrimFunc)
    }
    marked = (each for each in functions.values() if each.attrs.get("tirx.is_entry_func"))
    found = next(marked, functions.get("main", next(iter(functions.values()), None)))
    if found is None:
        raise ValueError("The module has no PrimFunc.")
    return found


def signature_of(function: Any) -> Signature:
    """Empty unless every parameter is a tensor of fixed shape."""
    shapes: list[Any] = [getattr(parameter.ty, "shape", None) for parameter in function.params]
    if any(shape is None or not all(isinstance(n, tvm.tirx.IntImm) for n in shape) for shape in shapes):
        return ()
    return tuple(
        (str(parameter.dtype), tuple(map(int, shape)))
        for parameter, shape in zip(function.params, shapes, strict=True)
    )


def likeness_of(function: Any) -> str:
    """What scheduling leaves alone: the parameters, and the kinds of arithmetic done on real numbers."""

    def on_reals(kind: type) -> list[Any]:
        return [node for node in analysis.nodes(function.body, kind) if "float" in str(node.ty)]

    arithmetic = [name for name in _ARITHMETIC if on_reals(getattr(tvm.tirx, name))]
    calls = sorted({str(getattr(call.op, "name", "")) for call in on_reals(tvm.ir.Call)})
    names = [str(parameter.name) for parameter in function.params]
    return fingerprint(names, signature_of(function), arithmetic, calls)


def interface_of(module: Any, target: targets.Target) -> Interface:
    function = entry_function(module)
    layouts = []
    for block in analysis.nodes(function.body, tvm.s_tir.SBlock):
        if _REWRITES_LAYOUT in block.annotations:
            store, load = block.body, block.body.value
            places = tuple(_place(index, list(load.indices)) for index in store.indices)
            layouts += [
                Layout(position, tuple(map(int, store.buffer.shape)), places)
                for position, parameter in enumerate(function.params)
                if parameter.same_as(load.source)
            ]
    return Interface(
        signature=signature_of(function),
        outputs=tuple(analysis.written_arguments(function)) or None,
        layouts=tuple(layouts),
        likeness=likeness_of(function),
        cpu_features=compiler.cpu_features(target),
    )


def _place(index: Any, axes: list[Any]) -> Any:
    kind = type(index).__name__
    if kind == "IntImm":
        return int(index)
    if kind == "Cast":
        return _place(index.value, axes)
    if kind in OPERATORS:
        return [kind, _place(index.a, axes), _place(index.b, axes)]
    for position, axis in enumerate(axes):
        if axis.same_as(index):
            return ["axis", position]
    raise ValueError(f"A weight's layout uses the index {index}, which cannot be followed.")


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
    indexing = function is None or analysis.may_index(function)
    length = None if function is None else analysis.reduction_length(function)
    rng = np.random.default_rng(INPUT_SEED)
    tensors, outputs = list(interface.signature), list(interface.outputs or ())
    values = analysis.sound_inputs(rng, tensors, outputs, reference, indexing)
    checking = Checking(outputs=interface.outputs, reference=reference, reduction_length=length)
    arguments, blobs = describe_arguments(values, checking)
    problem = Problem(
        key=key,
        arguments=arguments,
        device_type=targets.device_type_of(target),
        threads=max(int(target.get("num-cores", 1)), 1),
        machine=targets.machine_of(target),
        cpu_features=interface.cpu_features,
    )
    return problem, blobs


def checked_problem(key: str, function: Any, target: targets.Target) -> tuple[Problem, Blobs]:
    """The problem whose answer is what `function` gives unscheduled. It runs a kernel: use a worker."""
    module = compiler.as_module(function)
    interface = msgspec.structs.replace(interface_of(module, target), layouts=())
    if not (interface.signature and interface.outputs):
        raise InputError("A TIR reference must take only tensors of fixed shape, and write at least one.")
    reference = analysis.unscheduled_reference(module, list(interface.outputs))
    return problem_of(key, interface, target, reference, module["main"])


def workload_key(stored: tuple[str, str] | None, target: targets.Target, cold: bool) -> str:
    return fingerprint("metaschedule", stored and stored[0], target, cold)


def workload_info(module: Any, name: str, target: targets.Target, cold: bool = False) -> WorkloadInfo:
    """The log's line for a task of MetaSchedule's."""
    stored_hash, stored = plain(ms.database.Workload(module).as_json())
    return WorkloadInfo(
        key=workload_key((stored_hash, stored), target, cold),
        name=name,
        kind="tir",
        target=target,
        arguments=[(dtype, list(shape)) for dtype, shape in signature_of(entry_function(module))],
        flops=analysis.estimate_flops(module),
        cold=cold,
        module=(stored_hash, stored),
    )
