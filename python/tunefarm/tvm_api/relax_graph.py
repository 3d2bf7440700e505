"""What a model needs of TVM's compiler: its kernels as objects, and programs for the virtual machine."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunefarm.ir.graph import Node
from tunefarm.tvm_api import compiler, targets
from tunefarm.tvm_api.modules import tvm

# isort: split
from tvm import relax  # After our own import of TVM, which is the quick one.


def compile_kernel(function: Any, symbol: str, target: targets.Target, folder: Path) -> list[Path]:
    """It takes tensors at any address that their type allows, so the caller's arrays need no copy."""
    named = _unaligned(function).with_attr("global_symbol", symbol).without_attr("tirx.is_entry_func")
    return compiler.objects_of(
        tvm.tirx.build(tvm.IRModule({symbol: named}), tvm.target.Target(target)), folder
    )


def _unaligned(function: Any) -> Any:
    """TVM has no way to change a buffer's type other than through its JSON."""
    stored = json.loads(compiler.to_json(function))  # It may hold Infinity, which msgspec refuses.
    data = [each.get("data") for each in stored["nodes"]]
    for parameter, place in zip(function.params, data[data[stored["root_index"]]["params"]], strict=True):
        if hasattr(parameter.ty, "shape"):
            data[data[place]["ty"]]["data_alignment"] = max(tvm.DataType(str(parameter.dtype)).bits // 8, 1)
    return compiler.from_json(json.dumps(stored))


def machine_program(inputs: Sequence[Node], outputs: Sequence[Node], nesting: Any) -> bytes:
    """What TVM's VirtualMachine finds in a library: a `main` that makes the outputs and calls the entry
    point.
    """
    builder, registers = relax.ExecBuilder(), itertools.count(len(inputs))
    given, places = [builder.r(at) for at in range(len(inputs))], itertools.count(sum(n.rank for n in inputs))

    def call(name: str, *arguments: Any) -> Any:
        builder.emit_call(name, list(arguments), result := builder.r(next(registers)))
        return result

    def allocated(node: Node) -> Any:
        extents = [call("tunefarm_extent", builder.imm(next(places)), *given) for _ in node.shape]
        shape, dtype, zero = call("ffi.Shape", *extents), tvm.DataType(node.dtype), builder.imm(0)
        scope = builder.convert_constant("global")
        storage = call("vm.builtin.alloc_storage", builder.vm_state(), shape, zero, dtype, scope)
        return call("vm.builtin.alloc_tensor", storage, zero, shape, dtype)

    def nested(part: Any) -> Any:
        return made[part] if isinstance(part, int) else call("vm.builtin.make_tuple", *map(nested, part))

    with builder.function("main", len(inputs), [each.attrs["name"] for each in inputs]):
        made = list(map(allocated, outputs))
        call("tunefarm_run", *given, *made)
        builder.emit_ret(nested(nesting))
    # The machine looks for functions in what it imports. Packing writes "this library" for a module of code.
    program, nothing = builder.get().mod, tvm.tirx.PrimFunc([], tvm.tirx.Evaluate(0))
    program.import_module(tvm.tirx.build(nothing.with_attr("global_symbol", "nothing"), "llvm"))
    return bytes(tvm.get_global_func("runtime.ModulePackImportsToTensor")(program).numpy())
