"""Kernels in TensorIR, compiled by TVM."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import msgspec

from tunefarm.checking.arguments import Argument
from tunefarm.ir.sizes import symbol
from tunefarm.kernels.python import code_identity
from tunefarm.kernels.tir import generated
from tunefarm.kernels.tir.generated import CONSTANTS
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import Analysis, Kernel, Plan, Spec, Target, call_with_known, fixed_to_one_size
from tunefarm.records.code import Code
from tunefarm.records.dispatch import TYPICAL
from tunefarm.records.results import Config
from tunefarm.support.errors import InputError
from tunefarm.support.mistakes import users_code
from tunefarm.tvm_api.values import is_ir

if TYPE_CHECKING:
    from tunefarm.codegen.spaces import Match
    from tunefarm.tvm_api.scheduling import Scheduler

UNTUNED: Config = {"untuned": True}

_logger = logging.getLogger("tunefarm")


class TirKernel(Kernel):
    """`make_func(**sizes)` gives a PrimFunc, an IRModule or TE tensors; a PrimFunc itself will do too.

    With no `schedule` the space holds our own generated programs and MetaSchedule's. `schedule(sch, config)`
    makes it a template over the workload's Space. `constants` are the positions of inputs that seldom
    change, such as weights: they are packed once, outside the timed call.
    """

    kind = "tir"
    default_target = "llvm"
    _constants: tuple[int, ...] = ()  # Stored logs hold pickles without it.

    def __init__(
        self,
        make_func: Any,
        schedule: Callable[[Any, Config], object] | None = None,
        *,
        constants: Sequence[int] = (),
    ) -> None:
        if not (is_ir(make_func) or callable(make_func)):
            raise InputError(
                f"TirKernel takes a function that returns a PrimFunc, not {type(make_func).__name__}."
            )
        if schedule is not None and not callable(schedule):
            raise InputError("schedule= takes a function schedule(sch, config).")
        self._make_func = (lambda: make_func) if is_ir(make_func) else make_func
        if not isinstance(constants, Sequence) or any(type(each) is not int for each in constants):
            raise InputError(f"constants= takes the positions of inputs, such as [1], not {constants!r}.")
        self._schedule, self._constants = schedule, tuple(sorted(set(constants)))

    @property
    def _weight_positions(self) -> tuple[int, ...]:
        """The positions of the arguments that are packed beforehand."""
        return self._constants

    def require_takes(self, arguments: Sequence[Argument], config: Config) -> None:
        for index, each in enumerate(arguments):
            if each.role == "alias" or not each.is_plain or "complex" in each.dtype:
                raise InputError(
                    f"Argument {index} is passed twice, or has strides, Fortran order, "
                    "fields or complex numbers. "
                    "A TirKernel takes distinct, contiguous arrays of real numbers in C order."
                )

    def size_functions(self) -> list[Callable[..., Any]]:
        return [self._make_func]

    def complete_target(self, target: Target) -> Target:
        from tunefarm.kernels.tir import building

        return building.complete_target(target)

    def analyse(self, spec: Spec) -> Analysis:
        from tunefarm.kernels.tir import analysis

        template = code_identity(self._schedule, spec) if self._schedule else None
        scheduler = self._for_range(spec, spec.sizes) if spec.ranges else self.scheduler(spec)
        analysis.require_constants(self.scheduler(spec), self._constants, bool(spec.ranges))
        found = analysis.analyse(
            self.scheduler(spec),
            template,
            UNTUNED,
            self._match(scheduler),
            bool(spec.ranges),
            self._weight_positions,
        )
        if not self._constants:
            return found
        return replace(
            found, identity=(found.identity, self._constants), record={CONSTANTS: list(self._constants)}
        )

    def analyse_inputs(self, spec: Spec) -> Analysis:
        from tunefarm.kernels.tir import analysis

        return analysis.analyse_inputs(self.scheduler(spec).module, self._weight_positions)

    def plan(self, spec: Spec, config: Config, toolchain: Toolchain) -> Plan:
        from tunefarm.kernels.tir import building
        from tunefarm.tvm_api import scheduling

        scheduler = (
            self._for_range(spec, config.get(TYPICAL, spec.sizes)) if spec.ranges else self.scheduler(spec)
        )
        config = {name: value for name, value in config.items() if name != TYPICAL}
        if spec.ranges and not (generated.is_generated(config) and not self._schedule):
            # A trace would be replayed on the log's function, which has one size.
            module = scheduler.module if config == UNTUNED else scheduler.apply(config).mod
            return building.plan(
                module, spec.target, toolchain, {"scheduled": generated.recipe_of(module)["function"]}
            )
        if config == UNTUNED:
            return building.plan(scheduler.module, spec.target, toolchain, {})
        if generated.is_generated(config) and not self._schedule:
            module = generated.generate(self._match(scheduler), config, packs_itself=True)
            return building.plan(module, spec.target, toolchain, generated.recipe_of(module))
        schedule = scheduler.apply(config)
        recipe = {"trace": scheduling.trace_json(schedule)}
        if self._schedule and "Tensorize" in str(recipe):  # Only the workload's file has its own intrinsics.
            recipe["scheduled"] = generated.recipe_of(schedule.mod)["function"]
        return building.plan(schedule.mod, spec.target, toolchain, recipe)

    def plan_code(self, spec: Spec, code: Code, config: Config, toolchain: Toolchain) -> Plan:
        from tunefarm.kernels.tir import building, given

        module = given.module_of(code, config, self.scheduler(spec).module)
        return building.plan(module, spec.target, toolchain, {})

    def scheduler(self, spec: Spec) -> "Scheduler":
        return _scheduler(self, msgspec.json.encode((spec.sizes, spec.target)))

    def _for_range(self, spec: Spec, typical: dict[str, Any]) -> "Scheduler":
        sizes = spec.sizes | {name: typical[name] for name in spec.ranges}
        return _range_scheduler(self, msgspec.json.encode((sizes, spec.target, spec.ranges)))

    def _match(self, scheduler: "Scheduler") -> "Match | None":
        return None if self._schedule else _match(scheduler, self._constants)


@lru_cache(maxsize=64)
def _match(scheduler: "Scheduler", constants: tuple[int, ...]) -> "Match | None":
    from tunefarm.codegen.spaces import match

    try:
        return match(scheduler.module["main"], scheduler.target, constants)
    except Exception as error:  # The function still has MetaSchedule's space, and its untuned form.
        _logger.warning("The generators failed on this function (%s: %s).", type(error).__name__, error)
        return None


@lru_cache(maxsize=64)
def _scheduler(kernel: TirKernel, sizes_and_target: bytes) -> "Scheduler":
    from tunefarm.tvm_api import compiler, scheduling

    sizes, target = msgspec.json.decode(sizes_and_target)
    with users_code("Making the TIR function failed", kernel._make_func):
        module = compiler.as_module(call_with_known(kernel._make_func, sizes))
    return scheduling.Scheduler(module, target, kernel._schedule)


@lru_cache(maxsize=64)
def _range_scheduler(kernel: TirKernel, sizes_target_and_ranges: bytes) -> "Scheduler":
    from tunefarm.tvm_api import compiler, scheduling
    from tunefarm.tvm_api import sizes as symbolic

    sizes, target, ranges = msgspec.json.decode(sizes_target_and_ranges)
    sizes |= {name: symbol(name, least, most, sizes[name]) for name, (least, most, _) in ranges.items()}
    try:
        function = symbolic.ranged(lambda **given: call_with_known(kernel._make_func, given), sizes)
        function = symbolic.taking_sizes(function, list(ranges))
    except Exception as error:
        reason = (
            f"Its function cannot be made for a symbolic size ({str(error).strip().splitlines()[0][:200]})."
        )
        raise fixed_to_one_size(reason, ranges) from None
    return scheduling.Scheduler(compiler.as_module(function), target, kernel._schedule)
