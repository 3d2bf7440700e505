"""Giving a TIR function GPU threads, and taking them away."""

import re
from typing import Any

from tunefarm.support.errors import InputError, InvalidConfig
from tunefarm.tvm_api.modules import tvm, tvm_ffi

_GROUP = 256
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
    """One thread for each element of each block, if the function has no threads. A GPU runs nothing else.

    TVM's DefaultGPUSchedule does much the same, but fails on a function of several blocks.
    """
    if binds_threads(module):
        return module
    schedule = tvm.s_tir.Schedule(module, error_render_level="fast")
    most = min(int(target.get("max_num_threads", _GROUP)), _GROUP)
    try:
        for block in schedule.get_child_blocks(schedule.get_sblock("root")):
            axes = zip(schedule.get_loops(block), schedule.get(block).iter_vars, strict=True)
            kinds = [(loop, axis.iter_type == axis.DataPar) for loop, axis in axes]
            if spatial := [loop for loop, is_spatial in kinds if is_spatial]:
                schedule.reorder(*spatial, *(loop for loop, is_spatial in kinds if not is_spatial))
            fused = (
                schedule.fuse(*spatial)
                if spatial
                else schedule.add_unit_loop(kinds[0][0] if kinds else block)
            )
            groups, threads = schedule.split(fused, [None, min(int(schedule.get(fused).extent), most)])
            schedule.bind(groups, "blockIdx.x")
            schedule.bind(threads, "threadIdx.x")
    except (tvm.s_tir.ScheduleError, ValueError) as error:
        raise InvalidConfig(
            f"Its loops cannot be given to threads as they stand. Bind them. {error}"
        ) from None
    return schedule.mod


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
