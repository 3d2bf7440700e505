"""Rebuilding a generated program from a log. TVM loads only when it is built."""

import base64
import lzma
from typing import Any

import msgspec

from tunefarm.kernels.preload import COMPILER_PRELOAD
from tunefarm.kernels.tir.generated import CONSTANTS, generate
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import Plan
from tunefarm.records.lines import WorkloadInfo
from tunefarm.records.results import Config
from tunefarm.support.errors import InvalidConfig

_MAX_STORED_BYTES = 256 << 20


class GeneratedOrder(msgspec.Struct, frozen=True):
    """Builds the very program of a logged trial, or refuses."""

    info: WorkloadInfo
    config: Config
    recipe: dict[str, Any]
    trusted: bool = True

    @property
    def preload(self) -> tuple[str, ...]:
        return COMPILER_PRELOAD

    def plan(self, toolchain: Toolchain) -> Plan:
        from tunefarm.kernels.tir import building, standalone
        from tunefarm.tvm_api import functions, scheduling

        original, target = scheduling.stored_module(self.info), self.info.target
        module = (
            self._stored()
            if self.recipe.keys() & {"function", "scheduled"}
            else self._generated_again(original)
        )
        if not self.trusted and functions.calls_other_code(module):
            raise InvalidConfig("The program in the log calls other code. To run it, give --trust.")
        interface = msgspec.structs.replace(standalone.interface_of(original, target), layouts=())
        steps = [f"{name} = {value}" for name, value in self.config.items()]
        return building.plan(module, target, toolchain, {"interface": interface, "schedule": steps})

    def _stored(self) -> Any:
        from tunefarm.tvm_api import compiler

        try:
            packed = base64.b64decode(self.recipe.get("function") or self.recipe["scheduled"])
            return compiler.from_json(lzma.LZMADecompressor().decompress(packed, _MAX_STORED_BYTES).decode())
        except Exception as error:
            message = f"The program in the log cannot be loaded ({str(error).strip()[:200]}). Tune it again."
            raise InvalidConfig(message) from None

    def _generated_again(self, original: Any) -> Any:
        from tunefarm.codegen.spaces import match
        from tunefarm.tvm_api import compiler, scheduling

        function = scheduling.Scheduler(original, self.info.target, None).module["main"]
        module = generate(
            match(function, self.info.target, self.info.kernel.get(CONSTANTS, ())),
            self.config,
            packs_itself=True,
        )
        if self.recipe.get("generated") not in (None, str(compiler.program_hash(module))):
            raise InvalidConfig(
                "These knobs now give another program than the one that was timed, which the log does not "
                "hold. Use the release of tunefarm that wrote the log, or tune again."
            )
        return module
