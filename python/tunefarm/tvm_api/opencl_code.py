"""TIR for an opencl target, as source and a list of launches.

TVM's wheel has no OpenCL runtime to run its host code, so the launches are read out of that code here.
"""

import math
from typing import Any

from tunefarm.protocol.opencl_program import Launch, OpenCLProgram, Operand
from tunefarm.support.errors import InvalidConfig
from tunefarm.tvm_api.functions import nodes
from tunefarm.tvm_api.modules import tvm, tvm_ffi
from tunefarm.tvm_api.targets import Target

MAX_LAUNCHES = 10_000


def opencl_program(module: Any, target: Target) -> OpenCLProgram:
    from tvm.tirx.build import codegen_build, split_host_device_mods

    with tvm.target.Target(target).with_host("llvm") as current:
        lower, _, finish_device = tvm.tirx.get_tir_pipeline("default")
        host, devices = split_host_device_mods(lower(tvm.tirx.transform.BindTarget(current)(module)))
        if len(devices) != 1:
            raise InvalidConfig("The function launches nothing on the device. Bind its loops to threads.")
        ((device_target, kernels),) = devices.items()
        source = codegen_build(finish_device()(kernels), device_target).inspect_source("")
    (function,) = host.functions.values()
    reader = _HostCode(function)
    reader.run(function.body)
    return OpenCLProgram(
        source=str(source), scratch_bytes=tuple(reader.scratch), launches=tuple(reader.launches)
    )


class _HostCode:
    """Follows the statements of a packed function whose shapes are fixed."""

    def __init__(self, function: Any) -> None:
        self._packed_arguments = function.params[1]
        self._definitions: dict[Any, Any] = {}
        self._scratch_numbers: dict[Any, int] = {}
        self.scratch: list[int] = []
        self.launches: list[Launch] = []

    def run(self, node: Any) -> None:
        tirx = tvm.tirx
        if isinstance(node, tirx.SeqStmt):
            for each in node.seq:
                self.run(each)
        elif isinstance(node, tirx.Bind):
            self._definitions[node.var] = node.value
        elif isinstance(node, tirx.DeclBuffer):
            self._definitions[node.buffer] = node.data
        elif isinstance(node, tirx.AllocBuffer):
            self._allocate(node.buffer)
        elif isinstance(node, tirx.AttrStmt):
            self.run(node.body)
        elif isinstance(node, tirx.BufferStore):
            raise InvalidConfig("Part of the function runs on the host. Bind all its loops to threads.")
        elif launches := [each for each in nodes(node, tvm.ir.Call) if _is_launch(each)]:
            self._run_launching(node, launches[0])
        elif isinstance(node, tirx.IfThenElse):  # The checks of the arguments, which enclose the rest.
            self.run(node.then_case)
        elif stores := nodes(node, tirx.BufferStore):
            self.run(stores[0])

    def _run_launching(self, node: Any, call: Any) -> None:
        tirx = tvm.tirx
        if isinstance(node, tirx.Evaluate):
            self._launch(call)
        elif isinstance(node, tirx.For):
            first, step = self._number(node.min), 1 if node.step is None else self._number(node.step)
            for value in range(first, first + self._number(node.extent), step):
                self._definitions[node.loop_var] = tirx.const(value, node.loop_var.ty.dtype)
                self.run(node.body)
        elif isinstance(node, tirx.IfThenElse):
            if (branch := node.then_case if self._number(node.condition) else node.else_case) is not None:
                self.run(branch)
        else:
            raise InvalidConfig(f"A launch inside a {type(node).__name__} cannot be run through OpenCL.")

    def _allocate(self, buffer: Any) -> None:
        if buffer not in self._scratch_numbers:
            dtype = tvm_ffi.dtype(str(buffer.dtype))
            self._scratch_numbers[buffer] = len(self.scratch)
            self.scratch.append(
                math.prod(map(self._number, buffer.shape)) * -(-dtype.bits * dtype.lanes // 8)
            )

    def _launch(self, call: Any) -> None:
        if len(self.launches) >= MAX_LAUNCHES:
            raise InvalidConfig(f"One call makes more than {MAX_LAUNCHES} launches.")
        name, *values = call.args
        tags = [str(tag) for tag in call.attrs.launch_params]
        count = len(values) - len(tags)
        sizes = dict(zip(tags, map(self._number, values[count:]), strict=True))
        if foreign := [tag for tag in tags if not tag.startswith(("blockIdx.", "threadIdx."))]:
            raise InvalidConfig(f"An OpenCL launch cannot take {foreign[0]}.")
        group = tuple(sizes.get(f"threadIdx.{axis}", 1) for axis in "xyz")
        whole = tuple(
            sizes.get(f"blockIdx.{axis}", 1) * size for axis, size in zip("xyz", group, strict=True)
        )
        operands = tuple(map(self._operand, values[:count]))
        self.launches.append(
            Launch(function=str(name.value), operands=operands, global_size=whole, local_size=group)
        )

    def _operand(self, value: Any) -> Operand:
        if isinstance(value.ty, tvm.ir.PrimType):
            return Operand("constant", self._number(value), str(value.ty.dtype))
        while True:
            variable = nodes(value, tvm.ir.Var)[0]
            if variable in self._scratch_numbers:
                return Operand("scratch", self._scratch_numbers[variable])
            if variable.same_as(self._packed_arguments):
                reads = (each for each in nodes(value, tvm.ir.Call) if each.args[0].same_as(variable))
                return Operand("argument", int(next(reads).args[1]))
            value = self._definitions[variable]

    def _number(self, value: Any) -> Any:
        def known(variable: Any) -> Any:
            if variable not in self._definitions:
                return variable
            return tvm_ffi.structural_map(self._definitions[variable], (tvm.ir.Var, known))

        found = tvm.sym.Analyzer().simplify(tvm_ffi.structural_map(value, (tvm.ir.Var, known)))
        if not isinstance(found, tvm.tirx.IntImm | tvm.tirx.FloatImm):
            raise InvalidConfig(f"A launch depends on {found}, which is not known before the call.")
        return found.value


def _is_launch(call: Any) -> bool:
    return str(getattr(call.op, "name", "")).endswith("call_ffi_kernel")
