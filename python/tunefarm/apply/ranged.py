"""The kernels that serve a range, behind one entry point."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import msgspec

from tunefarm.checking.arguments import Argument
from tunefarm.kernels.spec import CandidateOrder
from tunefarm.kernels.task import Task
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.pool import Scratch
from tunefarm.protocol.opencl_program import FORMAT
from tunefarm.protocol.requests import Program
from tunefarm.records.dispatch import Dispatch, Rule
from tunefarm.records.lines import Trial, WorkloadInfo, digest
from tunefarm.shipping.entry import size_words
from tunefarm.shipping.interface import Interface
from tunefarm.shipping.kernels import LibraryOrder
from tunefarm.shipping.loading import Library
from tunefarm.shipping.on_device import DeviceCall
from tunefarm.support.errors import InputError

_LOADED_SIZES = 16


def condition(rule: Rule, words: dict[str, str]) -> str:
    """In C."""
    return " && ".join(
        f"{words[name]} >= {least} && {words[name]} <= {most}" for name, (least, most) in rule.box.items()
    )


def ranged_order(info: WorkloadInfo, dispatch: Dispatch, orders: Sequence[LibraryOrder]) -> LibraryOrder:
    """`orders` are those of each kernel alone."""
    parameters = []
    for own, extents in zip(orders[0].interface.parameters, dispatch.extents, strict=False):
        if own.shape is not None:
            parameters.append(msgspec.structs.replace(own, shape=tuple(extents)))
        else:
            is_formula = bool(extents) and isinstance(extents[0], str)
            parameters.append(
                msgspec.structs.replace(
                    own, value=extents[0] if is_formula else own.value if extents else None
                )
            )
    interface = Interface(parameters=tuple(parameters), sizes=info.ranges)
    choices = [
        (f"({when}) && {condition(rule, size_words(interface))}", order)
        for rule in dispatch.rules
        for when, order in orders[rule.kernel].choices
    ]
    launch = replace(orders[0].launch, alignment=max(each.launch.alignment for each in orders))
    return replace(orders[0], interface=interface, launch=launch, choices=choices)


class KernelsBySize:
    """For code that no library can hold. `checks` only refuses wrong arguments, and finds the sizes."""

    def __init__(
        self, checks: Library, dispatch: Dispatch, load: Callable[[int, dict[str, int]], Callable[..., Any]]
    ) -> None:
        self._checks, self._dispatch, self._load = checks, dispatch, load

    def __call__(self, *values: Any) -> Any:
        if len(values) != (count := len(self._checks.interface.parameters)):
            raise InputError(f"The kernel takes {count} arguments, outputs too, not {len(values)}.")
        arrays, sizes, _ = self._checks.accepted(values)
        self._checks.call(sizes, arrays)
        point = dict(zip(self._checks.interface.sizes, sizes, strict=False))
        return self._load(self._dispatch.kernel_at(point), point)(*values)


def opencl_by_size(
    checks: Library, dispatch: Dispatch, kernels: Sequence[tuple[Trial, Task]]
) -> KernelsBySize:
    """An OpenCL program holds its launch sizes, so the workload works those out at each new size."""

    @lru_cache(_LOADED_SIZES)
    def loaded(number: int, sizes: tuple[tuple[str, int], ...], outlines: tuple[Argument, ...]) -> DeviceCall:
        trial, task = kernels[number]
        spec = msgspec.structs.replace(task.spec, sizes=task.spec.sizes | dict(sizes), arguments=outlines)
        with Scratch() as scratch:
            data = CandidateOrder(spec, trial.config).plan(Toolchain()).make(scratch.path).read_bytes()
        problem = msgspec.structs.replace(task.problem, arguments=outlines)
        return DeviceCall(data, Program(blob=digest(data), format=FORMAT), problem)

    def load(number: int, point: dict[str, int]) -> Callable[..., None]:
        def call(*values: Any) -> None:
            arrays = checks.accepted(values)[0]
            outlines = tuple(
                Argument(
                    role=own.role,
                    dtype=own.dtype,
                    shape=array.shape,
                    value=0 if array.ndim else array.item(),
                    same_as=own.same_as,
                )
                for own, array in zip(kernels[number][1].problem.arguments, arrays, strict=True)
            )
            loaded(number, tuple(point.items()), outlines)(arrays)
            checks.write_back(values, arrays)

        return call

    return KernelsBySize(checks, dispatch, load)
