"""A function of a model as a kernel whose weights are packed once, before it is timed."""

import logging
import pickle
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import msgspec

from tunefarm.kernels.tir import generated
from tunefarm.kernels.tir.kernel import TirKernel
from tunefarm.kernels.tir.space import ScheduleSpace
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.kernels.workload import Analysis, Plan, Spec
from tunefarm.records.results import Config
from tunefarm.support.errors import InputError

if TYPE_CHECKING:
    from tunefarm.codegen.spaces import Match
    from tunefarm.tvm_api.scheduling import Scheduler

_logger = logging.getLogger("tunefarm")


class ModelKernel(TirKernel):
    """Its baseline is the analytic choice. MetaSchedule's space joins ours only `with_rivals`.

    One that serves a range of sizes is timed at the typical ones.
    """

    def __init__(
        self,
        function: bytes,
        constants: tuple[int, ...],
        left_out: tuple[str, ...] = (),
        *,
        with_rivals: bool = False,
    ) -> None:
        super().__init__(partial(_typical, function))
        self._function, self._weights, self._with_rivals = function, constants, with_rivals
        self._left_out = left_out

    @property
    def _weight_positions(self) -> tuple[int, ...]:
        return self._weights

    def analyse(self, spec: Spec) -> Analysis:
        from tunefarm.tvm_api.sizes import sizes_of

        analysis, ranges = super().analyse(spec), list(map(repr, sizes_of(_unpickled(self._function))))
        if not (isinstance(space := analysis.space, ScheduleSpace) and space.generated):
            if ranges:
                raise InputError("only our generators serve a range of sizes, and none handles this")
            return analysis
        space = space if self._with_rivals and not ranges else ScheduleSpace([], space.generated, space.first)
        identity = analysis.identity, self._weights, *ranges, *self._left_out
        return replace(analysis, identity=identity, space=space, baseline=space.first)

    def plan(self, spec: Spec, config: Config, toolchain: Toolchain) -> Plan:
        from tunefarm.kernels.tir import building
        from tunefarm.tvm_api import compiler, sizes

        is_ranged = sizes.sizes_of(_unpickled(self._function))
        if not ((self._weights or is_ranged) and generated.is_generated(config)):
            return super().plan(spec, config, toolchain)
        module = generated.generate(self._match(self.scheduler(spec)), config)
        if any(map(sizes.is_scalar, module["main"].params)):  # A task is called with tensors alone.
            module = compiler.as_module(at_typical_sizes(module["main"]))
        # The program is of no use without its packed weights, so the log keeps only its knobs.
        return building.plan(module, spec.target, toolchain, {"packed": True})

    def _match(self, scheduler: "Scheduler") -> "Match | None":
        return without(
            space_of(self._function, self._weights, msgspec.json.encode(scheduler.target)), self._left_out
        )


def without(space: "Match | None", methods: tuple[str, ...]) -> "Match | None":
    """The analytic choice becomes the most promising method that is left."""
    kept = (
        [each for each in space.knobs.get("method", ()) if each not in methods] if space and methods else []
    )
    if not (space and kept):
        return space
    return replace(space, knobs=space.knobs | {"method": kept}, first=space.first | {"method": kept[0]})


@lru_cache(maxsize=64)
def space_of(function: bytes, constants: tuple[int, ...], target: bytes) -> "Match | None":
    from tunefarm.codegen.spaces import match

    try:
        return match(_unpickled(function), msgspec.json.decode(target), constants)
    except Exception as error:  # The function still has MetaSchedule's space, and its plain loops.
        _logger.warning("The generators failed on a function (%s: %s).", type(error).__name__, error)
        return None


def at_typical_sizes(function: Any) -> Any:
    from tunefarm.tvm_api.sizes import sizes_of, specialised

    typical = {each.name: each.typical for each in sizes_of(function)}
    return specialised(function, typical) if typical else function


def _typical(data: bytes) -> Any:
    return at_typical_sizes(_unpickled(data))


def _unpickled(data: bytes) -> Any:
    from tunefarm.tvm_api import compiler  # noqa: F401  Loads TVM the quick way, before pickle does.

    return pickle.loads(data)
