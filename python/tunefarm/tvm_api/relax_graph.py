"""A model as a Relax module: fusing it, finding and replacing its functions, and compiling it."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunefarm.support.errors import InputError
from tunefarm.tvm_api import compiler, targets
from tunefarm.tvm_api.functions import nodes
from tunefarm.tvm_api.modules import tvm

# isort: split
from tvm import relax  # After our own import of TVM, which is the quick one.


def fuse(module: Any, target: targets.Target) -> Any:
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


def lower(module: Any, target: targets.Target) -> Any:
    with tvm.target.Target(target):
        return relax.get_pipeline("default")(module)


def compile_objects(module: Any, target: targets.Target, folder: Path) -> list[Path]:
    """The object files of a model that has been through `lower`."""
    executable = relax.build(module, tvm.target.Target(target), relax_pipeline=None)
    if in_python := sorted(set(re.findall(r"relax\.run\.(\w+)", executable.as_text()))):
        raise InputError(
            f"TVM does not compile these operators, but runs them in Python: {', '.join(in_python)}. "
            "Export the model without them."
        )
    return compiler.objects_of(executable.mod, folder)


def call_counts(module: Any) -> Counter[str]:
    """How many places in the Relax functions call each function, directly or through call_tir."""
    return Counter(
        str(callee.name_hint)
        for _, function in module.functions_items()
        if isinstance(function, relax.Function)
        for call in nodes(function.body, relax.Call)
        for callee in (call.op, *list(call.args)[:1])
        if isinstance(callee, tvm.ir.GlobalVar)
    )


def is_scheduled(function: Any) -> bool:
    return bool(function.attrs.get("tirx.is_scheduled"))


def replace_function(module: Any, name: str, scheduled: Any) -> Any:
    """Puts a scheduled function into the model under `name`. Returns it as the model holds it."""
    function = scheduled.with_attr("tirx.is_scheduled", True).without_attr("global_symbol")
    module.update_func(module.get_global_var(name), function)
    return function


def runnable_here(module: Any) -> Callable[..., Any]:
    """The untuned model as a function of arrays. This machine may be unable to run the target's code."""
    main = relax.VirtualMachine(relax.build(module, "llvm"), tvm.cpu())["main"]
    return lambda *arrays: main(*map(tvm.runtime.tensor, arrays))
