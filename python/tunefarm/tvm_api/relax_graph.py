"""A model as a Relax module that calls TIR functions: finding those, replacing them, and compiling it."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tunefarm.checking.check import Array
from tunefarm.support.errors import InputError
from tunefarm.tvm_api import compiler, targets
from tunefarm.tvm_api.functions import by_name, nodes
from tunefarm.tvm_api.modules import tvm
from tunefarm.tvm_api.relax_writing import as_constant

# isort: split
from tvm import relax  # After our own import of TVM, which is the quick one.

_EMPTY = "tunefarm_empty"
_IMPORTS = """
    .section .note.GNU-stack, "", %progbits
    .section .rodata
    .globl __tvm_ffi__library_bin
    .balign 64
__tvm_ffi__library_bin:
    .incbin "imports.bin"
"""


@dataclass(frozen=True)
class Replacement:
    """A kernel that is compiled apart, and `pack(position, array)` for each of its constant arguments."""

    symbol: str
    pack: Callable[[int, Array], Array]


def legalised(module: Any, target: targets.Target, *, fuse: bool) -> Any:
    """With TIR for every operator. `fuse` uses TVM's own folding and fusion."""
    steps = [
        relax.transform.DecomposeOpsForInference(),
        relax.backend.DispatchSampling(),
        relax.backend.DispatchSortScan(),
        relax.get_pipeline("zero") if fuse else relax.transform.LegalizeOps(),
        # A reshape becomes a view in the end, so its function must not be taken for a task.
        relax.transform.RewriteDataflowReshape(),
        relax.transform.DeadCodeElimination(),
    ]
    with tvm.target.Target(target):
        for step in steps:
            module = step(module)
    return module


def constant_arguments(module: Any) -> dict[str, list[set[int]]]:
    """For each call of each TIR function that takes only tensors, which of its arguments are constants."""
    found: dict[str, list[set[int]]] = defaultdict(list)
    for _, function in module.functions_items():
        for call in nodes(function.body, relax.Call) if isinstance(function, relax.Function) else ():
            if name := _callee(call):
                found[name].append({n for n, each in enumerate(call.args[1].fields) if _is_constant(each)})
    alone = {name for name, each in by_name(module).items() if not nodes(each.body, tvm.ir.GlobalVar)}
    return {name: calls for name, calls in found.items() if name in alone}


def with_replacements(module: Any, replacements: Mapping[str, Replacement]) -> Any:
    @relax.expr_functor.mutator
    class Replacer(relax.PyExprMutator):  # type: ignore[misc]
        def visit_call_(self, call: Any) -> Any:
            call = self.visit_expr_post_order(call)
            if (replacement := replacements.get(_callee(call))) is None:
                return call
            arguments = list(call.args[1].fields)
            for position, each in enumerate(arguments):
                if _is_constant(each):
                    array = each.value.numpy()
                    if (packed := replacement.pack(position, array)) is not array:
                        arguments[position] = as_constant(packed)
            results = call.ty_args[0]
            results = list(results.fields) if isinstance(results, relax.TupleType) else results
            return relax.call_dps_packed(replacement.symbol, arguments, results)

    replacer, changed = Replacer(module), module.clone()
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            changed[name] = replacer.visit_expr(function)
    return relax.transform.DeadCodeElimination()(changed)


def with_note(module: Any, name: str, note: bytes) -> Any:
    """With a function of that name, which returns the bytes as a tensor."""
    builder = relax.BlockBuilder(module)
    with builder.function(name, []):
        builder.emit_func_output(as_constant(np.frombuffer(note, "uint8")))
    return builder.get()


def compile_kernel(function: Any, symbol: str, target: targets.Target, folder: Path) -> list[Path]:
    named = function.with_attr("global_symbol", symbol).without_attr("tirx.is_entry_func")
    return compiler.objects_of(
        tvm.tirx.build(tvm.IRModule({symbol: named}), tvm.target.Target(target)), folder
    )


def compile_objects(
    module: Any, target: targets.Target, folder: Path, assemble: Callable[[Path], Path]
) -> list[Path]:
    """`assemble` turns a file of assembly, in `folder`, into an object."""
    with tvm.target.Target(target):
        lowered = relax.get_pipeline("default")(module)
    # With no TIR function at all, TVM would emit C in place of an object.
    lowered[_EMPTY] = tvm.tirx.PrimFunc([], tvm.tirx.Evaluate(0)).with_attr("global_symbol", _EMPTY)
    executable = relax.build(lowered, tvm.target.Target(target), relax_pipeline=None)
    if in_python := sorted(set(re.findall(r"relax\.run\.(\w+)", executable.as_text()))):
        raise InputError(
            f"TVM does not compile these operators, but runs them in Python: {', '.join(in_python)}. "
            "Export the model without them."
        )

    def pack_imports(*_: object) -> Path:
        """TVM's own way takes the weights through LLVM, which needs several times their memory."""
        packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(executable.mod)
        np.from_dlpack(packed).tofile(folder / "imports.bin")
        (folder / "imports.s").write_text(_IMPORTS)
        return assemble(folder / "imports.s")

    return compiler.objects_of(executable.mod, folder, pack_imports)


def runnable_here(module: Any) -> Callable[..., Any]:
    """The model in TVM's plain loops, as a function of arrays."""
    plain = legalised(module, {"kind": "llvm"}, fuse=False)
    main = relax.VirtualMachine(relax.build(plain, "llvm"), tvm.cpu())["main"]
    return lambda *arrays: main(*map(tvm.runtime.tensor, arrays))


def _callee(call: Any) -> str:
    is_plain = getattr(call.op, "name", "") == "relax.call_tir" and len(call.args) == 2
    return str(call.args[0].name_hint) if is_plain and isinstance(call.args[1], relax.Tuple) else ""


def _is_constant(value: Any) -> bool:
    return isinstance(value, tvm.ir.GenericConst) and isinstance(value.ty, relax.TensorType)
