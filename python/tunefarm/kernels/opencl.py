"""Kernels written in OpenCL C. The device compiles them, so the host needs no OpenCL."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from tunefarm.checking.arguments import Argument
from tunefarm.kernels import launching
from tunefarm.kernels.c_source import CSource, defines, require_c_interface
from tunefarm.kernels.launching import Extent
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import Analysis, Kernel, Plan, Spec, Target
from tunefarm.protocol.opencl_program import Launch, OpenCLProgram, Operand
from tunefarm.records.code import Code
from tunefarm.records.lines import digest
from tunefarm.records.results import Config
from tunefarm.support.errors import InputError, InvalidConfig
from tunefarm.tvm_api.entry_point import require_identifier


class OpenCLKernel(Kernel):
    """A `__kernel` function. Both sizes count work-items: extents, or functions of knobs and sizes by name.

    With `local_size=None` the driver chooses the size of a group.
    """

    kind = "opencl"
    default_target = "opencl"

    def __init__(
        self,
        path: str | os.PathLike[str],
        function: str = "run",
        *,
        global_size: Extent,
        local_size: Extent | None,
        flags: Sequence[str] = (),
        home: Path | None = None,
    ) -> None:
        require_identifier("function=", function)
        self._source = CSource(path, flags, home)
        self._function, self._global_size, self._local_size = function, global_size, local_size

    def require_takes(self, arguments: Sequence[Argument], config: Config) -> None:
        require_c_interface(arguments, config)

    def complete_target(self, target: Target) -> Target:
        if target["kind"] != "opencl":
            raise InputError(f"An OpenCLKernel needs an opencl target, not {target['kind']!r}.")
        return target

    def analyse(self, spec: Spec) -> Analysis:
        return launching.analyse(self._source, self._function, spec)

    def plan(self, spec: Spec, config: Config, toolchain: Toolchain) -> Plan:
        launch = self._launch(spec, spec.sizes | config)
        program = OpenCLProgram(
            source=launching.macro_lines(config) + self._source.with_headers_inlined(spec.files),
            options=tuple(self._source.flags),
            launches=(launch,),
        )
        recipe = {
            "flags": [*program.options, *defines(config)],
            "function": self._function,
            "global_size": launch.global_size,
            "local_size": launch.local_size,
        }
        return Plan(digest(msgspec.json.encode(program)), program.write, recipe)

    def plan_code(self, spec: Spec, code: Code, config: Config, toolchain: Toolchain) -> Plan:
        other = copy.copy(self)
        other._source, spec = self._source.with_code(spec, code, ".cl")
        return other.plan(spec, config, toolchain)

    def _launch(self, spec: Spec, values: Config) -> Launch:
        whole, group = launching.extents("global_size", self._global_size, values), None
        if self._local_size is not None:
            group = launching.extents("local_size", self._local_size, values)
            axes = max(len(whole), len(group))
            whole, group = (*whole, 1, 1)[:axes], (*group, 1, 1)[:axes]
            # Only OpenCL C 2.0 and later know groups of unequal size.
            uneven_allowed = any(
                flag.startswith(("-cl-std=CL2", "-cl-std=CL3")) for flag in self._source.flags
            )
            if not uneven_allowed and any(a % b for a, b in zip(whole, group, strict=True)):
                raise InvalidConfig(
                    f"global_size {list(whole)} is no multiple of local_size {list(group)}. "
                    "Round it up, and have the kernel skip what lies beyond the data."
                )
        operands = tuple(Operand("argument", index) for index in range(len(spec.arguments)))
        return Launch(function=self._function, operands=operands, global_size=whole, local_size=group)
