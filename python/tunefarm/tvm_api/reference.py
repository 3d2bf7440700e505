"""An unscheduled TIR function as the reference for its schedules, in its own precision or in double."""

import contextlib
import re
import time
from functools import cached_property
from typing import Any

from tunefarm.checking.check import Array
from tunefarm.tvm_api.functions import nodes
from tunefarm.tvm_api.modules import tvm
from tunefarm.tvm_api.threads import without_threads

_NARROW_FLOAT = re.compile(r'"dtype":\s*"(?:float32|float16|bfloat16)(x\d+)?"')
# These take a number's bits, or call code that was compiled for its type.
_TYPE_BOUND = ("reinterpret", "extern", "llvm", "packed", "access_ptr", "address_of", "nextafter")


class UnscheduledReference:
    """Runs on this machine's CPU. Given float64 arrays for narrower ones, it computes all in float64."""

    def __init__(self, module: Any, outputs: list[int]) -> None:
        self._module, self._outputs = module, outputs
        self._types = [str(parameter.dtype) for parameter in module["main"].params]
        self.call_seconds = 0.0  # Of processor time in the latest call, without compiling.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module, self._outputs)  # Without what it has compiled.

    def __call__(self, *arrays: Array) -> list[Array]:
        as_written = [array.dtype.name for array in arrays] == self._types
        function = self._as_written if as_written else self._in_double
        tensors = [tvm.runtime.tensor(array) for array in arrays]
        began = time.process_time()
        function(*tensors)
        self.call_seconds = time.process_time() - began
        return [tensors[index].numpy() for index in self._outputs]

    @cached_property
    def _as_written(self) -> Any:
        return tvm.tirx.build(_walking_rows(without_threads(self._module)), "llvm")["main"]

    @cached_property
    def _in_double(self) -> Any:
        for call in nodes(self._module["main"].body, tvm.ir.Call):
            if any(word in (name := str(getattr(call.op, "name", "extern"))) for word in _TYPE_BOUND):
                raise TypeError(f"A function that calls {name} cannot be computed in another type.")
        text = _NARROW_FLOAT.sub(r'"dtype":"float64\1"', tvm.ir.save_json(without_threads(self._module)))
        return tvm.tirx.build(_walking_rows(tvm.ir.load_json(text)), "llvm")["main"]


def _walking_rows(module: Any) -> Any:
    """Moves a sum's loops outside the last spatial one, where the sum would walk down a column.

    Each element still adds the same terms in the same order, and a large matmul is ten times as fast.
    """
    schedule = tvm.s_tir.Schedule(module, error_render_level="none")
    for block in nodes(module["main"].body, tvm.s_tir.SBlock):
        summed = [axis.var for axis in block.iter_vars if axis.iter_type == axis.CommReduce]
        last = len(block.iter_vars) - len(summed) - 1
        if block.init is None or last < 0 or not _is_last_index(block, block.iter_vars[last].var, summed):
            continue
        with contextlib.suppress(tvm.s_tir.ScheduleError):  # It is only slower as it stands.
            named = schedule.get_sblock(block.name_hint)
            loops = list(schedule.get_loops(named))
            if len(loops) == len(block.iter_vars):
                schedule.reorder(*loops[last + 1 :], loops[last])
                schedule.decompose_reduction(named, loops[last + 1])
    return schedule.mod


def _is_last_index(block: Any, spatial: Any, summed: list[Any]) -> bool:
    def mentions(index: Any) -> bool:
        return any(map(spatial.same_as, nodes(index, tvm.ir.Var)))

    loads = nodes(block.body, tvm.ir.expr.TensorLoad)
    in_order = summed and summed[-1].same_as(block.iter_vars[-1].var)
    return bool(in_order) and not any(mentions(index) for load in loads for index in list(load.indices)[:-1])
