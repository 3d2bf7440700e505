"""Orders for a builder that give a kernel's library, behind its entry point."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tunefarm.builder.worker import Order
from tunefarm.checking.arguments import Argument
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import Plan, Target
from tunefarm.protocol.opencl_program import OpenCLProgram
from tunefarm.shipping.constants import Packs
from tunefarm.shipping.entry import Launch
from tunefarm.shipping.interface import Interface
from tunefarm.shipping.linking import link, link_kernels
from tunefarm.shipping.opencl import launch_of
from tunefarm.support.errors import InputError
from tunefarm.tvm_api import targets


@dataclass(frozen=True)
class LibraryOrder:
    """`choices` are C conditions with their kernels. With none, the library only checks its arguments."""

    name: str
    interface: Interface
    launch: Launch
    target: Target
    choices: Sequence[tuple[str, Order]]
    preload: tuple[str, ...]
    arguments: Sequence[Argument] = ()
    packs: Packs = ()

    def plan(self, toolchain: Toolchain) -> Plan:
        if (compiler := toolchain.compiler(self.target)) is None:
            raise InputError(
                f"No linker for {targets.machine_of(self.target)} was found. Name one with --cross-compiler."
            )

        def make(folder: Path) -> Path:
            launch, choices = self.launch, []
            for number, (condition, order) in enumerate(self.choices):
                (own := folder / str(number)).mkdir(exist_ok=True)
                plan = order.plan(toolchain)
                if self.target["kind"] == "opencl":
                    launch = launch_of(OpenCLProgram.read(plan.make(own).read_bytes()), self.arguments)
                else:
                    assert plan.compile is not None
                    choices.append((condition, plan.compile(own)))
            if choices:
                return link_kernels(self.name, self.interface, launch, choices, folder, compiler, self.packs)
            return link(self.name, self.interface, launch, folder, compiler, ["-ldl"])

        return Plan(
            uuid.uuid4().hex, make
        )  # Never from the cache: only a kernel's own build knows what it reads.
