"""Giving a TIR function GPU threads, and taking them away."""

import re
from typing import Any

from tunefarm.support.errors import InputError
from tunefarm.tvm_api.modules import tvm, tvm_ffi

_COOPERATIVE = ("sync", "barrier", "shuffle", "allreduce", "mma")
_DEVICE_SCOPE = re.compile(r'"(?:shared|shared\.dyn|warp)"')


def binds_threads(module: Any) -> bool:
    found: list[bool] = []
    for function in module.functions.values():
        tvm_ffi.structural_walk(
            function.body,
            [
                (tvm.tirx.For, lambda loop: found.append(loop.thread_binding is not None)),
                (tvm.tirx.AttrStmt, lambda each: found.append(each.attr_key == "thread_extent")),
            ],
        )
    return any(found)


def with_threads(module: Any, target: dict[str, Any]) -> Any:
    """TVM's plain mapping of loops to threads, for a function that has none. A GPU runs nothing else."""
    if binds_threads(module):
        return module
    with tvm.target.Target(target):
        return tvm.s_tir.transform.DefaultGPUSchedule()(module)


def without_threads(module: Any) -> Any:
    """For a CPU. Blocks mean the same whether their loops are bound to threads or run in turn."""
    if not binds_threads(module):
        return module
    tirx = tvm.tirx

    def in_turn(loop: Any) -> Any:
        if loop.thread_binding is None:
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    def as_loop(statement: Any) -> Any:
        if statement.attr_key != "thread_extent":
            return statement
        variable = statement.node.var
        zero = tirx.const(0, variable.ty.dtype)
        return tirx.For(variable, zero, statement.value, tirx.ForKind.SERIAL, statement.body)

    def refuse_barrier(call: Any) -> Any:
        if any(word in (name := str(getattr(call.op, "name", ""))) for word in _COOPERATIVE):
            raise InputError(
                f"The function's threads work together through {name}, so a CPU cannot compute its answer. "
                "Give the workload reference= and inputs=."
            )
        return call

    function = module["main"]
    changes = [(tirx.For, in_turn), (tirx.AttrStmt, as_loop), (tvm.ir.Call, refuse_barrier)]
    serial = tvm.IRModule({"main": function.with_body(tvm_ffi.structural_map(function.body, changes))})
    return tvm.ir.load_json(_DEVICE_SCOPE.sub('"global"', tvm.ir.save_json(serial)))
